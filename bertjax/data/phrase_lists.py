"""Reads a user-supplied list of phrases or entities, one per line."""

import dataclasses
import hashlib
from pathlib import Path
from typing import Self

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.core.log import log_info
from bertjax.data.phrase_matcher import PhraseMatcher
from bertjax.text.ragged import lengths_to_offsets
from bertjax.text.tokenizer import Tokenizer

_TOKENIZE_BATCH_SIZE = 50_000  # Bounds the tokenizer's memory.


@dataclasses.dataclass(frozen=True)
class PhraseList:
    annotation_type: str  # One of `ANNOTATION_TYPES`, which are also the flag names.
    path: Path
    text: str  # The distinct lines, sorted. One string takes far less memory than a million.

    @classmethod
    def from_file(cls, annotation_type: str, path: PathLike) -> Self:
        file = Path(path).expanduser()
        hint = "Give a UTF-8 text file with one phrase on each line."
        try:
            text = file.read_text("utf-8-sig")
        except OSError as error:
            raise DataError(f"Cannot read --{annotation_type} {file}: {error.strerror}. {hint}") from None
        except UnicodeDecodeError:
            raise DataError(f"--{annotation_type} {file} is not UTF-8. {hint}") from None
        if "\0" in text:  # UTF-16 with no byte order mark can pass for UTF-8.
            raise DataError(f"--{annotation_type} {file} is not UTF-8. {hint}")
        lines = {" ".join(line.split()) for line in text.split("\n")} - {""}
        if not lines:
            raise DataError(f"--{annotation_type} {file} is empty. {hint}")
        return cls(annotation_type, file, "\n".join(sorted(lines)))

    def compute_digest(self) -> str:
        """Hash the set of phrases, ignoring the path, order, duplicates and whitespace."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:32]

    def build_matcher(self, tokenizer: Tokenizer) -> PhraseMatcher:
        """Skip phrases that contain [UNK], which would match any unknown word."""
        lines = self.text.split("\n")
        # Byte-level BPE encodes a phrase differently after a space and at the start of a line.
        prefixes = ["", " "] if tokenizer.encode([" a"]) != tokenizer.encode(["a"]) else [""]
        batches = (
            [prefix + line for line in lines[start : start + _TOKENIZE_BATCH_SIZE]]
            for prefix in prefixes
            for start in range(0, len(lines), _TOKENIZE_BATCH_SIZE)
        )
        ids, lengths = map(np.concatenate, zip(*map(tokenizer.encode_flat, batches), strict=True))
        is_valid = (np.diff(lengths_to_offsets(ids == tokenizer.unk_id)[lengths_to_offsets(lengths)]) == 0) & (
            lengths > 0
        )
        description = f"{self.annotation_type} in {self.path}"
        if not is_valid.any():
            raise DataError(
                f"The vocabulary can encode none of the {description} without [UNK]. Give another list or vocabulary."
            )
        if not (is_encodable := is_valid[: len(lines)]).all():
            log_info(
                f"Left out {(~is_encodable).sum():,} of the {len(lines):,} {description}, which the vocabulary "
                f"cannot encode without [UNK], such as {lines[is_encodable.argmin()][:60]!r}."
            )
        return PhraseMatcher(ids[np.repeat(is_valid, lengths)], lengths[is_valid], tokenizer.compute_word_boundaries())
