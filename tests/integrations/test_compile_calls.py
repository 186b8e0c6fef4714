"""A compiled model from call to call: its weights, shapes, aliases and gradients."""

import gc
import threading
from pathlib import Path

import pytest
from compiled_models import assert_same, compiled, explain, fresh_dynamo, kernels_of, torch, uploaded_by  # noqa: F401
from device_features import needs

import vkattn
from vkattn.integrations.torch._compile import program

nn = torch.nn
once = pytest.mark.once


def mlp(width=32):
    return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.LayerNorm(width))


@once
def test_the_entry_point_needs_no_import(tmp_path, run_python):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    (installed := tmp_path / "vkattn-0.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: vkattn\nVersion: 0\n")
    target = project["entry-points"]["torch_dynamo_backends"]["vkattn"]
    (installed / "entry_points.txt").write_text(f"[torch_dynamo_backends]\nvkattn = {target}\n")
    source = f"""
        import sys, torch
        sys.path.append({str(tmp_path)!r})
        result = torch.compile(lambda x: x * 2, backend="vkattn")(torch.ones(2))
        print(result.tolist(), sys.modules["vkattn"].default_device().statistics().bytes_uploaded)
    """
    assert run_python(source) == "[2.0, 2.0] 8\n"


def test_weights_are_uploaded_once_for_all_shapes():
    model = mlp()
    function = compiled(model)
    assert uploaded_by(lambda: function(torch.randn(5, 32))) > 2 * model[0].weight.nbytes
    for tokens in (5, 7, 9, 7):
        x = torch.randn(tokens, 32)
        assert uploaded_by(lambda x=x: assert_same(function(x), model(x))) == x.nbytes


@once
def test_so_is_a_weight_that_matmul_broadcasts():
    layer = nn.Linear(32, 32, bias=False).requires_grad_(False)
    function = compiled(layer)
    inputs = [torch.randn(5, batch, 32).transpose(0, 1) for batch in (2, 3)]
    counts = [uploaded_by(lambda x=x: assert_same(function(x), layer(x))) - x.nbytes for x in inputs]
    assert counts == [layer.weight.nbytes, 0]


CHANGES = {
    "one element": lambda layer: layer.weight[3, 4].add_(5),
    "through .data": lambda layer: layer.weight.data.mul_(2),
    "through NumPy": lambda layer: layer.weight.detach().numpy().__imul__(-1),
    "new .data": lambda layer: setattr(layer.weight, "data", torch.randn(32, 32)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(32, 32))),
    "load_state_dict": lambda layer: layer.load_state_dict({"weight": torch.randn(32, 32)}, strict=False),
}


@once
@pytest.mark.parametrize("change", CHANGES)
def test_a_weight_that_changes_is_uploaded_again(change):
    model, x = mlp(), torch.randn(5, 32)
    function = compiled(model)
    function(x)
    old, _ = model[2].weight, CHANGES[change](model[2])
    nbytes = uploaded_by(lambda: assert_same(function(x), model(x)))
    assert nbytes - old.nbytes in (x.nbytes, 2 * x.nbytes)  # a call that finds the change under way starts over


@once
def test_new_data_at_the_address_of_the_old_is_uploaded():
    layer, x, memory = nn.Linear(32, 32), torch.randn(5, 32), torch.randn(32, 32).numpy()
    function = compiled(layer)
    for column in range(3):
        memory[1, column] += 5
        layer.weight.data = torch.from_numpy(memory)
        assert_same(function(x), layer(x))


@once
def test_a_write_that_pytorch_does_not_count_can_be_announced():
    table, ids = nn.Embedding(100, 8), torch.arange(100)
    function = compiled(table)
    function(ids)
    table.weight.data[7] = 1
    torch.autograd.graph.increment_version(table.weight)
    assert_same(function(ids), table.weight, 0)


