import gzip
import json
import socket
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from bertjax.core.errors import ConfigError, DataError
from bertjax.data.labeled.examples import Answer, ChoiceExample, QuestionExample, TextExample
from bertjax.data.labeled.splits import read_splits, split_stratified
from bertjax.data.parallel_corpus import ParallelCorpus


def write_file(folder, name, content):
    content = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(content)
    return folder / name


def write_parquet(path, records, features):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(records).replace_schema_metadata(metadata), path)
    return path


def read_first_split(task, path, **options):
    splits = read_splits(task, path, **options)
    return splits[splits.names[0]]


def read_labels(task, path):
    return [example.label for example in read_first_split(task, path)]


def test_glue_unescaped_quotes_are_literal(tmp_path):
    rows = ['0\t"Open quote\tHe said "no" twice\tentailment', '1\tClosed"\t"Whole"\tnot_entailment']
    assert read_first_split(
        "rte", write_file(tmp_path, "a.tsv", "\n".join(["index\tsentence1\tsentence2\tlabel", *rows]))
    ) == [
        TextExample("0", '"Open quote', 'He said "no" twice', "entailment"),
        TextExample("1", 'Closed"', '"Whole"', "not_entailment"),
    ]
    cola = write_file(tmp_path, "b.tsv", "x1\t1\t\tDogs bark.\nx2\t0\t*\tBark dogs.\n")
    assert read_first_split("cola", cola) == [
        TextExample("0", "Dogs bark.", None, "1"),
        TextExample("1", "Bark dogs.", None, "0"),
    ]


@pytest.mark.parametrize(
    ("task", "expected"),
    [("rte", ["entailment", "not_entailment"]), ("wnli", ["0", "1"]), ("snli", ["entailment", "neutral"])],
)
def test_hf_class_indices_follow_task_order_and_minus_one_is_unlabeled(tmp_path, task, expected):
    records = [{"sentence1": "a", "sentence2": "b", "label": label} for label in (0, -1, 1)]
    assert [
        (example.id, example.label) for example in read_first_split(task, write_file(tmp_path, "a.jsonl", records))
    ] == [*zip("02", expected, strict=True)]
    assert read_labels(task, write_file(tmp_path, "a.jsonl", records[1:2])) == [None]


def test_class_names_in_file_override_default_order(tmp_path):
    records = [{"premise": "a", "hypothesis": "b", "label": 0}]
    path = write_parquet(
        tmp_path / "a.parquet", records, {"label": {"names": ["Contradiction", "Neutral", "Entailment"]}}
    )
    assert (read_labels("mnli", path), read_labels("classify", path)) == (["contradiction"], ["Contradiction"])
    assert read_labels("wnli", write_file(tmp_path, "a.csv", "sentence1,sentence2,label\na,b,Entailment\n")) == ["1"]


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("sst2", "sentence,label\na,0\nb,2\n", "line 3: the label '2' is none of sst2's"),
        ("mrpc", "sentence,label\na,0\n", "two texts"),
        ("sst2", "sentence1,sentence2,label\na,b,0\n", "takes one"),
        ("swag", "sentence,label\na,0\n", "ending0"),
        ("swag", "context,ending0,ending1,label\na,b,c,2\n", "line 2.*none of the 2 endings"),
        ("squad", "sentence,label\na,0\n", "SQuAD's JSON"),
        ("squad", "context,question,answer\nabc,q,d\n", "line 2.*not in its context"),
        ("squad", "context,question,answer\nabc,q,a\nabc,r,\n", "--task squad2"),
        ("ner", "tokens,tags\na b,O\n", "line 2: there are 2 words and 1 tags"),
    ],
)
def test_wrong_task_or_invalid_record_raises_descriptive_error(tmp_path, task, content, message):
    with pytest.raises(DataError, match=message):
        read_first_split(task, write_file(tmp_path, "a.csv", content))


