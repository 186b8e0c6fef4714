"""Published models give with vkattn what they give with PyTorch's attention."""

import runpy
import sys
from pathlib import Path

import pytest
from language_models import MARKS, assert_logits_match, available, generate, shaders_ran, transformers_or_skip, using

from vkattn import reference

pytestmark = MARKS

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXTS = ["The capital of France is a city that is called", "One, two,"]


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    global torch, transformers, DeviceCache
    torch, transformers, DeviceCache = transformers_or_skip()
    with torch.no_grad():
        yield


def load(kind, name, implementation="vkattn", dtype="float32"):
    model = getattr(transformers, kind).from_pretrained(
        available(name), dtype=dtype, attn_implementation=implementation
    )
    return model.eval()


def tokenize(name, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(available(name), **options)
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


@pytest.fixture(scope="module")
def smollm2():
    return load("AutoModelForCausalLM", SMOLLM2)


@pytest.mark.parametrize("texts", [TEXTS[:1], TEXTS], ids=["one prompt", "left-padded batch"])
def test_smollm2_has_the_logits_and_the_greedy_text_of_sdpa(smollm2, texts):
    inputs = tokenize(SMOLLM2, texts, padding_side="left")
    assert inputs["attention_mask"][-1, 0] == (len(texts) == 1)
    want_logits, want = using(smollm2, "sdpa")(**inputs).logits, generate(smollm2, inputs, 6)
    with shaders_ran(at_least=30):
        assert_logits_match(using(smollm2, "vkattn")(**inputs).logits, want_logits, inputs)
    for cache in (None, DeviceCache()):
        with shaders_ran(at_least=6 * 30):
            got = generate(smollm2, inputs, 6, past_key_values=cache)
        assert got.sequences.tolist() == want.sequences.tolist()
        assert_logits_match(torch.stack(got.logits), torch.stack(want.logits))


def test_smollm2_runs_in_the_bf16_that_it_loads_as(smollm2):
    model, inputs = load("AutoModelForCausalLM", SMOLLM2, dtype="auto"), tokenize(SMOLLM2, TEXTS[1:])
    with shaders_ran(at_least=30):
        got = model(**inputs, past_key_values=DeviceCache()).logits
    assert got.dtype == torch.bfloat16
    exact, theirs = using(smollm2, "sdpa")(**inputs).logits, using(model, "sdpa")(**inputs).logits
    assert reference.relative_error(got.float(), exact) < 2 * reference.relative_error(theirs.float(), exact)


def test_minilm_has_the_same_embeddings():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, inputs = load("AutoModel", name), tokenize(name, TEXTS)
    with shaders_ran(at_least=6):
        got = model(**inputs).last_hidden_state
    assert (got - using(model, "sdpa")(**inputs).last_hidden_state).abs().max() < 1e-4


def test_t5_translates_the_same():
    name = "google-t5/t5-small"
    inputs = tokenize(name, [f"translate English to German: {text}" for text in TEXTS])
    model, want = load("AutoModelForSeq2SeqLM", name), generate(load("AutoModelForSeq2SeqLM", name, "eager"), inputs)
    for cache in (None, transformers.EncoderDecoderCache(DeviceCache(), DeviceCache())):
        with shaders_ran(at_least=6 + 4 * 12):
            got = generate(model, inputs, past_key_values=cache)
        assert got.sequences.tolist() == want.sequences.tolist()
        assert_logits_match(torch.stack(got.logits), torch.stack(want.logits))


def test_whisper_has_the_same_logits():
    name = "openai/whisper-tiny"
    seconds = torch.arange(32000) / 16000
    chirp = torch.sin(2 * torch.pi * 300 * seconds * (1 + seconds)).numpy()
    extractor = transformers.AutoFeatureExtractor.from_pretrained(available(name))
    inputs = dict(extractor(chirp, sampling_rate=16000, return_tensors="pt"))
    inputs["decoder_input_ids"] = torch.tensor([[50258, 50259, 50359, 50363, 440]])
    model = load("AutoModelForSpeechSeq2Seq", name)
    with shaders_ran(at_least=12):
        got = model(**inputs).logits
    assert_logits_match(got, using(model, "sdpa")(**inputs).logits)


def test_the_example_generates_text(monkeypatch, capsys):
    arguments = ["What is the capital of France?", "--model", available(SMOLLM2), "--tokens", "7"]
    monkeypatch.setattr(sys, "argv", ["generate.py", *arguments])
    with shaders_ran(at_least=7 * 30):
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "generate.py"), run_name="__main__")
    assert "Paris" in capsys.readouterr().out
