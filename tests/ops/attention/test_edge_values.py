"""Options at the edge of their range mean the same on every route, from the host and in Tensors."""

import numpy as np
import pytest
from attention_cases import FP32, assert_close, on_gpu, qkv

import vkattn
from vkattn import reference
from vkattn.ops.attention.plan.routes import attention_kernels

KEYS = 150
MAX32, MAX64, MAX_INT = float(np.finfo(np.float32).max), np.finfo(np.float64).max, 2**31 - 1
ONE_KEY, LAST_KEY = np.arange(KEYS) == 3, np.arange(KEYS) == KEYS - 1
LOWEST, PEAK = np.full(KEYS, -MAX32, FP32), (ONE_KEY * MAX32).astype(FP32)
EQUAL_SCORES = {"scale": 0.0}

# Options, and plain ones that mean the same. Those of one group share their pipelines.
GROUPS = {
    "scale": [
        ({"scale": 1e-42}, EQUAL_SCORES),
        ({"scale": -1e30}, {"scale": -1e30}),
    ],
    "softcap": [
        *(({"softcap": cap}, {}) for cap in (MAX32, 1e38, 1e30)),
        *(({"softcap": cap, "scale": scale}, EQUAL_SCORES) for cap in (3e-39, 1e-30) for scale in (0.0, 1.0)),
        ({"softcap": 2.0, "scale": MAX32}, {"softcap": 2.0, "scale": MAX32}),
    ],
    "mask": [
        ({"mask": LOWEST}, EQUAL_SCORES),
        ({"mask": np.full(KEYS, -MAX64)}, EQUAL_SCORES),
        ({"mask": np.where(ONE_KEY, -MAX64, -np.inf)}, {"mask": ONE_KEY}),
        ({"mask": ONE_KEY * MAX64}, {"mask": ONE_KEY}),
    ],
    "mask and bias": [
        ({"mask": LOWEST, "bias": LOWEST}, EQUAL_SCORES),
        ({"mask": PEAK, "bias": PEAK}, {"mask": ONE_KEY}),
        ({"mask": LOWEST, "bias": -LOWEST}, {}),
        ({"mask": np.where(ONE_KEY, -np.inf, 0), "bias": np.where(ONE_KEY, np.inf, 0)}, {"mask": ~ONE_KEY}),
    ],
    "sinks": [
        ({"sinks": np.array([-np.inf, -MAX64])}, {}),
        ({"sinks": np.array([np.inf, MAX64])}, {"kv_lens": [0]}),
    ],
    "alibi": [({"alibi_slopes": np.array([MAX64, 1e30]), "q_offset": KEYS + 5}, {"mask": LAST_KEY})],
    "window": [
        ({"window": (2**70, 2**31), "q_offset": 2**28}, {}),
        ({"window": (2**28, 0), "q_offset": 2**28}, {"mask": np.arange(KEYS) >= np.arange(9)[:, None]}),
    ],
}
# The host refuses these.
ONLY_IN_TENSORS = [
    ({"kv_lens": [MAX_INT], "causal": True, "window": (8, 0)}, {"causal": True, "window": (8, 0)}),
    ({"kv_lens": [KEYS + 1], "causal": True, "window": (8, 0)}, {"causal": True, "window": (8, 0)}),
    ({"kv_lens": [-MAX_INT - 1], "causal": True, "window": (8, 0)}, {"kv_lens": [0]}),
    ({"q_offset": [MAX_INT], "causal": True}, {}),
    ({"q_offset": [MAX_INT], "causal": True, "window": (2**29, 0)}, {"mask": np.arange(KEYS) >= np.arange(9)[:, None]}),
    ({"q_offset": [-MAX_INT - 1], "causal": True}, {"kv_lens": [0]}),
]

each_route = pytest.mark.parametrize("kernel", ["coopmat", on_gpu("portable"), "decode", "staged", "cross"])


def check_route(device, kernel, cases, places):
    if kernel not in attention_kernels(device.capabilities):
        pytest.skip("no cooperative matrices")
    arrays = qkv(keys=KEYS)
    for options, plain in cases:
        if kernel == "cross" and options.keys() & {"softcap", "sinks", "kv_lens"}:
            with pytest.raises(vkattn.UnsupportedError):
                vkattn.attention(*arrays, kernel=kernel, device=device, **placed(options, vkattn.to_device))
            continue
        for place in places:
            got = vkattn.attention(*arrays, kernel=kernel, device=device, **placed(options, place))
            assert_close(got, reference.attention(*arrays, **plain))


def placed(options, place):
    return {name: place(value) if isinstance(value, list | np.ndarray) else value for name, value in options.items()}


@each_route
@pytest.mark.parametrize("group", GROUPS)
def test_options(device, kernel, group):
    check_route(device, kernel, GROUPS[group], (np.asarray, vkattn.to_device))


@pytest.mark.once
@each_route
def test_lengths_and_positions_in_tensors_are_clamped(device, kernel):
    check_route(device, kernel, ONLY_IN_TENSORS, (vkattn.to_device,))


@pytest.mark.parametrize("scale", [MAX32, -MAX32])
def test_the_largest_scale_on_products_of_zero(device, fused, scale):
    q, k, v = qkv(keys=KEYS)
    assert_close(vkattn.attention(0 * q, k, v, scale=scale, kernel=fused), reference.attention(0 * q, k, v))


def test_to_device_keeps_finite_values_finite(device):
    values = np.array([-np.inf, -MAX64, -1e39, 1.5, 1e39, np.inf, np.nan])
    want = np.array([-np.inf, -MAX32, -MAX32, 1.5, MAX32, np.inf, np.nan], FP32)
    tensor = vkattn.to_device(np.zeros(7), device)
    for got in (vkattn.to_device(values, device), vkattn.to_device(values, out=tensor)):
        np.testing.assert_array_equal(got.numpy(), want)


@pytest.mark.once
def test_merge_states_weighs_the_lowest_float64_lse(device):
    outputs, lses = np.float32([1, 3]).reshape(2, 1, 1, 1, 1), np.float64([-MAX64, -np.inf]).reshape(2, 1, 1, 1)
    assert vkattn.merge_states(outputs, lses, device=device)[0].item() == 1
