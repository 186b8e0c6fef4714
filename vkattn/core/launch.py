"""Turns names into a dispatch, and holds each dispatch to the device's limits."""

import functools
import math
import operator
import struct
from collections.abc import Mapping
from typing import NamedTuple

from vkattn.compiler.library import load_module
from vkattn.compiler.module import PACK_CODES, Module, Scalar
from vkattn.core.tensor import Tensor
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import BufferRange, Dispatch, Kernel, Resource, TexelFormat

_LIMITED = (
    "invocations in a workgroup",
    "bytes of shared memory",
    "storage buffers",
    "bytes of push constants",
    *("invocations along an axis",) * 3,
    *("workgroups along an axis",) * 3,
    "loop iterations in one invocation",
)


class TexelBuffer(NamedTuple):
    """A dense tensor, to be bound as a texel buffer."""

    tensor: Tensor
    texels: TexelFormat


Bindable = Tensor | TexelBuffer | Resource | None


def specialize(shader: str | Module, constants: Mapping[str, Scalar], subgroup_size: int | None = None) -> Kernel:
    """A bundled variant, or a user's module, with `constants` fixed. Equal arguments give the same object."""
    items = tuple(sorted(constants.items()))
    return _specialize(shader, items, subgroup_size, None if isinstance(shader, str) else repr(items))


@functools.lru_cache(maxsize=1024)
def _specialize(
    shader: str | Module, constants: tuple[tuple[str, Scalar], ...], subgroup_size: int | None, spelling: str | None
) -> Kernel:
    """`spelling` only tells −0.0 from 0.0, which are equal as keys."""
    module = load_module(shader) if isinstance(shader, str) else shader
    unknown = [name for name, _ in constants if name not in module.constants]
    if unknown:
        raise InvalidArgumentError(f"{module.name} has no constant {unknown[0]}; it has {', '.join(module.constants)}")
    return Kernel(module, dict(constants), subgroup_size)


def row_strides(name: str, tensor: Tensor) -> dict[str, Scalar]:
    """The push constants of a view [B,H,L,·]. The stride of an axis of one is never used, and may not fit 32 bits."""
    (items, heads, rows, *_), strides = tensor.shape, tensor.strides
    return {
        name + "_batch": strides[0] * (items > 1),
        name + "_head": strides[1] * (heads > 1),
        name + "_row": strides[2] * (rows > 1),
    }


class _Needs(NamedTuple):
    fixed: tuple[int, ...]  # what `_check_limits` compares, but for a dispatch's own loops and groups
    bindings: dict[str, str | None]  # in order, each with the name of its offset if the shader takes one
    push_defaults: dict[str, Scalar]  # an offset that no tensor fills in is 0
    push_names: tuple[str, ...]
    push_layout: struct.Struct


@functools.lru_cache(maxsize=1024)
def _needs(kernel: Kernel) -> _Needs:
    module = kernel.module
    layout = "<"
    for member in module.push_constants:
        layout += "x" * (member.offset - struct.calcsize(layout)) + PACK_CODES[member.type]
    names = tuple(member.name for member in module.push_constants)
    offsets = {name: 0 for name in names if name.endswith("_offset")}
    workgroup = module.workgroup_size(kernel.constants)
    buffers = sum(binding.kind == "buffer" for binding in module.bindings)
    return _Needs(
        (math.prod(workgroup), module.shared_bytes(kernel.constants), buffers, module.push_bytes, *workgroup),
        {b.name: b.name + "_offset" if b.name + "_offset" in offsets else None for b in module.bindings},
        dict(offsets),
        names,
        struct.Struct(layout),
    )


def launch(
    device: Device,
    kernel: Kernel,
    groups: tuple[int, int, int],
    bindings: Mapping[str, Bindable],
    push: Mapping[str, Scalar],
    *,
    loops: int,
    work: int,
) -> None:
    """Run `groups` workgroups of `kernel`, or raise `UnsupportedError` if the device cannot.

    A binding that is left out or None must not be touched by the shader. A shader with a push constant
    `<binding>_offset` gets the tensor's first element there, and so takes any view; other shaders see the tensor
    from element 0. `loops` bounds the loop iterations of one invocation, and `work` estimates all operations.
    `push` may hold more than the shader takes, but a binding that it lacks is an error.
    """
    if 0 not in groups:
        device.dispatch(prepare(device, kernel, groups, bindings, push, loops=loops, work=work))


