import csv
import gzip
import io
import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertjax.core.errors import BertjaxError, ConfigError, DataError
from bertjax.data.labeled.splits import read_splits
from bertjax.data.labeled.table_writer import unescape_formula
from bertjax.data.labeled.tables import find_columns, open_table_writer, read_table

ROWS = [
    ("The café’s soup, at £4; fine", "NA"),
    ('"No," she said "twice"', "007"),
    ("Two lines\nof praise", "NA"),
    ("Cold and late", "7"),
    ("Would come again", "007"),
    ("Nothing to report", "7"),
]
HEADED = [("text", "label"), *ROWS]


def format_csv(rows, **dialect):
    csv.writer(file := io.StringIO(), **{"lineterminator": "\n"} | dialect).writerows(rows)
    return file.getvalue()


def write_file(folder, name, content):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / name


def read_texts_and_labels(data, split="train", **options):
    return [(example.text, example.label) for example in read_splits("classify", data, **options)[split]]


RECORDS = [{"Review Text": text, "label": label} for text, label in ROWS]
FILES = {
    "plain.csv": format_csv(HEADED),
    "excel.csv": format_csv(HEADED, lineterminator="\r\n").encode("cp1252"),
    "excel_utf8.CSV": format_csv(HEADED, delimiter=";").encode("utf-8-sig"),
    "unicode.txt": format_csv(HEADED, delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "mac.csv": format_csv(HEADED, lineterminator="\r", quoting=csv.QUOTE_ALL),
    "titled.csv": "sep=;\nOur reviews;\n;\n" + format_csv([(" TEXT ", "Label"), *ROWS, ("", "")], delimiter=";"),
    "fenced.csv": f"```csv\n{format_csv(HEADED)}```\n",
    "joined.csv": format_csv(HEADED[:3]) + "\ufeff" + format_csv(HEADED[:1] + HEADED[3:]),
    "own_names.csv": format_csv(
        [("", "Klasse", "Bewertung"), *((n, label, text) for n, (text, label) in enumerate(ROWS))]
    ),
    "no_header": format_csv([row[::-1] for row in ROWS], delimiter="\t"),
    "numbered_header.csv": format_csv([(0, 1), *ROWS]),
    "packed.tsv.gz": gzip.compress(format_csv(HEADED, delimiter="\t").encode()),
    "lines.jsonl": "\n\n".join(map(json.dumps, RECORDS)),
    "lines.json": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=1, ensure_ascii=False).encode("utf-16"),
}


@pytest.mark.parametrize("name", FILES)
def test_table_parses_identically_in_every_format(tmp_path, name):
    splits = read_splits("classify", write_file(tmp_path, name, FILES[name]))
    assert [(example.text, example.label) for example in splits["train"]] == ROWS
    assert (splits.names, splits.labels, splits.problem) == (("train",), ("007", "7", "NA"), "single_label")


def test_reads_dataframe_and_pandas_export_formats(tmp_path):
    frame = pytest.importorskip("pandas").DataFrame(ROWS, columns=["text", "label"])
    assert read_texts_and_labels(frame) == ROWS
    frame.to_parquet(tmp_path / "a.parquet")
    assert read_texts_and_labels(tmp_path / "a.parquet") == ROWS
    for orient in ("records", "columns", "split", "index", "table"):
        assert read_texts_and_labels(write_file(tmp_path, "a.json", frame.to_json(orient=orient))) == ROWS
    frame["label"] = [1, 2, None, 1, 2, 1]  # pandas converts these to floats.
    assert [label for _, label in read_texts_and_labels(frame)] == ["1", "2", "1", "2", "1"]


def test_workbook_skips_notes_and_title_and_preserves_zero_padding(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["About this file"])
    sheet = workbook.create_sheet("Data")
    for row in [["Reviews"], [], *([None, text, int(label) if "7" in label else label] for text, label in HEADED)]:
        sheet.append(row)
    sheet["C5"].number_format = sheet["C8"].number_format = "000"
    workbook.save(tmp_path / "a.xlsx")
    assert read_texts_and_labels(tmp_path / "a.xlsx") == ROWS
    workbook.copy_worksheet(sheet).title, sheet.title = "Train", "Test"
    sheet.delete_rows(4)
    workbook.save(tmp_path / "a.xlsx")
    assert (read_texts_and_labels(tmp_path / "a.xlsx"), read_texts_and_labels(tmp_path / "a.xlsx", "test")) == (
        ROWS,
        ROWS[1:],
    )
    with pytest.raises(DataError, match="not a whole"):
        read_texts_and_labels(write_file(tmp_path, "b.xlsx", (tmp_path / "a.xlsx").read_bytes()[:2000]))


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1251", "Очень вкусно"), ("shift_jis", "とても美味しい"), ("cp1250", "Było miło"), ("mac_roman", "It’s fine")],
)
def test_other_code_pages_are_not_decoded_as_windows_1252(tmp_path, encoding, text):
    path = write_file(tmp_path, "a.csv", f"text,label\nplain words,a\n{text},b\n".encode(encoding))
    with pytest.raises(DataError, match=r"line 3.*--encoding"):
        read_texts_and_labels(path)
    assert read_texts_and_labels(path, encoding=encoding)[1] == (text, "b")


