"""A model gets eager's mask, and attention skips it only where that changes nothing."""

import pytest
from language_models import MARKS, prompts, shaders_ran, tiny_model, transformers_or_skip, using

import vkattn

pytestmark = MARKS


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    global torch, transformers
    torch, transformers, _ = transformers_or_skip()
    with torch.no_grad():
        yield


def assert_like_eager(model, run):
    """On every token, padding too."""
    with shaders_ran(at_least=2):
        got = run(using(model, "vkattn"))
    torch.testing.assert_close(got, run(using(model, "eager")), atol=1e-4, rtol=1e-4)


def test_a_model_may_trim_its_queries_and_its_mask():
    model = tiny_model("gemma4_text", layer_types=["sliding_attention", "full_attention"] * 2)
    assert_like_eager(model, lambda model: model(**prompts(padding=0), logits_to_keep=4).logits)


def test_a_decoder_that_its_config_makes_bidirectional():
    model = tiny_model("llama")
    model.config.is_causal = False
    for padding in (0, 3):
        assert_like_eager(model, lambda model, padding=padding: model(**prompts(padding=padding)).logits)


def test_no_mask_means_what_it_does_to_eager():
    model = tiny_model("qwen2")
    assert_like_eager(
        model, lambda model: model(prompts()["input_ids"], attention_mask={"full_attention": None}).logits
    )


def test_packed_sequences_do_not_see_each_other():
    inputs = dict(input_ids=prompts()["input_ids"], position_ids=torch.arange(12)[None] % 7, use_cache=False)
    for name in ("llama", "mistral"):
        assert_like_eager(tiny_model(name), lambda model: model(**inputs).logits)


@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss", "llama4_text"])
def test_any_padding(name):
    inputs = prompts(tokens=20, padding=4)
    inputs["attention_mask"][0, 7:15] = 0  # longer than a window
    model = tiny_model(name)
    assert_like_eager(model, lambda model: model(**inputs).logits)
    inputs["attention_mask"][1] = 0
    assert_like_eager(model, lambda model: model(**inputs).logits)


def test_a_mask_that_the_model_writes_into_is_applied_as_written():
    def hide_a_key(layer, arguments, keywords):
        keywords["attention_mask"][:, :, 2:, 1] = -torch.inf

    model = tiny_model("llama")
    plain = model(**prompts(padding=0)).logits
    model.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert not torch.allclose(model(**prompts(padding=0)).logits, plain, atol=1e-2)
    assert_like_eager(model, lambda model: model(**prompts(padding=0)).logits)


@pytest.mark.parametrize(
    ("name", "auto", "padding", "side"),
    [
        ("llama", "AutoModel", 0, "left"),
        ("llama", "AutoModel", 30, "left"),
        ("llama", "AutoModel", 30, "right"),
        ("mistral", "AutoModel", 30, "left"),
        ("bert", "AutoModel", 30, "right"),
        ("modernbert", "AutoModel", 30, "right"),
    ],
)
def test_common_masks_are_not_uploaded_whole(device, name, auto, padding, side):
    model, inputs = tiny_model(name, auto), prompts(200, padding, side)
    model(**inputs)  # self-tests upload too
    before = device.statistics().bytes_uploaded
    model(**inputs)
    config = model.config
    heads = config.num_attention_heads + 2 * getattr(config, "num_key_value_heads", config.num_attention_heads)
    per_layer = (device.statistics().bytes_uploaded - before) / config.num_hidden_layers
    assert 0 <= per_layer - 2 * 200 * heads * 16 * 4 <= (2048 if padding else 0)  # a dense mask has 80,000 elements


def test_a_causal_mask_takes_no_memory():
    config, tokens = tiny_model("llama").config, 1 << 20
    embeds = torch.zeros(1, 1, 1).expand(1, tokens, 1)
    mask = transformers.masking_utils.create_causal_mask(config, embeds, torch.ones(1, tokens), None)
    assert (mask.shape, mask.dtype) == ((1, 1, tokens, tokens), torch.float32)  # 4 TiB


