"""What `mpd score` and `mpd suggest` write is private, holds no live formula, and leaves nothing behind."""

import csv
import json
import os
import re
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest

from mpd.cli import main
from mpd.files import claimed, staged
from mpd.serving.batch import outputs
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Listener, Request
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tables.examples import read_texts

TEXTS = ['=HYPERLINK("http://example.com","soup")', "+SUM(1) rain", "@ana a late goal", "-5"]
posix = pytest.mark.skipif(os.name != "posix", reason="needs file modes")


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_csv("in.csv", [["text", "=note"], *([text, "-1.5"] for text in TEXTS)])
    umask = os.umask(0o022)
    Path("in.csv").chmod(0o644)
    yield
    os.umask(umask)


def write_csv(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)


def cells_of(path):
    with open(path, newline="") as file:
        return list(csv.reader(file, delimiter="\t" if path.endswith("tsv") else ","))


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("command", ["score", "suggest"])
@pytest.mark.parametrize("form", ["csv", "tsv"])
@pytest.mark.slow
def test_formulas_stay_text_unless_cells_are_exact(tiny_folder, command, form):
    assert main([command, str(tiny_folder), "in.csv", "--out", f"safe.{form}"]) == 0
    header, *rows = cells_of(f"safe.{form}")
    assert header[:2] == ["text", "'=note"] and {row[1] for row in rows} == {"-1.5"}
    assert {row[0] for row in rows} == {"'" + TEXTS[0], "'" + TEXTS[1], *TEXTS[2:]}
    assert sorted(read_texts(f"safe.{form}").texts) == sorted(TEXTS)
    assert main([command, str(tiny_folder), "in.csv", "--out", f"exact.{form}", "--exact-cells"]) == 0
    assert {row[0] for row in cells_of(f"exact.{form}")} == {"text", *TEXTS}


@pytest.mark.parametrize("command", ["score", "suggest"])
def test_a_workbook_holds_no_formula_and_nothing_else_is_left(tiny_folder, command):
    assert main([command, str(tiny_folder), "in.csv", "--out", "out.xlsx"]) == 0
    cells = openpyxl.load_workbook("out.xlsx").active["A"]
    assert {(cell.value, cell.data_type) for cell in cells} == {(text, "s") for text in ["text", *TEXTS]}
    assert sorted(os.listdir()) == ["in.csv", "out.xlsx"]


@pytest.mark.parametrize("finished", [False, True])
@pytest.mark.slow
def test_a_killed_runs_files_are_removed_by_the_next(tiny_folder, finished):
    code = (
        "import os, pathlib, mpd.files\n"
        "with mpd.files.staged(pathlib.Path('out.xlsx')) as new:\n"
        "    new.with_name('spool').write_text('rows')\n"
        "    os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    if finished:
        Path("out.xlsx").touch()
    assert main(["suggest", str(tiny_folder), "in.csv", "--out", "out.xlsx"]) == int(finished)
    assert sorted(os.listdir()) == ["in.csv", "out.xlsx"]


@posix
@pytest.mark.parametrize(("command", "out"), [("score", "a.csv"), ("score", "a.xlsx"), ("suggest", "a.csv")])
@pytest.mark.parametrize(
    ("source", "replaced", "expected"),
    [(0o644, None, 0o644), (0o600, None, 0o600), (0o640, 0o644, 0o640), (0o644, 0o600, 0o600)],
)
@pytest.mark.slow
def test_an_output_is_no_more_readable_than_its_input_or_what_it_replaces(
    tiny_folder, command, out, source, replaced, expected
):
    Path("in.csv").chmod(source)
    if replaced:
        Path(out).touch(replaced)
    assert main([command, str(tiny_folder), "in.csv", "--out", out, "--overwrite"]) == 0
    assert mode_of(out) == expected


@posix
def test_unfinished_work_is_the_owners_alone(tiny_folder, monkeypatch):
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        request = Request(source="in.csv", out="out.csv")
        score_to_file(load_classifier(tiny_folder), request, Listener(progress=interrupt))
    work = Path("out.csv.partial")
    assert mode_of(work) == 0o700 and {mode_of(path) for path in (work / "_work").iterdir()} == {0o600}
    with claimed(Path("other.csv")) as work:
        assert mode_of(work) == 0o700


@posix
def test_a_private_folder_stays_private_when_it_is_replaced():
    Path("folder").mkdir(0o700)
    with staged(Path("folder")) as new:
        new.mkdir()
    assert mode_of("folder") == 0o700


@pytest.mark.parametrize("out", ["out.csv", "-"])
def test_scoring_fails_if_every_row_does(tiny_folder, capfd, out):
    write_csv("in.csv", [["id", "text"], [1, ""], [2, " "]])
    assert main(["score", str(tiny_folder), "in.csv", "--out", out, "--quiet"]) == 1
    assert "No row could be scored, of 2. The first is in.csv, row 2" in capfd.readouterr().err
    assert os.listdir() == ["in.csv"]


def test_score_reads_the_text_columns_that_the_folder_stores(tiny_folder):
    save_classifier(replace(load_classifier(tiny_folder), text_columns=("title", "body")), Path("fields"))
    write_csv("in.csv", [["body", "text", "title"], ["a late goal", "rice", "soup"], ["rain", "rice", ""]])
    assert main(["score", "fields", "in.csv", "--out", "out.parquet"]) == 0
    expected = load_classifier(tiny_folder).score(["soup\na late goal", "rain"])
    found = pq.read_table("out.parquet", columns=[f"p_{name}" for name in expected.space.classes])
    np.testing.assert_array_equal(found.to_pandas(), expected.probabilities)


def test_the_summary_counts_unreadable_texts(tiny_folder, capfd):
    Path("in.jsonl").write_text(
        "".join(json.dumps({"text": text}) + "\n" for text in ["rain", "😡😡", "😀", ""])
    )
    assert main(["score", str(tiny_folder), "in.jsonl", "--out", "out.csv"]) == 0
    counts = dict(re.findall(r"\(([a-z, ]+)\) +(\d+) ", capfd.readouterr().err))
    assert counts == {"abstained": "2", "of those, unreadable": "2", "failed": "1"}


def test_score_joins_several_text_columns(tiny_folder):
    write_csv("in.csv", [["title", "body"], ["soup", "a late goal"], ["", "rain"]])
    write_csv("joined.csv", [["text"], ["soup\na late goal"], ["rain"]])
    flags = ["--text-column", "title", "--text-column", "body"]
    assert main(["score", str(tiny_folder), "in.csv", "--out", "a.csv", *flags]) == 0
    assert main(["score", str(tiny_folder), "joined.csv", "--out", "b.csv"]) == 0
    assert [row[2:] for row in cells_of("a.csv")] == [row[1:] for row in cells_of("b.csv")]
