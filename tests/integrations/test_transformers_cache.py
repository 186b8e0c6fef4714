"""`DeviceCache` shows a model what its default cache would."""

import copy

import pytest
from language_models import MARKS, assert_logits_match, generate, prompts, tiny_model, transformers_or_skip, using

import vkattn

pytestmark = MARKS


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    global torch, transformers, DeviceCache
    torch, transformers, DeviceCache = transformers_or_skip()
    with torch.no_grad():
        yield


def in_chunks(model, cache, stops=(8, 9, 12)):
    ids, mask = prompts().values()
    spans = zip((cache.get_seq_length(), *stops), stops, strict=False)
    return torch.cat(
        [model(ids[:, a:b], attention_mask=mask[:, :b], past_key_values=cache).logits for a, b in spans], 1
    )


def by_default(model, **options):
    want = in_chunks(using(model, "eager"), transformers.DynamicCache(config=model.config), **options)
    using(model, "vkattn")
    return want


@pytest.mark.parametrize("name", ["moshi", "mistral", "llama4_text", "qwen3_5_text", "falcon_h1"])
def test_windows_and_recurrent_layers(name):
    model = tiny_model(name)
    assert_logits_match(in_chunks(model, DeviceCache()), by_default(model))


@pytest.mark.parametrize("name", ["moshi", "qwen3_5_text", "falcon_h1"])
@pytest.mark.parametrize("options", [dict(num_beams=2), dict(prompt_lookup_num_tokens=2)], ids=["beams", "speculation"])
def test_search_and_rollback(name, options):
    model, inputs = tiny_model(name), dict(input_ids=torch.tensor([[5, 6, 7, 8, 5, 6, 7, 5]]))
    try:
        want = generate(using(model, "eager"), inputs, eos_token_id=None, **options)
    except ValueError as error:
        if "not supported with stateful models" not in str(error):
            raise
        pytest.skip(f"Transformers {transformers.__version__} refuses it with eager too: {error}")
    got = generate(using(model, "vkattn"), inputs, past_key_values=DeviceCache(), eos_token_id=None, **options)
    assert_logits_match(torch.stack(got.logits), torch.stack(want.logits))


@pytest.mark.parametrize("name", ["moshi", "qwen3_5_text", "falcon_h1"])
def test_a_copy_shares_nothing(name):
    model, cache = tiny_model(name), DeviceCache()
    in_chunks(model, cache, stops=[8])
    for each in (copy.deepcopy(cache), cache):
        assert_logits_match(in_chunks(model, each, stops=[9, 12]), by_default(model)[:, 8:])


def test_after_a_reset_it_serves_another_model():
    cache = DeviceCache()
    for model in map(tiny_model, ("qwen3_5_text", "moshi", "llama")):
        assert_logits_match(in_chunks(model, cache), by_default(model))
        cache.reset()


def test_a_config_lays_it_out_before_any_model_runs():
    config = tiny_model("gemma2").config
    assert DeviceCache(config=config).is_sliding == [True, False, True, False]


def test_tokens_written_by_hand_come_under_the_window():
    model, source, cache = tiny_model("moshi"), transformers.DynamicCache(), DeviceCache()
    in_chunks(model, source, stops=[8])
    for index, layer in enumerate(source.layers):
        cache.update(layer.keys, layer.values, index)
    assert_logits_match(in_chunks(model, cache, stops=[9, 12]), by_default(model)[:, 8:])


def test_a_window_holds_under_another_implementation():
    model = tiny_model("moshi")
    want = by_default(model)
    with pytest.warns(RuntimeWarning, match="downloads them"):
        assert_logits_match(in_chunks(using(model, "eager"), DeviceCache()), want)


def test_a_compiled_model_finds_its_window():
    model = tiny_model("moshi")
    assert_logits_match(in_chunks(torch.compile(model, backend="eager"), DeviceCache()), by_default(model))


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_repeated_steps_with_padding(name):
    model, stops = tiny_model(name), range(6, 13)
    assert_logits_match(in_chunks(model, DeviceCache(), stops), by_default(model, stops=stops))


def test_backward_raises_if_only_the_cached_values_are_trained():
    """The query of the only layer has no gradient to tell by."""
    model = tiny_model("llama", num_hidden_layers=1).requires_grad_(False)
    model.model.layers[0].self_attn.v_proj.requires_grad_(True)
    model.lm_head.requires_grad_(True)
    with torch.enable_grad(), pytest.raises(vkattn.UnsupportedError, match="no backward"):
        model(torch.ones(1, 3, dtype=torch.long), past_key_values=DeviceCache()).logits.sum().backward()


