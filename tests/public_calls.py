"""A valid call of each public function that takes arrays, on small host arrays."""

import numpy as np
from attention_cases import FP32, normal, qkv
from quantized import random_blocks

import vkattn


def filled_cache():
    cache = vkattn.KVCache(1, 2, 8, dtype="float32")
    cache.append(*qkv(dtype=FP32)[1:])
    return cache


def through_pages():
    """`write_pages` has no result, so a norm reads what it wrote."""
    k_pool, v_pool = vkattn.zeros((2, 1, 2, 3, 8))
    key, value = k_pool[0, 1, 2], v_pool[0, 0, 2]

    def call(q, k, v, slots, layout="bhsd"):
        vkattn.write_pages(k_pool, v_pool, k, v, slots, layout=layout)
        return vkattn.layer_norm(q, key, value)

    return call


def public_calls():
    """{name: (function, keyword arguments)}. The first argument is a float array that the result depends on."""
    q, k, v = qkv(dtype=FP32)
    weight = vkattn.QuantizedWeight.from_bytes(random_blocks("Q8_0", 8, 32), (8, 32), "Q8_0")
    layer = dict.fromkeys(("q_weight", "k_weight", "v_weight", "out_weight"), np.eye(8, dtype=FP32))
    packed = dict(k=normal(9, 1, 8), v=normal(9, 1, 8, seed=1), cu_seqlens_q=np.array([0, 4, 9]))
    kernels = vkattn.kernels
    return {
        "attention": (vkattn.attention, dict(q=q, k=k, v=v)),
        "attention_varlen": (vkattn.attention_varlen, dict(q=normal(9, 2, 8), **packed)),
        "scaled_dot_product_attention": (vkattn.scaled_dot_product_attention, dict(query=q, key=k, value=v)),
        "merge_states": (vkattn.merge_states, dict(outputs=np.stack([q, -q]), lses=normal(2, 1, 2, 9))),
        "KVCache.attend": (filled_cache().attend, dict(q=q)),
        "write_pages": (through_pages(), dict(q=q, k=k[0, :, 0][None], v=v[0, :, 0][None], slots=np.array([2]))),
        "linear": (vkattn.linear, dict(x=normal(1, 32), w=weight)),
        "multihead_attention": (vkattn.multihead_attention, dict(query=normal(4, 8), num_heads=1, **layer)),
        "rms_norm": (vkattn.rms_norm, dict(x=q, weight=normal(8))),
        "layer_norm": (vkattn.layer_norm, dict(x=q, weight=normal(8), bias=normal(8))),
        "rope": (vkattn.rope, dict(x=q, positions=np.arange(9))),
        "transpose_32": (kernels.transpose_32, dict(input=normal(4, 8))),
        "qk_cross": (kernels.qk_cross, dict(q=normal(1, 4, 4), k=normal(1, 4, 4))),
        "rearrange_q": (kernels.rearrange_q, dict(query=normal(1, 4, 1, 4))),
    }


NAMES = (
    *("attention", "attention_varlen", "scaled_dot_product_attention", "merge_states"),
    *("KVCache.attend", "write_pages", "linear"),
    *("multihead_attention", "rms_norm", "layer_norm", "rope", "transpose_32", "qk_cross", "rearrange_q"),
)


def of_first_argument(name):
    """(f, x): the call as a function of its first argument, with its first result."""
    function, arguments = public_calls()[name]
    first = next(iter(arguments))

    def call(x):
        result = function(**{**arguments, first: x})
        return result[0] if isinstance(result, tuple) else result

    return call, arguments[first]
