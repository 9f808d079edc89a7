"""`mpd score` gives every row back, once, with its columns as they were."""

import csv
import datetime
import gzip
import io
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mpd import MPDClassifier
from mpd.cli import main
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tables.chunks import cell_text
from mpd.tables.examples import read_examples
from mpd.tables.options import TableOptions
from mpd.tables.reading import read_chunks
from mpd.tables.sources import find_sources
from tests import tiny
from tests.stored_folders import joined, with_limits

CLASSES = ["food", "sport", "weather"]
P = [f"p_{name}" for name in CLASSES]
ADDED = ["prediction", "confidence", *P, "text_cut", "score_error"]
TEXTS = tiny.examples(4, seed=1)[0]
NOTES = [
    "007",
    "NA",
    "null",
    "=1+1",
    "#N/A",
    "1e5",
    " a ",
    'say "hi", ok',
    "a\rb",
    "c\nd",
    "naïve 猫",
    "\x1b_x0041_",
]
FRAME = pd.DataFrame({"note": NOTES, "text": TEXTS})
READERS = {
    "csv": lambda path: pd.read_csv(path, dtype={"note": str}, keep_default_na=False),
    "tsv.gz": lambda path: pd.read_csv(path, sep="\t", dtype={"note": str}, keep_default_na=False),
    "jsonl": lambda path: pd.read_json(path, lines=True, dtype=False),
    "parquet": pd.read_parquet,
    "xlsx": lambda path: pd.read_excel(path, dtype={"note": str}, keep_default_na=False).assign(
        note=lambda frame: frame["note"].map(openpyxl.utils.escape.unescape)
    ),
}


@pytest.fixture
def score(tiny_folder, tmp_path, monkeypatch, capsys):
    """Run the command in an empty folder. It returns what was said, and checks how the command ended."""
    monkeypatch.chdir(tmp_path)

    def run(source, out, *flags, folder=tiny_folder, status=0):
        assert main(["score", str(folder), source, "--out", out, *flags]) == status, capsys.readouterr().err
        return capsys.readouterr().err

    return run


