"""ATen's operators on the device, and in PyTorch where the device lacks them."""

import math

import pytest
from compiled_models import assert_same, compiled, explain, fresh_dynamo, kernels_of, on_cpu, torch  # noqa: F401

pytestmark = pytest.mark.once
nn, F = torch.nn, torch.nn.functional


class Between(nn.Module):
    """`function` between two products, so that its operands are on the device and its results are needed there."""

    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(modules)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(1, 1)

    def forward(self, x, *rest):
        results = self.function(self.first(x), *rest, *self.parts)
        return [self.last(each.unsqueeze(-1).float()) for each in results]


def check(function, *modules, shape=(2, 4, 6, 8), rest=(), cpu=(), **options):
    model, x = Between(function, *modules).eval(), torch.randn(shape)
    for name, tensor in model.parts.state_dict().items():
        if tensor.is_floating_point():
            tensor.copy_(torch.rand_like(tensor) + 0.5 if "var" in name else torch.randn_like(tensor) / 3)
    assert_same(compiled(model, fullgraph=True, **options)(x, *rest), model(x, *rest))
    if not options:
        assert on_cpu(model, x, *rest) == set(cpu)


def assigned(x):
    y = x.clone()
    y[:, 1:3] = x[:, :1] * 2
    y[..., -1] = 0
    y[0] += 1
    y[x[:, :, 0, 0] > 0] = 0.5
    return y


@pytest.mark.parametrize("dynamic", [{}, {"dynamic": True}], ids=["static", "dynamic"])
def test_views_and_moves(dynamic):
    def function(x):
        views = x.permute(3, 0, 2, 1).flatten(1), x[:, -1, 1::2, None], x[:, :1].expand(-1, 3, -1, -1), x[1, 2, 3, 4]
        parts = *x.chunk(3, -1), *x.split([1, x.shape[1] - 1], 1), x[..., :2].unbind(-1)[1]
        joined = torch.cat([x, -x[:, :1], torch.ones_like(x), x[:, :0]], 1), torch.stack([x.sin(), x], -1)
        moved = x.flip(1, -1), x[0].repeat(2, 1, 2, 1), F.pad(x, (2, -1, -2, 1), value=0.5), assigned(x)
        return *views, *parts, *joined, *moved, x.roll(2, 2), x / math.sqrt(x.shape[2])

    check(function, **dynamic)


def test_reductions_and_norms():
    def function(x, *norms):
        sums = x.mean(1), x.sum((0, -1), keepdim=True), x.mean(), x[..., 0] * ~(x > 1).any(-1)
        spreads = x.var(-1), x.std((0, 2), correction=0, keepdim=True), F.normalize(x, dim=-1)
        return *sums, *spreads, *(norm(x) for norm in norms), x * torch.rsqrt(x.pow(2).mean(2, keepdim=True) + 1e-3)

    norms = nn.LayerNorm((6, 8)), nn.LayerNorm(8, bias=False), nn.RMSNorm(8), nn.GroupNorm(2, 4), nn.BatchNorm2d(4)
    check(function, *norms)


def test_casts_that_round_are_not_fused_away():
    def function(x, weight):
        casts = (torch.int64, torch.bool, torch.float8_e4m3fn, torch.bfloat16)
        norms = [F.rms_norm(x, [8], eps=1e-6).to(dtype).float() * weight for dtype in casts]
        one = torch.full((), -1e9).bool().float()
        return norms, torch.where(x[..., :6] > 0, x @ x.mT, one).softmax(-1) @ x

    inputs = torch.randn(2, 6, 8), torch.randn(8)
    assert_same(compiled(function)(*inputs), function(*inputs))


def test_any_over_no_axis_keeps_its_input():
    check(lambda x: [(x > 0).any(dim=())], cpu={"aten.any"})


