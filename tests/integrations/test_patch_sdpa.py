"""`patch_sdpa()` reaches PyTorch's attention wherever it is called from."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from compiled_models import assert_same, fresh_dynamo, kernels_of, torch  # noqa: F401

import vkattn
from vkattn.integrations.torch import patch_sdpa

pytestmark = pytest.mark.once
nn = torch.nn
imported_earlier = nn.functional.scaled_dot_product_attention


def assert_patched(call, attentions=1):
    results = []
    with patch_sdpa():
        assert len(kernels_of(lambda: results.append(call()))) == attentions
    assert kernels_of(lambda: results.append(call())) == []
    assert_same(*results)


def test_the_function_under_any_name():
    q, k, v = torch.randn(3, 2, 2, 12, 16)
    assert_patched(lambda: nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert_patched(lambda: imported_earlier(query=q, key=k, value=v, scale=0.5))


def test_layers_leave_their_fast_paths():
    x, padding = torch.randn(2, 12, 32), torch.arange(12) >= torch.tensor([[12], [7]])
    attention = nn.MultiheadAttention(32, 2, batch_first=True).eval()
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True).eval()
    encoder = nn.TransformerEncoder(layer, 2).eval()
    assert_patched(lambda: attention(x, x, x, need_weights=False))
    assert_patched(lambda: layer(x, src_key_padding_mask=padding))
    assert_patched(lambda: encoder(x, src_key_padding_mask=padding)[~padding], attentions=2)


def test_a_layer_that_returns_its_weights_says_that_it_stays_on_the_cpu():
    attention, x = nn.MultiheadAttention(32, 2).eval(), torch.randn(12, 2, 32)
    with pytest.warns(RuntimeWarning, match="need_weights=False"):
        assert_patched(lambda: attention(x, x, x), attentions=0)


def test_it_nests_ends_at_an_error_and_leaves_other_threads_alone():
    q = torch.randn(2, 2, 12, 16)
    with pytest.raises(vkattn.UnsupportedError, match="dropout_p"), patch_sdpa():
        with patch_sdpa(), ThreadPoolExecutor(1) as other:
            assert len(kernels_of(lambda: imported_earlier(q, q, q))) == 1
            assert other.submit(kernels_of, lambda: imported_earlier(q, q, q)).result() == []
        imported_earlier(q, q, q, dropout_p=0.5)
    assert kernels_of(lambda: imported_earlier(q, q, q)) == []
