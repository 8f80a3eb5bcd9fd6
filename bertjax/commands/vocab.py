"""`bertjax vocab`: text to a vocabulary."""

import collections
import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike, is_remote
from bertjax.core.temporary import create_temporary_directory

if TYPE_CHECKING:
    from bertjax.data.readers import ReadOptions, SourceFile
    from bertjax.text.tokenizer import Tokenizer

_MAX_SAMPLED_BYTES = 2_000_000_000  # A larger corpus is subsampled by file to about this size.


def vocab(
    text: PathLike | Sequence[PathLike],
    size: int,
    out: PathLike,
    *,
    kind: Literal["wordpiece", "unigram", "bpe"] = "wordpiece",
    cased: bool = False,
    strip_accents: bool = False,
    sample: int = 30_000_000,
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "wiki"] = "auto",
    text_field: str | None = None,
    encoding: str | None = None,
    skip_bad: bool = False,
) -> dict[str, Any]:
    """Train a subword vocabulary on a corpus.

    Args:
        text: A file, a directory, a glob or tfds:NAME.
        size: The vocabulary size, including special tokens. A small corpus may yield fewer tokens.
        out: The output directory.
        kind: The algorithm: BERT's WordPiece, or SentencePiece's unigram or BPE.
        cased: Preserve case.
        strip_accents: Drop combining marks, as BERT's uncased WordPiece does. This corrupts Hindi, Thai and Vietnamese.
        sample: The number of characters to train on, sampled uniformly from the corpus.
        format: The file format. By default it is detected from each file's name and first lines.
        text_field: The field or column that contains the text, or a 1-based column index for a table with no header.
        encoding: The encoding of files that are not UTF-8 or UTF-16, such as cp1252.
        skip_bad: Count and skip malformed records instead of failing at the first.

    Returns:
        `vocab` (the directory), `kind`, `size`, `fingerprint`, and the `unknown_rate` on part of the sample.
    """
    from bertjax.core.log import log_info
    from bertjax.data.readers import ReadOptions, find_sources
    from bertjax.text import vocab_training

    require(kind in ("wordpiece", "unigram", "bpe"), f"--kind {kind} must be wordpiece, unigram or bpe.")
    require(kind == "wordpiece" or not strip_accents, "--strip_accents needs --kind wordpiece.")
    require(6 < size <= 10_000_000, f"--size {size} must lie between 7 and 10,000,000. BERT's is 30522.")
    require(sample > 0, f"--sample {sample} must be positive.")
    require(not is_remote(out), f"--out {out} must be on local disk. A token store includes a copy of its vocabulary.")
    options = ReadOptions(format, "paragraphs", text_field, encoding, skip_bad=skip_bad)
    passages = vocab_training.sample_passages(read_texts(find_sources(text), options), sample)
    log_info(f"Training a vocabulary of {size:,} tokens on {sum(map(len, passages)):,} characters.")
    tokenizer: Tokenizer
    if kind == "wordpiece":
        tokenizer = vocab_training.train_wordpiece(passages, size, cased=cased, strip_accents=strip_accents)
    else:
        tokenizer = vocab_training.train_sentencepiece(passages, size, model_type=kind, cased=cased)
    if tokenizer.size < size:
        log_info(f"This text yields only {tokenizer.size:,} tokens, fewer than the requested --size {size}.")
    ids, _ = tokenizer.encode_flat(passages[:500])
    unknown_rate = float((ids == tokenizer.unk_id).sum() / max(len(ids), 1))
    if unknown_rate > 0.005:
        log_info(f"{unknown_rate:.1%} of this text's tokens will be [UNK]. Increase --size to cover more characters.")
    _save_without_overwriting(tokenizer, Path(out).expanduser())
    summary = {"kind": kind, "size": tokenizer.size, "fingerprint": tokenizer.fingerprint}
    return {"vocab": str(out), **summary, "unknown_rate": unknown_rate}


def read_texts(sources: "Sequence[SourceFile]", options: "ReadOptions") -> Iterator[str]:
    from bertjax.core.log import create_progress_bar, log_info
    from bertjax.data.readers import DocumentReader
    from bertjax.data.readers.reader import format_reader_warnings
    from bertjax.data.readers.sources import format_source_names

    # Equal inclusion probabilities preserve the corpus's proportions, provided that no file dominates it.
    sizes = [source.size for source in sources]
    sample_probability = max(_MAX_SAMPLED_BYTES, 100 * max(sizes)) / max(sum(sizes), 1)
    sample_uniform = random.Random(0).random
    readers = [DocumentReader(source, options) for source in sources if sample_uniform() < sample_probability]
    total_bytes, has_text = sum(reader.source.size for reader in readers), False
    with create_progress_bar(
        desc="Sampling", total=total_bytes, unit="B", unit_scale=True, leave=False
    ) as progress_bar:
        for reader in readers:
            start_bytes = progress_bar.n
            for document in reader:
                has_text = has_text or bool(document.text.strip())
                yield document.text
                progress_bar.update(start_bytes + reader.get_bytes_read() - progress_bar.n)
    skipped = collections.Counter(skipped=sum(reader.counts["skipped"] for reader in readers))
    for warning in format_reader_warnings(
        skipped, next((reader.first_error for reader in readers if reader.first_error), None)
    ):
        log_info(warning)
    if not has_text:
        raise DataError(f"There is no text in {format_source_names(sources)}: every document is empty. Check --text.")


def _save_without_overwriting(tokenizer: "Tokenizer", out: Path) -> None:
    """Save `tokenizer`, unless `out` contains a different vocabulary."""
    from bertjax.text.tokenizer import VOCABULARY_FILES

    try:
        with create_temporary_directory("bertjax-vocab-") as temporary_directory:
            tokenizer.save(temporary_directory)
            new_files = {file.name: file.read_bytes() for file in temporary_directory.iterdir()}
        for name in {*new_files, *VOCABULARY_FILES}:
            if (out / name).exists() and (out / name).read_bytes() != new_files.get(name):
                raise DataError(f"{out} holds another vocabulary, which is never overwritten. Choose a new directory.")
        tokenizer.save(out)
    except OSError as error:
        raise DataError(f"Cannot write a vocabulary to {out}: {error.strerror}. Choose another directory.") from None