def test_split_files_are_discovered_in_directories(tmp_path):
    def read_split_texts(directory, *names, task="classify"):
        for name in names:
            write_file(tmp_path / directory, name, [{"text": name, "label": "1"}])
        splits = read_splits(task, tmp_path / directory)
        return {name: [example.text for example in splits[name]] for name in splits.names}

    shards = ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"]
    validation_files = [
        "data/validation_matched-00000-of-00001.jsonl",
        "data/validation_mismatched-00000-of-00001.jsonl",
    ]
    assert read_split_texts("hub", *shards, *validation_files, "README.md") == {
        "train": shards,
        "dev": validation_files[:1],
        "dev_mismatched": validation_files[1:],
    }
    ignored_files = [
        "._train.jsonl",
        "train_full.jsonl",
        "test_predictions.jsonl",
        "contest.jsonl",
        "original/dev.jsonl",
    ]
    assert read_split_texts("own", "Train.jsonl", *ignored_files) == {"train": ["Train.jsonl"]}
    assert read_split_texts("by_split", "train/0.jsonl", "test/0.jsonl") == {
        "train": ["train/0.jsonl"],
        "test": ["test/0.jsonl"],
    }
    assert read_split_texts("glue", "SST-2/dev.jsonl", "CoLA/dev.jsonl", task="sst2") == {"dev": ["SST-2/dev.jsonl"]}
    with pytest.raises(DataError, match="could both be"):
        read_split_texts("twice", "train_v1.jsonl", "train_v2.jsonl")
    with pytest.raises(DataError, match=r"holds a\.jsonl, b\.jsonl"):
        read_split_texts("unnamed", "a.jsonl", "b.jsonl")
    with pytest.raises(DataError, match="no test split, only train"):
        read_splits("classify", tmp_path / "own")["test"]
    with pytest.raises(ConfigError, match="sst2"):
        read_splits("sst-2", tmp_path)


def test_fingerprint_depends_on_examples_not_file_format(tmp_path):
    def compute_file_fingerprint(name, content):
        return read_splits("sst2", write_file(tmp_path, name, content)).compute_fingerprint("train")

    expected = compute_file_fingerprint("a.csv", "sentence,label\nfine,1\n")
    assert expected == compute_file_fingerprint("b.jsonl", [{"sentence": "fine", "label": "positive"}])
    assert expected != compute_file_fingerprint("a.csv", "sentence,label\nfine,0\n")


def test_reads_clinc150_single_file_and_hf_out_of_scope_index(tmp_path):
    content = {"oos_val": [["odd", "oos"]], "val": [["hi", "greeting"]], "train": [["bye", "goodbye"]]}
    splits = read_splits("clinc150", write_file(tmp_path, "data_full.json", json.dumps(content, indent=1)).parent)
    assert (splits.names, [example.label for example in splits["validation"]]) == (
        ("train", "dev"),
        ["greeting", "oos"],
    )
    assert read_labels(
        "clinc150", write_file(tmp_path, "a.jsonl", [{"text": "a", "intent": index} for index in (41, 42)])
    ) == [
        "41",
        "oos",
    ]


WORDS = [("Ann", "Lee", "Bo", "left", "#"), ("Oslo", "rains")]
TAGS = [("B-PER", "I-PER", "B-PER", "O", "O"), ("B-LOC", "O")]
TAGGED = {
    "iob1": "-DOCSTART- -X- O\n\nAnn N I-PER\nLee N I-PER\nBo N B-PER\nleft V O\n# # O\n\nOslo N I-LOC\nrains V O",
    "bioes.tsv": "# id = 1\nAnn\tB-PER\nLee\tE-PER\nBo\tS-PER\nleft\tO\n#\tO\n\t\n\nOslo\tS-LOC \nrains\tO\n",
    "tag_first.bio": "B-PER Ann\nI-PER Lee\nB-PER Bo\nO left\nO #\n\nB-LOC Oslo\nO rains\n",
    "typed.txt": "word tag\nAnn B-PER\nLee i-per\nBo B_PER\nleft o\n# 0\n\nOslo B-LOC\nrains O\n",
    "words.csv": "Sentence #,Word,Tag\n1,Ann,B-PER\n,Lee,I-PER\n,Bo,B-PER\n,left,O\n,#,O\n2,Oslo,B-LOC\n,rains,O\n",
    "gaps.tsv": "token\tlabel\nAnn\tB-PER\nLee\tI-PER\nBo\tB-PER\nleft\tO\n#\tO\n\nOslo\tB-LOC\nrains\tO\n",
    "names.jsonl": [{"words": words, "labels": tags} for words, tags in zip(WORDS, TAGS, strict=True)],
    "numbers.jsonl": [{"tokens": WORDS[0], "ner_tags": [1, 2, 1, 0, 0]}, {"tokens": WORDS[1], "ner_tags": [5, 0]}],
    "arrays.csv": "tokens,ner_tags\n['Ann' 'Lee' 'Bo' 'left' '#'],[1 2 1 0 0]\n['Oslo' 'rains'],[5 0]\n",
}