def test_windows_1252_is_detected_beyond_the_sampled_lines(tmp_path):
    content = "text,label\n" + f"{'word ' * 200},a\n" * 300 + "naïve – or not,b\n"
    assert read_texts_and_labels(write_file(tmp_path, "a.csv", content.encode("cp1252")))[-1] == ("naïve – or not", "b")


@pytest.mark.parametrize(
    ("cells", "problem", "labels"),
    [
        (["-1", "1", "1.0", "-1"], "single_label", ["-1", "1", "1", "-1"]),
        (["Spam", "spam", " spam.", "ham"], "single_label", ["Spam", "Spam", "Spam", "ham"]),
        (["a", "A", "None", "nan"], "single_label", ["a", "A", "None", "nan"]),
        (["Food, drink", "Travel", "Food, drink"], "single_label", ["Food, drink", "Travel", "Food, drink"]),
        (["a|b", "b", "", "c | a"], "multi_label", [("a", "b"), ("b",), (), ("a", "c")]),
        (["['a', 'b']", '["b"]', "[]", "['c' 'a']"], "multi_label", [("a", "b"), ("b",), (), ("a", "c")]),
        (["[0, 1, 1]", "[1, 0, 0]"], "multi_label", [("1", "2"), ("0",)]),
        (["1,2,3", "2", "1,3"], "multi_label", [("1", "2", "3"), ("2",), ("1", "3")]),
        (["0.5", "n/a", "−2", "1e1", "(1.5)"], "regression", [0.5, -2.0, 10.0, -1.5]),
        ([*map(str, range(30))], "single_label", [*map(str, range(30))]),
    ],
)
def test_problem_type_is_inferred_from_labels(tmp_path, cells, problem, labels):
    path = write_file(
        tmp_path,
        "a.csv",
        format_csv([("text", "label"), *((f"row {index}", cell) for index, cell in enumerate(cells))]),
    )
    assert [label for _, label in read_texts_and_labels(path)] == labels
    assert read_splits("classify", path).problem == problem


def test_regression_parses_decimal_commas_and_integers_and_skips_total_row(tmp_path):
    assert read_texts_and_labels(write_file(tmp_path, "a.csv", "text;score\na;1,5\nb;2\nc;0,25\nTotal;3,75\n")) == [
        ("a", 1.5),
        ("b", 2),
        ("c", 0.25),
    ]
    prices = write_file(
        tmp_path, "b.csv", format_csv([("text", "score"), *((f"row {index}", index * 3) for index in range(30))])
    )
    assert read_texts_and_labels(prices)[1] == ("row 1", 3.0)
    assert read_texts_and_labels(prices, problem="single-label")[1] == ("row 1", "3")


def test_indicator_columns_and_text_pair_are_detected(tmp_path):
    path = write_file(
        tmp_path, "a.csv", "id,Text A,Text B,rude,funny\nx,one,two,1,0\ny,three,four,0,0\nz,five,six,1,1\n"
    )
    assert read_splits("classify", path)["train"] == [
        ("x", "one", "two", ("rude",)),
        ("y", "three", "four", ()),
        ("z", "five", "six", ("funny", "rude")),
    ]
    assert read_texts_and_labels(path, text_column="3", label_column="Funny") == [
        ("two", "0"),
        ("four", "0"),
        ("six", "1"),
    ]


