"""The benchmark's groups `calls` and `ports`: their shapes, their checks, and the calls of vkattn and of PyTorch."""

import contextlib
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from vkattn import reference
from vkattn.bench import data, suite, tune
from vkattn.bench.operands import attention_operands
from vkattn.bench.ours import OurRunner
from vkattn.bench.sizes import LARGE, TINY
from vkattn.bench.work import Attention, Linear, held_bytes

pytestmark = pytest.mark.once

CAUSAL, DECODE = Attention(2, 4, 2, 48, 48, 32, causal=True), Attention(3, 4, 1, 1, 48, 32)
DOCUMENTS = replace(CAUSAL, mask="float", documents=4)
RAGGED = replace(DECODE, kv_lens=(48, 5, 9))
MLA = replace(DECODE, value_dim=16, values_in_keys=True)
TERMS = [replace(CAUSAL, score_term=term) for term in ("softcap", "ALiBi", "bias")]


def jobs(sizes, group):
    return suite.jobs_of(suite.select_rows(sizes, [group]))


def test_the_calls_have_the_shapes_of_their_models():
    assert {job.work.name for job in jobs(LARGE, "calls")} >= {
        "prefill 2x4096 32:8 heads D128 causal float mask",
        "prefill 1x8192 32:8 heads D128 causal bool mask 8 documents",
        "prefill 8x1024 32:8 heads D128 causal",
        "decode 32x32768 32:8 heads D128 40704 keys in all",
        "decode 1x40704 32:8 heads D128",
        "decode 16x4096 128:1 heads D576 Dv512 V in K",
        "decode 16x8192 16:1 heads D576 Dv512 V in K",
        "decode 1x512 32:8 heads D128",
        "prefill 1x4096 32:16 heads D128 causal softcap",
        "prefill 8x512 16:16 heads D64 bias",
        "prefill 4x4096 16:16 heads D128 scores x8",
        "prefill 1x128 32:8 heads D128 causal",
        "prefill 64x197 12:12 heads D64",
        "prefill 2x77 10:10 heads D64 4096 queries",
        "prefill 1x4608 24:24 heads D128 bfloat16",
    }


def test_only_what_must_be_read_or_computed_counts():
    assert DOCUMENTS.cost.flops == Attention(8, 4, 2, 12, 12, 32, causal=True).cost.flops
    assert MLA.cost.nbytes == 2 * 3 * (4 * (32 + 16) + 48 * 32)
    assert replace(MLA, values_in_keys=False).cost.nbytes == 2 * 3 * (4 + 48) * (32 + 16)
    assert (RAGGED.cost.nbytes, held_bytes(RAGGED)) == (2 * 64 * (12 + 62), 2 * 64 * (12 + 3 * 48))


@pytest.mark.parametrize("work", [DOCUMENTS, RAGGED, *TERMS], ids=lambda work: work.name)
def test_the_check_needs_the_option(work):
    q, k, v, error = data.attention_data(work)
    options = data.score_terms(work) | {"kv_lens": work.visible_keys}
    options |= {"mask": data.causal_mask(work)} if work.mask else {"causal": work.causal}
    assert error(reference.attention(q, k, v, **options)) < 1e-7
    assert error(reference.attention(q, k, v, causal=work.causal)) > 10 * data.tolerance(work)


def test_the_inputs_are_as_their_rows_say():
    assert np.unique(data.causal_mask(DOCUMENTS)).tolist() == [-65504, 0]
    q, k, _, _ = data.attention_data(replace(CAUSAL, score_gain=3, first_key_lead=20))
    scores = q[:, ::2].astype(float) @ k.swapaxes(2, 3) * 32**-0.5
    assert (scores[..., 0].mean(), scores[..., 1:].std()) == pytest.approx((20, 3), rel=0.1)
    _, k, v, _ = data.attention_data(RAGGED)
    assert np.shares_memory(k[0], k[1]) and not np.array_equal(k[0], k[1]) and not np.array_equal(k, v)


@pytest.mark.parametrize("work", [DOCUMENTS, RAGGED, MLA, *TERMS[1:]], ids=lambda work: work.name)
def test_operands_are_wrong_until_the_call(device, work):
    operands = attention_operands(device, work, 2)
    assert operands.error() == np.inf
    operands.call(1)
    assert operands.error() < data.tolerance(work)


def test_a_port_runs_its_own_route_and_is_not_tuned(device):
    works = [job.work for job in jobs(TINY, "ports")]
    assert {work.kernel for work in works} == {"staged", "cross", "cross_image", "noshuffle", "noshuffle_image"}
    assert tune.tune_works(device, works, TINY, print) == {}
    runner = OurRunner(device.index)
    for work in (replace(DECODE, kernel="staged"), Linear("Q5_K", 256, 512, 1, "noshuffle")):
        (trial,) = runner.prepare(work, TINY)
        assert work.kernel in trial.way and trial.error() < data.tolerance(work)
    runner.release()


def test_pytorch_is_given_the_same_calls(monkeypatch):
    """On the CPU's plain kernel. A graph there runs as it is captured, so its result must not be wiped."""
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    from benchmark_peers.torch_cuda import TorchRunner

    cuda = mock.MagicMock(**{"device_count.return_value": 1, "get_device_name.return_value": "A card"})
    cuda.graph.return_value = cuda.stream.return_value = contextlib.nullcontext()
    for name in (
        "device_count",
        "get_device_name",
        "set_device",
        "synchronize",
        "CUDAGraph",
        "Stream",
        "stream",
        "graph",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(cuda, name))
    for name in ("cuda", "fill_"):
        monkeypatch.setattr(torch.Tensor, name, lambda tensor, *_: tensor, raising=False)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 0)
    only, plain = torch.nn.attention.sdpa_kernel, torch.nn.attention.SDPBackend.MATH
    monkeypatch.setattr(torch.nn.attention, "sdpa_kernel", lambda _: only(plain))
    backends = {suite.FLASH: "FLASH_ATTENTION", suite.CUDNN: "CUDNN_ATTENTION", suite.EFFICIENT: "EFFICIENT_ATTENTION"}
    theirs = [job for job in jobs(TINY, "calls") if job.subject in backends]
    assert len(theirs) == 10
    for subject, work in theirs:
        trials = TorchRunner(backends[subject], "A card").prepare(work, TINY)
        assert max(trial.error() for trial in trials) < data.tolerance(work)
