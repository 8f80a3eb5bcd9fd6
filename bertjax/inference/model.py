"""`bertjax.load`: a model to use from Python."""

import pkgutil
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from bertjax.core.config import require
from bertjax.core.files import PathLike
from bertjax.core.log import create_progress_bar
from bertjax.core.types import Array, Module, PyTree, Tokens
from bertjax.inference.engine import ProgressCallback, make_progress_callback
from bertjax.inference.features import extract_token_features, iterate_word_spans
from bertjax.inference.finite import check_finite_outputs
from bertjax.inference.inputs import is_single_input, parse_examples, parse_texts
from bertjax.inference.predictor import Predictor
from bertjax.inference.visualization import AttentionWeights, Entities, FilledMasks
from bertjax.models.config import InferenceDtype
from bertjax.runs.loading import open_model
from bertjax.tasks.finetuning.processor import softmax

TEXTS_PER_CHUNK = 32768  # The maximum number of tokenized texts in memory at once.


class Model:
    """A trained encoder, with its head if it has one.

    A method takes a string or a pair `(first, second)` and gives one result, or takes a list of those or a pandas
    column and gives a result for each, in order.

    Attributes:
        module: The pure Flax module: `module.apply({"params": params}, tokens)`.
        max_length: The maximum sequence length of `embed` and `predict`.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._loaded_model = predictor, predictor.loaded_model
        self.name, self.tokenizer, self.head = (
            self._loaded_model.name,
            self._loaded_model.tokenizer,
            self._loaded_model.head,
        )
        self.config, self.module, self.max_length = predictor.config, predictor.module, predictor.max_length
        self._params: PyTree = None

    def __repr__(self) -> str:
        return f"<{self.config.kind} model {self.name}{f', for {self.head.form}' if self.head else ''}>"

    @property
    def params(self) -> PyTree:
        """The module's parameters. Assign trained ones, and every method uses those."""
        if self._params is None:
            self._params = jax.device_put(self._predictor.params)
        return self._params

    @params.setter
    def params(self, params: PyTree) -> None:
        require(
            jax.tree.map(np.shape, params) == jax.tree.map(np.shape, self._predictor.params),
            "These parameters differ in names or shapes from the model's. After pmap, take one device's copy.",
        )
        self._params = None
        self._predictor.set_params(jax.device_get(params))

    def tokenize(self, texts: Any) -> Any:
        """Each text's ids, with [CLS] and [SEP], untruncated. A literal [MASK] or [SEP] maps to that token."""
        return _unwrap_if_single(
            texts, [sequence.ids for sequence in self._predictor.encode_untruncated(parse_texts(texts))]
        )

    def words(self, texts: Any) -> Any:
        """Each text's words, as `features(per="word")` has them. A punctuation mark is a word."""
        return _unwrap_if_single(
            texts, [[word for word, _ in iterate_word_spans(self.tokenizer, text)] for text in parse_texts(texts)]
        )

    def features(
        self, texts: Any, layers: int | Iterable[int] | Literal["all"] = -1, per: Literal["piece", "word"] = "piece"
    ) -> Any:
        """For each text, an array [tokens, hidden size], with a row for every id of `tokenize`.

        Args:
            layers: 0 is the embeddings and -1 the last. Several, or "all", give [layers, tokens, hidden size].
            per: With "word", a row for each of `words` instead: the mean of its subword tokens.
        """
        require(per in ("piece", "word"), f'per={per!r} should be "piece" or "word".')

        def extract_chunk(chunk: list, on_progress: ProgressCallback) -> Iterable[Array]:
            for text_or_pair, rows_TND in zip(
                chunk, extract_token_features(self._predictor, chunk, layers, on_progress), strict=True
            ):
                if per == "word":
                    means = [rows_TND[span].mean(0) for _, span in iterate_word_spans(self.tokenizer, text_or_pair)]
                    rows_TND = np.stack(means) if means else rows_TND[:0]
                yield rows_TND.swapaxes(0, 1) if isinstance(layers, Iterable) else rows_TND[:, 0]

        return _unwrap_if_single(texts, _map_chunks(extract_chunk, parse_texts(texts)))

    def embed(self, texts: Any) -> np.ndarray:
        """Sentence embeddings [texts, dimension], with the model's configured pooling, or else mean pooling."""
        vectors = _map_chunks(self._predictor.embed_texts, parse_texts(texts))
        return _unwrap_if_single(texts, np.stack(vectors) if vectors else self._predictor.embed_texts([]))

    def similarity(self, texts: Any, others: Any = None) -> Any:
        """Cosine similarities [texts, others]. A single string's axis is dropped. `others` defaults to `texts`."""

        def embed_normalized(texts: Any) -> np.ndarray:
            vectors = self.embed(texts)
            return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)

        embeddings = embed_normalized(texts)
        cosines = embeddings @ (embeddings if others is None else embed_normalized(others)).T
        return cosines if cosines.ndim else float(cosines)

    def predict(self, inputs: Any, *, text_column: str | None = None, pair_column: str | None = None) -> Any:
        """The task head's prediction for each input.

        | Head | Input | Result |
        |---|---|---|
        | Labels | a text or a pair | `label`, `score`, `probabilities` |
        | Tags | a text | a list of entities, each with `label`, `text`, `start`, `end`, `score` |
        | Answers | `(question, context)` | `answer`, `start`, `end`, `score` |
        | Choice | `(context, endings)` | `label`, `text`, `score`, `probabilities` |

        The columns of a pandas frame, or the keys of dicts, are those that the model was trained on, unless they are
        given. If it has none of that name, they are detected.
        """
        head = self._predictor.head
        examples: list[Any] = parse_examples(head, inputs, text_column, pair_column)
        results = _map_chunks(self._predictor.predict_examples, examples)
        if head.form == "tagging":
            results = [
                Entities(example.text, result["entities"]) for example, result in zip(examples, results, strict=True)
            ]
        return _unwrap_if_single(inputs, results)


