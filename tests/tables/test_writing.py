"""Scores in a text file, read back by Python's own parsers."""

import csv
import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd.tables.chunks import Chunk
from mpd.tables.sources import Source
from mpd.tables.survey import survey
from mpd.tables.writing import Writer

ADDED = pa.schema({"p_100%s": pa.float32(), "p_null": pa.float32(), "note": pa.string()})
SCORE = st.none() | st.floats(width=32, allow_nan=False, allow_infinity=False)


def written(form, columns, added):
    chunk = Chunk(Source("in.parquet", Path("in.parquet"), "parquet"), list(range(len(added))), columns)
    writer = Writer(form, survey([chunk]), ADDED)
    lines = (writer.header() + writer.encode(chunk, added)).decode().splitlines()
    if form == "jsonl":
        return list(map(json.loads, lines))
    return list(csv.DictReader(lines, delimiter="\t" if form == "tsv" else ","))


@pytest.mark.parametrize("form", ["csv", "tsv", "jsonl"])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.tuples(SCORE, SCORE), max_size=6))
def test_every_score_comes_back_exactly_and_a_missing_one_stays_missing(form, scores):
    words = ["null],[%s"] * len(scores)
    added = pa.table([[one for one, _ in scores], [two for _, two in scores], words], schema=ADDED)
    rows = written(form, {"text": words}, added)
    cells = [(row["p_100%s"], row["p_null"]) for row in rows]
    assert [
        tuple(None if cell in ("", None) else np.float32(cell) for cell in row) for row in cells
    ] == scores
    assert [row["text"] for row in rows] == [row["note"] for row in rows] == words


def test_the_inputs_own_infinite_numbers_stay():
    added = pa.table([[0.5] * 2, [0.25] * 2, [None] * 2], schema=ADDED)
    rows = written("csv", {"weight": pa.array([np.inf, np.nan], pa.float32())}, added)
    assert [row["weight"] for row in rows] == ["inf", "nan"]
