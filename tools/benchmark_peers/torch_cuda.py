"""PyTorch's attention back ends and FlexAttention on CUDA, timed in CUDA graphs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from vkattn.bench.data import AttentionData, attention_data, score_terms
from vkattn.bench.functions import flex_data, functions_of
from vkattn.bench.packed import PackedData, packed_data
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.timing import repeated
from vkattn.bench.work import Attention, Flex, Packed, Work


class CudaRunner:
    def __init__(self, device_name: str) -> None:
        import torch

        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        if not names:
            raise LookupError("PyTorch sees no CUDA device")
        if device_name not in names and not (len(names) == 1 and "NVIDIA" in device_name):
            raise LookupError(f"PyTorch sees {', '.join(names)}, and not {device_name}")
        index = names.index(device_name) if device_name in names else 0
        torch.cuda.set_device(index)
        self._torch = torch
        self.description = f"PyTorch {torch.__version__}, on {names[index]}"

    def release(self) -> None:
        self._torch.cuda.empty_cache()

    def _upload(self, array: Any) -> Any:
        if array.dtype.name == "bfloat16":  # which `from_numpy` does not know
            return self._upload(array.view("int16")).view(self._torch.bfloat16)
        return self._torch.from_numpy(array).cuda()

    def _inputs(self, data: AttentionData | PackedData, copies: int) -> tuple[Any, list[Any]]:
        """Q, and the copies of K and V."""
        q, k, v = map(self._upload, data[:3])
        return q, [(k, v), *((k.clone(), v.clone()) for _ in range(copies - 1))]

    def _trial(
        self, attend: Callable[..., Any], copies: list[Any], calls: int, data: AttentionData | PackedData, way: str = ""
    ) -> Trial:
        """`attend` takes K and V."""
        torch, check, shape = self._torch, data.error, (*data.q.shape[:-1], data.v.shape[-1])
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.no_grad():
            # Plans and workspaces must exist before a capture, and be made on another stream than the default.
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                for index in range(max(len(copies), 2)):
                    attend(*copies[index % len(copies)])
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                for index in range(calls):
                    out = attend(*copies[index % len(copies)])
        out.fill_(float("nan"))

        # A CUDA graph does not keep its inputs alive, so this does.
        def replay(inputs: object = (attend, copies)) -> None:
            graph.replay()

        run = repeated(replay, torch.cuda.synchronize)
        run(1)
        return Trial(run, calls, lambda: check(out.float().cpu().numpy().reshape(shape)), way)


class TorchRunner(CudaRunner):
    def __init__(self, backend: str, device_name: str) -> None:
        """`backend` is a member of `SDPBackend`."""
        import torch.nn.attention

        super().__init__(device_name)
        self._backend = getattr(torch.nn.attention.SDPBackend, backend)
        if backend == "CUDNN_ATTENTION":
            self.description = self.description.replace(", on", f", cuDNN {torch.backends.cudnn.version()}, on", 1)

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        if isinstance(work, Packed):
            return [self._packed_trial(work, sizes)]
        assert isinstance(work, Attention)
        data = attention_data(work)
        q, copies = self._inputs(data, sizes.copies(work))
        if work.values_in_keys:
            copies = [(k, k[..., : work.value_dim]) for k, _ in copies]
        bias = self._upload(score_terms(work)["bias"]) if work.score_term else None
        queries = {"enable_gqa" if work.heads != work.kv_heads else "": q}
        if self._backend.name == "EFFICIENT_ATTENTION":
            queries.pop("enable_gqa", None)  # it refuses that, with a page of warnings
        if work.q_len == 1 and work.heads != work.kv_heads:
            queries["group folded into the queries"] = q.reshape(work.batch, work.kv_heads, -1, work.head_dim)
        sdpa = self._torch.nn.functional.scaled_dot_product_attention
        trials, refusals = [], []
        for way, query in queries.items():
            attend = functools.partial(
                sdpa, query, attn_mask=bias, is_causal=work.causal, enable_gqa=way == "enable_gqa"
            )
            try:
                with self._torch.nn.attention.sdpa_kernel(self._backend):
                    trials.append(self._trial(attend, copies, sizes.calls(work), data, way))
            except RuntimeError as refusal:
                refusals.append(refusal)
        if not trials:
            raise refusals[0]
        return trials

    def _packed_trial(self, work: Packed, sizes: Sizes) -> Trial:
        """On FlashAttention-2, whose varlen kernel takes GQA as it is."""
        data = packed_data(work)
        q, copies = self._inputs(data, sizes.copies(work))
        starts, longest = self._upload(data.starts), max(work.q_lens)
        forward = self._torch.ops.aten._flash_attention_forward.default

        def attend(k: Any, v: Any) -> Any:
            options = {"dropout_p": 0.0, "is_causal": True, "return_debug_mask": False}
            return forward(q, k, v, starts, starts, longest, longest, **options)[0]

        return self._trial(attend, copies, sizes.calls(work), data, "varlen")


class FlexRunner(CudaRunner):
    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention

        assert isinstance(work, Flex)
        data = flex_data(work)
        q, copies = self._inputs(data, sizes.copies(work))
        functions = functions_of(work, self._torch, self._upload)
        blocks = create_block_mask(functions["mask_mod"], None, None, work.length, work.length, device=q.device)
        # With fullgraph, a function that does not compile raises, and is not timed unfused.
        compiled = self._torch.compile(flex_attention, dynamic=False, fullgraph=True)
        attend = functools.partial(compiled, q, score_mod=functions["score_mod"], block_mask=blocks, enable_gqa=True)
        return [self._trial(attend, copies, sizes.calls(work), data)]
