"""Weights in GGUF's formats for the tests of `linear`, and what the gguf package says they hold."""

import gguf
import ml_dtypes
import numpy as np

import vkattn

FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32}
# The fp16 factors of a block, as (byte, size), for weights of about 0.02. Many of those of K formats are subnormal.
FACTORS = {
    "Q5_K": [(0, 5e-5), (2, 8e-4)],
    "Q4_K": [(0, 1e-4), (2, 8e-4)],
    "Q6_K": [(208, -1.5e-5)],
    "Q5_1": [(0, 2.6e-3), (2, -4e-2)],
    "Q8_0": [(0, 3e-4)],
    "Q2_K": [(80, 1.5e-3), (82, 2.2e-3)],
    "Q3_K": [(108, -4.5e-4)],
    "IQ4_XS": [(0, 1.6e-5)],
    "IQ4_NL": [(0, -3e-4)],
    "Q4_0": [(0, -4.3e-3)],
    "Q4_1": [(0, 4e-3), (2, -3e-2)],
    "Q5_0": [(0, 2.2e-3)],
}
FORMATS = [*FACTORS, *FLOATS]


def block_weights(format):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]][0]


def random_blocks(format, rows, depth, seed=0):
    """uint8 [rows, bytes], in which every bit but those of the factors is random."""
    random = np.random.default_rng(seed)
    if format in FLOATS:
        return (random.standard_normal((rows, depth)) * 0.02).astype(FLOATS[format]).view(np.uint8)
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[format]]
    blocks = random.integers(0, 256, (rows, depth // weights, size), np.uint8)
    for byte, typical in FACTORS[format]:
        factors = random.uniform(0.7, 1.4, (rows, depth // weights, 1)) * typical
        blocks[..., byte : byte + 2] = factors.astype(np.float16).view(np.uint8)
    return blocks.reshape(rows, -1)


def dequantize(blocks, format):
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[format]).astype(np.float64)


def random_weight(device, format, rows, depth):
    """The weight, and its values in float64."""
    blocks = random_blocks(format, rows, depth)
    return vkattn.QuantizedWeight.from_bytes(blocks, (rows, depth), format, device), dequantize(blocks, format)


def q5_k_ones(rows, depth):
    """d = 1, dmin = 0, every scale 1 and every code 1."""
    block = np.zeros(176, np.uint8)
    block[:2] = np.array([1], np.float16).view(np.uint8)
    block[4:8] = block[12:16] = 1
    block[48:] = 0x11
    return np.broadcast_to(np.tile(block, depth // 256), (rows, depth // 256 * 176))


def normal(*shape, dtype=np.float32, seed=1):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def error(got, want):
    """Relative L2."""
    assert got.shape == want.shape
    return np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want)