@pytest.mark.parametrize("name", TAGGED)
def test_every_tagging_scheme_and_layout_converts_to_iob2(tmp_path, name):
    splits = read_splits("ner", write_file(tmp_path, name, TAGGED[name]))
    assert [(example.words, example.label) for example in splits["train"]] == list(zip(WORDS, TAGS, strict=True))
    assert [example.document for example in splits["train"]] == ([0, 0] if name == "iob1" else [0, 1])
    assert splits.labels == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")


def test_numeric_tags_require_names_unless_consistent_with_conll_2003(tmp_path):
    records = [{"tokens": ["in", "New", "York"], "ner_tags": [0, 2, 1]}]
    with pytest.raises(DataError, match="does not name them"):
        read_first_split("ner", write_file(tmp_path, "a.jsonl", records))
    features = {"ner_tags": {"feature": {"names": ["O", "I-LOC", "B-LOC"]}}}
    write_file(tmp_path, "dataset_info.json", json.dumps({"features": features}))
    for path in (tmp_path / "a.jsonl", write_parquet(tmp_path / "a.parquet", records, features)):
        assert read_labels("ner", path) == [("O", "B-LOC", "I-LOC")]


def test_unprefixed_tags_are_unchanged_and_missing_tag_reports_line(tmp_path):
    assert read_labels("ner", write_file(tmp_path, "a.txt", "in I\non I\ndogs NOUN\n")) == [("I", "I", "NOUN")]
    with pytest.raises(DataError, match="line 2: there are 1 columns"):
        read_first_split("ner", write_file(tmp_path, "a.txt", "a O\nb\nc O\n"))


CONTEXT = " 😀 Ann met Ann. [1]"
QAS = [
    {"id": "a", "question": "Who? ", "answers": [{"text": "Ann", "answer_start": 12}]},  # Counted in UTF-16.
    {"id": "b", "question": "Why?", "answers": [], "is_impossible": True},
]
QUESTIONS = {
    "nested.json": json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": QAS}]}]}, indent=1),
    "hub.jsonl": [
        {"id": "a", "context": CONTEXT, "question": "Who?", "answers": {"text": ["Ann"], "answer_start": [11]}},
        {"id": "b", "context": CONTEXT, "question": "Why?", "answers": {"text": [], "answer_start": []}},
    ],
    "flat.csv": f'ID,Context,Question,Answer,Answer start\na,"{CONTEXT}",Who?,Ann,11\nb,"{CONTEXT}",Why?,,\n',
    "hub.tsv": "id\tcontext\tquestion\tanswers\n"
    f"a\t{CONTEXT}\tWho?\t{{'text': array(['Ann'], dtype=object), 'answer_start': array([11], dtype=int32)}}\n"
    f"b\t{CONTEXT}\tWhy?\t{{'text': [], 'answer_start': []}}\n",
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_every_question_layout_yields_exact_offsets(tmp_path, name):
    assert read_first_split("squad2", write_file(tmp_path, name, QUESTIONS[name])) == [
        QuestionExample("a", "Who?", CONTEXT, (Answer("Ann", 11),)),
        QuestionExample("b", "Why?", CONTEXT, ()),
    ]


def test_single_line_squad_json_may_exceed_record_size_limit(tmp_path):
    article = {"paragraphs": [{"context": "Ann", "qas": QAS[:1]}], "padding": "x" * 33_000_000}
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps({"data": [article]}).encode(), 1))
    assert read_labels("squad", tmp_path / "a.json.gz") == [(Answer("Ann", 0),)]


