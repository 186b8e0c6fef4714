"""What the tests of the Transformers integration share."""

import contextlib
import functools
import os

import pytest

import vkattn
from vkattn.ops.attention.plan.routes import FUSED_ROUTES

MARKS = [
    pytest.mark.once,
    pytest.mark.filterwarnings("error:the keys or values in a DeviceCache"),
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # older releases have no other name
]


def transformers_or_skip():
    libraries = pytest.importorskip("torch"), pytest.importorskip("transformers")
    vkattn.integrations.transformers.register()
    return *libraries, vkattn.integrations.transformers.DeviceCache


@functools.cache
def _download_error(name):
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download(name, "model.safetensors")
    except Exception as error:
        return error
    return None


def available(name):
    """`name`, once that model's weights are downloaded. Without them, the test is skipped, or in CI fails."""
    if error := _download_error(name):
        give_up = pytest.fail if os.environ.get("CI", "").lower() in ("true", "1") else pytest.skip
        give_up(f"{name} cannot be downloaded: {type(error).__name__}")
    return name


def using(model, implementation):
    model.set_attn_implementation(implementation)
    return model


@contextlib.contextmanager
def shaders_ran(at_least):
    with vkattn.default_device().profile() as profile:
        yield
    assert sum(record.kernel.startswith(FUSED_ROUTES) for record in profile.records) >= at_least


def generate(model, inputs, max_new_tokens=4, **options):
    options |= dict(do_sample=False, return_dict_in_generate=True, output_logits=True)
    return model.generate(**inputs, max_new_tokens=max_new_tokens, **options)


def assert_logits_match(got, want, inputs=None):
    """Within 1e-3. What a padding token gets differs among PyTorch's own implementations, but must be finite."""
    assert got.shape == want.shape and got.isfinite().all()
    real = ... if inputs is None else inputs["attention_mask"].bool()
    assert (got - want)[real].abs().max() <= 1e-3


def tiny_model(model_type, auto="AutoModelForCausalLM", **overrides):
    """The sweep's instance of that architecture, on vkattn."""
    import transformers

    from tools.transformers_sweep import tiny

    config = next(tiny.configs(model_type, is_decoder=auto == "AutoModelForCausalLM", **overrides))
    return tiny.randomize(getattr(transformers, auto).from_config(config, attn_implementation="vkattn").eval())


def prompts(tokens=12, padding=3, side="left"):
    """Two, of which the second is padded."""
    import torch

    ids = torch.randint(3, 60, (2, tokens), generator=torch.Generator().manual_seed(1))
    ids[1, slice(padding) if side == "left" else slice(tokens - padding, None)] = 0
    return dict(input_ids=ids, attention_mask=(ids != 0).long())
