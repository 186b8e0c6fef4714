"""The self-test, and tuned tiles."""

import dataclasses
import warnings

import numpy as np
import pytest
from attention_cases import FP16, assert_close, kernels_in, qkv, refused
from device_features import has, needs

import vkattn
from vkattn import reference
from vkattn.core import copy, tuning
from vkattn.dtypes import NO_FORMAT
from vkattn.ops.attention import fused as fused_ops
from vkattn.ops.attention import routing
from vkattn.ops.attention.plan import portable
from vkattn.runtime import vendors

pytestmark = [pytest.mark.once, pytest.mark.kompute]


@pytest.fixture(autouse=True)
def nothing_remembered(device, monkeypatch, tmp_path):
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))


def spoil(monkeypatch, family):
    """Make one row of each result of `family` wrong. Returns the shaders of its calls."""
    attend, calls = fused_ops.run_fused, []

    def wrongly(call, tiling):
        attend(call, tiling)
        if tiling.shader.startswith(family):
            calls.extend([tiling.shader] * (call.q_offset != -1))  # of a self-test's two calls, the first
            copy.fill(call.out.narrow(2, 0, 1), 0)

    monkeypatch.setattr(fused_ops, "run_fused", wrongly)
    return calls


def kernel_of(device, queries):
    """Which kernel "auto" takes. Its result must be right."""
    q, k, v = qkv(queries=queries)
    with device.profile() as profile:
        got, _ = vkattn.attention(*(vkattn.to_device(array, device) for array in (q, k, v)), return_lse=True)
    assert_close(got.numpy(), reference.attention(q, k, v))
    return profile.records[0].constants, kernels_in(profile)


@pytest.mark.parametrize(("family", "queries"), [("decode", 4), ("coopmat", 40)])
def test_a_wrong_result_turns_the_family_off_with_one_warning(device, make_device, monkeypatch, family, queries):
    matrices = has(device, "cooperative_matrix")
    if family == "coopmat":
        needs(device, "cooperative_matrix")
    calls, following = spoil(monkeypatch, family), {"coopmat" if family == "decode" and matrices else "portable"}
    for opened in (make_device(), make_device()):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert kernel_of(opened, queries)[1] == kernel_of(opened, queries + 1)[1] == following
            with refused(opened, "failed its self-test", vkattn.UnsupportedError):
                vkattn.attention(*qkv(), kernel=family, device=opened)
        assert len(caught) == len(calls) > 0 and all(family in str(warning.message) for warning in caught)
    assert len(calls) == len(set(calls))  # each shader is tried once: the second device remembers


def lose_infinities(monkeypatch, shaders, fault):
    """As drivers might that take every float to be finite."""
    attend = fused_ops.run_fused

    def wrongly(call, tiling):
        is_faulty = tiling.shader.startswith(shaders)
        attend(dataclasses.replace(call, mask=None) if is_faulty and fault == "hides nothing" else call, tiling)
        if is_faulty and fault == "hidden row" and call.q_offset == -1:
            copy.fill(call.out.narrow(2, 0, 1), np.nan)

    monkeypatch.setattr(fused_ops, "run_fused", wrongly)


@pytest.mark.parametrize("fault", ["hides nothing", "hidden row"])
def test_a_driver_that_loses_infinities_is_caught(device, make_device, monkeypatch, fault):
    if device.capabilities.has_tested_driver:
        pytest.skip("its self-tests have no mask")
    opened = make_device(without=["cooperative_matrix"])
    lose_infinities(monkeypatch, ("portable", "decode"), fault)
    with pytest.warns(RuntimeWarning) as caught, refused(opened, "every kernel that fits", vkattn.UnsupportedError):
        vkattn.attention(*qkv(queries=40), device=opened)
    assert [str(each.message).split()[1] for each in caught] == ["portable", "decode"]


@pytest.mark.parametrize(("kernel", "pipelines"), [("portable", 1), ("decode", 2)])
def test_a_first_call_on_nvidia_compiles_at_most_one_unmasked_self_test(make_device, kernel, pipelines):
    opened, kernels = make_device(without=["cooperative_matrix"]), []
    opened.capabilities = dataclasses.replace(opened.capabilities, vendor_id=vendors.NVIDIA, driver="NVIDIA 580")
    opened.dispatcher.precompile = lambda found, *_: kernels.extend(found)
    tensors = [vkattn.to_device(array, opened) for array in qkv(queries=4)]
    with opened.precompile():
        vkattn.attention(*tensors, kernel=kernel)
    formats = [each.constants["MASK_FORMAT"] for each in kernels if each.module.name == kernel]
    assert formats == [NO_FORMAT] * pipelines


def test_a_pass_is_remembered_per_driver_version(make_device, monkeypatch):
    assert kernel_of(make_device(), 4)[1] == {"decode"}
    checks = []
    monkeypatch.setattr(routing, "_gives_known_values", lambda *arguments: not checks.append(arguments))
    assert kernel_of(make_device(), 4)[1] == {"decode"} and not checks
    updated = make_device()
    updated.capabilities = dataclasses.replace(updated.capabilities, driver="a later one")
    assert kernel_of(updated, 4)[1] == {"decode"} and len(checks) == 1


def test_the_self_test_stays_out_of_a_capture(make_device):
    device = make_device()
    q, k, v = qkv(queries=4)
    tensors = [vkattn.to_device(array, device) for array in (q, k, v)]
    with device.capture() as graph:
        got, _ = vkattn.attention(*tensors, return_lse=True)
    with device.profile() as profile:
        graph.replay()
    assert len(profile.records) == 1
    assert_close(got.numpy(), reference.attention(q, k, v))


def test_a_tuned_choice_is_honoured_and_a_stale_one_ignored(make_device, monkeypatch):
    def two_tilings(capabilities, route, heads, matrices):  # a software device may be offered only one
        return (portable.decode_tiling(heads, 32, keys, 4) for keys in (2, 1))

    monkeypatch.setattr(routing, "fitting_tilings", two_tilings)
    device = make_device()
    key, (default, other) = routing.candidates(*(vkattn.to_device(array, device) for array in qkv(queries=4)))

    def uses(device, choice):
        return choice.items() <= kernel_of(device, 4)[0].items()

    assert default != other and uses(device, default)
    with tuning.trying(device, key, other):
        assert uses(device, other)
    assert uses(device, default)
    tuning.store(device, key, other)
    assert uses(device, other) and uses(make_device(), other)
    for stale in ({**other, "TILE_KEYS": 4096}, {"GONE": 1}, "text"):
        tuning.store(device, key, stale)
        assert uses(device, default) and uses(make_device(), default)


@pytest.mark.gpu
@pytest.mark.parametrize(("queries", "dtype"), [(1, FP16), (300, FP16), (300, np.float32)])
def test_every_candidate_is_right(make_device, queries, dtype):
    device, arrays = make_device(), qkv(1, 8, 2, queries, 700, 128, dtype=dtype)
    tensors = [vkattn.to_device(array, device) for array in arrays]
    key, choices = routing.candidates(*tensors)
    want = reference.attention(*arrays, causal=True)
    for choice in choices:
        with tuning.trying(device, key, choice):
            assert_close(vkattn.attention(*tensors, causal=True).numpy(), want)
