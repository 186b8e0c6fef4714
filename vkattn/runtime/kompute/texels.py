"""Texel buffers, which kp lacks: a shader's `storage_image` variant runs instead, on a copy in a 2-D image."""

import functools
import struct

import numpy as np

from vkattn.compiler.library import load_module
from vkattn.errors import ShaderCompileError, UnsupportedError
from vkattn.integers import ceil_div
from vkattn.runtime.dispatcher import Kernel, TexelFormat
from vkattn.runtime.kompute.images import Images, KomputeImage
from vkattn.runtime.kompute.pipelines import Pipelines
from vkattn.runtime.kompute.session import KpObject

TEXELS_PER_ROW = 1024  # as in shaders/include/texels.glsl
_THREADS = 64


@functools.lru_cache(maxsize=1024)
def on_storage_images(kernel: Kernel) -> Kernel:
    """`kernel`, or its sibling if it binds a sampler or a texel buffer."""
    name = kernel.module.name
    if all(binding.kind in ("buffer", "storage_image") for binding in kernel.module.bindings):
        return kernel
    try:
        return Kernel(load_module(name.removesuffix(".image") + ".storage_image"), kernel.constants)
    except ShaderCompileError:
        raise UnsupportedError(f'{name} binds a kind of image that Kompute lacks; use backend="vulkan"') from None


@functools.cache
def _mover(bits: int) -> Kernel:
    return Kernel(load_module(f"move_texels{bits}"), {})


class TexelImages:
    """The stand-ins of one dispatch. It holds them, so keep it until the dispatch has run."""

    def __init__(self, images: Images, pipelines: Pipelines) -> None:
        self._images, self._pipelines = images, pipelines
        self._held: list[KomputeImage] = []
        self.before: list[KpObject] = []
        self.after: list[KpObject] = []

    def bind(self, tensor: KpObject, nbytes: int, texels: TexelFormat, written: bool) -> KpObject:
        """An image that holds the tensor's first `nbytes` when the dispatch runs."""
        if texels.channels != 4:
            raise UnsupportedError('texel buffers on Kompute have four channels; use backend="vulkan"')
        bits, count = 8 * texels.dtype.itemsize, nbytes // (4 * texels.dtype.itemsize)
        rows = ceil_div(count, TEXELS_PER_ROW)
        image = self._images.create((TEXELS_PER_ROW, rows, 1), TexelFormat(np.dtype(f"uint{bits}"), 4))
        self._held.append(image)

        def move(to_image: bool) -> KpObject:
            groups, push = (TEXELS_PER_ROW // _THREADS, rows, 1), struct.pack("<2I", count, to_image)
            return self._pipelines.sequence(_mover(bits), (tensor, image.handle), groups, push)

        self.before.append(move(to_image=True))
        if written:
            self.after.append(move(to_image=False))
        return image.handle
