"""Model and task head configs. The defaults are BERT-Base as published."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from bertjax.core.config import RegisteredConfig, require
from bertjax.core.types import Array, Module

if TYPE_CHECKING:
    from bertjax.models.attention import Attention

# Fields that determine what a set of weights computes. The others affect only initialization or execution.
ARCHITECTURE_FIELDS = (
    *("vocab_size", "layers", "width", "heads", "feed_forward_width", "max_positions", "segments", "pooler"),
    *("activation", "norm_epsilon", "positions", "pre_norm", "gated", "biases", "window", "global_every"),
    "kept_heads",
)
# ModernBERT's architecture (Warner et al. 2024).
MODERNBERT_FIELDS: dict[str, Any] = {
    **{"positions": "rotary", "pre_norm": True, "gated": True},
    **{"biases": False, "segments": 0, "pooler": False},
}
ROTARY_BASE = 10_000.0
InferenceDtype = Literal["float32", "mixed", "bfloat16"]


def compute_rotary_frequencies(head_dim: int) -> list[float]:
    return [ROTARY_BASE ** (-channel / head_dim) for channel in range(0, head_dim, 2)]


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(RegisteredConfig):
    """The interface that tasks require of any encoder config."""

    kind = "bert"  # The default for stored configs that have no `kind`.
    packs: ClassVar[bool] = False  # Whether sequence packing is supported. If not, each row holds one sequence.
    causal: ClassVar[bool] = False  # Whether a token's output depends on no later token.
    is_bert: ClassVar[bool] = False  # BERT, or a variant that uses its heads and recipes.

    vocab_size: int = 30522  # Size of the vocabulary to train. An existing vocabulary overrides it.

    @property
    def longest(self) -> int | None:
        """The maximum sequence length in tokens, or None if it is unlimited."""
        return None

    def build(self) -> Module:
        """Build the module that maps `Tokens` to `Features`. Import it here, so that parsing configs needs no JAX."""
        raise NotImplementedError

    def compute_constant_params(self, tokens: Sequence[str]) -> dict[str, Array]:
        """Parameters, by path, that are derived from the vocabulary and are never trained."""
        return {}


@dataclass(frozen=True, kw_only=True)
class ModelConfig(EncoderConfig):
    kind = "bert"
    packs = is_bert = True
    glorot: ClassVar[bool] = False  # Whether kernels use Glorot initialization instead of stddev 0.02.

    layers: int = 12  # Number of Transformer layers.
    width: int = 768  # Hidden size: the dimension of the embeddings and of each layer's output.
    heads: int = 12  # Number of attention heads. Must divide the hidden size.
    kept_heads: int | None = None  # Attention heads left after pruning, at the same head size. None keeps all.
    feed_forward_width: int | None = None  # Intermediate size of the feed-forward network. None is 4 x the hidden size.
    max_positions: int = 512  # Maximum sequence length in tokens, and the number of learned position embeddings.
    segments: int = 2  # Number of segment (token type) embeddings. 0 disables them.
    pooler: bool = True  # Apply a dense layer and tanh to [CLS]. Next-sentence prediction requires it.
    # Activation function of the feed-forward network and MLM head. "gelu" is exact, "gelu_tanh" its approximation.
    activation: Literal["gelu_tanh", "gelu", "relu"] = "gelu_tanh"
    norm_epsilon: float = 1e-12  # Epsilon added to the variance in layer normalization.

    positions: Literal["learned", "rotary"] = "learned"  # Position encoding: learned absolute embeddings, or RoPE.
    pre_norm: bool = False  # Normalize each sublayer's input (pre-norm) instead of the residual sum (post-norm).
    gated: bool = False  # Use a gated linear unit in the feed-forward network (GeGLU with GELU).
    biases: bool = True  # Use bias terms in dense layers and layer norms.
    # Sliding-window attention: tokens attended on each side in local layers. None makes all layers global.
    window: int | None = None
    global_every: int = 3  # With model.window, every Nth layer uses global attention, starting with the first.

    # Position initialization. "neighbours" makes two heads in each lower layer attend to adjacent tokens.
    position_start: Literal["random", "sinusoidal", "neighbours"] = "random"
    dropout: float = 0.1  # Dropout rate of the embeddings and of each sublayer's output.
    attention_dropout: float = 0.1  # Dropout rate of the attention probabilities.

    # Compute dtype (mixed precision). "mixed": float32 activations, bfloat16 matmul inputs. "float8": bfloat16
    # activations, FP8 matmul inputs. "auto": bfloat16 on TPUs and Ampere or later GPUs, "mixed" on AVX512-BF16 CPUs if
    # model.width >= 128, else float32.
    dtype: Literal["auto", "float32", "mixed", "bfloat16", "float8"] = "auto"
    # Kernel backend: "plain" (XLA), "cudnn" (Ampere or later), "pallas" (Hopper) or "splash" (TPU). "auto" selects the
    # first supported of pallas, cudnn and plain.
    kernels: Literal["auto", "plain", "cudnn", "pallas", "splash"] = "auto"
    remat: bool = False  # Gradient checkpointing: recompute each layer in the backward pass to save memory.

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "layers", "width", "heads", "feed_forward_width", "max_positions", "global_every")
        for name in (*sizes, "window", "norm_epsilon", "kept_heads"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name}={value} must be above 0.")
        require(
            self.live_heads <= self.heads, f"model.kept_heads={self.kept_heads} is more than model.heads={self.heads}."
        )
        require(self.segments >= 0, f"model.segments={self.segments} must be 0 or more.")
        for name in ("dropout", "attention_dropout"):
            require(0 <= getattr(self, name) < 1, f"model.{name}={getattr(self, name)} must be in [0, 1).")
        require(
            self.width % self.heads == 0,
            f"model.width={self.width} does not split over model.heads={self.heads}. "
            "Set model.width to a multiple of model.heads. BERT uses a head size of 64.",
        )
        require(
            self.positions == "learned" or self.width // self.heads % 2 == 0,
            f"model.positions=rotary needs an even head size, not {self.width // self.heads}. Change model.heads.",
        )

    @property
    def longest(self) -> int:
        return self.max_positions

    def build(self) -> Module:
        from bertjax.models.bert import Bert

        return Bert(self)

    def attention(self) -> type["Attention"]:
        """The attention class of each layer. Override to return a subclass."""
        from bertjax.models.attention import Attention

        return Attention

    @property
    def live_heads(self) -> int:
        return self.kept_heads or self.heads

    @property
    def all_head_size(self) -> int:
        return self.width // self.heads * self.live_heads

    @property
    def intermediate_size(self) -> int:
        return self.feed_forward_width or 4 * self.width

    def get_attention_window(self, layer: int) -> int | None:
        return self.window if layer % self.global_every else None

    def compute_flops_per_token(self, length: int, masked_fraction: float) -> float:
        """Forward and backward matmul FLOPs per token. The last layer and MLM head run at masked positions only."""
        width = self.width
        kv_cost = 2 * width * self.all_head_size
        query_cost = 2 * (width + length) * self.all_head_size + (2 + self.gated) * width * self.intermediate_size
        head_cost = width**2 + width * self.vocab_size
        return 6 * (self.layers * kv_cost + (self.layers - 1) * query_cost + masked_fraction * (query_cost + head_cost))


@dataclass(frozen=True, kw_only=True)
class ColumnsConfig:
    """The table columns that a model was trained on. An empty name means that the column is auto-detected."""

    text: str = ""  # Name of the input text column. Empty means auto-detect.
    pair: str = ""  # Name of the second text column, for sentence pairs. Empty means auto-detect.
    labels: tuple[str, ...] = ()  # Names of the label columns. Empty means auto-detect.
    header: tuple[str, ...] = ()  # Names of all columns of the training table.


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    """The task head that fine-tuning adds to an encoder."""

    # Task type: text classification, token classification, extractive question answering or multiple choice.
    form: Literal["classification", "tagging", "spans", "choice"] = "classification"
    labels: tuple[str, ...] = ()  # Label name of each output. Empty for question answering and multiple choice.
    # Problem type: single-label (softmax), multi-label (sigmoid) or regression.
    problem: Literal["single", "multi", "regression"] = "single"
    dropout: float = 0.1  # Dropout rate of the task head's input.
    # Input of the head. "published": the pooler, or the last layer for token-level tasks. "last": the last layer.
    # "mix": a learned weighted sum of all layers. Text-level tasks mean-pool "last" and "mix".
    features: Literal["published", "last", "mix"] = "published"
    lstm_layers: int = 0  # Number of BiLSTM layers between the encoder and the output layer, as in ELMo.
    lstm_width: int = 200  # Hidden size of each direction of the head's BiLSTM layers.
    word_width: int = 0  # Size of extra token embeddings concatenated to the BiLSTM's input. 0 disables them.
    lm_weight: float = 0.0  # Weight of the auxiliary next-token prediction loss, as in GPT. 0 disables it.
    mean: float = 0.0  # Target mean for regression. The prediction is mean + spread * output.
    spread: float = 1.0  # Target standard deviation for regression. The prediction is mean + spread * output.

    columns: ColumnsConfig = ColumnsConfig()  # The table columns that the model was trained on.
    pairs: bool = False  # Classification: whether the model was trained on sentence pairs.
    context: bool = False  # Token classification: encode each sentence with its neighboring sentences in the document.
    stride: int = 128  # Question answering: tokens between the starts of consecutive context windows.
    # Question answering: maximum answer length in tokens. The paper's 30 excludes 2% of Arabic or Hindi answers.
    longest_answer: int = 64
    # Question answering: predict no answer if its score exceeds the best span's by more than this. None always answers.
    null_threshold: float | None = None

    def __post_init__(self) -> None:
        require(0 <= self.dropout < 1, f"task.head.dropout={self.dropout} must be in [0, 1).")
        for name in ("lstm_layers", "word_width", "lm_weight"):
            require(getattr(self, name) >= 0, f"task.head.{name}={getattr(self, name)} must be 0 or more.")
        has_token_features = self.features != "published" or not self.lstm_layers
        require(has_token_features, "task.head.lstm_layers needs task.head.features to be last or mix.")
        for name in ("spread", "stride", "longest_answer", "lstm_width"):
            require(getattr(self, name) > 0, f"task.head.{name}={getattr(self, name)} must be above 0.")

    @property
    def output_count(self) -> int:
        return {"spans": 2, "choice": 1}.get(self.form, len(self.labels))

    @property
    def per_token(self) -> bool:
        return self.form in ("tagging", "spans")
