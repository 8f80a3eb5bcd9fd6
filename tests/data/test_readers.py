import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
import textwrap
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from text.samples import made_up_documents

from bertjax.core.errors import BertjaxError, DataError
from bertjax.data.readers import DocumentReader, ReadOptions, describe_source_paths, find_sources, plain, read_documents
from bertjax.data.readers.options import MAX_RECORD_CHARACTERS
from bertjax.text.sentences import split_document

DOCUMENTS = [['The café said, "no"; we left.', "It rained."], *made_up_documents(4, sentences=5)]
TEXTS = [" ".join(sentences) for sentences in DOCUMENTS]


def format_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


ROWS = [["id", "text", "score"], *([index, text, "1,5"] for index, text in enumerate(TEXTS))]
FILES = {
    "sentences.txt": "\n\n".join("\n".join(sentences) for sentences in DOCUMENTS),
    "paragraphs.txt": "\n\n\n".join(f"{' '.join(each[:3])}\n{' '.join(each[3:])}".strip() for each in DOCUMENTS),
    "lines.txt": "\n".join(TEXTS) + "\n\n",
    "a.jsonl": "\n\n".join(json.dumps({"id": 1, "Text": text}, ensure_ascii=False) for text in TEXTS),
    "lists.jsonl": "\n".join(json.dumps({"sentences": sentences}) for sentences in DOCUMENTS),
    "array.json": json.dumps([{"content": text} for text in TEXTS], indent=2, ensure_ascii=False),
    "wiki_00": "".join(f'<doc id="1" title="a > b">\n{text}\n\n</doc>\n' for text in TEXTS),
    "wiki_01": "\n".join(json.dumps({"id": "1", "title": "t", "text": text}) for text in TEXTS),
    "a.CSV": format_csv(ROWS),
    "excel.csv": "sep=;\nOur corpus;;\n;;\n"
    + format_csv([["ID", " Text ", "n"], *ROWS[1:], ["", "", ""]], delimiter=";"),
    "joined.csv": format_csv(ROWS[:3]) + "\ufeff" + format_csv(ROWS[:1] + ROWS[3:]),
    "column.csv": "\n".join(["text", *TEXTS]),
    "fenced.csv": "\n".join(["```csv", "text", *TEXTS, "```"]),
    "quoted.tsv": format_csv(ROWS, delimiter="\t"),
    "bare.tsv": "\n".join("\t".join(map(str, row)) for row in ROWS),
}


def read_sentences(path, **options):
    return [
        [
            " ".join(sentence.split())
            for sentence in split_document(document.text, document.line_type)
            if sentence.strip()
        ]
        for document in read_documents(path, ReadOptions(**options))
    ]


def write_file(folder, name, content):
    (folder / name).parent.mkdir(exist_ok=True, parents=True)
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


@pytest.mark.parametrize("name", FILES)
def test_all_formats_encodings_and_newlines_give_same_documents(tmp_path, name):
    for encoding, line_end in [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]:
        assert (
            read_sentences(write_file(tmp_path, name, FILES[name].replace("\n", line_end).encode(encoding)))
            == DOCUMENTS
        )


@pytest.mark.parametrize(
    ("suffix", "compress"),
    [
        ("GZ", gzip.compress),
        ("bz2", bz2.compress),
        ("xz", lzma.compress),
        ("zst", lambda b: pa.compress(b, "zstd", True)),
    ],
)
def test_multi_member_compressed_file_is_read_and_truncation_raises(tmp_path, suffix, compress):
    content = FILES["a.CSV"].encode()
    compressed = compress(content[:100]) + compress(content[100:])
    assert read_sentences(write_file(tmp_path, f"a.csv.{suffix}", compressed)) == DOCUMENTS
    for corrupt in (compressed[:-20], content):
        with pytest.raises(DataError, match=rf"a\.csv\.{suffix}.*damaged or cut short"):
            read_sentences(write_file(tmp_path, f"a.csv.{suffix}", corrupt))


def test_parquet_is_read_and_truncation_raises(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"id": range(6), "body": [*TEXTS, None]}), path, row_group_size=2)
    assert read_sentences(path) == [*DOCUMENTS, []]
    with pytest.raises(DataError, match="damaged or cut short"):
        read_sentences(write_file(tmp_path, "cut.parquet", path.read_bytes()[:-9]))


def test_book_and_each_small_file_are_single_documents(tmp_path):
    book = write_file(tmp_path, "book.txt", "\n\n".join(textwrap.fill(text, 60) for text in TEXTS))
    assert read_sentences(book) == [[sentence for sentences in DOCUMENTS for sentence in sentences]]
    assert read_sentences(book, layout="paragraphs")[1:] == DOCUMENTS[1:]
    for index, sentences in enumerate(DOCUMENTS):
        write_file(tmp_path, f"many/{index}.txt", " ".join(sentences[:2]) + "\n\n" + " ".join(sentences[2:]))
    assert read_sentences(tmp_path / "many") == DOCUMENTS


def test_overlong_document_is_split_between_lines_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(plain, "MAX_DOCUMENT_CHARACTERS", 100)
    reader = DocumentReader(find_sources(write_file(tmp_path, "a.txt", "Nine ones\n" * 25))[0], ReadOptions())
    assert [len(document.text) for document in reader] == [100, 100, 50]
    assert reader.counts["cut"] == 2


