"""`linear` at the limits of a device, and on drivers that give wrong results."""

import warnings

import numpy as np
import pytest
from device_features import has
from quantized import error, normal, q5_k_ones, random_weight

import vkattn
from vkattn import QuantizedWeight, linear
from vkattn.core import tuning
from vkattn.ops.linear import known_values as linear_self_test
from vkattn.ops.linear.plan.plans import LinearProblem, tuning_key
from vkattn.ops.linear.plan.tilings import PORTABLE_FAMILIES
from vkattn.ops.linear.routing import candidates


def launches(device, call):
    with device.profile() as profile:
        result = call()
    return result, [record.kernel for record in profile.records]


@pytest.mark.parametrize(
    "limit", [("workgroup_count", 3), ("buffer_range", 32768), ("submission_work", 10**6)], ids=str
)
def test_work_is_split_to_fit_with_the_same_result(make_device, limit):
    device = make_device(limits=dict([("shared_bytes", 16384), ("workgroup_invocations", 128), limit]))
    rows, depth = 140, 768
    weight, values = random_weight(device, "Q5_K", rows, depth)
    x, bias = normal(19, depth), normal(rows)
    for kernel in ("auto", "matvec", "tiled"):
        got, names = launches(device, lambda kernel=kernel: linear(x, weight, bias, kernel=kernel))
        assert error(got, x @ values.T + bias) < 1e-3
    assert len(names) > 1


def test_long_work_goes_out_in_several_submissions(make_device):
    results, counts = [], []
    for device in (make_device(), make_device(limits={"submission_work": 4 * 10**6})):
        weight, _ = random_weight(device, "Q5_K", 64, 256)
        x = vkattn.to_device(normal(1024, 256), device)
        device.synchronize()
        before = device.statistics().submissions
        results.append(linear(x, weight, kernel="tiled").numpy())
        counts.append(device.statistics().submissions - before)
    assert np.array_equal(*results)
    assert counts[1] >= counts[0] + 7


@pytest.mark.parametrize("kernel", ["auto", "matvec", "tiled"])
def test_long_rows_do_not_meet_the_loop_limit(device, kernel):
    if device.capabilities.type == "software" and device.capabilities.limits.loop_iterations > 2**16:
        pytest.skip("slow, and this driver has no such limit")
    weight = QuantizedWeight.from_bytes(q5_k_ones(4, 2**18), (4, 2**18), "Q5_K")
    got = linear(np.ones((9, 2**18), np.float32), weight, kernel=kernel)
    np.testing.assert_array_equal(got, np.full((9, 4), 2**18))


@pytest.mark.once
def test_more_tokens_than_workgroups():
    weight = QuantizedWeight.from_bytes(np.eye(4, 32, dtype=np.float32), (4, 32), "F32")
    x = np.repeat(np.arange(70_000, dtype=np.float32)[:, None] % 2048, 32, axis=1)
    np.testing.assert_array_equal(linear(x, weight), x[:, :4])


@pytest.mark.once
def test_a_matrix_past_the_buffer_range(make_device):
    device = make_device(limits={"buffer_range": 2**27})
    weight = QuantizedWeight.from_bytes(q5_k_ones(48_000, 4096), (48_000, 4096), "Q5_K", device)
    assert len(weight.pieces) == 2
    np.testing.assert_array_equal(linear(np.ones(4096, np.float32), weight), np.full(48_000, 4096))


@pytest.mark.gpu
def test_indexing_past_4_gib(device):
    rows = 2**19 + 260
    if device.capabilities.limits.memory_bytes < 2**34:
        pytest.skip("needs 16 GiB")
    column = (np.arange(rows) % 1021).astype(np.float16)
    weight = QuantizedWeight.from_bytes(np.repeat(column[:, None], 32, axis=1), (rows, 32), "F16")
    x = np.zeros((4100, 32), np.float16)
    x[:, 0] = np.arange(4100) % 3
    result = linear(vkattn.to_device(x), weight)
    assert result.size > 2**31
    for token in (1, 2047, 2048, 4096, 4099):
        np.testing.assert_array_equal(result.narrow(0, token, 1).numpy()[0], column * x[token, 0])