def test_convolutions():
    def function(x, line, volume, *planes):
        return F.gelu(line(x[0])), volume(x[:, None]), *(plane(x) for plane in planes)

    planes = nn.Conv2d(4, 3, (4, 3), (4, 3)), nn.Conv2d(4, 5, (3, 2), (2, 1), (1, 2), (1, 3), bias=False)
    check(function, nn.Conv1d(6, 3, 3, 2, 1), nn.Conv3d(1, 2, 2, 2), *planes, nn.Conv2d(4, 2, 1, 2))


def test_look_ups():
    def function(x, ids, table):
        picked = x[torch.arange(2), ids[0]], x[:, :, ids - 3], x.index_select(-1, ids[1])
        return *picked, table(ids), F.embedding(ids, x[0, 0])

    cpu = {"row_numbers", "aten.arange", "aten.sub"}
    check(function, nn.Embedding(4, 5), rest=[torch.tensor([[3, 0], [1, 2]])], cpu=cpu)


def test_products():
    def function(x, layer):
        weight = layer.weight.detach()
        added = torch.addmm(x[0, 0], x[1, 1], weight)
        return x @ weight, x.transpose(1, 2) @ weight.T, added, F.silu(layer(x)) + x, layer(x.flip(0)).relu()

    check(function, nn.Linear(8, 8))


def test_a_long_chain_of_many_arrays_is_split():
    def function(x):
        total = x[0, 0]
        for step in range(1, 24):
            total = torch.where(total > 0, total % 1.5, total * 0.5) + x.flatten(0, 2)[step]
        return [total]

    check(function)


def test_a_chain_is_one_dispatch():
    function = compiled(lambda x, y: (F.gelu(x) * y + 1).tanh().masked_fill(y > 0, 2).half())
    assert kernels_of(lambda: function(torch.randn(5, 8), torch.randn(8))).count("elementwise") == 1


def test_attention_in_its_forms():
    def function(x, seen, bias):
        q, k, v = x, x.flip(0), x.sin()
        sdpa = F.scaled_dot_product_attention
        fused = sdpa(q[:, :, :3], k, v, is_causal=True), sdpa(q * 0.3, k[:, :2], v[:, :2], seen, enable_gqa=True)
        shared = (x * 0.5).transpose(1, 2)
        fused += (sdpa(shared, shared, shared),)
        unfused = sdpa(q[0], k[0], v[0, ..., :4], bias[0]), sdpa(q[:, None], k[:, None], v[:, None], seen[:, None])
        scores = ((q @ k.mT + bias) / 3).masked_fill(~seen, torch.finfo().min) + bias[0, 0, 0]
        mild = (k @ q.mT).masked_fill(~seen, -1e4).softmax(-1) @ v
        capped = torch.where(seen, (v @ k.mT / 3).tanh() * 2.0, torch.tensor(-1e9)).softmax(-1) @ q
        return (
            *fused,
            *unfused,
            mild,
            capped,
            scores.softmax(-1) @ v,
            torch.bmm(torch.bmm(q[0], k[0].mT).softmax(2), v[0]),
        )

    seen = torch.rand(2, 1, 6, 6) > 0.3
    seen[0, 0, 0] = False
    check(function, rest=[seen, torch.randn(1, 4, 6, 6)])


def test_attention_by_baddbmm_in_16_bits():
    def function(q, k, v, bias):
        return torch.baddbmm(bias, q, k.mT, alpha=0.3).softmax(-1) @ v

    inputs = *torch.randn(3, 4, 6, 8).half(), torch.randn(4, 6, 6).half()
    assert_same(compiled(function)(*inputs), function(*inputs), 2e-3)
    assert on_cpu(function, *inputs) == set()


def test_what_only_resembles_attention_stays_on_the_cpu():
    def function(x):
        weights = (x @ x.mT).softmax(-1)
        other_axis, mild_fill = (x @ x.flip(0).mT).softmax(-2), (x @ x.flip(1).mT).masked_fill(x[..., :6] > 0, -1)
        outweighed = (x.flip(2) @ x.mT).masked_fill(x[..., :1] > 0, -1e4) + x[..., :6]
        return outweighed.softmax(-1) @ x, weights @ x, weights, other_axis @ x, mild_fill.softmax(-1) @ x

    model, x = Between(function), torch.randn(2, 4, 6, 8)
    assert_same(compiled(model)(x), model(x), 1e-4)  # beside 10,000, fp32 has steps of 0.001
    assert {"aten.bmm", "aten._softmax"} <= on_cpu(model, x)


