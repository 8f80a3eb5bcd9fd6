"""`bertjax export`: writes a model directory in the transformers format."""

from pathlib import Path
from typing import Any

import safetensors.numpy
from flax.traverse_util import flatten_dict

from bertjax.commands.finetuning.ancestry import collect_digests, get_split_record
from bertjax.commands.finetuning.training_record import write_digests, write_split_record
from bertjax.core.config import require
from bertjax.core.errors import ConfigError
from bertjax.core.files import read_json, write_json
from bertjax.core.hub import has_file, is_hub_name
from bertjax.core.temporary import create_temporary_directory
from bertjax.inference.predictor import Predictor
from bertjax.models.config import HeadConfig, ModelConfig
from bertjax.models.task_head import fold_target_scaling
from bertjax.pretrained.convert import to_transformers
from bertjax.pretrained.hf_config import to_hf_config
from bertjax.pretrained.model_card import render_model_card
from bertjax.pretrained.sentence_transformers import MODULES_FILE, write_pooling
from bertjax.pretrained.task_heads import HF_CLASS_SUFFIXES, to_hf_head_config
from bertjax.pretrained.tensor_files import SAFETENSORS_FILE
from bertjax.runs.loading import LoadedModel, open_model
from bertjax.text.export import export_tokenizer

_METRIC_SUFFIXES = (
    "loss",
    "accuracy",
    "f1",
    "precision",
    "recall",
    "exact_match",
    "matthews",
    "pearson",
    "spearman",
    "rmse",
)
_MAX_UNCHECKED_WEIGHT = 1e3  # Only a diverged run exceeds it, so a normal export compiles nothing.


def export_model(model: str, output_directory: Path, encoder_only: bool = False) -> dict[str, Any]:
    require(
        not output_directory.exists() or (output_directory.is_dir() and not any(output_directory.iterdir())),
        f"{output_directory} exists. Choose another --out.",
    )
    return write_model(open_model(model), output_directory, encoder_only)


def write_model(loaded_model: LoadedModel, output_directory: Path, encoder_only: bool = False) -> dict[str, Any]:
    config, tokenizer, head = loaded_model.config, loaded_model.tokenizer, None if encoder_only else loaded_model.head
    require(
        config.kind == ModelConfig.kind,
        f"{loaded_model.name} is a {config.kind} model, and only BERT itself is exported. Open it with `bertjax.load`.",
    )
    require(
        not (head and head.lstm_layers), f"The head of {loaded_model.name} has LSTM layers. Export with --encoder_only."
    )
    hf_config = to_hf_config(config, head) | (to_hf_head_config(head, loaded_model.output_activation) if head else {})
    params = fold_target_scaling(loaded_model.params, head) if head else loaded_model.params
    if encoder_only:
        params = {"encoder": params["encoder"]}
    architecture = ("ModernBert" if config.pre_norm else "Bert") + _get_hf_class_suffix(params, head)
    hf_config |= {"architectures": [architecture], "dtype": "float32"}
    hf_config |= {"pad_token_id": tokenizer.pad_id, "cls_token_id": tokenizer.cls_id, "sep_token_id": tokenizer.sep_id}
    hf_config |= {"bos_token_id": tokenizer.cls_id, "eos_token_id": tokenizer.sep_id}
    if len(digests := collect_digests(loaded_model)):
        hf_config.setdefault("bertjax", {})  # Tells a reader to look for the training record.
    tensors = to_transformers(config, flatten_dict(params, sep="/"), head)
    if loaded_model.run and any(
        max(tensor.max(), -tensor.min()) > _MAX_UNCHECKED_WEIGHT for tensor in tensors.values()
    ):
        Predictor(loaded_model).embed_texts(["a"])  # Raises DataError if the outputs overflow.

    try:
        output_directory.parent.mkdir(parents=True, exist_ok=True)
        # Write to a sibling directory and rename it, so that `output_directory` appears atomically.
        with create_temporary_directory(".bertjax-export-", output_directory.parent) as temporary_directory:
            staging_directory = Path(temporary_directory, "model")
            export_tokenizer(
                tokenizer,
                staging_directory,
                max_length=loaded_model.max_length,
                has_token_types=config.segments > 1,
                has_task_head=bool(head),
            )
            write_json(staging_directory / "config.json", hf_config)
            safetensors.numpy.save_file(tensors, staging_directory / SAFETENSORS_FILE, metadata={"format": "pt"})
            # safetensors creates the file with mode 0600, regardless of the umask.
            (staging_directory / SAFETENSORS_FILE).chmod((staging_directory / "config.json").stat().st_mode)
            if loaded_model.directory and has_file(loaded_model.directory / MODULES_FILE) and not loaded_model.head:
                write_pooling(
                    staging_directory,
                    loaded_model.pooling,
                    config.width,
                    loaded_model.max_length,
                    loaded_model.directory,
                )
            write_digests(staging_directory, digests)
            if head and (record := get_split_record(loaded_model)):
                write_split_record(staging_directory, record)
            model_card = render_model_card(
                architecture,
                config,
                tokenizer,
                head,
                **_get_training_summary(loaded_model, include_metrics=not encoder_only),
            )
            (staging_directory / "README.md").write_text(model_card, "utf-8")
            staging_directory.rename(output_directory)
    except (OSError, safetensors.SafetensorError) as error:
        raise ConfigError(f"Cannot write {output_directory}: {error}. Choose another --out.") from None
    return {"out": str(output_directory), "architecture": architecture, "tensors": len(tensors)}


def _get_hf_class_suffix(params: dict[str, Any], head: HeadConfig | None) -> str:
    """Return the suffix of the transformers class whose weights are all in `params`."""
    if head:
        return HF_CLASS_SUFFIXES[head.form]
    if "nsp" in params:
        return "ForPreTraining" if "mlm" in params else "ForNextSentencePrediction"
    return "ForMaskedLM" if "mlm" in params else "Model"


def _get_training_summary(loaded_model: LoadedModel, include_metrics: bool) -> dict[str, Any]:
    """Return the model card's fields. The card may be published, so it includes hub names but no local paths."""
    if loaded_model.run is None:
        return {"base": loaded_model.name if is_hub_name(loaded_model.name) else None, "training": {}, "scores": {}}
    run, experiment = loaded_model.run, loaded_model.run.read_experiment()
    step, train = loaded_model.step or run.selected_step, experiment.train
    report = (
        read_json(run.report_path) if include_metrics and step == run.selected_step and run.report_path.exists() else {}
    )
    return {
        "base": experiment.init_from if is_hub_name(experiment.init_from or "") else None,
        "training": {
            "Task": getattr(experiment.task, "name", experiment.task.kind),
            "Steps": f"{step:,}, with a batch size of {train.batch_size}",
            "Peak learning rate": train.learning_rate,
        },
        "seen_count": report.get("seen_in_training", 0),
        "scores": {
            name: value
            for name, value in report.items()
            if name.endswith(_METRIC_SUFFIXES) and isinstance(value, float)
        },
    }
