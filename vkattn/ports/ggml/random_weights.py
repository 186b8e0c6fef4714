"""Random weights in each GGUF format, packed from their codes, so that their values are known without a decoder."""

from typing import NamedTuple

import numpy as np

from vkattn.dtypes import BFLOAT16, FLOAT16, FLOAT32, HostArray

_FLOATS = {"F16": FLOAT16, "BF16": BFLOAT16, "F32": FLOAT32}
_IQ4_TABLE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113])


class Weights(NamedTuple):
    blocks: HostArray  # uint8 [rows, blocks, bytes]
    codes: HostArray  # [rows, depth]
    values: HostArray  # float64 [rows, depth]


def random_weights(format: str, rows: int, depth: int) -> Weights:
    random = np.random.default_rng(0)
    if format in _FLOATS:
        floats = random.normal(0, 0.02, (rows, depth, 1)).astype(_FLOATS[format])
        return Weights(floats.view(np.uint8), floats[..., 0], floats[..., 0].astype(np.float64))
    pack, block_weights, bits = _PACKERS[format]
    count = rows * depth // block_weights
    codes = random.integers(0, 2**bits, (count, block_weights), np.uint8)
    # Subnormal, as in real models: some devices flush such numbers to zero.
    factors = random.uniform(1e-5, 6e-5, (count, 2)).astype(FLOAT16)
    fields, values = pack(codes, factors, random)
    blocks = np.concatenate([np.ascontiguousarray(field).view(np.uint8).reshape(count, -1) for field in fields], axis=1)
    return Weights(blocks.reshape(rows, -1, blocks.shape[1]), codes.reshape(rows, depth), values.reshape(rows, depth))


Packed = tuple[list[HostArray], HostArray]


def join_bits(parts: HostArray, bits: int) -> HostArray:
    """The low `bits` of each element along the last axis but one, side by side in one integer, the first lowest."""
    shifts = (bits * np.arange(parts.shape[-2])).astype(parts.dtype)[:, None]
    joined: HostArray = np.bitwise_or.reduce((parts & (2**bits - 1)) << shifts, axis=-2)
    return joined


def _nibbles(codes: HostArray) -> HostArray:
    """In each 32 codes, the low four bits of columns t and t + 16 share a byte."""
    return join_bits(codes.reshape(-1, 2, 16), 4)


def _fifth_bits(codes: HostArray) -> HostArray:
    return np.packbits(codes >> 4, axis=1, bitorder="little")


def _q2_k(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    fours = random.integers(0, 16, (len(codes), 2, 16), np.uint8)  # each 16 columns' scale, then their minimum
    scales, minimums = (factors.astype(np.float64)[..., None] * fours).swapaxes(0, 1)[..., None]
    fields = [join_bits(fours, 4), join_bits(codes.reshape(-1, 2, 4, 32), 2), factors]
    return fields, scales * codes.reshape(-1, 16, 16) - minimums


def _q3_k(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    sixes, factor = random.integers(0, 64, (len(codes), 16), np.uint8), factors[:, :1]
    fields = [join_bits(codes.reshape(-1, 8, 32) >> 2, 1), join_bits(codes.reshape(-1, 2, 4, 32), 2)]
    fields += [join_bits(sixes.reshape(-1, 2, 8), 4), join_bits(sixes.reshape(-1, 4, 4) >> 4, 2), factor]
    scales = factor.astype(np.float64) * (sixes.astype(int) - 32)
    return fields, scales[..., None] * (codes.reshape(-1, 16, 16).astype(int) - 4)


def _q4_k(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    sixes = random.integers(0, 64, (len(codes), 2, 8), np.uint8)  # each group's scale, then its minimum
    early, late = sixes[..., :4], sixes[..., 4:]
    scales, minimums = (factors.astype(np.float64)[..., None] * sixes).swapaxes(0, 1)[..., None]
    fields = [factors, early | late >> 4 << 6, join_bits(late, 4), join_bits(codes.reshape(-1, 4, 2, 32), 4)]
    return fields, scales * codes.reshape(-1, 8, 32) - minimums


def _q5_k(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    fields, values = _q4_k(codes, factors, random)
    fields.insert(-1, join_bits(codes.reshape(-1, 8, 32) >> 4, 1))
    return fields, values


def _q6_k(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    scales, factor = random.integers(-128, 128, (len(codes), 16), np.int8), factors[:, :1]
    fields = [join_bits(codes.reshape(-1, 2, 2, 64), 4), join_bits(codes.reshape(-1, 2, 4, 32) >> 4, 2), scales, factor]
    return fields, (factor.astype(np.float64) * scales)[..., None] * (codes.reshape(-1, 16, 16).astype(int) - 32)


def _iq4_xs(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    sixes, factor = random.integers(0, 64, (len(codes), 8, 1), np.uint8), factors[:, :1]
    fields = [factor, join_bits(sixes.reshape(-1, 4, 1) >> 4, 2), join_bits(sixes.reshape(-1, 2, 1), 4)]
    scales = factor.astype(np.float64)[..., None] * (sixes.astype(int) - 32)
    return [*fields, _nibbles(codes)], scales * _IQ4_TABLE[codes.reshape(-1, 8, 32)]


def _iq4_nl(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    return [factors[:, :1], _nibbles(codes)], factors[:, :1].astype(np.float64) * _IQ4_TABLE[codes]


def _q4_0(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    return [factors[:, :1], _nibbles(codes)], factors[:, :1].astype(np.float64) * (codes.astype(int) - 8)


def _q4_1(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    factors = factors * np.array([1, -8], FLOAT16)
    return [factors, _nibbles(codes)], factors[:, :1].astype(np.float64) * codes + factors[:, 1:]


def _q5_0(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    factor = factors[:, :1]
    return [factor, _fifth_bits(codes), _nibbles(codes)], factor.astype(np.float64) * (codes.astype(int) - 16)


def _q5_1(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    factors = factors * np.array([1, -16], FLOAT16)
    return [factors, _fifth_bits(codes), _nibbles(codes)], factors[:, :1].astype(np.float64) * codes + factors[:, 1:]


def _q8_0(codes: HostArray, factors: HostArray, random: np.random.Generator) -> Packed:
    return [factors[:, :1], codes], factors[:, :1].astype(np.float64) * codes.view(np.int8)


# For each format: its packer, the weights in a block, and the bits of a code.
_PACKERS = {
    "Q2_K": (_q2_k, 256, 2),
    "Q3_K": (_q3_k, 256, 3),
    "Q4_K": (_q4_k, 256, 4),
    "Q5_K": (_q5_k, 256, 5),
    "Q6_K": (_q6_k, 256, 6),
    "IQ4_XS": (_iq4_xs, 256, 4),
    "IQ4_NL": (_iq4_nl, 32, 4),
    "Q4_0": (_q4_0, 32, 4),
    "Q4_1": (_q4_1, 32, 4),
    "Q5_0": (_q5_0, 32, 5),
    "Q5_1": (_q5_1, 32, 5),
    "Q8_0": (_q8_0, 32, 8),
}
