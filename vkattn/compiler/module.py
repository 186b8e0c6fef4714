"""A compiled shader and its interface, as reflection finds it."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

Scalar = bool | int | float
ScalarType = str  # as GLSL spells it
# The `struct` code of each type of constant.
PACK_CODES: Mapping[ScalarType, str] = {
    "bool": "I",
    "int": "i",
    "uint": "I",
    "float": "f",
    "int8_t": "b",
    "uint8_t": "B",
    "int16_t": "h",
    "uint16_t": "H",
    "float16_t": "e",
    "int64_t": "q",
    "uint64_t": "Q",
    "double": "d",
}
BindingKind = Literal[
    "buffer",
    "sampled_image",
    "storage_image",
    "uniform_texel_buffer",
    "storage_texel_buffer",
    "uniform_buffer",  # this and the next are only reflected, and never reach a back end
    "sampler",
]


@dataclass(frozen=True)
class Binding:
    """One slot of a descriptor set. Views of one buffer through several types share a slot."""

    name: str  # the variable, or a nameless block's array member; of several views, the shortest name
    index: int
    kind: BindingKind
    written: bool
    set: int = 0  # a back end sees only 0; any other is only reflected


@dataclass(frozen=True)
class SpecConstant:
    name: str
    id: int
    type: ScalarType
    default: Scalar


@dataclass(frozen=True)
class PushConstant:
    name: str
    offset: int
    type: ScalarType


@dataclass(frozen=True, eq=False)
class Module:
    name: str
    code: bytes = field(repr=False)
    bindings: tuple[Binding, ...]  # by index
    constants: Mapping[str, SpecConstant]  # the sizes behind local_size_*_id are named local_size_x, _y and _z
    push_constants: tuple[PushConstant, ...]  # by offset
    features: frozenset[str]  # the names in `Capabilities.features` that it needs
    # Both take specialization constants by name; those left out have their defaults.
    workgroup_size: Callable[[Mapping[str, Scalar]], tuple[int, int, int]] = field(repr=False)
    shared_bytes: Callable[[Mapping[str, Scalar]], int] = field(repr=False)

    @property
    def push_bytes(self) -> int:
        ends = (member.offset + struct.calcsize(PACK_CODES[member.type]) for member in self.push_constants)
        return max(ends, default=0)
