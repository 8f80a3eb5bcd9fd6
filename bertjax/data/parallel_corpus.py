"""Parallel text in two line-aligned files, such as train.en and train.de."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.data.labeled.split_discovery import infer_split_name
from bertjax.data.readers.lines import DECOMPRESSORS, LineReader, validate_encoding, wrap_read_errors
from bertjax.data.readers.options import InvalidRecordError, ReadOptions

_SPLIT_PATTERNS = {"train": "train", "dev": "dev|val|valid|validation", "test": "test"}
_DEFAULT_SUFFIX_PAIRS = (("src", "tgt"), ("src", "trg"), ("source", "target"))


class ParallelText(NamedTuple):
    sources: list[str]
    targets: list[str]


def read_lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Yield one sentence per line. Empty lines are included, to preserve the alignment."""
    if not path.is_file():
        raise DataError(f"There is no file {path}. Check the path.")
    with wrap_read_errors(path), path.open("rb") as file:
        lines = LineReader(file, path, ReadOptions(encoding=encoding).encoding, aligned=True)
        try:
            yield from (" ".join(validate_encoding(line).split()) for line in lines)
        except InvalidRecordError as error:
            raise DataError(f"{path}, line {lines.line_number}: {error}.") from None


class ParallelCorpus:
    """`source` and `target` are the languages' file suffixes. None is inferred from the file names."""

    def __init__(self, path: PathLike, source: str | None, target: str | None, encoding: str | None = None) -> None:
        self.path, self.encoding = Path(path).expanduser(), encoding
        self._files: dict[str, dict[str, Path]] = {}  # By name, then by language.
        for file in sorted(self.path.iterdir()) if self.path.is_dir() else ():
            name = (file.stem if file.suffix.lower() in DECOMPRESSORS else file.name).lower().removesuffix(".txt")
            stem, _, language = name.rpartition(".")
            if stem and file.is_file():
                self._files.setdefault(stem, {}).setdefault(language, file)
        self.source, self.target = self._resolve_languages(source and source.lower(), target and target.lower())

    def has_split(self, split: str) -> bool:
        return bool(self._find_file_stems(split))

    def get_split_files(self, split: str) -> tuple[Path, Path]:
        """`split` is train, dev, test, or a file name without its language suffix."""
        names = self._find_file_stems(split)
        if not names:
            raise DataError(f"{self.path} has no {split}.{self.source} and {split}.{self.target}. Check --data.")
        if len(names) > 1:
            raise DataError(
                f"{self.path} has several {split} splits: {', '.join(names)}. "
                f"Remove all but one, or pass one name as --split to evaluate it."
            )
        return self._files[names[0]][self.source], self._files[names[0]][self.target]

    def read_split(self, split: str) -> ParallelText:
        paths = self.get_split_files(split)
        sources, targets = (list(read_lines(path, self.encoding)) for path in paths)
        for lines, others in ((sources, targets), (targets, sources)):
            while len(lines) > len(others) and not lines[-1]:
                lines.pop()
        if len(sources) != len(targets):
            raise DataError(
                f"{paths[0]} has {len(sources):,} lines and {paths[1]} has {len(targets):,}. "
                "Each line must be the translation of the same line in the other file."
            )
        while sources and not (sources[-1] or targets[-1]):
            del sources[-1], targets[-1]
        if not (any(sources) and any(targets)):
            raise DataError(f"{paths[any(sources)]} contains no text. Check --data.")
        return ParallelText(sources, targets)

    def _find_file_stems(self, split: str) -> list[str]:
        paired_stems = [name for name, files in self._files.items() if {self.source, self.target} <= files.keys()]
        pattern = _SPLIT_PATTERNS.get(split.lower(), re.escape(split.lower()))
        exact = [name for name in paired_stems if re.fullmatch(pattern, name)]
        if split.lower() in _SPLIT_PATTERNS:
            return exact or [name for name in paired_stems if infer_split_name(name) == split.lower()]
        return exact or [name for name in paired_stems if re.search(rf"(?<![a-z]){pattern}(?![a-z])", name)]

    def _resolve_languages(self, source: str | None, target: str | None) -> tuple[str, str]:
        languages = sorted({language for files in self._files.values() if len(files) > 1 for language in files})
        if not languages:
            raise DataError(f"{self.path} is not a folder of line-aligned files, such as train.en and train.de.")
        if not (source or target):
            source, target = next((pair for pair in _DEFAULT_SUFFIX_PAIRS if set(pair) <= set(languages)), ("en", None))
        others = [language for language in languages if language not in (source, target)]
        if len(others) == 1:
            source, target = source or others[0], target or others[0]
        require(
            source in languages and target in languages and source != target,
            f"The files in {self.path} end in {', '.join(languages)}. Name two of these, "
            f"as in --set task.source={languages[0]} --set task.target={languages[-1]}.",
        )
        return str(source), str(target)
