"""A driver that refuses to compile some kernels."""

import contextlib
import warnings

import numpy as np
import pytest
from attention_cases import FP32, assert_close, kernels_in, normal, qkv
from device_features import needs
from quantized import error, random_weight

import vkattn
from vkattn import reference
from vkattn.bench import tune
from vkattn.bench.sizes import TINY
from vkattn.bench.work import Linear
from vkattn.core import tuning
from vkattn.errors import PipelineError
from vkattn.ops.linear import routing
from vkattn.ops.linear.plan.plans import LinearProblem

pytestmark = [pytest.mark.once, pytest.mark.kompute]
eager_and_captured = pytest.mark.parametrize("captured", [False, True], ids=["eager", "captured"])


@pytest.fixture
def fresh(make_device):
    return make_device()


@pytest.fixture
def untested(make_device, monkeypatch, tmp_path):
    """A device that has run no self-test, and stores its tuning apart."""
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    return make_device()


@pytest.fixture
def refuse(monkeypatch):
    """Makes a device's back end refuse the kernels that `rule` picks. Returns those that it has refused."""

    def install(device, rule):
        refused, backend = [], device.dispatcher
        owner, step = (backend, "_prepare") if device.backend == "kompute" else (backend._pipelines, "get")
        accept = getattr(owner, step)

        def compile_step(subject):
            kernel = getattr(subject, "kernel", subject)
            if rule(kernel):
                refused.append(kernel)
                raise PipelineError(f"the driver refused to compile {kernel.module.name}")
            return accept(subject)

        monkeypatch.setattr(owner, step, compile_step)
        return refused

    return install


def named(*prefixes):
    return lambda kernel: kernel.module.name.startswith(prefixes)


@contextlib.contextmanager
def one_warning(name):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    assert [(each.category, name in str(each.message)) for each in caught] == [(RuntimeWarning, True)]


def run(device, call, captured=False):
    """The result on the host, and the kernels that ran."""
    with device.profile() as profile:
        with device.capture() if captured else contextlib.nullcontext() as graph:
            result = call()
        if captured:
            graph.replay()
    return result.numpy(), kernels_in(profile)


def on(device, *arrays):
    return [vkattn.to_device(array, device) for array in arrays]


def attention_step(device):
    """(call, right result, a fast kernel, the name that asks for it)"""
    arrays = qkv(queries=1, dtype=FP32)
    tensors = on(device, *arrays)
    return lambda **how: vkattn.attention(*tensors, **how), reference.attention(*arrays), "decode", "decode"


def cache_step(device):
    q, k, v = qkv(queries=1, dtype=FP32)
    cache, (query,) = vkattn.KVCache(1, 2, 8, dtype="float32", device=device), on(device, q)
    cache.append(k, v)
    return lambda **how: cache.attend(query, **how), reference.attention(q, k, v), "decode", "decode"


def linear_step(device):
    (weight, values), x = random_weight(device, "Q5_K", 45, 256), normal(1, 256)
    (tokens,) = on(device, x)
    return lambda **how: vkattn.linear(tokens, weight, **how), x @ values.T, "linear_", "matvec"


each_operation = pytest.mark.parametrize("step", [attention_step, cache_step, linear_step])


def for_few_tokens(kernel):
    return kernel.module.name.startswith("decode") or "matvec" in kernel.module.name


@each_operation
@eager_and_captured
@pytest.mark.parametrize("when", ["self-test", "first call", "later call"])
def test_auto_takes_the_next_kernel_and_a_name_raises(request, make_device, refuse, step, captured, when):
    device = request.getfixturevalue("untested" if when == "self-test" else "fresh")
    if when != "self-test":
        step(device if when == "later call" else make_device())[0]()
    call, want, shader, name = step(device)
    refused = refuse(device, for_few_tokens)
    if device.backend == "kompute" and captured:
        device.dispatcher._accepted.clear()
    with one_warning(shader):
        got, kernels = run(device, call, captured)
        assert error(got, want) < 1e-3 and not any("decode" in each or "matvec" in each for each in kernels)
        count = len(refused)
        assert run(device, call, captured)[1] == kernels and len(refused) == count, "the driver is not asked again"
        with pytest.raises(vkattn.UnsupportedError, match="refused to compile"):
            run(device, lambda: call(kernel=name), captured)


def test_a_refused_self_test_is_tried_again_on_the_next_device(untested, make_device, refuse):
    refuse(untested, named("decode"))
    with one_warning("decode"):
        attention_step(untested)[0]()
        again = make_device()
        assert run(again, attention_step(again)[0])[1] == {"decode"}