def test_absurd_activations_fail_at_once_and_harm_nothing(device):
    weight, values = random_weight(device, "Q5_K", 44, 256)
    with pytest.raises(vkattn.OutOfMemoryError):
        linear(np.broadcast_to(np.float32(1), (2**20, 2**20, 256)), weight)
    assert error(linear(normal(256), weight), values @ normal(256)) < 1e-3


def test_a_row_that_no_binding_reaches(make_device):
    with pytest.raises(vkattn.UnsupportedError, match="rows of 8,192 weights"):
        random_weight(make_device(limits={"buffer_range": 16384}), "Q5_K", 4, 8192)


@pytest.mark.parametrize(("tokens", "fallback"), [(1, "linear_matvec"), (19, "linear_tiled")])
def test_a_wrong_self_test_turns_fast_families_off(make_device, monkeypatch, tmp_path, tokens, fallback):
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    device, x = make_device(), normal(tokens, 256)
    if not (has(device, "cooperative_matrix") or (tokens == 1 and has(device, "subgroup_arithmetic"))):
        pytest.skip("has no fast family")
    run_plan, tested = linear_self_test.run_plan, []

    def run_wrongly(plan, x, pieces, bias, out):
        run_plan(plan, x, pieces, bias, out)
        if plan.family not in PORTABLE_FAMILIES:
            tested.append(plan.family)
            device.upload(out.buffer, 8, np.zeros(1, np.float32), out.dtype)

    monkeypatch.setattr(linear_self_test, "run_plan", run_wrongly)
    weight, values = random_weight(device, "Q5_K", 45, 256)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            got, names = launches(device, lambda: linear(x, weight))
            assert names == [fallback] and error(got, x @ values.T) < 1e-5
        assert len(caught) == len(tested) == len(set(tested)) > 0
        assert all("linear_" in str(warning.message) for warning in caught)

        count, again = len(tested), make_device()
        assert launches(again, lambda: linear(x, random_weight(again, "Q5_K", 45, 256)[0]))[1] == [fallback]
        assert len(tested) == count, "the verdict is remembered for the driver"
        if tokens > 1:
            with pytest.raises(vkattn.UnsupportedError, match="self-test"):
                linear(x, weight, kernel="coopmat")


@pytest.mark.once
def test_the_portable_families_have_self_tests_that_fit_a_small_binding(make_device, monkeypatch, tmp_path):
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path))
    device = make_device(limits={"buffer_range": 8192}, without=["cooperative_matrix", "subgroup_arithmetic"])
    if device.capabilities.has_tested_driver:
        pytest.skip("trusts them")
    (weight, values), x, run_plan = random_weight(device, "Q5_K", 4, 256), normal(1, 256), linear_self_test.run_plan

    def run_wrongly(plan, x, pieces, bias, out):
        run_plan(plan, x, pieces, bias, out)
        if plan.family.name == "MATVEC":
            device.upload(out.buffer, 8, np.zeros(1, np.float32), out.dtype)

    monkeypatch.setattr(linear_self_test, "run_plan", run_wrongly)
    with pytest.warns(RuntimeWarning, match="linear_matvec kernels"):
        got, names = launches(device, lambda: linear(x, weight))
    assert names == ["linear_tiled"] and error(got, x @ values.T) < 1e-5


def test_a_tuned_choice_is_used_and_a_foreign_one_ignored(device):
    weight, values = random_weight(device, "Q5_K", 44, 256)
    x = normal(19, 256)
    problem = LinearProblem("Q5_K", 44, 256, 19, x.dtype)

    def constants():
        with device.profile() as profile:
            assert error(linear(x, weight), x @ values.T) < 1e-3
        return [dict(record.constants) for record in profile.records]

    default, choice = constants(), candidates(device, problem)[1][-1]
    with tuning.trying(device, tuning_key(problem), choice):
        assert constants() != default and constants()[0]["THREADS"] == choice["threads"]
    with tuning.trying(device, tuning_key(problem), {**choice, "threads": 7}):
        assert constants() == default
