"""The model card: the README.md that the hub shows for a model."""

import html
import json
import re
from collections.abc import Mapping
from typing import Any

from bertjax.models.config import HeadConfig, ModelConfig
from bertjax.text.base import Tokenizer

_PIPELINE_TAGS = {
    "classification": "text-classification",
    "tagging": "token-classification",
    "spans": "question-answering",
    "choice": "multiple-choice",
}


def render_model_card(
    architecture: str,
    config: ModelConfig,
    tokenizer: Tokenizer,
    head: HeadConfig | None,
    *,
    base: str | None,
    training: Mapping[str, Any],
    scores: Mapping[str, float],
    seen_count: int = 0,
) -> str:
    """`base` is the hub model that the weights came from. `training` and `scores` are a run's.

    `seen_count` is the number of scored examples that the run or an ancestor also trained on.
    """
    is_headless = architecture.endswith("Model")
    task = _PIPELINE_TAGS[head.form] if head else "feature-extraction" if is_headless else "fill-mask"
    metadata = {"library_name": "transformers", "pipeline_tag": task, "tags": ["bertjax"], "base_model": base}
    properties = {
        "Shape": f"{config.layers} layers of width {config.width}, with {config.heads} heads",
        "Positions": config.max_positions,
        "Vocabulary": f"{tokenizer.size:,} pieces, {tokenizer.kind}, {'cased' if tokenizer.cased else 'uncased'}",
        "Labels": ", ".join(head.labels) if head else None,
        "Input columns": ", ".join(filter(None, (head.columns.text, head.columns.pair))) if head else None,
        "Weights from": base,
    }
    front_matter = "".join(f"{name}: {json.dumps(value)}\n" for name, value in metadata.items() if value)
    sections = [
        f"---\n{front_matter}---\n\n# {architecture}",
        f"Exported by bertjax, for {task.replace('-', ' ')}.",
        _render_table({**properties, **training}),
        "## Use",
        f"```python\nfrom transformers import AutoTokenizer, {architecture}\n\n"
        f'folder = "."  # Or this model\'s name on the hub.\n'
        f"tokenizer = AutoTokenizer.from_pretrained(folder)\nmodel = {architecture}.from_pretrained(folder)\n```",
        "In JAX, `bertjax.load(folder)` opens it.",
    ]
    if scores:
        overlap = f"of which {seen_count:,} also occur in training" if seen_count else "that it did not train on"
        sections += ["## Scores", f"As the run reported them, on examples {overlap}."]
        sections.append(_render_table({name: f"{value:.4g}" for name, value in scores.items()}))
    return "\n\n".join(sections) + "\n"


def _render_table(properties: Mapping[str, Any]) -> str:
    return "| | |\n|---|---|" + "".join(
        f"\n| {name} | {_escape_markdown(value)} |" for name, value in properties.items() if value
    )


def _escape_markdown(value: Any) -> str:
    """Escape Markdown and HTML, so that `value` renders literally."""
    return re.sub(r"[\\`*_|\[\]$~]", r"\\\g<0>", html.escape(" ".join(str(value).split()), quote=False))
