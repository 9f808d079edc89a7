"""MPDClassifier as a scikit-learn estimator, and as an object that other tools copy and carry."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn import exceptions
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import InputTags, estimator_checks

from mpd import MPDClassifier, MPDError, Task
from mpd.errors import NotFittedError
from tests import tiny

TEXTS, LABELS = tiny.examples()
NEW, NEW_LABELS = tiny.examples(20, seed=5)
WORDS = [word for topic in tiny.TOPICS.values() for word in topic]

# check_estimator passes over an estimator of texts. These are its checks that don't concern numeric input.
CHECKS = """
    estimator_cloneable estimator_repr estimator_tags_renamed valid_tag_types no_attributes_set_in_init
    do_not_raise_errors_in_init_or_set_params parameters_default_constructible get_params_invariance
    set_params estimators_unfitted fit_check_is_fitted fit_score_takes_y estimators_fit_returns_self
    estimators_overwrite_params dont_overwrite_parameters dict_unchanged fit_idempotent estimators_pickle
    pipeline_consistency methods_sample_order_invariance methods_subset_invariance classifiers_one_label
    decision_proba_consistency classifiers_multilabel_representation_invariance
    classifiers_multilabel_output_format_predict classifiers_multilabel_output_format_predict_proba
    classifiers_multilabel_output_format_decision_function
""".split()  # noqa: SIM905


class ReadingNumbers(MPDClassifier):
    """The checks pass rows of numbers, which this spells as texts."""

    def fit(self, X, y):
        return super().fit(spelt(X), y)

    def _texts(self, X):
        return super()._texts(spelt(X))

    def predict(self, X):
        return super().predict(spelt(X))

    def __sklearn_tags__(self):
        return replace(super().__sklearn_tags__(), input_tags=InputTags())


def spelt(rows):
    return [row if isinstance(row, str) else " ".join(WORDS[int(4 * x) % 18] for x in row) for row in rows]


@pytest.fixture
def make(tiny_model):
    return lambda **settings: MPDClassifier(**{"model": tiny_model(), "device": "cpu", **settings})


@pytest.mark.parametrize("check", CHECKS)
def test_scikit_learns_own_check(check, tiny_model):
    estimator = ReadingNumbers(model=tiny_model("sentence"), device="cpu")
    getattr(estimator_checks, f"check_{check}")("MPDClassifier", estimator)


def test_it_works_in_pipelines_and_searches(make, tiny_folder, tmp_path):
    column, labels = pd.Series(TEXTS, index=range(100, 124)), pd.Series(LABELS, dtype="category")
    pipeline = make_pipeline(FunctionTransformer(lambda texts: texts.str.strip()), make())
    assert cross_val_score(pipeline, column, labels, cv=2, error_score="raise").mean() > 0.6
    grid = {"recipe": ["auto", "paper"], "max_length": np.array([64])}
    search = GridSearchCV(make(), grid, cv=2, scoring="neg_log_loss", error_score="raise")
    search.fit(np.array(TEXTS), LABELS).best_estimator_.save(tmp_path)
    assert (
        MPDClassifier.load(tmp_path).score(NEW, NEW_LABELS)
        == search.best_estimator_.score(NEW, NEW_LABELS)
        > 0.7
    )
    binary = np.array(NEW_LABELS) == "food"
    assert cross_val_score(make(), NEW, binary, cv=2, scoring="roc_auc", error_score="raise").mean() > 0.7
    assert clone(MPDClassifier.load(tiny_folder)).fit(TEXTS, LABELS).score(NEW, NEW_LABELS) > 0.7


def test_a_regression_is_a_regressor(make):
    assert is_classifier(make()) and is_regressor(make(task="stsb")) and not is_classifier(make(task="stsb"))
    numbers = [row / 100 + (label == "food") for row, label in enumerate(NEW_LABELS)]
    regression = make(task=Task(regression=True))  # as a classifier, it would be split by class, and fail
    assert cross_val_score(regression, NEW, numbers, cv=2, scoring="r2", error_score="raise").min() > 0


def test_before_training_it_raises_an_error_that_either_library_catches(make):
    for kind in MPDError, NotFittedError, exceptions.NotFittedError:
        with pytest.raises(kind, match="not trained yet") as caught:
            make().predict(TEXTS)
        assert isinstance(pickle.loads(pickle.dumps(caught.value)), kind)
    assert not hasattr(make(), "classes_")


def test_a_copy_is_trained_and_changes_alone(make):
    original = make().fit(TEXTS, LABELS)
    expected, duplicate = original.predict_proba(NEW), copy.deepcopy(original)
    np.testing.assert_array_equal(duplicate.predict_proba(NEW), expected)
    assert len(duplicate.add_examples(["great"], ["praise"]).classes_) == 4
    np.testing.assert_array_equal(original.predict_proba(NEW), expected)


def test_a_pickle_answers_in_a_process_with_no_cache_and_no_scikit_learn(make, tmp_path, monkeypatch):
    classifier = make().fit(TEXTS, LABELS)
    script = (
        "import pickle, sys; classifier, texts = pickle.load(sys.stdin.buffer); "
        "pickle.dump((classifier.predict_proba(texts), set(sys.modules)), sys.stdout.buffer)"
    )
    monkeypatch.setenv("MPD_CACHE", str(tmp_path))
    answer = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps((classifier, NEW)))
    probabilities, modules = pickle.loads(answer)
    np.testing.assert_array_equal(probabilities, classifier.predict_proba(NEW))
    assert not {"sklearn", "torch"} & modules
