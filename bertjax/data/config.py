"""Configs for building pre-training rows from a token store."""

import math
from dataclasses import dataclass
from typing import Literal

from bertjax.core.config import require

MAX_ROW_LENGTH = 1 << 16


@dataclass(frozen=True, kw_only=True)
class MaskingConfig:
    # Masking granularity: single tokens, whole words, word spans, annotated phrases or entities.
    unit: Literal["token", "word", "span", "phrase", "entity"] = "token"
    rate: float = 0.15  # Mask rate: the fraction of each sequence's tokens selected as masked language model targets.
    mask_share: float = 0.8  # Fraction of the MLM targets that are replaced with [MASK].
    # Fraction of the MLM targets replaced with a random token. Targets neither masked nor replaced stay unchanged.
    random_share: float = 0.1
    span_words: float = 5.0  # Mean of the geometric span length in words, for span masking (SpanBERT's p = 0.2).
    max_span_words: int = 10  # Maximum span length in words, for span masking.
    # Fraction of the MLM targets selected first from annotated spans, for phrase and entity masking.
    annotated_share: float = 0.5

    def __post_init__(self) -> None:
        units = ("token", "word", "span", "phrase", "entity")
        require(self.unit in units, f"task.masking.unit={self.unit} is not known. Choose from: {', '.join(units)}.")
        require(0 < self.rate <= 1, f"task.masking.rate={self.rate} must be above 0 and at most 1, such as 0.15.")
        for name in ("mask_share", "random_share", "annotated_share"):
            require(0 <= getattr(self, name) <= 1, f"task.masking.{name}={getattr(self, name)} must be from 0 to 1.")
        require(
            self.mask_share + self.random_share <= 1 + 1e-9,
            f"task.masking.mask_share={self.mask_share} and task.masking.random_share={self.random_share} add up to "
            "more than 1. Lower one of them; the remainder is the fraction of targets left unchanged.",
        )
        for name in ("span_words", "max_span_words"):
            require(getattr(self, name) >= 1, f"task.masking.{name}={getattr(self, name)} must be at least 1.")

    @property
    def annotation_type(self) -> str | None:
        """The type of annotated spans that `unit` requires in a store, if any."""
        return {"phrase": "phrases", "entity": "entities"}.get(self.unit)

    @property
    def unchanged_fraction(self) -> float:
        return max(0.0, 1 - (self.mask_share + self.random_share))


@dataclass(frozen=True, kw_only=True)
class RowsConfig:
    max_length: int = 128  # Maximum sequence length in tokens, and the length of each packed row.
    # Sentence-pair objective: next sentence prediction ("nsp"), sentence order prediction ("sop") or "none".
    pairs: Literal["nsp", "sop", "none"] = "nsp"
    # Fraction of sequences randomly shortened, to reduce the length mismatch with fine-tuning.
    short_share: float = 0.1
    # Maximum number of sequences packed into a row. None means max_length // 32, and at least 4.
    sequences_per_row: int | None = None
    masking: MaskingConfig = MaskingConfig()  # How masked language model targets are selected and corrupted.

    def __post_init__(self) -> None:
        require(
            8 <= self.max_length <= MAX_ROW_LENGTH, f"task.max_length={self.max_length} must be 8 to {MAX_ROW_LENGTH}."
        )
        require(self.pairs in ("nsp", "sop", "none"), f"task.pairs={self.pairs} must be nsp, sop or none.")
        require(0 <= self.short_share <= 1, f"task.short_share={self.short_share} must be from 0 to 1.")
        require(
            self.sequences_per_row is None or 2 <= self.sequences_per_row <= self.max_length // 3,
            f"task.sequences_per_row={self.sequences_per_row} must be from 2 to {self.max_length // 3} when "
            f"task.max_length={self.max_length}, or none.",
        )

    @property
    def segment_count(self) -> int:
        return 1 if self.pairs == "none" else 2

    @property
    def special_token_count(self) -> int:
        """One [CLS] in each sequence, and a [SEP] after each segment."""
        return 1 + self.segment_count

    @property
    def max_sequences_per_row(self) -> int:
        """S: the maximum number of sequences in a row."""
        return self.sequences_per_row or max(4, self.max_length // 32)

    @property
    def max_masked_per_row(self) -> int:
        """M: an upper bound on a row's targets, even if every sequence rounds its target count up."""
        mask_rate = self.masking.rate
        rounding = max(0.5, 1 - mask_rate * (self.special_token_count + self.segment_count))
        upper_bound = math.floor(mask_rate * self.max_length + rounding * self.max_sequences_per_row + 1e-6)
        return min(upper_bound, self.max_length - self.special_token_count)
