"""SentencePiece models, unigram or BPE. The library is needed only to encode."""

import functools
import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from bertjax.core.errors import ConfigError
from bertjax.core.files import read_json
from bertjax.text.base import ROBERTA_SPECIAL_TOKENS, SPECIAL_TOKENS, Encoding, Tokenizer, has_uppercase

MODEL_FILES = ("spiece.model", "sentencepiece.model", "sentencepiece.bpe.model", "tokenizer.model")
PIECES_FILE = "pieces.json"
WORD_START_MARKER = "▁"
# Concatenated protocol buffers merge. This one sets normalizer_spec.add_dummy_prefix = false.
_NO_LEADING_SPACE = b"\x1a\x02\x18\x00"
BLANK_PATTERN = re.compile(r"[^\S ]|[\x00-\x1f\ufeff\ufffd]")


def import_sentencepiece() -> ModuleType:
    try:
        import sentencepiece
    except ImportError:
        raise ConfigError("SentencePiece is not installed. Run `pip install 'bertjax[sentencepiece]'`.") from None
    return sentencepiece


def normalize_text(text: str, cased: bool) -> str:
    """Normalize one character to one, to preserve offsets. İ is the only letter whose lowercase form has two."""
    text = BLANK_PATTERN.sub(" ", text)
    return text if cased else text.replace("İ", "i").lower()


