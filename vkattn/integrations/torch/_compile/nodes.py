"""What the passes know of the nodes of an ATen graph: shapes, which values are constant, and which are views."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

aten = torch.ops.aten
Size = Any  # an int, or with dynamic shapes a SymPy expression of the inputs' sizes

DTYPES = {torch.float32: "float32", torch.float16: "float16", torch.bfloat16: "bfloat16", torch.bool: "bool"}
COPIES = {aten.clone.default, aten.alias.default, aten.detach.default}  # no graph writes in place, so they are free
RESHAPES = {aten.reshape.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default}
SLICES = {aten.slice.Tensor, aten.select.int}
VIEWS = {*COPIES, *RESHAPES, *SLICES, aten.permute.default, aten.expand.default}
CASTS = {aten._to_copy.default, torch.ops.prims.convert_element_type.default}
_READS_SIZE = {aten.sym_size.int, aten.sym_numel.default, aten.sym_stride.int}
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Spec(NamedTuple):
    """A CPU tensor whose shape follows from those of the graph's inputs."""

    shape: tuple[Size, ...]
    dtype: Any
    strides: tuple[Size, ...] | None = None  # None is C order


class Sizes:
    """The values that the graph's symbols have in one call."""

    def __init__(self, symbols: dict[Size, int]) -> None:
        self._symbols = symbols
        self._known: dict[Size, int] = {}

    def of(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        if size not in self._known:
            self._known[size] = int(size.xreplace(self._symbols))
        return self._known[size]

    def all(self, sizes: Iterable[Size]) -> tuple[int, ...]:
        return tuple(map(self.of, sizes))


def symbols_in(traced: Any, given: Any) -> dict[Size, Any]:
    """The symbols that an input of the graph defines, each with its value in `given`."""
    pairs = [(traced, given)]
    if isinstance(traced, torch.Tensor) and traced.layout == torch.strided:
        pairs = list(zip((*traced.shape, *traced.stride()), (*given.shape, *given.stride()), strict=True))
    return {size.node.expr: value for size, value in pairs if type(size) is torch.SymInt and size.node.expr.is_Symbol}


def annotate(graph: Graph, weights: Iterable[Node], sizes: Node) -> None:
    """Give each node its `Spec`, and mark as constant what depends only on `weights` and on sizes.

    From now on sizes are read from `sizes`, the first placeholder: the tensor that has them may be on the device.
    """
    inputs = [node for node in graph.nodes if node.op == "placeholder"]
    known = {symbol for node in inputs for symbol in symbols_in(node.meta.get("val"), node.meta.get("val"))}

    def is_known(*numbers: Any) -> bool:
        return all(each.node.expr.free_symbols <= known for each in numbers if isinstance(each, _SYMBOLIC))

    for node in (*weights, sizes):
        node.meta["constant"] = True
    for node in graph.nodes:
        value = node.meta.get("val")
        is_plain = isinstance(value, torch.Tensor) and value.device.type == "cpu" and value.layout == torch.strided
        if is_plain and is_known(*value.shape, *value.stride()):
            node.meta["spec"] = Spec(_expressions(value.shape), value.dtype, _expressions(value.stride()))
        if node.target in (aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default  # a download may have other strides than were traced
        if isinstance(value, (*_SYMBOLIC, int, float)):
            if node.target in _READS_SIZE and is_known(value):
                node.target, node.args = _reader(*_expressions([value])), (sizes,)
            node.meta["constant"] = is_known(value) and all(map(is_constant, node.all_input_nodes))
        elif node.op == "get_attr":
            node.meta["constant"] = is_plain
        elif node.op == "call_function" and (spec(node) or isinstance(value, tuple | list)) and is_pure(node):
            if node.target is aten.full_like.default:  # it needs only the layout of its input
                layout = [[size_node(node, size) for size in each] for each in (spec(node).shape, spec(node).strides)]
                node.update_arg(0, insert(node, aten.empty_strided.default, layout, spec(node), dtype=value.dtype))
            node.meta["constant"] = all(map(is_constant, node.all_input_nodes))


def _expressions(sizes: Iterable[Any]) -> tuple[Size, ...]:
    found = (size.node.expr if isinstance(size, torch.SymInt) else size for size in sizes)
    return tuple(int(size) if getattr(size, "is_number", False) else size for size in found)


def _reader(size: Size) -> Callable[[Sizes], int]:
    def read_size(sizes: Sizes) -> int:
        return sizes.of(size)

    return read_size


def size_node(before: Node, size: Size) -> Any:
    """`size` as an argument of a new node."""
    return size if isinstance(size, int) else insert(before, _reader(size), [next(iter(before.graph.nodes))], None)


def is_pure(node: Node) -> bool:
    """Whether equal arguments give equal results. Operators from outside PyTorch are not taken to."""
    if node.target in (operator.getitem, aten._scaled_dot_product_flash_attention_for_cpu.default):
        return True  # the latter takes no dropout
    is_pytorchs = getattr(node.target, "namespace", None) in ("aten", "prims")
    return is_pytorchs and torch.Tag.nondeterministic_seeded not in node.target.tags and not node.is_impure()


def has_effects(node: Node) -> bool:
    """Whether it may do more than give its result, such as drawing random numbers."""
    return isinstance(node.target, torch._ops.OperatorBase) and not is_pure(node)


def reads_storage(graph: Graph) -> bool:
    """Whether it has an operator that goes by strides, so that each of the host's tensors needs the traced ones."""
    return any(
        is_call(node, aten.as_strided.default, aten.as_strided_scatter.default, aten.as_strided_copy.default)
        for node in graph.nodes
    )


def spec(node: Any) -> Any:
    """Its `Spec`, or None."""
    return node.meta.get("spec") if isinstance(node, Node) else None


def is_constant(value: Any) -> bool:
    return not isinstance(value, Node) or bool(value.meta.get("constant"))


def fits_device(node: Any) -> bool:
    found = spec(node)
    return found is not None and found.dtype in DTYPES and 0 not in found.shape


def is_float(*nodes: Any) -> bool:
    return all(fits_device(node) and spec(node).dtype != torch.bool for node in nodes)


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def arguments(node: Node) -> dict[str, Any]:
    """Those of an ATen operator by name, with the defaults."""
    schema = node.target._schema.arguments
    given = dict(zip((each.name for each in schema), node.args, strict=False))
    return {each.name: each.default_value for each in schema} | given | dict(node.kwargs)


def source(node: Node, through: Iterable[Any]) -> Node:
    """What `node` is made from by a chain of such operators. It ends at a cast to anything but the device's floats."""
    while is_call(node, *through) and (node.target not in CASTS or is_float(node)):
        node = node.args[0]
    return node


def insert(before: Node, target: Any, args: Sequence[Any], result: Spec | None, **kwargs: Any) -> Node:
    """A new call of a pure function."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args), kwargs)
    node.meta.update(spec=result, constant=all(map(is_constant, node.all_input_nodes)))
    return node


def reshaped(before: Node, x: Node, shape: tuple[Size, ...]) -> Node:
    sizes = [size_node(before, size) for size in shape]
    return insert(before, aten.reshape.default, (x, sizes), Spec(shape, spec(x).dtype))


def replace(old: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Compute `old` with another call, which is never a constant. What only `old` used is erased."""
    new = insert(old, target, args, spec(old), **kwargs)
    new.meta["constant"] = False
    old.replace_all_uses_with(new)
    erase(old)
    return new


def erase(node: Node) -> None:
    """Remove a node that is not used, and the pure ones that only it used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        if not each.users and not each._erased and each.op == "call_function" and is_pure(each):
            erase(each)
