"""Configs of the word-level baseline models."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from bertjax.core.config import require
from bertjax.core.types import Module
from bertjax.models.config import EncoderConfig


@dataclass(frozen=True, kw_only=True)
class WordsConfig(EncoderConfig):
    """A model whose vocabulary is the most frequent words of its training text."""

    architecture: ClassVar[tuple[str, ...]]  # The fields that cannot change after training.

    min_count: int = 1  # Minimum frequency of a vocabulary word. Rarer words map to [UNK].
    cased: bool = False  # Preserve case instead of lowercasing the text.

    def __post_init__(self) -> None:
        self.require_positive("vocab_size", "min_count")

    def require_positive(self, *names: str) -> None:
        for name in names:
            require(getattr(self, name) > 0, f"model.{name}={getattr(self, name)} must be above 0.")

    def require_probabilities(self, *names: str) -> None:
        for name in names:
            require(0 <= getattr(self, name) < 1, f"model.{name}={getattr(self, name)} must be in [0, 1).")


@dataclass(frozen=True, kw_only=True)
class EmbeddedConfig(WordsConfig):
    """A model with word embeddings at `embeddings/words`, which word2vec or GloVe vectors can initialize."""

    embedding_width: int = 300  # Word embedding size. Vectors passed with --init override it.
    dropout: float = 0.0  # Dropout rate of the word embeddings and between layers.
    word_dropout: float = 0.0  # Probability of zeroing a word's embedding, for robustness to unknown words.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("embedding_width")
        self.require_probabilities("dropout", "word_dropout")


@dataclass(frozen=True, kw_only=True)
class WordVectorsConfig(EmbeddedConfig):
    kind = "word_vectors"
    architecture = ("vocab_size", "cased", "embedding_width")

    add_contexts: bool = False  # Use the sum of the word and context embeddings as the word vector, as in GloVe.

    def build(self) -> Module:
        from bertjax.models.baselines.word_vectors import WordVectorEncoder

        return WordVectorEncoder(self)


@dataclass(frozen=True, kw_only=True)
class BagConfig(WordsConfig):
    """A bag-of-words model, which ignores word order."""

    weighting: Literal["tfidf", "counts"] = "tfidf"  # Bag-of-words weighting: TF-IDF or raw counts.


@dataclass(frozen=True, kw_only=True)
class MlpConfig(BagConfig, EmbeddedConfig):
    kind = "mlp"
    architecture = ("vocab_size", "cased", "embedding_width", "weighting", "layers")

    layers: int = 1  # Number of hidden layers, each sized by model.embedding_width. 0 gives a linear model.

    def __post_init__(self) -> None:
        super().__post_init__()
        require(self.layers >= 0, f"model.layers={self.layers} must be 0 or more.")

    def build(self) -> Module:
        from bertjax.models.baselines.mlp import Mlp

        return Mlp(self)


@dataclass(frozen=True, kw_only=True)
class BoostedTreesConfig(BagConfig):
    """XGBoost. `train.steps` is the maximum number of boosting rounds, and `train.learning_rate` the shrinkage."""

    kind = "trees"
    architecture = ("vocab_size", "cased", "weighting")

    depth: int = 3  # Maximum depth of each tree, from 1 to 10.
    bins: int = 4  # Histogram bins per feature. Word presence carries most of the signal, so more bins overfit.
    min_child_weight: float = 0.0  # Minimum sum of Hessians in a leaf. Larger values regularize more.
    column_share: float = 0.2  # Fraction of the features (words) sampled for each tree.
    rounds: int = 1  # Number of boosting rounds in the trained model. Training sets it.
    outputs: int = 1  # Number of trees per boosting round, one for each output. Training sets it.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("rounds", "outputs")
        require(0 < self.depth <= 10, f"model.depth={self.depth} must be from 1 to 10.")
        require(self.bins > 1, f"model.bins={self.bins} must be 2 or more.")
        require(self.min_child_weight >= 0, f"model.min_child_weight={self.min_child_weight} must be 0 or more.")
        require(0 < self.column_share <= 1, f"model.column_share={self.column_share} must be above 0 and at most 1.")

    def build(self) -> Module:
        from bertjax.models.baselines.trees import BoostedTrees

        return BoostedTrees(self)


@dataclass(frozen=True, kw_only=True)
class TextCnnConfig(EmbeddedConfig):
    kind = "textcnn"
    architecture = ("vocab_size", "cased", "embedding_width", "windows", "maps")

    windows: tuple[int, ...] = (3, 4, 5)  # Convolution kernel sizes, in words.
    maps: int = 100  # Number of feature maps (filters) for each kernel size.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("maps")
        require(
            min(self.windows, default=0) > 0,
            f"model.windows={list(self.windows)} must list kernel sizes above 0, such as [3,4,5].",
        )

    def build(self) -> Module:
        from bertjax.models.baselines.textcnn import TextCnn

        return TextCnn(self)


@dataclass(frozen=True, kw_only=True)
class RecurrentConfig(EmbeddedConfig):
    kind = "recurrent"
    architecture = ("vocab_size", "cased", "embedding_width", "cell", "width", "layers", "bidirectional", "pooling")

    cell: Literal["rnn", "lstm", "gru"] = "lstm"  # Recurrent cell type: Elman RNN, LSTM or GRU.
    width: int = 128  # Hidden size of each direction.
    layers: int = 1  # Number of stacked recurrent layers.
    bidirectional: bool = True  # Run each layer in both directions and concatenate the outputs.
    pooling: Literal["last", "max", "attention"] = "max"  # Pooling over time: final state, maximum or attention.
    # Compute dtype. "mixed": bfloat16 matmul inputs. "auto": "mixed" on AVX512-BF16 CPUs if the hidden size is at least
    # 128, else float32.
    dtype: Literal["auto", "float32", "mixed"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("width", "layers")

    def build(self) -> Module:
        from bertjax.models.baselines.rnn import RecurrentEncoder

        return RecurrentEncoder(self)


@dataclass(frozen=True, kw_only=True)
class EsimConfig(EmbeddedConfig):
    kind = "esim"
    architecture = ("vocab_size", "cased", "embedding_width", "width", "align")

    width: int = 300  # Hidden size of each direction of the BiLSTM layers.
    align: bool = True  # Use soft alignment (cross-attention). Without it, the two texts interact only after pooling.

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("width")

    def build(self) -> Module:
        from bertjax.models.baselines.esim import Esim

        return Esim(self)
