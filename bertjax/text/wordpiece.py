"""BERT's tokenizer, on the `tokenizers` library."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

from bertjax.text.base import SPECIAL_TOKENS, Encoding, Tokenizer
from bertjax.text.word_cache import WordCache

MAX_WORD_LENGTH = 100  # Characters; a longer word is one [UNK], as in transformers.
_ADDED_TOKEN_DEFAULTS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": True, "special": False}
_SPECIAL_FLAGS = _ADDED_TOKEN_DEFAULTS | {"normalized": False, "special": True}


class WordPiece(Tokenizer):
    """Greedy longest-match-first subword tokenization of each word.

    Args:
        tokens: The vocabulary, indexed by id.
        cased: Preserve letter case.
        strip_accents: Drop combining marks. By default an uncased vocabulary does, as BERT's does.
        split_chinese: Make each ideograph a word.
        max_word: The maximum word length, in characters.
        specials: The text of each special token, by role.
        added: Tokens that are matched before text is split into words, with the options of `tokenizers.AddedToken`.
    """

    kind = "wordpiece"

    def __init__(
        self,
        tokens: Sequence[str],
        *,
        cased: bool = False,
        strip_accents: bool | None = None,
        split_chinese: bool = True,
        max_word: int = MAX_WORD_LENGTH,
        specials: Mapping[str, str] = SPECIAL_TOKENS,
        added: Mapping[str, Mapping[str, Any]] | None = None,
    ) -> None:
        self.strip_accents = not cased if strip_accents is None else strip_accents
        self.split_chinese = split_chinese
        self.max_word = max_word
        flags = {
            token: {name: bool(options.get(name, default)) for name, default in _ADDED_TOKEN_DEFAULTS.items()}
            for token, options in (added or {}).items()
        }
        self.added = {token: flags[token] for token in flags if token not in specials.values()}
        self.special_flags = {token: flags.get(token, _SPECIAL_FLAGS) for token in specials.values()}
        reserved = [token for token, options in self.added.items() if options["special"]]
        super().__init__(tokens, cased=cased, specials=specials, reserved=reserved)

    def decode(self, ids: Iterable[int]) -> str:
        return decoders.WordPiece().decode([self.tokens[index] for index in ids])

    def compute_word_boundaries(self) -> np.ndarray:
        return self.is_word_start

    def can_match_as_subword(self, token: str, flags: Mapping[str, Any]) -> bool:
        """Whether the WordPiece model would find the added `token` in text where its `flags` do not match it."""
        is_always_matched = flags["normalized"] and not flags["single_word"] and not flags["special"]
        return token.startswith("##") or (not is_always_matched and split_words(self._normalizer, token) == [token])

    def serialize_json(self, vocabulary: dict[str, int], added: Mapping[str, Mapping[str, Any]]) -> str:
        """A tokenizer.json with these settings, whose WordPiece model has only `vocabulary`."""
        flags = {token: {name: entry[name] for name in _ADDED_TOKEN_DEFAULTS} for token, entry in added.items()}
        return self._build_backend(vocabulary, flags).to_str()

    def encode_flat(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        # A token that contains whitespace spans words, so per-word caching does not apply.
        if any(character.isspace() for token in self.added for character in token):
            return super().encode_flat(texts)
        return self._word_cache.encode_flat(texts)

    def _encode_texts(self, texts: list[str], specials: bool) -> list[list[int]]:
        backend = self._special_token_backend if specials else self._text_backend
        return [encoding.ids for encoding in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def _encode_with_offsets(self, texts: list[str], specials: bool) -> list[Encoding]:
        backend = self._special_token_backend if specials else self._text_backend
        return [
            Encoding(encoding.ids, encoding.offsets)
            for encoding in backend.encode_batch(texts, add_special_tokens=False)
        ]

    def _is_word_start(self, token: str) -> bool:
        return not token.startswith("##")

    def _add_words(self, words: list[str]) -> Self:
        normalizer = normalizers.BertNormalizer(True, False, self.strip_accents, not self.cased)
        new_words = [word for word in dict.fromkeys(map(normalizer.normalize_str, words)) if word not in self.ids]
        # Pre-tokenization splits words at punctuation and ideographs, so such words become added tokens.
        compound_words = [word for word in new_words if len(split_words(self._normalizer, word)) > 1]
        added = self.special_flags | self.added | {word: {"single_word": True} for word in compound_words}
        settings: dict[str, Any] = self._get_fingerprint_data() | {"added": added}
        return type(self)(self.tokens + new_words, cased=self.cased, specials=self.specials, **settings)

    def _get_fingerprint_data(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("strip_accents", "split_chinese", "max_word", "added")}

    def _serialize_files(self) -> tuple[dict[str, str | bytes], dict[str, Any]]:
        # BertTokenizer has a fixed template and stops at 100 characters; the general class follows tokenizer.json.
        template = self.options.separator_count, self.options.first_segment_separators
        is_bert = self.max_word == MAX_WORD_LENGTH and template == (1, 1)
        declared_tokens = {
            token: flags for token, flags in self.special_flags.items() if flags != _SPECIAL_FLAGS
        } | self.added
        settings = {
            "tokenizer_class": "BertTokenizer" if is_bert else "PreTrainedTokenizerFast",
            "strip_accents": self.strip_accents,
            "tokenize_chinese_chars": self.split_chinese,
            "added_tokens_decoder": {
                self.ids[token]: {"content": token} | flags for token, flags in declared_tokens.items()
            },
        }
        lines = "".join(f"{token}\n" for token in self.tokens)
        return {"tokenizer.json": self._special_token_backend.to_str(), "vocab.txt": lines}, settings

    @functools.cached_property
    def _word_cache(self) -> WordCache:
        return WordCache(self._encode_words)

    def _encode_words(self, words: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Encode 200 words per text, each followed by a marker, to amortize the library's per-text overhead."""
        texts = (" ".join(words[start : start + 200]) + " " for start in range(0, len(words), 200))
        # One text at a time, because the library's result takes a hundred bytes for each token.
        rows = (self._word_marker_backend.encode_batch_fast([text], add_special_tokens=False)[0].ids for text in texts)
        ids = np.fromiter(itertools.chain.from_iterable(rows), np.int32)
        return ids[ids != self.size], np.diff(np.flatnonzero(ids == self.size), prepend=-1) - 1

    @functools.cached_property
    def _word_marker_backend(self) -> tokenizers.Tokenizer:
        """Encodes a space as the marker id `self.size`."""
        added = {
            token: flags | {"lstrip": False, "rstrip": False} for token, flags in self._get_corpus_tokens().items()
        }
        return self._build_backend(self.ids | {" ": self.size}, added | {" ": {"normalized": False}})

    @functools.cached_property
    def _text_backend(self) -> tokenizers.Tokenizer:
        return self._build_backend(self.ids, self._get_corpus_tokens())

    @functools.cached_property
    def _special_token_backend(self) -> tokenizers.Tokenizer:
        backend = self._build_backend(self.ids, self.special_flags | self.added)
        backend.encode_special_tokens = self.options.split_special_tokens
        return backend

    @property
    def _normalizer(self) -> normalizers.Normalizer:
        return normalizers.BertNormalizer(True, self.split_chinese, self.strip_accents, not self.cased)

    def _get_corpus_tokens(self) -> dict[str, dict[str, bool]]:
        splits_special_tokens = self.options.split_special_tokens
        return {token: flags for token, flags in self.added.items() if not (splits_special_tokens and flags["special"])}

    def _build_backend(self, ids: dict[str, int], added: Mapping[str, Mapping[str, bool]]) -> tokenizers.Tokenizer:
        model = models.WordPiece(ids, unk_token=self.specials["unk"], max_input_chars_per_word=self.max_word)
        backend = tokenizers.Tokenizer(model)
        backend.normalizer = self._normalizer
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.post_processor = self.make_post_processor()
        backend.decoder = decoders.WordPiece()
        backend.add_tokens([tokenizers.AddedToken(token, **flags) for token, flags in added.items()])
        return backend


def split_words(normalizer: normalizers.Normalizer, text: str) -> list[str]:
    """BERT's pre-tokenization: normalize `text`, then split at whitespace, punctuation and ideographs."""
    return [word for word, _ in pre_tokenizers.BertPreTokenizer().pre_tokenize_str(normalizer.normalize_str(text))]