def test_column_detection_handles_constant_samples_and_sparse_comments(tmp_path):
    rows = [("spam" if index > 1500 else "ham", f"row {index}", "see above" * (index == 3)) for index in range(2000)]
    assert read_texts_and_labels(write_file(tmp_path, "a.csv", format_csv([("v1", "v2", ""), *rows]))) == [
        (text, label) for label, text, _ in rows
    ]
    rows = [(f"row {index}", index % 2, index % 3 // 2, int(index > 1500)) for index in range(2000)]
    path = write_file(tmp_path, "a.csv", format_csv([("text", "rude", "funny", "rare"), *rows]))
    assert read_splits("classify", path).labels == ("funny", "rare", "rude")


def test_other_splits_use_columns_and_canonical_labels_of_train(tmp_path):
    write_file(tmp_path, "train.csv", "text,topic,label\na,x,Spam\nb,y,ham\n")
    write_file(tmp_path, "validation.jsonl", '{"text": "c", "label": "spam"}')
    write_file(tmp_path, "test.csv", "text,topic\nd,x\n")
    assert (read_texts_and_labels(tmp_path, "dev"), read_texts_and_labels(tmp_path, "test")) == (
        [("c", "Spam")],
        [("d", None)],
    )
    write_file(tmp_path, "test.csv", "text,label\nd,-1\n")
    assert read_texts_and_labels(tmp_path, "test") == [("d", None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text,label\nWell, no,a\n", "line 2: the row has 3 cells"),
        ('text,label\na,b\n"open,b\n', "line 3: the row is not valid CSV"),
        ("text,topic,sentiment\na,b,c\n", "'topic' or 'sentiment'.*--label_column"),
        ("text,label,label\na,b,c\n", "--label_column"),
        ("first,second,label\none two,three four,a\n", "--text_column"),
        ("id,label\n1,a\n", "--text_column"),
        ('text,label\na,"1,5"\nb,2\n', "--problem regression"),
        ("text,score\n" + "".join(f"t,{index}.5\n" for index in range(9)) + "t,#DIV/0!\n", "line 11.*not a number"),
        ("text,label\n", "no examples"),
        ("", "no examples"),
        ("%PDF-1.4", "not a text file"),
    ],
)
def test_ambiguous_or_malformed_table_raises_descriptive_error(tmp_path, content, message):
    with pytest.raises(DataError, match=message):
        read_texts_and_labels(write_file(tmp_path, "a.csv", content))


def test_one_text_per_line_preserves_commas_quotes_and_column_names(tmp_path):
    lines = ["Well, text", '"An open quote', "text", "review, comment", 'a closed one"', "One; two"]
    table = read_table(write_file(tmp_path, "a.txt", "\n".join(lines)))
    column = find_columns(table).text
    assert [row[column] for row in table] == lines


def test_label_equal_to_a_column_name_is_not_detected_as_header(tmp_path):
    rows = [("Is it?", "question"), ("Fine", "comment"), ("Why is that so?", "question"), ("Review", "comment")]
    assert read_texts_and_labels(write_file(tmp_path, "a.tsv", format_csv(rows, delimiter="\t"))) == rows


# In TSV, a cell with both a tab and a line break can look exactly like two rows with bare quotation marks.
CELLS = st.text(st.sampled_from("ab ,;\t\n\"'=-@é`"), max_size=8).filter(
    lambda c: c.strip() and not {"\t", "\n"} <= {*c}
)


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(["a.csv", "a.tsv", "a.jsonl.gz"]))
def test_written_table_round_trips_with_formulas_escaped(rows, name):
    with tempfile.TemporaryDirectory() as directory:
        with open_table_writer(Path(directory, name), ["text", "label"]) as write_row:
            for text, label in rows:
                write_row({"text": text, "label": label})
        cells = [cell for row in read_table(Path(directory, name)) for cell in row.values()]
    if "jsonl" not in name:
        assert not any(cell.lstrip().startswith(("=", "-", "@")) for cell in cells)
        cells = map(unescape_formula, cells)
    assert [cell.strip() for cell in cells] == [cell.strip() for row in rows for cell in row]


def test_failed_write_preserves_existing_file(tmp_path):
    with open_table_writer(tmp_path / "a.csv", ["n"]) as write_row:
        write_row({"n": "-1"})
    with pytest.raises(ZeroDivisionError), open_table_writer(tmp_path / "a.csv", ["n"]) as write_row:
        write_row({"n": 1 / 0})
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a.csv", "n\n-1\n")]
    with pytest.raises(ConfigError, match=r"\.csv"), open_table_writer(tmp_path / "a.doc", ["n"]):
        pass


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.sampled_from(sorted(FILES)), st.integers(0, 400), st.integers(0, 30), st.binary(max_size=4))
def test_corrupt_file_yields_examples_or_error_naming_the_file(name, place, removed, inserted):
    content = FILES[name].encode() if isinstance(FILES[name], str) else FILES[name]
    with tempfile.TemporaryDirectory() as directory:
        try:
            assert read_texts_and_labels(
                write_file(Path(directory), name, content[:place] + inserted + content[place + removed :])
            )
        except BertjaxError as error:
            assert name in str(error)
