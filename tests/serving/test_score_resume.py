"""A run that is cut off goes on from its checkpoint, and ends as an unbroken one does."""

import os
import resource
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import scoring
from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.serving.batch import outputs, slices, workspace
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Listener, Request
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace
from tests import tiny
from tests.stored_folders import joined, with_head, with_limits

TEXTS = tiny.examples(12)[0]


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_classifier(tiny_folder)


@pytest.fixture
def request_(tmp_path, monkeypatch):
    """Three windows, each run in small slices with a checkpoint after every one, as on a slow model."""
    monkeypatch.setattr("mpd.tables.chunks.CHUNK_SIZE", 800)
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
    monkeypatch.setattr(outputs, "SAVE_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    scoring.write_table([*TEXTS[:-1], ""], tmp_path / "in.csv")
    return Request(source="in.csv", out="out.csv")


def at_row(row, action):
    def progress(done, total):
        if done >= row:
            action()

    return Listener(progress=progress)


def interrupt():
    raise KeyboardInterrupt


def cut_off(model, request, row):
    with pytest.raises(KeyboardInterrupt):
        score_to_file(model, request, at_row(row, interrupt))


@pytest.mark.parametrize("form", ["csv", "jsonl.gz", "parquet", "xlsx"])
@pytest.mark.slow
def test_no_text_is_scored_twice(model, request_, monkeypatch, form):
    scored, score = [], Model.score
    monkeypatch.setattr(
        Model, "score", lambda self, texts, **more: scored.append(len(texts)) or score(self, texts, **more)
    )
    request = replace(request_, out=f"out.{form}")
    summary = score_to_file(model, replace(request, out=f"unbroken.{form}"))
    needed = sum(scored)
    for row in (5, 20, 36):
        cut_off(model, request, row)
        assert not Path(request.out).exists()
        with open(f"{request.out}.partial/_work/rows", "ab") as spool:
            spool.write(b"half a row, written after the checkpoint")
    assert score_to_file(model, request) == summary
    assert sum(scored) == 2 * needed
    if form == "xlsx":  # a workbook records when it was made
        pd.testing.assert_frame_equal(pd.read_excel("out.xlsx"), pd.read_excel("unbroken.xlsx"))
    else:
        assert Path(request.out).read_bytes() == Path(f"unbroken.{form}").read_bytes()
    assert not Path(f"{request.out}.partial").exists()


@pytest.mark.parametrize("change", ["input", "classifier", "options", "checkpoint"])
@pytest.mark.slow
def test_a_change_is_noticed(model, request_, change):
    cut_off(model, request_, 20)
    if change == "input":
        Path("in.csv").write_text(Path("in.csv").read_text().replace("rain", "soup"))
    elif change == "classifier":
        model = replace(with_head(model, space=LabelSpace(["a", "b", "c"])), fingerprint="another")
    elif change == "options":
        request_ = replace(request_, threshold=0.9)
    else:
        Path("out.csv.partial/_work/checkpoint").write_bytes(b"\0" * 100)
    with pytest.raises(MPDError, match=f"(?s){change} .*--overwrite"):
        score_to_file(model, request_)
    score_to_file(model, replace(request_, overwrite=True))
    score_to_file(model, replace(request_, out="unbroken.csv"))
    assert Path("out.csv").read_bytes() == Path("unbroken.csv").read_bytes()


def test_a_cascade_with_a_limit_on_novelty_ends_as_an_unbroken_run(model, request_):
    margin = float(np.median(model.space.margin(model.score(TEXTS).probabilities)))
    cascade = with_limits(joined(model, margin, model), max_novelty=0.5)
    summary = score_to_file(cascade, replace(request_, out="unbroken.csv"))
    cut_off(cascade, request_, 20)
    with pytest.raises(MPDError, match="options changed"):
        score_to_file(cascade, replace(request_, max_novelty=0.9))
    assert score_to_file(cascade, request_) == summary and set(summary.stages) == {"1", "2"}
    assert Path("out.csv").read_bytes() == Path("unbroken.csv").read_bytes()


def test_the_unfinished_work_of_another_version_is_refused_by_name(model, request_, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(workspace, "FORMAT", 1)
        cut_off(model, replace(request_, prefix="recorded otherwise"), 20)
    with pytest.raises(MPDError, match=r"but the version of mpd changed \(it was .*, format 1\)"):
        score_to_file(model, request_)


def test_an_input_that_changes_during_the_run(model, request_):
    with pytest.raises(MPDError, match=r"(?s)changed while.*--overwrite"):
        score_to_file(model, request_, at_row(36, lambda: Path("in.csv").write_text("text\nsoup\n")))
    assert not Path("out.csv").exists()
    assert score_to_file(model, replace(request_, overwrite=True)).rows == 1


def test_a_target_that_appears_during_the_run_is_kept(model, request_):
    with pytest.raises(MPDError, match="--overwrite"):
        score_to_file(model, request_, at_row(36, lambda: Path("out.csv").write_text("mine")))
    assert Path("out.csv").read_text() == "mine"


def test_a_run_cut_off_just_after_publishing(model, request_, monkeypatch):
    publish = workspace.Workspace.publish
    monkeypatch.setattr(workspace.Workspace, "publish", lambda *args: publish(*args) or interrupt())
    with pytest.raises(KeyboardInterrupt):
        score_to_file(model, request_)
    assert score_to_file(model, request_).rows == len(pd.read_csv("out.csv")) == 36
    assert not Path("out.csv.partial").exists()


@pytest.mark.slow
def test_two_runs_cannot_write_one_target(model, request_, tiny_folder):
    second = []
    command = scoring.score_command(tiny_folder, "in.csv", "out.csv", "--overwrite")
    start = at_row(
        5, lambda: second or second.append(subprocess.run(command, capture_output=True, text=True))
    )
    assert score_to_file(model, request_, start).rows == len(pd.read_csv("out.csv")) == 36
    assert second[0].returncode == 1 and "Another run is writing" in second[0].stderr


def test_a_full_disk(model, request_, monkeypatch):
    monkeypatch.setattr("mpd.tables.chunks.CHUNK_SIZE", 10_000)
    pd.DataFrame({"text": TEXTS, "notes": "x" * 1000}).to_csv("in.csv")
    score_to_file(model, replace(request_, out="unbroken.csv"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(MPDError, match="run the same command"):
            resource.setrlimit(resource.RLIMIT_FSIZE, (Path("unbroken.csv").stat().st_size - 100, limits[1]))
            score_to_file(model, request_)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not Path("out.csv").exists()
    progress = []
    score_to_file(model, request_, Listener(progress=lambda done, total: progress.append(done)))
    assert progress[0] > 30
    assert Path("out.csv").read_bytes() == Path("unbroken.csv").read_bytes()


@pytest.mark.parametrize("lxml", ["True", "False"])
@pytest.mark.slow
def test_a_disk_that_fills_while_a_workbook_is_built_gives_one_message(tiny_folder, tmp_path, lxml):
    source = scoring.write_table(TEXTS * 20, tmp_path / "in.csv")
    command = scoring.score_command(tiny_folder, source, tmp_path / "out.xlsx", "--quiet")
    room = 150_000  # bytes: enough for the rows, but not for their XML
    failed = subprocess.run(
        command,
        capture_output=True,
        text=True,
        env=os.environ | {"OPENPYXL_LXML": lxml},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
    )
    assert failed.returncode == 1 and len(failed.stderr.splitlines()) == 2, failed.stderr
    assert "run the same command" in failed.stderr and not (tmp_path / "out.xlsx").exists()


@pytest.mark.slow
def test_kills_at_random_moments(tiny_folder, tmp_path):
    tally = scoring.kills(TEXTS, tiny_folder, tmp_path, rows=5000, count=3)
    assert (tally["identical"], tally["partial_targets"]) == (3, 0)
