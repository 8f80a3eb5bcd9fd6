"""`bertjax.predict`: batch inference on a file."""

import os
from pathlib import Path
from typing import Any

from bertjax.commands.language_models import is_translation_model
from bertjax.core.config import require
from bertjax.core.errors import DataError
from bertjax.core.files import PathLike
from bertjax.core.outputs import guard_outputs
from bertjax.models.config import InferenceDtype

_OUTPUT_SUFFIXES = (
    ".npy",
    *(kind + packing for kind in (".csv", ".tsv", ".jsonl", ".ndjson") for packing in ("", ".gz")),
)


def predict(
    *,
    model: PathLike,
    input: PathLike,
    out: PathLike,
    text_column: str | None = None,
    pair_column: str | None = None,
    embed: bool = False,
    max_length: int | None = None,
    dtype: InferenceDtype = "float32",
    encoding: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write labels, tags, answers, translations or embeddings for a file of any size.

    Args:
        model: A run directory, a Hugging Face directory or a hub name.
        input: A CSV, TSV, Excel, JSON Lines or Parquet table, or a file with one text per line.
        out: A .csv, .tsv or .jsonl file for the rows and their results, or a .npy file for embeddings only.
            Translations can also be written to a text file, one per line.
        text_column: The column of the text or the question, instead of the one that the model was trained on.
        pair_column: The column of a pair's second text, or of a question's context.
        embed: Write embeddings even if the model has a task head.
        max_length: The maximum sequence length in tokens. By default, the model's.
        dtype: The compute dtype. bfloat16 is faster on accelerators, and mixed on recent CPUs. Both are accurate to
            about three digits.
        encoding: The input's text encoding, if it is not Unicode.
        overwrite: Replace --out even if it is not an unmodified earlier output of this command.
    """
    output_path = Path(out).expanduser()
    is_translation = is_translation_model(model) and not embed and output_path.suffix.lower() != ".npy"
    is_supported_format = is_translation or output_path.name.lower().endswith(_OUTPUT_SUFFIXES)
    require(is_supported_format, f"End {out} in .csv, .tsv or .jsonl, or in .npy for embeddings.")
    require(not output_path.is_dir(), f"{out} is a directory. Pass a file path as --out.")
    input_path = Path(input).expanduser() if isinstance(input, str | os.PathLike) else None  # None for a DataFrame.
    if input_path and not input_path.is_file():
        raise DataError(f"There is no file {input_path}. Check the path.")
    with guard_outputs("predict", [output_path], input_paths=[input_path], overwrite=overwrite):
        if is_translation:
            from bertjax.commands.finetuning.translation import open_translator, translate_file
            from bertjax.runs.loading import open_model

            translate = open_translator(open_model(model), dtype=dtype)
            return translate_file(translate, input_path or input, output_path, text_column, encoding)

        from bertjax.data.labeled.model_columns import ColumnSelector
        from bertjax.data.labeled.tables import read_table
        from bertjax.inference.predict import predict_table
        from bertjax.inference.predictor import Predictor
        from bertjax.runs.loading import open_model

        loaded_model = open_model(model)
        selector = ColumnSelector(text_column=text_column, pair_column=pair_column, head=loaded_model.head)
        table = read_table(input, encoding=encoding, names=selector.header_hints)
        embed = embed or loaded_model.head is None or output_path.suffix.lower() == ".npy"
        predictor = Predictor(loaded_model, dtype, max_length)
        return predict_table(
            predictor, table, output_path, embed=embed, text_column=text_column, pair_column=pair_column
        )
