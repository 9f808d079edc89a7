"""Folders of format 2 that were saved once, and the answers that they gave. They must never be made anew."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDClassifier
from mpd.storage.loading import load_classifier

STORED = Path(__file__).parents[1] / "stored" / "format-2"
ANSWERS = json.loads((STORED / "answers.json").read_text())
KINDS = ["limited", "static", "cascade"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """They are kept packed, since a static student's table of pairs is megabytes of zeros."""
    root = tmp_path_factory.mktemp("format-2")
    shutil.unpack_archive(STORED / "folders.tar.xz", root, filter="data")
    return root


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_folder_gives_the_answers_that_it_gave(kind, folders):
    classifier, then, texts = MPDClassifier.load(folders / kind), ANSWERS[kind], ANSWERS["texts"]
    records = classifier.classify(texts)
    assert classifier.classes_.tolist() == then["classes"]
    assert list(records[0]) == then["keys"]
    assert [record["label"] for record in records] == then["labels"]
    assert [record.get("stage") for record in records] == then["stages"]
    # Another CPU may round an int8 step the other way, and so move a text past a few familiar ones.
    scores = load_classifier(folders / kind).score(texts, novelty=True)
    np.testing.assert_allclose(scores.probabilities, then["probabilities"], atol=0.02)
    np.testing.assert_allclose(scores.novelty, then["novelty"], atol=0.1)


@pytest.mark.parametrize("kind", KINDS)
def test_scoring_adds_the_columns_that_it_added(kind, folders, mpd):
    mpd("score", folders / kind, "test.jsonl", "--out", "scored.csv")
    header = Path("scored.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert header.split(",") == ANSWERS[kind]["columns"]
