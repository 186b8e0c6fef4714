"""The steps of a scalar function, and their form as the specialization constants of shaders/include/program.glsl."""

from __future__ import annotations

import enum
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vkattn.errors import UnsupportedError

MOST_INPUTS, MOST_LITERALS, MOST_STEPS = 16, 48, 128

# In the order of the shader's OP_* numbers.
Op = enum.IntEnum(
    "Op",
    "ADD SUBTRACT MULTIPLY DIVIDE FMOD POWER MINIMUM MAXIMUM LESS LESS_EQUAL EQUAL FLOOR RINT SQRT EXP2 LOG LOG2 TANH \
    ERF SIN COS INT_ADD INT_SUBTRACT INT_MULTIPLY INT_FLOOR_DIVIDE INT_POWER INT_LESS INT_EQUAL AND OR XOR SHIFT_LEFT \
    SHIFT_RIGHT SELECT TO_FLOAT TO_INT ROUND_TO_FP16 ROUND_TO_BF16 INDEX LOAD",
    start=0,
)


@dataclass(frozen=True, eq=False)
class Input:
    """A word that the shader supplies. `source` tells its launcher from where."""

    source: object


@dataclass(frozen=True, eq=False)
class HeaderWord:
    """The size of an axis of a table, or with no axis its start. A step holds the word's number, and not a value's."""

    table: object
    axis: int | None


@dataclass(frozen=True, eq=False)
class Step:
    op: Op
    operands: tuple[Node, ...]


Node = Input | HeaderWord | Step | int  # an int is the bits of a literal


class Program(NamedTuple):
    """Equal functions give equal programs, and so share their pipelines."""

    literals: tuple[int, ...]
    steps: tuple[int, ...]
    result: int

    @property
    def constants(self) -> dict[str, int]:
        constants = {"PROGRAM_STEPS": len(self.steps), "PROGRAM_RESULT": self.result}
        operations = sum({1 << (step & 255) for step in self.steps})
        constants |= {"PROGRAM_OPS_0": operations % 2**32, "PROGRAM_OPS_1": operations >> 32}
        constants |= {f"LITERAL_{index}": bits for index, bits in enumerate(self.literals)}
        return constants | {f"STEP_{index}": step for index, step in enumerate(self.steps)}


IDENTITY = Program((), (), 0)


def in_order(result: Node) -> list[Node]:
    """The nodes that `result` needs, each once and after its operands."""
    done: dict[Node, None] = {}
    pending = [result]
    while pending:
        node = pending[-1]
        missing = [each for each in node.operands if each not in done] if isinstance(node, Step) else []
        if missing:
            pending += reversed(missing)
        else:
            done[pending.pop()] = None
    return list(done)


def assemble(nodes: list[Node], inputs: Mapping[Input | HeaderWord, int]) -> Program:
    """`nodes` are `in_order`, and `inputs` numbers their inputs and header words. Equal steps are made once."""
    literals = [node for node in nodes if isinstance(node, int)]
    numbers: dict[Node, int] = dict(inputs.items())
    numbers |= {node: number for number, node in enumerate(literals, MOST_INPUTS)}
    steps: dict[tuple[int, ...], int] = {}
    for node in nodes:
        if isinstance(node, Step):
            fields = (node.op, *(numbers[operand] for operand in node.operands))
            numbers[node] = steps.setdefault(fields, MOST_INPUTS + MOST_LITERALS + len(steps))
    for what, count, most in (
        ("steps", len(steps), MOST_STEPS),
        ("different constants", len(literals), MOST_LITERALS),
        ("arguments", len({number for node, number in inputs.items() if isinstance(node, Input)}), MOST_INPUTS),
    ):
        if count > most:
            raise UnsupportedError(
                f"the function is too long: it has {count:,} {what}, and the most is {most}; compute a part beforehand"
            )
    words = (functools.reduce(lambda word, field: word << 8 | field, reversed(fields)) for fields in steps)
    return Program(tuple(literals), tuple(words), numbers[nodes[-1]])
