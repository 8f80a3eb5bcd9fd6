"""Runs a `tokenizer.json` unmodified, for BERT models that use another model family's tokenizer."""

import functools
import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, Self

import tokenizers

from bertjax.core.errors import ConfigError
from bertjax.text.base import Encoding, Tokenizer, has_uppercase
from bertjax.text.input_options import InputOptions


class HfTokenizer(Tokenizer):
    """The tokenization pipeline that a tokenizer.json defines.

    Args:
        content: The text of a tokenizer.json.
        specials: The text of each special token, by role.
        options: How texts become a model's input sequence.
    """

    kind = "tokenizer.json"

    def __init__(self, content: str, specials: Mapping[str, str], options: InputOptions) -> None:
        self.content, self.specials, self.options = content, dict(specials), options
        backend = self._matching_backend
        tokens = [backend.id_to_token(index) or f"[unused{index}]" for index in range(backend.get_vocab_size())]
        added = backend.get_added_tokens_decoder().values()
        reserved = [token.content for token in added if token.special]
        self.has_extra_specials = not {*reserved} <= {*specials.values()}
        self.has_tokens_across_spaces = any(token.rstrip or " " in token.content.lstrip() for token in added)
        self.continuation_prefix = getattr(backend.model, "continuing_subword_prefix", None)
        super().__init__(tokens, cased=has_uppercase(tokens), specials=specials, reserved=reserved)

    @functools.cached_property
    def splits_before_spaces(self) -> bool:
        return not self.has_tokens_across_spaces and super().splits_before_spaces

    def decode(self, ids: Iterable[int]) -> str:
        return self._matching_backend.decode(list(ids), skip_special_tokens=False).strip()

    def _encode_texts(self, texts: list[str], specials: bool) -> list[list[int]]:
        backend = self._special_token_backend if specials else self._text_backend
        rows = [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return rows if specials else self._replace_special_ids(rows)

    def _encode_with_offsets(self, texts: list[str], specials: bool) -> list[Encoding]:
        encodings = (self._special_token_backend if specials else self._text_backend).encode_batch(
            texts, add_special_tokens=False
        )
        rows = [encoding.ids for encoding in encodings]
        # A word-initial token's offsets include the preceding space, so strip it.
        spans = (
            [(end - len(text[start:end].lstrip()), end) for start, end in encoding.offsets]
            for text, encoding in zip(texts, encodings, strict=True)
        )
        return list(map(Encoding, rows if specials else self._replace_special_ids(rows), spans))

    def _is_word_start(self, token: str) -> bool:
        return (
            not token.startswith(self.continuation_prefix) if self.continuation_prefix else token.startswith(("▁", "Ġ"))
        )

    def _add_words(self, words: list[str]) -> Self:
        if words:
            raise ConfigError(
                "Words can be added to WordPiece and SentencePiece vocabularies only. Omit the added words."
            )
        return self

    def _get_fingerprint_data(self) -> str:
        return hashlib.sha256(self.content.encode()).hexdigest()

    def _serialize_files(self) -> tuple[dict[str, str | bytes], dict[str, Any]]:
        return {"tokenizer.json": self.content}, {"tokenizer_class": "PreTrainedTokenizerFast"}

    @functools.cached_property
    def _matching_backend(self) -> tokenizers.Tokenizer:
        """Matches every special token."""
        return self._make_backend(self.content, splits_special_tokens=False)

    @functools.cached_property
    def _splitting_backend(self) -> tokenizers.Tokenizer:
        """Matches no special token."""
        return self._make_backend(self.content, splits_special_tokens=True)

    @property
    def _special_token_backend(self) -> tokenizers.Tokenizer:
        return self._splitting_backend if self.options.split_special_tokens else self._matching_backend

    @functools.cached_property
    def _text_backend(self) -> tokenizers.Tokenizer:
        """Matches the special tokens that have no role."""
        if self.options.split_special_tokens or not self.has_extra_specials:
            return self._splitting_backend
        content = json.loads(self.content)
        for entry in content.get("added_tokens", []):
            entry["special"] = entry["content"] in self.specials.values()
        return self._make_backend(json.dumps(content), splits_special_tokens=True)

    def _make_backend(self, content: str, *, splits_special_tokens: bool) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_buffer(content.encode())
        added = {token.content for token in backend.get_added_tokens_decoder().values()}
        backend.add_special_tokens([token for token in self.specials.values() if token not in added])
        backend.encode_special_tokens = splits_special_tokens
        backend.no_padding()
        backend.no_truncation()
        return backend
