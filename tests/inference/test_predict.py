import csv
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bertjax
from bertjax.core.errors import BertjaxError
from bertjax.inference import predict as job

pd = pytest.importorskip("pandas")


@pytest.fixture(scope="module")
def classifier(published):
    return published("BertForSequenceClassification", id2label={0: "007", 1: "=bad", 2: "NA"})


def compute_reference_logits(made, *texts):
    _, model, tokenizer = made
    return model(**tokenizer(*([text] for text in texts), return_tensors="pt")).logits[0]


def read_csv(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_classification_of_texts_pairs_and_dataframes(classifier):
    bert = bertjax.load(classifier[0])
    single, pair = bert.predict(["the bank", ("who?", "a river")])
    assert list(single["probabilities"]) == ["007", "=bad", "NA"]
    assert_allclose(
        [*single["probabilities"].values()], compute_reference_logits(classifier, "the bank").softmax(0), atol=1e-5
    )
    assert_allclose(
        [*pair["probabilities"].values()], compute_reference_logits(classifier, "who?", "a river").softmax(0), atol=1e-5
    )
    frame = pd.DataFrame({"id": [7], "Hypothesis": ["a river"], "Premise": ["who?"]})
    for result in (*bert.predict(frame), bert.predict(("who?", "a river"))):
        assert result["probabilities"] == pytest.approx(pair["probabilities"], abs=1e-5)


def test_file_is_processed_in_chunks_and_preserves_rows(classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "MAX_CHUNK_ROWS", 2)
    texts = ["the bank", "=a,\nb", "", "paris", "@ b"]
    frame = pd.DataFrame({"id": ["01", "02", "03", "04", "05"], "text": texts, "score": "mine"})
    frame.to_csv(tmp_path / "in.csv", sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n")
    assert bertjax.predict(model=classifier[0], input=tmp_path / "in.csv", out=tmp_path / "out.csv")["examples"] == 5
    rows = read_csv(tmp_path / "out.csv")
    assert [row["text"] for row in rows] == ["the bank", "'=a,\nb", "", "paris", "'@ b"]
    for text, id, row in zip(texts, frame.id, rows, strict=True):
        probabilities = compute_reference_logits(classifier, text).softmax(0)
        assert (row["id"], row["score"], row["prediction"]) == (
            id,
            "mine",
            ["007", "'=bad", "NA"][probabilities.argmax()],
        )
        assert_allclose(
            [float(row["new_score"]), float(row["probability_NA"])], [max(probabilities), probabilities[2]], atol=1e-5
        )


def test_embeddings_are_written_as_npy_or_jsonl(published, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "MAX_CHUNK_ROWS", 2)
    (directory, *_), texts = published("BertModel"), [f"{letter} bank" for letter in "abcdefghijk"]
    (tmp_path / "in.txt").write_text("\n".join(texts))
    for name in ("out.npy", "out.jsonl"):
        bertjax.predict(model=directory, input=tmp_path / "in.txt", out=tmp_path / name)
    array, rows = np.load(tmp_path / "out.npy"), read_lines(tmp_path / "out.jsonl")
    assert_allclose(array, bertjax.load(directory).embed(texts), atol=1e-5)
    assert [row["text"] for row in rows] == texts
    assert np.array_equal(np.float32([row["embedding"] for row in rows]), array)


@pytest.mark.parametrize("name", ["out.jsonl", "out.npy"])
def test_error_in_later_chunk_preserves_existing_output(classifier, tmp_path, monkeypatch, name):
    monkeypatch.setattr(job, "MAX_CHUNK_ROWS", 2)
    (tmp_path / "in.jsonl").write_text('{"text": "a"}\n' * 3 + '{"txet": "a"}\n')
    (tmp_path / name).write_text("old")
    with pytest.raises(BertjaxError, match="line 4"):
        bertjax.predict(model=classifier[0], input=tmp_path / "in.jsonl", out=tmp_path / name, overwrite=True)
    assert (tmp_path / name).read_text() == "old"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", name}


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl.gz", "out.npy"])
def test_predict_replaces_only_its_own_unmodified_output(classifier, tmp_path, name):
    input_path, output_path, table = tmp_path / "in.txt", tmp_path / name, b"text,label\nthe bank,a\n"
    arguments = {"model": classifier[0], "input": input_path, "out": output_path}
    input_path.write_text("the bank\n")
    output_path.write_bytes(table)
    with pytest.raises(BertjaxError, match="--overwrite"):
        bertjax.predict(**arguments)
    assert output_path.read_bytes() == table

    bertjax.predict(**arguments, overwrite=True)
    first_output = output_path.read_bytes()
    input_path.write_text("paris\n")
    bertjax.predict(**arguments)
    assert table != first_output != output_path.read_bytes()

    output_path.write_bytes(edited := output_path.read_bytes()[:-1] + b"!")
    with pytest.raises(BertjaxError, match="--overwrite"):
        bertjax.predict(**arguments)
    assert output_path.read_bytes() == edited


@pytest.mark.parametrize(
    ("content", "out", "message"),
    [("text\na\n", "in.csv", "is the input too"), ("text\na\n", "out.xls", "End "), ("text\n", "out.csv", "no rows")],
)
def test_invalid_input_or_output_raises_descriptive_error(classifier, tmp_path, content, out, message):
    (tmp_path / "in.csv").write_text(content)
    with pytest.raises(BertjaxError, match=message):
        bertjax.predict(model=classifier[0], input=tmp_path / "in.csv", out=tmp_path / out)
    assert [path.read_text() for path in tmp_path.iterdir()] == [content]


def test_reranker_scores_query_passage_pairs(published):
    checkpoint = published("BertForSequenceClassification", num_labels=1)
    result = bertjax.load(checkpoint[0]).predict({"query": "who?", "passage": "the bank"})
    assert result["label"] == pytest.approx(
        compute_reference_logits(checkpoint, "who?", "the bank").sigmoid().item(), abs=1e-5
    )


def test_entity_offsets_index_the_original_text(published, tmp_path):
    checkpoint, text = published("BertForTokenClassification", id2label={0: "B-LOC", 1: "B-ORG"}), "  Paris   bank"
    entities = bertjax.load(checkpoint[0]).predict(text)
    labels = [["LOC", "ORG"][label_index] for label_index in compute_reference_logits(checkpoint, text)[1:-1].argmax(1)]
    assert [(entity["label"], entity["start"], entity["end"]) for entity in entities] == [
        (labels[0], 2, 7),
        (labels[1], 10, 14),
    ]
    bertjax.predict(model=checkpoint[0], input=pd.DataFrame({"text": [text]}), out=tmp_path / "out.csv")
    assert json.loads(read_csv(tmp_path / "out.csv")[0]["entities"]) == entities


def test_question_answering_accepts_tuples_tables_and_squad_format(published, tmp_path):
    (directory, model, tokenizer), question, context = published("BertForQuestionAnswering"), "who?", "a b c d e f"
    outputs = model(**tokenizer([question], [context], return_tensors="pt"))
    starts, ends = outputs.start_logits[0, 4:10], outputs.end_logits[0, 4:10]
    _, first, last = max((starts[first] + ends[last], first, last) for last in range(6) for first in range(last + 1))
    expected, bert = context[2 * first : 2 * last + 1], bertjax.load(directory)
    assert bert.predict((question, context))["answer"] == expected
    assert bert.predict(pd.DataFrame({"Context": [context], "Question": [question]}))[0]["answer"] == expected
    with pytest.raises(BertjaxError, match="question, context"):
        bert.predict([question, context])

    paragraph = {"context": context, "qas": [{"id": "q1", "question": question}]}
    (tmp_path / "in.json").write_text(json.dumps({"data": [{"paragraphs": [paragraph]}]}))
    bertjax.predict(model=directory, input=tmp_path / "in.json", out=tmp_path / "out.jsonl")
    assert [(row["id"], row["prediction"]) for row in read_lines(tmp_path / "out.jsonl")] == [("q1", expected)]


def test_choices_equal_transformers(published, tmp_path):
    (directory, model, tokenizer), endings = published("BertForMultipleChoice"), ["a bank", "the river", "b"]
    inputs = tokenizer(["who?"] * 3, endings, padding=True, return_tensors="pt")
    expected = model(**{name: value[None] for name, value in inputs.items()}).logits[0].softmax(0)
    assert_allclose(bertjax.load(directory).predict(("who?", endings))["probabilities"], expected, atol=1e-5)
    (tmp_path / "in.csv").write_text(f"context,ending0,ending1,ending2\nwho?,{','.join(endings)}\n")
    bertjax.predict(model=directory, input=tmp_path / "in.csv", out=tmp_path / "out.jsonl")
    assert read_lines(tmp_path / "out.jsonl")[0]["ending"] == endings[expected.argmax()]
