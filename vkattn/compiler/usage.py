"""What an entry point does with a module's variables, read from its code: many shaders do not say `readonly`."""

from typing import NamedTuple

from vkattn.compiler.grammar import ids_of
from vkattn.compiler.spirv import Instruction, Op, instructions

_POINTER_FROM_POINTER = (Op.ACCESS_CHAIN, Op.IN_BOUNDS_ACCESS_CHAIN, Op.COPY_OBJECT)
_READS = (Op.LOAD, Op.ARRAY_LENGTH, Op.ATOMIC_LOAD, Op.COOPERATIVE_MATRIX_LOAD)


class Usage(NamedTuple):
    used: set[int]  # variables
    written: set[int]  # those with a pointer that goes anywhere but into a read. An image's texels do not count
    lengths: dict[int, int]  # the variable of each `.length()`, by the id of its result


def usage_of(code: bytes, entry: int, variables: set[int]) -> Usage:
    usage = Usage(set(), set(), {})
    roots = {variable: variable for variable in variables}  # by pointer
    for instruction in _reached(code, entry):
        _, result, inputs = ids_of(instruction)
        for position, pointer in enumerate(inputs):
            if (variable := roots.get(pointer)) is None:
                continue
            usage.used.add(variable)
            if result is not None and instruction.op in _POINTER_FROM_POINTER:
                roots[result] = variable
            elif result is not None and instruction.op == Op.ARRAY_LENGTH:
                usage.lengths[result] = variable
            elif instruction.op not in _READS and (instruction.op, position) != (Op.COPY_MEMORY, 1):
                usage.written.add(variable)
    return usage


def _reached(code: bytes, entry: int) -> list[Instruction]:
    """The bodies of `entry` and of all that it calls. In each, a pointer is defined before it is used."""
    bodies: dict[int, list[Instruction]] = {}
    body: list[Instruction] = []
    for instruction in instructions(code):
        if instruction.op == Op.FUNCTION:
            body = bodies[instruction.operands[1]] = []
        body.append(instruction)
    reached, pending = [], [entry]
    while pending:
        body = bodies.pop(pending.pop(), [])
        reached += body
        pending += [operands[2] for op, operands in body if op == Op.FUNCTION_CALL]
    return reached
