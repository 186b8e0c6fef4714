"""Each architecture's logits, against Transformers on the values that the file holds."""

import gguf
import numpy as np
import pytest
import tiny_models
from language_models import available
from quantized import error
from tiny_models import HEAD_DIM, LLAMA3_SCALING, WINDOW, random_ids, random_tensors, transformers_logits, write_model

import vkattn

pytestmark = pytest.mark.once

IDS = random_ids(23)
GEMMA_FILE = {
    "{}.attention.sliding_window": WINDOW,
    "{}.rope.freq_base": 1e6,
    "{}.rope.scaling.type": "linear",
    "{}.rope.scaling.factor": 8.0,
}
GEMMA = dict(
    sliding_window=WINDOW,
    query_pre_attn_scalar=HEAD_DIM,
    rope_parameters={
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
)


@pytest.fixture(autouse=True)
def _reference():
    pytest.importorskip("torch")
    pytest.importorskip("transformers")


def check(path, architecture, tensors, metadata=(), formats=(), cache_dtype="float16", most=5e-3, **config):
    held = write_model(path / "model.gguf", architecture, tensors, metadata, formats)
    model = vkattn.models.load(path / "model.gguf", cache_dtype=cache_dtype)
    logits = model.logits(IDS)
    assert logits.dtype == np.float32
    assert error(logits, transformers_logits(architecture, held, IDS, **config)) < most
    return model, logits


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "gemma3"])
def test_logits_and_the_steps_of_generation(tmp_path, architecture):
    """Gemma has seven layers, of which the sixth sees all keys."""
    gemma = architecture == "gemma3"
    tensors = random_tensors(architecture, layers=7 if gemma else 2, tied=architecture == "qwen3")
    model, _ = check(tmp_path, architecture, tensors, GEMMA_FILE if gemma else {}, **GEMMA if gemma else {})
    new = list(model.tokens(IDS[:17], 7))
    logits = model.logits(IDS[:17] + new[:-1])[16:]
    assert (logits[np.arange(7), new] > logits.max(axis=1) - 0.01).all()


def test_llama_3_divides_its_frequencies(tmp_path):
    tensors = random_tensors(tied=True) | {"rope_freqs.weight": tiny_models.llama3_factors()}
    check(tmp_path, "llama", tensors, rope_parameters={"rope_type": "llama3", "rope_theta": 1e4, **LLAMA3_SCALING})


def test_matrices_of_different_formats_are_not_joined(tmp_path):
    formats = {"0.attn_v": "Q5_0", "1.attn_q": "Q4_1", "1.ffn_up": "F16", "token_embd": "Q4_0", "blk": "Q8_0"}
    check(tmp_path, "qwen2", random_tensors("qwen2"), formats=formats)


@pytest.mark.parametrize(("cache_dtype", "most"), [("float32", 5e-3), ("bfloat16", 2e-2), ("q8_0", 2e-2)])
def test_other_caches(tmp_path, cache_dtype, most):
    check(tmp_path, "llama", random_tensors(), cache_dtype=cache_dtype, most=most)


def test_gemma_has_activations_past_fp16_and_may_cap_its_logits(tmp_path):
    tensors = random_tensors("gemma3", tied=True)
    for name in ("blk.0.ffn_norm.weight", "blk.0.post_attention_norm.weight", "blk.1.post_ffw_norm.weight"):
        tensors[name] *= 1e5
    metadata = GEMMA_FILE | {"{}.final_logit_softcapping": 2.0}
    _, logits = check(tmp_path, "gemma3", tensors, metadata, **GEMMA, final_logit_softcapping=2.0)
    assert np.abs(logits).max() < 2


def test_a_real_model(tmp_path):
    """The first twelve layers of SmolLM2, in which its residual stream grows to tens of thousands."""
    import transformers

    published, layers = available("HuggingFaceTB/SmolLM2-135M-Instruct"), 12
    source = transformers.AutoModelForCausalLM.from_pretrained(published, dtype="float32", num_hidden_layers=layers)
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers), {}
    for name, parameter in source.named_parameters():
        array = parameter.detach().numpy()[:8192]  # of the vocabulary
        if "q_proj" in name or "k_proj" in name:
            array = array.reshape(-1, 2, 32, 576).swapaxes(1, 2).reshape(array.shape)
        tensors[names.get_name(name, try_suffixes=(".weight",))] = array
    metadata = {"{}.embedding_length": 576, "{}.feed_forward_length": 1536, "{}.rope.freq_base": 1e5}
    metadata |= {"{}.attention.head_count": 9, "{}.attention.head_count_kv": 3, "{}.attention.key_length": None}
    held = write_model(tmp_path / "model.gguf", "llama", tensors, metadata, {"": "Q8_0"})
    ids = transformers.AutoTokenizer.from_pretrained(published).encode("The capital of France is")
    config = dict(hidden_size=576, intermediate_size=1536, num_attention_heads=9, num_key_value_heads=3, head_dim=64)
    wanted = transformers_logits("llama", held, ids, **config, vocab_size=8192, rope_parameters={"rope_theta": 1e5})
    assert error(vkattn.models.load(tmp_path / "model.gguf").logits(ids), wanted) < 5e-3