@pytest.mark.parametrize("norm_first", [False, True])
def test_the_fast_paths_of_pytorchs_layers(norm_first):
    def function(x, padding, encoder, attention):
        return encoder(x, src_key_padding_mask=padding), encoder(x), attention(x, x, x, need_weights=False)[0]

    encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True, norm_first=norm_first)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    check(function, encoder, nn.MultiheadAttention(8, 2, batch_first=True), shape=(2, 6, 8), rest=[padding])


def test_operators_that_the_device_lacks_run_in_pytorch_and_are_listed():
    model, x = (
        Between(lambda x, grouped: [grouped(x.cumsum(1).atan()) + x], nn.Conv2d(4, 4, 1, groups=2)),
        torch.randn(2, 4, 6, 8),
    )
    assert_same(compiled(model)(x), model(x))
    explanation = explain(model, x)
    assert {each.name for each in explanation.cpu_operators} == {"aten.cumsum", "aten.atan", "aten.convolution"}
    # x stays on the device while the host works.
    assert (len(explanation.uploads), len(explanation.downloads), explanation.waits) == (2, 2, 2)
    assert "1 × aten.cumsum: vkattn lacks it" in str(explanation)


def test_shapes_that_depend_on_data():
    model, x = Between(lambda x: [x[x[..., 0] > 0] * 2, x * x.max().item()]), torch.randn(2, 4, 6, 8)
    function = compiled(model, fullgraph=True)
    for each in (x, x + 1):
        assert_same(function(each), model(each))


def test_a_dynamic_size_past_a_limit_runs_in_pytorch():
    def function(x):
        return F.scaled_dot_product_attention(x, x, x)

    narrow, wide = torch.randn(2, 3, 6, 8), torch.randn(2, 3, 6, 600)
    dynamic = compiled(function, dynamic=True)
    assert kernels_of(lambda: dynamic(narrow))
    with pytest.warns(RuntimeWarning, match="576"):
        assert_same(dynamic(wide), function(wide))


def test_a_table_keeps_its_infinities():
    table = nn.Embedding.from_pretrained(torch.tensor([[-math.inf, 1e-30], [3e38, 1.0]]))
    assert torch.equal(compiled(table)(torch.tensor([0, 1])), table.weight)


def test_int64_and_float64_keep_their_range():
    def function(x, big, wide):
        return x + (big * big % 7).float(), big + (x > 0), (x * 2.0**40).long() > big, wide * 1e300 + x

    inputs = torch.randn(3), torch.tensor([2**31 + 5, -(2**40) - 1, 70_000]), torch.rand(3).double() * 1e-300
    got = compiled(function)(*inputs)
    assert_same(got, function(*inputs), 1e-7)
    assert "may not fit int32" in str(explain(function, *inputs))


@pytest.mark.parametrize("bad", [4, -1, 2**32])
def test_an_id_out_of_range_raises_as_in_pytorch(bad):
    table = nn.Embedding(4, 8)
    function = compiled(table)
    function(torch.tensor([1, 2]))
    with pytest.raises(IndexError, match="out of range"):
        function(torch.tensor([1, bad]))
    assert_same(function(torch.tensor([3, 0])), table.weight[[3, 0]], 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_models_and_autocast(dtype):
    model, x = nn.Sequential(nn.Linear(8, 32), nn.GELU(), nn.Linear(32, 8), nn.RMSNorm(8)), torch.randn(3, 8)
    with torch.autocast("cpu", dtype):
        assert_same(compiled(model[:3])(x), model[:3](x), 2 * torch.finfo(dtype).eps)
    model, x = model.to(dtype), x.to(dtype)
    assert_same(compiled(model)(x), model(x), 2 * torch.finfo(dtype).eps)
    assert on_cpu(model, x) == set()
