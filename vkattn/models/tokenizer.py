"""Text to token ids and back, by the file's own vocabulary and chat template.

Transformers turns the metadata into a tokenizer of the `tokenizers` library, which is kept on disk. So later loads need
neither the vocabulary nor, for plain text, Transformers. Nothing here needs PyTorch.
"""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import vkattn
from vkattn.errors import InvalidArgumentError, UnsupportedError
from vkattn.models.gguf_file import GGUFFile, StoredArray
from vkattn.models.libraries import library
from vkattn.runtime import disk_cache

Messages = Sequence[Mapping[str, Any]]

_PREFIX = "tokenizer.ggml."
# Values of `pre`: those that keep whole words and start with a token, as Llama 3 does, and those that split as GPT-2.
_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "midm-2.0", "tekken")
_GPT2 = (None, "default", "gpt-2", "smollm")
_CONTROL, _USER_DEFINED = 3, 4  # values of `token_type`
# A file gives one id for the end of text, and often none for the end of a turn.
_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>")
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


class Tokenizer:
    """`end_ids` are the tokens that end a text or a turn, and `chat_template` is the file's, or None."""

    def __init__(self, file: GGUFFile) -> None:
        self._path = file.path
        self._fields = {
            key.removeprefix(_PREFIX): value for key, value in file.metadata.items() if key.startswith(_PREFIX)
        }
        if not isinstance(self._fields.get("tokens"), StoredArray):
            raise UnsupportedError(f"{file.path} has no tokenizer, so it takes and gives only ids: use Model.tokens")
        self._backend = self._load(file.metadata["general.architecture"])
        template = file.metadata.get("tokenizer.chat_template")
        self.chat_template = template if isinstance(template, str) else None
        self._bos, self._eos = self._special("bos"), self._special("eos")
        by_default = self._fields.get("model") == "llama" or self._fields.get("pre") in _LLAMA3
        self._start = [self._bos] if self._bos is not None and self._fields.get("add_bos_token", by_default) else []
        added = self._backend.get_added_tokens_decoder()
        named = [id for id, token in added.items() if token.content in _END_TOKENS]
        self.end_ids = frozenset(
            id for id in (self._eos, self._special("eot"), self._special("eom"), *named) if id is not None
        )
        # SentencePiece drops the space that a text starts with, so a continuation is decoded behind this.
        self._anchor: list[int] = self._backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(self._backend.decode(self._anchor))

    def encode(self, prompt: str | Messages) -> list[int]:
        """The ids of a text, or of chat messages up to where the assistant's answer begins."""
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"prompt is not valid Unicode at character {error.start}") from None
        ids: list[int] = self._backend.encode(text, add_special_tokens=False).ids
        return ids if ids[:1] == self._start else self._start + ids

    def decode(self, ids: Iterable[int]) -> str:
        """The text that `ids` add to a prompt. Control tokens have none."""
        return "".join(self.pieces(ids))

    def pieces(self, ids: Iterable[int]) -> Iterator[str]:
        """As `decode`, as the ids come. The bytes of a character wait for its last."""
        pending, text = [], ""
        for id in ids:
            pending.append(id)
            text = self._backend.decode(self._anchor + pending)[self._anchor_length :]
            if not text.endswith(_INCOMPLETE):
                if text:
                    yield text
                pending, text = [], ""
        if whole := text.rstrip(_INCOMPLETE):
            yield whole

    def _special(self, name: str) -> int | None:
        id = self._fields.get(f"{name}_token_id")
        return id if isinstance(id, int) and 0 <= id < self._fields["tokens"].length else None

    def _render(self, messages: Messages) -> str:
        if self.chat_template is None:
            raise UnsupportedError(f"{self._path} has no chat template; pass the prompt as text")
        if not all(isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in messages):
            raise InvalidArgumentError('prompt has a message that is not like {"role": "user", "content": "Hello"}')
        render = library("transformers.utils.chat_template_utils").render_jinja_template
        library("jinja2")  # if it is missing, this says so, where `render` would seem to fail on the messages
        tokens = {"bos_token": self._bos, "eos_token": self._eos}
        names = {name: "" if id is None else self._backend.id_to_token(id) for name, id in tokens.items()}
        try:
            texts, _ = render([list(messages)], chat_template=self.chat_template, add_generation_prompt=True, **names)
        except Exception as error:  # a template is a program, and may raise anything
            raise InvalidArgumentError(f"the chat template of {self._path} fails on these messages: {error}") from None
        return str(texts[0])

    def _load(self, architecture: str) -> Any:
        """Files with one vocabulary, such as the quantizations of a model, share what is kept."""
        tokenizers = library("tokenizers")
        try:
            converter = importlib.metadata.version("transformers")
        except importlib.metadata.PackageNotFoundError:
            converter = None
        digest = hashlib.sha256(repr((architecture, vkattn.__version__, tokenizers.__version__, converter)).encode())
        for key, value in sorted(self._fields.items()):
            digest.update(f"{key}={value!r}".encode())
            if isinstance(value, StoredArray):
                digest.update(value.data)
        kept = disk_cache.folder() / "models" / f"{digest.hexdigest()[:32]}.tokenizer"
        if (stored := disk_cache.read_checked(kept, digest.digest())) is not None:
            return tokenizers.Tokenizer.from_buffer(stored)
        converted = self._convert(architecture)
        disk_cache.write_checked(kept, digest.digest(), converted)
        return tokenizers.Tokenizer.from_buffer(converted)

    def _convert(self, architecture: str) -> bytes:
        """The tokenizer as `tokenizers` stores it."""
        conversion = library("transformers.integrations.gguf")
        names = {
            key.removeprefix("ggml."): name for key, name in conversion.GGUF_TOKENIZER_MAPPING["tokenizer"].items()
        }
        fields = {
            names[key]: value.tolist() if isinstance(value, StoredArray) else value
            for key, value in self._fields.items()
            if key in names
        }
        try:
            backend, _ = conversion.convert_gguf_tokenizer(architecture, fields)
        except Exception as error:  # `tokenizers` raises the base class
            raise UnsupportedError(f"the tokenizer of {self._path} cannot be built: {error}") from None
        stored = json.loads(backend.to_str())
        # Transformers adds its classes' usual special tokens, even to a vocabulary that lacks them.
        stored["added_tokens"] = [token for token in stored["added_tokens"] if token["id"] < len(fields["tokens"])]
        if self._fields.get("pre") in _LLAMA3:
            stored["model"]["ignore_merges"] = True  # a word that is a token stays whole, even if no merges lead to it
        if self._fields.get("pre") == "smollm":  # it parts the digits before it splits as GPT-2 does
            steps = [{"type": "Digits", "individual_digits": True}, stored["pre_tokenizer"]]
            stored["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
        if self._fields.get("model") == "gpt2":
            self._check_split()
            _add_marked_tokens(stored, fields["tokens"], fields.get("token_type", ()))
        elif self._fields.get("add_space_prefix") is False and "prepend_scheme" in (stored["pre_tokenizer"] or ()):
            stored["pre_tokenizer"]["prepend_scheme"] = "never"
        return json.dumps(stored, ensure_ascii=False).encode()

    def _check_split(self) -> None:
        """Transformers splits as GPT-2 does wherever it does not know the file's way, which gives other ids."""
        known = library("transformers.integrations.gguf.gguf_tokenizer_mapping").GGUF_PRE_TOKENIZER_SPLITS
        if (pre := self._fields.get("pre")) not in (*_GPT2, *known):
            raise UnsupportedError(
                f"{self._path} has the pre-tokenizer {pre!r}, which Transformers lacks; pass ids to Model.tokens"
            )


def _add_marked_tokens(stored: dict[str, Any], tokens: Sequence[str], types: Sequence[int]) -> None:
    """Transformers leaves out those that the byte alphabet cannot spell, such as DeepSeek's turn markers."""
    vocabulary = stored["model"]["vocab"]
    plain = dict(single_word=False, lstrip=False, rstrip=False, normalized=False)
    for id, (token, kind) in enumerate(zip(tokens, types, strict=False)):
        if kind in (_CONTROL, _USER_DEFINED) and token not in vocabulary:
            vocabulary[token] = id
            stored["added_tokens"].append({"id": id, "content": token, "special": kind == _CONTROL, **plain})
