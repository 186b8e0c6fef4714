"""A GGUF file, or the shards of one, mapped into memory.

`gguf.GGUFReader` makes several NumPy arrays for each string of a vocabulary, which takes longer than uploading the
weights does. This reader steps over arrays, remembers on disk where they end, and decodes one only when asked.
"""

from __future__ import annotations

import hashlib
import json
import math
import mmap
import os
import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vkattn.dtypes import HostArray
from vkattn.errors import ArgumentTypeError, InvalidArgumentError, UnsupportedError
from vkattn.integers import round_up
from vkattn.models.libraries import library
from vkattn.runtime import disk_cache

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # by type
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_SHARD_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")


class StoredTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost first, so (out, in) for a matrix
    format: str
    data: HostArray  # its bytes, in the mapped file


class StoredArray(NamedTuple):
    """An array of the metadata, not yet decoded."""

    element_type: int
    length: int
    data: memoryview

    def tolist(self) -> list[Any]:
        if self.element_type != _STRING:
            return list(struct.unpack(f"<{self.length}{_NUMBERS[self.element_type]}", self.data))
        data, strings, end = bytes(self.data), [], 0
        for _ in range(self.length):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode(errors="replace"))
        return strings

    def __repr__(self) -> str:
        return f"an array of {self.length}"


class GGUFFile:
    """`metadata` and `tensors` by name. `path` may be any shard of a split file."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ArgumentTypeError(f"path is {type(path).__name__}; pass the path of a GGUF file")
        self.path = Path(path)
        shards = [_Shard(self.path)]
        count = shards[0].metadata.get("split.count", 1)
        if isinstance(count, int) and count > 1:
            shards = [_Shard(name) for name in self._shard_paths(count)]
        self.metadata = shards[0].metadata
        self.tensors = {tensor.name: tensor for shard in shards for tensor in shard.tensors}
        if len(self.tensors) != sum(len(shard.tensors) for shard in shards):
            raise self.damaged("two tensors have one name")
        self.nbytes = sum(tensor.data.size for tensor in self.tensors.values())

    def damaged(self, cause: str) -> InvalidArgumentError:
        return _damaged(self.path, cause)

    def _shard_paths(self, count: int) -> list[Path]:
        name = _SHARD_NAME.fullmatch(self.path.name)
        if name is None or int(name[2]) != count:
            raise InvalidArgumentError(
                f"{self.path} is one of {count} shards, and the others cannot be found from its name; "
                f"name them like model-00001-of-{count:05}.gguf"
            )
        paths = [self.path.with_name(f"{name[1]}-{number + 1:05}-of-{name[2]}.gguf") for number in range(count)]
        for path in paths:
            if not path.exists():
                raise InvalidArgumentError(f"the shard {path} is missing; put all {count} in one folder")
        return paths


def _damaged(path: Path, cause: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{path} is damaged: {cause}")


class _Shard:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with open(path, "rb") as stream:
                if stream.read(4) != b"GGUF":
                    raise InvalidArgumentError(f"{path} is not a GGUF file")
                status = os.fstat(stream.fileno())
                self._bytes = memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise InvalidArgumentError(f"{path} cannot be read: {error.strerror}") from None
        self._position = 4
        self._check_version()

        memo = disk_cache.folder() / "models" / f"{hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]}.header"
        stamp = repr((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)).encode()
        remembered = disk_cache.read_checked(memo, stamp)
        self._array_ends: dict[int, int] = dict(json.loads(remembered or b"[]"))  # of arrays of strings, by their start
        tensor_count, value_count = self._number("Q"), self._number("Q")
        self.metadata: dict[str, Any] = {self._string(): self._value() for _ in range(value_count)}
        entries = [self._tensor_entry() for _ in range(tensor_count)]
        alignment = self.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise _damaged(path, f"its alignment is {alignment!r}")
        self._data_start = round_up(self._position, alignment)
        self.tensors = [self._tensor(*entry) for entry in entries]
        if remembered is None and self._array_ends:
            disk_cache.write_checked(memo, stamp, json.dumps(list(self._array_ends.items())).encode())

    def _check_version(self) -> None:
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise UnsupportedError(f"{self._path} is big-endian; convert it with gguf-convert-endian")
        if version not in (2, 3):
            raise UnsupportedError(f"{self._path} has version {version} of GGUF, and vkattn reads 2 and 3")

    def _take(self, nbytes: int) -> memoryview:
        start, self._position = self._position, self._position + nbytes
        if self._position > len(self._bytes):
            raise InvalidArgumentError(f"{self._path} is truncated or damaged: its header runs past its end")
        return self._bytes[start : self._position]

    def _number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self._take(struct.calcsize(code)))[0]

    def _string(self) -> str:
        return str(self._take(self._number("Q")), "utf-8", "replace")

    def _value(self) -> Any:
        kind = self._number("I")
        if kind in _NUMBERS:
            return self._number(_NUMBERS[kind])
        if kind == _STRING:
            return self._string()
        if kind == _ARRAY:
            kind, length = self._number("I"), self._number("Q")
            if kind in _NUMBERS:
                return StoredArray(kind, length, self._take(length * struct.calcsize(_NUMBERS[kind])))
            if kind == _STRING:
                return StoredArray(kind, length, self._take(self._end_of_strings(length) - self._position))
        raise _damaged(self._path, f"its metadata has a value of the unknown type {kind}")

    def _end_of_strings(self, count: int) -> int:
        start = end = self._position
        if start not in self._array_ends:
            data, length_at = self._bytes, _LENGTH.unpack_from
            try:
                for _ in range(count):
                    end += 8 + length_at(data, end)[0]
            except (struct.error, OverflowError):
                end = len(data) + 1
            self._array_ends[start] = end
        return self._array_ends[start]

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        name, axes = self._string(), self._number("I")
        if not 1 <= axes <= 4:
            raise _damaged(self._path, f"the tensor {name[:64]!r} has {axes} axes")
        sizes = [self._number("Q") for _ in range(axes)]
        return name, tuple(reversed(sizes)), self._number("I"), self._number("Q")

    def _tensor(self, name: str, shape: tuple[int, ...], type_number: int, offset: int) -> StoredTensor:
        gguf = library("gguf")
        if type_number not in gguf.GGML_QUANT_SIZES:
            raise UnsupportedError(
                f"{self._path} has the tensor {name!r} in format number {type_number}, which is unknown"
            )
        format = gguf.GGMLQuantizationType(type_number).name
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[type_number]
        if shape[-1] % block_weights:
            raise _damaged(self._path, f"the rows of {name!r}, of {shape[-1]} weights, are not whole {format} blocks")
        start = self._data_start + offset
        end = start + math.prod(shape) // block_weights * block_bytes
        if end > len(self._bytes):
            raise InvalidArgumentError(
                f"{self._path} is truncated: it has {len(self._bytes):,} bytes, and {name!r} ends at byte {end:,}"
            )
        return StoredTensor(name, shape, format, np.frombuffer(self._bytes[start:end], np.uint8))
