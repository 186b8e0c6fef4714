"""`vkattn.multihead_attention`, against float64, PyTorch's layer and ncnn's."""

import numpy as np
import pytest
from device_features import needs

import vkattn
from vkattn import reference
from vkattn.dtypes import BFLOAT16, FLOAT16


def layer(embed=24, kdim=None, vdim=None, outputs=None):
    random = np.random.default_rng(0)
    shapes = {"q": (embed, embed), "k": (embed, kdim or embed), "v": (embed, vdim or embed)}
    weights = {}
    for name, shape in (shapes | {"out": (outputs or embed, embed)}).items():
        weights[f"{name}_weight"] = (random.standard_normal(shape) / shape[1] ** 0.5).astype(np.float32)
        weights[f"{name}_bias"] = random.standard_normal(shape[0]).astype(np.float32)
    return weights


def noise(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def expected(query, key, value, heads, weights, **options):
    def project(x, name):
        bias = weights.get(f"{name}_bias", np.zeros(1))
        return x.astype(np.float64) @ weights[f"{name}_weight"].astype(np.float64).T + bias.astype(np.float64)

    q, k, v = (
        project(x, name).reshape(*x.shape[:2], heads, -1) for x, name in ((query, "q"), (key, "k"), (value, "v"))
    )
    context = reference.attention(q, k, v, layout="bshd", **options)
    return project(context.reshape(*query.shape[:2], -1), "out")


def assert_close(got, want, bound=1e-5):
    assert got.shape == want.shape
    assert reference.relative_error(got, want) <= bound


@pytest.mark.parametrize("kernel", ["cross", "cross_image"])
@pytest.mark.parametrize(
    ("heads", "queries", "qk", "qkv"),
    [(4, 7, "", ""), (4, 8, "_pack1to4", "_pack4to1"), (3, 7, "_pack4to1", "_pack1to4"), (3, 8, "_pack4", "_pack4")],
)
def test_siblings_are_chosen_as_in_ncnn(device, kernel, heads, queries, qk, qkv):
    if kernel == "cross_image":
        needs(device, "storage_images")
    weights, mask = layer(kdim=5, vdim=37, outputs=35), noise(heads, queries, 19)
    arrays = noise(2, queries, 24), noise(2, 19, 5), noise(2, 19, 37)
    with device.profile() as profile:
        got = vkattn.multihead_attention(*arrays, num_heads=heads, mask=mask, kernel=kernel, **weights)
    assert_close(got, expected(*arrays, heads, weights, mask=mask))
    names = [record.kernel.split(".")[0] for record in profile.records]
    assert [name for name in names if name.startswith("qk")] == ["qk_cross" + qk, "qkv_cross" + qkv]
    assert names.count("cross_project") == 4


@pytest.mark.parametrize("kernel", ["cross", "auto"])
def test_self_attention_without_batch_or_biases(device, kernel):
    weights = {name: array for name, array in layer().items() if name.endswith("weight")}
    x = noise(40, 24)
    with device.profile() as profile:
        got = vkattn.multihead_attention(x, num_heads=3, causal=True, scale=0.2, kernel=kernel, **weights)
    assert_close(got, expected(*[x[None]] * 3, 3, weights, causal=True, scale=0.2)[0])
    assert any(record.kernel.startswith("qk_cross") for record in profile.records) == (kernel == "cross")


@pytest.mark.parametrize(("dtype", "bound"), [(FLOAT16, 1e-3), (BFLOAT16, 8e-3), (np.float64, 1e-5)], ids=str)
def test_other_dtypes(dtype, bound):
    weights = {name: array.astype(dtype) for name, array in layer(outputs=7).items()}
    x = noise(2, 8, 24).astype(dtype)
    got = vkattn.multihead_attention(x, num_heads=3, **weights)
    assert got.dtype == dtype
    assert_close(got, expected(x, x, x, 3, weights), bound)


def test_tensors_in_a_graph_with_out(device):
    weights, x = layer(), noise(2, 8, 24)
    resident = {name: vkattn.to_device(array) for name, array in weights.items()}
    tensor, out = vkattn.to_device(0 * x), vkattn.to_device(0 * x)
    with device.capture() as graph:
        assert vkattn.multihead_attention(tensor, num_heads=3, out=out, **resident) is out
    device.upload(tensor.buffer, 0, x, x.dtype)
    graph.replay()
    assert_close(out.numpy(), expected(x, x, x, 3, weights))


def test_projections_are_cut_to_fit(make_device):
    device = make_device(limits={"buffer_range": 2048})
    weights, query, key = layer(), noise(3, 12, 24), noise(3, 5, 24)
    got = vkattn.multihead_attention(query, key, num_heads=3, device=device, **weights)
    assert_close(got, expected(query, key, key, 3, weights))


def test_empty_sequences():
    weights, x = layer(), noise(2, 8, 24)
    assert vkattn.multihead_attention(x[:, :0], x, num_heads=3, **weights).shape == (2, 0, 24)
    got = vkattn.multihead_attention(x, x[:, :0], num_heads=3, **weights)
    np.testing.assert_array_equal(got, np.broadcast_to(weights["out_bias"], x.shape))


@pytest.mark.once
@pytest.mark.parametrize("kernel", ["cross", "cross_image", "auto"])
@pytest.mark.parametrize("masking", ["none", "float", "padding"])
def test_matches_torch(kernel, masking):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(24, 4, kdim=5, vdim=9, batch_first=True)
    for bias in (module.in_proj_bias, module.out_proj.bias):
        torch.nn.init.normal_(bias)
    arrays = torch.randn(2, 8, 24), torch.randn(2, 11, 5), torch.randn(2, 11, 9)
    added, padding = torch.randn(2, 4, 8, 11), torch.arange(11) >= torch.tensor([[11], [6]])
    theirs, mask = {
        "none": ({}, None),
        "float": ({"attn_mask": added.reshape(8, 8, 11)}, added),
        "padding": ({"key_padding_mask": padding}, ~padding[:, None, None]),
    }[masking]
    weights = {f"{name}_weight": getattr(module, f"{name}_proj_weight") for name in "qkv"}
    weights |= dict(zip(("q_bias", "k_bias", "v_bias"), module.in_proj_bias.chunk(3), strict=True))
    weights |= {"out_weight": module.out_proj.weight, "out_bias": module.out_proj.bias}
    got = vkattn.multihead_attention(*arrays, num_heads=4, mask=mask, kernel=kernel, **weights)
    assert_close(got.numpy(), module(*arrays, **theirs)[0].detach().numpy())


@pytest.mark.once
@pytest.mark.parametrize("mask_shape", [None, (8, 11), (4, 8, 11)], ids=str)
def test_matches_ncnn(tmp_path, mask_shape):
    """ncnn's layer on the CPU, in fp32."""
    ncnn = pytest.importorskip("ncnn.ncnn")  # "ncnn" alone would also find tests/ports/ncnn
    weights = layer(kdim=5, vdim=9)
    inputs = {"query": noise(8, 24), "key": noise(11, 5), "value": noise(11, 9)}
    if mask_shape:
        inputs["mask"] = noise(*mask_shape)
    count = len(inputs)
    lines = ["7767517", f"{count + 1} {count + 1}", *(f"Input {name} 0 1 {name}" for name in inputs)]
    lines.append(f"MultiHeadAttention mha {count} 1 {' '.join(inputs)} y 0=24 1=4 2=576 3=5 4=9 5={count - 3}")
    (tmp_path / "layer.param").write_text("\n".join(lines) + "\n")
    # Each matrix follows a tag of 0, which stands for fp32.
    blobs = [bytes(4 * (array.ndim - 1)) + array.tobytes() for array in weights.values()]
    (tmp_path / "layer.bin").write_bytes(b"".join(blobs))
    with ncnn.Net() as net:
        for option in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(net.opt, f"use_{option}", False)
        assert net.load_param(str(tmp_path / "layer.param")) == net.load_model(str(tmp_path / "layer.bin")) == 0
        with net.create_extractor() as extractor:
            for name, array in inputs.items():
                extractor.input(name, ncnn.Mat(array).clone())
            status, result = extractor.extract("y")
            want = np.array(result)
    assert status == 0
    assert_close(vkattn.multihead_attention(**inputs, num_heads=4, **weights), want)


@pytest.mark.once
@pytest.mark.parametrize(
    "wrong",
    [
        {"num_heads": 5},
        {"num_heads": 0},
        {"query": noise(24)},
        {"query": np.zeros((2, 8, 24), np.int32)},
        {"key": noise(3, 8, 24)},
        {"value": noise(2, 9, 24)},
        {"q_weight": None},
        {"q_weight": noise(24)},
        {"k_weight": noise(24, 5)},
        {"v_bias": noise(5)},
        {"out_weight": noise(24, 23)},
        {"mask": noise(8, 9)},
        {"kernel": "fast"},
        {"out": noise(2, 8, 23)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_wrong_arguments_are_named(wrong):
    with pytest.raises(vkattn.InvalidArgumentError, match=f"^{next(iter(wrong))} "):
        vkattn.multihead_attention(**{"query": noise(2, 8, 24), "num_heads": 3} | layer() | wrong)
