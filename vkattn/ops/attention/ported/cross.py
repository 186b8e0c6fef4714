"""Attention through ncnn's shaders: qk_cross, softmax and qkv_cross, in fp32, on a piece of the queries at a time."""

from collections.abc import Iterator

from vkattn.core.copy import copy
from vkattn.core.tensor import Tensor
from vkattn.integers import round_up, spans
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.ported.dense_mask import dense_mask, diagonal_of, mask_planes, needs_mask, refuse_options
from vkattn.ports.ncnn.plan import CrossPiece, CrossProblem, Packs, ncnn_packs, plan_cross
from vkattn.ports.ncnn.stacks import Form, Stack
from vkattn.ports.ncnn.steps import launch_qk, launch_qk_blocked, launch_qkv, launch_qkv_blocked, launch_softmax
from vkattn.ports.scratch import Scratch
from vkattn.ports.workgroups import Slice, cut_queries

# Padding lets qk_cross_pack1to4 and qkv_cross_pack4 take any sizes.
_PADDED = Packs(queries=4, depth=1, values=4)


def run_cross(call: AttentionCall, images: bool, *, pack_as_ncnn: bool = False) -> None:
    """`pack_as_ncnn` pads nothing, and picks among the sibling shaders as ncnn's layer does."""
    route = "cross_image" if images else "cross"
    refuse_options(call, route)
    form = Form.on(call.device, "fp32", images, f'kernel="{route}"')
    batch, heads, q_len, head_dim = call.q.shape
    _, kv_heads, kv_len, value_dim = call.v.shape
    problem = CrossProblem(batch, heads, heads // kv_heads, q_len, kv_len, head_dim, value_dim)
    packs = ncnn_packs(problem) if pack_as_ncnn else _PADDED
    problem = problem._replace(causal=packs == _PADDED and diagonal_of(call) is not None)
    piece = plan_cross(call.device.capabilities, problem, packs, form.image_side(call.device))
    pipeline = _Pipeline(call, problem, piece, packs, form)
    for items in _cut(batch, piece.items):
        for some_heads in _cut(heads, piece.heads):
            pipeline.run(items, some_heads)


def _cut(size: int, step: int) -> Iterator[range]:
    return (range(start, start + length) for start, length in spans(size, step))


def _narrow(tensor: Tensor, *parts: range) -> Tensor:
    for axis, part in enumerate(parts):
        tensor = tensor.narrow(axis, part.start, len(part))
    return tensor


class _Pipeline:
    """Holds the scratch of the largest piece. Every piece uses it, so a graph holds no more than a call does."""

    def __init__(self, call: AttentionCall, problem: CrossProblem, piece: CrossPiece, packs: Packs, form: Form) -> None:
        self._call, self._problem, self._piece, self._packs = call, problem, piece, packs
        self._scratch = Scratch(call.device)
        count, queries, keys = piece.items * piece.heads, piece.queries, problem.kv_len

        def stack(name: str, pack: int, rows: int, columns: int) -> Stack:
            return Stack.empty(call.device, name, form, pack, (count, rows, columns))

        self._q = stack("q", packs.depth, problem.head_dim, queries)
        self._k = stack("k", packs.depth, problem.head_dim, keys)
        self._v = stack("v", packs.values, problem.value_dim, keys)
        self._scores = stack("scores", packs.queries, queries, keys)
        self._probs = stack("probs", packs.queries, queries, keys)
        self._context = stack("context", packs.values, problem.value_dim, queries)
        self._mask = None
        if needs_mask(call):
            planes = 1 if mask_planes(call, piece.items, piece.heads) == (1, 1) else count
            self._mask = Stack.empty(call.device, "mask", form, packs.queries, (planes, queries, keys), planar=True)

    def run(self, items: range, heads: range) -> None:
        call, problem = self._call, self._problem
        count, keys, group = len(items) * len(heads), problem.kv_len, problem.group
        kv_heads = range(heads.start // group, heads[-1] // group + 1)
        k = self._k.holding(count, problem.head_dim, keys)
        v = self._v.holding(count, problem.value_dim, keys)
        k.fill(self._transposed("k", _narrow(call.k, items, kv_heads)), group=group)
        v.fill(self._transposed("v", _narrow(call.v, items, kv_heads)), group=group)

        blocked = self._packs == _PADDED
        for part in cut_queries(problem.q_len, self._piece.queries, keys, diagonal_of(call) if blocked else None):
            padded = round_up(len(part.queries), self._packs.queries)
            q = self._q.holding(count, problem.head_dim, padded)
            q.fill(self._transposed("q", _narrow(call.q, items, heads, part.queries)), scale=call.scale)
            scores, probs = (stack.holding(count, padded, part.keys) for stack in (self._scores, self._probs))
            context = self._context.holding(count, problem.value_dim, padded)
            (launch_qk_blocked if blocked else launch_qk)(q, k, self._packed_mask(items, heads, part), scores)
            launch_softmax(scores, probs)
            (launch_qkv_blocked if blocked else launch_qkv)(probs, v, context)
            self._deliver(context, _narrow(call.out, items, heads, part.queries))

    def _packed_mask(self, items: range, heads: range, part: Slice) -> Stack | None:
        mask = dense_mask(self._call, items, heads, part, scratch=self._scratch)
        if mask is None or self._mask is None:
            return None
        if mask.shape[:2] != (1, 1):
            mask = mask.broadcast_to((len(items), len(heads), *mask.shape[2:]))
        return self._mask.holding(mask.shape[0] * mask.shape[1], *mask.shape[2:]).fill(mask)

    def _fits(self, view: Tensor) -> bool:
        """A piece is small, but its strides may spread it over more than one binding reaches."""
        return view.span_bytes <= view.device.capabilities.limits.binding_reach

    def _transposed(self, role: str, view: Tensor) -> Tensor:
        return (view if self._fits(view) else self._scratch.copied(role, view)).permute(0, 1, 3, 2)

    def _deliver(self, context: Stack, out: Tensor) -> None:
        target = out if self._fits(out) else self._scratch.take("out", out.shape, out.dtype)
        context.copy_to(target.permute(0, 1, 3, 2))
        if target is not out:
            copy(target, out)
