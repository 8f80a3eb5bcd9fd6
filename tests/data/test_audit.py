import numpy as np
import pytest
from data import synthetic_store

from bertjax.data import audit
from bertjax.data.config import MaskingConfig, RowsConfig
from bertjax.data.rows import Rows
from bertjax.data.store import write_store

TOKENIZER = synthetic_store.tokenizer(40)


@pytest.mark.parametrize(("masked", "random"), [(0.8, 0.1), (1, 0), (0, 1), (0.2, 0)])
def test_context_free_loss_equals_conditional_entropy(masked, random):
    masking = MaskingConfig(mask_share=masked, random_share=random)
    counts = np.array([0, 9, 0, 0, 0, *np.random.default_rng(0).integers(1000, 90_000, 30), 0, 0, 0, 0, 0])
    likelihood = np.eye(40) * (1 - masked - random)  # By input, then target.
    likelihood[synthetic_store.MASK] += masked
    likelihood[5:] += random / 35
    joint = likelihood * counts / counts.sum()
    input_ids, targets = np.nonzero(joint > 1e-15)
    losses = -np.log(joint[input_ids, targets] / joint.sum(axis=1)[input_ids])
    assert audit.compute_context_free_loss(counts, TOKENIZER, masking) == pytest.approx(
        joint[input_ids, targets] @ losses
    )
    np.testing.assert_allclose(
        audit.compute_context_free_token_losses(counts, TOKENIZER, input_ids, targets, masking), losses, atol=1e-4
    )


def test_context_free_loss_on_sampled_masks_matches_closed_form(tmp_path):
    ids = 5 + np.minimum(np.random.default_rng(0).geometric(0.15, (100, 20, 15)), 34)
    store = write_store(tmp_path / "store", ids.tolist(), TOKENIZER)
    tokens, targets, weights = Rows([store], RowsConfig()).batch(0, 0, 1000)
    input_ids = np.take_along_axis(tokens.ids_BL, tokens.slots_BM, axis=1)
    losses = audit.compute_context_free_token_losses(store.token_counts, TOKENIZER, input_ids, targets["mlm"])
    assert np.isfinite(losses).all()  # Including padding positions, whose target id has a count of 0.
    expected = audit.compute_context_free_loss(store.token_counts, TOKENIZER)
    assert np.average(losses, weights=weights["mlm"]) == pytest.approx(expected, abs=0.03)


def test_epoch_coverage_matches_actual_batches(tmp_path, monkeypatch):
    text = synthetic_store.write(tmp_path / "store", [[4, 5, 3, 6] * 10] * 330)
    config = RowsConfig(max_length=32)
    rows = Rows([text.store], config)
    ids = np.concatenate(
        [np.concatenate(segments) for segments, _ in synthetic_store.segments(rows.batch(5, 0, len(rows)))]
    )
    statistics = audit.describe_epoch(rows.corpus, config, 5)
    assert statistics["text_used"] == len(set(ids)) / text.store.train.token_count > 0.93
    assert statistics["text_repeated"] == pytest.approx(1 - len(set(ids)) / len(ids))
    monkeypatch.setattr(audit, "MAX_AUDITED_TOKENS", 55_000)
    assert statistics != audit.describe_epoch(rows.corpus, config, 5) == pytest.approx(statistics, abs=0.03)
