"""Reads datasets that tensorflow-datasets has built on local disk, without TensorFlow or downloads."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertjax.core.config import format_suggestion, require
from bertjax.core.errors import ConfigError, DataError

PREFIX = "tfds:"
_BUILD_ADVICE = 'with file_format="array_record", as docs/corpora.md shows under "TensorFlow Datasets"'


def resolve_split(source: str) -> tuple[Path, str]:
    """Resolve a source to its directory and split.

    `source` is `tfds:NAME[/CONFIG][:VERSION][@SPLIT]`, under TFDS_DATA_DIR, or `tfds:DIRECTORY[@SPLIT]`.
    """
    name, _, split = source.removeprefix(PREFIX).partition("@")
    builder = _load_builder(name)
    splits = list(builder.info.splits)
    split = split or (splits[0] if len(splits) == 1 else "train")
    require(
        split in splits, f"{source} has no split {split}. Write tfds:{name}@SPLIT. {format_suggestion(split, splits)}"
    )
    return Path(builder.data_dir), split


def list_splits(source: str) -> tuple[Path, list[str]]:
    """The dataset's directory and its splits, or only the split that `source` names."""
    if "@" in source:
        directory, split = resolve_split(source)
        return directory, [split]
    builder = _load_builder(source.removeprefix(PREFIX))
    return Path(builder.data_dir), list(builder.info.splits)


def read_class_names(directory: Path) -> dict[str, list[str]]:
    """The class names of each class-label feature."""
    features = _load_builder(str(directory)).info.features
    return {name: list(feature.names) for name, feature in features.items() if getattr(feature, "names", None)}


def read_examples(directory: Path, split: str) -> tuple[int, Iterator[dict[str, Any]]]:
    """The example count of `split`, and an iterator over its examples."""
    try:
        rows = _load_builder(str(directory)).as_data_source(split=split)
    except NotImplementedError:
        raise DataError(
            f"{directory} is stored as TFRecord, which needs TensorFlow. Build it again {_BUILD_ADVICE}."
        ) from None
    return len(rows), iter(rows)


def _load_builder(name: str) -> Any:
    try:
        import tensorflow_datasets as tfds
        from tensorflow_datasets.core import read_only_builder
        from tensorflow_datasets.core.utils import gcs_utils
    except ImportError:
        if sys.version_info[:2] >= (3, 15):
            raise ConfigError(
                "TFDS needs tensorflow-datasets, which cannot be installed on Python 3.15 or later because its "
                "dependency array-record has no build for it. Use Python 3.14, and `pip install 'bertjax[tfds]'` there."
            ) from None
        raise ConfigError("tensorflow-datasets is not installed. Run `pip install 'bertjax[tfds]'`.") from None
    gcs_utils._is_gcs_disabled = True  # No public option disables the metadata request to Google Cloud.
    directory = Path(name).expanduser()
    try:
        # Both builders only read the generated files, so the dataset's code never runs.
        if (directory / "dataset_info.json").exists():
            return tfds.builder_from_directory(directory)
        # TFDS reads the environment variable only at import, and a notebook may set it later.
        return read_only_builder.builder_from_files(name, data_dir=os.environ.get("TFDS_DATA_DIR"))
    except Exception as error:  # The library has no common base for its errors.
        raise DataError(
            f"Found no built TFDS data set {name} ({type(error).__name__}). Set TFDS_DATA_DIR to the directory that "
            f"holds it, or build it {_BUILD_ADVICE}."
        ) from error
