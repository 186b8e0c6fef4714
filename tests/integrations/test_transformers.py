"""The Transformers attention function and cache, on single calls and on tiny random models."""

import copy
from types import SimpleNamespace

import pytest
from language_models import MARKS, assert_logits_match, generate, shaders_ran, transformers_or_skip, using

import vkattn
from vkattn import reference

pytestmark = MARKS

TINY = dict(vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, pad_token_id=0, eos_token_id=None)
TINY |= dict(num_attention_heads=4, num_key_value_heads=2, bos_token_id=1, initializer_range=0.3)
MODELS = {
    "llama": dict(head_dim=8),
    "gemma2": dict(head_dim=8, sliding_window=4, attn_logit_softcapping=1.5, query_pre_attn_scalar=3),
    "gpt_oss": dict(head_dim=8, sliding_window=4, num_local_experts=2, num_experts_per_tok=1),
    "deepseek_v3": dict(qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128, kv_lora_rank=16, q_lora_rank=16)
    | dict(num_key_value_heads=4, first_k_dense_replace=2),
    "gpt2": dict(n_embd=32),  # its q, k and v are views into one projection
}


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    """Importing them takes seconds, which the configurations that skip these tests are spared."""
    global torch, transformers, DeviceCache
    torch, transformers, DeviceCache = transformers_or_skip()
    with torch.no_grad():
        yield


def tiny(name):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **TINY | MODELS.get(name, {}))
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="vkattn").eval()


def prompts(padded=True):
    ids = torch.randint(1, 64, (2, 8), generator=torch.Generator().manual_seed(1))
    ids[1, : 3 * padded] = 0
    return dict(input_ids=ids, attention_mask=(ids != 0).long())


def attend(q, k, v, mask=None, module_is_causal=True, name="vkattn", **keywords):
    module = SimpleNamespace(is_causal=module_is_causal)
    out, weights = transformers.AttentionInterface()[name](module, q, k, v, mask, **keywords)
    assert weights is None and out.is_contiguous()
    return out.transpose(1, 2)


def qkv(queries, keys):
    torch.manual_seed(0)
    return torch.randn(2, 4, queries, 8), torch.randn(2, 2, keys, 8), torch.randn(2, 2, keys, 8)


def assert_gives(got, inputs, **options):
    assert reference.relative_error(got, reference.attention(*inputs, **options)) < 1e-5


@pytest.mark.parametrize(
    ("queries", "in_module", "keyword", "masked", "causal"),
    [
        (8, True, None, False, True),  # a static cache's prefill: 8 queries, 12 slots
        (8, False, None, False, False),
        (8, True, False, False, False),
        (8, False, True, False, True),
        (8, True, True, True, False),
        (1, True, True, False, False),
    ],
)
def test_where_causality_comes_from(queries, in_module, keyword, masked, causal):
    inputs, mask = qkv(queries, 12), torch.ones(2, 1, queries, 12, dtype=torch.bool) if masked else None
    assert_gives(attend(*inputs, mask, in_module, is_causal=keyword), inputs, causal=causal, q_offset=0)


def test_a_strided_position_bias_goes_together_with_a_bool_mask():
    inputs, bias, mask = qkv(8, 12), torch.randn(8, 12, 4).permute(2, 0, 1)[None], torch.rand(2, 1, 8, 12) < 0.7
    mask[1, :, :3] = False
    got = attend(*inputs, mask, position_bias=bias, scaling=1.0)
    assert_gives(got, inputs, mask=mask.numpy(), bias=bias.numpy(), scale=1.0)
    assert not got[1, :, :3].any()


def test_axes_of_size_one_may_have_any_stride_and_queries_may_be_shared():
    q, k, v = qkv(1, 12)
    shared = q[:1].as_strided((1, 4, 1, 8), (12345, 8, 777, 1))
    assert_gives(attend(shared, k, v), (shared.expand(2, -1, -1, -1), k, v))


