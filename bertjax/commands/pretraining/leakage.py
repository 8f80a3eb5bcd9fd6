"""Removes from the held-out splits the documents that a run or its ancestors train on, in any of their stores."""

import contextlib
import copy
import dataclasses
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from bertjax.core.errors import DataError
from bertjax.core.files import find_moved_path, is_remote, read_json, write_json
from bertjax.core.log import log_info
from bertjax.data.near_duplicates import NearDuplicateIndex, choose_shingle_length
from bertjax.data.store import Store
from bertjax.data.store.store_files import read_manifest
from bertjax.runs.run_directory import RunDirectory

HISTORY_FILE = "held_out.json"

DocumentIndices = dict[str, list[int]]  # By store fingerprint, indices into that store's held-out split.


class MissingStoreError(DataError):
    pass


@dataclasses.dataclass
class TrainingHistory:
    """The stores that a run and its ancestors train on.

    Attributes:
        store_paths: By store fingerprint, the paths at which to look for the store.
        leaked_documents: By store fingerprint, the held-out documents that its training split contains. This caches
            earlier scans, so that a resume neither repeats them nor needs an ancestor's store.
    """

    store_paths: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    leaked_documents: dict[str, DocumentIndices] = dataclasses.field(default_factory=dict)

    @classmethod
    def from_run(cls, run_directory: RunDirectory | None) -> Self:
        """A run without `HISTORY_FILE` is traced through the `init_from` of each config.json."""
        history, visited = cls(), set()
        while run_directory and str(run_directory.root) not in visited:
            visited.add(str(run_directory.root))
            if (path := run_directory.path / HISTORY_FILE).exists():
                try:
                    recorded = cls(**read_json(path))
                except TypeError:
                    raise DataError(f"{path} has unexpected keys. Restore the file, or delete it.") from None
                for fingerprint, paths in recorded.store_paths.items():
                    history.add_store(fingerprint, paths, run_directory)
                history.leaked_documents = recorded.leaked_documents
                break
            data = run_directory.read_run_config()["data"]
            if "stores" in data:
                for fingerprint, store_path in zip(data["corpus"], data["stores"], strict=True):
                    history.add_store(fingerprint, [store_path], run_directory)
            run_directory = _find_parent(run_directory)
        return history

    def add_store(self, fingerprint: str, paths: Sequence[str], run_directory: RunDirectory) -> None:
        """Relative `paths` are resolved against `run_directory`."""
        resolved = [
            path if is_remote(path) or os.path.isabs(path) else _resolve_path(run_directory.root / path)
            for path in paths
        ]
        self.store_paths[fingerprint] = list(dict.fromkeys([*resolved, *self.store_paths.get(fingerprint, [])]))

    def write_to_run(self, run_directory: RunDirectory) -> None:
        """Local paths are recorded as both absolute and relative, so either the run or the whole project may move."""
        store_paths = {}
        for fingerprint, paths in self.store_paths.items():
            local_paths = [path for path in paths if not (is_remote(path) or is_remote(run_directory.root))]
            store_paths[fingerprint] = [
                os.path.relpath(path, run_directory.root.resolve()) for path in local_paths
            ] + paths
        write_json(run_directory.path / HISTORY_FILE, dataclasses.asdict(self) | {"store_paths": store_paths})
        run_directory.upload_changes()

    def find_leaked_documents(self, stores: Sequence[Store]) -> DocumentIndices:
        """The held-out documents of `stores` that occur in a training split of `stores` or of this history."""
        open_stores = {store.fingerprint: store for store in stores}
        leaked: dict[str, set[int]] = {store.fingerprint: set() for store in stores if store.held_out.document_count}
        for fingerprint in open_stores | self.store_paths:
            cached = self.leaked_documents.setdefault(fingerprint, {})
            if fingerprint in open_stores and open_stores[fingerprint].separates_near_duplicates:
                cached[fingerprint] = []
            if unscanned := [open_stores[key] for key in leaked if key not in cached]:
                cached |= _scan_training_split(open_stores.get(fingerprint) or self._open_store(fingerprint), unscanned)
            for key, indices in leaked.items():
                indices.update(cached[key])
        return {key: sorted(indices) for key, indices in leaked.items()}

    def _open_store(self, fingerprint: str) -> Store:
        paths = self.store_paths[fingerprint]
        for path in paths:
            with contextlib.suppress(DataError):
                if (manifest := read_manifest(path)) and manifest["fingerprint"] == fingerprint:
                    return Store.open(path)
        raise MissingStoreError(
            f"The model was trained on the store {paths[0]}, which is missing, damaged or replaced, so no document is "
            "known to be held out. Restore that store, or evaluate separate text with `bertjax evaluate --split all`."
        )