def test_a_compiled_model_matches_eager():
    assert_like_eager(tiny_model("llama"), lambda model: torch.compile(model, backend="eager")(**prompts()).logits)


def test_an_export_is_refused():
    with pytest.raises(vkattn.UnsupportedError, match="cannot be traced"):
        torch.export.export(tiny_model("llama"), (), prompts() | dict(use_cache=False), strict=False)


@pytest.mark.parametrize("kernel", ["portable", "staged", "cross"])
def test_a_forced_route_takes_a_window_and_padding(kernel):
    vkattn.integrations.transformers.register(f"vkattn_{kernel}", kernel=kernel)
    model = tiny_model("mistral")
    got, want = (using(model, name)(**prompts()).logits for name in (f"vkattn_{kernel}", "eager"))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_a_bool_mask_that_an_architecture_makes_is_refused_or_hides_on_request():
    from tools.transformers_sweep import tiny

    kind = transformers.models.seamless_m4t_v2.modeling_seamless_m4t_v2.SeamlessM4Tv2SpeechEncoder
    model = tiny.randomize(tiny.build(kind, next(tiny.configs("seamless_m4t_v2")), "vkattn"))
    features = torch.randn(2, 12, model.config.feature_projection_input_dim)

    def run(implementation, padding):
        return using(model, implementation)(features, prompts(12, padding, "right")["attention_mask"])[0]

    torch.testing.assert_close(run("vkattn", 0), run("eager", 0), atol=1e-4, rtol=1e-4)
    assert not torch.allclose(run("sdpa", 5), run("eager", 5), atol=1e-3)
    with pytest.raises(vkattn.UnsupportedError, match="makes a bool mask"):
        run("vkattn", 5)
    vkattn.integrations.transformers.register("vkattn_hiding", bool_masks_hide=True)
    torch.testing.assert_close(run("vkattn_hiding", 5), run("sdpa", 5), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("way", ["argument", "forward", "by layer type", "compiled", "hook", "layer"])
def test_a_users_bool_mask_hides(way):
    model, ids = tiny_model("qwen2"), prompts(padding=0)["input_ids"]
    mask = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    want = using(model, "eager")(ids, attention_mask=torch.where(mask, 0.0, -torch.inf)).logits
    using(model, "vkattn")
    given = {"hook": None, "layer": None, "by layer type": {"full_attention": mask}}.get(way, mask)

    def with_mask(layer, arguments, keywords):
        return arguments, keywords | {"attention_mask": mask}

    class OwnLayer(type(model.model.layers[0].self_attn)):
        def forward(self, **keywords):
            return super().forward(**keywords | {"attention_mask": mask})

    for block in model.model.layers:
        if way == "hook":
            block.register_forward_pre_hook(with_mask, with_kwargs=True)
        elif way == "layer":
            block.self_attn.__class__ = OwnLayer
    call = torch.compile(model, backend="eager") if way == "compiled" else model.forward if way == "forward" else model
    with shaders_ran(at_least=2):
        torch.testing.assert_close(call(ids, attention_mask=given).logits, want, atol=1e-4, rtol=1e-4)


def test_a_table_of_attention_classes_is_refused_by_name():
    with pytest.raises(vkattn.UnsupportedError, match="GitSelfAttention layers compute attention themselves"):
        tiny_model("git")


def test_a_models_mask_can_be_given_to_vkattns_functions():
    x, real = torch.randn(2, 2, 12, 16), prompts(side="right")["attention_mask"]
    mask = transformers.masking_utils.create_causal_mask(tiny_model("llama").config, x[:, 0], real, None)
    want = vkattn.attention(x, x, x, causal=True, kv_lens=[12, 9], q_offset=0)
    torch.testing.assert_close(vkattn.scaled_dot_product_attention(x, x, x, mask), want)
