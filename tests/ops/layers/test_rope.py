"""`rope` against float64."""

import numpy as np
import pytest
from layer_cases import BF16, FLOATS, Embedded, assert_close, normal

from vkattn import InvalidArgumentError, rope, to_device
from vkattn.ops.layers import reference

FAR = np.array([0, 1, -1, 131_071, 131_072, -131_072, 2**24 + 1, 10**9 + 7, 2**31 - 1, -(2**31)])


def compare(x, positions, device=None, **options):
    got = rope(x, positions, device=device, **options)
    assert got.dtype == x.dtype
    assert_close(got, reference.rope(x, positions, **options))
    return got


def unit_pairs(tokens, pairs):
    """They turn into the cosines and then the sines."""
    return np.tile(np.repeat(np.float32([1, 0]), pairs), (1, 1, tokens, 1))


@pytest.mark.parametrize("dtype", [*FLOATS, np.dtype(np.float64)], ids=str)
@pytest.mark.parametrize("interleaved", [False, True])
def test_each_dtype_and_pairing(dtype, interleaved):
    compare(normal(2, 3, len(FAR), 64, dtype=dtype), FAR, interleaved=interleaved)


@pytest.mark.parametrize("layout", ["bhsd", "bshd"])
@pytest.mark.parametrize("shape", [(4,), (1, 4), (4, 4)])
def test_each_layout_and_form_of_positions(layout, shape):
    positions = np.random.default_rng(0).integers(0, 30_000, shape, np.int16)
    compare(normal(4, 4, 4, 16), positions, layout=layout, base=500_000)


@pytest.mark.parametrize(("head_dim", "pairs"), [(80, 16), (7, 3), (6, 2), (2, 1), (16, 0)])
@pytest.mark.parametrize("interleaved", [False, True])
def test_only_the_first_channels_turn(head_dim, pairs, interleaved):
    x = normal(2, 3, len(FAR), head_dim, dtype=np.float16)
    got = compare(x, FAR, frequencies=normal(pairs, dtype=np.float64), interleaved=interleaved)
    assert got[..., 2 * pairs :].tobytes() == x[..., 2 * pairs :].tobytes()


@pytest.mark.parametrize("base", [10_000, 500_000.0, 1e6 + 0.1, 1.0, 0.7])
def test_every_angle_is_right_however_far_out(base):
    positions = np.concatenate([FAR, np.random.default_rng(0).integers(-(2**31), 2**31, 200)])
    x = unit_pairs(len(positions), 64)
    assert np.abs(rope(x, positions, base=base) - reference.rope(x, positions, base=base)).max() < 2e-6


def test_frequencies_of_any_size_count_as_exact():
    """Their 24 bits times a position's 29 are exact in float64."""
    scales = 2.0 ** np.repeat(np.arange(-140, 128), 4)
    frequencies = (np.random.default_rng(0).uniform(-2, 2, scales.size) * scales).astype(np.float32)
    frequencies[0] = 0
    positions = np.array([1, -3, 131_072, 2**29 - 1, -(2**31)])
    x = unit_pairs(len(positions), scales.size)
    want = reference.rope(x, positions, frequencies=frequencies)
    for given in (frequencies, to_device(frequencies)):
        assert np.abs(rope(x, positions, frequencies=given) - want).max() < 5e-7


def test_frequencies_in_a_view_of_16_bit_floats(device):
    x, frequencies = normal(1, 2, len(FAR), 16), normal(8, 2, dtype=BF16)
    column = to_device(frequencies).view((8,), (2,), 1)
    for view in (column, Embedded(frequencies[:, 1], device, 1).view):
        assert_close(rope(x, FAR, frequencies=view), reference.rope(x, FAR, frequencies=frequencies[:, 1]))


@pytest.mark.parametrize(
    ("margin", "order", "out_order"),
    [(8, (0, 2, 1, 3), None), (1, None, (2, 1, 0, 3)), (1, (3, 0, 1, 2), (0, 1, 3, 2))],
)
def test_views_in_and_out(device, margin, order, out_order):
    x, positions = normal(2, 3, 5, 16, dtype=np.float16), FAR.astype(np.int32).reshape(2, 5)
    out = Embedded(np.zeros_like(x), device, margin, out_order)
    views = Embedded(x, device, margin, order).view, Embedded(positions, device, 1, (1, 0)).view
    assert rope(*views, out=out.view) is out.view
    assert_close(out.view, reference.rope(x, positions))
    assert out.surroundings_are_intact()


@pytest.mark.parametrize("limit", [("workgroup_count", 1), ("buffer_range", 8192), ("submission_work", 10**5)], ids=str)
def test_work_is_split_to_fit(make_device, limit):
    device = make_device(limits=dict([limit]))
    for head_dim in (64, 1200):
        compare(normal(2, 3, 5, head_dim), FAR.reshape(2, 5), device)


def test_a_graph_and_a_repeated_call_see_new_positions(device):
    x = normal(2, 3, 1, 64)
    tensor, positions = to_device(x), to_device([[0], [0]])
    with device.capture() as graph:
        result = rope(tensor, positions, base=5e5)
    for new in FAR.reshape(-1, 2, 1):
        to_device(new, out=positions)
        graph.replay()
        assert_close(result, reference.rope(x, new, base=5e5))
        for base in (5e5, 1e4):
            assert_close(rope(tensor, to_device(new), base=base), reference.rope(x, new, base=base))
    before = device.statistics().bytes_uploaded
    rope(tensor, positions)
    assert device.statistics().bytes_uploaded == before


@pytest.mark.once
def test_it_is_what_transformers_does():
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    x, positions = torch.from_numpy(normal(2, 4, 6, 16)), torch.arange(6)[None]
    rotary = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=64, num_attention_heads=4))
    want, _ = llama.apply_rotary_pos_emb(x, x, *rotary(x, positions))
    torch.testing.assert_close(rope(x, positions), want)
    torch.testing.assert_close(rope(x, positions, frequencies=rotary.inv_freq), want)


@pytest.mark.parametrize("shape", [(0, 2, 3, 8), (1, 2, 0, 8), (1, 2, 3, 0)])
def test_empty_arrays(shape):
    assert rope(np.zeros(shape, np.float16), list(range(shape[2]))).shape == shape


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": normal(3, 8)}, "four axes"),
        ({"x": normal(1, 2, 3, 7)}, "odd head size"),
        ({"positions": [0, 1]}, r"positions has shape \(2,\)"),
        ({"positions": np.zeros((2, 3), int)}, r"positions has shape \(2, 3\)"),
        ({"positions": [0.0, 1.0, 2.0]}, "positions is float64"),
        ({"positions": np.uint32([0, 1, 2**31])}, "positions holds 2147483648"),
        ({"base": 0}, "base is 0"),
        ({"base": np.inf}, "base is inf"),
        ({"frequencies": np.ones(5)}, r"frequencies has shape \(5,\)"),
        ({"frequencies": np.ones((1, 4))}, r"frequencies has shape \(1, 4\)"),
        ({"frequencies": [1, np.nan]}, "frequencies holds NaN"),
        ({"layout": "sbhd"}, "layout is 'sbhd'"),
        ({"interleaved": "yes"}, "interleaved is 'yes'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        rope(**{"x": normal(1, 2, 3, 8), "positions": [0, 1, 2], **arguments})
