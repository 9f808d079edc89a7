"""A `...ForSequenceClassification` model becomes an ordinary classifier, with transformers' answers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from mpd import MPDClassifier, MPDError
from tests import tiny
from tests.portable.running import run

TEXTS = [*tiny.examples(3, seed=2)[0], "RAIN AND SOUP", "rice " * 700]
NAMES = "Food", "Sport", "Weather"


@pytest.fixture
def tuned(tiny_model, tmp_path):
    def write(kind="distilbert", labels=NAMES, problem_type=None):
        folder, names = tmp_path / "tuned", dict(enumerate(labels))
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = transformers.AutoModelForSequenceClassification.from_pretrained(
                tiny_model(kind), id2label=names, problem_type=problem_type
            )
            for name, values in model.named_parameters():
                if "classifier" in name:
                    values += 0.2 * torch.randn_like(values)
        model.save_pretrained(folder)
        transformers.AutoTokenizer.from_pretrained(tiny_model(kind)).save_pretrained(folder)
        return str(folder)

    return write


def piped(folder, texts, labels):
    pipeline = transformers.pipeline("text-classification", folder, device="cpu")
    rows = pipeline(texts, top_k=None, truncation=True, max_length=512)
    return np.array(
        [[next(one["score"] for one in row if one["label"] == x) for x in labels] for row in rows]
    )


@pytest.mark.parametrize("problem_type", [None, "multi_label_classification"])
def test_the_probabilities_and_labels_are_the_pipelines(tuned, problem_type):
    folder = tuned(problem_type=problem_type)
    classifier, expected = (
        MPDClassifier.from_pretrained(folder, precision="fp32"),
        piped(folder, TEXTS, NAMES),
    )
    np.testing.assert_allclose(classifier.predict_proba(TEXTS), expected, atol=1e-4)
    given = expected >= (0.5 if problem_type else expected.max(axis=1, keepdims=True))
    found = [label if problem_type else [label] for label in classifier.predict(TEXTS)]
    assert found == [np.array(NAMES)[row].tolist() for row in given]


@pytest.mark.parametrize("problem_type", [None, "regression"])
def test_a_regression_gives_the_pipelines_number(tuned, problem_type):
    folder = tuned(labels=["score"], problem_type=problem_type)
    MPDClassifier.from_pretrained(folder, precision="fp32").save(f"{folder}-saved")
    expected = piped(folder, TEXTS, ["score"])[:, 0]
    np.testing.assert_allclose(MPDClassifier.load(f"{folder}-saved").predict(TEXTS), expected, atol=5e-4)
    assert expected.std() > 0.01


@pytest.mark.slow
def test_a_regressions_student_errs_on_the_scale_of_its_outputs(tuned, tiny_model):
    teacher = MPDClassifier.from_pretrained(
        tuned(labels=["score"], problem_type="regression"), precision="fp32"
    )
    student = teacher.distill(tiny.examples(150)[0], "static", start_from=tiny_model("sentence"), epochs=0)
    texts = tiny.examples(30, seed=7)[0]
    expected = teacher.predict(texts)
    assert np.abs(student.predict(texts) - expected).mean() < 0.7 * expected.std()


@pytest.mark.slow
def test_the_folder_is_scored_calibrated_compared_distilled_and_exported(mpd, tuned, tiny_model):
    source = tuned(labels=["LABEL_0", "LABEL_1", "LABEL_2"])
    assert '["a", "b", "c"]' in mpd("export", source, "--classes", "a,b,c", "--out", "ours")
    classifier, texts = MPDClassifier.load("ours"), list(dict.fromkeys(tiny.examples(100, seed=3)[0]))
    tiny.write_rows("own.jsonl", texts, classifier.predict(texts))
    assert json.loads(mpd("eval", "ours", "own.jsonl", "--json"))["accuracy"] == 1
    mpd("calibrate", "ours", "own.jsonl", "--accuracy", "0.9", "--out", "calibrated")
    assert MPDClassifier.load("calibrated").threshold_ is not None
    mpd("export", "ours", "--precision", "fp32", "--out", "exact")
    expected = piped(source, TEXTS, ["LABEL_0", "LABEL_1", "LABEL_2"])
    np.testing.assert_allclose(MPDClassifier.load("exact").predict_proba(TEXTS), expected, atol=1e-4)
    assert json.loads(mpd("compare", "ours", "exact", "own.jsonl", "--json"))["new"]["accuracy"] > 0.9
    student = classifier.distill(texts, "static", start_from=tiny_model("sentence"))
    assert student.classes_.tolist() == ["a", "b", "c"]
    mpd("export", source, "--portable", "--precision", "fp32", "--out", "portable")
    np.testing.assert_allclose(run(Path("portable"), TEXTS)["probabilities"], expected, atol=1e-4)


def test_what_it_cannot_take_is_refused(tuned, tiny_model):
    for folder, classes, message in (
        (tiny_model, None, "no head to take"),
        (tuned, ["a", "b"], "has 3 classes"),
        (tuned, ["a", "b", "a"], "distinct names"),
        (lambda: tuned(problem_type="regression"), None, "gives 3 numbers"),
    ):
        with pytest.raises(MPDError, match=message):
            MPDClassifier.from_pretrained(folder(), classes=classes)
