"""Small blocks of words that are uploaded once for each set of values, for what does not fit the push constants."""

import numpy as np

from vkattn.core.tensor import Tensor
from vkattn.dtypes import INT32
from vkattn.runtime.device import Device
from vkattn.runtime.dispatcher import Buffer

_KEPT_BLOCKS = 256


def parameter_block(device: Device, *words: int) -> Tensor:
    """The device remembers only buffers: a `Tensor` would refer back to it, and keep it open once it is dropped."""
    blocks: dict[tuple[int, ...], Buffer] = device.memo("parameter blocks", dict)
    buffer = blocks.pop(words, None)
    if buffer is None:
        buffer = device.allocate(len(words) * INT32.itemsize)
        device.upload(buffer, 0, np.array(words), INT32)
    blocks[words] = buffer  # the most recently used is last
    if len(blocks) > _KEPT_BLOCKS:
        del blocks[next(iter(blocks))]
    return Tensor(device, buffer, INT32, (len(words),), (1,), 0)
