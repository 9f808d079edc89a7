"""What a release stored must open in every later one. A new format gets a new folder in `stored/`."""

import json
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDClassifier, Task
from mpd.storage.loading import load_classifier
from mpd.tasks.task import load_task

STORED = Path(__file__).parents[1] / "stored" / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_text())
ANSWERS = json.loads((STORED / "answers.json").read_text())
KINDS = ["plain", "zero-shot", "multi-label", "regression", "tuned", "student"]


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_folder_gives_the_answers_that_it_gave(kind):
    classifier, then, texts = MPDClassifier.load(STORED / kind), ANSWERS[kind], ANSWERS["texts"]
    assert classifier.classes_.tolist() == then["classes"]
    np.testing.assert_allclose(classifier.predict_proba(texts), then["probabilities"], atol=0.02)
    assert list(classifier.classify(texts)[0]) == then["keys"]


@pytest.mark.parametrize("kind", KINDS)
def test_scoring_adds_the_columns_that_it_added(kind, mpd):
    mpd("score", STORED / kind, "test.jsonl", "--out", "scored.csv")
    header = Path("scored.csv").read_text(encoding="utf-8-sig").splitlines()[0]
    assert header.split(",") == ANSWERS[kind]["columns"]


@pytest.mark.parametrize("name", ["two-encoders", "demonstrations"])
def test_a_stored_classifier_predicts_as_it_did_and_learns_more(name):
    classifier = MPDClassifier.load(STORED / name)
    assert classifier.classes_.tolist() == ["food", "sport", "weather"]
    # Another CPU may round an int8 step the other way.
    np.testing.assert_allclose(classifier.predict_proba(EXPECTED["texts"]), EXPECTED[name], atol=0.02)
    assert len(classifier.add_examples(["great"], ["praise"]).classes_) == 4


def test_stored_demonstrations_are_drawn_as_they_were():
    reader, texts = load_classifier(STORED / "demonstrations").first.embedder.first, EXPECTED["texts"]
    drawn = reader.demonstrations.extend(texts, reader.retriever.unit_vectors(texts))
    assert list(map(list, drawn)) == EXPECTED["drawn"]


def test_a_stored_task_file_reads_as_it_did():
    expected = Task(["{text}? {mask}, {text2}"], {0: "No", 5: ["Yes", "Sure"]}, False, 0.5, True, True)
    assert load_task(STORED / "task.toml") == expected
