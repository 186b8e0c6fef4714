"""Shared by the attention tests: inputs, and a comparison that also sees which kernel ran and what it left unwritten.

A software driver takes seconds over each pipeline. So tests keep to `qkv`'s defaults and `run` where they can, and
share the few pipelines that those need; the cases that need their own are marked `once` or `gpu`.
"""

import contextlib

import ml_dtypes
import numpy as np
import pytest
from hypothesis import strategies as st

import vkattn
from vkattn import reference
from vkattn.ops.attention.plan.routes import FUSED_ROUTES, has_matrices_for

FP32, FP16, BF16 = np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16)
HELPERS = {"merge", "pack_tables", "work_list", "mask_tiles", "classify_mask"}  # the kernels that serve every fused one


def normal(*shape, dtype=FP32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


def qkv(batch=1, heads=2, kv_heads=None, queries=9, keys=21, dim=8, value_dim=None, dtype=FP16):
    kv_heads = kv_heads or heads
    return (
        normal(batch, heads, queries, dim, dtype=dtype, seed=1),
        normal(batch, kv_heads, keys, dim, dtype=dtype, seed=2),
        normal(batch, kv_heads, keys, value_dim or dim, dtype=dtype, seed=3),
    )


def is_software(device):
    return device.capabilities.type == "software"


def on_gpu(*values):
    """A case of a parametrized test that is not worth a software driver's time."""
    return pytest.param(*values, marks=pytest.mark.gpu)


def once(*values):
    return pytest.param(*values, marks=pytest.mark.once)


def software_tries_only(kernel):
    """Run one fused kernel on a software driver, and all of them on a GPU."""
    kernels = [name if name == kernel else on_gpu(name) for name in FUSED_ROUTES]
    return pytest.mark.parametrize("fused", kernels, indirect=True)


def dtypes_of(device, kernel):
    if kernel == "coopmat":
        return [dtype for dtype in (FP16, BF16) if has_matrices_for(device.capabilities, dtype, dtype)]
    return [FP32, FP16, BF16]


@contextlib.contextmanager
def refused(device, match, error=vkattn.InvalidArgumentError):
    """The block must raise `error` before it dispatches anything."""
    with device.profile() as profile, pytest.raises(error, match=match):
        yield
    assert not profile.records


def kernels_in(profile):
    return {record.kernel.split(".")[0] for record in profile.records}


def run(device, kernel, q, k, v, **options):
    """(result, lse) from an output that was all NaN, once it is certain that `kernel` made them."""
    shape = (*q.shape[:3], v.shape[3])
    out = vkattn.to_device(np.full(shape, np.nan, q.dtype), device)
    with device.profile() as profile:
        _, lse = vkattn.attention(q, k, v, out=out, return_lse=True, kernel=kernel, device=device, **options)
    assert kernels_in(profile) - HELPERS == {kernel}
    return out.numpy(), lse


def assert_close(got, want, dtype=None):
    assert reference.relative_error(got, want) <= reference.TOLERANCES[np.dtype(dtype or got.dtype)]


def check(device, kernel, q, k, v, **options):
    got, lse = run(device, kernel, q, k, v, **options)
    want, want_lse = reference.attention(q, k, v, return_lse=True, **options)
    assert_close(got, want)
    np.testing.assert_allclose(lse, want_lse, rtol=1e-5, atol=2e-5)
    return got


def every_option(batch, heads, queries, keys):
    """All of attention's options that a cache takes, but for positions."""
    return {
        "mask": normal(batch, 1, queries, keys, seed=4) > -1,
        "bias": normal(heads, queries, keys, seed=5),
        "causal": True,
        "scale": 0.3,
        "window": (keys // 2, None),
        "softcap": 5.0,
        "sinks": normal(heads, seed=6),
        "alibi_slopes": (0.5 ** np.arange(4, heads + 4)).astype(FP32),
    }


def paged(k, v, page_size):
    """(k pool, v pool, table): the pages shuffled, and a spare one of NaN among them."""
    batch, heads, keys, _ = k.shape
    count = batch * keys // page_size
    table = np.random.default_rng(0).permutation(count + 1)[:count].reshape(batch, -1)
    pools = [np.full((count + 1, heads, page_size, array.shape[3]), np.nan, array.dtype) for array in (k, v)]
    for pool, array in zip(pools, (k, v), strict=True):
        pool[table] = array.reshape(batch, heads, -1, page_size, array.shape[3]).swapaxes(1, 2)
    return *pools, table


@st.composite
def options_for(draw, batch, heads, queries, keys, salt=b""):
    """Any mix of attention's options, each present about a third of the time."""
    random = np.random.default_rng([draw(st.integers(0, 2**16)), *salt])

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
