"""Language modeling: next-token prediction and, for ELMo, also previous-token prediction."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from bertjax.core.types import Array, Batch, Module, PyTree, Stage
from bertjax.data.language_model_dataset import LanguageModelDataset
from bertjax.data.store import Store
from bertjax.models.baselines.language_config import LanguageEncoderConfig
from bertjax.models.baselines.language_head import LanguageModelOutputs
from bertjax.tasks.corpus import CorpusTask, EvalSplit
from bertjax.tasks.language_config import LanguageModelConfig


class LanguageModelTask(CorpusTask):
    def __init__(
        self,
        stores: Sequence[Store],
        config: LanguageModelConfig,
        model_config: LanguageEncoderConfig,
        *,
        weights: Sequence[float] | None = None,
        scored: EvalSplit = "held_out",
    ) -> None:
        self.stores, self.config, self.directions, self.weights = stores, config, model_config.directions, weights
        self.vocab_size = model_config.vocab_size
        self.eval_dataset = LanguageModelDataset(stores, config.max_length, self.directions, split=scored)
        self.held_out_rows = min(
            len(self.eval_dataset), math.ceil(config.eval_tokens / self.eval_dataset.window_length)
        )
        counts_V = np.sum([store.token_counts for store in stores], axis=0) + 1.0
        counts_V[stores[0].tokenizer.sep_id] += sum(store.train.document_count for store in stores)
        self.log_frequencies_V = np.log(counts_V / counts_V.sum())

    def stages(self) -> list[Stage]:
        return [
            Stage(0.0, LanguageModelDataset(self.stores, self.config.max_length, self.directions, weights=self.weights))
        ]

    def describe_stage(self, stage: Stage) -> str:
        return f"rows of {self.config.max_length}"

    def start_values(self) -> dict[str, Array]:
        """Initialize the output bias to the log unigram frequencies, which saves a few hundred training steps."""
        bias_V = np.pad(self.log_frequencies_V, (0, self.vocab_size - len(self.log_frequencies_V)), "minimum")
        paths = "encoder/word_bias", "encoder/softmax/word_bias"  # ULMFiT's and ELMo's. GPT has none.
        return dict.fromkeys(paths, (bias_V - bias_V.mean()).astype(np.float32))

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        return self.eval_dataset.iterate_epoch(batch_size, self.held_out_rows)

    def model(self, encoder: Module) -> Module:
        return self.config.build_module(encoder)

    def losses(self, outputs: LanguageModelOutputs, batch: Batch) -> dict[str, Array]:
        losses, config = dict(self.measure(outputs, batch)), self.config
        if config.activation_penalty or config.change_penalty:
            states_BLD = outputs.hidden_BLD.astype(jnp.float32)
            differences_BLD = jnp.diff(states_BLD, axis=1, append=states_BLD[:, -1:])
            losses["next"] += config.activation_penalty * jnp.square(outputs.logits[0].hidden_BMD).mean(-1)
            losses["next"] += config.change_penalty * jnp.square(differences_BLD).mean(-1)
        return losses

    def measure(self, outputs: LanguageModelOutputs, batch: Batch) -> PyTree:
        pairs = zip(self.directions, outputs.logits, strict=True)
        return {name: logits.cross_entropy(batch.targets[name]) for name, logits in pairs}

    def score(self, measured: Iterable[tuple[PyTree, Batch]]) -> Mapping[str, float]:
        """Perplexity is per token, over all directions. `unigram_perplexity` is the unigram model's baseline."""
        loss_sums, unigram_loss, token_count = dict.fromkeys(self.directions, 0.0), 0.0, 0
        for losses, batch in measured:
            for name in loss_sums:
                loss_sums[name] += float(losses[name][batch.weights[name] > 0].sum(dtype=np.float64))
            targets_T = batch.targets["next"][batch.weights["next"] > 0]
            unigram_loss, token_count = (
                unigram_loss - self.log_frequencies_V[targets_T].sum(),
                token_count + len(targets_T),
            )
        if not token_count:
            return {}
        mean_losses = {f"{name}_loss": total / token_count for name, total in loss_sums.items()}
        perplexities = {
            "perplexity": sum(mean_losses.values()) / len(mean_losses),
            "unigram_perplexity": unigram_loss / token_count,
        }
        return mean_losses | {name: float(np.exp(loss)) for name, loss in perplexities.items()}
