"""What release 7bf305f wrote, and the answers that it gave. These files must never be made anew."""

import json
import pickle

import numpy as np
import pytest

from mpd import MPDClassifier
from tests.stored_folders import FORMAT_2, unpacked

ANSWERS = json.loads((FORMAT_2 / "7bf305f.json").read_text())
TEXTS = ANSWERS.pop("texts")


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    return unpacked("7bf305f", tmp_path_factory.mktemp("released"))


def assert_answers(classifier, kind):
    then, records = ANSWERS[kind], classifier.classify(TEXTS)
    assert classifier.classes_.tolist() == then["classes"]
    assert classifier.threshold_ == then["threshold"]
    assert list(records[0]) == then["keys"]
    assert [record["label"] for record in records] == then["labels"]
    assert [record.get("stage") for record in records] == then["stages"]
    # Another CPU may round an int8 step the other way, and so move a text past a few familiar ones.
    np.testing.assert_allclose(classifier.predict_proba(TEXTS), then["probabilities"], atol=0.02)
    np.testing.assert_allclose(classifier.novelty(TEXTS), then["novelty"], atol=0.1)
    scale = np.abs(then["decision"]).max()
    np.testing.assert_allclose(classifier.decision_function(TEXTS), then["decision"], atol=0.03 * scale)


@pytest.mark.parametrize("kind", ANSWERS)
def test_a_folder_gives_the_answers_that_it_gave(kind, released):
    assert_answers(MPDClassifier.load(released / kind), kind)


@pytest.mark.parametrize("kind", sorted(set(ANSWERS) - {"one-shot"}))
def test_it_gives_them_after_being_saved_in_the_newest_format(kind, released, tmp_path):
    MPDClassifier.load(released / kind).save(tmp_path / "saved")
    assert_answers(MPDClassifier.load(tmp_path / "saved"), kind)


def test_a_pickle_gives_its_answers_and_still_has_its_rows(released):
    classifier = pickle.loads((released / "pickled.pkl").read_bytes())
    assert_answers(classifier, "calibrated")
    assert classifier.check()["rows"] == 24


def test_a_triton_model_gives_its_answers(released):
    assert_answers(MPDClassifier.load(released / "triton-model/1/classifier"), "one-shot")
