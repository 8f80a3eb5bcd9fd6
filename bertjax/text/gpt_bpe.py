"""OpenAI GPT's tokenizer: BERT's pre-tokenization, then BPE with the end-of-word suffix </w>."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import tokenizers
from tokenizers import decoders, models

from bertjax.core.errors import ConfigError
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.wordpiece import WordPiece

END_OF_WORD_SUFFIX = "</w>"


class GptBpe(WordPiece):
    """Special tokens missing from the published vocabulary are appended to it."""

    kind = "word_end_bpe"

    def __init__(self, tokenizer_json: Mapping[str, Any]) -> None:
        """`tokenizer_json` is the content of tokenizer.json."""
        model = tokenizer_json["model"]
        self.merges: Any = [tuple(pair.split(" ") if isinstance(pair, str) else pair) for pair in model["merges"]]
        specials = SPECIAL_TOKENS | {"unk": model["unk_token"]}
        tokens: Sequence[str] = sorted(model["vocab"], key=model["vocab"].get)
        tokens = [*tokens, *(token for token in specials.values() if token not in model["vocab"])]
        super().__init__(tokens, cased=not tokenizer_json["normalizer"]["lowercase"], specials=specials)

    @staticmethod
    def matches_json(tokenizer_json: Mapping[str, Any]) -> bool:
        steps = [(tokenizer_json.get(step) or {}).get("type") for step in ("normalizer", "pre_tokenizer")]
        return (
            steps == ["BertNormalizer", "BertPreTokenizer"]
            and tokenizer_json["model"].get("end_of_word_suffix") == END_OF_WORD_SUFFIX
        )

    def mark_word_starts(self, ids: Sequence[int]) -> list[bool]:
        is_word_end = [
            self.tokens[index].endswith(END_OF_WORD_SUFFIX) or self.tokens[index] in self.specials.values()
            for index in ids
        ]
        return [True, *is_word_end][: len(ids)]

    def decode(self, ids: Iterable[int]) -> str:
        tokens = (self.tokens[index] for index in ids)
        return decoders.BPEDecoder(END_OF_WORD_SUFFIX).decode(
            [token + END_OF_WORD_SUFFIX * (token in self.specials.values()) for token in tokens]
        )

    def _add_words(self, words: list[str]) -> Self:
        raise ConfigError("Words cannot be added to GPT's vocabulary. Omit --add_words.")

    def _get_fingerprint_data(self) -> dict[str, Any]:
        return {"merges": self.merges}

    def _serialize_files(self) -> tuple[dict[str, str | bytes], dict[str, Any]]:
        return {"tokenizer.json": self._special_token_backend.to_str()}, {"tokenizer_class": "PreTrainedTokenizerFast"}

    def _build_backend(self, ids: dict[str, int], added: Mapping[str, Mapping[str, bool]]) -> tokenizers.Tokenizer:
        backend = super()._build_backend(ids, added)
        backend.model = models.BPE(
            ids, self.merges, unk_token=self.specials["unk"], end_of_word_suffix=END_OF_WORD_SUFFIX
        )
        backend.decoder = decoders.BPEDecoder(END_OF_WORD_SUFFIX)
        return backend
