"""Packed sequences run with no mask, and each gives what it gives alone."""

from types import SimpleNamespace
from unittest import mock

import pytest
from language_models import MARKS, tiny_model, transformers_or_skip, using

import vkattn
from vkattn import reference

pytestmark = MARKS

LENGTHS = (9, 1, 14, 3)


@pytest.fixture(autouse=True, scope="module")
def _libraries():
    global torch, transformers, DeviceCache
    torch, transformers, DeviceCache = transformers_or_skip()
    with torch.no_grad():
        yield


@pytest.fixture
def varlen():
    with mock.patch("vkattn.integrations.transformers._packed.attention_varlen", wraps=vkattn.attention_varlen) as spy:
        yield spy


def flattened(with_starts):
    ids = torch.randint(3, 60, (sum(LENGTHS),), generator=torch.Generator().manual_seed(0)).split(LENGTHS)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=with_starts)
    batch = collate([{"input_ids": each.tolist()} for each in ids])
    return ids, {name: value for name, value in batch.items() if name != "labels"}


def assert_as_alone(model, ids, got):
    want = torch.cat([using(model, "eager")(each[None])[0] for each in ids], dim=1)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
@pytest.mark.parametrize(("with_starts", "use_cache"), [(False, False), (True, False), (True, True)])
def test_a_decoder(varlen, name, with_starts, use_cache):
    model, (ids, batch) = tiny_model(name), flattened(with_starts)
    got = model(**batch, use_cache=use_cache).logits
    if with_starts or eager_keeps_apart(model, ids, batch):
        assert_as_alone(model, ids, got)
        assert varlen.call_count == model.config.num_hidden_layers
    else:  # gpt_oss in Transformers 5.17, whose masks are made without position_ids
        torch.testing.assert_close(got, using(model, "eager")(**batch, use_cache=False).logits, atol=1e-4, rtol=1e-4)


def eager_keeps_apart(model, ids, batch):
    eager = using(model, "eager")
    last = eager(**batch, use_cache=False).logits[:, -len(ids[-1]) :]
    return torch.allclose(last, eager(ids[-1][None]).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_an_encoder(varlen, name):
    model, (ids, batch) = tiny_model(name, "AutoModel"), flattened(True)
    assert_as_alone(model, ids, model(**batch)[0])
    assert varlen.call_count == model.config.num_hidden_layers


@pytest.mark.parametrize("with_starts", [False, True])
def test_what_varlen_cannot_take_runs_under_a_mask(varlen, with_starts):
    model, (ids, batch) = tiny_model("mistral"), flattened(with_starts)
    vkattn.integrations.transformers.register("vkattn_staged", kernel="staged")
    assert_as_alone(model, ids, using(model, "vkattn_staged")(**batch, use_cache=with_starts).logits)
    if with_starts:
        assert_as_alone(model, ids, using(model, "vkattn")(**batch, past_key_values=DeviceCache()).logits)
        causal = torch.full((sum(LENGTHS),) * 2, -torch.inf).triu(1)[None, None]
        assert_as_alone(tiny_model("llama"), ids, tiny_model("llama")(**batch, attention_mask=causal).logits)
    assert not varlen.called


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (False, None), (True, 3), (False, 3)])
def test_a_layer_that_passes_only_flash_attns_arguments(varlen, causal, window, biased):
    q, (k, v) = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 2, 9, 8)
    q_starts, k_starts = torch.tensor([[0, 2, 6, 6, 12], [0, 6, 9, 11, 18]], dtype=torch.int32)
    keywords = dict(cu_seq_lens_q=q_starts, cu_seq_lens_k=k_starts, max_length_q=6, max_length_k=7)
    keywords |= dict(sliding_window=window, position_bias=torch.zeros(1, 4, 6, 9) if biased else None)
    attend = transformers.AttentionInterface()["vkattn"]
    out, _ = attend(SimpleNamespace(is_causal=causal), q, k, v, None, **keywords)
    qs, ks, vs = (
        x.transpose(1, 2).flatten(0, 1)[None].split(starts.diff().tolist(), dim=1)
        for x, starts in ((q, q_starts), (k, k_starts), (v, k_starts))
    )
    options = dict(causal=causal, window=window and (window - 1, window - 1), layout="bshd")
    want = [torch.from_numpy(reference.attention(*each, **options)) for each in zip(qs, ks, vs, strict=True)]
    torch.testing.assert_close(out.double(), torch.cat(want, dim=1).view(2, 6, 4, 8), atol=1e-5, rtol=0)
    assert varlen.called != biased
    with pytest.raises(vkattn.UnsupportedError, match="cu_seq_lens_q"):
        attend(SimpleNamespace(), q, k, v, None, **keywords | dict(cu_seq_lens_k=k_starts.flip(0)))


def test_a_mask_that_only_resembles_packing_stays_a_mask():
    from vkattn.integrations.transformers._packed import found_in

    own = torch.tensor([[0, 0, 0, 1, 1, 1], [0, 0, 1, 1, 1, 1]])
    visible = (own[:, None, :, None] == own[:, None, None, :]).tril()
    assert found_in(visible, None).q_starts.tolist() == [0, 3, 6, 8, 12]
    for query, key in ((5, 0), (5, 2), (2, 3), (0, 0)):
        changed = visible.clone()
        changed[1, 0, query, key] ^= True
        assert found_in(changed, None) is None