def rows_of(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.mark.parametrize("out", READERS)
@pytest.mark.parametrize("source", ["csv", "jsonl", "parquet"])
@pytest.mark.slow
def test_any_format_to_any_other(score, tiny_folder, tmp_path, source, out):
    FRAME.to_csv("in.csv", index=False, lineterminator="\r\n")
    FRAME.to_json("in.jsonl", orient="records", lines=True)
    FRAME.to_parquet("in.parquet")
    score(f"in.{source}", f"out.{out}", "--exact-cells")
    frame, classifier = READERS[out](f"out.{out}"), MPDClassifier.load(tiny_folder)
    assert list(frame) == ["note", "text", *ADDED]
    assert (frame["note"].tolist(), frame["text"].tolist()) == (NOTES, TEXTS)
    assert frame["prediction"].tolist() == classifier.predict(TEXTS).tolist()
    np.testing.assert_allclose(frame[P], classifier.predict_proba(TEXTS), rtol=1e-6)
    np.testing.assert_array_equal(frame["confidence"], frame[P].max(axis=1))
    assert len(list(tmp_path.iterdir())) == 4


def test_neighbouring_columns_of_floats_keep_their_places_and_gaps(score):
    floats = {"a": [0.1, None], "b": [None, float("nan")], "c": [1.0, -5e-10]}
    columns = {name: pa.array(values, pa.float32()) for name, values in floats.items()}
    pq.write_table(pa.table(columns | {"text": ["soup", ""]}), "in.parquet")
    score("in.parquet", "out.csv")
    _, scored, failed = rows_of("out.csv")
    assert scored[:4] == ["0.1", "", "1", "soup"] and len(scored) == len(failed)
    assert failed == ["", "nan", "-5e-10", *[""] * len(ADDED), "the text is empty"]


@pytest.mark.slow
def test_order_holds_across_windows_and_repeats(score, tiny_folder):
    texts = tiny.examples(1500)[0] + TEXTS * 20
    pd.DataFrame({"text": texts}).to_parquet("in.parquet")
    assert "4740/4740" in score("in.parquet", "out.parquet")
    expected = MPDClassifier.load(tiny_folder).predict_proba(texts).astype(np.float32)
    np.testing.assert_array_equal(pd.read_parquet("out.parquet")[P], expected)


def test_rows_that_fail_keep_their_place_and_are_counted(score, tmp_path):
    (tmp_path / "in.csv").write_text(f"id,text\n1,soup\n2,\n3,rain,and more\n4\n5,{'goal ' * 5000}\n")
    said = score("in.csv", "out.csv")
    rows = rows_of("out.csv")[1:]
    assert [row[0] for row in rows] == list("12345")
    assert [row[2] in CLASSES for row in rows] == [True, False, False, False, True]
    assert [row[-2] for row in rows] == ["false", "", "", "", "true"]
    assert [row[-1] for row in rows] == [
        "",
        "the text is empty",
        'the row has more cells than the header; the rest are ["and more"]',
        "the text is missing",
        "",
    ]
    words = " ".join(said.split())
    for part in (
        "Wrote 5 rows",
        "(text cut to fit) 1 20.0%",
        "(failed) 3 60.0%",
        "in.csv, row 3: 'the text is",
    ):
        assert part in words


def test_json_keeps_its_very_characters(score, tmp_path):
    good = [
        '{"text":"soup","price":1.10,"id":123456789012345678901234}',
        '{"text": "rain", "a": {"b": [null]}}',
    ]
    bad = ['{"text": "half \\ud83d"}', "{}", '{"text": "cut sho', "[1]"]
    (tmp_path / "in.jsonl").write_text("\n".join(good + bad))
    score("in.jsonl", "out.jsonl")
    written = (tmp_path / "out.jsonl").read_text().splitlines()
    assert all(line.startswith(before[:-1]) for before, line in zip(good + bad[:2], written, strict=False))
    errors = [row["score_error"] for row in lines_of(tmp_path / "out.jsonl")]
    assert errors[:4] == [None, None, "the text is not valid Unicode", "the text is missing"]
    assert errors[4].endswith(bad[2]) and errors[5].endswith(bad[3])
    for out in ("out.csv", "out.parquet", "out.xlsx"):
        score("in.jsonl", out)
        assert read_examples(out, labelled=False, keep_bad_texts=True).texts[2] == "half \\ud83d"


def test_json_types_are_settled_by_the_whole_file(score, tmp_path):
    early = {"text": "soup", "n": 1, "mixed": 1, "id": 2**60}
    late = {"text": "rain", "n": 0.5, "mixed": True, "id": 0.5, "late": [1]}
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, [early] * 5000 + [late])))
    score("in.jsonl", "out.parquet")
    assert pq.read_table("out.parquet", columns=["n", "mixed", "id", "late"]).take([0, 5000]).to_pylist() == [
        {"n": 1.0, "mixed": "1", "id": str(2**60), "late": None},
        {"n": 0.5, "mixed": "true", "id": "0.5", "late": "[1]"},
    ]


TYPED = pa.table(
    {
        "text": pa.array(["soup", "rain"]).dictionary_encode(),
        "id": pa.array([2**63 + 1, None], pa.uint64()),
        "share": pa.array([0.1, float("nan")], pa.float32()),
        "price": [Decimal("1.10"), None],
        "at": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns", "UTC")),
        "day": [datetime.date(2024, 2, 1), None],
        "tags": [[{"a": 1}], []],
        "blob": [b"\xff", None],
    }
)


def test_parquet_keeps_its_types(score, tmp_path):
    pq.write_table(TYPED, "in.parquet")
    for out in READERS:
        score("in.parquet", f"out.{out}")
    kept = pq.read_table("out.parquet").select(TYPED.column_names)
    assert kept.schema == TYPED.schema and repr(kept.to_pylist()) == repr(TYPED.to_pylist())
    cells = [
        "9223372036854775809",
        "0.1",
        "1.10",
        "2023-11-14 22:13:20.123456789Z",
        "2024-02-01",
        '[{"a": 1}]',
        "/w==",
    ]
    assert rows_of("out.csv")[1][1:8] == cells
    assert [row["share"] for row in lines_of(tmp_path / "out.jsonl")] == [0.1, None]
    assert openpyxl.load_workbook("out.xlsx").active["B2"].value == cells[0]  # Excel would round it


