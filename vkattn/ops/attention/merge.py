"""`vkattn.merge_states`."""

from collections.abc import Sequence
from typing import Any

from vkattn.core.arguments import check_size, head_major
from vkattn.core.arrays import (
    ArrayLike,
    DeviceLike,
    as_array,
    common_device,
    deliver,
    refuse_host_result_in_capture,
    resident,
    to_device,
)
from vkattn.core.copy import copy
from vkattn.core.splitting import Part, split
from vkattn.core.tensor import Tensor
from vkattn.core.torch_calls import torch_guarded
from vkattn.dtypes import FLOAT32, HOST_FLOATS, device_dtype
from vkattn.errors import InvalidArgumentError
from vkattn.integers import ceil_div
from vkattn.ops.attention import launchers
from vkattn.ops.attention.plan.splits import merge_shape


@torch_guarded
def merge_states(
    outputs: Sequence[ArrayLike], lses: Sequence[ArrayLike], *, layout: str = "bhsd", device: DeviceLike | None = None
) -> tuple[Any, Any]:
    """Join attention over disjoint sets of keys into (result, lse) over all of them.

    `outputs` and `lses` hold what `attention(..., return_lse=True)` gave for each set, as lists or stacked along a
    first axis. A set that a query saw nothing of has an LSE of −∞, and counts for nothing. Give `sinks` to one of the
    calls only. States whose every key is under a huge finite mask cannot be weighed, as that mask is all that is left
    of their float32 LSEs: they count equally. Hide keys with a bool mask or −∞.
    """
    outputs, lses = _unstack(outputs, "outputs"), _unstack(lses, "lses")
    if len(outputs) != len(lses) or not outputs:
        raise InvalidArgumentError(f"outputs has {len(outputs)} parts and lses {len(lses)}; pass one or more of each")
    values = {f"outputs[{i}]": head_major(array, f"outputs[{i}]", layout) for i, array in enumerate(outputs)}
    logs = {f"lses[{i}]": as_array(array, f"lses[{i}]") for i, array in enumerate(lses)}
    first = values["outputs[0]"]
    if first.shape[3] == 0:
        raise InvalidArgumentError("outputs[0] has a head size of 0; it must be at least 1")
    for name, array in values.items():
        if (array.shape, array.dtype) != (first.shape, first.dtype):
            raise InvalidArgumentError(f"{name} differs from outputs[0] in shape or dtype; they must all agree")
    for name, array in logs.items():
        if array.shape != first.shape[:3] or array.dtype not in HOST_FLOATS:
            raise InvalidArgumentError(
                f"{name} is {array.dtype} {array.shape}; outputs in layout {layout!r} need floats {first.shape[:3]}"
            )
    device = common_device(device, values | logs)
    refuse_host_result_in_capture(device, "outputs[0]", outputs[0])
    check_size("outputs[0]", first, device)

    with device.operation():
        out = Tensor.empty(device, as_array(outputs[0], "outputs[0]").shape, device_dtype(first.dtype))
        lse = Tensor.empty(device, first.shape[:3], FLOAT32)
        if out.size:
            _merge(
                [resident(array, device, name) for name, array in values.items()],
                [to_device(array, device) for array in logs.values()],
                out if layout == "bhsd" else out.permute(0, 2, 1, 3),
                lse,
            )
        return deliver(out, outputs[0], first.dtype), deliver(lse, outputs[0])


def _unstack(arrays: Any, name: str) -> list[ArrayLike]:
    if isinstance(arrays, Tensor) and arrays.ndim:
        return [
            arrays.view(arrays.shape[1:], arrays.strides[1:], i * arrays.strides[0]) for i in range(arrays.shape[0])
        ]
    try:
        return list(arrays)
    except TypeError:
        raise InvalidArgumentError(f"{name} is {type(arrays).__name__}; pass a list of arrays") from None


def _merge(values: list[Tensor], logs: list[Tensor], out: Tensor, lse: Tensor) -> None:
    limits = out.device.capabilities.limits
    value_dim = out.shape[3]
    record = launchers.record_floats(value_dim)
    shape = merge_shape(limits, len(values), value_dim)

    def axis_over_limit(part: Part) -> int | None:
        items, heads, queries = part.shape
        groups = (items, heads, queries * ceil_div(value_dim, 4 * shape.quads))
        crowded = [axis for axis in range(3) if groups[axis] > limits.workgroup_count[2 - axis]]
        if items * heads * queries * len(values) * record * 4 > limits.binding_reach:
            crowded += [axis for axis in range(3) if part.shape[axis] > 1]
        return crowded[0] if crowded else None

    for part in split(lse.shape, [(out, range(3)), (lse, range(3))], axis_over_limit):
        partials = Tensor.empty(out.device, (*part.shape, len(values) * record), FLOAT32)
        for index, (value, log) in enumerate(zip(values, logs, strict=True)):
            copy(part.of(value), partials.narrow(3, index * record, value_dim))
            copy(part.of(log), partials.view(part.shape, partials.strides[:3], (index + 1) * record - 4))
        launchers.launch_merge(partials, part.of(out), part.of(lse), shape, from_lse=True)
