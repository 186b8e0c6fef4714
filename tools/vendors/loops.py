"""Finds the loops that multiply matrices in a listing of ACO, Mesa's compiler for AMD."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple


class Loop(NamedTuple):
    kinds: Counter[str]  # of its instructions

    @property
    def per_product(self) -> float:
        return self.kinds.total() / self.kinds["wmma"]

    def __str__(self) -> str:
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.kinds.most_common())
        return f"{self.kinds.total()} instructions, {self.per_product:.1f} per product: {kinds}"


def matrix_loops(listing: str) -> Iterator[Loop]:
    """A loop is all from a label to the last branch back to it, whether or not each part runs in every iteration."""
    labels: dict[str, int] = {}
    ends: dict[str, int] = {}
    kinds: list[str] = []
    for line in listing.splitlines():
        if label := re.match(r"(BB\d+):", line):
            labels[label[1]] = len(kinds)
        elif instruction := re.match(r"(?:\t|\((?=invalid instruction))(\w+)(?: (BB\d+))?", line):
            kinds.append(_kind(instruction[1]))
            if instruction[2] in labels:
                ends[instruction[2]] = len(kinds)
    loops = (Loop(Counter(kinds[labels[label] : end])) for label, end in ends.items())
    return (loop for loop in loops if loop.kinds["wmma"])


def _kind(opcode: str) -> str:
    if "wmma" in opcode:
        return "wmma"
    if opcode == "invalid":
        return "unknown to the disassembler"
    return opcode if opcode.startswith(("ds_", "scratch_", "s_barrier")) else opcode.partition("_")[0] + "_*"
