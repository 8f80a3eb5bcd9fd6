import numpy as np
import pytest
from data import synthetic_store

from bertjax.data.audit import describe_epoch
from bertjax.data.config import RowsConfig
from bertjax.data.rows import Rows
from bertjax.data.store import write_store

SHAPES = {
    "articles": synthetic_store.shape(100, (2, 45)),
    "abstracts": synthetic_store.shape(500, (3, 7)),
    "two books": synthetic_store.shape(2, (1000, 1500)),
    # True pairs have one total length here, which naively sampled negative pairs would not.
    "one size": [[17, 26, 17]] * 900,
}


@pytest.fixture(scope="module", params=SHAPES)
def text(request, tmp_path_factory):
    return synthetic_store.write(tmp_path_factory.mktemp("pairs") / "store", SHAPES[request.param])


def sample_pairs(text, rows=3000, **overrides):
    return synthetic_store.segments(Rows([text.store], RowsConfig(**overrides)).batch(1, 0, rows))


def compute_surface_features(text, a, b):
    """Features of a pair that do not depend on its meaning, and so must not predict the label."""
    return {
        "length of A": len(a),
        "length of B": len(b),
        "distance from the usual total": abs(len(a) + len(b) - 60),
        "fills the row": len(a) + len(b) == 125,
        "A opens a sentence": text.opens[a[0]],
        "A closes a sentence": text.opens[a[-1] + 1],
        "B opens a sentence": text.opens[b[0]],
        "B closes a sentence": text.opens[b[-1] + 1],
    }


def assert_no_label_leakage(text, found, errors=3.5):
    labels = np.array([is_next for _, is_next in found])
    features = [compute_surface_features(text, *segments) for segments, _ in found]
    for name in features[0]:
        values = np.array([feature[name] for feature in features], float)
        standard_error = values.std() * 2 / np.sqrt(len(values))
        assert abs(values[labels].mean() - values[~labels].mean()) <= errors * standard_error, name


def test_nsp_labels_are_correct_balanced_and_not_leaked(text):
    samples = sample_pairs(text)
    for (a, b), is_next in samples:
        for segment in (a, b):
            assert (np.diff(segment) == 1).all() and text.document[segment[0]] == text.document[segment[-1]]
        assert (text.document[a[0]] == text.document[b[0]]) == is_next
        assert b[0] == a[-1] + 1 or not is_next
    assert abs(np.mean([is_next for _, is_next in samples]) - 0.5) < 0.02
    assert_no_label_leakage(text, samples)


def test_segments_split_at_sentence_boundaries_when_possible(text):
    samples = sample_pairs(text, 600)
    assert np.mean([text.opens[a[0]] for (a, _), _ in samples]) > 0.99
    for (a, b), is_next in samples:
        if is_next and not text.opens[b[0]]:
            assert not text.opens[np.append(a, b)[1:-5]].any()
            assert (
                synthetic_store.tokenizer().is_word_start[b[0]]
                or not synthetic_store.tokenizer().is_word_start[b].any()
            )


def test_sop_labels_are_correct_balanced_and_not_leaked(text):
    samples = sample_pairs(text, pairs="sop")
    for (a, b), is_next in samples:
        earlier, later = (a, b) if is_next else (b, a)
        assert text.document[a[0]] == text.document[b[0]] and earlier[-1] < later[0]
        assert not text.opens[earlier[-1] + 1 : later[0]].any()  # No sentence lies between them.
    assert abs(np.mean([is_next for _, is_next in samples]) - 0.5) < 0.03
    # The two halves of a single sentence do reveal their order.
    assert_no_label_leakage(text, [((a, b), label) for (a, b), label in samples if text.opens[[a[0], b[0]]].all()], 5)


def test_unpaired_sequence_is_contiguous_text_from_one_document(text):
    batch = Rows([text.store], RowsConfig(pairs="none")).batch(0, 0, 100)
    assert set(batch.targets) == set(batch.weights) == {"mlm"} and not batch.inputs.types_BL.any()
    for (segment,), _ in synthetic_store.segments(batch):
        assert (np.diff(segment) == 1).all() and text.document[segment[0]] == text.document[segment[-1]]


def test_nsp_labels_are_balanced_with_one_dominant_document(tmp_path):
    text = synthetic_store.write(tmp_path / "store", [[20] * 2000, [20] * 40])
    samples = sample_pairs(text, 1000)
    assert all((text.document[a[0]] == text.document[b[0]]) == is_next for (a, b), is_next in samples)
    assert abs(np.mean([is_next for _, is_next in samples]) - 0.5) < 0.03


@pytest.mark.parametrize("share", [0, 0.1, 0.5])
def test_short_sequence_fraction_matches_config(tmp_path, share):
    text = synthetic_store.write(tmp_path / "store", [[4] * 5000] * 2)
    lengths = np.array([len(a) + len(b) for (a, b), _ in sample_pairs(text, 2000, short_share=share)])
    assert np.mean(lengths < 122) == pytest.approx(share, rel=0.2, abs=0.015)


def test_negative_pairs_swap_segments_to_preserve_coverage(tmp_path):
    lengths = np.random.default_rng(0).integers(8, 40, (200, 400)).tolist()
    store = write_store(tmp_path / "store", [[[7] * n for n in row] for row in lengths], synthetic_store.tokenizer(40))
    corpus = Rows([store], RowsConfig()).corpus
    paired, single = (
        describe_epoch(corpus, RowsConfig(max_length=512, short_share=0, pairs=pairs), 0) for pairs in ("nsp", "none")
    )
    assert paired["text_used"] > single["text_used"] - 0.043
