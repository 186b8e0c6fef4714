"""The two ways in which a ggml port sees an array: as a storage buffer, or as a texel buffer of quads."""

from typing import Literal

from vkattn.core.arguments import one_of
from vkattn.core.launch import Bindable, TexelBuffer
from vkattn.core.tensor import Tensor
from vkattn.dtypes import DType
from vkattn.runtime.dispatcher import TexelFormat

Path = Literal["buffer", "image"]


def uses_images(path: Path) -> bool:
    return one_of("path", path, ("buffer", "image")) == "image"


def variant(shader: str, images: bool) -> str:
    return f"{shader}.image" if images else shader


def quads(tensor: Tensor, element: DType, images: bool) -> Bindable:
    return TexelBuffer(tensor, TexelFormat(element, 4)) if images else tensor
