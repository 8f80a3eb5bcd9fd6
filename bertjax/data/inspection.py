"""`bertjax inspect`: statistics of a store and of the batches built from it, without an accelerator."""

import math
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.core.config import require
from bertjax.data import audit
from bertjax.data.config import RowsConfig
from bertjax.data.rows import Rows, sequences
from bertjax.data.store import Store
from bertjax.text.tokenizer import Tokenizer

SAMPLED_TOKENS = 1 << 20
ANSI_COLORS = {"special": "2", "second": "36", "masked": "1;33", "random": "1;31", "kept": "1;32", "heading": "1"}


def inspect_store(
    stores: Sequence[Store],
    config: RowsConfig,
    *,
    batch_size: int,
    steps: int,
    seed: int,
    examples: int = 0,
    weights: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Compute statistics for a run of `steps` batches, and decode its first `examples` sequences."""
    require(examples >= 0, f"--examples {examples} must be 0 or more.")
    rows = Rows(stores, config, weights=weights)
    batch_statistics = audit.describe_batch(
        rows.batch(seed, 0, math.ceil(SAMPLED_TOKENS / config.max_length)), rows.tokenizer
    )
    epoch = audit.describe_epoch(rows.corpus, config, seed)
    epochs_K = steps * batch_size * rows.store_fractions / np.maximum(rows.store_row_counts, 1)
    result = {
        **audit.describe_text(stores),
        **batch_statistics,
        **epoch,
        "truncated_tokens": round((1 - epoch["text_used"]) * rows.corpus.token_count),
        "max_length": config.max_length,
        "pairs": config.pairs,
        "rows_per_epoch": len(rows),
        "sequences_per_step": batch_statistics["sequences_per_row"] * batch_size,
        "tokens_per_step": round(batch_statistics["fill"] * config.max_length * batch_size),
        "steps": steps,
        "epochs": steps * batch_size / len(rows),
        "own_token_floor": audit.compute_context_free_loss(rows.token_counts, rows.tokenizer),
        "stores": [
            {
                "path": str(store.path),
                "tokens": store.counts["tokens"],
                "share": float(fraction),
                "epochs": float(epochs),
            }
            for store, fraction, epochs in zip(stores, rows.store_fractions, epochs_K, strict=True)
        ],
        "remarks": rows.collect_warnings(),
    }
    if examples:
        first_examples = sequences(rows.batch(seed, 0, examples))[:examples]
        result["examples"] = [_decode_example(example, rows.tokenizer) for example in first_examples]
    return result


def _decode_example(example: dict[str, Any], tokenizer: Tokenizer) -> dict[str, Any]:
    return example | {
        "tokens": [tokenizer.tokens[index] for index in example["input_ids"]],
        "masked_tokens": [tokenizer.tokens[index] for index in example["masked_ids"]],
        "shown_as": [
            "masked" if input_id == tokenizer.mask_id else "kept" if input_id == target else "random"
            for input_id, target in zip(
                np.take(example["input_ids"], example["masked_positions"]), example["masked_ids"], strict=True
            )
        ],
    }


def render_report(result: Mapping[str, Any], use_color: bool) -> str:
    """Format the result of `inspect_store` for a terminal."""

    def colorize_text(text: str, style: str) -> str:
        text = _escape_control_characters(text)
        return f"\x1b[{ANSI_COLORS[style]}m{text}\x1b[0m" if use_color and style in ANSI_COLORS else text

    lines = []
    for heading, table in _build_tables(result).items():
        lines += [
            colorize_text(heading, "heading"),
            *(_escape_control_characters(f"  {name:<20}{value}") for name, value in table),
            "",
        ]
    if result["remarks"]:
        lines += [
            colorize_text("Remarks", "heading"),
            *(_escape_control_characters(f"  {warning}") for warning in result["remarks"]),
            "",
        ]
    if result.get("examples"):
        legend = (
            colorize_text("[MASK]{hidden}", "masked"),
            colorize_text("random{replaced}", "random"),
            colorize_text("kept{kept}", "kept"),
        )
        lines += [f"{colorize_text('Examples', 'heading')}, with each target in braces: {' '.join(legend)}", ""]
    for number, example in enumerate(result.get("examples", []), 1):
        label = {True: ", B follows A", False: ", B is swapped with A" if result["pairs"] == "sop" else ", B is random"}
        lines.append(f"  {number}. {len(example['tokens'])} tokens{label.get(example.get('is_next'), '')}")
        lines += ["  " + " ".join(colorize_text(text, style) for text, style in _annotate_tokens(example)), ""]
    return "\n".join(lines).rstrip()


def _build_tables(result: Mapping[str, Any]) -> dict[str, list[tuple[str, str]]]:
    def format_percentiles(name: str) -> str:
        return "median {median:,} tokens; 80% have {p10:,} to {p90:,}".format(**result[name])

    text = [
        ("Documents", "{documents:,}; " + format_percentiles("document_tokens")),
        ("Sentences", "{sentences:,}; " + format_percentiles("sentence_tokens")),
        ("Tokens", "{tokens:,}; {pieces_per_word:.2f} per word; {unknown_rate:.3%} unknown"),
        ("Vocabulary", "{vocab_size:,}, of which {ids_seen:,} occur in training"),
        ("Held out", "{held_out_documents:,} documents, {held_out_tokens:,} tokens"),
        ("Exact duplicates", "{duplicates:,} documents, of which {dropped_duplicates:,} were dropped"),
        ("Left out", "{empty:,} empty documents, {skipped:,} bad records"),
    ]
    if result["phrases"] or result["entities"]:
        text.append(("Annotated", "{phrases:,} phrases, {entities:,} entities"))
    rows = [
        ("Fill", "{fill:.1%} of slots; {sequences_per_row:.2f} sequences in a row of {max_length}"),
        ("Targets", "{target_rate:.1%}: {mask_share:.1%} masked, {random_share:.1%} random, {keep_share:.1%} kept"),
        *([("True next", "{next_share:.1%} of pairs")] if "next_share" in result else []),
        ("Text per epoch", "{text_used:.1%}; {text_repeated:.1%} of what an epoch shows is a repeat"),
        ("Truncated", "{truncated_tokens:,} tokens per epoch, other ones each time"),
    ]
    run = [
        ("Each step", "{tokens_per_step:,} tokens in {sequences_per_step:,.0f} sequences"),
        ("Epochs", "{epochs:,.2f} in {steps:,} steps, at {rows_per_epoch:,} rows each"),
        ("Own-token floor", "{own_token_floor:.2f}; a held-out MLM loss below this comes from context"),
    ]
    tables = {
        heading: [(name, template.format(**result)) for name, template in table]
        for heading, table in {"Text": text, "Rows": rows, "Run": run}.items()
    }
    if len(result["stores"]) > 1:
        tables["Stores"] = [
            ("{share:.1%} of rows".format(**store), "{epochs:,.2f} epochs of {path}".format(**store))
            for store in result["stores"]
        ]
    return tables


def _annotate_tokens(example: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each token's text and its key in `ANSI_COLORS`."""
    tokens, types = example["tokens"], example["token_type_ids"]
    styled_tokens = [
        (token, "second" if token_type else "first") for token, token_type in zip(tokens, types, strict=True)
    ]
    for position in (0, types.count(0) - 1, -1):
        styled_tokens[position] = tokens[position], "special"
    targets = zip(example["masked_positions"], example["masked_tokens"], example["shown_as"], strict=True)
    for position, target, style in targets:
        styled_tokens[position] = f"{tokens[position]}{{{target}}}", style
    return styled_tokens


def _escape_control_characters(text: str) -> str:
    """Escape characters that a terminal would interpret: control codes, line breaks and bidirectional marks."""
    control_categories = ("Cc", "Cf", "Cs", "Zl", "Zp")
    return "".join(ascii(char)[1:-1] if unicodedata.category(char) in control_categories else char for char in text)
