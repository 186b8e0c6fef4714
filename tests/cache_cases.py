"""Shared by the cache's tests: a cache beside a NumPy model of what it holds."""

import itertools

import numpy as np
from attention_cases import BF16, FP16, FP32, assert_close, dtypes_of, is_software, normal

import vkattn
from vkattn import reference

STORED = {"float32": FP32, "float16": FP16, "bfloat16": BF16}
QUANTIZED = ("q8_0", "q4_0")
DTYPES = (*STORED, *QUANTIZED)


def as_stored(array, dtype):
    if dtype in STORED:
        return array.astype(STORED[dtype]).astype(FP32)
    blocks = []
    for block in np.split(array.astype(FP32), range(32, array.shape[-1], 32), axis=-1):
        amax = abs(block).max(axis=-1, keepdims=True)
        scale, top = amax / 127, 127
        if dtype == "q4_0":
            scale, top = np.where(block.max(axis=-1, keepdims=True) == amax, -amax, amax) / 8, 7
        blocks.append(np.round(block / np.where(scale, scale, 1)).clip(None, top) * scale.astype(FP16))
    return np.concatenate(blocks, axis=-1)


def reference_key(k):
    """What a quantized cache takes out of the keys [..., tokens, D]: the value nearest 0 that the first 16 span."""
    first = np.sort(k[..., :16, :].astype(FP32), axis=-2)
    if first.shape[-2] > 2:
        first = first[..., 1:-1, :]
    return np.clip(FP32.type(0), first[..., :1, :], first[..., -1:, :])


def keys_as_stored(k, dtype, reference=None, operands=FP32):
    if dtype in STORED or not k.size:
        return as_stored(k, dtype)
    reference = reference_key(k) if reference is None else reference
    return as_stored(k - reference, dtype).astype(operands) + reference


class Modelled:
    """A `KVCache` with two query heads to each KV head, and each item's keys and values on the host."""

    def __init__(self, device, batch=2, dim=8, value_dim=8, dtype="float16", capacity=None):
        self.cache = vkattn.KVCache(batch, 2, dim, value_dim=value_dim, dtype=dtype, capacity=capacity, device=device)
        self.items = [(np.zeros((2, 0, dim), FP32), np.zeros((2, 0, value_dim), FP32))] * batch
        self._references = [None] * batch
        self._seeds = itertools.count()

    @property
    def lengths(self):
        return [k.shape[1] for k, _ in self.items]

    def tokens(self, count, dtype=FP32):
        cache = self.cache
        pair = [normal(cache.batch, 2, count, n, seed=next(self._seeds)) for n in (cache.head_dim, cache.value_dim)]
        if cache.dtype in QUANTIZED:  # away from ties, which a device's division may break either way
            pair = [(array + as_stored(array, cache.dtype)) / 2 for array in pair]
        return [array.astype(dtype) for array in pair]

    def queries(self, count=1, dtype=FP16):
        return normal(self.cache.batch, 4, count, self.cache.head_dim, dtype=dtype, seed=next(self._seeds))

    def follow(self, k, v, counts=None):
        """Append to the model only."""
        for item, count in enumerate(np.broadcast_to(k.shape[2] if counts is None else counts, len(k))):
            new = [as_stored(array[item, :, :count], self.cache.dtype) for array in (k, v)]
            if self.cache.dtype in QUANTIZED:  # its keys are kept exact, and quantized in `expected`
                new[0] = k[item, :, :count].astype(FP32)
            self.items[item] = tuple(np.concatenate(pair, axis=1) for pair in zip(self.items[item], new, strict=True))
            if count:
                self._references[item] = reference_key(self.items[item][0])

    def append(self, count, counts=None):
        k, v = self.tokens(count)
        self.cache.append(k, v, counts)
        self.follow(k, v, counts.numpy().clip(0, count) if isinstance(counts, vkattn.Tensor) else counts)

    def truncate(self, length):
        self.cache.truncate(length)
        ends = np.broadcast_to(length, len(self.items))
        self.items = [(k[:, :end], v[:, :end]) for (k, v), end in zip(self.items, ends, strict=True)]

    def reorder(self, indices):
        self.cache.reorder(indices)
        self.items = [self.items[index] for index in indices]
        self._references = [self._references[index] for index in indices]

    def expected(self, q, causal=True, kernel="auto"):
        """(result, lse), each item on its own."""
        dtype, operands = self.cache.dtype, self._operands(q.dtype, kernel)
        keys = [keys_as_stored(k, dtype, self._references[i], operands) for i, (k, _) in enumerate(self.items)]
        values = [v.astype(operands).astype(FP32) for _, v in self.items]
        alone = [
            reference.attention(q[item, None], keys[item][None], v[None], causal=causal, return_lse=True)
            for item, v in enumerate(values)
        ]
        return [np.concatenate(parts) for parts in zip(*alone, strict=True)]

    def _operands(self, dtype, kernel):
        """A GPU's matrix units take dequantized keys and values as fp16, so those are its inputs."""
        device = self.cache.device
        on_matrices = not is_software(device) and device.capabilities.matrices_pay_in_attention and kernel != "portable"
        is_rounded = on_matrices and dtype == FP16 and FP16 in dtypes_of(device, "coopmat")
        return FP16 if is_rounded and self.cache.dtype in QUANTIZED else FP32

    def check(self, queries=1, dtype=FP16, **options):
        q = self.queries(queries, dtype)
        got, lse = self.cache.attend(q, return_lse=True, **options)
        want, want_lse = self.expected(q, options.get("causal", True), options.get("kernel", "auto"))
        assert got.dtype == dtype
        for item in range(len(q)):
            assert_close(got[item], want[item])
        np.testing.assert_allclose(lse, want_lse, atol=2e-3 if self.cache.dtype in QUANTIZED else 2e-5)
        return got
