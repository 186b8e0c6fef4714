"""A bounded cache of Kompute's algorithms. Each is a pipeline, tied to its tensors and its grid."""

import struct
from collections import OrderedDict
from collections.abc import Hashable

from vkattn.compiler.module import PACK_CODES
from vkattn.errors import UnsupportedError
from vkattn.runtime.dispatcher import Kernel
from vkattn.runtime.kompute.session import KpObject, Session

CACHED_ALGORITHMS = 256
_SEQUENCES_PER_ALGORITHM = 4
_NEWEST_SPIRV = 0x00010300  # kp asks for Vulkan 1.1

Groups = tuple[int, int, int]


def packed_constants(kernel: Kernel) -> bytes:
    """kp sets every id from 0 on, so the defaults are given too."""
    declared = kernel.module.constants.values()
    packed = bytearray(4 * max((constant.id + 1 for constant in declared), default=0))
    for name, constant in kernel.module.constants.items():
        value = kernel.constants.get(name, constant.default)
        struct.pack_into("<" + PACK_CODES[constant.type], packed, 4 * constant.id, value)
    return bytes(packed)


class _Entry:
    def __init__(self, algorithm: KpObject) -> None:
        self.algorithm = algorithm
        self.sequences: OrderedDict[Hashable, KpObject] = OrderedDict()


class Pipelines:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._entries: OrderedDict[tuple[Kernel, tuple[KpObject, ...], Groups], _Entry] = OrderedDict()
        self.extra_room = 0
        self.compiled = 0

    def sequence(
        self,
        kernel: Kernel,
        bound: tuple[KpObject, ...],
        groups: Groups,
        push: bytes,
        *,
        upload: KpObject = None,
        download: KpObject = None,
    ) -> KpObject:
        """The commands of one dispatch, with the tensors to upload before it and to download after it."""
        entry = self._entry(kernel, bound, groups, push)
        key = push, upload, download
        if key not in entry.sequences:
            if len(entry.sequences) >= _SEQUENCES_PER_ALGORITHM:
                entry.sequences.popitem(last=False)
            entry.sequences[key] = self._session.sequence(entry.algorithm, push, upload, download)
        return entry.sequences[key]

    def forget(self, resource: KpObject, only: Kernel | None = None) -> None:
        """Drop the algorithms that bind `resource`, and would keep it alive."""
        for key in [key for key in self._entries if resource in key[1] and only in (None, key[0])]:
            del self._entries[key]

    def handle_counts(self) -> dict[str, int]:
        sequences = sum(len(entry.sequences) for entry in self._entries.values())
        return {"Algorithm": len(self._entries), "Sequence": sequences}

    def clear(self) -> None:
        self._entries.clear()

    def _entry(self, kernel: Kernel, bound: tuple[KpObject, ...], groups: Groups, push: bytes) -> _Entry:
        key = kernel, bound, groups
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        module = kernel.module
        if struct.unpack_from("<I", module.code, 4)[0] > _NEWEST_SPIRV or kernel.subgroup_size is not None:
            raise UnsupportedError(f'{module.name} needs more than Kompute\'s Vulkan 1.1; use backend="vulkan"')
        while len(self._entries) >= CACHED_ALGORITHMS + self.extra_room:
            self._entries.popitem(last=False)
        algorithm = self._session.algorithm(module.name, module.code, bound, groups, packed_constants(kernel), push)
        self.compiled += 1
        entry = self._entries[key] = _Entry(algorithm)
        return entry
