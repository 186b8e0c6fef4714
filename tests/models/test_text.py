"""The file's tokenizer and chat template, and text out of a model."""

import pytest
from tiny_models import (
    CONTROL,
    VOCABULARY,
    byte_level_vocabulary,
    ids_of_bytes,
    sentencepiece_vocabulary,
    tokenizer_or_skip,
    write_model,
    write_speaker,
)

import vkattn

pytestmark = pytest.mark.once

BOS, EOS, START, END = range(len(CONTROL))
HELLO = VOCABULARY - 1


@pytest.fixture(autouse=True)
def _library():
    tokenizer_or_skip()


@pytest.fixture
def load(tmp_path):
    def written(**options):
        write_model(tmp_path / "model.gguf", **options)
        return vkattn.models.load(tmp_path / "model.gguf")

    return written


def test_text_and_its_ids(load):
    tokenizer = load().tokenizer
    assert tokenizer.encode("hello é<|im_end|>") == [HELLO, *ids_of_bytes(" é".encode()), END]
    assert tokenizer.decode([BOS, HELLO, *ids_of_bytes(" é".encode()), END]) == "hello é"
    assert tokenizer.encode("<|endoftext|>") == ids_of_bytes(b"<|endoftext|>")  # which this vocabulary lacks
    assert tokenizer.end_ids == {EOS, END}
    with pytest.raises(vkattn.InvalidArgumentError, match="not valid Unicode"):
        tokenizer.encode("\udcff")


def test_a_chat_has_one_start_token(load):
    tokenizer = load(metadata={"tokenizer.ggml.add_bos_token": True}).tokenizer
    assert tokenizer.encode("hello") == [BOS, HELLO]
    wanted = [BOS, START, *ids_of_bytes(b"user:"), HELLO, END, START]
    assert tokenizer.encode([{"role": "user", "content": "hello"}]) == wanted


def test_marked_tokens_outside_the_byte_alphabet_stay_whole(load):
    vocabulary = byte_level_vocabulary()
    vocabulary["tokenizer.ggml.tokens"][BOS], vocabulary["tokenizer.ggml.tokens"][START] = "<▁begin▁>", "<▁turn▁>"
    vocabulary["tokenizer.ggml.token_type"][START] = 4  # user-defined, and so it has a text
    template = {"tokenizer.chat_template": "{{ bos_token }}{{ messages[0].content }}<▁turn▁>"}
    tokenizer = load(vocabulary=vocabulary, metadata=template).tokenizer
    assert tokenizer.encode([{"role": "user", "content": "hello"}]) == [BOS, HELLO, START]
    assert tokenizer.decode([BOS, HELLO, START]) == "hello<▁turn▁>"


def test_sentencepiece_adds_no_space_if_the_file_says_so(load):
    tokenizer = load(vocabulary=sentencepiece_vocabulary() | {"tokenizer.ggml.add_space_prefix": False}).tokenizer
    a, space_a = VOCABULARY - 3, VOCABULARY - 2
    assert tokenizer.encode("a a") == [BOS, a, space_a]
    assert tokenizer.decode([space_a, a]) == " aa"


@pytest.mark.parametrize("pre", ["llama-bpe", "tekken"])
def test_llama_3_keeps_a_word_whole_that_no_merges_lead_to(load, pre):
    tokenizer = load(metadata={"tokenizer.ggml.pre": pre, "tokenizer.ggml.merges": ["h e"]}).tokenizer
    assert tokenizer.encode("hello") == [BOS, HELLO]


def test_smollm_parts_the_digits_first(load):
    """Otherwise the second space would go with the digit."""
    vocabulary = byte_level_vocabulary() | {"tokenizer.ggml.pre": "smollm", "tokenizer.ggml.merges": ["Ġ Ġ"]}
    vocabulary["tokenizer.ggml.tokens"][-1] = "ĠĠ"
    assert load(vocabulary=vocabulary).tokenizer.encode("  1") == [VOCABULARY - 1, *ids_of_bytes(b"1")]


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_a_sentencepiece_continuation_keeps_its_space(load, architecture):
    tokenizer = load(architecture=architecture, vocabulary=sentencepiece_vocabulary()).tokenizer
    a, space_a, b = range(VOCABULARY - 3, VOCABULARY)
    assert tokenizer.encode("ab a") == [BOS, space_a if architecture == "llama" else a, b, space_a]
    assert list(tokenizer.pieces([space_a, *ids_of_bytes("日é".encode()), space_a])) == [" a", "日", "é", " a"]


