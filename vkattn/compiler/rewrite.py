"""Edits to a compiled module that spirv-opt has no pass for."""

from collections.abc import Mapping

from vkattn.compiler.declarations import Declarations
from vkattn.compiler.module import Scalar
from vkattn.compiler.reflection import spec_constants
from vkattn.compiler.spirv import Decoration, Instruction, Op, Storage, instructions, with_instructions

_SCALAR_SPEC_CONSTANTS = (Op.SPEC_CONSTANT, Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE)


def strip(code: bytes) -> bytes:
    """Drop all debug information but the names that reflection reads."""
    declarations = Declarations(code)
    named = {
        id_ for id_, decoration in declarations.decorations if decoration in (Decoration.SPEC_ID, Decoration.BINDING)
    }
    named |= {variable.id for variable in declarations.variables if variable.storage == Storage.PUSH_CONSTANT}

    def is_needed(instruction: Instruction) -> bool:
        if instruction.op == Op.NAME:
            return instruction.operands[0] in named
        return instruction.op not in (Op.SOURCE, Op.SOURCE_EXTENSION, Op.MODULE_PROCESSED)

    return with_instructions(code, filter(is_needed, instructions(code)))


def bake(code: bytes, values: Mapping[int, Scalar]) -> bytes:
    """Turn the specialization constants with these ids into plain constants.

    The others stay, with one default per id: a workgroup size that shares a constant's id would otherwise default to 1.
    """
    declarations = Declarations(code)
    settled = {constant.id: constant.default for constant in spec_constants(declarations).values()} | dict(values)
    body = []
    for op, operands in instructions(code):
        if op == Op.DECORATE and operands[1] == Decoration.SPEC_ID and operands[2] in values:
            continue
        spec_id = declarations.spec_id(operands[1]) if op in _SCALAR_SPEC_CONSTANTS else None
        if spec_id is None:
            body.append(Instruction(op, operands))
        elif op == Op.SPEC_CONSTANT:
            words = declarations.number(operands[0]).encode(settled[spec_id])
            body.append(Instruction(Op.CONSTANT if spec_id in values else op, operands[:2] + words))
        elif spec_id in values:
            body.append(Instruction(Op.CONSTANT_TRUE if values[spec_id] else Op.CONSTANT_FALSE, operands))
        else:
            body.append(Instruction(op, operands))
    return with_instructions(code, body)
