"""The classes that `bertjax.load` returns for generative models: GPT and the Transformer."""

from functools import partial
from typing import Any

from bertjax.core.config import require
from bertjax.inference.generate import TextGenerator
from bertjax.inference.inputs import parse_texts
from bertjax.inference.model import Model, _unwrap_if_single
from bertjax.inference.translator import open_translator


def _parse_strings(texts: Any) -> list[Any]:
    parsed_texts = parse_texts(texts)
    require(all(isinstance(text, str) for text in parsed_texts), "Give a string or a list of strings, not pairs.")
    return parsed_texts


class GptModel(Model):
    def generate(
        self, texts: Any = "", tokens: int = 40, *, temperature: float = 1.0, top_k: int | None = 40, seed: int = 0
    ) -> Any:
        """Each text, as the tokenizer decodes it, followed by the generated continuation.

        Args:
            tokens: The maximum number of tokens to generate. The model may end the document earlier.
            temperature: The sampling temperature. Lower is less random, and 0 is greedy decoding.
            top_k: Sample from this many of the most probable tokens; None samples from all.
            seed: A text and a seed always give the same result.
        """
        predictor, tokenizer, results = self._predictor, self.tokenizer, []
        generate = predictor.get_or_create("generate", lambda: TextGenerator(predictor.params, self.config, tokenizer))
        prefix = [tokenizer.cls_id] if self._loaded_model.run else []  # The published model was trained without [CLS].
        for ids in tokenizer.encode(_parse_strings(texts)):
            new_ids = generate([*prefix, *ids], tokens, temperature=temperature, top_k=top_k, seed=seed)
            results.append(tokenizer.decode([*ids, *new_ids]))
        return _unwrap_if_single(texts, results)


class TranslationModel(Model):
    def predict(self, inputs: Any, **options: Any) -> Any:
        """The translation of each sentence. `beam` and `length_penalty` override the run's config."""
        if self.head:
            return super().predict(inputs, **options)
        predictor, overrides = self._predictor, {f"task.{name}": value for name, value in options.items()}
        factory = partial(open_translator, self._loaded_model, overrides, self.config.dtype, predictor.params)
        return _unwrap_if_single(
            inputs, predictor.get_or_create(("translate", *options.items()), factory)(_parse_strings(inputs))
        )
