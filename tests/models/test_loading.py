"""What a file may be, and the one line that each fault of a file gets before anything is uploaded."""

from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from tiny_models import FEED_FORWARD, VOCABULARY, WIDTH, random_tensors, tokenizer_or_skip, write_model

import vkattn
from vkattn import InvalidArgumentError, OutOfMemoryError, UnsupportedError
from vkattn.models import gguf_file, load

pytestmark = pytest.mark.once


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def assert_refused(path, error, message, **options):
    uploaded = vkattn.default_device().statistics().bytes_uploaded
    with pytest.raises(error, match=message) as raised:
        load(path, **options)
    assert "\n" not in str(raised.value)
    assert vkattn.default_device().statistics().bytes_uploaded == uploaded


@pytest.mark.parametrize(
    ("metadata", "error", "message"),
    [
        ({"{}.rope.scaling.type": "yarn"}, UnsupportedError, "RoPE scaling 'yarn'"),
        ({"{}.rope.scaling.attn_factor": 1.2}, UnsupportedError, "attention factor"),
        ({"{}.attention.causal": False}, UnsupportedError, "sets llama.attention.causal to False"),
        ({"{}.attention.sliding_window": 8}, UnsupportedError, "sets llama.attention.sliding_window to 8"),
        ({"{}.residual_scale": 0.25}, UnsupportedError, "sets llama.residual_scale to 0.25"),
        ({"{}.expert_count": 8}, UnsupportedError, "mixture of experts"),
        ({"{}.attention.head_count": [4, 4]}, UnsupportedError, "head_count per layer"),
        ({"{}.block_count": None}, InvalidArgumentError, "llama.block_count is missing"),
        ({"{}.embedding_length": "wide"}, InvalidArgumentError, "embedding_length is 'wide'"),
        ({"{}.block_count": 2**31}, InvalidArgumentError, "lacks the tensor 'blk.2.attn_q.weight'"),
        ({"{}.block_count": 1}, UnsupportedError, "'blk.1.attn_norm.weight', for which vkattn knows no use"),
        ({"{}.attention.head_count_kv": 3}, InvalidArgumentError, "3 KV heads do not divide"),
        ({"{}.rope.dimension_count": 34}, InvalidArgumentError, "cannot turn 34 channels"),
        ({"{}.feed_forward_length": 32}, InvalidArgumentError, r"'blk.0.ffn_gate.weight' has shape \(96, 64\)"),
    ],
)
def test_metadata_that_cannot_run(path, metadata, error, message):
    write_model(path, metadata=metadata)
    assert_refused(path, error, message)


def test_metadata_that_changes_nothing(path):
    write_model(path, metadata={"{}.attention.causal": True, "{}.logit_scale": 1.0, "{}.attention.sliding_window": 64})
    assert load(path).context == 64


def test_an_unknown_architecture(path):
    write_model(path, "mamba")
    assert_refused(path, UnsupportedError, "architecture 'mamba'; vkattn runs llama, qwen2, qwen3, gemma3")


def test_an_unknown_format(path):
    write_model(path, formats={"blk.1.ffn_down": "MXFP4"})
    assert_refused(path, UnsupportedError, "'blk.1.ffn_down.weight' in the format MXFP4")


def test_a_big_endian_file(path):
    write_model(path, endianess=gguf.GGUFEndian.BIG)
    assert_refused(path, UnsupportedError, "big-endian")


def test_what_is_no_gguf_file(path):
    assert_refused(path, InvalidArgumentError, "cannot be read: No such file")
    assert_refused(path.parent, InvalidArgumentError, "cannot be read")
    assert_refused(None, TypeError, "path is NoneType")
    for content in (b"", b"PK\3\4" * 10):
        path.write_bytes(content)
        assert_refused(path, InvalidArgumentError, "is not a GGUF file")


