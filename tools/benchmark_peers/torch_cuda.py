"""PyTorch's attention back ends on CUDA, timed in CUDA graphs."""

import functools
from collections.abc import Sequence
from typing import Any

from vkattn.bench.data import AttentionData, attention_data
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Attention, Work


class TorchRunner:
    def __init__(self, backend: str, device_name: str) -> None:
        """`backend` is a member of `SDPBackend`."""
        import torch
        import torch.nn.attention

        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        if not names:
            raise LookupError("PyTorch sees no CUDA device")
        if device_name not in names and not (len(names) == 1 and "NVIDIA" in device_name):
            raise LookupError(f"PyTorch sees {', '.join(names)}, and not {device_name}")
        index = names.index(device_name) if device_name in names else 0
        torch.cuda.set_device(index)
        self._torch, self._backend = torch, getattr(torch.nn.attention.SDPBackend, backend)
        cudnn = f", cuDNN {torch.backends.cudnn.version()}" if backend == "CUDNN_ATTENTION" else ""
        self.description = f"PyTorch {torch.__version__}{cudnn}, on {names[index]}"

    def release(self) -> None:
        self._torch.cuda.empty_cache()

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        assert isinstance(work, Attention)
        data = attention_data(work)
        q, k, v = (self._torch.from_numpy(array).cuda() for array in data[:3])
        copies = [(k, v), *((k.clone(), v.clone()) for _ in range(sizes.copies(work) - 1))]
        queries = {"enable_gqa" if work.heads != work.kv_heads else "": q}
        if work.q_len == 1 and work.heads != work.kv_heads:
            queries["group folded into the queries"] = q.reshape(work.batch, work.kv_heads, -1, work.head_dim)
        trials, refusals = [], []
        for way, query in queries.items():
            try:
                trials.append(self._trial(work, data, way, query, copies, sizes.calls(work)))
            except RuntimeError as refusal:
                refusals.append(refusal)
        if not trials:
            raise refusals[0]
        return trials

    def _trial(self, work: Attention, data: AttentionData, way: str, q: Any, copies: list[Any], calls: int) -> Trial:
        torch, check, shape = self._torch, data.error, data.q.shape
        attend = functools.partial(
            torch.nn.functional.scaled_dot_product_attention, q, is_causal=work.causal, enable_gqa=way == "enable_gqa"
        )
        graph = torch.cuda.CUDAGraph()
        with torch.no_grad(), torch.nn.attention.sdpa_kernel(self._backend):
            # Plans and workspaces must exist before a capture, and be made on another stream than the default.
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(2):
                    attend(*copies[0])
            torch.cuda.synchronize()
            with torch.cuda.graph(graph):
                for index in range(calls):
                    out = attend(*copies[index % len(copies)])
        out.fill_(float("nan"))

        # A CUDA graph does not keep its inputs alive, so this does.
        def replay(inputs: object = (q, copies)) -> None:
            graph.replay()

        run = repeated(replay, torch.cuda.synchronize)
        run(1)
        return Trial(run, calls, lambda: check(out.cpu().numpy().reshape(shape)), way)
