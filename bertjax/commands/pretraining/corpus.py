"""Builds or opens a run's tokenizer and token stores from the command's arguments."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from etils import epath

from bertjax.commands.prepare import prepare
from bertjax.commands.vocab import vocab
from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import is_remote, read_json, write_json
from bertjax.data.readers import describe_source_paths
from bertjax.data.store import Store
from bertjax.data.store.store_files import fetch_store, read_manifest
from bertjax.runs.run_directory import RunDirectory
from bertjax.text.base import TOKENIZER_CONFIG_FILE
from bertjax.text.tokenizer import Tokenizer, load_tokenizer

_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".parquet")


@dataclass(frozen=True, kw_only=True)
class CorpusSources:
    text: Sequence[str] = ()
    stores: Sequence[str] = ()
    weights: Sequence[float] | None = None
    vocab: str | None = None
    cased: bool | None = None
    add_words: str | None = None
    vocab_type: Literal["wordpiece", "unigram", "bpe"] | None = None  # Applies if a vocabulary is trained.
    read_options: Mapping[str, Any] = field(default_factory=dict)  # Extra arguments for `prepare`.

    def estimate_token_count(self) -> float:
        """Estimate from file sizes: about 4.5 bytes per token, or a third of that when compressed."""
        files = describe_source_paths(self.text) if self.text else []
        sizes = (file["size"] * (3 if file["path"].lower().endswith(_COMPRESSED_SUFFIXES) else 1) for file in files)
        return sum(sizes) / 4.5 + sum(
            (read_manifest(path) or fetch_store(path)[1])["counts"]["tokens"] for path in self.stores
        )


class PreparedCorpus(NamedTuple):
    tokenizer: Tokenizer
    stores: list[Store]
    weights: Sequence[float] | None
    paths: list[str]  # The run's own store has a relative path, so that the run directory can be moved.

    def to_json(self) -> dict[str, Any]:
        return {
            "vocabulary": self.tokenizer.fingerprint,
            "corpus": [store.fingerprint for store in self.stores],
            "weights": self.weights and list(self.weights),
            "stores": self.paths,
        }


def prepare_corpus(
    sources: CorpusSources, run_directory: RunDirectory, vocab_size: int, initial_tokenizer: Tokenizer | None
) -> PreparedCorpus:
    """Train a vocabulary and tokenize the text, if not already done. `initial_tokenizer` is that of --init."""
    from bertjax.training.distributed import run_on_primary_and_broadcast

    built_corpora: list[PreparedCorpus] = []

    def build_and_describe() -> dict[str, Any]:
        built_corpora.append(_build_corpus(sources, run_directory, vocab_size, initial_tokenizer))
        return built_corpora[0].to_json()

    description = run_on_primary_and_broadcast(build_and_describe)
    if built_corpora:
        return built_corpora[0]
    stores = _open_stores(run_directory, description["stores"])
    return PreparedCorpus(stores[0].tokenizer, stores, description["weights"], description["stores"])


def _open_stores(run_directory: RunDirectory, paths: Sequence[str]) -> list[Store]:
    return [
        Store.open(path if is_remote(path) or Path(path).is_absolute() else run_directory.root / path) for path in paths
    ]


def _build_corpus(
    sources: CorpusSources, run_directory: RunDirectory, vocab_size: int, initial_tokenizer: Tokenizer | None
) -> PreparedCorpus:
    if not (sources.text or sources.stores):
        saved_data = run_directory.read_run_config()["data"]
        stores = _open_stores(run_directory, saved_data["stores"])
        requested_tokenizer = resolve_tokenizer(sources, [store.tokenizer for store in stores], initial_tokenizer)
        return PreparedCorpus(
            requested_tokenizer or stores[0].tokenizer,
            stores,
            sources.weights or saved_data["weights"],
            saved_data["stores"],
        )

    stores = [Store.open(path) for path in sources.stores]
    paths = [path if is_remote(path) else str(Path(path).expanduser().resolve()) for path in sources.stores]
    tokenizer = resolve_tokenizer(sources, [store.tokenizer for store in stores], initial_tokenizer)
    if not run_directory.latest_step:
        _remove_stale_outputs(sources, run_directory, tokenizer, vocab_size)
    if not (run_directory.vocab_directory / TOKENIZER_CONFIG_FILE).exists():
        if run_directory.latest_step:
            raise DataError(f"The run's vocabulary {run_directory.vocab_directory} is missing. Restore it from a copy.")
        if tokenizer:
            tokenizer.save(run_directory.vocab_directory)
        else:
            read_options = {
                name: value for name, value in sources.read_options.items() if name not in ("layout", "language")
            }
            vocab(
                sources.text,
                vocab_size,
                run_directory.vocab_directory,
                kind=sources.vocab_type or "wordpiece",
                cased=bool(sources.cased),
                **read_options,
            )
    run_tokenizer = load_tokenizer(run_directory.vocab_directory)
    has_other_type = (
        not tokenizer
        and sources.vocab_type
        and (sources.vocab_type == "wordpiece") != (run_tokenizer.kind == "wordpiece")
    )
    if (
        (tokenizer or run_tokenizer).fingerprint != run_tokenizer.fingerprint
        or sources.cased not in (None, run_tokenizer.cased)
        or has_other_type
    ):
        raise run_directory.make_resume_error("the vocabulary has changed")
    if sources.text:
        _tokenize_text(sources, run_directory)
        stores, paths = (
            [Store.open(run_directory.store_directory), *stores],
            [run_directory.store_directory.name, *paths],
        )
    return PreparedCorpus(run_tokenizer, stores, sources.weights, paths)


def _tokenize_text(sources: CorpusSources, run_directory: RunDirectory) -> None:
    if (
        run_directory.latest_step
        and run_directory.store_directory.name not in run_directory.read_run_config()["data"]["stores"]
    ):
        raise run_directory.make_resume_error("the corpus has changed: it was started without --text")
    run_directory.upload_changes()  # Upload the vocabulary and the request before the store exists.
    prepare(sources.text, run_directory.vocab_directory, run_directory.store_directory, **sources.read_options)


def resolve_tokenizer(
    sources: CorpusSources, store_tokenizers: Sequence[Tokenizer], initial_tokenizer: Tokenizer | None
) -> Tokenizer | None:
    """Return the tokenizer of --init, --vocab and the stores, which must be identical, or None if there is none."""
    tokenizers_by_flag = {
        f"--store {path}": tokenizer for path, tokenizer in zip(sources.stores, store_tokenizers, strict=False)
    }
    explicit_tokenizers = {"--init": initial_tokenizer} if initial_tokenizer else {}
    if sources.vocab:
        explicit_tokenizers[f"--vocab {sources.vocab}"] = load_tokenizer(sources.vocab, cased=sources.cased)
    if sources.add_words:
        require(explicit_tokenizers, "--add_words extends a vocabulary. Give one with --init or --vocab.")
        words = _read_words(Path(sources.add_words).expanduser())
        explicit_tokenizers = {name: tokenizer.with_words(words) for name, tokenizer in explicit_tokenizers.items()}
    if not (tokenizers_by_flag := explicit_tokenizers | tokenizers_by_flag):
        return None
    (name, tokenizer), *others = tokenizers_by_flag.items()
    for other_name, other in others:
        if other.fingerprint != tokenizer.fingerprint:
            raise DataError(
                f"{name} and {other_name} have different vocabularies ({tokenizer.size:,} and {other.size:,} tokens), "
                "so their token ids are incompatible. Use one vocabulary, and `bertjax prepare` each store with it."
            )
    return load_tokenizer(tokenizer, cased=sources.cased)


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text("utf-8-sig").split()
    except (OSError, UnicodeError) as error:
        raise DataError(f"Cannot read --add_words {path}: {error}. Give a UTF-8 file with a word per line.") from None


def _remove_stale_outputs(
    sources: CorpusSources, run_directory: RunDirectory, tokenizer: Tokenizer | None, vocab_size: int
) -> None:
    """Delete the vocabulary and store of an attempt with no checkpoint, if its request differs from this one."""
    request = {
        "text": describe_source_paths(sources.text) if sources.text else None,
        "reading": {name: str(value) for name, value in sources.read_options.items()},
        "vocabulary": tokenizer.fingerprint if tokenizer else [vocab_size, sources.cased, sources.vocab_type],
    }
    if run_directory.request_path.exists() and read_json(run_directory.request_path) == json.loads(json.dumps(request)):
        return
    store_paths = [
        path.rstrip("/") if is_remote(path) else str(Path(path).expanduser().resolve()) for path in sources.stores
    ]
    require(
        not sources.text or str(run_directory.store_directory.resolve()) not in store_paths,
        f"--text would be tokenized into {run_directory.store_directory}, which is given as --store. "
        "Choose another --workdir.",
    )
    for directory in (run_directory.vocab_directory, *[run_directory.store_directory] * bool(sources.text)):
        with contextlib.suppress(OSError):
            epath.Path(directory).rmtree()
    write_json(run_directory.request_path, request)
