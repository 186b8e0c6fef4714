"""Edits to a compiled module that spirv-opt has no pass for."""

from collections.abc import Collection, Mapping

from vkattn.compiler.declarations import Declarations, EntryPoint, Number
from vkattn.compiler.module import Scalar
from vkattn.compiler.reflection import spec_constants
from vkattn.compiler.spirv import (
    Decoration,
    Instruction,
    Op,
    Storage,
    header_of,
    instructions,
    to_text,
    to_words,
    with_instructions,
)
from vkattn.errors import ShaderCompileError

_SCALAR_SPEC_CONSTANTS = (Op.SPEC_CONSTANT, Op.SPEC_CONSTANT_TRUE, Op.SPEC_CONSTANT_FALSE)
_MAIN = to_words("main")
_LAST_WITH_BUFFER_BLOCK = (1, 3)  # a version of SPIR-V
_DONT_INLINE = 2  # a bit of a function's control mask
_TRUTH = {"true": "1", "false": "0"}


def strip(code: bytes, *, keep_block_names: bool = False) -> bytes:
    """Drop all debug information but the names that reflection reads."""
    declarations = Declarations(code)
    named = {
        id_ for id_, decoration in declarations.decorations if decoration in (Decoration.SPEC_ID, Decoration.BINDING)
    }
    named |= {variable.id for variable in declarations.variables if variable.storage == Storage.PUSH_CONSTANT}
    if keep_block_names:
        named |= {variable.type for variable in declarations.variables if variable.id in named}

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


def without_id_gaps(code: bytes) -> bytes:
    """Number the specialization constants from 0, as the dispatchers need."""
    body = list(instructions(code))
    places = [at for at, (op, operands) in enumerate(body) if op == Op.DECORATE and operands[1] == Decoration.SPEC_ID]
    ids = sorted({body[at].operands[2] for at in places})
    for at in places:
        *target, spec_id = body[at].operands
        body[at] = Instruction(Op.DECORATE, (*target, ids.index(spec_id)))
    return with_instructions(code, body)


def mark_outlined(code: bytes, functions: Collection[str], outlined: bool) -> bytes:
    """Forbid inlining the named functions, or allow it again. GLSL has no word for that."""
    ids, body = set(), []
    for op, operands in instructions(code):
        if op == Op.NAME and to_text(operands[1:]).partition("(")[0] in functions:
            ids.add(operands[0])
        elif op == Op.FUNCTION and operands[1] in ids:
            operands = (*operands[:2], _DONT_INLINE * outlined, *operands[3:])
        body.append(Instruction(op, operands))
    return with_instructions(code, body)


def declare_extensions(code: bytes, names: Collection[str], declared: bool) -> bytes:
    """Add the declarations of these extensions, or drop them."""
    body = [each for each in instructions(code) if each.op != Op.EXTENSION or to_text(each.operands) not in names]
    after_capabilities = sum(each.op == Op.CAPABILITY for each in body)
    for name in names if declared else ():
        body.insert(after_capabilities, Instruction(Op.EXTENSION, to_words(name)))
    return with_instructions(code, body)


def keep_entry_point(code: bytes, entry: EntryPoint) -> bytes:
    """Drop the other entry points, and call this one main."""
    body = []
    for op, operands in instructions(code):
        if op == Op.ENTRY_POINT:
            if (*operands[:2], to_text(operands[2:])) != entry:
                continue
            operands = (*operands[:2], *_MAIN, *operands[2 + len(to_words(entry.name)) :])
        elif op in (Op.EXECUTION_MODE, Op.EXECUTION_MODE_ID) and operands[0] != entry.function:
            continue
        body.append(Instruction(op, operands))
    return with_instructions(code, body)


def renumber(code: bytes, bindings: Mapping[int, int], spec_ids: Mapping[int, int]) -> bytes:
    """Put each variable in set 0 at `bindings[variable]`, or else after all of those, and map the constants' ids."""
    places = dict(bindings)
    body = []
    for op, operands in instructions(code):
        if op == Op.DECORATE and operands[1] == Decoration.BINDING:
            operands = (*operands[:2], places.setdefault(operands[0], len(places)))
        elif op == Op.DECORATE and operands[1] == Decoration.DESCRIPTOR_SET:
            operands = (*operands[:2], 0)
        elif op == Op.DECORATE and operands[1] == Decoration.SPEC_ID:
            operands = (*operands[:2], spec_ids[operands[2]])
        body.append(Instruction(op, operands))
    return with_instructions(code, body)


def uniforms_as_storage(code: bytes) -> bytes:
    """Declare each uniform buffer as a storage buffer of the same layout."""
    blocks = {variable.type for variable in Declarations(code).variables if variable.storage == Storage.UNIFORM}
    by_decoration = header_of(code).version <= _LAST_WITH_BUFFER_BLOCK
    body = []
    for op, operands in instructions(code):
        if by_decoration:
            if op == Op.DECORATE and operands[0] in blocks and operands[1] == Decoration.BLOCK:
                operands = (operands[0], Decoration.BUFFER_BLOCK)
        elif op in (Op.TYPE_POINTER, Op.VARIABLE) and operands[at := 1 + (op == Op.VARIABLE)] == Storage.UNIFORM:
            operands = (*operands[:at], Storage.STORAGE_BUFFER, *operands[at + 1 :])
        body.append(Instruction(op, operands))
    return with_instructions(code, body)


def specialize_lengths(code: bytes, spec_ids: Mapping[int, int]) -> bytes:
    """Replace each `.length()` whose result is a key of `spec_ids` by a new specialization constant with that id."""
    bound = header_of(code).bound
    constants = {spec_id: bound + index for index, spec_id in enumerate(sorted(set(spec_ids.values())))}
    body, types = [], {}
    for op, operands in instructions(code):
        if op == Op.ARRAY_LENGTH and operands[1] in spec_ids:
            constant = constants[spec_ids[operands[1]]]
            types[constant] = operands[0]
            op, operands = Op.COPY_OBJECT, (*operands[:2], constant)
        body.append(Instruction(op, operands))
    ops = [instruction.op for instruction in body]
    for constant, type_id in types.items():
        body.insert(ops.index(Op.FUNCTION), Instruction(Op.SPEC_CONSTANT, (type_id, constant, 0)))
    for spec_id, constant in constants.items():
        body.insert(ops.index(Op.DECORATE), Instruction(Op.DECORATE, (constant, Decoration.SPEC_ID, spec_id)))
    return with_instructions(code, body, len(constants))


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
