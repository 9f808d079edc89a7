"""Adding and correcting rows, and renaming, merging and removing classes."""

import logging

import numpy as np
import pytest

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.storage.loading import load_classifier
from mpd.tasks.task import Task
from mpd.training import editing
from mpd.training.rows import describe, training_rows
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.stored_folders import joined, with_limits, with_stage

TEXTS, LABELS = tiny.examples(4)
NEW, _ = tiny.examples(3, seed=7)
TEMPLATES = ["{text} It was {mask}."]


@pytest.fixture(autouse=True)
def everything_is_logged(caplog):
    caplog.set_level(logging.INFO, "mpd")


@pytest.fixture(scope="module")
def fit(tiny_model):
    def fit(texts, labels, classes=(), **words):
        settings = Settings(
            task=Task(TEMPLATES, words), model=tiny_model(), device="cpu", sentence_model=None
        )
        return train(Dataset(texts, labels or []), settings, classes)

    return fit


@pytest.fixture(scope="module")
def topics(fit):
    return fit(TEXTS, LABELS)


def add_examples(model, texts=(), labels=(), **options):
    return editing.add_examples(model, Dataset.labelled(list(texts), list(labels)), **options)


def assert_same_answers(one, other):
    assert one.classes == other.classes
    np.testing.assert_allclose(*(t.score(NEW).probabilities for t in (one, other)), atol=1e-5)


def test_a_correction_replaces_the_old_label(fit, topics, caplog):
    texts, labels = [f" {TEXTS[0]} ", TEXTS[1], NEW[0], NEW[0]], ["Sport.", "sport", "weather", "food"]
    corrected = add_examples(topics, texts, labels)
    assert "New rows: 1. Labels corrected: 1. " in caplog.text
    assert_same_answers(corrected, fit([*TEXTS, NEW[0]], ["sport", *LABELS[1:], "food"]))


def test_numbers_meet_however_they_were_saved(fit):
    numbers = [list(tiny.TOPICS).index(label) for label in LABELS]
    assert add_examples(fit(TEXTS, numbers), NEW[:2], ["3", "1.0"]).classes == [0, 1, 2, 3]
    strings = add_examples(fit(TEXTS, list(map(str, numbers))), NEW[:2], ["0.0", 1.0])
    assert strings.classes == ["0", "1", "2"]
    assert add_examples(strings, rename={0: "food"}).classes == ["1", "2", "food"]
    with pytest.raises(MPDError, match="'0' would have no rows"):
        add_examples(strings, [*TEXTS[::3], NEW[0]], ["1"] * 5)


def test_merging_and_removing_equal_training_anew_and_encode_no_row(fit, topics, monkeypatch):
    merged = fit(TEXTS, ["food" if label == "sport" else label for label in LABELS])
    kept = [row for row, label in enumerate(LABELS) if label != "sport"]
    fewer = fit([TEXTS[row] for row in kept], [LABELS[row] for row in kept])
    with monkeypatch.context() as patch:
        patch.setattr("mpd.training.editing._with_rows", None)
        edited = add_examples(topics, rename={"Sport": "FOOD"}), add_examples(topics, remove=["sport"])
    assert_same_answers(edited[0], merged)
    assert_same_answers(edited[1], fewer)


def test_words_descriptions_and_new_rows_follow_a_rename(fit):
    model = fit(TEXTS, LABELS, food="bread", sport="goal", weather="rain")
    model = with_stage(model, descriptions={"food": "soup", "sport": "match"})
    edited = add_examples(model, NEW[:2], ["food", "meals"], rename={"food": "meals", "sport": "meals"})
    assert edited.first.task.label_words == {"meals": ("bread", "goal"), "weather": ("rain",)}
    assert edited.first.descriptions == {"meals": "soup match"}
    assert edited.first.examples.labels.count("meals") == 10


