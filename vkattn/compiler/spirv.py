"""The SPIR-V binary format: the numbers that vkattn needs, and words to instructions and back."""

import struct
from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from vkattn.errors import ShaderCompileError

_MAGIC = struct.pack("<I", 0x07230203)
_HEADER_WORDS = 5


class Op(IntEnum):
    SOURCE = 3
    SOURCE_EXTENSION = 4
    NAME = 5
    MEMBER_NAME = 6
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_IMAGE = 25
    TYPE_SAMPLED_IMAGE = 27
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    CONSTANT_TRUE = 41
    CONSTANT_FALSE = 42
    CONSTANT = 43
    CONSTANT_COMPOSITE = 44
    SPEC_CONSTANT_TRUE = 48
    SPEC_CONSTANT_FALSE = 49
    SPEC_CONSTANT = 50
    SPEC_CONSTANT_COMPOSITE = 51
    SPEC_CONSTANT_OP = 52
    FUNCTION = 54
    VARIABLE = 59
    DECORATE = 71
    MEMBER_DECORATE = 72
    MODULE_PROCESSED = 330
    EXECUTION_MODE_ID = 331


class Decoration(IntEnum):
    SPEC_ID = 1
    BUFFER_BLOCK = 3
    ARRAY_STRIDE = 6
    MATRIX_STRIDE = 7
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35


class Storage(IntEnum):
    UNIFORM = 2
    WORKGROUP = 4
    PUSH_CONSTANT = 9


class Instruction(NamedTuple):
    op: int
    operands: tuple[int, ...]


def instructions(code: bytes) -> Iterator[Instruction]:
    if not code.startswith(_MAGIC) or len(code) % 4:
        raise ShaderCompileError("the module is not SPIR-V; compile it again")
    words = struct.unpack(f"<{len(code) // 4}I", code)
    start = _HEADER_WORDS
    while start < len(words):
        end = start + (words[start] >> 16)
        if not start < end <= len(words):
            raise ShaderCompileError("the SPIR-V module is damaged; compile it again")
        yield Instruction(words[start] & 0xFFFF, words[start + 1 : end])
        start = end


def with_instructions(code: bytes, body: Iterable[Instruction]) -> bytes:
    """The header of `code`, followed by `body`."""
    words = [word for op, operands in body for word in ((len(operands) + 1) << 16 | op, *operands)]
    return code[: _HEADER_WORDS * 4] + to_bytes(words)


def to_bytes(words: Iterable[int]) -> bytes:
    return b"".join(word.to_bytes(4, "little") for word in words)


def to_text(words: Iterable[int]) -> str:
    return to_bytes(words).partition(b"\0")[0].decode(errors="replace")