class SentencePiece(Tokenizer):
    """The vocabulary is the model's tokens, then any missing special tokens, then any added words.

    Args:
        model: The content of a .model file.
        tokens: The full vocabulary, indexed by id.
        cased: Preserve letter case.
        specials: The text of each special token, by role.
        reserved: The model's control symbols.
        words: Added words, which are matched before the model tokenizes the text.
    """

    kind = "sentencepiece"

    def __init__(
        self,
        model: bytes,
        tokens: Sequence[str],
        *,
        cased: bool,
        specials: Mapping[str, str],
        reserved: Sequence[str],
        words: Sequence[str] = (),
    ) -> None:
        self.model, self.reserved, self.words = model, list(reserved), list(words)
        super().__init__(tokens, cased=cased, specials=specials, reserved=reserved)

    @classmethod
    def from_model(cls, model: bytes, cased: bool | None = None) -> Self:
        processor = import_sentencepiece().SentencePieceProcessor(model_proto=model)
        tokens = processor.id_to_piece(list(range(len(processor))))
        specials = {
            role: ROBERTA_SPECIAL_TOKENS[role]
            if token not in tokens and ROBERTA_SPECIAL_TOKENS[role] in tokens
            else token
            for role, token in SPECIAL_TOKENS.items()
        } | {"unk": tokens[processor.unk_id()]}
        reserved = [token for index, token in enumerate(tokens) if processor.is_control(index)]
        tokens += [token for token in specials.values() if token not in tokens]
        cased = has_uppercase(tokens) if cased is None else cased
        return cls(model, tokens, cased=cased, specials=specials, reserved=reserved)

    @classmethod
    def from_file(cls, path: Path, *, is_from_bertjax: bool, cased: bool | None) -> Self:
        if is_from_bertjax:
            return cls(path.read_bytes(), cased=bool(cased), **read_json(path.with_name(PIECES_FILE)))
        return cls.from_model(path.read_bytes(), cased)

    def decode(self, ids: Iterable[int]) -> str:
        prefixed_specials = {
            token: f"{WORD_START_MARKER}{token}" for token in self.specials.values() if token != self.specials["unk"]
        }
        text = "".join(prefixed_specials.get(self.tokens[index], self.tokens[index]) for index in ids)
        text = re.sub(r"(<0x[0-9A-F]{2}>)+", _decode_byte_tokens, text)
        return text.replace(WORD_START_MARKER, " ").strip()

    def _encode_texts(self, texts: list[str], specials: bool) -> list[list[int]]:
        if self.words:
            return [encoding.ids for encoding in self._encode_with_offsets(texts, specials)]
        rows = self._processor.encode([normalize_text(text, self.cased) for text in texts], num_threads=1)
        rows = self._replace_special_ids(rows)
        for index, text in enumerate(texts if specials else ()):
            if self._special_pattern.search(text):
                rows[index] = [token_id for token_id, _ in self._iterate_tokens(text, specials)]
        return rows

    def _encode_with_offsets(self, texts: list[str], specials: bool) -> list[Encoding]:
        rows = [list(self._iterate_tokens(text, specials)) for text in texts]
        return [Encoding([index for index, _ in row], [span for _, span in row]) for row in rows]

    def _iterate_tokens(self, text: str, specials: bool) -> Iterator[tuple[int, tuple[int, int]]]:
        normalized_text = normalize_text(text, self.cased)
        matched_tokens = {
            match.span(): WORD_START_MARKER + match[0] for match in self._added_word_pattern.finditer(normalized_text)
        }
        if specials and not self.options.split_special_tokens:
            matched_tokens |= {match.span(): match[0] for match in self._special_pattern.finditer(text)}
        offset = 0
        for (start, end), token in sorted(matched_tokens.items()):
            if start >= offset:
                yield from self._iterate_model_tokens(normalized_text, offset, start)
                yield self.ids[token], (start, end)
                offset = end
        yield from self._iterate_model_tokens(normalized_text, offset, len(normalized_text))

    def _iterate_model_tokens(self, text: str, start: int, end: int) -> Iterator[tuple[int, tuple[int, int]]]:
        # What follows a matched token without a space, such as a comma, does not begin a word.
        processor = self._continuation_processor if start and text[start : start + 1] != " " else self._processor
        encoding = processor.encode(text[start:end], return_type="offset_mapping")
        for index, (token_start, token_end) in zip(
            self._replace_special_ids([encoding["ids"]])[0], encoding["offsets"], strict=True
        ):
            yield (
                index,
                (start + token_end - len(text[start + token_start : start + token_end].lstrip()), start + token_end),
            )

    def _is_word_start(self, token: str) -> bool:
        return token.startswith(WORD_START_MARKER)

    def _add_words(self, words: list[str]) -> Self:
        new_words = [
            word for word in dict.fromkeys(normalize_text(word, self.cased) for word in words) if word not in self.words
        ]
        tokens = self.tokens + [
            WORD_START_MARKER + word for word in new_words if WORD_START_MARKER + word not in self.ids
        ]
        return type(self)(
            self.model,
            tokens,
            cased=self.cased,
            specials=self.specials,
            reserved=self.reserved,
            words=self.words + new_words,
        )

    def _get_fingerprint_data(self) -> list[Any]:
        return [hashlib.sha256(self.model).hexdigest(), self.words]

    def _serialize_files(self) -> tuple[dict[str, str | bytes], dict[str, Any]]:
        return {
            MODEL_FILES[0]: self.model,
            PIECES_FILE: json.dumps(self._serialize_vocabulary(), ensure_ascii=False),
        }, {}

    def _serialize_vocabulary(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("tokens", "specials", "reserved", "words")}

    @functools.cached_property
    def _special_pattern(self) -> re.Pattern[str]:
        return re.compile(_make_alternation(self.specials.values()))

    @functools.cached_property
    def _added_word_pattern(self) -> re.Pattern[str]:
        return re.compile(rf"(?<!\w)(?:{_make_alternation(self.words) or '(?!)'})(?!\w)")

    @functools.cached_property
    def _processor(self) -> Any:
        return import_sentencepiece().SentencePieceProcessor(model_proto=self.model)

    @functools.cached_property
    def _continuation_processor(self) -> Any:
        return import_sentencepiece().SentencePieceProcessor(model_proto=self.model + _NO_LEADING_SPACE)


def _make_alternation(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(words, key=len, reverse=True)))


def _decode_byte_tokens(match: re.Match[str]) -> str:
    return bytes.fromhex(match[0].replace("<0x", "").replace(">", "")).decode(errors="replace")
