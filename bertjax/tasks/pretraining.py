"""BERT's masked language model (MLM) and next-sentence prediction (NSP) objectives."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast

import numpy as np
import optax

from bertjax.core.errors import DataError
from bertjax.core.types import Array, Batch, PyTree, Stage
from bertjax.data.audit import compute_context_free_token_losses
from bertjax.data.config import RowsConfig
from bertjax.data.rows import Rows
from bertjax.data.store import Store
from bertjax.models.bert import Bert
from bertjax.models.config import ModelConfig
from bertjax.models.heads import BertForPretraining, PretrainingOutputs
from bertjax.tasks.config import PretrainingConfig
from bertjax.tasks.corpus import CorpusTask, EvalSplit
from bertjax.tasks.stages import make_stages

EVAL_SEED = 0


def compute_pretraining_losses(outputs: PretrainingOutputs, batch: Batch) -> dict[str, Array]:
    losses = {"mlm": outputs.words.cross_entropy(batch.targets["mlm"])}
    if "nsp" in batch.targets and outputs.nsp_logits_BS2 is not None:
        losses["nsp"] = optax.softmax_cross_entropy_with_integer_labels(outputs.nsp_logits_BS2, batch.targets["nsp"])
    return losses


class PretrainingTask(CorpusTask):
    def __init__(
        self,
        stores: Sequence[Store],
        config: PretrainingConfig,
        model_config: ModelConfig,
        *,
        weights: Sequence[float] | None = None,
        scored: EvalSplit = "held_out",
    ) -> None:
        self.stores, self.config, self.model_config, self.weights = stores, config, model_config, weights
        self.token_counts = np.sum([store.token_counts for store in stores], axis=0)
        self.eval_dataset = self._build_eval_dataset(scored)
        self.held_out_rows = min(len(self.eval_dataset or ()), max(1, config.eval_tokens // config.max_length))

    def _build_eval_dataset(self, split: EvalSplit) -> Rows | None:
        """Use the paper's pairing and masking, not the training config's, so that runs are comparable."""
        stores = [store for store in self.stores if split == "all" or store.held_out.document_count]
        if not stores:
            return None
        length, pairs = self.config.max_length, self.config.pairs
        try:
            return Rows(stores, RowsConfig(max_length=length, pairs="sop" if pairs == "sop" else "nsp"), split=split)
        except DataError:
            if pairs != "none":
                raise
            return Rows(stores, RowsConfig(max_length=length, pairs="none"), split=split)  # The corpus yields no pairs.

    def stages(self) -> list[Stage]:
        return make_stages(self.stores, self.config, self.model_config, self.weights)

    def describe_stage(self, stage: Stage) -> str:
        config = cast(Rows, stage.dataset).config
        return f"rows of {config.max_length}, {config.masking.rate:.0%} masked by {config.masking.unit}"

    def remarks(self, stages: Sequence[Stage]) -> list[str]:
        return [
            *super().remarks(stages),
            *(warning for stage in stages for warning in cast(Rows, stage.dataset).collect_warnings()),
        ]

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        if not self.eval_dataset:
            return
        for batch in self.eval_dataset.one_pass(EVAL_SEED, batch_size, self.held_out_rows):
            # A model trained without pairs has an untrained segment B embedding.
            types_BL = batch.inputs.types_BL * (self.config.pairs != "none")
            yield batch._replace(inputs=batch.inputs._replace(types_BL=types_BL))

    def model(self, encoder: Bert) -> BertForPretraining:
        return BertForPretraining(encoder)

    def start_values(self) -> dict[str, Array]:
        if not self.config.frequency_bias:
            return {}
        counts_V = Rows(self.stores, self.config, weights=self.weights).token_counts
        counts_V = np.pad(counts_V, (0, self.model_config.vocab_size - len(counts_V))) + 1
        return {"mlm/bias": (np.log(counts_V) - np.log(counts_V).mean()).astype(np.float32)}

    def losses(self, outputs: PretrainingOutputs, batch: Batch) -> dict[str, Array]:
        return compute_pretraining_losses(outputs, batch)

    def measure(self, outputs: PretrainingOutputs, batch: Batch) -> PyTree:
        logits = {"mlm": outputs.words.compute_logits()}
        if self.config.pairs != "none":
            logits["nsp"] = outputs.nsp_logits_BS2
        return {
            term: {
                "loss": optax.softmax_cross_entropy_with_integer_labels(values, batch.targets[term]),
                "accuracy": values.argmax(-1) == batch.targets[term],
            }
            for term, values in logits.items()
        }

    def score(self, measured: Iterable[tuple[PyTree, Batch]]) -> Mapping[str, float]:
        sums: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for terms, batch in measured:
            input_ids_BM = np.take_along_axis(batch.inputs.ids_BL, batch.inputs.slots_BM, axis=1)
            baseline_losses_BM = compute_context_free_token_losses(
                self.token_counts, self.stores[0].tokenizer, input_ids_BM, batch.targets["mlm"]
            )
            for term, statistics in (terms | {"mlm": terms["mlm"] | {"floor": baseline_losses_BM}}).items():
                is_valid = batch.weights[term] > 0
                for name, values in statistics.items():
                    sums[f"{term}_{name}"] += values[is_valid].sum(dtype=np.float64), is_valid.sum()
        return {name: float(total / count) for name, (total, count) in sums.items() if count}
