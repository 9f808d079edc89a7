"""Notes are printed where the user can act on them, and only there."""

import gzip
import shutil
from pathlib import Path

import pytest

from mpd.encoders.stored import read_spec
from mpd.storage.loading import load_classifier
from mpd.training import selection
from tests import tiny
from tests.stored_folders import FORMAT_1


def test_labels_beside_named_classes_are_said_to_be_unused(mpd, tiny_model, caplog):
    printed = mpd("train", "train.jsonl", "--classes", "rain,goal", "--model", tiny_model(), "--out", "m")
    assert "any labels in train.jsonl are not used" in caplog.text
    assert "unknown until you measure it" in printed and len(load_classifier("m").first.pool) == 24


@pytest.mark.parametrize(("flags", "said"), [([], False), (["--task", "task.toml"], True)])
def test_a_sentence_models_lack_of_an_lm_head_matters_only_to_templates(mpd, tiny_model, caplog, flags, said):
    Path("task.toml").write_text('templates = ["{text} It was {mask}."]')
    mpd("train", "train.jsonl", "--model", tiny_model("sentence"), "--out", "m", *flags)
    assert ("no LM head" in caplog.text) == said


def test_a_folder_of_the_default_model_names_the_flag_for_a_sentence_model(
    mpd, tiny_model, caplog, monkeypatch
):
    mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "m")
    assert "--sentence-model" not in caplog.text
    monkeypatch.setattr(selection, "DEFAULT_MODEL", read_spec(Path("m/encoder")).model)
    mpd("train", "train.jsonl", "--model", "m/encoder", "--out", "n")
    assert "--sentence-model" in caplog.text


@pytest.mark.parametrize("driver", [None, "/usr/bin/nvidia-smi"])
def test_the_cpu_is_mentioned_only_beside_an_idle_gpu(mpd, caplog, monkeypatch, driver):
    monkeypatch.setattr(shutil, "which", {"nvidia-smi": driver}.get)
    mpd("predict", FORMAT_1 / "plain", "rain")
    assert ("--precision fp16" in caplog.text) == bool(driver)


def test_a_compressed_pool_of_the_same_format_shares_the_tables_flags(mpd, tiny_model, caplog):
    texts, labels = tiny.examples()
    Path("rows.csv").write_text(
        "".join(f"{text}~{label}\n" for text, label in zip(texts, labels, strict=True))
    )
    Path("pool.csv.gz").write_bytes(gzip.compress(b"rain and soup~\ngoal and wind~\n"))
    flags = "--delimiter", "~", "--columns", "text,label", "--model", tiny_model("sentence")
    mpd("train", "rows.csv", "--unlabelled", "pool.csv.gz", *flags, "--out", "m")
    assert load_classifier("m").first.pool.texts == ["rain and soup", "goal and wind"]