def test_pieces_are_whole_characters(load):
    """A byte that can be no character is replaced, and a character that the end cuts off is dropped."""
    ids = ids_of_bytes("a😀".encode() + b"\xffb" + "日".encode()[:2])
    assert list(load().tokenizer.pieces(ids)) == ["a", "😀", "\N{REPLACEMENT CHARACTER}b"]


def test_generate_and_stream_end_at_an_end_token(tmp_path):
    write_speaker(tmp_path / "model.gguf", "añ😀!")
    model = vkattn.models.load(tmp_path / "model.gguf")
    assert list(model.stream("a")) == ["ñ", "😀", "!"]
    assert model.generate("a", max_tokens=4) == "ñ"
    chat = [{"role": "user", "content": "hello"}]
    assert model.generate(["a", "😀", "!", chat, ids_of_bytes("ñ".encode())]) == ["ñ😀!", "!", "", "añ😀!", "😀!"]
    assert model.generate(["a"], max_tokens=0) == [""]
    with pytest.raises(vkattn.InvalidArgumentError, match="stream one"):
        model.stream(["a", "b"])


def test_faults_of_a_chat(load):
    model = load()
    with pytest.raises(vkattn.InvalidArgumentError, match="fails on these messages: no tools here"):
        model.generate([{"role": "tool", "content": "4"}])
    with pytest.raises(vkattn.InvalidArgumentError, match="a message that is not like"):
        model.generate([{"text": "hello"}])
    with pytest.raises(vkattn.UnsupportedError, match="no chat template"):
        load(metadata={"tokenizer.chat_template": None}).generate([{"role": "user", "content": "hello"}])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(vocabulary={}), "has no tokenizer"),
        (dict(metadata={"tokenizer.ggml.model": "rwkv"}), "be built.*rwkv"),
        (dict(metadata={"tokenizer.ggml.pre": "unheard-of"}), "pre-tokenizer 'unheard-of'"),
    ],
)
def test_ids_need_no_tokenizer(load, options, message):
    model = load(**options)
    assert len(list(model.tokens([5], 1))) == 1
    with pytest.raises(vkattn.UnsupportedError, match=message):
        model.generate("hello")


@pytest.mark.parametrize("version", ["5.17.0", "5.3.0.dev0", "4.57.1"])
def test_an_older_transformers_is_named(load, version, monkeypatch, tmp_path):
    monkeypatch.setenv("VKATTN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("transformers.__version__", version)
    model = load()
    assert len(list(model.tokens([5], 1))) == 1
    with pytest.raises(vkattn.UnsupportedError, match=f"needs Transformers 5.27 or later, but {version} is installed"):
        model.generate("hello")


def test_it_needs_no_pytorch_and_later_no_transformers(tmp_path, run_python):
    write_speaker(tmp_path / "model.gguf", "abc")
    program = f"""
        import sys
        sys.modules.update(dict.fromkeys(ABSENT))
        import vkattn
        model = vkattn.models.load({str(tmp_path / "model.gguf")!r})
        for prompt in ("a", [dict(role="user", content="hello")]):
            try:
                print(model.generate(prompt))
            except vkattn.UnsupportedError as error:
                print(error)
    """
    cache = dict(VKATTN_CACHE_DIR=str(tmp_path / "cache"))
    assert run_python(program.replace("ABSENT", "['torch']"), **cache) == "bc\nabc\n"
    later = run_python(program.replace("ABSENT", "['torch', 'transformers']"), **cache)
    assert later.startswith("bc\nvkattn.models needs transformers")