@once
def test_a_model_of_inference_mode_and_a_buffer_that_it_writes():
    class Accumulator(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers, self.total = mlp(), nn.Buffer(torch.zeros(5, 32))

        def forward(self, x):
            return self.layers(self.total.add_(x)) + 1

    with torch.inference_mode():
        model, x = Accumulator(), torch.randn(5, 32)
        function = compiled(model)
        for count in (1, 2, 3):
            assert_same(function(x), model.layers(count * x) + 1)
            model.layers[0].weight.neg_()
        assert_same(model.total, 3 * x)


@once
def test_blocks_that_share_a_graph_keep_their_own_weights_and_free_them(device):
    blocks, x = [mlp() for _ in range(3)], torch.randn(5, 32)
    functions = [compiled(block) for block in blocks]
    for expected in (None, x.nbytes):
        for block, function in zip(blocks, functions, strict=True):
            nbytes = uploaded_by(lambda: assert_same(function(x), block(x)))  # noqa: B023
            assert expected in (None, nbytes)
    gc.collect()
    before = device.statistics().bytes_in_use
    del blocks[1], functions[1]
    gc.collect()
    assert before - device.statistics().bytes_in_use >= 2 * block[0].weight.nbytes


@once
def test_each_shape_is_captured_once_in_a_bounded_cache(device, monkeypatch):
    monkeypatch.setattr(program, "MOST_SHAPES", 3)
    captures, capture = [], device.capture
    monkeypatch.setattr(device, "capture", lambda: (captures.append(1), capture())[1])
    model = mlp()
    function = compiled(model, dynamic=True)
    counts = []
    for tokens in (5, 6, 7, 5, 6, 8, 5, 7):
        x = torch.randn(tokens, 32)
        assert_same(function(x), model(x))
        counts.append(len(captures))
    assert counts == [1, 2, 3, 3, 3, 4, 4, 5]


def test_earlier_outputs_are_never_overwritten():
    model, inputs = mlp(), torch.randn(3, 5, 32)
    function = compiled(lambda x: (model(x), model(x), model[3].weight * 2, x[0] > 0))
    results = [function(x) for x in inputs]
    results[0][1].zero_(), results[0][2].zero_()
    for x, result in zip(inputs, results, strict=True):
        assert_same((result[0], result[3]), (model(x), x[0] > 0))
    assert_same(function(inputs[0])[2], model[3].weight * 2)


@once
def test_inputs_changed_in_place_and_of_any_strides():
    model = mlp()

    def forward(x, counter):
        counter[1:] += 1
        return model(x.mul_(2))

    function = compiled(forward)
    for x in (torch.randn(5, 32), torch.randn(32, 5).T, torch.randn(5, 64)[:, ::2]):
        counter = torch.zeros(3)
        for _ in range(2):
            want = x.add_(1) * 2
            assert_same((function(x, counter), x), (model(want), want))
        assert counter.tolist() == [0, 2, 2]
    broadcast = torch.randn(32).expand(5, 32)
    assert_same(compiled(model)(broadcast), model(broadcast))


@once
def test_outputs_have_the_strides_and_aliases_of_eager_ones():
    model, x = mlp(), torch.randn(5, 32)

    def forward(x):
        hidden = model(x)
        return (
            hidden,
            hidden[1:, 2],
            x.T,
            model[0](x).T,
            hidden.T * 2,
            x.clone(),
            model[2](x).as_strided((2, 2), (1, 3), 4),
        )

    got, want = compiled(forward)(x), forward(x)
    assert [each.stride() for each in got] == [each.stride() for each in want]
    for results in (got, want):
        results[0].add_(1)
    x.neg_()
    assert_same(got, want)


@once
def test_graph_breaks_work_and_are_explained():
    model, x = mlp(), torch.randn(5, 32)

    def forward(x):
        hidden = torch.compiler.disable(torch.cumsum)(model[0](x), 0)
        return model[2](hidden) if x[0, 0] > 0 else model[3](hidden)

    for each in (x, -x):
        assert_same(compiled(forward)(each), forward(each))
    explanation = explain(forward, x)
    assert explanation.graphs > 1 and explanation.waits > 1
    assert any(name == "aten.cumsum" and "graph break" in reason for name, _, reason in explanation.cpu_operators)


@once
def test_random_numbers_are_drawn_anew_and_in_order():
    model = mlp()

    def forward(x):
        return torch.rand_like(model(x)) + model[0](torch.randn(5, 32))

    function, x = compiled(forward), torch.randn(5, 32)
    function(x)
    results = [(torch.manual_seed(1), each(x), each(x))[1:] for each in (function, forward)]
    assert_same(*results)


@once
def test_fp32_products_follow_the_matmul_precision(device):
    needs(device, "cooperative_matrix")
    model, x = mlp(), torch.randn(20, 32)
    function, want = compiled(model), model(x)
    try:
        for precision, limit in (("highest", 1e-6), ("high", 1e-3), ("highest", 1e-6)):
            torch.set_float32_matmul_precision(precision)
            assert any("coopmat" in name for name in kernels_of(lambda: function(x))) == (precision == "high")
            assert_same(function(x), want, limit)
    finally:
        torch.set_float32_matmul_precision("highest")


@once
def test_with_gradients_on_the_forward_pass_is_the_same_and_training_raises():
    model, x = mlp(), torch.randn(5, 32)

    def forward(x, written):
        with torch.no_grad():
            frozen = model(x)
        written += model[0](x)
        return model(x), frozen

    with torch.enable_grad():
        written = torch.zeros(5, 32)
        result, frozen = compiled(forward)(x, written)
        assert torch.is_grad_enabled() and not frozen.requires_grad
        assert_same((result, written), (model(x), model[0](x)))
        for each in (result, written):
            with pytest.raises(vkattn.UnsupportedError, match="no backward pass: vkattn is for inference"):
                each.sum().backward()


@once
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")  # PyTorch calls it for its first dual tensor
def test_every_way_of_asking_for_a_gradient_raises():
    model, x = mlp(), torch.randn(5, 32)
    with torch.enable_grad():
        for wanted in (x.requires_grad_(), *model.parameters()):
            with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
                compiled(model)(x).sum().backward(inputs=[wanted])
    for transform in (torch.func.grad, torch.func.jacrev):
        with pytest.raises(vkattn.UnsupportedError, match="no backward pass"):
            compiled(transform(lambda x: model(x).square().sum()))(x.detach())
    with torch.autograd.forward_ad.dual_level(), pytest.raises(vkattn.UnsupportedError, match="no forward-mode"):
        compiled(model)(torch.autograd.forward_ad.make_dual(x.detach(), x.detach()))


@once
def test_threads_share_a_compiled_model():
    model, inputs, results = mlp(), torch.randn(4, 5, 32), {}
    function = torch.no_grad()(compiled(model))
    function(inputs[0])

    def work(index):
        results[index] = [function(inputs[index]) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    for index, x in enumerate(inputs):
        assert_same(results[index], [model(x)] * 10)


@once
def test_options_choose_the_device(make_device):
    model, x, device = mlp(), torch.randn(5, 32), make_device()
    assert uploaded_by(lambda: assert_same(compiled(model, options={"device": device})(x), model(x))) == 0
    with pytest.raises(Exception, match="options has 'kernel'"):
        compiled(model, options={"kernel": "tiled"})(x)
    with pytest.raises(vkattn.InvalidArgumentError, match="model is str"):
        explain("a model")
