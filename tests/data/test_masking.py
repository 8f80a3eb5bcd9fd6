import numpy as np
import pytest
from data import synthetic_store

from bertjax.core.errors import ConfigError
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.rows import Rows, make_synthetic_batch, sequences

SHAPE = synthetic_store.shape(100, (2, 45))
# Four tokens of every twenty in each document, so a token's id determines its entity.
ENTITIES = [[(start, start + 4) for start in range(3, sum(lengths) - 4, 20)] for lengths in SHAPE]


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return synthetic_store.write(tmp_path_factory.mktemp("masking") / "store", SHAPE, spans={"entities": ENTITIES})


def sample_examples(text, rows=1000, **masking):
    return sequences(Rows([text.store], RowsConfig(masking=MaskingConfig(**masking))).batch(0, 0, rows))


def get_target_mask(example):
    return np.isin(np.arange(len(example["input_ids"])), example["masked_positions"])


@pytest.mark.parametrize("unit", ["token", "word", "span", "entity"])
@pytest.mark.parametrize(("rate", "masked", "random"), [(0.15, 0.8, 0.1), (0.4, 0.5, 0.3)])
def test_target_counts_are_exact_and_corruption_fractions_match_config(text, unit, rate, masked, random):
    samples = sample_examples(text, unit=unit, rate=rate, mask_share=masked, random_share=random)
    assert all(len(example["masked_ids"]) == max(1, round(rate * len(example["input_ids"]))) for example in samples)
    input_ids = np.concatenate([np.array(example["input_ids"])[example["masked_positions"]] for example in samples])
    targets = np.concatenate([example["masked_ids"] for example in samples])
    tolerance = 0.025 if unit == "span" else 0.013  # A span's tokens share one random value.
    assert targets.min() > synthetic_store.MASK and input_ids.min() == synthetic_store.MASK
    assert np.mean(input_ids == synthetic_store.MASK) == pytest.approx(masked, abs=tolerance)
    assert np.mean(input_ids == targets) == pytest.approx(1 - masked - random, abs=tolerance)
    replacements = input_ids[(input_ids != synthetic_store.MASK) & (input_ids != targets)]
    assert replacements.mean() == pytest.approx(synthetic_store.SIZE / 2, rel=0.05)


def test_target_positions_are_uniform(text):
    target_mask = np.array(
        [get_target_mask(example) for example in sample_examples(text, 2500) if len(example["input_ids"]) == 128]
    )
    assert np.abs(target_mask[:, 1:-1].mean(axis=0) - 19 / 126).max() < 0.04


def test_masks_are_resampled_each_epoch(text):
    rows = Rows([text.store], RowsConfig())
    first, second = (rows.batch(0, epoch * len(rows), len(rows)).targets["mlm"] for epoch in (0, 1))
    assert np.isin(first[first > 0], second).mean() == pytest.approx(0.15, abs=0.04)


@pytest.mark.parametrize(("unit", "least", "most"), [("token", 0.1, 1), ("word", 0, 0.002), ("span", 0, 0.002)])
def test_word_and_span_masking_select_whole_words(text, unit, least, most):
    partial_count = target_count = 0
    for example in sample_examples(text, 400, unit=unit):
        ids, target_mask = synthetic_store.restored(example), get_target_mask(example)
        is_continuation = ~synthetic_store.tokenizer().is_word_start[ids[1:]] & (ids[:-1] > synthetic_store.MASK)
        partial_count, target_count = (
            partial_count + np.sum(is_continuation & (target_mask[1:] != target_mask[:-1])),
            target_count + target_mask.sum(),
        )
    assert least <= partial_count / target_count <= most


def test_span_lengths_match_config(text):
    def compute_words_per_span(**masking):
        samples = [
            (get_target_mask(example), synthetic_store.restored(example))
            for example in sample_examples(text, 300, unit="span", **masking)
        ]
        word_count = sum(
            synthetic_store.tokenizer().is_word_start[ids[target_mask]].sum() for target_mask, ids in samples
        )
        return word_count / sum(np.sum(target_mask[1:] & ~target_mask[:-1]) for target_mask, _ in samples)

    assert compute_words_per_span(max_span_words=1) < 1.3
    assert compute_words_per_span(span_words=2) < 2.4 and 3.1 < compute_words_per_span() < 4


@pytest.mark.parametrize(("share", "least", "most"), [(0, 0.1, 0.25), (0.5, 0.45, 0.6), (1, 0.75, 0.95)])
def test_entities_are_masked_whole_at_annotated_fraction(text, share, least, most):
    entity = np.full(synthetic_store.SIZE, -1)
    for first, spans in zip(np.unique(text.document)[1:], ENTITIES, strict=True):
        for start, end in spans:
            entity[first + start : first + end] = first + start
    partial_count = entity_target_count = target_count = 0
    for example in sample_examples(text, 300, unit="entity", annotated_share=share):
        entity_ids, target_mask = entity[synthetic_store.restored(example)], get_target_mask(example)
        state = target_mask + 2 * (np.array(example["input_ids"]) == synthetic_store.MASK)
        partial_count += np.sum((entity_ids[1:] >= 0) & (entity_ids[1:] == entity_ids[:-1]) & (state[1:] != state[:-1]))
        entity_target_count, target_count = (
            entity_target_count + np.sum(entity_ids[target_mask] >= 0),
            target_count + target_mask.sum(),
        )
    assert partial_count / target_count < 0.003 and least < entity_target_count / target_count < most


@pytest.mark.parametrize(("length", "slots"), [(128, (21, 4)), (512, (84, 16))])
@pytest.mark.parametrize("lengths", ["full", "mixed"])
def test_synthetic_batch_matches_real_shapes_and_dtypes(text, length, slots, lengths):
    config = RowsConfig(max_length=length)
    synthetic, real = (
        make_synthetic_batch(config, 100, 64, 0, lengths=lengths),
        Rows([text.store], config).batch(0, 0, 64),
    )
    leaves = [[*batch.inputs, *batch.targets.values(), *batch.weights.values()] for batch in (synthetic, real)]
    assert [(leaf.shape, leaf.dtype) for leaf in leaves[0]] == [(leaf.shape, leaf.dtype) for leaf in leaves[1]]
    assert (synthetic.targets["mlm"].shape[1], synthetic.targets["nsp"].shape[1]) == slots
    assert synthetic.inputs.sequences_BL.all() and synthetic.inputs.ids_BL.max() < 100
    assert (synthetic.weights["nsp"].sum() == 64) == (lengths == "full")


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: MaskingConfig(rate=0), "task.masking.rate"),
        (lambda: MaskingConfig(rate=15), "task.masking.rate"),
        (lambda: MaskingConfig(mask_share=1), "task.masking.random_share"),
        (lambda: MaskingConfig(unit="words"), "task.masking.unit"),
        (lambda: RowsConfig(max_length=4), "task.max_length"),
        (lambda: RowsConfig(sequences_per_row=0), "task.sequences_per_row"),
    ],
)
def test_invalid_config_error_names_the_field(make, name):
    with pytest.raises(ConfigError, match=name):
        make()
