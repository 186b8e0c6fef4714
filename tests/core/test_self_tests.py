"""On each GPU that is only compiled for, no family of kernels runs before its self-test."""

import itertools

import pytest
from attention_cases import BF16, FP16, FP32
from made_up_devices import PROFILES

import vkattn
from vkattn.core import self_test
from vkattn.ops.attention import fused
from vkattn.ops.linear import known_values

pytestmark = pytest.mark.once


def failing_self_tests(monkeypatch, module, launcher):
    """So that "auto" goes through all that it can pick. Returns each family's calls of `launcher`, as they come."""
    samples, launch = {}, getattr(module, launcher)

    def passes(device, family, check):
        if family not in samples:
            calls = samples[family] = []
            monkeypatch.setattr(module, launcher, lambda *call: (calls.append(call), launch(*call)))
            check()
        return False

    monkeypatch.setattr(self_test, "passes", passes)
    return samples


@pytest.mark.parametrize("gpu", PROFILES)
def test_each_attention_shader_is_tried_with_a_mask_and_a_hidden_row(pretend, monkeypatch, gpu):
    device = pretend(PROFILES[gpu])
    samples = failing_self_tests(monkeypatch, fused, "run_fused")
    for dtype, queries, size in itertools.product((FP16, BF16, FP32), (1, 512), (64, 256, 576)):
        q, k = (vkattn.empty((1, 2, tokens, size), dtype, device) for tokens in (queries, 4096))
        with pytest.raises(vkattn.UnsupportedError, match="failed its self-test"):
            vkattn.attention(q, k, k)
    assert {"portable", "decode"} <= samples.keys()
    for family, calls in samples.items():
        assert {tiling.shader for _, tiling in calls} == {family.split()[0]}
        assert all(tiling.relayouts_fragments == ("any" in family) for _, tiling in calls)
        assert all(call.mask is not None for call, _ in calls)
        assert any(call.causal and call.q_offset < 0 for call, _ in calls)


@pytest.mark.parametrize("gpu", PROFILES)
def test_each_family_of_linear_has_a_plan_for_its_sample(pretend, monkeypatch, gpu):
    """One without would be turned off, with a warning of a wrong result."""
    device = pretend(PROFILES[gpu])
    samples = failing_self_tests(monkeypatch, known_values, "run_plan")
    weight = vkattn.QuantizedWeight.empty((4096, 4096), "Q4_K", device)
    for tokens in (1, 512):
        with pytest.raises(vkattn.UnsupportedError, match="passed its self-test"):
            vkattn.linear(vkattn.empty((tokens, 4096), device=device), weight)
    assert {"linear_matvec", "linear_tiled"} <= samples.keys()
    for family, calls in samples.items():
        assert [f"linear_{plan.family.name.lower()}" for plan, *_ in calls] == [family]