def test_a_file_cut_short_anywhere(path):
    write_model(path)
    whole = path.read_bytes()
    for size in [*range(4, 9000, 97), len(whole) // 2, len(whole) - 1]:
        path.write_bytes(whole[:size])
        assert_refused(path, InvalidArgumentError, "is truncated")


def test_a_damaged_header_raises_only_our_errors(path):
    write_model(path, tensors=random_tensors(layers=1))
    whole, header_bytes = path.read_bytes(), gguf.GGUFReader(path).data_offset
    refused = 0
    for position in range(4, header_bytes, 23):
        path.write_bytes(whole[:position] + b"\xff" + whole[position + 1 :])
        try:
            load(path)
        except vkattn.VkattnError:
            refused += 1
    assert refused > 50


def test_shards(path):
    write_model(path)
    wanted = load(path).logits([5, 6])
    write_model(path, split_max_tensors=8)
    shards = sorted(path.parent.glob("model-*-of-00003.gguf"))
    for shard in (shards[0], shards[2]):
        np.testing.assert_array_equal(load(shard).logits([5, 6]), wanted)
    shards[1].unlink()
    assert_refused(shards[0], InvalidArgumentError, "model-00002-of-00003.gguf is missing")
    assert_refused(shards[0].rename(path), InvalidArgumentError, "is one of 3 shards")


@pytest.mark.parametrize(("cache_dtype", "mib"), [("float32", "262,144"), ("q8_0", "81,920"), ("q4_0", "49,152")])
def test_a_model_too_large_for_the_device(path, monkeypatch, cache_dtype, mib):
    """A quantized row of 32 elements has 36 or 20 bytes, and is padded to 40 or 24."""
    write_model(path)
    small = SimpleNamespace(limits=SimpleNamespace(memory_bytes=2**33))
    monkeypatch.setattr(vkattn, "devices", lambda: {vkattn.default_device().index: small})
    options = dict(context=2**28, cache_dtype=cache_dtype)
    assert_refused(path, OutOfMemoryError, f"{mib} MiB for a cache.*smaller context", **options)


@pytest.mark.parametrize("options", [dict(context=0), dict(context="long"), dict(cache_dtype="int4")])
def test_bad_arguments(path, options):
    write_model(path)
    assert_refused(path, InvalidArgumentError, f"{next(iter(options))} is", **options)


def test_each_tensor_is_uploaded_once(path, device):
    """A tied table serves as the output layer too."""
    tensors = random_tensors(tied=True)
    write_model(path, tensors=tensors)
    before, told = device.statistics().bytes_uploaded, []
    model = load(path, progress=lambda *both: told.append(both))
    nbytes = sum(array.nbytes for array in tensors.values())
    assert device.statistics().bytes_uploaded - before == nbytes
    assert told == sorted(told) and told[-1] == (nbytes, nbytes)
    assert (model.architecture, model.context, model.vocabulary_size, model.device) == ("llama", 64, VOCABULARY, device)


def test_large_matrices_are_joined_in_pieces(path):
    """Copies of the feed-forward's units, whose outputs are divided among them, make the same model."""
    tensors, copies = random_tensors(layers=1), 200
    write_model(path, tensors=tensors)
    wanted = load(path).logits([5])
    for name in ("blk.0.ffn_gate.weight", "blk.0.ffn_up.weight"):
        tensors[name] = np.tile(tensors[name], (copies, 1))
    tensors["blk.0.ffn_down.weight"] = np.tile(tensors["blk.0.ffn_down.weight"], copies) / np.float32(copies)
    assert copies * FEED_FORWARD * WIDTH * 4 > 4 << 20
    write_model(path, tensors=tensors, metadata={"{}.feed_forward_length": copies * FEED_FORWARD})
    np.testing.assert_allclose(load(path).logits([5]), wanted, atol=5e-3)


def test_a_second_load_does_not_walk_the_vocabulary(path, monkeypatch):
    tokenizer_or_skip()
    write_model(path)
    wanted = load(path).tokenizer.encode("hello there")
    with monkeypatch.context() as patch:
        patch.setattr(gguf_file, "_LENGTH", None)  # by which each string of an array is found
        assert load(path).tokenizer.encode("hello there") == wanted
    write_model(path, metadata={"tokenizer.ggml.merges": ["h e"]})
    assert len(load(path).tokenizer.encode("hello there")) == len(wanted) + 3
