"""Workgroup size and shared-memory use, which depend on the specialization constants."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from vkattn.compiler.declarations import Declarations, Number
from vkattn.compiler.module import Scalar
from vkattn.compiler.spirv import Op, Storage
from vkattn.errors import ShaderCompileError


def _remainder(a: int, b: int) -> int:
    """With the sign of `a`, as in C. Division by zero is undefined in SPIR-V, and legal on a branch not taken."""
    return abs(a) % abs(b) * (-1 if a < 0 else 1) if b else 0


def _quotient(a: int, b: int) -> int:
    return (a - _remainder(a, b)) // b if b else 0


# By opcode, for OpSpecConstantOp. The opcode, not the operands' type, says whether they are signed.
_UNSIGNED: Mapping[int, Callable[..., int]] = {
    113: int,  # UConvert
    126: operator.neg,
    128: operator.add,
    130: operator.sub,
    132: operator.mul,
    134: _quotient,
    137: _remainder,
    164: operator.eq,  # on booleans, down to 168
    165: operator.ne,
    166: operator.or_,
    167: operator.and_,
    168: operator.not_,
    169: lambda condition, chosen, other: int(chosen if condition else other),
    170: operator.eq,
    171: operator.ne,
    172: operator.gt,
    174: operator.ge,
    176: operator.lt,
    178: operator.le,
    194: operator.rshift,
    196: lambda a, shift: int(a << min(shift, 64)),
    197: operator.or_,
    198: operator.xor,
    199: operator.and_,
    200: operator.invert,
}
_SIGNED: Mapping[int, Callable[..., int]] = {
    114: int,  # SConvert
    135: _quotient,
    138: _remainder,
    139: lambda a, b: int(a % b) if b else 0,
    173: operator.gt,
    175: operator.ge,
    177: operator.lt,
    179: operator.le,
    195: lambda a, shift: int(a >> shift % 64),
}
_VECTOR_SHUFFLE, _COMPOSITE_EXTRACT = 79, 81


class Sizes:
    """A module's sizes, given values for its specialization constants by id."""

    def __init__(self, declarations: Declarations, values: Mapping[int, Scalar]) -> None:
        self._declarations = declarations
        self._values = values
        self._known: dict[int, Any] = {}

    def workgroup(self) -> tuple[int, int, int]:
        ids = self._declarations.local_size_ids
        x, y, z = map(self.value, ids[-1]) if ids else self._declarations.local_size
        return x, y, z

    def shared_bytes(self) -> int:
        """By std430 rules, which Vulkan makes the upper bound."""
        shared = [variable.type for variable in self._declarations.variables if variable.storage == Storage.WORKGROUP]
        return self._packed(shared)[0]

    def array_lengths(self) -> Iterator[int]:
        """Of every array, but for those that only the driver can evaluate."""
        for op, operands in self._declarations.types.values():
            if op == Op.TYPE_ARRAY:
                with contextlib.suppress(ShaderCompileError):
                    yield self.value(operands[1])

    def value(self, constant: int) -> Any:
        """A scalar, or a tuple for a composite."""
        if constant not in self._known:
            self._known[constant] = self._evaluate(constant)
        return self._known[constant]

    def _evaluate(self, constant: int) -> Any:
        op, (type_id, *operands) = self._declarations.constants[constant]
        if op in (Op.CONSTANT_COMPOSITE, Op.SPEC_CONSTANT_COMPOSITE):
            return tuple(map(self.value, operands))
        if op == Op.SPEC_CONSTANT_OP:
            return self._apply(type_id, operands[0], operands[1:])
        spec_id = self._declarations.spec_id(constant)
        if spec_id is not None and spec_id in self._values:
            return self._values[spec_id]
        return self._declarations.literal(constant)

    def _apply(self, type_id: int, opcode: int, operands: list[int]) -> Any:
        if opcode == _COMPOSITE_EXTRACT:
            part = self.value(operands[0])
            for index in operands[1:]:
                part = part[index]
            return part
        if opcode == _VECTOR_SHUFFLE:
            both = self.value(operands[0]) + self.value(operands[1])
            return tuple(both[index] for index in operands[2:])
        function = _SIGNED.get(opcode) or _UNSIGNED.get(opcode)
        if function is None:
            raise ShaderCompileError(f"a size depends on SPIR-V opcode {opcode}, which only the driver can evaluate")
        result = self._declarations.number(type_id)
        columns = [self._components(operand, opcode in _SIGNED) for operand in operands]
        width = max(map(len, columns))
        values = [result.wrap(function(*(column[i % len(column)] for column in columns))) for i in range(width)]
        return tuple(values) if width > 1 else values[0]

    def _components(self, constant: int, signed: bool) -> list[int]:
        bits = self._declarations.number(self._declarations.constants[constant].operands[0]).bits
        value = self.value(constant)
        number = Number("int" if signed else "uint", bits)
        return [number.wrap(int(part)) for part in (value if isinstance(value, tuple) else (value,))]

    def _layout(self, type_id: int) -> tuple[int, int]:
        """A type's size and alignment in bytes."""
        op, operands = self._declarations.types[type_id]
        if op == Op.TYPE_STRUCT:
            size, alignment = self._packed(list(operands))
            return size + -size % alignment, alignment
        if op in (Op.TYPE_ARRAY, Op.TYPE_MATRIX):
            size, alignment = self._layout(operands[0])
            count = int(self.value(operands[1])) if op == Op.TYPE_ARRAY else operands[1]
            return (size + -size % alignment) * count, alignment
        scalar = self._declarations.number(type_id).bits // 8
        count = operands[1] if op == Op.TYPE_VECTOR else 1
        return scalar * count, scalar * (4 if count == 3 else count)

    def _packed(self, type_ids: list[int]) -> tuple[int, int]:
        end, widest = 0, 1
        for size, alignment in map(self._layout, type_ids):
            end += -end % alignment + size
            widest = max(widest, alignment)
        return end, widest
