"""An objective, in one file: say which tokens were replaced by random ones (Di Liello et al. 2022).

bertjax pretrain --recipe experiments/replaced_tokens.py:TINY --text corpus/ --workdir runs/replaced
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import flax.linen as nn
import numpy as np
import optax

from bertjax.core.types import Array, Batch, Stage, Tokens
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.rows import Rows
from bertjax.data.store import Store
from bertjax.recipes import BERT_TINY
from bertjax.tasks.config import CorpusConfig
from bertjax.tasks.corpus import CorpusTask


def relabelled(batch: Batch) -> Batch:
    """At each masked slot, whether the model is shown another token than the true one."""
    shown_BM = np.take_along_axis(batch.inputs.ids_BL, batch.inputs.slots_BM, axis=1)
    replaced_BM = (shown_BM != batch.targets["mlm"]).astype(np.float32)
    return Batch(batch.inputs, {"replaced": replaced_BM}, {"replaced": batch.weights["mlm"]})


class ReplacedRows(Rows):
    def batch(self, *arguments: Any) -> Batch:
        return relabelled(super().batch(*arguments))


class Detector(nn.Module):
    encoder: nn.Module

    @nn.compact
    def __call__(self, tokens: Tokens, *, train: bool = False) -> Array:
        return nn.Dense(1, name="detector")(self.encoder(tokens, train=train).tokens_BLD)[..., 0]


class ReplacedTask(CorpusTask):
    def __init__(self, stores: Sequence[Store], rows: RowsConfig, weights: Any = None) -> None:
        self.rows, self.scored = ReplacedRows(stores, rows, weights=weights), Rows(stores, rows, split="held_out")
        self.held_out_rows = min(len(self.scored), 2048)

    def stages(self) -> list[Stage]:
        return [Stage(0.0, self.rows)]

    def held_out(self, batch_size: int) -> Iterator[Batch]:
        return map(relabelled, self.scored.one_pass(0, batch_size, self.held_out_rows))

    def model(self, encoder: nn.Module) -> nn.Module:
        return Detector(encoder)

    def losses(self, logits_BM: Array, batch: Batch) -> dict[str, Array]:
        return {"replaced": optax.sigmoid_binary_cross_entropy(logits_BM, batch.targets["replaced"])}

    def measure(self, logits_BM: Array, batch: Batch) -> Array:
        return self.losses(logits_BM, batch)["replaced"]

    def score(self, measured: Iterable[tuple[Array, Batch]]) -> dict[str, float]:
        losses = [losses_BM[batch.weights["replaced"] > 0] for losses_BM, batch in measured]
        return {"replaced_loss": float(np.concatenate(losses).mean())}


@dataclass(frozen=True, kw_only=True)
class ReplacedConfig(CorpusConfig):
    kind = "replaced_tokens"

    max_length: int = 128
    share: float = 0.15

    def build(self, stores: Sequence[Store], shape: Any, **options: Any) -> ReplacedTask:
        masking = MaskingConfig(rate=1, mask_share=0, random_share=self.share)  # Every token is judged.
        return ReplacedTask(stores, RowsConfig(max_length=self.max_length, pairs="none", masking=masking), **options)


TINY = replace(BERT_TINY, task=ReplacedConfig())
