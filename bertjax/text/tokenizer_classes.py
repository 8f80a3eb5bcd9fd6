"""The tokenizer classes of transformers that bertjax reproduces, named without "Tokenizer".

The generic class follows tokenizer.json. Every other class takes only the vocabulary from it, and builds its own steps.
"""

from collections.abc import Mapping
from typing import Any

from bertjax.text.base import ROBERTA_SPECIAL_TOKENS, SPECIAL_TOKENS

GENERIC = "PreTrained"
FAMILIES = {
    "Bert": (
        *("Bert", "DistilBert", "Electra", "MobileBert", "ConvBert", "SqueezeBert", "LayoutLM"),
        *("DPRContextEncoder", "DPRQuestionEncoder"),
    ),
    "MPNet": ("MPNet",),
    "Roberta": ("Roberta",),
    "XLMRoberta": ("XLMRoberta",),
    "Albert": ("Albert",),
    "OpenAIGPT": ("OpenAIGPT",),
    GENERIC: (GENERIC, "TokenizersBackend"),
}
CLASS_BY_MODEL_TYPE = {
    **dict.fromkeys(("bert", "electra", "mobilebert", "convbert", "squeezebert", "layoutlm", "distilbert"), "Bert"),
    **dict.fromkeys(("ernie", "megatron-bert", "nomic_bert"), "Bert"),
    **{"mpnet": "MPNet", "roberta": "Roberta", "xlm-roberta": "XLMRoberta", "albert": "Albert"},
    "openai-gpt": "OpenAIGPT",
}
MODEL_BY_FAMILY = {"Roberta": "BPE", "XLMRoberta": "Unigram", "Albert": "Unigram"}

_ROBERTA_TOKENS = ROBERTA_SPECIAL_TOKENS | {"bos": "<s>", "eos": "</s>"}
_DEFAULT_TOKENS: dict[str | None, Mapping[str, Any]] = {
    "Bert": SPECIAL_TOKENS,
    "MPNet": _ROBERTA_TOKENS | {"unk": "[UNK]"},
    "Roberta": _ROBERTA_TOKENS,
    "XLMRoberta": _ROBERTA_TOKENS,
    "Albert": SPECIAL_TOKENS | {"unk": "<unk>", "pad": "<pad>", "bos": "[CLS]", "eos": "[SEP]"},
    "OpenAIGPT": {"unk": "<unk>"},
}


def get_family(class_name: str) -> str | None:
    return next((family for family, class_names in FAMILIES.items() if class_name in class_names), None)


def get_default_tokens(family: str | None) -> dict[str, Any]:
    """The default special tokens of `family`, as entries of tokenizer_config.json."""
    return {f"{role}_token": token for role, token in _DEFAULT_TOKENS.get(family, {}).items()}


def get_model_type(tokenizer_json: Mapping[str, Any]) -> str:
    """The model type, inferred from its keys for older files that omit it."""
    model = tokenizer_json["model"]
    return model.get("type") or ("BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece")


def build_steps(family: str, tokenizer_json: Mapping[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that a class of `MODEL_BY_FAMILY` replaces in `tokenizer_json`, apart from the template."""
    model = tokenizer_json["model"]
    if family == "Roberta":
        byte_level = {"type": "ByteLevel", "add_prefix_space": bool(settings.get("add_prefix_space"))}
        return {
            "model": {"type": "BPE", "vocab": model["vocab"], "merges": model["merges"]},
            "normalizer": None,
            "pre_tokenizer": byte_level | {"trim_offsets": True},
            "decoder": byte_level | {"trim_offsets": True},
        }

    normalizers: list[dict[str, Any]] = []
    if family == "Albert":
        normalizers += [{"type": "Replace", "pattern": {"String": quotes}, "content": '"'} for quotes in ("``", "''")]
        normalizers += [] if settings.get("keep_accents") else [{"type": "NFKD"}, {"type": "StripAccents"}]
        normalizers += [{"type": "Lowercase"}] if settings.get("do_lower_case", True) else []
    json_normalizer = tokenizer_json.get("normalizer") or {}
    normalizers += [
        step for step in json_normalizer.get("normalizers", [json_normalizer]) if step.get("type") == "Precompiled"
    ][:1]
    prepend_scheme = "always" if settings.get("add_prefix_space", True) else "never"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme}
    return {
        "model": {"type": "Unigram", "vocab": model["vocab"], "unk_id": 1 if family == "Albert" else 3},
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "decoder": metaspace,
    }
