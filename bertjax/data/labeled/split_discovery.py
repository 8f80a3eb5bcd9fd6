"""Assigns the files of a directory to splits."""

import collections
import re
from pathlib import Path

from bertjax.core.errors import DataError
from bertjax.core.log import log_info
from bertjax.data.labeled.cells import normalize_name
from bertjax.data.labeled.task_registry import TASKS
from bertjax.data.readers.lines import get_format_suffix

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["dev", "development", "val", "valid", "validation", "testa"], "dev"),
    **dict.fromkeys(["test", "testing", "testb"], "test"),
}
_IGNORED_FILE_PATTERN = re.compile(
    r"^[.~_]|^(readme|licen[cs]e|thumbs\.db|desktop\.ini)|^(dataset_info|dataset_dict|state|domains)\.json"
    r"|predictions|^prediction|prediction\.|submission|^dev_ids"
    r"|\.(md|py|sh|ipynb|zip|tar|tgz|pdf|html?|png|jpg|log|lock|bak|ya?ml)(\.gz)?$"
)
# Preferred over sibling files: MRPC's labeled test set and CLINC150's full version.
_PREFERRED_FILE_PREFIXES = ("msr_paraphrase_test.", "data_full.")
# Hugging Face may append a hash to the shard index. Folds and seeds overlap, so they are not shards.
_SHARD_PATTERN = re.compile(
    r"\d+-of-\d+(-[0-9a-f]{8,})?|(?<![a-z\d(])(?<!fold[-_.])(?<!seed[-_.])(?<!cv[-_.])(part)?\d+"
)
_EXCLUDED_SQUAD_VERSION = {"squad": "v2", "squad2": "v1"}
_PREFERRED_FORMATS = (".jsonl", ".tsv", ".parquet")  # Publishers may ship one split in several formats.


def infer_split_name(name: str) -> str | None:
    """Infer the canonical split name from a file name or a dataset's split name."""
    words = _split_name(name)
    splits = {_SPLIT_ALIASES[word] for word in words if word in _SPLIT_ALIASES}
    return splits.pop() + "_mismatched" * ("mismatched" in words) if len(splits) == 1 else None


def find_split_files(task: str, directory: Path) -> dict[str, list[Path]]:
    """Search `directory`, then a subdirectory named after the task or a split, then the only one with splits."""
    files, subdirectories = _list_directory(task, directory)
    paths_by_split = collections.defaultdict(list)
    for path in files:
        if split := infer_split_name(path.name):
            paths_by_split[split].append(path)
    if paths_by_split:
        return {split: _select_split_files(task, paths) for split, paths in paths_by_split.items()}
    if task_directories := [path for path in subdirectories if normalize_name(path.name) == task]:
        return find_split_files(task, task_directories[0])
    by_split = {
        split: _list_directory(task, path)[0] for path in subdirectories if (split := infer_split_name(path.name))
    }
    if by_split and all(by_split.values()):
        return {split: _select_split_files(task, paths) for split, paths in by_split.items()}
    candidates = [
        path for path in subdirectories if any(infer_split_name(file.name) for file in _list_directory(task, path)[0])
    ]
    if len(candidates) == 1 and (task != "classify" or not files):
        return find_split_files(task, candidates[0])
    if preferred := [path for path in files if path.name.startswith(_PREFERRED_FILE_PREFIXES)]:
        return {"train": preferred[:1]}
    if len(files) == 1:
        return {"train": files}
    listing = f"It holds {', '.join(path.name for path in [*candidates, *files][:12])}. " if candidates or files else ""
    raise DataError(
        f"Found no files named train.*, dev.* or test.* in {directory}. {listing}"
        "Give --data one file, or the right directory."
    )


def _list_directory(task: str, directory: Path) -> tuple[list[Path], list[Path]]:
    paths = [path for path in sorted(directory.iterdir()) if not _IGNORED_FILE_PATTERN.search(path.name.lower())]
    files = [
        path for path in paths if path.is_file() and _EXCLUDED_SQUAD_VERSION.get(task) not in _split_name(path.name)
    ]
    return files, [path for path in paths if path.is_dir()]


def _select_split_files(task: str, paths: list[Path]) -> list[Path]:
    """Select the file with the fewest words in its name, or all of its shards."""
    shards = collections.defaultdict(list)
    for path in paths:
        shards[_SHARD_PATTERN.sub("0", path.name.lower())].append(path)

    def rank_file(name: str) -> tuple[bool, int, int]:
        suffix = get_format_suffix(Path(name))
        format_rank = (
            _PREFERRED_FORMATS.index(suffix)
            if suffix in _PREFERRED_FORMATS and task != "classify"
            else len(_PREFERRED_FORMATS)
        )
        return not name.startswith(_PREFERRED_FILE_PREFIXES), len(_split_name(name.removesuffix(".gz"))), format_rank

    best, *others = sorted(shards, key=rank_file)
    if others and rank_file(best) == rank_file(others[0]) and others[0] != f"{best}.gz":
        raise DataError(
            f"{shards[best][0]} and {shards[others[0]][0].name} could both be the same split. "
            "Move one away, or give --data one file."
        )
    if others and not TASKS[task].glue_name:
        log_info(f"Reading {shards[best][0]}, and not {', '.join(shards[name][0].name for name in others)}.")
    if len(shards[best]) > 1:
        log_info(f"Reading {shards[best][0]} and {len(shards[best]) - 1:,} more shards as one split.")
    return shards[best]


def _split_name(name: str) -> list[str]:
    return re.findall(r"v\d|[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower())
