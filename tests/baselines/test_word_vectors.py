import codecs
import gzip
import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bertjax
from bertjax.core.errors import ConfigError, DataError
from bertjax.data.store import write_store
from bertjax.models.baselines.config import WordVectorsConfig
from bertjax.tasks.word_vectors import glove
from bertjax.tasks.word_vectors.config import GloveConfig, Word2VecConfig
from bertjax.tasks.word_vectors.evaluation import evaluate_analogies, evaluate_similarity
from bertjax.tasks.word_vectors.vectors import WordVectors
from bertjax.tasks.word_vectors.word2vec import Word2VecTask
from bertjax.text.word_level import make_word_tokenizer

TOPICS = [[f"{topic}{letter}" for letter in "abcdef"] for topic in ("fruit", "tool", "town")]
TOKENIZER = make_word_tokenizer(itertools.chain(*TOPICS))
CLEAN = "king 1 0.5\nqueen 1 -0.5\ncafé 0 2e-1\n"


def make_store(folder, documents):
    return write_store(folder, [[ids] for ids in documents], TOKENIZER, held_out=0)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    rng = np.random.default_rng(0)
    documents = [np.minimum(rng.geometric(0.3, length) + 4, 22).tolist() for length in rng.integers(1, 30, 40)]
    return make_store(tmp_path_factory.mktemp("store"), documents)


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.sampled_from([1, 5, 6, 7]), min_size=1, max_size=9), max_size=5), st.integers(1, 4))
def test_cooccurrences_match_naive_count(tmp_path_factory, documents, window):
    documents, expected = [*documents, [5, 6]], np.zeros((TOKENIZER.size,) * 2)
    for document in documents:
        for (index, word), (other_index, other) in itertools.permutations(enumerate(i for i in document if i != 1), 2):
            expected[word, other] += (abs(index - other_index) <= window) / abs(index - other_index)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(glove, "PAIRS_PER_BLOCK", 12)
        cooccurrences = glove.count_cooccurrences(make_store(tmp_path_factory.mktemp("store"), documents), window)
    np.testing.assert_allclose(cooccurrences.toarray(), np.triu(expected), rtol=1e-5)


def test_glove_samples_pairs_with_published_weighting(store):
    upper = glove.count_cooccurrences(store, 10).toarray()
    counts = upper + np.triu(upper, 1).T
    batch, sampled = glove.CooccurrenceDataset(store, GloveConfig()).batch(0, 0, 200_000), np.zeros_like(counts)
    np.add.at(sampled, tuple(batch.inputs), 1)
    weights = np.minimum(counts / 100, 1) ** 0.75
    np.testing.assert_allclose(sampled / sampled.sum(), weights / weights.sum(), atol=1e-3)
    np.testing.assert_allclose(np.exp(batch.targets["log_count"]), counts[tuple(batch.inputs)], rtol=1e-5)


@pytest.mark.parametrize("method", ["skipgram", "cbow"])
def test_word2vec_loss_matches_published_formula_per_word(store, method):
    task = Word2VecTask(store, Word2VecConfig(method=method, subsample=0.02, max_length=12))
    batch, (words, contexts) = (
        task.train_dataset.batch(0, 0, 6),
        np.random.default_rng(0).normal(size=(2, TOKENIZER.size, 3)),
    )
    model = task.model(WordVectorsConfig(vocab_size=TOKENIZER.size, embedding_width=3).build())
    losses = np.asarray(
        jax.jit(model.apply)({"params": {"encoder": {"words": words, "contexts": contexts}}}, batch.inputs)
    )
    assert not batch.weights["word"].all()
    for row, index in np.argwhere(batch.weights["word"]):
        ids, documents, window_sizes, noise = (array[row] for array in batch.inputs)
        context_ids = [
            ids[i] for i in range(12) if 0 < abs(i - index) <= window_sizes[index] and documents[i] == documents[index]
        ]
        pairs = [(words[ids[index]], other) for other in context_ids]
        pairs = [(words[context_ids].mean(0), ids[index])] if method == "cbow" and context_ids else pairs
        expected = sum(
            np.logaddexp(0, -x @ contexts[y]) + 5 * np.logaddexp(0, contexts[noise] @ x).mean() for x, y in pairs
        )
        assert losses[row, index] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("recipe", ["word2vec", pytest.param("glove", marks=pytest.mark.slow)])