def test_unbalanced_quotes_in_tsv_do_not_merge_rows(tmp_path):
    cells = ['"Open only', 'closed only"', '"Yes," he said', 'a 5" nail', '"never closed', "last"]
    path = write_file(tmp_path, "a.tsv", "".join(f"spam\t{cell}\n" for cell in cells))
    assert [document.text for document in read_documents(path, ReadOptions(text_field="2"))] == cells


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.lists(st.text('ab ,;"\n\té\u2028', min_size=1).map(lambda text: f"x{text}"), max_size=5), st.sampled_from(",;")
)
def test_csv_writer_output_round_trips(texts, separator):
    with tempfile.TemporaryDirectory() as directory:
        path = write_file(
            Path(directory), "a.csv", format_csv([["id", "text"], *enumerate(texts)], delimiter=separator)
        )
        assert [document.text for document in read_documents(path)] == texts


GOOD = b'{"text": "Good."}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + b'{"text": "cut\n' + GOOD, "line 2: the JSON is not valid"),
        ("a.jsonl", b'{"id": 1}\n' + GOOD * 2, "line 1: the field id is not text"),
        ("a.jsonl", GOOD * 2 + b'{"title": "x"}', "line 3: there is no field text among 'title'"),
        ("a.jsonl", GOOD * 2 + b'{"text": ' + b"[" * 100_000, "line 3: the JSON nests too deeply"),
        ("a.jsonl", GOOD * 2 + b'{"text": "ab", "entities": [[1, 3]]}', r"line 3: entities has the span \[1, 3\]"),
        ("a.txt", b"Good.\n\nCaf\xe9.\n\nGood.", "line 3: byte 0xE9 .* --encoding cp1252"),
        ("a.csv", b'id,text\n1,"Good."\n2,one, two\n3,Good.', "line 3: the row has 3 cells"),
        ("a.csv", b'id,text\n1,Good.\n2,"open\n3,Good.', "line 3: the row is not valid CSV"),
        ("wiki", b'<doc id="1">\nGood.\n</doc>\n' * 2 + b'<doc id="2">\ncut', "line 8: a <doc> is not closed"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_invalid_record_raises_with_line_number_or_is_skipped(tmp_path, name, content, message):
    path = write_file(tmp_path, name, content)
    with pytest.raises(DataError, match=f"{name}, {message}"):
        read_sentences(path)
    reader = DocumentReader(find_sources(path)[0], ReadOptions(skip_bad=True))
    assert [document.text.strip() for document in reader] == ["Good.", "Good."]
    assert reader.counts["skipped"] == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", gzip.compress(bytes(range(256)) * 9, mtime=0), "not a text file"),
        ("a.pdf", "%PDF-1.7\nwords", "not a text file"),
        ("a.csv", "id,kind,message\n1,text,Hello", "no column is named text"),
        ("a.jsonl", '{"body": "a", "content": "b"}', "cannot tell which field"),
    ],
    ids=["gzip", "pdf", "csv", "jsonl"],
)
def test_ambiguous_or_binary_input_raises(tmp_path, name, content, message):
    with pytest.raises(DataError, match=message):
        read_sentences(write_file(tmp_path, name, content))


def test_explicit_encoding_and_lone_surrogate_are_decoded(tmp_path):
    assert (
        read_sentences(write_file(tmp_path, "a.txt", FILES["lines.txt"].encode("cp1252")), encoding="cp1252")
        == DOCUMENTS
    )
    assert read_sentences(write_file(tmp_path, "a.jsonl", r'{"text": "Hi \ud83d"}')) == [["Hi \ufffd"]]


def test_record_over_length_limit_raises(tmp_path):
    with pytest.raises(DataError, match="line 2: the record is longer than the limit"):
        read_sentences(write_file(tmp_path, "a.txt", b"ok\n" + b"x" * (MAX_RECORD_CHARACTERS + 5)))


@settings(max_examples=200, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 300), st.integers(0, 30), st.binary(max_size=6))
def test_corrupt_file_gives_documents_or_error_naming_the_file(name, place, removed, inserted):
    content = FILES[name].encode()
    with tempfile.TemporaryDirectory() as directory:
        try:
            read_sentences(write_file(Path(directory), name, content[:place] + inserted + content[place + removed :]))
        except BertjaxError as error:
            assert name in str(error)


def test_sources_are_sorted_deduplicated_and_exclude_bertjax_outputs(tmp_path):
    outputs = [
        "a/vocab/vocab.txt",
        "a/vocab/tokenizer_config.json",
        "run/vocab/tokenizer_config.json",
        "run/config.json",
    ]
    for name in [
        "b.txt",
        "a/[1].txt",
        "c/store.json",
        ".hidden",
        "store/.bertjax-unfinished/x",
        "run/log.txt",
        *outputs,
    ]:
        write_file(tmp_path, name, "x")
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    sources = describe_source_paths(
        [tmp_path, tmp_path / "*.txt", tmp_path / "a/[1].txt", tmp_path / "*/*.json", tmp_path / "*"]
    )
    assert [Path(file["path"]).name for file in sources] == ["[1].txt", "b.txt", "store.json"]
    with pytest.raises(DataError, match="There is no file or folder"):
        describe_source_paths([tmp_path / "b.txt", tmp_path / "*.csv"])


def test_published_corpora_have_expected_document_counts(data):
    for name, count in [("multilingual/wikipedia_ko", 131), ("wikipedia_en_json", 35), ("books_en/books_07*", 28)]:
        assert sum(1 for _ in read_documents(data / name)) == count
    messages = read_documents(data / "sms_spam", ReadOptions(format="tsv", text_field="2"))
    assert sum(1 for _ in messages) == 5574
