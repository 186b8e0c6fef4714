"""Moves bytes between the host and tensors, and between tensors, with one small shader."""

import struct

import numpy as np

from vkattn.compiler.library import load_module
from vkattn.dtypes import DType, HostArray
from vkattn.integers import ceil_div
from vkattn.runtime import host_memory
from vkattn.runtime.dispatcher import Kernel
from vkattn.runtime.kompute.memory import KomputeBuffer
from vkattn.runtime.kompute.pipelines import Groups, Pipelines
from vkattn.runtime.kompute.session import KpObject, Session, device_lost
from vkattn.runtime.vulkan.staging import pieces

# kp copies a staged tensor whole, so there is one of each size.
STAGING_BYTES = (2**12, 2**16, 2**19, 2**22)
# A staged tensor's first word is a seal, and the data follow. They may start and end inside a word.
_HEADER_BYTES = 16
_PAYLOAD_BYTES = STAGING_BYTES[-1] - 2 * _HEADER_BYTES
_SEAL = 0x5EA1ED00
_MOVE = struct.Struct("<6I")
_ALL_BITS = 0xFFFFFFFF


def _groups(words: int) -> Groups:
    """Few grids, as each is a pipeline of its own. An invocation moves at most 2,048 words."""
    return next((groups for groups in (4, 128) if words <= groups * 64 * 64), 4096), 1, 1


class Transfers:
    def __init__(self, session: Session, pipelines: Pipelines, placeholder: KpObject) -> None:
        self._session, self._pipelines, self._placeholder = session, pipelines, placeholder
        self._kernel = Kernel(load_module("move_words"), {})
        self._staging: dict[int, KpObject] = {}

    def mover(self, source: KpObject, start: int, target: KpObject, at: int, nbytes: int, toggle: bool) -> KpObject:
        """A sequence that copies whole words or, with `toggle`, exclusive-ors them into the target."""
        words = ceil_div(nbytes, 4)
        push = _MOVE.pack(start // 4, at // 4, words, _ALL_BITS, _ALL_BITS, toggle)
        return self._pipelines.sequence(self._kernel, (source, target), _groups(words), push)

    def write(self, buffer: KomputeBuffer, offset: int, data: HostArray, dtype: DType) -> None:
        for piece in pieces(data, _PAYLOAD_BYTES // dtype.itemsize):
            flat = np.ascontiguousarray(piece, dtype).reshape(-1).view(np.uint8)
            for tensor, start, done, size in buffer.parts(offset, flat.size):
                self._upload(tensor, start, flat[done : done + size])
            offset += flat.size

    def read(self, buffer: KomputeBuffer, offset: int, out: HostArray) -> None:
        for piece in pieces(out.reshape(-1).view(np.uint8), _PAYLOAD_BYTES):
            for tensor, start, done, size in buffer.parts(offset, piece.size):
                self._download(tensor, start, piece[done : done + size])
            offset += piece.size

    def check_device(self) -> None:
        """Raise `DeviceLostError` unless the device still runs commands."""
        self._download(self._placeholder, 0, np.empty(4, np.uint8))

    def touch(self, image: KpObject) -> None:
        """Bring an image into the layout that shaders need, which kp does only when it records a dispatch."""
        bound = (self._placeholder, self._placeholder, image)
        self._pipelines.forget(image, only=self._kernel)  # a recorded sequence starts from the layout of that time
        self._session.evaluate(self._pipelines.sequence(self._kernel, bound, (1, 1, 1), bytes(_MOVE.size)))

    def _upload(self, tensor: KpObject, start: int, data: HostArray) -> None:
        skipped, spare = start % 4, -(start + data.size) % 4
        words = ceil_div(skipped + data.size, 4)
        staged = self._staged(4 * words)
        staged.data().view(np.uint8)[_HEADER_BYTES + skipped :][: data.size] = data
        staged.data()[0] = _SEAL
        masks = (_ALL_BITS << 8 * skipped) & _ALL_BITS, _ALL_BITS >> 8 * spare
        self._run(staged, tensor, words, _MOVE.pack(_HEADER_BYTES // 4, start // 4, words, *masks, 0), upload=staged)

    def _download(self, tensor: KpObject, start: int, out: HostArray) -> None:
        """kp ignores the results of submitting and waiting. The seal comes back only if the commands have run."""
        words = ceil_div(start % 4 + out.size, 4)
        staged = self._staged(4 * words)
        staged.data()[0] = 0
        push = _MOVE.pack(start // 4, _HEADER_BYTES // 4, words, _ALL_BITS, _ALL_BITS, 0)
        self._run(tensor, staged, words, push, download=staged)
        if staged.data()[0] != _SEAL:
            raise device_lost("Kompute's commands did not run")
        out[:] = staged.data().view(np.uint8)[_HEADER_BYTES + start % 4 :][: out.size]

    def _staged(self, nbytes: int) -> KpObject:
        size = next(size for size in STAGING_BYTES if size >= _HEADER_BYTES + nbytes)
        if size not in self._staging:
            host_memory.require(4 * size)
            staged = self._session.staged_tensor(np.full(size // 4, _SEAL, np.uint32))
            self._session.sync(staged, upload=True)
            self._staging[size] = staged
        return self._staging[size]

    def _run(self, source: KpObject, target: KpObject, words: int, push: bytes, **staged: KpObject) -> None:
        sequence = self._pipelines.sequence(self._kernel, (source, target), _groups(words), push, **staged)
        self._session.evaluate(sequence)
