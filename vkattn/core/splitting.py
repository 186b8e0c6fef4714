"""Halves work until each part is within a device's limits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vkattn.core.tensor import Shape, Tensor
from vkattn.integers import ceil_div, halves

# For each leading axis of a tensor, the axis of the work that it runs along. None is an axis that is never cut.
Axes = Sequence[int | None]


class Part(NamedTuple):
    """A box within work of the shape `whole`."""

    origin: Shape
    shape: Shape
    whole: Shape

    def of(self, tensor: Tensor, axes: Axes | None = None) -> Tensor:
        """This part's view of a tensor, whose axes are by default those of the work.

        Where the tensor is n times shorter than the work, n steps share an element, as query heads share a KV head.
        """
        if self.shape != self.whole:
            for own, axis in enumerate(range(len(self.shape)) if axes is None else axes):
                if axis is not None and self.shape[axis] != self.whole[axis]:
                    sharing = self.whole[axis] // tensor.shape[own]
                    tensor = tensor.narrow(own, self.origin[axis] // sharing, ceil_div(self.shape[axis], sharing))
        return tensor


def split(
    shape: Shape,
    bound: Sequence[tuple[Tensor | None, Axes]],
    axis_over_limit: Callable[[Part], int | None],
    units: Shape | None = None,
) -> Iterator[Part]:
    """The parts of work of `shape`, in order.

    A part is halved while the device cannot bind its view of one of the tensors in `bound`, and then while
    `axis_over_limit` names an axis. A cut falls on a multiple of the axis's unit, if the part is longer than that.
    A part that cannot be cut is given as it is, for `launch` to refuse.
    """
    large = [(tensor, axes) for tensor, axes in bound if tensor is not None and tensor.buffer.nbytes > _reach(tensor)]
    pending = [Part((0,) * len(shape), shape, shape)]
    while pending:
        part = pending.pop()
        axis = _axis_too_wide(part, large) if large else None
        if axis is None:
            axis = axis_over_limit(part)
        if axis is None or part.shape[axis] <= 1:
            yield part
            continue
        for start, length in reversed(halves(part.shape[axis], units[axis] if units else 1)):
            pending.append(
                Part(_with(part.origin, axis, part.origin[axis] + start), _with(part.shape, axis, length), shape)
            )


def _axis_too_wide(part: Part, bound: Sequence[tuple[Tensor, Axes]]) -> int | None:
    """Of the widest view that cannot be bound and that a cut would shorten, the axis that adds most to its span."""
    views = [(part.of(tensor, axes), axes) for tensor, axes in bound]
    for view, axes in sorted(views, key=lambda pair: -pair[0].span_bytes):
        extents = {
            axis: (view.shape[own] - 1) * abs(view.strides[own]) for own, axis in enumerate(axes) if axis is not None
        }
        if view.span_bytes > _reach(view) and any(extents.values()):
            return max(extents, key=extents.__getitem__)
    return None


def _reach(tensor: Tensor) -> int:
    return tensor.device.capabilities.limits.binding_reach


def _with(values: Shape, axis: int, value: int) -> Shape:
    return (*values[:axis], value, *values[axis + 1 :])