@pytest.mark.parametrize("queries", [1, 8])
def test_a_sliding_window_holds_without_a_mask(queries):
    inputs = qkv(queries, 8)
    assert_gives(attend(*inputs, sliding_window=3), inputs, causal=True, window=(2, None))


def test_what_would_change_the_result_is_refused_by_name():
    inputs, tensor = qkv(8, 8), torch.tensor([0, 4, 8])
    refused = dict.fromkeys(["head_mask", "indices", "cu_seq_lens_q", "something_new"], tensor)
    for name, value in (refused | dict(dropout=0.1, output_attentions=True, logit_cap=30.0)).items():
        with pytest.raises(vkattn.UnsupportedError, match=name):
            attend(*inputs, **{name: value})
    harmless = dict(position_ids=tensor, cache_position=tensor, use_cache=True, head_mask=None, output_attentions=False)
    assert_gives(attend(*inputs, **harmless), inputs, causal=True)
    vkattn.integrations.transformers.register("lenient", ignore=["something_new"])
    assert_gives(attend(*inputs, name="lenient", something_new=tensor), inputs, causal=True)


@pytest.mark.parametrize("heads", [(), (4,)], ids=["shared", "for each head"])
@pytest.mark.parametrize("additive", [False, True])
def test_sparse_indices_narrow_the_mask(heads, additive):
    layer, inputs = transformers.models.llama.modeling_llama.LlamaAttention(tiny("llama").config, 0), qkv(8, 8)
    visible = torch.ones(8, 8, dtype=torch.bool).tril()
    mask = (torch.where(visible, 0, torch.finfo(torch.float32).min) if additive else visible)[None, None]
    indices = torch.randint(-1, 8, (2, *heads, 8, 3), dtype=torch.int32)
    indices[..., 0] = torch.arange(8)
    listed = (indices[..., None] == torch.arange(8)).any(-2).reshape(2, -1, 8, 8)
    vkattn.integrations.transformers.register("hiding", bool_masks_hide=True)
    run = transformers.AttentionInterface()["hiding"]
    out, _ = run(layer, *inputs, mask, indices=indices)
    assert_gives(out.transpose(1, 2), inputs, mask=(visible & listed).numpy())
    for unknown in (indices.float(), indices[..., :5, :], indices[0, ..., 0], 3):
        with pytest.raises(vkattn.UnsupportedError, match="indices"):
            run(layer, *inputs, mask, indices=unknown)


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
def test_sinks_have_two_names(name):
    inputs, sinks = qkv(8, 8), torch.tensor([-1.0, 0, 1, 2])
    assert_gives(attend(*inputs, **{name: sinks}), inputs, causal=True, sinks=sinks.numpy())
    with pytest.raises(vkattn.InvalidArgumentError, match="one of them"):
        attend(*inputs, sinks=sinks, s_aux=-sinks)


def test_causality_is_never_guessed():
    inputs = qkv(8, 8)
    out, _ = transformers.AttentionInterface()["vkattn"](SimpleNamespace(), *inputs, None)
    assert_gives(out.transpose(1, 2), inputs)


def test_a_model_with_attention_of_its_own_is_refused():
    with pytest.raises(vkattn.UnsupportedError, match="bloom models compute attention themselves"):
        tiny("bloom")(**prompts(padded=False))


def test_backward_raises():
    with torch.enable_grad(), pytest.raises(vkattn.UnsupportedError, match="no backward"):
        tiny("llama")(**prompts()).logits.sum().backward()


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_tiny_models_match_eager(name, padded):
    model, inputs = tiny(name), prompts(padded)
    with shaders_ran(at_least=2):
        got = model(**inputs).logits
    assert_logits_match(got, using(model, "eager")(**inputs).logits, inputs)


def assert_generates_like_eager(model, inputs, cache, **options):
    with shaders_ran(at_least=2):
        got = generate(using(model, "vkattn"), inputs, past_key_values=cache, **options)
    want = generate(using(model, "eager"), inputs, **options)
    assert got.sequences.tolist() == want.sequences.tolist()
    assert_logits_match(torch.stack(got.logits), torch.stack(want.logits))


