"""Turns names into a dispatch, and holds each dispatch to the device's limits."""

import functools
import math
import struct
from collections.abc import Mapping
from typing import NamedTuple

from vkattn.compiler.library import load_module
from vkattn.compiler.module import Scalar
from vkattn.core.tensor import Tensor
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import BufferRange, Dispatch, Image, Kernel, Resource, TexelFormat

_PACK_CODES = {"bool": "I", "int": "i", "uint": "I", "float": "f"}


class TexelBuffer(NamedTuple):
    """A dense tensor, to be bound as a texel buffer."""

    tensor: Tensor
    texels: TexelFormat


Bindable = Tensor | TexelBuffer | Image | None


def specialize(shader: str, constants: Mapping[str, Scalar], subgroup_size: int | None = None) -> Kernel:
    """The variant `shader` with `constants` fixed. Equal arguments give the same object."""
    return _specialize(shader, tuple(sorted(constants.items())), subgroup_size)


@functools.lru_cache(maxsize=1024)
def _specialize(shader: str, constants: tuple[tuple[str, Scalar], ...], subgroup_size: int | None) -> Kernel:
    module = load_module(shader)
    unknown = [name for name, _ in constants if name not in module.constants]
    if unknown:
        raise InvalidArgumentError(f"{shader} has no constant {unknown[0]}; it has {', '.join(module.constants)}")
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
    workgroup_size: tuple[int, int, int]
    shared_bytes: int
    buffers: int
    push_names: tuple[str, ...]
    push_layout: struct.Struct


@functools.lru_cache(maxsize=1024)
def _needs(kernel: Kernel) -> _Needs:
    module = kernel.module
    layout = "<"
    for member in module.push_constants:
        layout += "x" * (member.offset - struct.calcsize(layout)) + _PACK_CODES[member.type]
    return _Needs(
        module.workgroup_size(kernel.constants),
        module.shared_bytes(kernel.constants),
        sum(binding.kind == "buffer" for binding in module.bindings),
        tuple(member.name for member in module.push_constants),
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
    values = dict(push)
    resources: list[Resource | None] = []
    for binding in kernel.module.bindings:
        bound = bindings.get(binding.name)
        offset_name = binding.name + "_offset"
        takes_offset = offset_name in needs.push_names
        if isinstance(bound, Tensor):
            window, values[offset_name] = _window(device, binding.name, bound, takes_offset)
            resources.append(window)
        elif isinstance(bound, TexelBuffer):
            resources.append(_texel_window(device, binding.name, bound))
        else:
            resources.append(bound)
    packed = needs.push_layout.pack(
        *[values.get(name, 0) if name.endswith("_offset") else values[name] for name in needs.push_names]
    )
    return Dispatch(kernel, tuple(resources), packed, groups, work)


def _check_limits(device: Device, kernel: Kernel, needs: _Needs, groups: tuple[int, int, int], loops: int) -> None:
    limits = device.capabilities.limits
    device.require(kernel.module.features, kernel.module.name)
    for what, wanted, limit in (
        ("invocations in a workgroup", math.prod(needs.workgroup_size), limits.workgroup_invocations),
        ("bytes of shared memory", needs.shared_bytes, limits.shared_bytes),
        ("storage buffers", needs.buffers, limits.storage_buffers),
        ("loop iterations in one invocation", loops, limits.loop_iterations),
        *zip(("workgroups along an axis",) * 3, groups, limits.workgroup_count, strict=True),
        *zip(("invocations along an axis",) * 3, needs.workgroup_size, limits.workgroup_size, strict=True),
    ):
        if wanted > limit:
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