@pytest.mark.parametrize("refused", [("matrix_order",), ("matrix_order", "coopmat", "linear_coopmat")])
def test_a_refused_probe_of_the_matrices(untested, refuse, refused):
    needs(untested, "cooperative_matrix")
    arrays, (weight, values), x = qkv(queries=40), random_weight(untested, "Q5_K", 45, 256), normal(19, 256)
    q, k, v, tokens = on(untested, *arrays, x)
    refuse(untested, named(*refused))
    with one_warning("matrix_order"):
        got, kernels = run(untested, lambda: vkattn.attention(q, k, v), captured=True)
        assert_close(got, reference.attention(*arrays))
        assert kernels == {"portable" if "coopmat" in refused else "coopmat"}
        assert error(vkattn.linear(tokens, weight).numpy(), x @ values.T) < 1e-3


def test_one_refused_specialization_leaves_the_others_alone(fresh, refuse):
    arrays, mask = qkv(queries=1, dtype=FP32), normal(21) > -1
    q, k, v, on_device = on(fresh, *arrays, mask)
    with fresh.profile() as profile:
        vkattn.attention(q, k, v)
    plain = dict(profile.records[0].constants)
    refuse(fresh, lambda kernel: named("decode")(kernel) and dict(kernel.constants) != plain)
    with one_warning("decode"):
        got, kernels = run(fresh, lambda: vkattn.attention(q, k, v, mask=on_device))
    assert kernels == {"portable"}
    assert_close(got, reference.attention(*arrays, mask=mask))
    assert run(fresh, lambda: vkattn.attention(q, k, v))[1] == {"decode"}


@eager_and_captured
@pytest.mark.parametrize("operation", ["attention", "linear"])
def test_a_refusal_after_part_of_out_was_written(make_device, refuse, operation, captured):
    device = make_device(limits={"workgroup_count": (65535, 1, 65535)})  # one head or token to a dispatch
    if operation == "attention":
        call, want, shader, _ = attention_step(device)
    else:
        (weight, values), x = random_weight(device, "Q5_K", 45, 256), normal(2, 256)
        (tokens,) = on(device, x)
        call, want, shader = lambda out: vkattn.linear(tokens, weight, out=out), x @ values.T, "matvec"
    scratch, out = on(device, *np.full((2, *want.shape), np.nan, FP32))
    call(out=None)
    seen = []
    refuse(device, lambda kernel: for_few_tokens(kernel) and (seen.append(kernel) or len(seen) > 1))
    if device.backend == "kompute" and captured:
        pytest.skip("it asks the driver only once in a capture")
    with one_warning(shader), device.capture() if captured else contextlib.nullcontext() as graph:
        assert call(out=out) is out
        refuse(device, lambda kernel: seen.clear())
    if captured:
        graph.replay()
    assert error(out.numpy(), want) < 1e-3
    got, kernels = run(device, lambda: call(out=scratch))
    assert error(got, want) < 1e-3 and not any(shader in each for each in kernels), "nothing abandoned is repeated"


def test_the_portable_kernels_have_a_stand_in(fresh, refuse):
    arrays, (weight, values), x = qkv(queries=40, dtype=FP32), random_weight(fresh, "Q5_K", 45, 256), normal(19, 256)
    refuse(fresh, named("portable", "linear_tiled", "linear_coopmat"))
    with one_warning("portable"):
        assert_close(vkattn.attention(*arrays, device=fresh), reference.attention(*arrays))
        assert error(vkattn.linear(x, weight), x @ values.T) < 1e-5


@each_operation
def test_with_no_kernel_left_it_raises_and_none_loses_its_place(fresh, refuse, step):
    call, want, _, _ = step(fresh)
    before, refusing = run(fresh, call)[1], True
    refuse(fresh, lambda kernel: refusing)
    with warnings.catch_warnings(), pytest.raises(vkattn.UnsupportedError, match="refused to compile"):
        warnings.simplefilter("ignore")  # of a self-test on the way
        call()
    refusing = False
    got, kernels = run(fresh, call)
    assert error(got, want) < 1e-3 and kernels == before


def test_tuning_stores_no_refused_choice_and_a_stored_one_gives_way(untested, refuse):
    work = Linear("Q5_K", 44, 256, 19)
    key, choices = routing.candidates(untested, LinearProblem("Q5_K", 44, 256, 19, FP32))
    spare = choices[-1]
    refuse(untested, lambda kernel: named("linear_tiled")(kernel) and kernel.constants["THREADS"] == spare["threads"])
    said = []
    assert tune.tune_works(untested, [work], TINY, said.append)[key] != spare
    others = [each for each in choices if (each["family"], each["threads"]) != (spare["family"], spare["threads"])]
    assert f" {len(others)} right" in said[-1]

    tuning.store(untested, key, spare)
    (weight, values), x = random_weight(untested, "Q5_K", 44, 256), normal(19, 256)
    with one_warning("linear_tiled"):
        assert error(vkattn.linear(x, weight), x @ values.T) < 1e-3