def test_a_step_of_a_hybrid_model_uploads_only_its_token(device):
    model, cache = tiny_model("qwen3_5_text"), DeviceCache()
    for tokens in (40, 1, 1):
        before = device.statistics().bytes_uploaded
        model(torch.ones(1, tokens, dtype=torch.long), past_key_values=cache)
    layers, heads_of_q_k_v, head_bytes = model.config.layer_types.count("full_attention"), 4 + 2 + 2, 16 * 4
    assert device.statistics().bytes_uploaded - before == layers * heads_of_q_k_v * head_bytes > 0


def test_it_runs_with_gradients_enabled():
    model = tiny_model("mistral")
    with torch.enable_grad():
        got = in_chunks(model, DeviceCache())
    assert_logits_match(got, by_default(model))


@pytest.mark.parametrize("dtype", ["bfloat16", "float64"])
def test_other_dtypes(dtype):
    model = tiny_model("moshi")
    want = by_default(model)
    for cache in (DeviceCache(), transformers.DynamicCache(config=model.config)):
        got = in_chunks(model.to(getattr(torch, dtype)), cache)
        assert (got - want).norm() < (0.05 if dtype == "bfloat16" else 1e-4) * want.norm()


def test_a_write_that_would_be_lost_is_refused():
    cache = DeviceCache()
    keys, _ = cache.update(*torch.ones(2, 1, 1, 3, 8), 0)
    for write in (keys.zero_, lambda: keys.__setitem__(0, 0), lambda: setattr(cache.layers[0], "keys", torch.ones(1))):
        with pytest.raises(vkattn.UnsupportedError, match="cannot be overwritten"):
            write()


def test_cross_attention_needs_a_pair():
    with pytest.raises(vkattn.InvalidArgumentError, match=r"EncoderDecoderCache\(DeviceCache\(\), DeviceCache\(\)\)"):
        generate(tiny_model("bart", "AutoModelForSeq2SeqLM"), prompts(), past_key_values=DeviceCache())


@pytest.fixture
def _downloads_allowed():
    with pytest.warns(RuntimeWarning, match="each use downloads them"):
        yield


@pytest.mark.usefixtures("_downloads_allowed")
@pytest.mark.parametrize(
    "change", [lambda cache: cache.crop(-4), lambda cache: cache.reorder_cache(torch.tensor([1, 0]))]
)
def test_keys_that_a_user_holds_stay_as_they_were(change):
    cache, (first, second) = DeviceCache(), torch.randn(2, 2, 1, 8, 16)
    cache.update(first, first, 0)
    held = cache.layers[0].keys
    cache.update(second[:, :, :1], second[:, :, :1], 0)
    change(cache)
    cache.update(second, second, 0)
    assert torch.equal(held, first)
    assert torch.equal(vkattn.attention(second, held, held), vkattn.attention(second, first, first))


@pytest.mark.usefixtures("_downloads_allowed")
@pytest.mark.parametrize("write", [lambda keys: keys[:, :, :4].zero_(), lambda keys: torch.mul(keys, 2, out=keys)])
@pytest.mark.parametrize("inference", [False, True])
def test_a_write_through_a_view_is_not_lost_in_silence(write, inference):
    cache, tokens = DeviceCache(), torch.randn(2, 1, 8, 16)
    with torch.inference_mode(inference):
        cache.update(tokens, tokens, 0)
        write(cache.layers[0].keys)
        with pytest.raises(vkattn.UnsupportedError, match="cannot be overwritten"):
            cache.update(tokens, tokens, 0)


def test_a_users_mask_may_cover_the_tokens_before_the_window():
    model, ids, mask = tiny_model("mistral", sliding_window=4), prompts()["input_ids"], torch.randn(2, 1, 4, 12)

    def run(cache, mask):
        model(ids[:, :8], past_key_values=cache)
        return model(ids[:, 8:], attention_mask=mask, past_key_values=cache).logits

    got = run(DeviceCache(), mask)
    with pytest.raises(vkattn.InvalidArgumentError, match="covers 11 keys"):
        run(DeviceCache(), mask[..., 1:])
    using(model, "eager")
    assert_logits_match(got, run(transformers.DynamicCache(), mask))
