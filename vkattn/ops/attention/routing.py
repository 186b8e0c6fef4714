"""The kernels and tiles that an attention call may run on, and their self-test."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from vkattn import reference
from vkattn.core import matrix_order, tuning
from vkattn.core.arrays import upload
from vkattn.core.choosing import Candidate, Chooser
from vkattn.core.expressions.program import Program
from vkattn.core.matrices import matrix_shape
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, DType
from vkattn.ops.attention import fused, listed
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.plan.coopmat import fitted_to_call
from vkattn.ops.attention.plan.routes import auto_routes, fitting_tilings, has_matrices_for
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads, row_class
from vkattn.ops.attention.ported import cross, staged
from vkattn.runtime.device import Device

_MOST_CANDIDATES = 8
_Routes = tuple[tuple[str, Heads], ...]


class _Problem(NamedTuple):
    routes: _Routes  # in the order to try
    options: tuple[bool, ...] = ()  # which are in use
    score_mod: Program | None = None


def run(call: AttentionCall, kernel: str) -> None:
    route = kernel if call.keys else "portable"  # the ported kernels have no case for no keys
    if route == "staged":
        staged.run_staged(call)
    elif route in ("cross", "cross_image"):
        cross.run_cross(call, route == "cross_image")
    elif call.packing is None:
        _choose(call, kernel, route, call.q.shape[2], functools.partial(fused.run_fused, call))
    else:
        lengths = call.packing.lengths
        # Single tokens get a kernel of their own.
        for share in (lengths[1:], lengths[:1]) if route == "auto" and lengths[0] == 1 else (lengths,):
            if share:
                _choose(call, kernel, route, share[-1], functools.partial(listed.run_listed, call, lengths=share))


def _choose(call: AttentionCall, kernel: str, route: str, queries: int, run: Callable[[AttentionTiling], None]) -> None:
    """`queries` is the most that a sequence has."""
    terms = (call.mask, call.bias, call.softcap, call.sinks, call.alibi_slopes, call.block_table, *call.bounds)
    options = tuple(term is not None for term in (*terms, call.mask_mod, call.packing))
    score_mod = None if call.score_mod is None else call.score_mod.program
    routes = _routes(call.q, call.k, call.out.shape[3], queries, route)
    if call.packing is None:
        routes = _fitted(routes, call.q, call.keys, call.bias is not None)
    problem = _Problem(routes, options, score_mod)
    _CHOOSER.run(call.device, problem, kernel, run)


def candidates(q: Tensor, k: Tensor, v: Tensor) -> tuple[str, list[tuning.Choice]]:
    """The tuning key of `attention(q, k, v)`, and the tiles that it could use, the default first."""
    routes = _fitted(_routes(q, k, v.shape[3], q.shape[2], "auto"), q, k.shape[2], False)
    return _CHOOSER.rivals(q.device, _Problem(routes))


def _fitted(routes: _Routes, q: Tensor, keys: int, has_bias: bool) -> _Routes:
    rows = math.prod(q.shape[:3])
    return tuple(
        (route, fitted_to_call(q.device.capabilities, heads, rows, keys, has_bias) if route == "coopmat" else heads)
        for route, heads in routes
    )


def _routes(q: Tensor, k: Tensor, value_dim: int, queries: int, kernel: str) -> _Routes:
    group = q.shape[1] // k.shape[1]
    routes = [kernel]
    if kernel == "auto":
        routes = auto_routes(q.device.capabilities, queries, group, max(q.shape[3], value_dim), q.dtype, k.dtype)
        if "decode" not in routes:  # slow for many rows, but it takes them if the driver refuses all else
            routes.append("decode")
    return tuple(
        (route, Heads(q.shape[3], value_dim, q.dtype, k.dtype, row_class(route, queries * group))) for route in routes
    )


def _offer(device: Device, problem: _Problem, kernel: str) -> Iterator[Candidate[AttentionTiling]]:
    for route, heads in problem.routes:
        sizes = f"D {heads.head_dim}, Dv {heads.value_dim}, {heads.rows} rows"
        sizes += f", tiles of {heads.tile_keys} keys" * (heads.tile_keys < 64)
        key = f"attention {route}: {heads.q_dtype.name} on {heads.kv_dtype.name}, {sizes}"
        for tiling in _tilings(device, route, heads):
            if problem.score_mod is not None and not tiling.takes_score_mod:
                continue
            family = tiling.shader + (" (any fragment layout)" if tiling.relayouts_fragments else "")
            is_exempt = route == "portable" and device.capabilities.has_tested_driver
            check = None if is_exempt else functools.partial(_self_test, device, route, heads, tiling)
            yield Candidate(tiling, key, tiling.constants, family, check, (problem.options, problem.score_mod))


def _why_none(device: Device, problem: _Problem, kernel: str) -> str:
    route, heads = problem.routes[-1]
    if route == "coopmat" and not has_matrices_for(device.capabilities, heads.q_dtype, heads.kv_dtype):
        dtypes = heads.q_dtype.name + ("" if heads.kv_dtype == heads.q_dtype else f" with {heads.kv_dtype.name} keys")
        reason = f'its {device.backend} back end has no cooperative matrices for {dtypes}; use "auto"'
    elif kernel != "auto" and _tilings(device, route, heads):
        reason = 'it failed its self-test with this driver; use "auto"'
    elif any(_tilings(device, *each) for each in problem.routes):
        reason = "every kernel that fits failed its self-test with this driver; update it, or use another device"
    else:
        reason = f"no tile for a head size of {heads.head_dim} fits its shared memory and workgroup size"
    return f'kernel="{kernel}" cannot run on {device.name}: {reason}'


_CHOOSER = Chooser(_offer, _why_none)


def _tilings(device: Device, route: str, heads: Heads) -> list[AttentionTiling]:
    capabilities = device.capabilities
    shape = matrix_shape(capabilities, heads.q_dtype.name)
    matrices = None
    if route != "portable" and shape is not None and has_matrices_for(capabilities, heads.q_dtype, heads.kv_dtype):
        matrices = shape, matrix_order.probe(device, shape)
    return list(itertools.islice(fitting_tilings(capabilities, route, heads, matrices), _MOST_CANDIDATES))


def _self_test(device: Device, route: str, heads: Heads, tiling: AttentionTiling) -> bool:
    """Of the shader of `tiling`, on small heads, which compile quickly."""
    dtype = heads.q_dtype if tiling.uses_matrix_units else FLOAT16
    rows = row_class(route, 256 if route == "coopmat" else 4)
    samples = ((size, _tilings(device, route, Heads(size, size, dtype, dtype, rows))) for size in (16, 40, 136))
    size, alike = next((size, each) for size, offered in samples for each in offered if each.shader == tiling.shader)
    return _gives_known_values(device, alike, dtype, size)


def _gives_known_values(device: Device, tiling: AttentionTiling, dtype: DType, size: int) -> bool:
    """Two causal calls on one pipeline. The first has ragged edges and several tiles, where a misplaced element shows.

    The second hides a whole row, which a driver that takes −∞ for finite gets wrong. A mask adds to the compile time,
    so a tested driver has none. It varies only by key and leaves whole tiles open, for the fast path to run too.
    """
    random = np.random.default_rng(0)
    keys = 3 * tiling.keys + 5
    shapes = ((1, 2, tiling.rows // 2 + 1, size), (1, 1, keys, size), (1, 1, keys, size))
    q, k, v = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    q_on, k_on, v_on = (upload(array, device, "sample") for array in (q, k, v))
    mask = mask_on = None
    if not device.capabilities.has_tested_driver:
        mask = np.zeros(keys, np.float32)
        mask[:5] = -np.inf, -np.inf, 2, -np.inf, -3
        mask_on = upload(mask, device, "sample").broadcast_to((*q.shape[:3], keys))
    outs = {offset: upload(np.full(q.shape, np.nan, dtype), device, "out") for offset in (keys - q.shape[2], -1)}
    for offset, out in outs.items():
        call = AttentionCall(device, q_on, k_on, v_on, out, scale=0.25, mask=mask_on, causal=True, q_offset=offset)
        fused.run_fused(call, tiling)
    known = functools.partial(reference.attention, q, k, v, scale=0.25, mask=mask, causal=True)
    errors = [reference.relative_error(out.numpy(), known(q_offset=offset)) for offset, out in outs.items()]
    return max(errors) <= reference.TOLERANCES[dtype]
