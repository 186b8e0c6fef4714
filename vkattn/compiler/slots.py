"""What a user's shader asks of each thing that is bound to it."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vkattn.compiler.declarations import Declarations, Number, Variable
from vkattn.compiler.module import Binding, BindingKind, ScalarType
from vkattn.compiler.reflection import numbered_name, view_of
from vkattn.compiler.sizes import Sizes
from vkattn.compiler.spirv import Decoration, Op, Storage, damaged
from vkattn.compiler.usage import Usage
from vkattn.errors import UnsupportedError

_RESOURCE_STORAGE = (Storage.UNIFORM_CONSTANT, Storage.UNIFORM, Storage.STORAGE_BUFFER)
_AXES = {1: 2, 2: 3, 5: 1}  # by SPIR-V's Dim; the last is a texel buffer
# By SPIR-V's ImageFormat, those that hold a tensor's elements unchanged: the type of a channel, and their number.
_FORMATS = {
    1: (Number("float", 32), 4),
    2: (Number("float", 16), 4),
    3: (Number("float", 32), 1),
    9: (Number("float", 16), 1),
    30: (Number("uint", 32), 4),
    31: (Number("uint", 16), 4),
    32: (Number("uint", 8), 4),
    33: (Number("uint", 32), 1),
    38: (Number("uint", 16), 1),
    39: (Number("uint", 8), 1),
}


class Texels(NamedTuple):
    """How an image or a texel buffer is declared. A sampler's declaration has no format, so leaves two of them open."""

    axes: int
    is_float: bool  # or else unsigned
    bits: int | None
    channels: int | None


class Block(NamedTuple):
    """One declaration of a buffer."""

    variable: int
    elements: frozenset[ScalarType]
    array_offset: int  # of its last member, if that is an array with no length
    array_stride: int  # 0 if it has no such array


@dataclass(frozen=True)
class Slot:
    name: str
    aliases: frozenset[str]  # its instance, block and member names, and its number
    kind: BindingKind
    used: bool
    written: bool
    variables: tuple[Variable, ...]
    blocks: tuple[Block, ...] = ()
    texels: Texels | None = None

    @property
    def granule(self) -> int:
        """The bytes that a buffer's size is rounded up to, so that its last word or vector is whole."""
        return min((math.gcd(block.array_stride or 4, 16) for block in self.blocks), default=4)


def slots_of(shader: str, declarations: Declarations, usage: Usage) -> list[Slot]:
    """Those that the entry point uses come first."""
    places: dict[tuple[int, int], list[tuple[Variable, Binding]]] = {}
    for variable in declarations.variables:
        if (variable.id, Decoration.BINDING) in declarations.decorations:
            view = view_of(declarations, variable)
            places.setdefault((view.set, view.index), []).append((variable, view))
        elif variable.storage in _RESOURCE_STORAGE and variable.id in usage.used:
            raise damaged("a buffer or an image has no binding number")
    names = {place: min((view.name for _, view in views), key=len) for place, views in places.items()}
    repeats = Counter(names.values())
    slots = [
        _slot(shader, declarations, usage, name if repeats[name] == 1 else numbered_name(*place), places[place])
        for place, name in sorted(names.items())
    ]
    return sorted(slots, key=lambda slot: not slot.used)