def test_sparks_times_keep_their_value_and_its_schema_hides_no_column(score):
    times = [datetime.datetime(9999, 12, 31, 23, 59, 59, 999999), datetime.datetime(1, 1, 1)]
    table = pa.table({"text": ["soup", "rain"], "until": times})
    with pq.ParquetWriter(
        "in.parquet", table.schema, use_deprecated_int96_timestamps=True, store_schema=False
    ) as file:
        file.write_table(table)
        file.add_key_value_metadata({"org.apache.spark.sql.parquet.row.metadata": "{}"})
    score("in.parquet", "out.parquet")
    assert pq.read_table("out.parquet").select(["text", "until"]).equals(table)
    assert not any(b"spark" in key for key in pq.read_metadata("out.parquet").metadata)


def test_files_with_different_categories(score):
    names = [f"shop {number}" for number in range(160)]
    for number, part in enumerate((names[:80], names[80:])):
        pd.DataFrame({"text": "soup", "shop": pd.Categorical(part)}).to_parquet(f"in{number}.parquet")
    score("in*.parquet", "out.parquet")
    assert pd.read_parquet("out.parquet")["shop"].tolist() == names


@pytest.mark.parametrize("out", ["csv", "jsonl", "xlsx"])
def test_late_dates_and_long_numbers_are_kept(score, out):
    day = pa.array([3_000_000], pa.date32())
    number, days = 0.1 + 0.2, pa.ListArray.from_arrays([0, 1], day)
    pq.write_table(
        pa.table({"text": ["soup"], "day": day, "days": days, "n": [number], "id": [10**16 + 1]}),
        "in.parquet",
    )
    score("in.parquet", f"out.{out}")
    chunk = next(read_chunks(find_sources(f"out.{out}", TableOptions())[0], TableOptions()))
    cells = [cell_text(chunk.values(name, "")[0]) for name in ("day", "days", "n", "id")]
    assert cells == ["10183-09-21", '["10183-09-21"]', "0.30000000000000004", "10000000000000001"]


def test_error_cells_and_fasttext_labels_are_kept_but_not_scored(score, tmp_path):
    (tmp_path / "in.txt").write_text("__label__rain soup\nsoup\n#NAME?\n")
    score("in.txt", "out.csv")
    _, labelled, plain, error = rows_of("out.csv")
    assert (labelled[0], labelled[1:]) == ("__label__rain soup", plain[1:])
    assert (error[0], error[1], error[-1]) == ("#NAME?", "", "the text is missing")


def test_a_pandas_index_and_dtypes_come_back(score):
    frame = pd.DataFrame({"text": ["soup", "rain"], "n": pd.array([1, None], "Int64")}, index=["a", "b"])
    frame.to_parquet("in.parquet")
    score("in.parquet", "out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet")[["text", "n"]], frame)


def test_a_workbook_keeps_its_types_and_gains_no_formula(score):
    row = [
        "soup",
        "=cmd|' /c calc'!A0",
        "007",
        7,
        1.5,
        True,
        datetime.datetime(2024, 2, 1, 9),
        datetime.time(9),
    ]
    book = openpyxl.Workbook()
    book.active.append(["text", "=a", *"bcdefg"])
    book.active.append(row)
    book.active["B1"].data_type = book.active["B2"].data_type = "s"
    book.save("in.xlsx")
    score("in.xlsx", "out.xlsx")
    header, cells = openpyxl.load_workbook("out.xlsx").active.rows
    assert repr([cell.value for cell in cells[:8]]) == repr(row)
    assert "f" not in {cell.data_type for cell in header + cells}


