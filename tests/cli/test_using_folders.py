"""predict, export, bench and doctor, on every kind of folder."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mpd.dataset import Dataset
from mpd.storage.folder import read_stages
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests.stored_folders import FORMAT_1, TEXTS, cascade, joined, stored, with_stage


@pytest.fixture(scope="module")
def two_stages(tmp_path_factory):
    model = cascade("plain", "two-encoders")
    save_classifier(
        with_stage(model, pool=replace(model.first.examples, labels=[])),
        path := tmp_path_factory.mktemp("cascade"),
    )
    return path


def test_predict_gives_the_stage_and_refuses_novel_texts(mpd, two_stages):
    records = load_classifier(two_stages).score(TEXTS, novelty=True).records(max_novelty=0.9)
    assert json.loads(mpd("predict", two_stages, *TEXTS, "--max-novelty", 0.9, "--json")) == records
    lines = mpd("predict", two_stages, *TEXTS, "--max-novelty", 0.9).splitlines()
    for line, record in zip(lines, records, strict=True):
        assert line.startswith(record["label"] or "(abstained)")
        assert line.endswith(f"\tnovelty {record['novelty']:.2f}\tstage {record['stage']}")
    assert "Similar training texts" in mpd("predict", two_stages, *TEXTS, "--explain")
    assert "no threshold" in mpd("predict", FORMAT_1 / "regression", "rain", "--threshold", 0.6, fails=True)


@pytest.mark.parametrize(
    ("text", "noted"),
    [("test.jsonl", True), ("-", True), ("gone.csv", True), ("rain " * 2000, False)],
    ids=lambda value: str(value)[:10],
)
def test_predict_points_a_file_to_score_and_is_otherwise_silent(mpd, caplog, monkeypatch, text, noted):
    monkeypatch.setenv("PATH", "")  # so that no GPU is found, on which a note would be due
    caplog.set_level("INFO", "mpd")
    mpd("predict", FORMAT_1 / "plain", text)
    assert ["mpd score" in message for message in caplog.messages] == [True] * noted


def test_predict_prints_an_emoji_into_a_pipe_that_has_none():
    command = [sys.executable, "-m", "mpd", "predict", FORMAT_1 / "plain", "rain é 😀"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert printed.decode("cp1252").rstrip().endswith("rain é \\U0001f600")


def test_export_strips_every_stages_rows_and_changes_nothing_else(mpd, two_stages):
    mpd("export", two_stages, "--no-examples", "--out", "public")
    before, after = load_classifier(two_stages), load_classifier("public")
    content = b"".join(path.read_bytes() for path in Path("public").rglob("*") if path.is_file())
    assert not after.kept_texts and not any(text.encode() in content for text in before.kept_texts)
    records = [model.score(TEXTS, novelty=True).records() for model in (before, after)]
    assert records[0] == records[1]
    assert "Demonstrations" in mpd("export", FORMAT_1 / "demonstrations", "--no-examples", fails=True)


def test_export_moves_each_stage_with_its_pool_and_keeps_the_margins(mpd, tiny_folder):
    last, first = load_classifier(tiny_folder), stored("student")
    features = last.first.embedder.embed(TEXTS)
    model = joined(first, 0.5, with_stage(last, pool=Dataset(TEXTS, [], features)))
    save_classifier(model, Path("old"))
    assert "predictions agree" in mpd("export", "old", "--precision", "fp32", "--out", "new")
    stages, new = read_stages(Path("new")), load_classifier("new").stages[1]
    assert [stage["readers"][0]["precision"] for stage in stages] == ["fp32", "fp32"]
    assert stages[0]["margin"] == 0.5
    expected = new.embedder.embed(TEXTS)["states"]
    assert np.array_equal(new.pool.features["states"], expected)
    assert not np.array_equal(expected, features["states"])


@pytest.mark.parametrize("kind", ["zero-shot", "multi-label", "regression", "student", "demonstrations"])
def test_bench_runs_every_kind(mpd, kind):
    found = json.loads(mpd("bench", FORMAT_1 / kind, "--seconds", 0, "--json"))
    assert [(batch["batch"], batch["calls"]) for batch in found["batches"]] == [(1, 1), (8, 1), (64, 1)]


def test_bench_gives_a_cascades_shares_and_checks_its_limit(mpd, two_stages):
    found = json.loads(mpd("bench", two_stages, "test.jsonl", "--limit", 40, "--seconds", 0, "--json"))
    texts = [json.loads(line)["text"] for line in Path("test.jsonl").read_text().splitlines()[:40]]
    stage = load_classifier(two_stages).score(texts).stage
    assert found["stage_shares"] == [(stage == 1).mean(), (stage == 2).mean()]
    assert "--limit must be 1 or more" in mpd("bench", two_stages, "--limit", -1, fails=True)


def test_doctor_runs_every_kind(mpd, two_stages):
    folders = [two_stages, *(manifest.parent for manifest in FORMAT_1.glob("*/classifier.json"))]
    assert mpd("doctor", *folders).count("is whole, and runs on: cpu.") == len(folders)
