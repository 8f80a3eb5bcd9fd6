"""Writes a tokenizer so that transformers gives the ids that bertjax does."""

from dataclasses import replace
from pathlib import Path

import tokenizers

from bertjax.core.files import read_json, write_json
from bertjax.text.base import TOKENIZER_CONFIG_FILE, Tokenizer
from bertjax.text.hf_tokenizer import HfTokenizer
from bertjax.text.sentencepiece import SentencePiece
from bertjax.text.sentencepiece_json import to_tokenizer_json


def export_tokenizer(
    tokenizer: Tokenizer, directory: Path, *, max_length: int | None, has_token_types: bool, has_task_head: bool
) -> None:
    """`has_token_types` and `has_task_head` describe the model that is exported with it."""
    options = tokenizer.options
    if options.is_legacy:  # Its head was trained on BERT's template, and on special tokens as plain text.
        if isinstance(tokenizer, HfTokenizer):
            backend = tokenizers.Tokenizer.from_buffer(tokenizer.content.encode())
            backend.post_processor = tokenizer.make_post_processor()
            tokenizer = HfTokenizer(backend.to_str(), tokenizer.specials, options)
        options = replace(options, is_legacy=False, split_special_tokens=has_task_head)
    tokenizer.with_options(options).save(directory)
    settings = read_json(directory / TOKENIZER_CONFIG_FILE) | options.make_settings(has_token_types)
    if isinstance(tokenizer, SentencePiece):
        (directory / "tokenizer.json").write_text(to_tokenizer_json(tokenizer), "utf-8")
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    write_json(directory / TOKENIZER_CONFIG_FILE, settings | {"model_max_length": max_length})