def test_a_static_cache_generates_the_same():
    model = tiny("llama")
    cache = transformers.StaticCache(config=model.config, max_cache_len=12)
    assert_generates_like_eager(model, prompts(padded=False), cache)


@pytest.mark.parametrize("name", ["llama", "gemma2", "gpt_oss"])
def test_the_device_cache_generates_the_same(name):
    assert_generates_like_eager(tiny(name), prompts(), DeviceCache())


def test_the_device_cache_serves_beam_search_and_speculation():
    assert_generates_like_eager(tiny("llama"), prompts(), DeviceCache(), num_beams=3)
    repeating = dict(input_ids=torch.tensor([[5, 6, 7, 8, 5, 6, 7, 5]]))
    assert_generates_like_eager(tiny("llama"), repeating, DeviceCache(), prompt_lookup_num_tokens=2)


def test_a_step_uploads_only_its_token(device):
    model, cache, uploads = tiny("llama"), DeviceCache(), []
    for tokens in (8, 1, 1, *[8] * 35, 1):
        before = device.statistics().bytes_uploaded
        model(torch.ones(1, tokens, dtype=torch.long), past_key_values=cache)
        uploads += [device.statistics().bytes_uploaded - before] * (tokens == 1)
    layers, heads_of_q_k_v, head_bytes = 2, 4 + 2 + 2, 8 * 4
    assert uploads[1:] == [layers * heads_of_q_k_v * head_bytes] * 2
    assert cache.get_seq_length() == 291


def test_the_device_cache_is_copied_cropped_and_rebatched_like_the_default():
    model, ids = tiny("llama"), prompts(padded=False)["input_ids"]
    results = []
    for original in (DeviceCache(), transformers.DynamicCache()):
        model(ids, past_key_values=original)
        cache = copy.deepcopy(original)
        cache.crop(-3)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([3, 0]))
        assert (cache.get_seq_length(), original.get_seq_length()) == (5, 8)
        results.append([model(ids[:, :2], past_key_values=each).logits for each in (cache, original)])
        original.reset()
        assert not isinstance(original, DeviceCache) or original.get_seq_length() == 0
    assert_logits_match(*map(torch.stack, results))


def test_the_device_cache_takes_a_dtype_and_a_capacity():
    model, ids = tiny("llama"), prompts(padded=False)["input_ids"]
    cache = DeviceCache(dtype="q8_0", capacity=8)
    assert 1e-5 < reference.relative_error(model(ids, past_key_values=cache).logits, model(ids).logits) < 0.1
    with pytest.raises(vkattn.InvalidArgumentError, match="capacity of 8"):
        model(ids[:, :1], past_key_values=cache)


@pytest.mark.parametrize(("name", "implementation"), [("llama", "sdpa"), ("deepseek_v3", "eager")])
def test_cached_tokens_that_a_model_reads_itself_are_right(name, implementation):
    model = using(tiny(name), implementation)
    with pytest.warns(RuntimeWarning, match="downloads them"):
        got = generate(model, prompts(), past_key_values=DeviceCache())
    assert_logits_match(torch.stack(got.logits), torch.stack(generate(model, prompts()).logits))


def test_a_users_layer_is_taken_at_its_word_beside_an_eager_function(monkeypatch):
    class OwnLayer(torch.nn.Module):
        is_causal = True

        def forward(self, q, k, v):
            return transformers.AttentionInterface()["vkattn"](self, q, k, v, None, layer_idx=3)[0].transpose(1, 2)

    eager = transformers.models.llama.modeling_llama.eager_attention_forward
    monkeypatch.setitem(globals(), "eager_attention_forward", eager)
    inputs = qkv(8, 8)
    assert_gives(OwnLayer()(*inputs), inputs, causal=True)
