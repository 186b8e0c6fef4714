"""Which operands of an instruction are ids, for every instruction of the capabilities that vkattn runs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vkattn.compiler.spirv import Instruction, damaged

# One letter to an operand: T is the result's type, R the result, i another id and l a literal. A last * stands for any
# number of further ids, and a last + for further words that are not looked at. The numbers are opcodes.
_OPCODES: Mapping[str, Iterable[int]] = {
    "": (0, 56, 253, 255, 317),
    "+": (2, 3, 4, 10, 330),
    "l": (17,),
    "ll": (14,),
    "li+": (15,),
    "i": (249, 254),
    "i*": (74,),
    "il+": (5, 6, 8, 16, 71, 72, 75, 247, 5632, 5633),
    "il*": (331, 332),
    "ii": (225,),
    "ii+": (62, 63, 246, 251),
    "iii": (224,),
    "iii+": (99, 250, 4458),
    "iiii": (228,),
    "R": (19, 20, 26, 73, 248),
    "Rl+": (7, 11, 21, 22),
    "R*": (30,),
    "Ri": (27, 29),
    "Ri*": (33, 4456),
    "Ril": (23, 24),
    "Rillllll+": (25,),
    "Rii": (28,),
    "Rli": (32,),
    "TR": (1, 41, 42, 46, 48, 49, 55),
    "TR*": (44, 51, 80),
    "TRl+": (43, 50, 52),
    "TRl*": (59,),
    "TRli": (54,),
    "TRi": (
        83,
        84,
        100,
        104,
        106,
        107,
        *range(109, 117),
        124,
        126,
        127,
        *range(154, 158),
        168,
        200,
        204,
        205,
        333,
        400,
    ),
    "TRi*": (57, 65, 66, 245, *range(334, 342), *range(343, 349), 365, 366, 4460),
    "TRi+": (61,),
    "TRil": (68,),
    "TRil+": (81,),
    "TRil*": (12, 342, *range(349, 365)),
    "TRii": (77, 86, 103, *range(128, 153), *range(164, 168), *range(170, 192), *range(194, 200)),
    "TRii+": (79, 82, 88, 92, 95, 98, 4457),
    "TRiii": (60, 78, 169, 202, 203, 227, 232, 233),
    "TRiii+": (90, 94, 96, 97, 4459),
    "TRiiii": (201, 229, *range(234, 243)),
    "TRiiiiii": (230,),
}
_PATTERNS = {opcode: pattern for pattern, opcodes in _OPCODES.items() for opcode in opcodes}


class Ids(NamedTuple):
    type: int | None
    result: int | None
    inputs: tuple[int, ...]


def ids_of(instruction: Instruction) -> Ids:
    op, operands = instruction
    pattern = _PATTERNS.get(op)
    if pattern is None:
        raise damaged(f"opcode {op} is not one of a compute shader")
    fixed = pattern.rstrip("*+")
    if len(operands) < len(fixed) or (len(operands) > len(fixed) and fixed == pattern):
        raise damaged(f"an instruction with opcode {op} has {len(operands)} operands")
    inputs = tuple(word for letter, word in zip(fixed, operands, strict=False) if letter == "i")
    return Ids(
        operands[0] if "T" in fixed else None,
        operands[fixed.index("R")] if "R" in fixed else None,
        inputs + operands[len(fixed) :] if pattern.endswith("*") else inputs,
    )
