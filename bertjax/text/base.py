"""The base class of all tokenizers."""

import abc
import copy
import functools
import hashlib
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from tokenizers import processors

from bertjax.core.config import require
from bertjax.core.files import PathLike, write_atomically
from bertjax.text.input_options import InputOptions

VERSION = 1
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS = {"pad": "[PAD]", "unk": "[UNK]", "cls": "[CLS]", "sep": "[SEP]", "mask": "[MASK]"}
ROBERTA_SPECIAL_TOKENS = {"pad": "<pad>", "unk": "<unk>", "cls": "<s>", "sep": "</s>", "mask": "<mask>"}
_UNUSED_TOKEN_PATTERN = re.compile(r"\[unused\d+\]")
_SURROGATE_PATTERN = re.compile("[\ud800-\udfff]")


class Encoding(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # Each token's start and end, as character offsets in the original text.


class Tokenizer(abc.ABC):
    """Encodes text as token ids and decodes them. Create one with `load_tokenizer`.

    Attributes:
        tokens: The vocabulary, indexed by id.
        regular_ids: The ids that may replace a masked token: all except special tokens and [unusedN].
        is_word_start: Indexed by id, whether the token begins a word.
        options: How texts become a model's input sequence.
    """

    kind: str
    options = InputOptions()

    def __init__(
        self, tokens: Sequence[str], *, cased: bool, specials: Mapping[str, str], reserved: Iterable[str] = ()
    ) -> None:
        self.tokens = list(tokens)
        self.size = len(self.tokens)
        self.cased = cased
        self.specials = dict(specials)
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.pad_id, self.unk_id, self.cls_id, self.sep_id, self.mask_id = (
            self.ids[specials[role]] for role in SPECIAL_TOKENS
        )
        excluded = {*specials.values(), *reserved}
        regular_ids = [
            index
            for token, index in self.ids.items()
            if token not in excluded and not _UNUSED_TOKEN_PATTERN.fullmatch(token)
        ]
        self.regular_ids = np.array(sorted(regular_ids), np.int32)
        self.is_word_start = np.array([token in excluded or self._is_word_start(token) for token in self.tokens])

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the tokenization settings."""
        serialized = json.dumps(
            [self.kind, self.tokens, self.cased, self.specials, self._get_fingerprint_data()], sort_keys=True
        )
        return hashlib.sha256(serialized.encode()).hexdigest()[:32]

    def encode(self, texts: Iterable[str], *, specials: bool = False) -> list[list[int]]:
        """Each text's ids, without [CLS] or [SEP]. With `specials`, a typed [MASK] or [SEP] is that token.

        Other special tokens that a checkpoint adds, such as [E1], are matched either way.
        """
        return self._encode_texts(_to_text_list(texts), specials)

    def encode_with_offsets(self, texts: Iterable[str], *, specials: bool = False) -> list[Encoding]:
        """Like `encode`, with the character range that each token covers."""
        return self._encode_with_offsets(_to_text_list(texts), specials)

    def encode_labeled(self, texts: Iterable[str]) -> list[list[int]]:
        """Encode labeled text, the input of a task head."""
        return self._labeled_tokenizer.encode(texts, specials=not self.options.is_legacy)

    def encode_labeled_with_offsets(self, texts: Iterable[str]) -> list[Encoding]:
        return self._labeled_tokenizer.encode_with_offsets(texts, specials=not self.options.is_legacy)

    @property
    def _labeled_tokenizer(self) -> "Tokenizer":
        return self._splitting_copy if self.options.is_legacy else self

    @functools.cached_property
    def _splitting_copy(self) -> Self:
        return self.with_options(InputOptions(split_special_tokens=True))

    @functools.cached_property
    def splits_before_spaces(self) -> bool:
        """Whether splitting a text before a space leaves its ids unchanged."""
        joined_ids, first_ids, second_ids = self.encode(["a b. c d", "a b.", " c d"])
        return joined_ids == first_ids + second_ids

    @functools.cached_property
    def word_prefix(self) -> str:
        """The prefix that gives a word its mid-sentence ids: a space, unless the tokenizer already adds one."""
        joined_ids, first_ids, second_ids, space_prefixed_ids = self.encode(["a b", "a", "b", " b"])
        return "" if joined_ids == first_ids + second_ids and space_prefixed_ids != second_ids else " "

    def encode_flat(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The concatenated ids of `texts`, and the token count of each text."""
        return concatenate_ids(self.encode(texts))

    def mark_word_starts(self, ids: Sequence[int]) -> list[bool]:
        """For each token in `ids`, whether it begins a word."""
        return [index == 0 or bool(self.is_word_start[token_id]) for index, token_id in enumerate(ids)]

    def compute_word_boundaries(self) -> np.ndarray:
        """Indexed by id, whether the token terminates the preceding word."""
        # The comma in "New York," has no space before it, so it begins no word, but it does end one.
        return self.is_word_start | np.array([unicodedata.category(token[0])[0] == "P" for token in self.tokens])

    def with_options(self, options: InputOptions) -> Self:
        if options == self.options:
            return self
        tokenizer = copy.copy(self)  # Without the caches: see `__getstate__`.
        tokenizer.options = options
        return tokenizer

    def make_post_processor(self) -> processors.PostProcessor:
        return self.options.make_post_processor(
            (self.specials["cls"], self.cls_id), (self.specials["sep"], self.sep_id)
        )

    def with_words(self, words: Iterable[str]) -> Self:
        """A copy in which each of `words` is one token. New ids are appended, and existing ids are unchanged."""
        words = [word.strip() for word in _to_text_list(words) if word.strip()]
        for word in words:
            require(len(word.split()) == 1, f"Cannot add {word!r} to the vocabulary: give one word at a time.")
        word_ids = self.encode(words)
        return self._add_words(
            [word for word, ids in zip(words, word_ids, strict=True) if len(ids) > 1 or ids == [self.unk_id]]
        ).with_options(self.options)

    def save(self, directory: PathLike) -> None:
        """Write the files that `load_tokenizer` reads. The config is written last, to mark the directory complete."""
        path = Path(directory)
        path.mkdir(parents=True, exist_ok=True)
        files, settings = self._serialize_files()
        settings |= {f"{role}_token": token for role, token in self.specials.items()}
        settings |= self.options.make_settings() | {"do_lower_case": not self.cased, "bertjax_version": VERSION}
        for name, content in (
            files | {TOKENIZER_CONFIG_FILE: json.dumps(settings, indent=2, ensure_ascii=False)}
        ).items():
            write_atomically(path / name, content)

    def _replace_special_ids(self, rows: list[list[int]]) -> list[list[int]]:
        """Replace special ids by `unk_id`: a model with [SEP] as a user-defined symbol matches it in plain text."""
        special_ids = {self.pad_id, self.cls_id, self.sep_id, self.mask_id}
        return [
            row if special_ids.isdisjoint(row) else [self.unk_id if i in special_ids else i for i in row]
            for row in rows
        ]

    def __getstate__(self) -> dict[str, Any]:
        """Omit private attributes: they are caches, rebuilt on first use."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def __repr__(self) -> str:
        return f"<{self.kind} tokenizer, {self.size:,} pieces, {'cased' if self.cased else 'uncased'}>"

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Decode `ids` to text, including special tokens."""

    @abc.abstractmethod
    def _encode_texts(self, texts: list[str], specials: bool) -> list[list[int]]: ...

    @abc.abstractmethod
    def _encode_with_offsets(self, texts: list[str], specials: bool) -> list[Encoding]: ...

    @abc.abstractmethod
    def _is_word_start(self, token: str) -> bool: ...

    @abc.abstractmethod
    def _add_words(self, words: list[str]) -> Self: ...

    @abc.abstractmethod
    def _get_fingerprint_data(self) -> Any:
        """The remaining state that determines the ids, in JSON-serializable form."""

    @abc.abstractmethod
    def _serialize_files(self) -> tuple[dict[str, str | bytes], dict[str, Any]]:
        """The file contents by name, and the entries of tokenizer_config.json."""


def concatenate_ids(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The concatenation of `rows`, and the length of each row."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    return np.fromiter(itertools.chain.from_iterable(rows), np.int32, lengths.sum()), lengths


def replace_lone_surrogates(text: str) -> str:
    """Replace unpaired surrogates, valid in JSON but not in UTF-8, by U+FFFD. Offsets are preserved."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return _SURROGATE_PATTERN.sub("\ufffd", text)
    return text


def has_uppercase(tokens: Iterable[str]) -> bool:
    """Whether `tokens` contain uppercase letters, ignoring entries such as [CLS] and <0x0A>."""
    return any(token != token.lower() and not re.fullmatch(r"\[.+\]|<.+>", token) for token in tokens)


def _to_text_list(texts: Iterable[str]) -> list[str]:
    require(not isinstance(texts, str), "Give a list of strings, not one string.")
    return [replace_lone_surrogates(text) for text in texts]
