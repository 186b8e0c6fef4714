"""A call on `Tensor`s reuses the dispatches of an earlier one like it. That must never show in a result."""

import gc
import weakref

import numpy as np
import pytest
from attention_cases import FP16, assert_close, normal, qkv, refused
from cache_cases import Modelled

import vkattn
from vkattn import reference
from vkattn.core import prepared, tuning
from vkattn.ops.attention import routing


def resident(device, seed=0, keys=21):
    return [
        vkattn.to_device(normal(1, 2, size, 8, dtype=FP16, seed=seed + i), device)
        for i, size in enumerate((4, keys, keys))
    ]


def check(*tensors, **options):
    got, _ = vkattn.attention(*tensors, return_lse=True, **options)
    host = {name: value.numpy() if isinstance(value, vkattn.Tensor) else value for name, value in options.items()}
    assert_close(got.numpy(), reference.attention(*(tensor.numpy() for tensor in tensors), **host))
    return got


@pytest.fixture
def plans(monkeypatch):
    """Counts the calls that are planned anew."""
    calls, run = [], routing.run
    monkeypatch.setattr(routing, "run", lambda *arguments: calls.append(run(*arguments)))
    return calls


@pytest.mark.parametrize("keys", [22, 1101], ids=["whole", "split"])
def test_like_calls_are_planned_once_and_use_their_own_tensors(device, plans, keys):
    masks = [vkattn.to_device(normal(keys, seed=seed), device) for seed in range(3)]
    options = [{"mask": mask} if keys == 22 else {} for mask in masks]
    results = [check(*resident(device, 3 * seed, keys), **options[seed]) for seed in range(3)]
    assert len(plans) == 1
    assert len({result.numpy().tobytes() for result in results}) == 3  # none was overwritten


def test_each_difference_counts(device):
    q, k, v = resident(device)
    for _ in range(2):
        for tensors in ((q, k, k), (q, k, v), (q, v, k), (q, k.narrow(2, 0, 9), v.narrow(2, 0, 9))):
            check(*tensors)
        check(q, k.narrow(2, 5, 9), v.narrow(2, 5, 9))
        for options in ({"scale": 1.0}, {"scale": 2.0}, {"causal": True}, {"window": (None, 1)}, {"window": (None, 2)}):
            check(q, k, v, **options)
        check(q, k, v, causal=True, q_offset=1)


def test_no_check_is_skipped(device, make_device):
    q, k, v = resident(device)
    valid = {"causal": True, "softcap": 1, "window": (None, 1), "return_lse": True}
    for _ in range(2):
        out = vkattn.to_device(np.full(q.shape, np.nan, FP16), device)
        assert vkattn.attention(q, k, v, out=out, **valid)[0] is out and np.isfinite(out.numpy()).all()
    wrong = {"softcap": True, "window": (None, 1.0), "out": q, "v": resident(make_device())[2]}
    for name, value in wrong.items():
        with refused(device, f"^{name} "):
            vkattn.attention(**{"q": q, "k": k, "v": v, "out": out, **valid, name: value})


@pytest.mark.once
@pytest.mark.parametrize(
    ("call", "values"),
    [
        (lambda q, value: vkattn.attention(q, q, q, scale=value), (0.5, 2.0)),
        (lambda q, value: vkattn.attention(q, q, q, kv_lens=(value,)), (1, 3)),
        (lambda q, value: vkattn.rms_norm(q, eps=value), (0.5, 2.0)),
        (lambda q, value: vkattn.rope(q, (0, 1, 2, value)), (3, 9)),
    ],
)
def test_a_tensor_in_place_of_a_number_is_read_on_every_call(device, call, values):
    q = resident(device)[0]
    for value in values:
        assert np.array_equal(call(q, vkattn.to_device(np.array(value), device)), call(q, value))


@pytest.mark.once
def test_a_tensor_is_no_flag(device):
    tensors, flag = resident(device), vkattn.zeros((), bool, device)
    with refused(device, "^causal "):
        vkattn.attention(*tensors, causal=flag)


def test_like_steps_are_planned_once_and_take_one_submission(vulkan_only, device, plans):
    model = Modelled(device, capacity=77)
    for _ in range(5):
        tokens, q = model.tokens(1), model.queries()
        on_device = [vkattn.to_device(array, device) for array in (*tokens, q)]
        before = device.dispatcher.statistics().submissions
        model.cache.append(*on_device[:2])
        got, _ = model.cache.attend(on_device[2], return_lse=True)
        submissions = device.dispatcher.statistics().submissions - before
        model.follow(*tokens)
        assert_close(got.numpy(), model.expected(q)[0])
    assert (len(plans), submissions) == (1, 1)


@pytest.mark.once
def test_what_is_remembered_is_bounded_and_holds_no_tensor(device):
    q, k, v = (vkattn.to_device(array, device) for array in qkv())
    for offset in range(prepared._MOST_CALLS + 9):
        out, _ = vkattn.attention(q, k, v, q_offset=offset, return_lse=True)
    assert len(tuning.plans(device)["prepared calls"]) == prepared._MOST_CALLS
    buffers = [weakref.ref(tensor.buffer) for tensor in (q, k, v, out)]
    del q, k, v, out
    gc.collect()
    assert not any(buffer() for buffer in buffers)