def test_training_makes_same_topic_words_nearest_neighbors(tmp_path, recipe):
    rng = np.random.default_rng(0)
    lines = (" ".join(rng.choice(TOPICS[line % 3], 30)) for line in range(150))
    (tmp_path / "text.txt").write_text("\n\n".join(lines))
    overrides = {"model.embedding_width": 8, "train.steps": 150} | (
        {"task.subsample": 1} if recipe == "word2vec" else {}
    )
    run = bertjax.pretrain(tmp_path / "text.txt", recipe=recipe, workdir=tmp_path / "run", set=overrides)
    model, from_text = bertjax.load(run), bertjax.load(run.vectors)
    for topic in TOPICS:
        assert {word for word, _ in model.neighbours(topic[0].upper(), 5)} == set(topic[1:])
    np.testing.assert_allclose(model.embed("toola zebra"), model.vector("toola") / 4, rtol=1e-5)
    np.testing.assert_allclose(from_text.vector("toola"), model.vector("toola"), rtol=1e-5)
    with pytest.raises(ConfigError, match="'zebra' is not among the 18 words"):
        model.neighbours("zebra")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        f"3 2\n{CLEAN}".replace("\n", " \n").encode(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace(" ", "\t").encode("utf-16"),
        (CLEAN.replace(" ", "  ") + "king 9 9").encode(),
    ],
)
def test_file_format_variants_parse_identically(tmp_path, content):
    (tmp_path / "vectors.txt.gz").write_bytes(gzip.compress(content))
    vectors = WordVectors.from_file(tmp_path / "vectors.txt.gz")
    assert vectors.words == ["king", "queen", "café"]
    np.testing.assert_allclose(vectors.vectors_VD, [[1, 0.5], [1, -0.5], [0, 0.2]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "pawn 1\n", "line 4: expected a word and 2 numbers"),
        (CLEAN + "pawn 1 2 3\n", "line 4"),
        (CLEAN + "pawn 1 nan\n", "line 4"),
        ("9 2\n" + CLEAN, "has 3 vectors, and its first line says 9"),
        ("1 2\nking " + "\0\1" * 20, "not a text file"),
        ("", "line 1"),
    ],
)
def test_malformed_files_raise(tmp_path, content, message):
    (tmp_path / "vectors.txt").write_text(content)
    with pytest.raises(DataError, match=message):
        bertjax.load(tmp_path / "vectors.txt")


@pytest.mark.gensim
def test_files_and_metrics_match_gensim(tmp_path):
    keyed_vectors = pytest.importorskip("gensim.models.keyedvectors")
    rng, words = np.random.default_rng(0), TOKENIZER.tokens[5:]
    actual = WordVectors(words, rng.normal(size=(len(words), 3)))
    actual.save_text(tmp_path / "ours.txt")
    reference = keyed_vectors.KeyedVectors.load_word2vec_format(tmp_path / "ours.txt")
    reference.save_word2vec_format(tmp_path / "theirs.txt", write_header=False)
    np.testing.assert_allclose(WordVectors.from_file(tmp_path / "theirs.txt").vectors_VD, actual.vectors_VD, rtol=1e-5)

    word_tuples = [rng.choice([*words, "zebra"], 4, replace=False) for _ in range(300)]
    pairs, questions = tmp_path / "pairs.tsv", tmp_path / "questions.txt"
    pairs.write_text("".join(f"{a.title()}\t{b}\t{rng.integers(9)}.5\n" for a, b, *_ in word_tuples))
    questions.write_text(": all\n" + "".join(" ".join(word_tuple) + "\n" for word_tuple in word_tuples))
    _, spearman, unknown = reference.evaluate_word_pairs(pairs)
    metrics = evaluate_similarity(actual, pairs)
    assert (metrics["spearman"], metrics["skipped"] / 3) == pytest.approx((spearman[0], unknown), abs=2e-3)
    assert evaluate_analogies(actual, questions)["accuracy"] == reference.evaluate_word_analogies(questions)[0] > 0
    pairs.write_text("Title\nWord 1;Word 2;Mean\n" + pairs.read_text().replace("\t", ";").replace(".", ","))
    assert evaluate_similarity(actual, pairs) == metrics


@pytest.mark.parametrize("width", [2, 3, 8])
def test_embedding_initialization_preserves_relative_distances_and_scale(width):
    rng, words = np.random.default_rng(0), TOPICS[0]
    # Rank 2 after centering, so two columns preserve distances.
    vectors_ND = rng.normal(size=(6, 2)) @ rng.normal(size=(2, 3)) + 5
    initial_VD = rng.normal(0, 0.02, (TOKENIZER.size, width)).astype(np.float32)
    embedding_VD = WordVectors(words, vectors_ND).initialize_embedding(initial_VD, TOKENIZER)

    ids = [TOKENIZER.tokens.index(word) for word in words]
    actual, reference = (np.linalg.norm(x[:, None] - x, axis=-1) for x in (embedding_VD[ids, :3], vectors_ND))
    np.testing.assert_allclose(actual / actual.max(), reference / reference.max(), atol=1e-4)
    assert embedding_VD[ids, :3].std() == pytest.approx(initial_VD.std(), rel=1e-4)
    embedding_VD[ids, :3] = initial_VD[ids, :3]
    np.testing.assert_array_equal(embedding_VD, initial_VD)
