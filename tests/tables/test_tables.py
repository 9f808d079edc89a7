"""Reading tables as people save them."""

import csv
import gzip
import json
import subprocess
import sys
from unittest.mock import patch

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.errors import MPDError
from mpd.tables.examples import read_examples
from mpd.tables.options import TableOptions
from mpd.tables.reading import read_chunks
from mpd.tables.sources import find_sources

TEXTS = ['Good, "really" good; truly', "two\nlines", "007", "NA", "naïve 猫"]
LABELS = ["pos", "neg", "pos", "neg", "null"]
FRAME = pd.DataFrame({"id": range(5), "text": TEXTS, "label": LABELS})
CSV = FRAME.to_csv(index=False, lineterminator="\n")
JSONL = FRAME.to_json(orient="records", lines=True)


CELLS = st.sampled_from(["", " ", "007", "NA", 'a"b', '"a,""b"""', '"a\r\nb\r"', '""', "\ufeff猫"])
ROWS = st.builds("{},{}{}".format, CELLS, CELLS, st.sampled_from(["\n", "\r\n", "\r"]))


def save(folder, name, content):
    path = folder / name
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


VARIANTS = {
    "plain.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "crlf.csv": FRAME.to_csv(index=False, lineterminator="\r\n"),
    "no-last-newline.csv": CSV.rstrip(),
    "semicolons.csv": FRAME.to_csv(index=False, sep=";"),
    "pipes.csv": FRAME.to_csv(index=False, sep="|"),
    "tabs.csv": FRAME.to_csv(index=False, sep="\t"),
    "tabs.tsv": FRAME.to_csv(index=False, sep="\t"),
    "sep-line.csv": "sep=;\n" + FRAME.to_csv(index=False, sep=";"),
    "quoted.csv": FRAME.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "index.csv": FRAME.to_csv(),
    "title.csv": "Reviews, 2024\n\n" + CSV,
    "padded-title.csv": "Reviews,,\nMade by,Sales,\n,,\n" + CSV,
    "empty-rows.csv": CSV.replace("pos\n", "pos\n\n,,\n") + "\n \n",
    "header-case.csv": CSV.replace("id,text,label", "ID, Text ,LABEL"),
    "label-spaces.csv": CSV.replace("007,pos", "007, pos\u00a0"),
    "label-typing.csv": CSV.replace("007,pos", "007,p\u200bos"),
    "spaces.csv": FRAME.to_csv(index=False, sep="\x01", quoting=csv.QUOTE_ALL).replace("\x01", ", "),
    "trailing-commas.csv": FRAME.to_csv(index=False, lineterminator=",,\n"),
    "joined.csv": FRAME[:2].to_csv(index=False) + FRAME[2:].to_csv(index=False),
    "SHOUTED.CSV": CSV,
    "name[1].csv": CSV,
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "plain.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n"),
    "key-case.ndjson": JSONL.replace('"text"', '"Text"'),
    "some-key-case.jsonl": JSONL.replace('"text"', '"Text"', 1),
    "lines.json": JSONL,
    "records.json": FRAME.to_json(orient="records", indent=2),
    "columns.json": FRAME.to_json(),
    "lists.json": json.dumps(FRAME.to_dict("list")),
    "wrapped.json": FRAME.to_json(orient="table"),
    "plain.parquet": FRAME.to_parquet(),
    "categories.parquet": FRAME.astype({"label": "category"}).to_parquet(),
    "packed.parquet.gz": gzip.compress(FRAME.to_parquet()),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_reads_as_the_clean_file(tmp_path, name):
    examples = read_examples(save(tmp_path, name, VARIANTS[name]))
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)


SETTLED = {  # the file, the flag that its message must name, and that flag's value
    "other-name.csv": (CSV.replace("text", "review", 1), "--text-column", "Review"),
    "other-label.csv": (CSV.replace("label", "class", 1), "--label-column", "class"),
    "utf16.csv": (CSV.encode("utf-16"), "--encoding", "utf-16"),
    "no-header.csv": (CSV.split("\n", 1)[1], "--columns", ("id", "text", "label")),
    "full-title.csv": ("Reviews,2024,final\n" + CSV, "--header-row", 2),
    "table.txt": (FRAME.to_csv(index=False, sep="\t"), "--input-format", "tsv"),
    "table.dat": (CSV, "--input-format", "csv"),
    "mislabelled.jsonl": (CSV, "--input-format", "csv"),
    "indented.jsonl": (FRAME.to_json(orient="records", indent=1), "--input-format", "json"),
    "mislabelled.parquet": (CSV, "--input-format", "csv"),
    "mislabelled.xlsx": (CSV, "--input-format", "csv"),
}


