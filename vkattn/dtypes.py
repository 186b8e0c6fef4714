"""The element types that live on a device, and the numbers that shaders know them by."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from vkattn.errors import InvalidArgumentError

DType = np.dtype[Any]
HostArray = NDArray[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT64: DType = np.dtype(np.float64)
BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
Q8_0: DType = np.dtype(np.int8)  # the bytes of a quantized cache's rows
Q4_0: DType = np.dtype(np.uint8)  # likewise
QUANTIZED = {Q8_0: "q8_0", Q4_0: "q4_0"}

FLOAT32_MAX = float(np.finfo(np.float32).max)

DEVICE_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
HOST_FLOATS = (*DEVICE_FLOATS, FLOAT64)

# The FORMAT_* constants of shaders/include/elements.glsl and quantized_rows.glsl.
FORMATS: dict[DType, int] = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, BOOL: 3, Q8_0: 4, Q4_0: 6}
NO_FORMAT = 5


def device_dtype(dtype: DType) -> DType:
    """The type that a host array of `dtype` has once uploaded: 64-bit types narrow to 32 bits."""
    if dtype.itemsize == 8 and dtype.kind in "fiu":
        return FLOAT32 if dtype.kind == "f" else INT32
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def as_dtype(name: str, dtype: Any) -> DType:
    """The device's type for a dtype in any of NumPy's or PyTorch's spellings."""
    try:
        found = np.dtype(str(dtype).removeprefix("torch.") if type(dtype).__module__ == "torch" else dtype)
    except (TypeError, ValueError):
        found = None
    if dtype is None or found is None or found.itemsize > 8 or (found.kind not in "biuf" and found != BFLOAT16):
        raise InvalidArgumentError(f"{name} is {dtype!r}; pass float32, float16, bfloat16, int32 or bool")
    return device_dtype(found)
