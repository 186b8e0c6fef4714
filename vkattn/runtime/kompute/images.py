"""2-D storage images, where the installed kp has `Image`."""

import math

import numpy as np

from vkattn.dtypes import FLOAT16, HostArray
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.integers import round_up
from vkattn.runtime.dispatcher import Image, TexelFormat
from vkattn.runtime.kompute.memory import Memory
from vkattn.runtime.kompute.session import KpObject, Session
from vkattn.runtime.kompute.transfers import Transfers

# kp takes the rows of its staging image to be dense. They are, once padded to the driver's row pitch.
ROW_BYTES = 256


class KomputeImage(Image):
    def __init__(self, handle: KpObject, extent: tuple[int, int, int], texels: TexelFormat) -> None:
        self.handle = handle
        self.extent = extent
        self.format = texels

    def staged_texels(self) -> HostArray:
        """The host's twin without its padding, as [depth, height, width, channels]."""
        width, height, depth = self.extent
        padded: HostArray = self.handle.data().reshape(depth, height, -1, self.format.channels)
        return padded[:, :, :width]


class Images:
    def __init__(self, session: Session, memory: Memory, transfers: Transfers, side: int) -> None:
        self._session, self._memory, self._transfers, self._side = session, memory, transfers, side

    def create(self, extent: tuple[int, int, int], texels: TexelFormat) -> KomputeImage:
        if not self._session.has_images or texels.dtype == FLOAT16:
            kind = "fp16 images" if self._session.has_images else "images"
            raise UnsupportedError(f'this version of Kompute has no {kind}; use backend="vulkan"')
        width, rows = extent[0], extent[1] * extent[2]
        if min(extent) < 1 or max(width, rows) > self._side:
            raise UnsupportedError(
                f"an image of {width:,} × {rows:,} texels is needed, and the device allows {self._side:,} along an "
                "axis; use the buffer path"
            )
        row_bytes = round_up(width * texels.channels * texels.dtype.itemsize, ROW_BYTES)

        def create(words: HostArray) -> KpObject:
            handle = self._session.staged_image(words.view(texels.dtype).reshape(rows, -1, texels.channels))
            self._transfers.touch(handle)
            return handle

        block = self._memory.take((row_bytes, rows, texels), row_bytes * rows, 2, create)
        return self._memory.lend(KomputeImage(block.handle, extent, texels), [block])

    def write(self, image: KomputeImage, data: HostArray) -> None:
        if data.size != math.prod(image.extent) * image.format.channels:
            raise InvalidArgumentError(f"data has shape {data.shape}; an image of {image.extent} texels needs another")
        texels = image.staged_texels()
        texels[...] = data.reshape(texels.shape)
        self._sync(image, upload=True)

    def read(self, image: KomputeImage) -> HostArray:
        self._sync(image, upload=False)
        self._transfers.check_device()
        return np.array(image.staged_texels())

    def _sync(self, image: KomputeImage, *, upload: bool) -> None:
        self._session.sync(image.handle, upload=upload)
        self._transfers.touch(image.handle)
