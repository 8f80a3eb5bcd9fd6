"""`bertjax prepare`: text to a token store."""

import re
import time
from collections.abc import Sequence
from typing import Any, Literal

from bertjax.core.config import require
from bertjax.core.errors import ConfigError
from bertjax.core.files import PathLike


def prepare(
    text: PathLike | Sequence[PathLike],
    vocab: PathLike,
    out: PathLike,
    *,
    cased: bool | None = None,
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "wiki"] = "auto",
    layout: Literal["auto", "sentences", "paragraphs", "book", "lines", "file"] = "auto",
    text_field: str | None = None,
    encoding: str | None = None,
    language: str = "en",
    skip_bad: bool = False,
    drop_duplicates: bool = False,
    phrases: PathLike | None = None,
    entities: PathLike | None = None,
    held_out: float = 0.01,
    shard: str | None = None,
    workers: int | None = None,
) -> dict[str, Any]:
    """Tokenize a corpus into a token store.

    Repeating the call resumes an interrupted build, or verifies a complete store.

    Args:
        text: A file, a directory, a glob or tfds:NAME.
        vocab: A hub name, a model's or run's directory, the output of `vocab`, a vocab.txt or a SentencePiece model.
        out: A new directory for the store, on local disk or at a gs:// path.
        cased: Whether a vocabulary without a tokenizer config is case-sensitive. By default it is if it has uppercase
            tokens.
        format: The file format. By default it is detected from each file's name and first lines.
        layout: The layout of plain text: sentences or paragraphs (one per line, with a blank line between documents),
            book (hard-wrapped), lines (one document per line) or file (one document per file).
        text_field: The field or column that contains the text, or a 1-based column index for a table with no header.
        encoding: The encoding of files that are not UTF-8 or UTF-16, such as cp1252.
        language: The language code, which selects the abbreviations for sentence splitting.
        skip_bad: Count and skip malformed records instead of failing at the first.
        drop_duplicates: Drop each document whose tokens are identical to an earlier document's.
        phrases: A UTF-8 file with one phrase per line, to annotate in the text for task.masking.unit=phrase.
        entities: A UTF-8 file with one entity name per line, to annotate in the text for task.masking.unit=entity.
        held_out: The fraction of tokens in the validation split, in complete documents, up to two million tokens.
        shard: I/N processes shard I (0-based) of N. The last shard to finish completes the store.
        workers: The number of worker processes. The default is one per core.

    Returns:
        `store`, `finished` and `seconds`; for a finished store also its `fingerprint` and its counts.
    """
    from bertjax.core.log import log_info
    from bertjax.data.phrase_lists import PhraseList
    from bertjax.data.readers import ReadOptions, find_sources
    from bertjax.data.store.builder import StoreBuilder
    from bertjax.text.tokenizer import load_tokenizer

    start_time = time.perf_counter()
    require(0 <= held_out <= 0.5, f"--held_out {held_out} must lie between 0 and 0.5.")
    require(workers is None or workers > 0, f"--workers {workers} must be at least 1.")
    shard_index, shard_count = _parse_shard(shard or "0/1")
    read_options = ReadOptions(format, layout, text_field, encoding, language, skip_bad)
    phrase_list_paths = {"entities": entities, "phrases": phrases}
    phrase_lists = [
        PhraseList.from_file(annotation_type, path)
        for annotation_type, path in phrase_list_paths.items()
        if path is not None
    ]
    builder = StoreBuilder(
        find_sources(text),
        load_tokenizer(vocab, cased=cased),
        out,
        read_options,
        held_out,
        drop_duplicates,
        phrase_lists,
    )
    manifest = builder.build_store(shard_index, shard_count, workers)
    result = {"store": str(out), "finished": manifest is not None, "seconds": time.perf_counter() - start_time}
    if manifest is None:
        return result
    counts = manifest["counts"]
    if counts["sentences"] < 1.2 * counts["documents"]:
        log_info(
            "Most documents have one sentence, so few sentences have a next sentence. "
            "If that is unexpected, choose another --layout."
        )
    if held_out and not counts["held_out_documents"] and counts["documents"] - counts["duplicates"] >= 4:
        log_info("Nothing is held out, because every candidate document has near duplicates in the training split.")
    for phrase_list in phrase_lists:
        if not counts[phrase_list.annotation_type]:
            log_info(
                f"None of the {phrase_list.annotation_type} in {phrase_list.path} occurs in the text. "
                "Check that each line has exactly one entry."
            )
    return result | {"fingerprint": manifest["fingerprint"]} | counts


def _parse_shard(shard: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d+)", shard.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ConfigError(f"--shard {shard} must be I/N with I from 0 to N - 1, such as 0/8.")
    return int(match[1]), int(match[2])
