"""An index of what a SPIR-V module declares before its first function."""

import struct
from typing import Literal, NamedTuple

from vkattn.compiler.module import Scalar, ScalarType
from vkattn.compiler.spirv import Decoration, Instruction, Op, Storage, damaged, instructions, to_bytes, to_text

_LOCAL_SIZE, _LOCAL_SIZE_ID = 17, 38  # execution modes
_WORKGROUP_SIZE = 25  # a built-in
_BFLOAT16 = 0  # an encoding of floats
_FLOAT_CODES = {16: "<e", 32: "<f", 64: "<d"}
TYPE_OPS = frozenset({*range(Op.TYPE_VOID, Op.TYPE_FUNCTION + 1), Op.TYPE_COOPERATIVE_MATRIX})
_CONSTANTS = range(Op.CONSTANT_TRUE, Op.SPEC_CONSTANT_OP + 1)


class Variable(NamedTuple):
    id: int
    type: int  # what it points to
    storage: int


class EntryPoint(NamedTuple):
    model: int  # the stage
    function: int
    name: str


class Number(NamedTuple):
    """A scalar type."""

    kind: Literal["bool", "int", "uint", "float", "bfloat"]
    bits: int

    @property
    def name(self) -> ScalarType:
        if self.bits == 32:
            return self.kind
        return "double" if self == ("float", 64) else f"{self.kind}{self.bits}_t"

    def wrap(self, value: int) -> int:
        """An integer reduced to this type's range."""
        low = -(1 << self.bits - 1) if self.kind == "int" else 0
        return (value - low) % (1 << self.bits) + low

    def decode(self, words: tuple[int, ...]) -> Scalar:
        if self.kind == "float":
            return float(struct.unpack_from(_FLOAT_CODES[self.bits], to_bytes(words))[0])
        return self.wrap(int.from_bytes(to_bytes(words), "little"))

    def encode(self, value: Scalar) -> tuple[int, ...]:
        if self.kind == "float":
            value = int.from_bytes(struct.pack(_FLOAT_CODES[self.bits], value), "little")
        return tuple(int(value) >> shift & 0xFFFFFFFF for shift in range(0, self.bits, 32))


class Declarations:
    """Keyed by result id. A type's operands follow its id; a constant's are its type, then its value."""

    def __init__(self, code: bytes) -> None:
        self.capabilities: set[int] = set()
        self.extensions: set[str] = set()
        self.entry_points: list[EntryPoint] = []
        self.names: dict[int, str] = {}
        self.member_names: dict[tuple[int, int], str] = {}
        self.decorations: dict[tuple[int, int], int] = {}  # by (id, decoration); 0 where it has no value
        self.member_decorations: dict[tuple[int, int, int], int] = {}
        self.types: dict[int, Instruction] = {}
        self.constants: dict[int, Instruction] = {}
        self.variables: list[Variable] = []
        self.local_size: tuple[int, ...] = (1, 1, 1)
        self.local_size_ids: list[tuple[int, ...]] = []  # constants that override it; the last one counts
        self.has_local_size_id = False  # the execution mode, which needs Vulkan 1.3
        self.initializes_shared_memory = False
        for op, operands in instructions(code):
            if op == Op.FUNCTION:
                break
            self._add(op, operands)

    def _add(self, op: int, operands: tuple[int, ...]) -> None:
        if op in _CONSTANTS:
            self.constants[operands[1]] = Instruction(op, (operands[0], *operands[2:]))
            if self.decorations.get((operands[1], Decoration.BUILT_IN)) == _WORKGROUP_SIZE:
                self.local_size_ids.append(operands[2:])
        elif op in TYPE_OPS:
            self.types[operands[0]] = Instruction(op, operands[1:])
        elif op == Op.DECORATE:
            self.decorations[operands[0], operands[1]] = (*operands, 0)[2]
        elif op == Op.MEMBER_DECORATE:
            self.member_decorations[operands[0], operands[1], operands[2]] = (*operands, 0)[3]
        elif op == Op.NAME:
            self.names[operands[0]] = to_text(operands[1:])
        elif op == Op.MEMBER_NAME:
            self.member_names[operands[0], operands[1]] = to_text(operands[2:])
        elif op == Op.VARIABLE:
            self.variables.append(Variable(operands[1], self.types[operands[0]].operands[1], operands[2]))
            self.initializes_shared_memory |= operands[2] == Storage.WORKGROUP and len(operands) > 3
        elif op == Op.CAPABILITY:
            self.capabilities.add(operands[0])
        elif op == Op.EXTENSION:
            self.extensions.add(to_text(operands))
        elif op == Op.ENTRY_POINT:
            self.entry_points.append(EntryPoint(operands[0], operands[1], to_text(operands[2:])))
        elif op == Op.EXECUTION_MODE and operands[1] == _LOCAL_SIZE:
            self.local_size = operands[2:]
        elif op == Op.EXECUTION_MODE_ID and operands[1] == _LOCAL_SIZE_ID:
            self.has_local_size_id = True
            self.local_size_ids.append(operands[2:])

    def number(self, type_id: int) -> Number:
        """A scalar type, or a vector's component type."""
        op, operands = self.types[type_id]
        if op == Op.TYPE_VECTOR:
            return self.number(operands[0])
        if op == Op.TYPE_BOOL:
            return Number("bool", 32)
        if op == Op.TYPE_POINTER:
            return Number("uint", 64)
        if op not in (Op.TYPE_INT, Op.TYPE_FLOAT) or operands[0] not in (8, 16, 32, 64):
            raise damaged(f"type {type_id} is not a number")
        if op == Op.TYPE_INT:
            return Number("int" if operands[1] else "uint", operands[0])
        return Number("bfloat" if operands[1:] == (_BFLOAT16,) else "float", operands[0])

    def literal(self, constant: int) -> Scalar:
        """A scalar constant's value, or a specialization constant's default."""
        op, (type_id, *words) = self.constants[constant]
        number = self.number(type_id)
        if number.kind == "bool":
            return op in (Op.CONSTANT_TRUE, Op.SPEC_CONSTANT_TRUE)
        return number.decode(tuple(words) or (0, 0))

    def spec_id(self, constant: int) -> int | None:
        return self.decorations.get((constant, Decoration.SPEC_ID))
