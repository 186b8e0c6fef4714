"""Chooses the kernel and the tiles for an attention call, and runs it."""

import itertools

import numpy as np

from vkattn import reference
from vkattn.core import matrix_order, self_test, tuning
from vkattn.core.arrays import upload
from vkattn.core.matrices import matrix_shape
from vkattn.core.tensor import Tensor
from vkattn.dtypes import FLOAT16, DType
from vkattn.errors import UnsupportedError
from vkattn.ops.attention import fused
from vkattn.ops.attention.call import AttentionCall
from vkattn.ops.attention.plan.routes import auto_routes, fitting_tilings, has_matrices_for
from vkattn.ops.attention.plan.tiling import AttentionTiling, Heads, row_class
from vkattn.ops.attention.ported import cross, staged
from vkattn.runtime.device import Device

_MOST_CANDIDATES = 8


def run(call: AttentionCall, kernel: str) -> None:
    if call.keys == 0:  # the ported kernels have no such case
        fused.run_fused(call, _choose(call, "portable"))
    elif kernel == "staged":
        staged.run_staged(call)
    elif kernel in ("cross", "cross_image"):
        cross.run_cross(call, kernel == "cross_image")
    else:
        fused.run_fused(call, _choose(call, kernel))


def candidates(q: Tensor, k: Tensor, v: Tensor) -> tuple[str, list[tuning.Choice]]:
    """The tuning key of `attention(q, k, v)`, and the tiles that it could use, the default first."""
    route, heads, _ = _route(q.device, "auto", q, k, v.shape[3])
    return _tuning_key(route, heads), [tiling.constants for tiling in _tilings(q.device, route, heads)]


def _choose(call: AttentionCall, kernel: str) -> AttentionTiling:
    return _route(call.device, kernel, call.q, call.k, call.out.shape[3])[2]


def _tuning_key(route: str, heads: Heads) -> str:
    sizes = f"D {heads.head_dim}, Dv {heads.value_dim}, {heads.rows} rows"
    return f"attention {route}: {heads.q_dtype.name} on {heads.kv_dtype.name}, {sizes}"


def _route(device: Device, kernel: str, q: Tensor, k: Tensor, value_dim: int) -> tuple[str, Heads, AttentionTiling]:
    group, queries = q.shape[1] // k.shape[1], q.shape[2]
    routes = auto_routes(device.capabilities, queries, group, q.dtype, k.dtype) if kernel == "auto" else [kernel]
    plans = tuning.plans(device)
    for route in routes:
        heads = Heads(q.shape[3], value_dim, q.dtype, k.dtype, row_class(route, queries * group))
        if (route, heads) not in plans:
            plans[route, heads] = _plan(device, route, heads)
        if isinstance(plans[route, heads], AttentionTiling):
            return route, heads, plans[route, heads]
    raise UnsupportedError(f'kernel="{route}" cannot run on {device.name}: {plans[route, heads]}')


def _plan(device: Device, route: str, heads: Heads) -> AttentionTiling | str:
    """The tiles to use, or why the route cannot run."""
    if route == "coopmat" and not has_matrices_for(device.capabilities, heads.q_dtype, heads.kv_dtype):
        keys = "" if heads.kv_dtype == heads.q_dtype else f" with {heads.kv_dtype.name} keys"
        return f'its {device.backend} back end has no cooperative matrices for {heads.q_dtype.name}{keys}; use "auto"'
    tilings, tuned = _tilings(device, route, heads), tuning.lookup(device, _tuning_key(route, heads))
    if not tilings:
        return f"no tile for a head size of {heads.head_dim} fits its shared memory and workgroup size"
    for tiling in sorted(tilings, key=lambda tiling: tiling.constants != tuned):
        if route == "portable" or _is_trusted(device, route, heads, tiling):
            return tiling
    return 'it failed its self-test with this driver; use "auto"'


def _tilings(device: Device, route: str, heads: Heads) -> list[AttentionTiling]:
    capabilities = device.capabilities
    shape = matrix_shape(capabilities, heads.q_dtype.name)
    matrices = None
    if route != "portable" and shape is not None and has_matrices_for(capabilities, heads.q_dtype, heads.kv_dtype):
        matrices = shape, matrix_order.probe(device, shape)
    return list(itertools.islice(fitting_tilings(capabilities, route, heads, matrices), _MOST_CANDIDATES))


def _is_trusted(device: Device, route: str, heads: Heads, tiling: AttentionTiling) -> bool:
    def check() -> bool:
        dtype = heads.q_dtype if tiling.uses_matrix_units else FLOAT16
        rows = row_class(route, 256 if route == "coopmat" else 4)
        samples = ((size, _tilings(device, route, Heads(size, size, dtype, dtype, rows))) for size in (16, 40))
        size, alike = next(
            (size, each) for size, offered in samples for each in offered if each.shader == tiling.shader
        )
        return _gives_known_values(device, alike, dtype, size)

    family = tiling.shader + (" (any fragment layout)" if tiling.relayouts_fragments else "")
    return self_test.passes(device, family, check)


def _gives_known_values(device: Device, tiling: AttentionTiling, dtype: DType, size: int) -> bool:
    """A causal call with ragged edges and several tiles of keys, where a misplaced element shows."""
    random = np.random.default_rng(0)
    keys = 3 * tiling.keys + 5
    shapes = ((1, 2, tiling.rows // 2 + 1, size), (1, 1, keys, size), (1, 1, keys, size))
    q, k, v = (random.standard_normal(shape).astype(dtype) for shape in shapes)
    out = upload(np.full(q.shape, np.nan, dtype), device, "out")
    resident_q, resident_k, resident_v = (upload(array, device, "sample") for array in (q, k, v))
    fused.run_fused(AttentionCall(device, resident_q, resident_k, resident_v, out, scale=0.25, causal=True), tiling)
    known, _ = reference.attention(q, k, v, scale=0.25, causal=True, return_lse=True)
    return reference.relative_error(out.numpy(), known) <= reference.TOLERANCES[dtype]
