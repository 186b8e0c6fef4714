"""`merge_states`."""

import numpy as np
import pytest
from attention_cases import BF16, FP16, FP32, assert_close, normal, once, qkv, refused

import vkattn
from vkattn import reference


def states(cuts, dtype=FP32, **sizes):
    """The reference's (outputs, lses) over the keys between `cuts`, and its (result, lse) over all."""
    q, k, v = qkv(keys=cuts[-1], dtype=FP32, **sizes)
    spans = zip(cuts, cuts[1:], strict=False)
    parts = [reference.attention(q, k[:, :, a:b], v[:, :, a:b], return_lse=True) for a, b in spans]
    outputs, lses = [out.astype(dtype) for out, _ in parts], [lse.astype(FP32) for _, lse in parts]
    return outputs, lses, reference.attention(q, k, v, return_lse=True)


def assert_merged(got, want):
    assert_close(got[0], want[0])
    assert got[1].dtype == FP32
    np.testing.assert_allclose(got[1], want[1], atol=1e-5)


@pytest.mark.parametrize(
    ("cuts", "dtype", "value_dim"),
    [((0, 21), FP32, 8), ((0, 1, 30, 40), FP16, 5), ((0, 9, 21), BF16, 130), once(range(0, 190, 2), np.float64, 8)],
)
def test_parts_merge_into_the_whole(cuts, dtype, value_dim):
    outputs, lses, want = states(cuts, dtype, batch=2, value_dim=value_dim)
    got = vkattn.merge_states(outputs, lses)
    assert got[0].dtype == dtype
    assert_merged(got, want)


def test_results_of_attention_merge_on_the_device(device):
    q, k, v = qkv(queries=40, keys=60, dtype=FP32)
    resident = vkattn.to_device(q, device)
    parts = [
        vkattn.attention(resident, k[:, :, a:b], v[:, :, a:b], causal=True, q_offset=20 - a, return_lse=True)
        for a, b in ((0, 35), (35, 60))
    ]
    with device.capture() as graph:
        got = vkattn.merge_states(*zip(*parts, strict=True))
    graph.replay()
    assert_merged([part.numpy() for part in got], reference.attention(q, k, v, causal=True, return_lse=True))


def test_an_empty_part_counts_for_nothing_whatever_it_holds():
    outputs, lses, want = states((0, 9, 21))
    nothing, never = np.full_like(outputs[0], np.nan), np.full_like(lses[0], -np.inf)
    assert_merged(vkattn.merge_states([nothing, *outputs], [never, *lses]), want)
    out, lse = vkattn.merge_states([nothing, nothing], [never, never])
    assert not out.any() and np.isneginf(lse).all()


def test_huge_lses_do_not_overflow():
    ones = np.ones((1, 1, 3, 8), FP32)
    lse = np.array([[[1e4, -1e4, 3e38]]], FP32)
    out, _ = vkattn.merge_states([ones, 3 * ones], [lse, lse * np.array([1, 1, -1], FP32)])
    np.testing.assert_allclose(out[0, 0, :, 0], [2, 2, 1], rtol=1e-6)


def test_stacked_parts_and_bshd(device):
    outputs, lses, want = states((0, 9, 21))
    stacked = np.stack(outputs).swapaxes(2, 3), np.stack(lses)
    out, lse = vkattn.merge_states(*stacked, layout="bshd")
    assert_merged((out.swapaxes(1, 2), lse), want)
    resident = vkattn.merge_states(*(vkattn.to_device(array, device) for array in stacked), layout="bshd")
    assert np.array_equal(resident[0].numpy(), out)


@pytest.mark.once
def test_pytorch_tensors_and_empty_parts():
    torch = pytest.importorskip("torch")
    outputs, lses, want = states((0, 9, 21))
    got = vkattn.merge_states(torch.from_numpy(np.stack(outputs)), [torch.from_numpy(lse) for lse in lses])
    assert_merged([part.numpy() for part in got], want)
    out, lse = vkattn.merge_states([outputs[0][:, :, :0]], [lses[0][:, :, :0]])
    assert (out.shape, lse.shape) == ((1, 2, 0, 8), (1, 2, 0))


@pytest.mark.once
@pytest.mark.kompute
@pytest.mark.parametrize("limits", [{"workgroup_count": 2}, {"buffer_range": 1024}], ids=str)
def test_work_is_split_to_fit(make_device, limits):
    outputs, lses, want = states((0, 9, 21), batch=3, heads=3)
    assert_merged(vkattn.merge_states(outputs, lses, device=make_device(limits=limits)), want)


OUT, LSE = normal(1, 2, 9, 8), normal(1, 2, 9)


@pytest.mark.once
@pytest.mark.parametrize(
    ("match", "outputs", "lses"),
    [
        ("^outputs has 0", [], []),
        ("^outputs has 2 parts and lses 1", [OUT, OUT], [LSE]),
        ("^outputs is NoneType", None, [LSE]),
        (r"^outputs\[0\] has shape", OUT, LSE),
        (r"^outputs\[0\] has a head size of 0", [OUT[..., :0]], [LSE]),
        (r"^outputs\[1\] differs", [OUT, OUT[:, :1]], [LSE, LSE]),
        (r"^outputs\[1\] differs", [OUT, OUT.astype(FP16)], [LSE, LSE]),
        (r"^lses\[1\] ", [OUT, OUT], [LSE, LSE[..., None]]),
        (r"^lses\[0\] ", [OUT], [LSE.astype(int)]),
    ],
)
def test_bad_input_is_refused(device, match, outputs, lses):
    with refused(device, match):
        vkattn.merge_states(outputs, lses)