def prepare(
    device: Device,
    kernel: Kernel,
    groups: tuple[int, int, int],
    bindings: Mapping[str, Bindable],
    push: Mapping[str, Scalar],
    *,
    loops: int,
    work: int,
) -> Dispatch:
    """The dispatch that `launch` would run."""
    needs = _needs(kernel)
    _check_limits(device, kernel, needs, groups, loops)
    values = {**needs.push_defaults, **push}
    if not bindings.keys() <= needs.bindings.keys():
        _check_binding_names(kernel.module, needs, bindings)
    resources: list[Resource | None] = []
    for name, offset_name in needs.bindings.items():
        bound = bindings.get(name)
        if isinstance(bound, Tensor):
            window, offset = _window(device, name, bound, offset_name is not None)
            if offset_name is not None:
                values[offset_name] = offset
            resources.append(window)
        elif isinstance(bound, TexelBuffer):
            resources.append(_texel_window(device, name, bound))
        else:
            resources.append(bound)
    try:
        packed = needs.push_layout.pack(*[values[name] for name in needs.push_names])
    except KeyError as error:
        raise InvalidArgumentError(f"push lacks {error.args[0]}, which {kernel.module.name} declares") from None
    return Dispatch(kernel, tuple(resources), packed, groups, work)


def _check_binding_names(module: Module, needs: _Needs, bindings: Mapping[str, Bindable]) -> None:
    for name, bound in bindings.items():
        if bound is not None and name not in needs.bindings:
            raise InvalidArgumentError(f"{module.name} has no binding {name}; it has {', '.join(needs.bindings)}")


def _check_limits(device: Device, kernel: Kernel, needs: _Needs, groups: tuple[int, int, int], loops: int) -> None:
    limits = device.capabilities.limits
    device.require(kernel.module.features, kernel.module.name)
    wants = (*needs.fixed, *groups, loops)
    allows = (
        limits.workgroup_invocations,
        limits.shared_bytes,
        limits.storage_buffers,
        limits.push_bytes,
        *limits.workgroup_size,
        *limits.workgroup_count,
        limits.loop_iterations,
    )
    if any(map(operator.gt, wants, allows)):
        what, wanted, limit = next(row for row in zip(_LIMITED, wants, allows, strict=True) if row[1] > row[2])
        raise UnsupportedError(f"{kernel.module.name} needs {wanted:,} {what}; {device.name} allows {limit:,}")


def _window(device: Device, name: str, tensor: Tensor, takes_offset: bool) -> tuple[BufferRange, int]:
    """The part of the tensor's buffer to bind, and the tensor's first element in that part."""
    limits = device.capabilities.limits
    buffer, first_byte = tensor.buffer, tensor.offset * tensor.dtype.itemsize
    if tensor.device is not device:
        raise InvalidArgumentError(f"{name} is on another Device; move it with vkattn.to_device")
    if buffer.nbytes <= limits.window_bytes and (takes_offset or first_byte == 0):
        return BufferRange(buffer, 0, buffer.nbytes), tensor.offset
    slack = first_byte % max(limits.buffer_alignment, 16)
    if slack and not takes_offset:
        raise UnsupportedError(f"{name} starts at byte {first_byte}, which {device.name} cannot bind")
    nbytes = max(16, (slack + tensor.span_bytes + 15) // 16 * 16)
    if nbytes > limits.window_bytes:
        raise UnsupportedError(f"{name} spans {nbytes:,} bytes; {device.name} binds at most {limits.window_bytes:,}")
    return BufferRange(buffer, first_byte - slack, nbytes), slack // tensor.dtype.itemsize


def _texel_window(device: Device, name: str, bound: TexelBuffer) -> BufferRange:
    tensor, texels = bound
    limits = device.capabilities.limits
    texel_bytes = texels.dtype.itemsize * texels.channels
    count = max(1, -(-tensor.span_bytes // texel_bytes))
    if count > limits.texel_buffer_elements:
        raise UnsupportedError(
            f"{name} has {count:,} texels; a texel buffer on {device.name} holds {limits.texel_buffer_elements:,}. "
            "Use the buffer path"
        )
    first_byte = tensor.offset * tensor.dtype.itemsize
    if first_byte % max(limits.buffer_alignment, 16):
        raise UnsupportedError(f"{name} starts at byte {first_byte}, which {device.name} cannot bind")
    return BufferRange(tensor.buffer, first_byte, count * texel_bytes, texels)
