import csv
import io
import random

import pyarrow as pa
import pytest

from mpd.tables.chunks import Chunk
from mpd.tables.examples import read_examples
from mpd.tables.formulas import escape_formula, unescape_formula
from mpd.tables.options import TableOptions
from mpd.tables.sources import Source
from mpd.tables.survey import survey
from mpd.tables.writing import Writer

FORMULAS = [
    '=HYPERLINK("http://example.com","x")',
    "+SUM(1,2)",
    "-2+3",
    "- a bullet",
    "@SUM(1,2)",
    "@a+cmd|' /C calc'!A0",
    "\t=1+1",
    " \r\n=1+1",
    "＝1+1",
]
PLAIN = ["", "a=b", "-5", "+3.5e-7", "-1,234.50", "-5%", "-inf", "-", "+", "@ana thanks!", "'tis", "'-5"]


def random_cells(count, seed=0):
    rng = random.Random(seed)
    pieces = [*"''=+-@＝ \t\r\n(|1.e%a,\"", "inf"]
    return ["".join(rng.choices(pieces, k=rng.randrange(6))) for _ in range(count)]


@pytest.mark.parametrize("cell", FORMULAS)
def test_a_formula_gets_an_apostrophe(cell):
    assert escape_formula(cell) == "'" + cell


@pytest.mark.parametrize("cell", PLAIN)
def test_numbers_mentions_and_plain_texts_are_untouched(cell):
    assert escape_formula(cell) == cell == unescape_formula(cell)


def test_escaping_is_lossless_and_leaves_no_formula():
    for cell in random_cells(20_000):
        escaped = escape_formula(cell)
        assert unescape_formula(escaped) == cell
        assert not escaped.lstrip().startswith(("=", "＝"))
        assert not (escaped.startswith(("+", "-", "@")) and set(escaped) & set("(|"))


@pytest.mark.parametrize("count", [20, 2000])  # Python parses the short file, and Arrow the long one
def test_the_csv_reader_undoes_escaping_unless_cells_are_exact(tmp_path, count):
    cells = FORMULAS + random_cells(count)
    escaped = list(map(escape_formula, cells))
    with (path := tmp_path / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "id"), *((cell, 1) for cell in escaped)])
    assert read_examples(path, labelled=False, keep_bad_texts=True).texts == cells
    assert read_examples(path, TableOptions(exact_cells=True), False, keep_bad_texts=True).texts == escaped


def test_the_writer_escapes_whole_columns_as_single_cells_are_escaped():
    cells = FORMULAS + PLAIN + random_cells(20_000, seed=1)
    chunk = Chunk(Source("in.jsonl", None, "jsonl"), list(range(len(cells))), {"text": cells})
    added = pa.table({"prediction": cells})
    written = Writer("csv", survey([chunk]), added.schema).encode(chunk, added).decode()
    assert list(csv.reader(io.StringIO(written, newline=""))) == [
        [escape_formula(cell)] * 2 for cell in cells
    ]