def test_names_alone_change_without_the_rows(topics):
    bare = topics.without_rows()
    cascade = joined(bare, 0.5, bare)
    swap = {"food": "sport", "sport": "food", "weather": "weather"}
    swapped = add_examples(cascade, rename=swap)
    assert swapped.score(NEW).labels() == [swap[label] for label in bare.score(NEW).labels()]
    with pytest.raises(MPDError, match="rows"):
        add_examples(bare, remove=["food"])


def test_several_labels_a_text(fit, topics):
    several = fit(TEXTS, [[label, "great"][: 1 + row % 2] for row, label in enumerate(LABELS)])
    edited = add_examples(several, NEW[:1], ["Food"], rename={"great": "sport"}, remove=["weather"])
    assert edited.first.examples.labels[:4] == [["food"], ["sport"], [], ["food", "sport"]]
    assert (edited.first.examples.labels[-1], edited.classes) == (["food"], ["food", "sport"])
    assert add_examples(topics, NEW[:1], [["food"]]).space.kind == "single"


def test_zero_shot_classes_are_renamed_and_learn_row_by_row(fit):
    zero_shot = fit([], None, list(tiny.TOPICS))
    edited = add_examples(zero_shot, rename={"food": "bread"}, remove=["sport"])
    assert_same_answers(edited, fit([], None, ["bread", "weather"]))
    assert add_examples(zero_shot, TEXTS[:1], LABELS[:1]).classes == list(tiny.TOPICS)


def test_a_threshold_with_no_recorded_promise_is_dropped_only_when_asked(topics):
    calibrated = with_limits(topics, threshold=0.8)
    with pytest.raises(MPDError, match=r"threshold of 0\.8 .* --drop-limits"):
        add_examples(calibrated, NEW[:1], ["food"])
    assert add_examples(calibrated, NEW[:1], ["food"], drop_limits=True).limits.threshold is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"texts": [], "labels": []}, "nothing to change"),
        ({"texts": ["a"], "labels": []}, "1 texts and 0 labels"),
        ({"remove": ["music"]}, "no class 'music'"),
        ({"remove": ["food"], "rename": {"Food": "x"}}, "twice"),
        ({"remove": ["food", "sport"]}, "two classes or more"),
        ({"rename": {"food": " "}}, "empty"),
    ],
)
def test_bad_edits_are_refused(topics, arguments, message):
    with pytest.raises(MPDError, match=message):
        add_examples(topics, **arguments)


def test_the_command_renames_and_removes(mpd, tiny_folder, tmp_path):
    mpd("add", tiny_folder, "--rename", "food=<=soup", "--remove", "sport", "--out", "m")
    mpd("add", "m", "--rename", "<=soup=bread", "--out", "m", "--overwrite")
    assert load_classifier(tmp_path / "m").classes == ["bread", "weather"]
    assert "nothing to do" in mpd("add", "m", "--out", "n", fails=True)


def checked(texts, labels, classes=()):
    return training_rows(Task(), Dataset(texts, labels), classes)[1]


def test_training_says_what_it_understood(caplog):
    describe(checked(["a", "b", "c", "a "], ["x", "X.", "x", "y"]))
    assert caplog.messages[:2] == [
        "Labels read as one: 'X.' as 'x'. To keep them apart, add --exact-labels (Task(exact_labels=True)).",
        "4 texts, one label each, in 2 classes: x (3), y (1).",
    ]
    assert "'a': x and y" in caplog.messages[2]


def test_the_columns_of_a_matrix_keep_their_order():
    assert checked(["a", "b"], [["z"], ["x"]], ["z", "y", "x"]).space.classes == ["z", "y", "x"]
    assert checked(["a", "b"], ["z", "x"], ["Z", "y"]).space.classes == ["x", "y", "z"]


def test_a_fraction_on_every_row_names_regression():
    with pytest.raises(MPDError, match="--regression"):
        checked(TEXTS, [str(row / 7) for row in range(12)])
    assert len(checked(TEXTS, [row % 6 / 2 for row in range(12)]).space.classes) == 6