def exclude_training_text(
    stores: Sequence[Store], paths: Sequence[str], run_directory: RunDirectory, parent: RunDirectory | None
) -> list[Store]:
    """Return `stores`, located at `paths`, without the held-out documents that the run or an ancestor trains on.

    Training splits and fingerprints do not change. `parent` is the run given as --init.
    """
    from bertjax.training.distributed import run_on_primary_and_broadcast

    def find_leaked_documents() -> DocumentIndices:
        history = TrainingHistory.from_run(run_directory if run_directory.latest_step else parent)
        for store, path in zip(stores, paths, strict=True):
            history.add_store(store.fingerprint, [path], run_directory)
        cached_results = copy.deepcopy(history.leaked_documents)
        try:
            leaked = history.find_leaked_documents(stores)
        except MissingStoreError as error:
            log_info(f"This run has no held-out metrics. {error}")
            leaked = {store.fingerprint: list(range(store.held_out.document_count)) for store in stores}
        if not run_directory.latest_step or history.leaked_documents != cached_results:
            history.write_to_run(run_directory)
        return leaked

    return remove_leaked_documents(stores, run_on_primary_and_broadcast(find_leaked_documents))


def remove_leaked_documents(stores: Sequence[Store], leaked: DocumentIndices) -> list[Store]:
    leaked_count = sum(len(leaked.get(store.fingerprint, ())) for store in stores)
    document_count = sum(store.held_out.document_count for store in stores)
    if not leaked_count:
        return list(stores)
    log_info(
        f"{leaked_count:,} of {document_count:,} held-out documents are not evaluated, as they may have been trained "
        "on."
    )
    filtered = []
    for store in stores:
        if store.held_out.document_count:
            # Next-sentence pairs need two documents.
            selected = np.full(store.held_out.document_count, document_count - leaked_count >= 2)
            selected[leaked[store.fingerprint]] = False
            store = dataclasses.replace(store, held_out=store.held_out.select_documents(selected))
        filtered.append(store)
    return filtered


def _scan_training_split(training_store: Store, stores: Sequence[Store]) -> DocumentIndices:
    """The held-out documents of `stores`, which share a vocabulary, that `training_store.train` contains."""
    log_info(f"Searching the training split of {training_store.path} for held-out text.")
    documents = [
        document.astype(np.int32)
        for store in stores
        for ids, lengths in store.held_out.iterate_batches()
        for document in np.split(ids, np.cumsum(lengths)[:-1])
    ]
    tokenizer, training_tokenizer = stores[0].tokenizer, training_store.tokenizer
    if tokenizer.fingerprint != training_tokenizer.fingerprint:  # After --add_words.
        encoded = training_tokenizer.encode(tokenizer.decode(ids.tolist()) for ids in documents)
        documents = [np.array(ids or [training_tokenizer.unk_id], np.int32) for ids in encoded]
    queries = {ids.tobytes(): ids for ids in documents}
    index = NearDuplicateIndex(list(queries.values()), choose_shingle_length(training_store.token_counts))
    is_contained = dict(zip(queries, index.find_contained_queries(training_store.train.iterate_batches()), strict=True))
    boundaries = np.cumsum([store.held_out.document_count for store in stores])[:-1]
    masks = np.split(np.array([is_contained[ids.tobytes()] for ids in documents]), boundaries)
    return {store.fingerprint: np.flatnonzero(mask).tolist() for store, mask in zip(stores, masks, strict=True)}


def _find_parent(run_directory: RunDirectory) -> RunDirectory | None:
    """Return the run that initialized `run_directory`. A word-vector parent counts only for a word-vector run."""
    name = run_directory.read_run_config()["init_from"]
    if not name or not (is_remote(name) or os.path.isabs(name)):
        return None
    for path in (name, re.sub(r"@[0-9]+$", "", name)):
        with contextlib.suppress(DataError, OSError):
            if (parent := RunDirectory(find_moved_path(path, run_directory.root))).is_run:
                is_word_vectors = [
                    directory.read_run_config()["model"].get("kind") == "word_vectors"
                    for directory in (parent, run_directory)
                ]
                return None if is_word_vectors == [True, False] else parent
    return None


def _resolve_path(path: Path) -> str:
    return str(path if is_remote(path) else path.resolve())
