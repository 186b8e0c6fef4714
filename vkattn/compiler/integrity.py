"""Finds damage in SPIR-V with no tool. A driver trusts what it is given, and crashes on less than this."""

from collections.abc import Mapping, Sequence

from vkattn.compiler.declarations import TYPE_OPS, Declarations
from vkattn.compiler.grammar import ids_of
from vkattn.compiler.spirv import Instruction, Op, damaged, header_of, instructions

_MOST_IDS = 0x3FFFFF  # SPIR-V's own limit
_BLOCK_ENDS = range(Op.BRANCH, Op.UNREACHABLE + 1)
_ANYWHERE = (Op.NOP, Op.LINE, Op.NO_LINE, Op.EXT_INST, Op.UNDEF, Op.VARIABLE)


def check_whole(code: bytes) -> None:
    """Refuse a module that was cut short, whatever its capabilities."""
    body = list(instructions(code))
    ops = [op for op, _ in body]
    defined = {operands[1] for op, operands in body if op == Op.FUNCTION and len(operands) > 1}
    wanted = {operands[1] for op, operands in body if op == Op.ENTRY_POINT and len(operands) > 1}
    wanted |= {operands[2] for op, operands in body if op == Op.FUNCTION_CALL and len(operands) > 2}
    if not defined or not wanted <= defined or ops.count(Op.FUNCTION) != ops.count(Op.FUNCTION_END):
        raise damaged("it is cut short")


def check_structure(code: bytes, declarations: Declarations) -> None:
    """Each instruction has its operands and its place, and each id is defined once. spirv-val checks more."""
    body, bound = list(instructions(code)), header_of(code).bound
    parsed = list(map(ids_of, body))
    definers: dict[int, int] = {}
    for (op, _), ids in zip(body, parsed, strict=True):
        if ids.result is not None:
            if ids.result in definers or not 0 < ids.result < bound <= _MOST_IDS:
                raise damaged(f"id {ids.result} is out of range or defined twice")
            definers[ids.result] = op
    for ids in parsed:
        if ids.type is not None and definers.get(ids.type) not in TYPE_OPS:
            raise damaged(f"id {ids.type} is not a type")
        for used in ids.inputs:
            if used not in definers:
                raise damaged(f"id {used} is never defined")
    if [op for op, _ in body].count(Op.MEMORY_MODEL) != 1:
        raise damaged("it has no memory model")
    _check_blocks(body)
    _check_types(body, {ids.result: ids.type for ids in parsed}, declarations)


def _check_blocks(body: Sequence[Instruction]) -> None:
    in_function = in_block = False
    for op, _ in body:
        if op in (Op.FUNCTION, Op.FUNCTION_END):
            placed, in_function = in_function == (op == Op.FUNCTION_END) and not in_block, op == Op.FUNCTION
        elif op in (Op.LABEL, Op.FUNCTION_PARAMETER):
            placed, in_block = in_function and not in_block, op == Op.LABEL
        elif op in _BLOCK_ENDS:
            placed, in_block = in_block, False
        else:
            placed = in_block or not in_function or op in _ANYWHERE
        if not placed:
            raise damaged(f"an instruction with opcode {op} is out of place")


def _check_types(
    body: Sequence[Instruction], type_of: Mapping[int | None, int | None], declarations: Declarations
) -> None:
    """Constants, functions, loads, stores and access chains have the types that they claim."""
    types = declarations.types

    def pointee(pointer: int) -> int:
        op, operands = types[type_of[pointer] or 0]
        if op != Op.TYPE_POINTER:
            raise damaged(f"id {pointer} is not a pointer")
        return operands[1]

    if any(types[type_of[size] or 0].op != Op.TYPE_INT for sizes in declarations.local_size_ids for size in sizes):
        raise damaged("its workgroup size is not in integers")
    for op, operands in body:
        agrees = True
        if op in (Op.CONSTANT, Op.SPEC_CONSTANT):
            agrees = types[operands[0]].op in (Op.TYPE_INT, Op.TYPE_FLOAT)
        elif op == Op.FUNCTION:
            agrees = types[operands[3]].op == Op.TYPE_FUNCTION and types[operands[3]].operands[0] == operands[0]
        elif op == Op.LOAD:
            agrees = pointee(operands[2]) == operands[0]
        elif op == Op.STORE:
            agrees = pointee(operands[0]) == type_of[operands[1]]
        elif op in (Op.ACCESS_CHAIN, Op.IN_BOUNDS_ACCESS_CHAIN):
            reached = pointee(operands[2])
            for index in operands[3:]:
                kind, parts = types[reached]
                reached = parts[int(declarations.literal(index)) if kind == Op.TYPE_STRUCT else 0]
            agrees = reached == pointee(operands[1])
        if not agrees:
            raise damaged(f"an instruction with opcode {op} has the wrong type")
