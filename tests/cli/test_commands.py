"""The commands, as a user types them."""

import json
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

from mpd import MPDClassifier, machine
from mpd.cli import COMMANDS, doctor, main
from tests import tiny
from tests.tiny import write_rows

ROOT = Path(__file__).parents[2]


def test_train_predict_eval_and_add(mpd, tiny_model):
    assert "in m.data" in mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "m")
    (found,) = json.loads(mpd("predict", "m", "rain storm wind frost cloud", "--json"))
    assert found["label"] == "weather" and found["confidence"] == found["probabilities"]["weather"]
    assert "Similar training texts" in mpd("predict", "m", "rain", "--explain")
    metrics = json.loads(mpd("eval", "m", "test.jsonl", "--json", "--limit", 30))
    assert metrics["rows"] == 30 and metrics["accuracy"] > 0.7
    write_rows(Path("more.jsonl"), ["great great", "rain wind"], ["praise", "Weather"])
    assert "4 classes" in mpd("add", "m", "more.jsonl", "--out", "m", "--overwrite")
    assert "2 classes" in mpd("train", "--classes", "rain, goal", "--model", tiny_model(), "--out", "zero")


def test_errors_are_one_line_that_names_the_cause(mpd, tiny_model, tiny_folder, tiny_pair_folder):
    write_rows(Path("gap.jsonl"), ["rain", "", "goal"], ["weather", "food", "sport"])
    write_rows(Path("odd.jsonl"), ["rain"], ["hail"])
    Path("bad.jsonl").write_text('{"text": "rain", "label": "weather"}\n{"text": "goal"\n')
    assert "Fix or remove the row" in mpd("train", "bad.jsonl", "--out", "m", fails=True)
    assert "Presets: agnews" in mpd("train", "train.jsonl", "--task", "sst3", "--out", "m", fails=True)
    assert "--overwrite" in mpd("train", "train.jsonl", "--out", tiny_folder, fails=True)
    assert "does not exist" in mpd("predict", "m", "rain", fails=True)
    assert "--text2" in mpd("predict", tiny_pair_folder, "rain", fails=True)
    assert "'hail' is not among the classes" in mpd("eval", tiny_folder, "odd.jsonl", fails=True)
    assert json.loads(mpd("eval", tiny_folder, "gap.jsonl", "--json"))["skipped"] == 1
    remedy = f"mpd export {tiny_folder} --precision fp16"
    assert remedy in mpd("predict", tiny_folder, "rain", "--device", "cuda", fails=True)
    if not torch.cuda.is_available():
        arguments = "train", "train.jsonl", "--model", tiny_model(), "--out", "m", "--device", "cuda"
        assert "CUDA was asked for" in mpd(*arguments, fails=True)


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert f"examples:\n  mpd {command}" in capsys.readouterr().out


def test_a_classifier_moves_to_another_precision(mpd, tiny_folder):
    printed = mpd("export", tiny_folder, "--precision", "fp16", "--out", "half")
    assert "Self-check of" in printed and "of predictions agree" in printed
    old, new, texts = MPDClassifier.load(tiny_folder), MPDClassifier.load("half"), tiny.examples(5, seed=5)[0]
    assert new.precision == "fp16"
    np.testing.assert_allclose(new.predict_proba(texts), old.predict_proba(texts), atol=0.1)


@pytest.mark.slow
def test_the_export_script_writes_an_encoder_that_trains_with_no_model(mpd, tiny_model):
    script = [sys.executable, ROOT / "export" / "to_onnx.py", tiny_model(), "--precision", "fp32"]
    assert "Self-check: largest error" in subprocess.check_output(script, text=True)
    assert "(fp32)" in mpd("train", "train.jsonl", "--model", "roberta-fp32", "--out", "m")


def test_the_report_stands_alone_and_keeps_texts_as_text(mpd, tiny_folder):
    sly = "rain storm <script>alert(1)</script> wind frost cloud sunny rain storm"
    write_rows(Path("sly.jsonl"), [sly, sly, "goal match"], ["food", "sport", "sport"])
    mpd("eval", tiny_folder, "sly.jsonl", "--report", "page.html")
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, attributes: tags.append(tag), texts.append
    parser.feed(Path("page.html").read_text())
    assert sly in texts and tags.count("svg") == 4 and not {"script", "link", "img"} & set(tags)
    assert {"Confusion matrix", "Reliability", "Most confident mistakes"} <= set(texts)
    assert "--overwrite" in mpd("eval", tiny_folder, "sly.jsonl", "--report", "page.html", fails=True)


@pytest.mark.slow
def test_bench_and_demo(mpd, tiny_folder, tiny_model):
    found = json.loads(mpd("bench", tiny_folder, "test.jsonl", "--accuracy", "--seconds", 0, "--json"))
    assert [row["batch"] for row in found["batches"]] == [1, 8, 64] and found["accuracy"] > 0.7
    assert "texts a second" in mpd("demo", "--model", tiny_model(), "--start-from", tiny_model("sentence"))


def test_doctor_names_a_clash_of_runtimes(mpd, tiny_folder):
    assert "is whole, and runs" in mpd("doctor", tiny_folder)
    assert "Uninstall both" in doctor.clashes(["onnxruntime", "onnxruntime-gpu", "numpy"])[0]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="only Linux limits a process's CPUs")
def test_threads_follow_the_allowed_cpus():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert machine.allowed_cpus() == 1
    finally:
        os.sched_setaffinity(0, allowed)