class BertModel(Model):
    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}: {self.config.layers} layers of {self.config.width}>"

    def fill_mask(self, texts: Any, top_k: int = 5) -> Any:
        """For each [MASK] in a text, the most probable tokens and their probabilities."""
        self._require_head("mlm", "masked-word head")
        require(top_k > 0, f"top_k={top_k} must be 1 or more.")
        predictor, tokenizer, parsed_inputs = self._predictor, self.tokenizer, parse_texts(texts)
        engine = predictor.get_engine("masks", lambda module, tokens: module(tokens).words.hidden_BMD, per_token=True)
        embedding_VD, bias_V = predictor.params["encoder"]["embeddings"]["words"], predictor.params["mlm"]["bias"]

        def fill_chunk(chunk: list, on_progress: ProgressCallback) -> Iterable[FilledMasks]:
            sequences = predictor.encode_untruncated(chunk)
            for text_or_pair, (ids, _) in zip(chunk, sequences, strict=True):
                require(tokenizer.mask_id in ids, f"{text_or_pair!r:.60} has no {tokenizer.specials['mask']} to fill.")
            for text_or_pair, (ids, _), hidden_TD in zip(chunk, sequences, engine(sequences, on_progress), strict=True):
                # On the host, so that the number of masks does not affect the compiled shape.
                logits_MV = hidden_TD[np.equal(ids, tokenizer.mask_id)] @ embedding_VD.T + bias_V
                check_finite_outputs(logits_MV)
                predictions = (
                    [(tokenizer.tokens[index], float(row_V[index])) for index in np.argsort(-row_V)[:top_k]]
                    for row_V in softmax(logits_MV)[:, : tokenizer.size]
                )
                yield FilledMasks(
                    text_or_pair if isinstance(text_or_pair, str) else " ".join(text_or_pair), predictions
                )

        return _unwrap_if_single(texts, _map_chunks(fill_chunk, parsed_inputs))

    def next_sentence(self, first: Any, second: Any = None) -> Any:
        """The probability that `second` follows `first`. Give two strings, two lists, or a list of pairs."""
        self._require_head("nsp", "next-sentence head")
        pairs: list[Any] = parse_texts(first)
        if second is not None:
            second_texts = parse_texts(second)
            require(
                len(pairs) == len(second_texts),
                f"There are {len(pairs)} first texts and {len(second_texts)} second ones.",
            )
            pairs = parse_texts(list(zip(pairs, second_texts, strict=True)))
        require(not any(isinstance(pair, str) for pair in pairs), "Give two texts, two lists, or a list of pairs.")
        predictor = self._predictor
        engine = predictor.get_engine("next", lambda module, tokens: module(tokens).nsp_logits_BS2, per_token=False)
        logits = _map_chunks(
            lambda chunk, on_progress: engine(
                predictor.processor.truncate_pairs(predictor.tokenize_inputs(chunk)), on_progress
            ),
            pairs,
        )
        return _unwrap_if_single(first, [float(softmax(pair_logits)[0]) for pair_logits in logits])

    def attention(self, texts: Any) -> Any:
        """Attention weights [layers, heads, tokens, tokens], which render as heatmaps in a notebook."""

        def collect_weights(module: Module, tokens: Tokens) -> Array:
            encoder, variables = module.encoder.unbind()
            intermediates = flatten_dict(encoder.apply(variables, tokens, mutable="intermediates")[1]["intermediates"])
            layers = (
                intermediates[f"layer_{index}", "attention", "weights_BHQL"][0] for index in range(self.config.layers)
            )
            return jnp.einsum("nbhql->bqnhl", jnp.stack(list(layers)))

        engine, results = self._predictor.get_engine("attention", collect_weights, per_token=True), []
        for sequence in self._predictor.encode_untruncated(parse_texts(texts)):
            (weights_TNHL,) = engine([sequence])  # Unpacked, so that its keys start at position 0.
            tokens = [self.tokenizer.tokens[index] for index in sequence.ids]
            results.append(AttentionWeights(np.moveaxis(weights_TNHL, 0, 2)[..., : len(tokens)], tokens))
        return _unwrap_if_single(texts, results)

    def _require_head(self, module_name: str, name: str) -> None:
        require(
            module_name in self._predictor.params, f"{self.name} has no {name}. Load a pre-trained model that has one."
        )


