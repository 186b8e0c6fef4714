"""The SPIR-V binary format: the numbers that vkattn needs, and words to instructions and back."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

from vkattn.errors import ShaderCompileError, VkattnError

_MAGIC = struct.pack("<I", 0x07230203)
_HEADER_WORDS = 5


class Op(IntEnum):
    NOP = 0
    UNDEF = 1
    SOURCE = 3
    SOURCE_EXTENSION = 4
    NAME = 5
    MEMBER_NAME = 6
    LINE = 8
    EXTENSION = 10
    EXT_INST_IMPORT = 11
    EXT_INST = 12
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_VOID = 19
    TYPE_BOOL = 20
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_VECTOR = 23
    TYPE_MATRIX = 24
    TYPE_IMAGE = 25
    TYPE_SAMPLED_IMAGE = 27
    TYPE_ARRAY = 28
    TYPE_RUNTIME_ARRAY = 29
    TYPE_STRUCT = 30
    TYPE_POINTER = 32
    TYPE_FUNCTION = 33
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
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    LOAD = 61
    STORE = 62
    COPY_MEMORY = 63
    ACCESS_CHAIN = 65
    IN_BOUNDS_ACCESS_CHAIN = 66
    ARRAY_LENGTH = 68
    DECORATE = 71
    MEMBER_DECORATE = 72
    COMPOSITE_CONSTRUCT = 80
    COMPOSITE_EXTRACT = 81
    COPY_OBJECT = 83
    F_CONVERT = 115
    BITCAST = 124
    F_NEGATE = 127
    F_ADD = 129
    F_SUB = 131
    F_MUL = 133
    IS_NAN = 156
    IS_INF = 157
    SHIFT_RIGHT_LOGICAL = 194
    BITWISE_OR = 197
    ATOMIC_LOAD = 227
    LABEL = 248
    BRANCH = 249
    UNREACHABLE = 255
    NO_LINE = 317
    MODULE_PROCESSED = 330
    EXECUTION_MODE_ID = 331
    TYPE_COOPERATIVE_MATRIX = 4456
    COOPERATIVE_MATRIX_LOAD = 4457


class Decoration(IntEnum):
    SPEC_ID = 1
    BLOCK = 2
    BUFFER_BLOCK = 3
    ROW_MAJOR = 4
    ARRAY_STRIDE = 6
    MATRIX_STRIDE = 7
    BUILT_IN = 11
    NON_WRITABLE = 24
    BINDING = 33
    DESCRIPTOR_SET = 34
    OFFSET = 35
    NO_CONTRACTION = 42  # GLSL's `precise`


class Storage(IntEnum):
    UNIFORM_CONSTANT = 0
    INPUT = 1
    UNIFORM = 2
    WORKGROUP = 4
    PUSH_CONSTANT = 9
    STORAGE_BUFFER = 12


class Instruction(NamedTuple):
    op: int
    operands: tuple[int, ...]


class Header(NamedTuple):
    version: tuple[int, int]
    bound: int  # above every id


def damaged(how: str) -> ShaderCompileError:
    return ShaderCompileError(f"the SPIR-V module is damaged ({how}); compile it again")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Around code that takes a module to be valid: whatever it trips over is damage to the module `name`."""
    try:
        yield
    except ShaderCompileError as error:
        raise ShaderCompileError(f"{name}: {error}") from None
    except VkattnError:
        raise
    except (LookupError, ValueError, TypeError, ArithmeticError, RecursionError, struct.error) as error:
        raise ShaderCompileError(f"{name}: {damaged('its declarations do not fit together')}") from error


def is_spirv(code: bytes) -> bool:
    return code.startswith((_MAGIC, _MAGIC[::-1]))


def little_endian(code: bytes) -> bytes:
    """A file may have its words in either byte order."""
    if not code.startswith(_MAGIC[::-1]):
        return code
    return b"".join(code[start : start + 4][::-1] for start in range(0, len(code), 4))


def header_of(code: bytes) -> Header:
    if not code.startswith(_MAGIC):
        raise ShaderCompileError("the module is not SPIR-V; compile it again")
    if len(code) % 4 or len(code) < _HEADER_WORDS * 4:
        raise damaged("it is cut short")
    _, version, _, bound, reserved = struct.unpack_from("<5I", code)
    if version & 0xFF0000FF or reserved:
        raise damaged("its header is wrong")
    return Header((version >> 16, version >> 8 & 0xFF), bound)


def instructions(code: bytes) -> Iterator[Instruction]:
    header_of(code)
    words = struct.unpack(f"<{len(code) // 4}I", code)
    start = _HEADER_WORDS
    while start < len(words):
        end = start + (words[start] >> 16)
        if not start < end <= len(words):
            raise damaged("it is cut short, or an instruction has the wrong length")
        yield Instruction(words[start] & 0xFFFF, words[start + 1 : end])
        start = end


def with_instructions(code: bytes, body: Iterable[Instruction], new_ids: int = 0) -> bytes:
    """The header of `code`, with room for `new_ids`, followed by `body`."""
    words = [word for op, operands in body for word in ((len(operands) + 1) << 16 | op, *operands)]
    return code[:12] + to_bytes([header_of(code).bound + new_ids, 0, *words])


def to_bytes(words: Iterable[int]) -> bytes:
    return b"".join(word.to_bytes(4, "little") for word in words)


def to_words(text: str) -> tuple[int, ...]:
    data = text.encode()
    return struct.unpack(f"<{len(data) // 4 + 1}I", data + bytes(4 - len(data) % 4))


def to_text(words: Iterable[int]) -> str:
    return to_bytes(words).partition(b"\0")[0].decode(errors="replace")
