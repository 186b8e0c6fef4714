"""Checks the arguments of the public qk_cross and qkv_cross functions, and runs them."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from vkattn.compiler.library import load_module
from vkattn.core.arguments import flag, one_of
from vkattn.core.arrays import ArrayLike, DeviceLike
from vkattn.core.tensor import Shape, Tensor
from vkattn.dtypes import DEVICE_FLOATS
from vkattn.errors import ArgumentTypeError, InvalidArgumentError
from vkattn.ports.call import PortCall, is_bindable
from vkattn.ports.ncnn.stacks import Form, Stack
from vkattn.ports.ncnn.steps import launch_qk, launch_qkv
from vkattn.ports.ncnn.variants import PRECISIONS, SUFFIXES


@dataclass(frozen=True)
class Options:
    path: str = "buffer"
    precision: str = "fp32"
    packed: bool = False
    specialize: bool = False
    out: ArrayLike = None
    device: DeviceLike | None = None

    def __post_init__(self) -> None:
        one_of("path", self.path, ("buffer", "image"))
        one_of("precision", self.precision, PRECISIONS)
        flag("packed", self.packed)
        flag("specialize", self.specialize)

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "Options":
        names = [field.name for field in fields(cls)]
        for name in keywords.keys() - names:
            raise ArgumentTypeError(f"{name} is not an option; they are {', '.join(names)}")
        return cls(**keywords)


class _Operand(NamedTuple):
    name: str
    pack: int
    shape: Shape  # [matrices, rows, columns], in elements
    planar: bool = False


class _CrossCall:
    """The arrays of one call, as [matrices, rows, columns] or, if `packed`, as the shader holds them."""

    def __init__(self, kernel: str, options: Options, **given: ArrayLike) -> None:
        self._kernel, self._options = kernel, options
        self._port = PortCall(options.device, options.out, **given)
        self._first = next(iter(given))
        self._sizes: dict[str, tuple[int, str]] = {}
        self.device = self._port.device

    def operand(self, name: str, pack: int, *axes: str, planar: bool = False) -> _Operand:
        """Check the argument, whose last axis but one is packed."""
        stored = Form(self._options.precision, "buffer").dtype(pack)
        self._port.dtype(name, allowed=(stored,) if self._options.packed else DEVICE_FLOATS)
        *outer, rows_axis, columns_axis = axes
        if self._options.packed and pack == 4:
            *count, height, columns, _ = self._port.shape(name, *outer, f"{rows_axis} / 4", columns_axis, 4)
            rows = 4 * height
        else:
            *count, rows, columns = self._port.shape(name, *axes)
        size, owner = self._sizes.setdefault(rows_axis, (rows, name))
        if rows != size:
            raise InvalidArgumentError(f"{name} has {rows_axis} = {rows}; pass {size}, as in {owner}")
        self._sizes.setdefault(columns_axis, (columns, name))
        self.require_multiple(rows_axis, pack)
        return _Operand(name, pack, (count[0] if count else 1, rows, columns), planar)

    def mask(self, pack: int) -> _Operand | None:
        if "mask" not in self._port:
            return None
        shape = self._port.array("mask").shape
        rank = len(shape) - (self._options.packed and pack == 4)
        if rank not in (2, 3):
            raise InvalidArgumentError(f"mask has shape {shape}; pass [q_len, kv_len] or [heads, q_len, kv_len]")
        return self.operand("mask", pack, *("heads", "q_len", "kv_len")[-rank:], planar=True)

    def require_multiple(self, axis: str, pack: int) -> None:
        size, owner = self._sizes[axis]
        if size % pack:
            raise InvalidArgumentError(
                f"{owner} has {axis} = {size}, but {self._kernel} packs it in fours; pad it, or use a sibling"
            )

    def open(self, result: _Operand, *inputs: _Operand | None) -> list[Stack]:
        """Stacks for the result and for the inputs that are given, the latter filled. It refuses before it runs."""
        options, port = self._options, self._port
        count, rows, columns = result.shape
        form = Form.on(self.device, options.precision, options.path == "image", f"{self._kernel} on images")
        if options.packed:
            shape = (count, rows // 4, columns, 4) if result.pack == 4 else result.shape
            self._output = port.output(shape, form.dtype(result.pack), options.out)
        else:
            self._output = port.output(result.shape, port.dtype(self._first, allowed=DEVICE_FLOATS), options.out)
        variant = form.variant(self._kernel)
        self.device.require(load_module(variant).features, variant)

        given = [operand for operand in inputs if operand is not None]
        tensors = [port.tensor(operand.name) for operand in given]
        stacks = [self._stack(form, *each) for each in zip([result, *given], [self._output, *tensors], strict=True)]
        for stack, tensor in zip(stacks[1:], tensors, strict=True):
            if stack.storage is not tensor:
                stack.fill(self._view(stack, tensor))
        return stacks

    def finish(self, result: Stack) -> ArrayLike:
        if result.storage is not self._output:
            result.copy_to(self._view(result, self._output))
        return self._port.result(self._output)

    def _stack(self, form: Form, operand: _Operand, tensor: Tensor) -> Stack:
        """The tensor itself where the shader can take it as it is."""
        name, pack, (count, rows, columns), planar = operand
        in_order = self._options.packed or pack == 1
        if form.path == "buffer" and in_order and is_bindable(tensor) and tensor.dtype == form.dtype(pack):
            return Stack(self.device, tensor, form, pack, count, rows // pack, columns, planar)
        return Stack.empty(self.device, name, form, pack, operand.shape, planar)

    def _view(self, stack: Stack, tensor: Tensor) -> Tensor:
        if self._options.packed:
            return tensor.reshape(1, stack.count, stack.height, stack.width, stack.pack).permute(0, 1, 2, 4, 3)
        return tensor.reshape(1, stack.count, stack.height * stack.pack, stack.width)


def run_qk(from_pack: int, to_pack: int, q: ArrayLike, k: ArrayLike, mask: ArrayLike, options: Options) -> ArrayLike:
    call = _CrossCall("qk_cross" + SUFFIXES[from_pack, to_pack], options, q=q, k=k, mask=mask)
    queries = call.operand("q", from_pack, "heads", "head_dim", "q_len")
    keys = call.operand("k", from_pack, "heads", "head_dim", "kv_len")
    call.require_multiple("q_len", to_pack)
    addend = call.mask(to_pack)
    heads, _, q_len = queries.shape
    result = _Operand("scores", to_pack, (heads, q_len, keys.shape[2]))
    with call.device.operation():
        scores, q_stack, k_stack, *masks = call.open(result, queries, keys, addend)
        launch_qk(q_stack, k_stack, masks[0] if masks else None, scores, options.specialize)
        return call.finish(scores)


def run_qkv(from_pack: int, to_pack: int, probs: ArrayLike, v: ArrayLike, options: Options) -> ArrayLike:
    call = _CrossCall("qkv_cross" + SUFFIXES[from_pack, to_pack], options, probs=probs, v=v)
    weights = call.operand("probs", from_pack, "heads", "q_len", "kv_len")
    values = call.operand("v", to_pack, "heads", "head_dim", "kv_len")
    heads, q_len, _ = weights.shape
    result = _Operand("context", to_pack, (heads, values.shape[1], q_len))
    with call.device.operation():
        context, probs_stack, v_stack = call.open(result, weights, values)
        launch_qkv(probs_stack, v_stack, context, options.specialize)
        return call.finish(context)