def _slot(
    shader: str, declarations: Declarations, usage: Usage, name: str, views: Sequence[tuple[Variable, Binding]]
) -> Slot:
    aliases = {numbered_name(views[0][1].set, views[0][1].index)}
    for variable, _ in views:
        aliases |= {declarations.names.get(variable.id, ""), declarations.names.get(variable.type, "")}
        aliases |= {member for (block, _), member in declarations.member_names.items() if block == variable.type}
    known = name, frozenset(aliases - {""})
    used = [(variable, view) for variable, view in views if variable.id in usage.used]
    if not used:
        return Slot(*known, views[0][1].kind, False, False, tuple(variable for variable, _ in views))

    variables, kinds = tuple(variable for variable, _ in used), {view.kind for _, view in used}
    what = f"{shader}: the binding {name}"
    if len(kinds) > 1:
        raise UnsupportedError(f"{what} is declared as {' and as '.join(sorted(kinds))}; give each its own number")
    if any(declarations.types[variable.type].op in (Op.TYPE_ARRAY, Op.TYPE_RUNTIME_ARRAY) for variable in variables):
        raise UnsupportedError(f"{what} is an array of descriptors; declare one binding for each")
    kind = kinds.pop()
    if kind == "sampler":
        raise UnsupportedError(f"{what} is a sampler apart from its texture; declare one sampler2D or sampler3D")
    if kind in ("buffer", "uniform_buffer"):
        written = any(variable.id in usage.written for variable in variables)
        blocks = tuple(_block(declarations, variable) for variable in variables)
        return Slot(*known, "buffer", True, written, variables, blocks)
    texels = {_texels(what, declarations, variable) for variable in variables}
    if len(texels) > 1:
        raise UnsupportedError(f"{what} is declared as two types of image; give each its own number")
    return Slot(*known, kind, True, any(view.written for _, view in used), variables, texels=texels.pop())


def _block(declarations: Declarations, variable: Variable) -> Block:
    members = declarations.types[variable.type].operands
    elements = frozenset(_elements(declarations, variable.type))
    if declarations.types[members[-1]].op != Op.TYPE_RUNTIME_ARRAY:
        return Block(variable.id, elements, 0, 0)
    offset = declarations.member_decorations[variable.type, len(members) - 1, Decoration.OFFSET]
    return Block(variable.id, elements, offset, declarations.decorations[members[-1], Decoration.ARRAY_STRIDE])


def _elements(declarations: Declarations, type_id: int) -> Iterator[ScalarType]:
    op, operands = declarations.types[type_id]
    if op in (Op.TYPE_STRUCT, Op.TYPE_ARRAY, Op.TYPE_RUNTIME_ARRAY, Op.TYPE_MATRIX, Op.TYPE_VECTOR):
        for part in operands if op == Op.TYPE_STRUCT else operands[:1]:
            yield from _elements(declarations, part)
    else:
        yield declarations.number(type_id).name


def _texels(what: str, declarations: Declarations, variable: Variable) -> Texels:
    op, operands = declarations.types[variable.type]
    if op == Op.TYPE_SAMPLED_IMAGE:
        operands = declarations.types[operands[0]].operands
    component, dimension, depth, arrayed, multisampled, _, texel_format, *_ = operands
    if dimension not in _AXES or depth == 1 or arrayed or multisampled:
        raise UnsupportedError(f"{what} is a 1-D, cube, array, shadow or multisampled image; use a 2-D or 3-D one")
    kind = declarations.number(component).kind
    if kind == "int" or (texel_format and texel_format not in _FORMATS):
        raise UnsupportedError(
            f"{what} has a texel format that no tensor has; use r or rgba, with 32f, 16f, 32ui, 16ui or 8ui"
        )
    number, channels = _FORMATS.get(texel_format, (None, None))
    return Texels(_AXES[dimension], kind == "float", None if number is None else number.bits, channels)


def least_bytes(declarations: Declarations, sizes: Sizes, type_id: int) -> int:
    """Where the last of a block's fixed members ends. A matrix counts as dense, which is the least that it takes."""
    op, operands = declarations.types[type_id]
    if op == Op.TYPE_STRUCT:
        return max(
            declarations.member_decorations[type_id, member, Decoration.OFFSET] + least_bytes(declarations, sizes, part)
            for member, part in enumerate(operands)
        )
    if op == Op.TYPE_ARRAY:
        stride = declarations.decorations[type_id, Decoration.ARRAY_STRIDE]
        return (int(sizes.value(operands[1])) - 1) * stride + least_bytes(declarations, sizes, operands[0])
    if op in (Op.TYPE_MATRIX, Op.TYPE_VECTOR):
        return operands[1] * least_bytes(declarations, sizes, operands[0])
    return 0 if op == Op.TYPE_RUNTIME_ARRAY else declarations.number(type_id).bits // 8
