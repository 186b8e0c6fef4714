"""Whole models give through `torch.compile` what they give eagerly, in one trip to the device."""

import pytest
from compiled_models import assert_same, compiled, explain, fresh_dynamo, kernels_of, on_cpu, torch, uploaded_by  # noqa: F401
from language_models import available, prompts

from vkattn.bench import suite
from vkattn.bench.forward import CompiledRunner
from vkattn.bench.sizes import LARGE, TINY

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.once

SMALL = dict(hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=64)
TEXTS = ["The capital of France is a city that is called", "One, two,"]
MASK_WORK = {"aten._to_copy", "row_numbers"}


def pretrained(kind, name):
    return getattr(transformers, kind).from_pretrained(available(name), dtype="float32")


def tokenized(name):
    return dict(transformers.AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt"))


def minilm():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return pretrained("AutoModel", name), tokenized(name)


def vit():
    config = transformers.ViTConfig(**SMALL, image_size=16, patch_size=4)
    return transformers.ViTModel(config), dict(pixel_values=torch.randn(2, 3, 16, 16))


def whisper():
    """It gets the first 50 of its 1,500 positions, which take lavapipe seconds for each call."""
    encoder = pretrained("AutoModel", "openai/whisper-tiny").encoder
    encoder.embed_positions = torch.nn.Embedding.from_pretrained(encoder.embed_positions.weight[:50])
    encoder.config.max_source_positions = 50
    return encoder, dict(input_features=torch.randn(1, 80, 100))


def t5():
    return pretrained("T5EncoderModel", "google-t5/t5-small"), tokenized("google-t5/t5-small")


def llama(attention="sdpa"):
    config = transformers.LlamaConfig(**SMALL, num_key_value_heads=1, vocab_size=60, attn_implementation=attention)
    return transformers.LlamaForCausalLM(config), prompts()


def dit():
    sizes = dict(num_attention_heads=2, attention_head_dim=16, num_layers=1, sample_size=8, num_embeds_ada_norm=10)
    inputs = dict(hidden_states=torch.randn(2, 4, 8, 8), timestep=torch.tensor([3, 900]), class_labels=torch.arange(2))
    return pytest.importorskip("diffusers").DiTTransformer2DModel(**sizes), inputs


def flux():
    sizes = dict(in_channels=4, num_layers=1, num_single_layers=1, attention_head_dim=16, num_attention_heads=2)
    sizes |= dict(joint_attention_dim=32, pooled_projection_dim=32, axes_dims_rope=(4, 4, 8))
    inputs = dict(hidden_states=torch.randn(2, 16, 4), encoder_hidden_states=torch.randn(2, 5, 32))
    inputs |= dict(pooled_projections=torch.randn(2, 32), timestep=torch.rand(2))
    inputs |= dict(img_ids=torch.randint(8, (16, 3)).float(), txt_ids=torch.zeros(5, 3))
    return pytest.importorskip("diffusers").FluxTransformer2DModel(**sizes), inputs


@pytest.mark.parametrize("make", [minilm, vit, whisper, t5, llama, dit, flux])
def test_the_values_of_eager_pytorch_with_one_wait(device, monkeypatch, make):
    model, inputs = make()
    function = compiled(model.eval())
    assert_same(function(**inputs), model(**inputs), 1e-4)

    waits = []
    for name in ("download", "start_download", "synchronize"):
        method = getattr(device, name)
        monkeypatch.setattr(device, name, lambda *args, method=method: (waits.append(method), method(*args))[1])
    nbytes = uploaded_by(lambda: function(**inputs))
    assert len(waits) == 1
    explanation = explain(model, **inputs)
    assert (explanation.waits, sum(upload.nbytes for upload in explanation.uploads)) == (1, nbytes)
    if make not in (dit, flux):  # they turn timesteps into floats, and Flux makes RoPE's angles in float64
        assert nbytes <= sum(each.nbytes for each in inputs.values())
        assert {operator.name for operator in explanation.cpu_operators} <= MASK_WORK


def test_attention_that_a_model_writes_out_is_found():
    model, inputs = llama("eager")
    assert_same(compiled(model.eval())(**inputs), model(**inputs))
    assert on_cpu(model, **inputs) <= MASK_WORK


def test_a_layer_is_seven_dispatches():
    """Two norms, attention, and four products that take in the activation and the residuals."""

    def dispatches(layers):
        config = transformers.BertConfig(**SMALL | dict(num_hidden_layers=layers), vocab_size=60)
        function = compiled(transformers.BertModel(config).eval())
        return len(kernels_of(lambda: function(**prompts(side="right"))))

    assert dispatches(2) - dispatches(1) == 7


def test_the_benchmarks_rows_run_in_fp16(device):
    rows = suite.select_rows(LARGE, ["torch"])["torch"]
    targets = [(row.pairs[0].against[0].subject, row.floor, row.goal) for row in rows]
    assert targets == [(suite.TORCH_CPU, 20, None), (suite.TORCH_CUDA, None, 1.3)] * 3
    (trial,) = CompiledRunner(device.index).prepare(TINY.encoders[2], TINY)
    assert kernels_of(lambda: trial.run(1)) and 1e-5 < trial.error() < 2e-3
