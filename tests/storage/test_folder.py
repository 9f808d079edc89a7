"""The classifier folder: whole or refused, never half written, and usable with no mpd at all."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
from tokenizers import Tokenizer

from mpd import MPDClassifier, MPDError
from mpd.files import staged
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.stored_folders import with_stage

FILES = [
    *("classifier.json", "head.safetensors", "head.onnx", "seen.safetensors"),
    *(f"encoder/{name}" for name in ("encoder.json", "model.onnx", "weights.safetensors", "tokenizer.json")),
]


@pytest.fixture
def copy(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def test_these_are_its_files_and_anyone_who_can_read_one_can_read_all(tiny_folder):
    paths = [path for path in tiny_folder.rglob("*") if path.is_file()]
    assert {path.relative_to(tiny_folder).as_posix() for path in paths} >= {*FILES, "README.md"}
    assert len({path.stat().st_mode for path in paths}) == 1


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("damage", ["remove", "truncate", "flip"])
def test_a_damaged_or_missing_file_is_named(copy, name, damage):
    content = bytearray((copy / name).read_bytes())
    content[-20] ^= 1
    (copy / name).unlink()
    if damage != "remove":
        (copy / name).write_bytes(content if damage == "flip" else content[: len(content) // 2])
    with pytest.raises(MPDError, match=name):
        MPDClassifier.load(copy)


@pytest.mark.parametrize("name", ["classifier.json", "encoder/encoder.json"])
def test_a_newer_format_is_named(copy, name):
    (copy / name).write_text(json.dumps({"format": 4}))
    with pytest.raises(MPDError, match=rf"{name} has format 4.*Upgrade"):
        MPDClassifier.load(copy)


def test_a_head_refuses_another_encoder(copy, tiny_model, tmp_path):
    MPDClassifier(model=tiny_model(), precision="fp32").fit(*tiny.examples(1)).save(tmp_path / "other")
    with pytest.raises(MPDError, match="trained on another encoder"):
        MPDClassifier.load(copy, encoder=str(tmp_path / "other" / "encoder"))


def test_nothing_is_overwritten_unasked(copy, tmp_path):
    loaded = MPDClassifier.load(copy)
    with pytest.raises(MPDError, match="overwrite"):
        loaded.save(copy)
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(MPDError, match="left alone"):
        loaded.save(tmp_path, overwrite=True)
    (copy / "notes.txt").write_text("mine")
    loaded.save(copy, overwrite=True, keep_examples=False)
    assert (copy / "notes.txt").read_text() == "mine" and not list(copy.glob("examples*"))
    without = MPDClassifier.load(copy)
    assert without.explain(["rain"])[0]["nearest"] == []
    with pytest.raises(MPDError, match="saved without its training rows"):
        without.add_examples(["rain"], ["weather"])


def test_a_failed_write_leaves_the_old_folder_and_nothing_else(copy):
    with pytest.raises(MPDError, match="full"), staged(copy) as new:
        new.mkdir()
        raise OSError("the disk is full")
    assert list(copy.parent.iterdir()) == [copy] and MPDClassifier.load(copy).predict(["rain"])


def test_a_copy_predicts_offline_with_no_torch(copy, tmp_path):
    script = (
        "import sys; sys.modules.update(dict.fromkeys('torch transformers onnx sklearn'.split()));"
        "import mpd.cli; sys.exit(mpd.cli.main(['predict', sys.argv[1], 'rain storm wind', '--json']))"
    )
    empty = {**os.environ, "MPD_CACHE": str(tmp_path / "none"), "HF_HUB_OFFLINE": "1"}
    printed = subprocess.check_output([sys.executable, "-c", script, copy], env=empty, cwd=tmp_path)
    assert json.loads(printed) == MPDClassifier.load(copy).classify(["rain storm wind"])


def test_onnx_runtime_and_the_tokenizer_are_enough(tiny_folder):
    """The steps of docs/folder.md."""
    text, settings = "rain storm wind", json.loads((tiny_folder / "classifier.json").read_text())
    layout = settings["readers"][0]["layouts"][0]
    tokenizer = Tokenizer.from_file(str(tiny_folder / "encoder" / "tokenizer.json"))
    stop = "." * settings["readers"][0]["preparation"]["full_stops"][0]
    ids = tokenizer.encode(" " * layout["spaces"][0] + text + stop).ids
    shifted = np.add(layout["positions"], np.multiply(layout["gaps"], len(ids)))
    inputs = {
        "input_ids": [[*layout["ids"], *ids]],
        "position_ids": [[*shifted, *range(layout["starts"][0], layout["starts"][0] + len(ids))]],
        "owners": [[*layout["owners"], *[0] * len(ids)]],
        "mask_positions": [layout["masks"]],
    }
    paths = tiny_folder / "encoder" / "model.onnx", tiny_folder / "head.onnx"
    encoder, head = (onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"]) for path in paths)
    states, transformed = encoder.run(["states", "transformed"], inputs)
    (found,) = head.run(["probabilities"], {"states": states, "transformed": transformed})
    plain = with_stage(load_classifier(tiny_folder), discounts_novel=False)
    np.testing.assert_allclose(found, plain.score([text]).probabilities, atol=0.01)
