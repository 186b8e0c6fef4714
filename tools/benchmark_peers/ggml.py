"""ggml's Vulkan back end, through ctypes.

A timed graph holds many copies of one operation. They write the same memory, so ggml puts a barrier between them, as
vkattn does. ggml takes queries and activations as fp32 and returns fp32, and is asked for fp32 sums.
"""

import ctypes
import re
import time
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import numpy as np

from vkattn.bench.data import Checker, attention_data, linear_data
from vkattn.bench.sizes import Sizes
from vkattn.bench.subject import Trial
from vkattn.bench.work import Attention, Linear, Work
from vkattn.dtypes import HostArray

_TYPES = {"F32": 0, "F16": 1, "Q4_0": 2, "Q4_1": 3, "Q5_0": 6, "Q5_1": 7, "Q8_0": 8, "Q2_K": 10, "Q3_K": 11}
_TYPES |= {"Q4_K": 12, "Q5_K": 13, "Q6_K": 14, "IQ4_NL": 20, "IQ4_XS": 23, "BF16": 30}
_FP32_SUMS = 10
_MOST_NODES = 4096
_Logger = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)


class _InitParams(ctypes.Structure):
    _fields_ = [("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool)]


# The result, and then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "log_set": (None, _Logger, c_void_p),
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "new_tensor_4d": (c_void_p, c_void_p, c_int, *[c_int64] * 4),
    "flash_attn_ext": (*[c_void_p] * 6, *[c_float] * 3),
    "flash_attn_ext_set_prec": (None, c_void_p, c_int),
    "mul_mat": (c_void_p,) * 4,
    "mul_mat_set_prec": (None, c_void_p, c_int),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "graph_clear": (None, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "graph_add_node": (None, c_void_p, c_void_p),
    "backend_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_alloc_buffer": (c_void_p, c_void_p, c_size_t),
    "backend_alloc_ctx_tensors": (c_void_p,) * 3,
    "backend_buffer_get_base": (c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_alloc": (c_int, *[c_void_p] * 3),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "backend_free": (None, c_void_p),
}
_VULKAN_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_vk_get_device_count": (c_int,),
    "backend_vk_init": (c_void_p, c_size_t),
    "backend_vk_get_device_description": (None, c_int, c_char_p, c_size_t),
}


class _Library:
    """The functions of both libraries, without their prefix."""

    def __init__(self, folder: Path) -> None:
        self._functions = {}
        for stem, signatures in (("libggml-base", _SIGNATURES), ("libggml-vulkan", _VULKAN_SIGNATURES)):
            file = min(folder.glob(f"{stem}.*"), default=None)
            if file is None:
                raise LookupError(f"{folder} has no {stem}; pass --ggml-libs")
            library = ctypes.CDLL(str(file), ctypes.RTLD_GLOBAL)
            for name, (result, *arguments) in signatures.items():
                function = self._functions[name] = getattr(library, f"ggml_{name}")
                function.restype, function.argtypes = result, arguments

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return self._functions[name]


class _Case:
    """One work's tensors, on a back end of its own so that it has its own scratch buffers."""

    def __init__(self, ggml: _Library) -> None:
        self._ggml = ggml
        self._backend = ggml.backend_vk_init(0)
        self.context = ggml.init(_InitParams(8 << 20, None, True))
        self._uploads: list[tuple[int, HostArray]] = []
        self._buffers: list[int] = []

    def tensor(self, array: HostArray, kind: str, shape: Sequence[int] = ()) -> int:
        tensor: int = self._ggml.new_tensor_4d(self.context, _TYPES[kind], *[*(shape or array.shape)[::-1], 1, 1][:4])
        self._uploads.append((tensor, np.ascontiguousarray(array)))
        return tensor

    def trial(self, operations: Sequence[int], calls: int, shape: tuple[int, ...], check: Checker) -> Trial:
        ggml = self._ggml
        if not ggml.backend_supports_op(self._backend, operations[0]):
            raise LookupError("ggml does not support it on this device")
        self._allocate(operations, 4 * int(np.prod(shape)))
        graph = ggml.new_graph_custom(self.context, 2 * _MOST_NODES, False)

        def run(rounds: int) -> float:
            nodes = max(min(rounds * calls, _MOST_NODES), len(operations))
            ggml.graph_clear(graph)
            for index in range(nodes):
                add = ggml.build_forward_expand if index < len(operations) else ggml.graph_add_node
                add(graph, operations[index % len(operations)])
            start = time.perf_counter()
            if ggml.backend_graph_compute(self._backend, graph) != 0:
                raise RuntimeError("ggml could not compute the graph")
            return (time.perf_counter() - start) * rounds * calls / nodes

        def error() -> float:
            out = np.empty(shape, np.float32)
            ggml.backend_tensor_get(operations[0], out.ctypes.data, 0, out.nbytes)
            return check(out)

        run(1)
        return Trial(run, calls, error)

    def _allocate(self, operations: Sequence[int], result_bytes: int) -> None:
        ggml = self._ggml
        result = self._keep(ggml.backend_alloc_buffer(self._backend, result_bytes + 4096))
        for operation in operations:
            ggml.backend_tensor_alloc(result, operation, ggml.backend_buffer_get_base(result))
        self._keep(ggml.backend_alloc_ctx_tensors(self.context, self._backend))
        while self._uploads:
            tensor, array = self._uploads.pop()
            ggml.backend_tensor_set(tensor, array.ctypes.data, 0, array.nbytes)

    def _keep(self, buffer: int | None) -> int:
        if buffer is None:
            raise MemoryError("ggml could not allocate its tensors")
        self._buffers.append(buffer)
        return buffer

    def free(self) -> None:
        self._ggml.backend_free(self._backend)
        for buffer in self._buffers:
            self._ggml.backend_buffer_free(buffer)
        self._ggml.free(self.context)


class GgmlRunner:
    def __init__(self, folder: Path, device_name: str) -> None:
        """The environment picks the device and the path."""
        self._ggml = ggml = _Library(folder)
        self._cases: list[_Case] = []
        log: list[bytes] = []
        self._logger = _Logger(lambda level, text, data: log.append(text))
        ggml.log_set(self._logger, None)
        if ggml.backend_vk_get_device_count() == 0:
            raise LookupError("ggml sees no Vulkan device")
        name = ctypes.create_string_buffer(256)
        ggml.backend_vk_get_device_description(0, name, len(name))
        if name.value.decode().strip() != device_name:
            raise LookupError(f"ggml opened {name.value.decode()}, and not {device_name}")
        path = re.search(r"matrix cores: \w+", b"".join(log).decode(errors="replace"))
        self.description = f"ggml {ggml.version().decode()}, {path[0] if path else 'path unknown'}"

    def release(self) -> None:
        while self._cases:
            self._cases.pop().free()

    def prepare(self, work: Work, sizes: Sizes) -> Sequence[Trial]:
        case = _Case(self._ggml)
        self._cases.append(case)
        if isinstance(work, Linear):
            return [self._linear(case, work, sizes)]
        assert isinstance(work, Attention)
        return [self._attention(case, work, sizes)]

    def _attention(self, case: _Case, work: Attention, sizes: Sizes) -> Trial:
        q, k, v, check = attention_data(work)
        query = case.tensor(q.astype(np.float32), "F32")
        mask = case.tensor(_causal_mask(work.kv_len), "F16") if work.causal else None
        operations = []
        for _ in range(sizes.copies(work)):
            keys, values = case.tensor(k, "F16"), case.tensor(v, "F16")
            operation = self._ggml.flash_attn_ext(case.context, query, keys, values, mask, work.head_dim**-0.5, 0, 0)
            self._ggml.flash_attn_ext_set_prec(operation, _FP32_SUMS)
            operations.append(operation)
        shape = (work.batch, work.q_len, work.heads, work.head_dim)
        return case.trial(operations, sizes.calls(work), shape, lambda out: check(out.swapaxes(1, 2)))

    def _linear(self, case: _Case, work: Linear, sizes: Sizes) -> Trial:
        blocks, x, check = linear_data(work)
        operations = []
        # Each has activations of its own, or ggml would convert them once for all.
        for _ in range(max(sizes.copies(work), 2)):
            weights = case.tensor(blocks, work.format, (work.rows, work.depth))
            operations.append(self._ggml.mul_mat(case.context, weights, case.tensor(x, "F32")))
            self._ggml.mul_mat_set_prec(operations[-1], _FP32_SUMS)
        return case.trial(operations, sizes.calls(work), (work.tokens, work.rows), check)


def _causal_mask(length: int) -> HostArray:
    """ggml has no causal switch; it skips the tiles that the mask hides."""
    line = np.where(np.arange(2 * length - 1) < length, 0, -np.inf).astype(np.float16)
    return np.lib.stride_tricks.sliding_window_view(line, length)[::-1]
