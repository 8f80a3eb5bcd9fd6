"""Packing changes neither the examples in an epoch nor their losses."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import log_softmax

from bertjax.data.labeled.examples import Answer, ChoiceExample, QuestionExample, TaggingExample, TextExample
from bertjax.models.config import HeadConfig
from bertjax.tasks.finetuning.batches import LabeledDataset
from bertjax.tasks.finetuning.losses import compute_task_losses
from bertjax.tasks.finetuning.prediction import make_processor
from bertjax.text.base import SPECIAL_TOKENS
from bertjax.text.wordpiece import WordPiece

NAMES = [f"w{index}" for index in range(80)]
TOKENIZER = WordPiece([*SPECIAL_TOKENS.values(), *NAMES])


def make_indexed_examples(lengths):
    return [TextExample(str(index), f"w{index} " * length, label=f"w{index}") for index, length in enumerate(lengths)]


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 70), min_size=1, max_size=80),
    st.integers(1, 9),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
    st.sampled_from([8, 128]),
)
def test_epoch_contains_each_example_once_for_any_batch_size_and_shard_count(lengths, each, parts, packs, tile):
    batch_size, processor = each * parts, make_processor(HeadConfig(labels=tuple(NAMES)), TOKENIZER, 128)
    dataset = LabeledDataset(
        processor,
        make_indexed_examples(lengths),
        batch_size=batch_size,
        shard_count=parts,
        use_packing=packs,
        length_multiple=tile,
    )
    seen_labels, shapes = [], set()
    for start in range(len(dataset), 2 * len(dataset), batch_size):
        tokens, targets, weights = dataset.batch(3, start, batch_size)
        assert len(tokens.ids_BL) % parts == 0
        assert 0 < weights["label"].sum() <= batch_size
        assert packs or tokens.sequences_BL.max() == 1
        shapes.add(tokens.ids_BL.shape)
        for row, sequence_index in np.argwhere(weights["label"]):
            label = targets["label"][row, sequence_index]
            ids = tokens.ids_BL[row, tokens.sequences_BL[row] == sequence_index + 1]
            assert list(ids[1:-1]) == [TOKENIZER.ids[NAMES[label]]] * lengths[label]
            assert tokens.ids_BL[row, tokens.starts_BS[row, sequence_index]] == TOKENIZER.cls_id
            seen_labels.append(label)
    assert sorted(seen_labels) == list(range(len(lengths)))
    assert len(shapes) <= (1 if packs else 4)


def test_packed_rows_are_nearly_full_and_order_varies_by_epoch_and_seed():
    lengths = np.random.default_rng(0).integers(20, 90, 2000)
    examples = [TextExample(str(index), f"w{index % 80} " * length, label="a") for index, length in enumerate(lengths)]
    dataset = LabeledDataset(
        make_processor(HeadConfig(labels=("a",)), TOKENIZER, 128),
        examples,
        batch_size=32,
        shard_count=1,
        use_packing=True,
        length_multiple=8,
    )
    first, *others = (
        dataset.batch(*seed_and_start, 32).inputs.ids_BL for seed_and_start in [(0, 0), (1, 0), (0, len(dataset))]
    )
    assert np.mean(first != TOKENIZER.pad_id) > 0.92
    assert not any(np.array_equal(first, other) for other in others)


def make_text(count, first=0):
    return " ".join(NAMES[first : first + count])


CASES = {
    "spans": [
        QuestionExample(str(n), "w1", make_text(5 * n), (Answer("w2 w3", 6),) if n % 3 else ()) for n in range(1, 9)
    ],
    "choice": [
        ChoiceExample(str(n), make_text(n), tuple(make_text(k + 1, n + k) for k in range(2 + n % 3)), n % 2)
        for n in range(8)
    ],
    "tagging": [
        TaggingExample(str(n), tuple(NAMES[: 5 * n]), n // 3, tuple("ab"[k % 3 > 0] for k in range(5 * n)))
        for n in range(1, 9)
    ],
}


@pytest.mark.parametrize("packs", [True, False])
@pytest.mark.parametrize("name", CASES)
def test_packed_loss_equals_sum_of_per_example_losses(name, packs):
    head = HeadConfig(form=name, labels=("a", "b"), context=True)
    token_logits_VC = np.random.default_rng(0).normal(size=(TOKENIZER.size, head.output_count)).astype(np.float32)
    dataset = LabeledDataset(
        make_processor(head, TOKENIZER, 24),
        CASES[name],
        batch_size=8,
        shard_count=2,
        use_packing=packs,
        length_multiple=8,
    )

    expected = 0
    for encoded_example, target in zip(dataset.encoded_examples, dataset.targets, strict=True):
        logits_LC = token_logits_VC[encoded_example.sequences[0].ids]
        if name == "spans":
            expected -= log_softmax(logits_LC, axis=0)[target, (0, 1)].mean()
        elif name == "tagging":
            expected -= log_softmax(logits_LC, axis=1)[target >= 0, target[target >= 0]].sum()
        else:
            expected -= log_softmax([token_logits_VC[sequence.ids].sum() for sequence in encoded_example.sequences])[
                target
            ]

    @jax.jit
    def compute_loss(batch):
        logits = jax.numpy.asarray(token_logits_VC)[batch.inputs.ids_BL]
        if name == "choice":
            logits = jax.nn.one_hot(batch.inputs.sequences_BL - 1, batch.inputs.starts_BS.shape[1]).mT @ logits
        return (compute_task_losses(head, logits, batch)["label"] * batch.weights["label"]).sum()

    shards = [jax.tree.map(lambda leaf, k=k: np.split(leaf, 2)[k], dataset.batch(0, 0, 8)) for k in (0, 1)]
    assert sum(map(compute_loss, shards)) == pytest.approx(expected, 1e-5)
