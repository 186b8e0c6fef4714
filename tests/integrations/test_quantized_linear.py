"""`QuantizedLinear` in a model that is tied, copied, saved and loaded."""

import copy
import io
import pickle

import numpy as np
import pytest
from quantized import FORMATS, error, random_weight

import vkattn

torch = pytest.importorskip("torch")
QuantizedLinear = vkattn.integrations.torch.QuantizedLinear
pytestmark = pytest.mark.once


def floats(values):
    return torch.from_numpy(values.astype(np.float32))


@pytest.mark.parametrize("format", FORMATS)
def test_the_state_holds_the_weights(device, format):
    weight, values = random_weight(device, format, 12, 768)
    layer, plain = QuantizedLinear(weight, torch.arange(12.0)), torch.nn.Linear(768, 12)
    plain.load_state_dict(layer.state_dict())
    assert error(plain.weight.detach().numpy(), values) < 1e-6 and torch.equal(plain.bias, layer.bias)
    layer.load_state_dict(plain.state_dict())
    layer.load_state_dict({"bias": plain.bias})
    assert layer.weight.format == format and torch.equal(layer.state_dict()["weight"].float(), plain.weight)


@pytest.mark.parametrize(("format", "limit"), [("F32", 1e-6), ("Q8_0", 1e-2)])
def test_other_values_are_converted(device, format, limit):
    weight, values = random_weight(device, format, 12, 768)
    layer = QuantizedLinear(weight)
    layer.load_state_dict({"weight": floats(-values)})
    assert error(layer.state_dict()["weight"].numpy(), -values) < limit
    layer.weight = torch.nn.Parameter(floats(values[:8]))
    assert (layer.weight.format, layer.out_features) == (format, 8)
    with pytest.raises(vkattn.InvalidArgumentError, match="this layer's is"):
        layer.load_state_dict({"weight": floats(values)})


def test_a_k_format_takes_only_what_it_could_have_been_made_from(device):
    weight, values = random_weight(device, "Q5_K", 12, 768)
    layer = QuantizedLinear(weight)
    layer.weight = torch.nn.Parameter(floats(values * 1.03))
    with pytest.raises(vkattn.UnsupportedError, match="cannot quantize to Q5_K"):
        layer.weight = torch.nn.Parameter(floats(values * 1.2))
    assert layer.weight is weight


def test_copies_share_the_weight_and_pickling_raises(device):
    layer = QuantizedLinear(random_weight(device, "F32", 12, 768)[0])
    assert copy.deepcopy(layer).weight is copy.copy(layer).weight is layer.weight
    for save in (pickle.dumps, lambda model: torch.save(model, io.BytesIO())):
        with pytest.raises(vkattn.UnsupportedError, match="state_dict"):
            save(torch.nn.Sequential(layer))


@pytest.mark.parametrize("format", ["F32", "Q8_0"])
@torch.no_grad()
def test_a_tied_model_is_tied_again_saved_and_loaded(tmp_path, format):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, tie_word_embeddings=True)).eval()
    mlp, ids = model.model.layers[0].mlp, torch.arange(5)[None]
    model.lm_head = QuantizedLinear.from_linear(model.lm_head, format)
    mlp.up_proj = QuantizedLinear.from_linear(mlp.up_proj, format)
    want = model(ids).logits
    model.tie_weights()
    assert isinstance(model.lm_head.weight, vkattn.QuantizedWeight) and torch.equal(model(ids).logits, want)
    model.save_pretrained(tmp_path)
    assert error(transformers.LlamaForCausalLM.from_pretrained(tmp_path)(ids).logits.numpy(), want.numpy()) < 1e-3


def test_a_head_whose_bias_is_tied_too(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    model, ids = transformers.BertForMaskedLM(transformers.BertConfig(**sizes)).eval(), torch.arange(4)[None]
    want = model(ids).logits
    model.set_output_embeddings(QuantizedLinear.from_linear(model.get_output_embeddings(), "F32"))
    model.tie_weights()
    assert isinstance(model.get_output_embeddings().weight, vkattn.QuantizedWeight)
    model.save_pretrained(tmp_path)
    for each in (model, torch.compile(model, backend="eager"), type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(each(ids).logits, want, atol=1e-4, rtol=1e-4)


def test_a_layer_that_computes_something_else_is_refused():
    class Scaled(torch.nn.Linear):
        factor = 1.0

        def forward(self, input):
            return self.factor * super().forward(input)

    layer, x = Scaled(32, 32), torch.ones(1, 32)
    torch.testing.assert_close(QuantizedLinear.from_linear(layer, "F32")(x), layer(x))
    layer.factor = 1.01
    transposed = pytest.importorskip("transformers.pytorch_utils").Conv1D
    for other in (layer, transposed(32, 32), transposed(64, 32)):
        with pytest.raises(vkattn.InvalidArgumentError, match="does not compute"):
            QuantizedLinear.from_linear(other, "F32")
