"""Whole models in eager PyTorch: on CPU threads in fp32, and on CUDA in fp16 with the copies there and back."""

from collections.abc import Callable, Sequence
from typing import Any

from benchmark_peers.torch_cuda import CudaRunner
from vkattn.bench.forward import forward_trial
from vkattn.bench.generation import CPU_THREADS, generation_trial
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.work import Forward, Generation, Work


class EagerCpuRunner:
    def __init__(self) -> None:
        import torch

        torch.set_num_threads(CPU_THREADS)
        self.description = f"PyTorch {torch.__version__}, on {CPU_THREADS} CPU threads"

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        if isinstance(work, Generation):
            return [generation_trial(work, "sdpa")]
        assert isinstance(work, Forward)
        return [forward_trial(work, "float32", lambda model: model)]

    def release(self) -> None:
        """It has nothing on a device."""


class EagerCudaRunner(CudaRunner):
    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Forward)
        return [forward_trial(work, "float16", _on_cuda)]


def _on_cuda(model: Any) -> Callable[..., list[Any]]:
    model.cuda()

    def call(**inputs: Any) -> list[Any]:
        outputs = model(**{name: each.cuda() for name, each in inputs.items()})
        return [each.cpu() for each in outputs.to_tuple()]

    return call
