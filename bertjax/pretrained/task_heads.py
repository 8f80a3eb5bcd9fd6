"""Converts between `HeadConfig` and the entries of transformers' `config.json`."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from bertjax.core.config import from_dict, to_dict
from bertjax.core.errors import DataError
from bertjax.models.config import HeadConfig

OutputActivation = Literal["identity", "sigmoid"]
HF_CLASS_SUFFIXES: dict[Any, str] = {
    "classification": "ForSequenceClassification",
    "tagging": "ForTokenClassification",
    "spans": "ForQuestionAnswering",
    "choice": "ForMultipleChoice",
}
_HF_PROBLEM_TYPES: dict[Any, str] = {
    "single": "single_label_classification",
    "multi": "multi_label_classification",
    "regression": "regression",
}
# Fields for which transformers has no entry. They are stored under the key "bertjax".
_BERTJAX_ONLY_FIELDS = ("columns", "pairs", "context", "stride", "longest_answer", "null_threshold")
_TORCH_ACTIVATIONS: dict[OutputActivation, str] = {
    "identity": "torch.nn.modules.linear.Identity",
    "sigmoid": "torch.nn.modules.activation.Sigmoid",
}


def parse_head_config(hf_config: Mapping[str, Any], name: str) -> HeadConfig | None:
    """The task head that `hf_config` describes, if any. `name` identifies the model in errors."""
    architectures = tuple(map(str, hf_config.get("architectures") or ()))
    task_type = next(
        (
            task_type
            for task_type, suffix in HF_CLASS_SUFFIXES.items()
            if any(class_name.endswith(suffix) for class_name in architectures)
        ),
        None,
    )
    if task_type is None:
        return None
    dropout = hf_config.get("classifier_dropout")
    dropout = hf_config.get("hidden_dropout_prob", 0.1) if dropout is None else dropout
    parsed = {key: value for key, value in (hf_config.get("bertjax") or {}).items() if key in _BERTJAX_ONLY_FIELDS}
    head = from_dict(HeadConfig, parsed | {"form": task_type, "dropout": dropout})
    if task_type in ("spans", "choice"):
        return head

    # transformers omits id2label when it has the default value.
    label_count = hf_config.get("num_labels") or hf_config.get("_num_labels") or 2
    id2label = hf_config.get("id2label") or {str(index): f"LABEL_{index}" for index in range(label_count)}
    if not isinstance(id2label, dict) or set(id2label) != set(map(str, range(len(id2label)))):
        raise DataError(f"In the config.json of {name}, id2label should name the outputs 0, 1, 2 and so on. Fix it.")
    labels = tuple(str(id2label[str(index)]) for index in range(len(id2label)))
    default_problem = "regression" if len(labels) == 1 else "single"
    problem: Any = next(
        (
            parsed
            for parsed, hf_problem_type in _HF_PROBLEM_TYPES.items()
            if hf_problem_type == hf_config.get("problem_type")
        ),
        default_problem,
    )
    return replace(head, labels=labels, problem=problem if task_type == "classification" else "single")


def parse_output_activation(
    hf_config: Mapping[str, Any], sentence_transformers_config: Mapping[str, Any], name: str
) -> OutputActivation:
    """The activation of a single-output head. By default, both reference libraries treat the output as a logit."""
    activation_path = sentence_transformers_config.get("activation_fn") or (
        hf_config.get("sentence_transformers") or {}
    ).get("activation_fn")
    activation_path = activation_path or hf_config.get("sbert_ce_default_activation_function")
    if not activation_path:
        return "identity" if hf_config.get("problem_type") == "regression" else "sigmoid"
    for activation in _TORCH_ACTIVATIONS:
        if str(activation_path).rpartition(".")[2].lower() == activation:
            return activation
    raise DataError(f"{name} passes its score through {activation_path}. bertjax can only apply Identity or Sigmoid.")


def to_hf_head_config(head: HeadConfig, output_activation: OutputActivation) -> dict[str, Any]:
    entries: dict[str, Any] = {
        "classifier_dropout": head.dropout,
        "bertjax": {key: value for key, value in to_dict(head).items() if key in _BERTJAX_ONLY_FIELDS},
    }
    if head.form in ("classification", "tagging"):
        entries["id2label"] = dict(enumerate(head.labels))
        entries["label2id"] = {label: index for index, label in enumerate(head.labels)}
    if head.form == "classification" and output_activation == "identity":
        entries["problem_type"] = _HF_PROBLEM_TYPES[head.problem]
    if head.problem == "regression":
        entries["sentence_transformers"] = {"activation_fn": _TORCH_ACTIVATIONS[output_activation]}
    return entries
