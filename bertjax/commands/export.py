"""`bertjax export`."""

import os
from pathlib import Path
from typing import Any

from bertjax.core.files import PathLike


def export(model: PathLike, *, out: PathLike, encoder_only: bool = False) -> dict[str, Any]:
    """Export a model in the transformers format: weights, tokenizer, label names and a model card.

    Args:
        model: A run directory (RUN@STEP for a retained checkpoint), a Hugging Face or Google checkpoint directory, or a
            hub name.
        out: The output directory, which must be new or empty.
        encoder_only: Omit the heads.
    """
    from bertjax.commands.hf_export import export_model

    return export_model(os.fspath(model), Path(out).expanduser(), encoder_only)