def test_what_a_worksheet_would_cut_is_refused_first(score, tmp_path, monkeypatch):
    (tmp_path / "in.txt").write_text("soup\n" + "x" * 32_768)
    assert "in.txt, line 2 has a cell of over 32,767" in score("in.txt", "out.xlsx", status=1)
    monkeypatch.setattr("mpd.tables.workbook_writing.MAX_ROWS", 1)
    assert "holds 1 rows" in score("in.txt", "out.xlsx", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


def test_repeated_and_empty_headers_come_back(score, tmp_path):
    (tmp_path / "in.csv").write_text(",note,Text,note,\n0,a,soup,b,c\n")
    score("in.csv", "out.csv")
    assert [row[:5] for row in rows_of("out.csv")] == rows_of("in.csv")


@pytest.mark.parametrize("name", ["prediction", "Confidence", "p_food"])
def test_an_input_column_is_never_replaced(score, tmp_path, name):
    (tmp_path / "in.csv").write_text(f"text,{name}\nsoup,mine\n")
    assert "--prefix" in score("in.csv", "out.csv", status=1)
    score("in.csv", "out.csv", "--prefix", "new_")
    header, row = rows_of("out.csv")
    assert header == ["text", name, *(f"new_{added}" for added in ADDED)] and row[1] == "mine"


@pytest.mark.parametrize("out", READERS)
def test_a_table_with_no_rows_keeps_its_columns(score, tmp_path, out):
    (tmp_path / "in.csv").write_text("note,text\n")
    score("in.csv", f"out.{out}")
    frame = READERS[out](f"out.{out}")
    assert frame.empty and list(frame) == ([] if out == "jsonl" else ["note", "text", *ADDED])


def test_a_folder_of_files_with_different_columns(score, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.csv").write_text("id,text\n1,soup\n")
    (tmp_path / "in/b.csv.gz").write_bytes(gzip.compress(b"text;more;id\nrain;x;2\n"))
    score("in", "out.csv")
    assert [row[:3] for row in rows_of("out.csv")] == [
        ["id", "text", "more"],
        ["1", "soup", ""],
        ["2", "rain", "x"],
    ]
    assert "inside the input" in score("in", "in/out.csv", status=1)


def test_a_partitioned_folder_keeps_its_partition_columns(score):
    table = pa.table({"text": ["soup", "rain", "goal"], "branch": ["007", "a/b", None]})
    pq.write_to_dataset(table, "in", partition_cols=["branch"])
    score("in", "out.parquet")
    assert pq.read_table("out.parquet", columns=table.column_names).sort_by("text") == table.sort_by("text")


def test_nothing_is_overwritten_unasked(score, tmp_path):
    FRAME.to_csv("in.csv", lineterminator="\r\n")
    (tmp_path / "out.csv").write_text("mine")
    (tmp_path / "out.csv").chmod(0o600)
    assert "--overwrite" in score("in.csv", "out.csv", status=1)
    assert "no column" in score("in.csv", "out.csv", "--overwrite", "--text-column", "body", status=1)
    assert "part of the input" in score("in.csv", "in.csv", "--overwrite", status=1)
    assert (tmp_path / "out.csv").read_text() == "mine"
    score("in.csv", "out.csv", "--overwrite")
    assert len(READERS["csv"]("out.csv")) == len(FRAME)
    assert (tmp_path / "out.csv").stat().st_mode & 0o777 == 0o600


def test_a_threshold_abstains(score):
    FRAME.to_parquet("in.parquet")
    score("in.parquet", "all.parquet")
    threshold = pd.read_parquet("all.parquet")["confidence"].median()
    assert "(abstained) 6" in " ".join(
        score("in.parquet", "out.parquet", "--threshold", str(threshold)).split()
    )
    frame = pd.read_parquet("out.parquet")
    assert frame["prediction"].isna().equals(frame["confidence"] < threshold)


def test_stored_limits_and_a_cascades_stages(score, tiny_folder, tmp_path):
    texts = [*TEXTS, "It was very happy", "soup goal rain"]
    pd.DataFrame({"text": texts}).to_csv("in.csv", index=False)
    model = load_classifier(tiny_folder)
    alone = model.score(texts, novelty=True)
    limits = {"threshold": float(np.median(alone.confidence)), "max_novelty": 0.9}
    margin = float(np.median(margins := model.space.margin(alone.probabilities)))
    save_classifier(with_limits(joined(model, margin, model), **limits), tmp_path / "cascade")

    assert "(stage 2)" in score("in.csv", "out.parquet", folder="cascade")
    out = pq.read_table("out.parquet").to_pydict()
    assert list(out) == [
        "text",
        "prediction",
        "confidence",
        *P,
        "novelty",
        "stage",
        "text_cut",
        "score_error",
    ]
    assert out["prediction"] == alone.labels(**limits) and None in out["prediction"]
    assert out["stage"] == (1 + (margins < margin)).tolist()
    np.testing.assert_allclose(out["novelty"], alone.novelty, atol=1e-6)
    score("in.csv", "all.parquet", "--threshold", "0", "--max-novelty", "1", folder="cascade")
    assert pq.read_table("all.parquet")["prediction"].to_pylist() == alone.labels()
    score("in.csv", "novel.parquet", "--max-novelty", "0.5")
    assert pq.read_table("novel.parquet")["prediction"].to_pylist() == alone.labels(max_novelty=0.5)


def test_pairs(score, tiny_pair_folder):
    pairs = tiny.pair_examples(2)[0]
    pd.DataFrame([*pairs, ("soup", None)], columns=["text", "other"]).to_parquet("in.parquet")
    assert "--text2-column" in score("in.parquet", "out.parquet", folder=tiny_pair_folder, status=1)
    score("in.parquet", "out.parquet", "--text2-column", "other", folder=tiny_pair_folder)
    frame = pd.read_parquet("out.parquet")
    assert frame["prediction"][:-1].tolist() == MPDClassifier.load(tiny_pair_folder).predict(pairs).tolist()
    assert frame["score_error"].iloc[-1] == "the second text is missing"


@pytest.mark.parametrize(
    "names",
    [[10, 2, 1], [True, False, False], [["a", "b"], ["b"], []], ["Yes, sir", "=no", "猫"]],
    ids=["numbers", "booleans", "several", "odd"],
)
@pytest.mark.slow
def test_labels_keep_their_type(score, tiny_model, tmp_path, names):
    texts, labels = tiny.examples(3)
    classifier = MPDClassifier(model=tiny_model(), device="cpu")
    classifier.fit(texts, [names[CLASSES.index(label)] for label in labels]).save("model")
    FRAME.to_parquet("in.parquet")
    for out in READERS:
        score("in.parquet", f"out.{out}", folder="model")
    expected = repr(classifier.predict(TEXTS).tolist())
    assert repr([row["prediction"] for row in lines_of(tmp_path / "out.jsonl")]) == expected
    assert repr(pq.read_table("out.parquet")["prediction"].to_pylist()) == expected


@pytest.mark.slow
def test_pipes(tiny_folder, tmp_path):
    command = [sys.executable, "-m", "mpd", "score", str(tiny_folder), "-", "--out"]
    data = FRAME.to_csv(index=False, lineterminator="\r\n").encode()
    subprocess.run([*command, str(tmp_path / "out.csv")], input=data, check=True)
    piped = subprocess.run([*command, "-"], input=data, check=True, capture_output=True).stdout
    assert piped == (tmp_path / "out.csv").read_bytes()
    assert READERS["csv"](io.BytesIO(piped))["note"].tolist() == [note.replace("=", "'=") for note in NOTES]


@pytest.mark.slow
def test_an_endless_pipe_streams_and_stops_with_its_reader(tiny_folder):
    script = 'yes soup | "$0" -m mpd score "$1" - --input-format txt --out - --quiet | head -n 5000'
    done = subprocess.run(["sh", "-c", script, sys.executable, tiny_folder], capture_output=True, timeout=120)
    assert (len(done.stdout.splitlines()), done.stderr) == (5000, b"")
