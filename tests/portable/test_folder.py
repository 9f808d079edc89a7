"""What `mpd export --portable` writes and refuses, and the Node example that runs it."""

import json
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDClassifier, MPDError
from mpd.portable import operators
from mpd.portable.folder import save_portable
from mpd.prompts.preparation import Preparation
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.portable.running import TYPED, config_of, labels, run
from tests.serving_support import need
from tests.stored_folders import FORMAT_1, TEXTS, cascade, stored, with_embedder, with_limits

EXAMPLE = Path(__file__).parents[2] / "examples" / "node"


def test_the_command_and_python_write_the_same_files_with_no_training_text(mpd, tiny_folder):
    assert "Saved topics-portable." in mpd("export", tiny_folder, "--portable")
    classifier, folder = MPDClassifier.load(tiny_folder), Path("topics-portable")
    classifier.save("python", portable=True)
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    assert files == {path.name: path.read_bytes() for path in Path("python").iterdir()}
    assert labels(folder, run(folder, TEXTS)) == classifier.predict(TEXTS).tolist()
    assert not any(text.encode() in content for text in tiny.examples()[0] for content in files.values())
    assert not list(Path().glob("*.data"))


def test_it_replaces_only_its_own_files_and_only_when_asked(mpd, tiny_model):
    save_portable(cascade("plain", "two-encoders"), Path("out"))
    Path("out/notes.txt").touch()
    command = "export", FORMAT_1 / "plain", "--portable", "--out"
    assert "--overwrite" in mpd(*command, "out", fails=True)
    mpd(*command, "out", "--overwrite")
    assert {p.name for p in Path("out").iterdir()} == {
        "config.json",
        "model.onnx",
        "tokenizer.json",
        "notes.txt",
    }
    assert "not a portable export" in mpd(
        *command, shutil.copytree(tiny_model(), "m"), "--overwrite", fails=True
    )
    assert "not a classifier" in mpd("export", tiny_model(), "--portable", fails=True)


def test_what_a_graph_cannot_do_is_refused_by_name(tmp_path):
    plain = stored("plain")
    stripping = replace(plain.first.embedder.first, preparation=Preparation(strip=["html"]))
    for model, name in (
        (stored("demonstrations"), "--demonstrations"),
        (with_embedder(plain, windows=3), "--windows"),
        (with_embedder(plain, readers=[stripping]), "--strip"),
    ):
        with pytest.raises(MPDError, match=name):
            save_portable(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_graph_that_differs_from_the_library_is_not_saved(tmp_path, monkeypatch):
    def unscaled(g, query, key, **_):
        return g("Mul", g("MatMul", query, g("Transpose", key, perm=[0, 1, 3, 2])), -9.0)

    monkeypatch.setitem(operators._REWRITES, "FusedMatMul", unscaled)
    with pytest.raises(MPDError, match="differ from the library's"):
        save_portable(stored("plain"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    """A function that runs the example, installed as the docs say."""
    need(shutil.which("npm"), "Node and npm")
    ignored = shutil.ignore_patterns("node_modules")
    folder = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("node") / "example", ignore=ignored)
    subprocess.run(["npm", "install", "--ignore-scripts", "--no-audit", "--no-fund"], cwd=folder, check=True)

    def classify(export, texts):
        command = "node", folder / "classify.js", export
        printed = subprocess.check_output(command, input=json.dumps(texts), encoding="utf-8")
        return list(map(json.loads, printed.splitlines()))

    yield classify
    shutil.rmtree(folder)  # 300 MB


@pytest.mark.slow
def test_node_gives_the_librarys_answers(node, tiny_folder, tiny_pair_folder, tmp_path):
    pairs = [
        *tiny.pair_examples(2, seed=4)[0],
        ("RAIN AND WIND!", "Soup"),
        ("a Storm.", "Storm"),
        ("x", "I do"),
    ]
    for model, texts in (
        (with_limits(load_classifier(tiny_folder, "cpu"), threshold=0.6), TEXTS + TYPED),
        (load_classifier(tiny_pair_folder, "cpu"), pairs),
        (cascade("plain", "two-encoders"), TEXTS),
        (stored("multi-label"), TEXTS),
    ):
        save_portable(model, tmp_path, overwrite=True)
        answers, scores = node(tmp_path, texts), model.score(texts)
        assert config_of(tmp_path)["classes"] == model.classes
        assert [answer["label"] for answer in answers] == scores.labels()
        np.testing.assert_allclose([one["probabilities"] for one in answers], scores.probabilities, atol=0.02)
