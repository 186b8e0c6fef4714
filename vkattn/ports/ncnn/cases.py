"""Cases for ncnn's eight kernels, in each precision and on each path that the device has."""

import itertools
from collections.abc import Iterator
from functools import partial

from vkattn.compiler.library import load_module
from vkattn.core.case import Case, Pairs, normal, product
from vkattn.dtypes import FLOAT16, FLOAT32
from vkattn.ports.ncnn import api
from vkattn.ports.ncnn.variants import PRECISIONS, SUFFIXES
from vkattn.reference import TOLERANCES
from vkattn.runtime.device import Device

_HEADS, _QUERIES, _KEYS, _HEAD_DIM = 3, 12, 13, 20
_FP16_SUMS_LIMIT = 1e-2


def cases(device: Device) -> Iterator[Case]:
    features = device.capabilities.features
    variants = {"buffer": "buffer", "image": "image" if "sampled_images" in features else "storage_image"}
    for shader, suffix, precision, path in itertools.product(
        ("qk_cross", "qkv_cross"), SUFFIXES.values(), PRECISIONS, variants
    ):
        name = shader + suffix
        needed = set(load_module(f"{name}.{precision}.{variants[path]}").features)
        if needed | ({"storage_images"} if path == "image" else set()) <= features:
            rounding = TOLERANCES[FLOAT32 if precision == "fp32" else FLOAT16]
            limit = _FP16_SUMS_LIMIT if precision.endswith("arithmetic") else rounding
            yield Case(name, f"{precision}, {path}", limit, partial(_run, name, precision, path))


def _run(name: str, precision: str, path: str, device: Device) -> Pairs:
    shapes = (_HEADS, _HEAD_DIM, _QUERIES), (_HEADS, _HEAD_DIM, _KEYS), (_HEADS, _QUERIES, _KEYS)
    q, k, scores = (array.astype(FLOAT32) for array in normal(FLOAT16, *shapes))
    kernel = partial(getattr(api, name), precision=precision, path=path, device=device)
    if name.startswith("qkv"):
        return [(kernel(scores, k), product("hij,hdj->hdi", scores, k))]
    return [(kernel(q, k, scores), product("hdi,hdj->hij", q, k) + scores)]