def _unwrap_if_single(texts: Any, results: Any) -> Any:
    return results[0] if is_single_input(texts) else results


def _map_chunks(process_chunk: Callable[[list, ProgressCallback], Iterable], items: Sequence) -> list:
    """Apply `process_chunk` to `items` in chunks, with a progress bar if that takes long."""
    if len(items) < 64:
        return list(process_chunk(list(items), lambda _: None)) if items else []
    results: list = []
    with create_progress_bar(total=len(items), unit=" texts", unit_scale=True, delay=3, leave=False) as bar:
        for start in range(0, len(items), TEXTS_PER_CHUNK):
            chunk = list(items[start : start + TEXTS_PER_CHUNK])
            results.extend(process_chunk(chunk, make_progress_callback(bar, len(chunk))))
    return results


# By encoder kind; the default is `Model`. Import paths, because some of the modules take a second to import.
MODEL_CLASSES = {
    "bert": "bertjax.inference.model:BertModel",
    "gpt": "bertjax.inference.generative_models:GptModel",
    "transformer": "bertjax.inference.generative_models:TranslationModel",
    "word_vectors": "bertjax.inference.word_vector_model:Vectors",
}


def load(model: PathLike, *, dtype: InferenceDtype = "float32", max_length: int | None = None) -> Any:
    """Open a run, a Hugging Face model directory or a model on the hub.

    Args:
        model: A directory or a hub name.
        dtype: bfloat16 is faster on accelerators, and mixed on recent CPUs. Both keep about three digits.
        max_length: The maximum sequence length of `embed` and `predict`, overriding the model's config.
    """
    loaded_model = open_model(model)
    class_path = MODEL_CLASSES.get(
        "bert" if loaded_model.config.is_bert else loaded_model.config.kind, "bertjax.inference.model:Model"
    )
    return pkgutil.resolve_name(class_path)(Predictor(loaded_model, dtype, max_length))
