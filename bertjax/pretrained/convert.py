"""Maps parameter names between bertjax and transformers' BERT and ModernBERT, in both directions."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from bertjax.models.config import HeadConfig, ModelConfig

FlatParams = dict[str, np.ndarray]  # bertjax names look like "encoder/layer_0/attention/query/kernel".


class WeightMapping(NamedTuple):
    hf_name: str
    bertjax_names: tuple[str, ...]  # Several when transformers concatenates them along the output axis.
    shape: tuple[int, ...]  # In transformers.

    @property
    def is_transposed(self) -> bool:
        return self.bertjax_names[0].endswith("/kernel")  # PyTorch stores [outputs, inputs].


def build_weight_mappings(config: ModelConfig, head: HeadConfig | None = None) -> list[WeightMapping]:
    """The encoder's weights, then those of the task `head`, or else of the pre-training heads."""
    mappings: list[WeightMapping] = []
    hidden_size, intermediate_size = config.width, config.intermediate_size

    def add_module(hf_name: str, weight: str, shape: tuple[int, ...], *path: str, bias: bool = config.biases) -> None:
        mappings.append(WeightMapping(f"{hf_name}.weight", tuple(f"{name}/{weight}" for name in path), shape))
        if bias:
            mappings.append(WeightMapping(f"{hf_name}.bias", tuple(f"{name}/bias" for name in path), shape[:1]))

    def add_dense(hf_name: str, *path: str, inputs: int = hidden_size, outputs: int = hidden_size) -> None:
        add_module(hf_name, "kernel", (outputs * len(path), inputs), *path)

    def add_norm(hf_name: str, path: str) -> None:
        add_module(hf_name, "scale", (hidden_size,), path)

    def add_embedding(hf_name: str, path: str, rows: int) -> None:
        add_module(hf_name, path, (rows, hidden_size), "encoder/embeddings", bias=False)

    if config.pre_norm:
        add_embedding("model.embeddings.tok_embeddings", "words", config.vocab_size)
        add_norm("model.embeddings.norm", "encoder/embeddings/norm")
        for i in range(config.layers):
            hf_name, path = f"model.layers.{i}", f"encoder/layer_{i}"
            add_dense(f"{hf_name}.attn.Wqkv", *(f"{path}/attention/{name}" for name in ("query", "key", "value")))
            add_dense(f"{hf_name}.attn.Wo", f"{path}/attention/out")
            add_dense(f"{hf_name}.mlp.Wi", f"{path}/feed_forward/up", outputs=2 * intermediate_size)
            add_dense(f"{hf_name}.mlp.Wo", f"{path}/feed_forward/down", inputs=intermediate_size)
            # bertjax groups a norm with the preceding sublayer, and ModernBERT with the following one.
            next_norm = f"model.layers.{i + 1}.attn_norm" if i + 1 < config.layers else "model.final_norm"
            add_norm(f"{hf_name}.mlp_norm", f"{path}/attention_norm")
            add_norm(next_norm, f"{path}/feed_forward_norm")
    else:
        add_embedding("bert.embeddings.word_embeddings", "words", config.vocab_size)
        add_embedding("bert.embeddings.position_embeddings", "positions", config.max_positions)
        add_embedding("bert.embeddings.token_type_embeddings", "segments", config.segments)
        add_norm("bert.embeddings.LayerNorm", "encoder/embeddings/norm")
        for i in range(config.layers):
            hf_name, path = f"bert.encoder.layer.{i}", f"encoder/layer_{i}"
            for name in ("query", "key", "value"):
                add_dense(f"{hf_name}.attention.self.{name}", f"{path}/attention/{name}")
            add_dense(f"{hf_name}.attention.output.dense", f"{path}/attention/out")
            add_norm(f"{hf_name}.attention.output.LayerNorm", f"{path}/attention_norm")
            add_dense(f"{hf_name}.intermediate.dense", f"{path}/feed_forward/up", outputs=intermediate_size)
            add_dense(f"{hf_name}.output.dense", f"{path}/feed_forward/down", inputs=intermediate_size)
            add_norm(f"{hf_name}.output.LayerNorm", f"{path}/feed_forward_norm")
        if config.pooler:
            add_dense("bert.pooler.dense", "encoder/pooler")

    if head:
        name = "qa_outputs" if head.form == "spans" and not config.pre_norm else "classifier"
        add_module(name, "kernel", (head.output_count, hidden_size), "head", bias=True)
        return mappings
    add_dense("head.dense" if config.pre_norm else "cls.predictions.transform.dense", "mlm/transform")
    add_norm("head.norm" if config.pre_norm else "cls.predictions.transform.LayerNorm", "mlm/norm")
    if config.pooler:
        add_dense("cls.seq_relationship", "nsp", outputs=2)
    bias = "decoder.bias" if config.pre_norm else "cls.predictions.bias"
    return [*mappings, WeightMapping(bias, ("mlm/bias",), (config.vocab_size,))]


def to_transformers(
    config: ModelConfig, params: Mapping[str, np.ndarray], head: HeadConfig | None = None
) -> FlatParams:
    hf_tensors = {}
    for mapping in build_weight_mappings(config, head):
        if mapping.bertjax_names[0] in params:
            tensor = np.concatenate([params[name] for name in mapping.bertjax_names], axis=-1)
            hf_tensors[mapping.hf_name] = np.ascontiguousarray(tensor.T if mapping.is_transposed else tensor)
    return hf_tensors | (make_identity_head_transform(hf_tensors) if head and config.pre_norm else {})


def from_transformers(
    config: ModelConfig, hf_tensors: Mapping[str, np.ndarray], head: HeadConfig | None = None
) -> FlatParams:
    params: FlatParams = {}
    for mapping in build_weight_mappings(config, head):
        if mapping.hf_name in hf_tensors:
            tensor = hf_tensors[mapping.hf_name].T if mapping.is_transposed else hf_tensors[mapping.hf_name]
            params.update(
                zip(mapping.bertjax_names, np.split(tensor, len(mapping.bertjax_names), axis=-1), strict=True)
            )
    return params


def make_identity_head_transform(hf_tensors: Mapping[str, np.ndarray]) -> FlatParams:
    """Identity weights for the dense layer and norm that ModernBERT, unlike bertjax, has before a task head.

    They invert the scale of the encoder's final norm and then apply that norm again.
    """
    scale_D = hf_tensors["model.final_norm.weight"]
    return {"head.dense.weight": np.diag(1 / np.where(scale_D, scale_D, 1)), "head.norm.weight": scale_D.copy()}
