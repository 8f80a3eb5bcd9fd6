"""The template, truncation and special-token options that turn texts into a model's input sequence."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers, processors

LEGACY_KEY = "bertjax_legacy_labeled_encoding"


@dataclass(frozen=True)
class InputOptions:
    """The defaults are BERT's. They are saved with a tokenizer, but excluded from its fingerprint.

    Attributes:
        separator_count: The number of separators between a pair's texts. 0 marks an unsupported pair template.
        first_segment_separators: How many of those have token type 0. None gives type 0 to the whole pair.
        split_special_tokens: Tokenize special tokens in the input as plain text, as transformers' setting does.
        truncation_side: The end of a text that truncation removes, "right" or "left".
        is_legacy: Encode labeled text as fine-tuning runs did whose vocabulary lacks `split_special_tokens`: special
            tokens are plain text, tagged words have no leading space, and truncation favors a pair's first text.
    """

    separator_count: int = 1
    first_segment_separators: int | None = 1
    split_special_tokens: bool = False
    truncation_side: str = "right"
    is_legacy: bool = False

    def make_settings(self, has_token_types: bool = True) -> dict[str, Any]:
        """The entries of tokenizer_config.json. The template itself is in tokenizer.json."""
        token_types = ["token_type_ids"] * (has_token_types and self.first_segment_separators is not None)
        return {
            "model_input_names": ["input_ids", *token_types, "attention_mask"],
            "split_special_tokens": self.split_special_tokens,
            "truncation_side": self.truncation_side,
        } | ({LEGACY_KEY: True} if self.is_legacy else {})

    def make_post_processor(self, cls: tuple[str, int], sep: tuple[str, int]) -> processors.PostProcessor:
        """The template, given each special token and its id."""
        if (self.separator_count, self.first_segment_separators) == (1, 1):
            return processors.BertProcessing(sep, cls)
        pair = ["cls", "$A", *["sep"] * self.separator_count, "$B", "sep"]
        first_count = len(pair) if self.first_segment_separators is None else 2 + self.first_segment_separators
        return processors.TemplateProcessing(
            single=["cls", "$A", "sep"],
            pair=[f"{name}:{int(index >= first_count)}" for index, name in enumerate(pair)],
            special_tokens=[
                {"id": role, "tokens": [token], "ids": [token_id]}
                for role, (token, token_id) in (("cls", cls), ("sep", sep))
            ],
        )


def read_template(post_processor: Mapping[str, Any] | None, cls_id: int, sep_id: int) -> InputOptions | None:
    """The template of a tokenizer.json's `post_processor`, or None unless it makes a text into [CLS] A [SEP]."""
    first_id, second_id = cls_id + sep_id + 1, cls_id + sep_id + 2
    probe = tokenizers.Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    probe.pre_tokenizer = pre_tokenizers.Whitespace()
    content = json.loads(probe.to_str()) | {"post_processor": post_processor}
    content["model"]["vocab"] = {"a": first_id, "b": second_id}
    probe = tokenizers.Tokenizer.from_buffer(json.dumps(content).encode())
    single, pair = probe.encode("a"), probe.encode("a", "b")
    if single.ids != [cls_id, first_id, sep_id] or any(single.type_ids):
        return None
    separator_count, first_count = len(pair.ids) - 4, pair.type_ids.count(0)
    if separator_count > 0 and pair.ids == [cls_id, first_id, *[sep_id] * separator_count, second_id, sep_id]:
        if first_count == len(pair.ids):
            return InputOptions(separator_count, None)
        if 0 <= first_count - 2 <= separator_count and set(pair.type_ids[first_count:]) == {1}:
            return InputOptions(separator_count, first_count - 2)
    return InputOptions(0, None)
