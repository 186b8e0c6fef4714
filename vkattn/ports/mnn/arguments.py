"""The argument checks that MNN's public functions share."""

from typing import Literal

import numpy as np

from vkattn.core.arguments import integer, one_of
from vkattn.core.tensor import Shape
from vkattn.dtypes import FLOAT16, FLOAT32, INT32, DType
from vkattn.errors import InvalidArgumentError
from vkattn.ports.call import PortCall
from vkattn.ports.mnn.grid import quads
from vkattn.ports.mnn.products import MASK_MODES

MaskMode = Literal["none", "add", "set", "causal"]

MASK_DTYPES = (FLOAT32, FLOAT16, INT32)
KEY_CACHE = ("batch", "kv_heads", "head_dim", "max_len")
VALUE_CACHE = ("batch", "kv_heads", "max_len", "head_dim")


def lowest(dtype: DType) -> float:
    return float(np.finfo(dtype).min)


def tile(name: str, value: int) -> int:
    if integer(name, value) % 4:
        raise InvalidArgumentError(f"{name} is {value}; pass a multiple of 4")
    return int(value)


def check_groups(heads: int, kv_heads: int) -> None:
    if heads % kv_heads:
        raise InvalidArgumentError(f"there are {heads} heads and {kv_heads} kv_heads; kv_heads must divide heads")


def token_shape(batch: int, tokens: int, heads: int, head_dim: int, c4: bool) -> Shape:
    return (quads(heads * head_dim), batch * tokens, 4) if c4 else (batch, tokens, heads, head_dim)


def check_qkv(call: PortCall, value_c4: bool) -> tuple[int, int, int, int, int, int]:
    """Of query, key, value and any caches: batch, q_len, heads, new_len, kv_heads, head_dim."""
    batch, q_len, heads, head_dim = call.shape("query", "batch", "q_len", "heads", "head_dim")
    _, new_len, kv_heads, _ = call.shape("key", "batch", "new_len", "kv_heads", "head_dim")
    call.shape("value", *token_shape(batch, new_len, kv_heads, head_dim, value_c4))
    check_groups(heads, kv_heads)
    if "key_cache" in call or "value_cache" in call:
        call.shape("key_cache", *KEY_CACHE)
        call.shape("value_cache", *VALUE_CACHE)
    return batch, q_len, heads, new_len, kv_heads, head_dim


def check_room(past_len: int, new_len: int, max_len: int) -> int:
    """`past_len`, once it is known that the new tokens fit after it."""
    if integer("past_len", past_len, 0) + new_len > max_len:
        raise InvalidArgumentError(
            f"past_len is {past_len} and {new_len} tokens are new, but the cache has {max_len} slots; pass a larger one"
        )
    return int(past_len)


def mask_mode_of(call: PortCall, name: str, mask_mode: MaskMode | None, storage: DType, batch: int) -> str:
    """The mode, which follows from the mask `name` if it is None, once the mask's type and planes fit it."""
    if mask_mode is not None:
        mode = one_of("mask_mode", mask_mode, MASK_MODES)
    elif name in call:
        mode = "set" if call.dtype(name, allowed=(storage, INT32)) == INT32 else "add"
    else:
        mode = "causal"
    if (name in call) != (mode in ("add", "set")):
        raise InvalidArgumentError(f"mask_mode is {mode!r}; pass {name} with 'add' and 'set', and only with them")
    if name in call:
        call.dtype(name, allowed=(storage if mode == "add" else INT32,))
        shape = call.array(name).shape
        if len(shape) != 3 or shape[0] not in (1, batch):
            raise InvalidArgumentError(f"{name} has shape {shape}; pass three axes, the first 1 or batch = {batch}")
    return mode


def check_columns(name: str, columns: int, q_len: int) -> int:
    """`q_len`, once it is known to be what an array of `columns` queries is padded from."""
    if quads(integer("q_len", q_len)) * 4 != columns:
        raise InvalidArgumentError(f"q_len is {q_len}, but {name} has {columns} columns; pad q_len to a multiple of 4")
    return int(q_len)
