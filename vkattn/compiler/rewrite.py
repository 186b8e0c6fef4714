"""Edits to a compiled module that spirv-opt has no pass for."""

from collections.abc import Mapping

from vkattn.compiler.declarations import Declarations, Number
from vkattn.compiler.module import Scalar
from vkattn.compiler.reflection import spec_constants
from vkattn.compiler.spirv import Decoration, Instruction, Op, Storage, instructions, with_instructions
from vkattn.errors import ShaderCompileError

_SCALAR_SPEC_CONSTANTS = (Op.SPEC_CONSTANT, Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE)
_TRUTH = {"true": "1", "false": "0"}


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


def bake(code: bytes, values: Mapping[str, str]) -> bytes:
    """Turn the named specialization constants into plain constants with these values.

    The others stay, with one default per id: a workgroup size that shares a constant's id would otherwise default to 1.
    """
    declarations = Declarations(code)
    constants = spec_constants(declarations)
    for name in sorted(values.keys() - constants.keys()):
        raise ShaderCompileError(f"there is no constant {name}; the shader has {', '.join(constants) or 'none'}")
    by_id = {constant.id: constant for constant in constants.values()}
    body = []
    for op, operands in instructions(code):
        if op == Op.DECORATE and operands[1] == Decoration.SPEC_ID and by_id[operands[2]].name in values:
            continue
        spec_id = declarations.spec_id(operands[1]) if op in _SCALAR_SPEC_CONSTANTS else None
        if spec_id is not None:
            constant, number = by_id[spec_id], declarations.number(operands[0])
            if constant.name in values:
                op, operands = _plain(operands[:2], number, _parse(constant.name, values[constant.name], number))
            elif op == Op.SPEC_CONSTANT:
                operands = operands[:2] + number.encode(constant.default)
        body.append(Instruction(op, operands))
    return with_instructions(code, body)


def _plain(type_and_id: tuple[int, ...], number: Number, value: Scalar) -> Instruction:
    if number.kind == "bool":
        return Instruction(Op.CONSTANT_TRUE if value else Op.CONSTANT_FALSE, type_and_id)
    return Instruction(Op.CONSTANT, type_and_id + number.encode(value))


def _parse(name: str, text: str, number: Number) -> Scalar:
    plain = _TRUTH.get(text.strip().lower(), text)
    try:
        if number.kind == "float":
            return number.decode(number.encode(float(text)))
        value = int(plain, 16 if "x" in plain.lower() else 10)
        if value == number.wrap(value) and (number.kind != "bool" or value in (0, 1)):
            return value
    except (ValueError, OverflowError):
        pass
    wanted = "true, false, 1 or 0" if number.kind == "bool" else f"a {number.bits}-bit {number.kind}"
    raise ShaderCompileError(f"the constant {name} takes {wanted}, not {text!r}")