@pytest.mark.parametrize("name", SETTLED)
def test_an_ambiguous_file_names_the_flag_that_settles_it(tmp_path, name):
    content, flag, value = SETTLED[name]
    path = save(tmp_path, name, content)
    with pytest.raises(MPDError, match=flag):
        read_examples(path)
    examples = read_examples(path, TableOptions(**{flag[2:].replace("-", "_"): value}))
    assert (examples.texts, examples.labels) == (TEXTS, LABELS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "text,label\n", "has no rows"),
        ("a.csv", "text,label\n\n ,y\n", r"no rows to use.* 1 with no text .*a.csv, row 3"),
        ("a.csv", 'text,label\n"two\nlines",x\nfine\n', r"a.csv, row 3: the label is empty"),
        ("a.csv", "text,label\nnot, quoted,x\n", r"row 2: the row has more cells"),
        ("a.csv", 'text,label\nfine,x\n"never closed,x\nlost,y\n', r"row 3: a quote is not closed"),
        ("a.csv", "text,label,text\na,x,b\n", "2 columns called 'text'"),
        ("a.csv", "id,type,body\n1,text,hello\n2,image,cat\n", "look like data"),
        ("a.csv", "text,label\ncafé,x\n".encode("cp1252"), "(?s)Save it as UTF-8.*--encoding"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "can't be read"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "lab', "line 2: the line is not valid JSON"),
        ("a.jsonl", '{"text": "a", "label": NaN}', "line 1: the label is empty"),
        ("a.jsonl", '{"text": ["a"], "label": 1}', "line 1: the text is of type list"),
        ("a.jsonl", '{"text": "a", "label": {"b": 2}}', "line 1: the label is a dict"),
        ("a.jsonl", '{"text": "a", "b": ' + "[" * 200 + "]" * 200 + "}", "nested over 100 deep"),
        ("a.json", "[" * 100_000, "not valid JSON"),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "one list of rows"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_is_refused_by_row_and_cause(tmp_path, name, content, message):
    with pytest.raises(MPDError, match=message) as error:
        read_examples(save(tmp_path, name, content))
    assert str(error.value).count("\n") <= 1


@pytest.mark.parametrize(
    ("limit", "name", "content"),
    [
        ("json_files.MAX_JSON", "a.json", VARIANTS["records.json"]),
        ("reading.MAX_IN_MEMORY", "a.parquet.gz", VARIANTS["packed.parquet.gz"]),
        ("workbooks.MAX_UNPACKED", "a.xlsx", None),
    ],
    ids=["json", "parquet.gz", "xlsx"],
)
def test_formats_that_cannot_stream_have_a_limit(tmp_path, monkeypatch, limit, name, content):
    monkeypatch.setattr(f"mpd.tables.{limit}", 100)
    path = save(tmp_path, name, content) if content else workbook(tmp_path / name, a=[["text"]])
    with pytest.raises(MPDError, match="over 100 "):
        read_examples(path)


def test_quotes_in_a_file_that_does_not_quote(tmp_path):
    path = save(tmp_path, "glue.tsv", 'text\tlabel\n"Great" film\t1\n"so\t0\n')
    with pytest.raises(MPDError, match="--no-quotes"):
        read_examples(path)
    assert read_examples(path, TableOptions(no_quotes=True)).texts == ['"Great" film', '"so']


def test_a_lone_column_keeps_its_commas_and_its_missing_texts(tmp_path):
    path = save(tmp_path, "a.csv", 'text\ngood, not great; fine\n""\n"a, b"\n\n')
    assert read_examples(path, labelled=False, keep_bad_texts=True).texts == [
        "good, not great; fine",
        "",
        "a, b",
    ]


def test_plain_lines_stay_in_line(tmp_path):
    examples = read_examples(
        save(tmp_path, "a.txt", '"a", b\r\n\r\nc\u2028d\n \n'), labelled=False, keep_bad_texts=True
    )
    assert examples.texts == ['"a", b', "", "c\u2028d"]
    assert examples.places[2].endswith("a.txt, line 3")


def test_a_very_long_cell(tmp_path):
    text = "word\n" * 200_000
    assert read_examples(save(tmp_path, "a.csv", f'text,label\n"{text}",x\n')).texts == [text]


@pytest.mark.parametrize(
    "labels", [[10, 2, 1], [True, False, True], [0.5, 1.0, 2.5], [["a", "b"], [], ["b"]]]
)
def test_labels_keep_their_type(tmp_path, labels):
    table = pa.table({"text": list("abc"), "text2": list("def"), "label": labels})
    pq.write_table(table, tmp_path / "a.parquet")
    save(tmp_path, "a.jsonl", "\n".join(map(json.dumps, table.to_pylist())))
    for name in ("a.parquet", "a.jsonl"):
        examples = read_examples(tmp_path / name)
        assert repr(examples.labels) == repr(labels)
        assert examples.texts == [("a", "d"), ("b", "e"), ("c", "f")]


def test_a_separator_splits_labels(tmp_path):
    path = save(tmp_path, "a.csv", "text,label\na,Food | service\nb,\nc,Food|Food\n")
    assert read_examples(path, TableOptions(label_separator="|")).labels == [
        ["Food", "service"],
        [],
        ["Food"],
    ]


def test_a_workbook_as_an_analyst_keeps_it(tmp_path):
    rows = [
        ["Reviews"],
        [],
        [None, "Text ", "Label"],
        [None, "a_x000D_\nb_x000d_", 1],
        [],
        [None, 10, "1"],
        [None, 7, 0],
    ]
    path = workbook(tmp_path / "a.xlsx", notes=[["Read me"]], data=rows)
    book = openpyxl.load_workbook(path)
    book["data"]["B7"].number_format = "000"
    book.save(path)
    examples = read_examples(path)
    assert (examples.texts, examples.labels) == (["a\r\nb\r", "10", "007"], ["1", "1", "0"])
    assert examples.places[1].endswith("row 6")


def test_two_likely_sheets_need_a_choice(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx", May=[["text", "label"], ["a", 1]], June=[["text", "label"], ["b", 2]]
    )
    with pytest.raises(MPDError, match="--sheet one of 'May', 'June'"):
        read_examples(path)
    assert read_examples(path, TableOptions(sheet="june")).texts == ["b"]


def test_folders_and_globs(tmp_path):
    save(tmp_path, "a.csv", FRAME[:2].to_csv(index=False))
    save(tmp_path, "b/c.csv", FRAME[2:].to_csv(index=False, sep=";"))
    for junk in ("_SUCCESS", "._a.csv", "~$a.xlsx", "README.md"):
        save(tmp_path, junk, "junk")
    assert read_examples(tmp_path).texts == TEXTS
    assert read_examples(tmp_path / "**/*.csv", limit=3).texts == TEXTS[:3]
    save(tmp_path, "notes.txt", "not data")
    with pytest.raises(MPDError, match="mixes csv and txt"):
        read_examples(tmp_path)
    assert read_examples(tmp_path, TableOptions(input_format="csv")).texts == TEXTS


def test_standard_input_is_read_without_heavy_imports():
    code = (
        "import sys, mpd.tables.examples as e; print(e.read_examples('-').labels, 'pyarrow' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], input=CSV.encode(), capture_output=True, check=True)
    assert done.stdout.decode().strip() == f"{LABELS} False"


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    rows=st.lists(st.tuples(st.text(' a,;|\t"\r\n\0猫'), st.sampled_from("xy")), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
)
def test_whatever_pandas_writes_is_read_back(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    pd.DataFrame(rows, columns=["text", "label"]).to_csv(
        path, sep=delimiter, index=False, lineterminator="\r\n"
    )
    examples = read_examples(path, keep_bad_texts=True)
    assert list(zip(examples.texts, examples.labels, strict=True)) == rows


@settings(max_examples=400, deadline=None, derandomize=True)
@given(st.lists(st.one_of(ROWS, ROWS, ROWS, st.text('a,"\r\n \0\ufeff', max_size=5), st.just("text,b\n"))))
@pytest.mark.slow
def test_arrow_and_python_read_csv_alike(tmp_path_factory, pieces):
    path = save(tmp_path_factory.getbasetemp(), "either.csv", "text,b\n" + "".join(pieces))

    def read(long_run):
        with patch("mpd.tables.delimited.LONG_RUN", long_run):
            chunks = read_chunks(find_sources(path, TableOptions())[0], TableOptions(), count=3)
            try:
                return [
                    row
                    for c in chunks
                    for row in zip(c.numbers, c.texts(TableOptions(text2_column="b"), True), strict=True)
                ]
            except MPDError as error:
                return str(error)

    assert read(long_run=1) == read(long_run=10**6)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(
    pieces=st.lists(st.sampled_from(["text", "label", '"text"', "1", *',;\t "\n\r{}[]:\0']), max_size=25),
    suffix=st.sampled_from(["csv", "jsonl", "json", "txt"]),
)
def test_nonsense_is_read_or_refused_but_never_crashes(tmp_path_factory, pieces, suffix):
    path = save(tmp_path_factory.getbasetemp(), f"nonsense.{suffix}", "".join(pieces))
    try:
        examples = read_examples(path, labelled=False, keep_bad_texts=True)
    except MPDError as error:
        assert path.name in str(error)
    else:
        assert len(examples.texts) == len(examples.places) > 0