@pytest.mark.parametrize(
    ("name", "content", "context", "lead"),
    [
        (
            "swag.csv",
            ",startphrase,sent1,sent2,ending0,ending1,ending2,ending3,label\n0,Go. He,Go.,He,a,b,c,d,2",
            "Go.",
            "He ",
        ),
        ("codah.tsv", "\tGo. He\ta\tb\tc\td\t2\n", "Go. He", ""),
        ("own.csv", "question,option 1,option 2,option 3,option 4,answer\nGo.,a,b,c,d,3", "Go.", ""),
        ("own.jsonl", [{"context": "Go.", "choices": [*"abcd"], "answer": "C"}], "Go.", ""),
    ],
)
def test_reads_multiple_choice_layouts(tmp_path, name, content, context, lead):
    endings = tuple(lead + ending for ending in "abcd")
    assert read_first_split("swag", write_file(tmp_path, name, content)) == [ChoiceExample("0", context, endings, 2)]


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="TFDS has no build for Python 3.15")
def test_reads_local_tfds_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("TFDS reached for the network"))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    tfds = pytest.importorskip("tensorflow_datasets")
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    feature_types = tfds.features
    record = {"text": "é", "intent_name": "timer", "tokens": ["Ann", "left"], "ner": [1, 0], "question": "Who?"}
    record |= {"context": "Ann left", "answers": {"text": ["Ann"], "answer_start": [0]}}

    class EveryForm(tfds.core.GeneratorBasedBuilder):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = dict.fromkeys(["text", "intent_name", "question", "context"], feature_types.Text()) | {
                "tokens": feature_types.Sequence(feature_types.Text()),
                "ner": feature_types.Sequence(feature_types.ClassLabel(names=["O", "B-PER"])),
                "answers": feature_types.Sequence({"text": feature_types.Text(), "answer_start": np.int32}),
            }
            return tfds.core.DatasetInfo(builder=self, features=feature_types.FeaturesDict(features))

        def _split_generators(self, _):
            return {name: self._generate_examples() for name in ("train", "validation_oos", "validation")}

        def _generate_examples(self):
            yield 0, record

    builder = EveryForm(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    assert [example[1:] for example in read_splits("clinc150", "tfds:every_form")["dev"]] == [
        ("é", None, "timer"),
        ("é", None, "oos"),
    ]
    assert read_labels("ner", "tfds:every_form@validation") == [("B-PER", "O")]
    assert read_labels("squad", builder.data_dir) == [(Answer("Ann", 0),)]


@pytest.mark.parametrize(
    ("task", "path", "counts"),
    [
        ("cola", "glue/CoLA", (8551, 1043, 1063)),
        pytest.param("sst2", "glue/SST-2", (67349, 872, 1821), marks=pytest.mark.slow),
        ("mrpc", "glue/MRPC", (3668, 408, 1725)),
        ("stsb", "glue/STS-B", (5749, 1500, 1379)),
        ("qqp", "glue/QQP", (23497,)),
        ("mnli", "glue/MNLI", (10000, 9815)),
        ("qnli", "glue/QNLI", (5463,)),
        ("rte", "glue/RTE", (2490, 277, 3000)),
        ("wnli", "glue/WNLI", (635, 71, 146)),
        pytest.param("snli", "snli", (20000, 9842, 9824), marks=pytest.mark.slow),
        pytest.param("squad", "squad", (87434, 10570), marks=pytest.mark.slow),
        ("squad2", "squad", (4719, 11873)),
        *(("squad", f"xquad/xquad.{language}.json.gz", (1190,)) for language in ("ar", "de", "en", "hi", "zh")),
        ("swag", "swag", (1100,)),
        ("swag", "codah", (1665, 556, 555)),
        ("swag", "codah/full_data.tsv.gz", (2776,)),
        pytest.param("ner", "conll2003", (14041, 3250, 3453), marks=pytest.mark.slow),
        ("clinc150", "clinc150", (15100, 3100, 5500)),
        ("classify", "sms_spam", (5574,)),
    ],
)
def test_published_files_have_official_example_counts(data, task, path, counts):
    splits = read_splits(task, data / path)
    assert tuple(len(splits[name]) for name in splits.names) == counts
    examples = splits[splits.names[0]]
    assert examples[0].label is not None
    if task == "ner":
        assert sum(len(example.words) for example in examples) == 203_621
    if splits.spec.task_type == "spans":
        assert all(example.context.startswith(*answer) for example in examples for answer in example.label)
    if task in ("mrpc", "rte", "qnli", "classify"):  # No quotation mark is lost or added.
        file = next(file for name in ("train*", "dev*", "SMS*") for file in (data / path).glob(name))
        quote_count = sum(f"{example.text}{example.pair}".count('"') for example in examples)
        assert quote_count == gzip.decompress(file.read_bytes()).count(b'"')


@pytest.mark.parametrize(
    "content",
    [
        '[\n {"sentence": "a, ]", "label": 1,},\n {"sentence": "b\\",}", "label": 0},\n]',
        '{"sentence": "a, ]", "label": 1,}\n{"sentence": "b\\",}", "label": 0},\n',
    ],
)
def test_trailing_commas_are_ignored_outside_json_strings(tmp_path, content):
    examples = read_first_split("sst2", write_file(tmp_path, "train.json", content))
    assert [(example.text, example.label) for example in examples] == [("a, ]", "1"), ('b",}', "0")]


def test_total_row_is_skipped_only_if_it_equals_the_sum(tmp_path):
    rows = "sentence\tlabel\ngood\t1\nfine\t1\nbad\t0\n"
    assert read_labels("sst2", write_file(tmp_path, "a.tsv", rows + "Total\t2\n")) == [*"110"]
    assert read_labels("sst2", write_file(tmp_path, "b.tsv", rows + "total\t1\n")) == [*"1101"]


def test_hashed_shards_are_concatenated_and_folds_raise(tmp_path):
    for name in ("hub/train-00000-of-00002-a09b74b3ef9c3b56", "hub/train-00001-of-00002-7c1f0e2d44019e10"):
        write_file(tmp_path, f"{name}.tsv", "sentence\tlabel\ngood\t1\n")
    assert read_labels("sst2", tmp_path / "hub") == ["1", "1"]
    for fold in range(2):
        write_file(tmp_path, f"folds/churn_prediction_train_fold_{fold}.tsv", "sentence\tlabel\ngood\t1\n")
    with pytest.raises(DataError, match="could both be the same split"):
        read_first_split("sst2", tmp_path / "folds")


def test_label_separator_is_taken_from_training_split(tmp_path):
    write_file(
        tmp_path, "train.tsv", "text\tlabel\na b\tArts, culture|100\nc d\t100,000|100\ne f\t100,000|Arts, culture\n"
    )
    write_file(tmp_path, "dev.tsv", "text\tlabel\ng h\tArts, culture\n")
    splits = read_splits("classify", tmp_path, problem="multi_label")
    assert (splits["dev"][0].label, splits.labels) == (("Arts, culture",), ("100", "100,000", "Arts, culture"))


def test_choice_examples_with_shared_prompt_can_be_split():
    examples = [ChoiceExample(str(index), "Which is true?", (f"a{index}", f"b{index}"), 0) for index in range(50)]
    assert len(split_stratified(examples, 0.1, 0)[1]) == 5


def test_bare_cr_preserves_parallel_alignment_and_file_maps_to_one_split(tmp_path):
    (tmp_path / "train_val.en").write_bytes(b"one\ra\r\ntwo\r\nthree\r\n")
    (tmp_path / "train_val.de").write_bytes(b"eins\nzwei\ndrei\rb\n")
    corpus = ParallelCorpus(tmp_path, None, None)
    assert corpus.read_split("train_val") == (["one a", "two", "three"], ["eins", "zwei", "drei b"])
    assert not (corpus.has_split("train") and corpus.has_split("dev"))
