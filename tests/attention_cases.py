"""Shared by the attention tests: inputs, and a comparison that also sees which kernel ran and what it left unwritten."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import vkattn
from vkattn import reference
from vkattn.planning.routes import has_matrices_for

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
FUSED = ("coopmat", "portable", "decode")


def normal(*shape, dtype=FP32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def qkv(batch=1, heads=2, kv_heads=None, queries=9, keys=21, dim=16, value_dim=None, dtype=FP16):
    kv_heads = kv_heads or heads
    return (
        normal(batch, heads, queries, dim, dtype=dtype, seed=1),
        normal(batch, kv_heads, keys, dim, dtype=dtype, seed=2),
        normal(batch, kv_heads, keys, value_dim or dim, dtype=dtype, seed=3),
    )


def skip_unless_supported(device, kernel, dtype=FP16):
    if kernel == "coopmat" and not has_matrices_for(device.capabilities, np.dtype(dtype), np.dtype(dtype)):
        pytest.skip(f"no cooperative matrices for {np.dtype(dtype).name}")


def kernels_in(profile):
    return {record.kernel.split(".")[0] for record in profile.records}


def run(device, kernel, q, k, v, **options):
    """(result, lse) from an output that was all NaN, once it is certain that `kernel` made them."""
    shape = (*q.shape[:3], v.shape[3])
    out = vkattn.to_device(np.full(shape, np.nan, q.dtype), device)
    with device.profile() as profile:
        _, lse = vkattn.attention(q, k, v, out=out, return_lse=True, kernel=kernel, device=device, **options)
    assert kernels_in(profile) - {"merge"} == {kernel}
    return out.numpy(), lse


def assert_close(got, want, dtype=None):
    assert reference.relative_error(got, want) <= reference.TOLERANCES[np.dtype(dtype or got.dtype)]


def check(device, kernel, q, k, v, **options):
    got, lse = run(device, kernel, q, k, v, **options)
    want, want_lse = reference.attention(q, k, v, return_lse=True, **options)
    assert_close(got, want)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5)
    return got


@st.composite
def options_for(draw, batch, heads, queries, keys):
    """Any mix of attention's options, each present about a third of the time."""
    random = np.random.default_rng(draw(st.integers(0, 2**16)))

    def sometimes():
        return random.random() < 0.35

    def term_shape():
        full = (batch, heads, queries, keys)
        shape = tuple(size if random.random() < 0.65 else 1 for size in full)
        return (batch, 1, 1, keys) if sometimes() else shape[random.integers(0, 3) :]

    def float_term():
        term = random.standard_normal(term_shape())
        return np.where(random.random(term.shape) < 0.1, -np.inf, term).astype(random.choice([FP32, FP16, BF16]))

    makers = {
        "mask": lambda: float_term() if sometimes() else random.random(term_shape()) < 0.7,
        "bias": float_term,
        "causal": lambda: True,
        "scale": lambda: float(random.choice([0.05, -0.1, 0.0, 0.2])),
        "q_offset": lambda: int(random.integers(-4, keys)) if sometimes() else random.integers(-4, keys + 4, batch),
        "kv_lens": lambda: random.integers(0, keys + 1, batch),
        "window": lambda: tuple(None if sometimes() else int(random.integers(0, keys)) for _ in range(2)),
        "softcap": lambda: float(random.choice([1.0, 30.0])),
        "sinks": lambda: random.standard_normal(heads).astype(FP32),
        "alibi_slopes": lambda: (0.5 ** np.arange(2, heads + 2)).astype(FP32),
    }
    return {name: make() for name, make in makers.items() if sometimes()}
