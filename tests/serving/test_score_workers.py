"""A cheap model is scored in worker processes, in one pass, and gives the same file."""

import json
import os
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest

from benchmarks.scoring import write_table
from mpd.errors import MPDError
from mpd.serving.batch import local, outputs
from mpd.serving.batch.local import score_to_file, score_to_stream
from mpd.serving.batch.request import Listener, Request
from mpd.serving.batch.slices import ChunkScorer
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.serving_support import static_student
from tests.stored_folders import with_limits

TEXTS = [*tiny.examples(60)[0], "", "😀", 'say "rain", ok', "=rain()", "storm " * 900, *tiny.examples(9)[0]]


@pytest.fixture(scope="module")
def student(tiny_folder, tiny_model):
    return with_limits(static_student(tiny_folder, tiny_model), threshold=0.5, confusion=[[1] * 30] * 3)


@pytest.fixture
def request_(tmp_path, monkeypatch):
    """Many chunks, with a checkpoint after each."""
    monkeypatch.setattr("mpd.tables.chunks.CHUNK_SIZE", 800)
    monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    write_table(TEXTS, tmp_path / "in.csv")
    return Request(source="in.csv", out="out.csv")


def in_two_passes(model, request, monkeypatch):
    """Score as a costly model is scored. Gives the summary and the file's bytes."""
    with monkeypatch.context() as patch:
        patch.setattr(ChunkScorer, "is_cheap", False)
        return score_to_file(model, replace(request, out=f"usual.{request.out}")), read(
            f"usual.{request.out}"
        )


def read(path):
    return Path(path).read_bytes()


def at_row(row, action):
    return Listener(progress=lambda done, total: done >= row and action())


@pytest.mark.parametrize("out", ["out.csv", "out.jsonl.gz", "out.parquet"])
@pytest.mark.parametrize(("workers", "max_novelty"), [(1, None), (3, None), (2, 0.9)])
def test_one_pass_in_workers_gives_the_same_file(student, request_, monkeypatch, out, workers, max_novelty):
    request, progress = replace(request_, out=out, max_novelty=max_novelty), []
    expected = in_two_passes(student, request, monkeypatch)
    monkeypatch.setattr(local, "full_survey", None)
    summary = score_to_file(student, request, Listener(progress=lambda *seen: progress.append(seen)), workers)
    assert (summary, read(out)) == expected and summary.failed == summary.unreadable == 1
    assert progress[-1] == (len(TEXTS),) * 2 and progress[0][1] == pytest.approx(len(TEXTS), abs=1)


def test_a_large_input_gets_workers_unasked_and_they_end(student, request_, monkeypatch):
    monkeypatch.setattr(local, "MIN_SHARED_BYTES", 1000)
    monkeypatch.setattr(student.first.embedder.first.encoder, "threads", 2)
    before, counts = len(psutil.Process().children()), []
    score_to_file(student, request_, at_row(1, lambda: counts.append(len(psutil.Process().children()))))
    assert (counts[0], counts[-1]) == (before + 2, before)
    found = pd.read_csv("out.csv")[:180].filter(like="p_").to_numpy(np.float32)
    np.testing.assert_array_equal(found, student.score(TEXTS[:180]).probabilities)


def test_any_model_takes_workers_and_streams_from_them(tiny_folder, request_):
    model = load_classifier(tiny_folder, threads=1)
    score_to_file(model, request_)
    with open("streamed", "wb") as stream:
        score_to_stream(model, replace(request_, out="-"), stream, workers=2)
    assert read("streamed") == read("out.csv")


def test_a_killed_worker_stops_the_run_which_resumes(student, request_, monkeypatch):
    expected, before = in_two_passes(student, request_, monkeypatch), set(psutil.Process().children())

    def kill():
        for worker in set(psutil.Process().children()) - before:
            os.kill(worker.pid, signal.SIGKILL)

    with pytest.raises(MPDError, match="A worker process ended"):
        score_to_file(student, request_, at_row(20, kill), workers=2)
    progress = []
    summary = score_to_file(student, request_, Listener(progress=lambda done, _: progress.append(done)), 3)
    assert (summary, read("out.csv")) == expected and 20 <= progress[0] < len(TEXTS)


@pytest.mark.parametrize("out", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("late", [{"n": 0.5}, {"n": "x"}, {"more": 1}])
def test_a_late_column_or_type_starts_the_run_again(student, request_, monkeypatch, out, late):
    rows = [*[{"text": "rain", "n": 1}] * 100, {"text": "soup", **late}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    request = replace(request_, source="in.jsonl", out=out)
    expected = in_two_passes(student, request, monkeypatch)
    assert (score_to_file(student, request, workers=2), read(out)) == expected
    assert out == "out.csv" or pq.read_table(out).to_pylist()[-1].items() >= late.items()


def test_a_late_fault_leaves_nothing_behind(student, request_):
    with open("in.csv", "a") as file:
        file.write('1,2,"never closed\n')
    with pytest.raises(MPDError, match="a quote is not closed"):
        score_to_file(student, request_, workers=2)
    assert os.listdir() == ["in.csv"]
