"""Two classifiers on the same rows."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDError
from mpd.cli import main
from mpd.dataset import Dataset
from mpd.evaluation import comparison
from mpd.evaluation.comparison import paired_interval
from mpd.inference.seen import SeenTexts
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.storage.test_stored import STORED
from tests.stored_folders import with_head, with_limits

TEXTS, LABELS = tiny.examples(20, seed=5)


@pytest.fixture(scope="module")
def old(tiny_folder):
    return load_classifier(tiny_folder)


def renamed(model, classes):
    return with_head(model, space=replace(model.space, classes=classes))


def compare(old, new, texts, labels=()):
    return comparison.compare(old, new, Dataset(texts, list(labels)))


def test_a_renamed_class_shows_as_texts_that_moved(old):
    guesses = np.array(old.score(TEXTS).labels())
    moved, lost = (guesses == "sport").sum(), ((guesses == "sport") & (guesses == LABELS)).sum()
    found = compare(old, renamed(old, ["Food", "games", "weather"]), TEXTS, LABELS)
    assert (found["added_classes"], found["removed_classes"]) == (["games"], ["sport"])
    assert (found["changed"], found["fixed"], found["broken"]) == (moved, 0, lost)
    assert found["interval"][0] < found["difference"] == -lost / 60 < found["interval"][1] < 0
    assert found["new"]["accuracy"] - found["old"]["accuracy"] == pytest.approx(found["difference"])
    (change,) = found["changes"]
    assert (change["old"], change["new"], change["rows"]) == ("sport", "games", moved)
    assert {guesses[TEXTS.index(one["text"])] for one in change["examples"]} == {"sport"}
    sport = next(one for one in found["classes"] if one["label"] == "sport")
    assert (sport["lost"], sport["new"], sport["old_recall"], sport["new_recall"]) == (moved, 0, lost / 20, 0)


def test_a_threshold_changes_answers_but_not_the_accuracy(old):
    new = with_limits(old, threshold=float(np.median(old.score(TEXTS).confidence)))
    found = compare(old, new, TEXTS, LABELS)
    assert (found["changed"], found["difference"], found["new"]["answered"]) == (30, 0, 0.5)
    assert {change["new"] for change in found["changes"]} == {None}
    assert "different limits" in found["notes"][0] and "difference" not in compare(old, new, TEXTS)
    right = np.array(new.score(TEXTS).labels()) == LABELS
    recalls = [right[np.equal(LABELS, one["label"])].mean() for one in found["classes"]]
    assert [one["new_recall"] for one in found["classes"]] == pytest.approx(recalls)


def test_the_training_rows_of_either_are_left_out_of_labelled_rows(old):
    new = replace(old, hashes=SeenTexts.of(labelled=TEXTS[:2], unlabelled=TEXTS[2:9]))
    own, own_labels = tiny.examples(1)
    found = compare(old.without_rows(), new, [*TEXTS, *own], [*LABELS, *own_labels])
    assert found.pop("training_rows") == 5 and "5 texts are training rows" in found["notes"].pop()
    assert found == compare(old, old, TEXTS[2:], LABELS[2:])
    assert compare(old, new, TEXTS)["rows"] == 60
    assert "too high" in compare(old, new, own, own_labels)["notes"][0]


def test_other_kinds_of_classifier(old):
    numbers, several = load_classifier(STORED / "regression"), load_classifier(STORED / "multi-label")
    upside_down = renamed(numbers, numbers.classes[::-1])
    found = compare(numbers, upside_down, TEXTS, numbers.score(TEXTS).labels())
    assert found["changed"] > 0 and [found["difference"], *found["interval"]] == pytest.approx([-2] * 3)
    assert compare(several, several, TEXTS, [[label] for label in LABELS])["changed"] == 0
    with pytest.raises(MPDError, match="different jobs"):
        compare(old, numbers, TEXTS)


@pytest.mark.parametrize(("rows", "chances"), [(30, [0.05, 0.02, 0.93]), (500, [0.04, 0.1, 0.86])])
def test_the_interval_holds_the_true_difference_as_often_as_is_stated(rows, chances):
    draws = np.random.default_rng(0).multinomial(rows, chances, 2000)
    low, high = np.array([paired_interval(fixed, broken, rows) for fixed, broken, _ in draws]).T
    assert 0.935 < np.mean((low < chances[0] - chances[1]) & (chances[0] - chances[1] < high)) < 0.999


def test_a_drop_has_an_exit_status_of_its_own(mpd, old, tiny_folder, capsys):
    save_classifier(renamed(old, ["sport", "food", "weather"]), Path("worse"))
    assert "The new one is worse" in mpd("compare", tiny_folder, "worse", "test.jsonl")
    assert "The new one is better" in mpd("compare", "worse", tiny_folder, "test.jsonl", "--max-drop", 0)
    assert main(["compare", str(tiny_folder), "worse", "test.jsonl", "--max-drop", "1", "--json"]) == 3
    assert json.loads(capsys.readouterr().out)["passed"] is False
    Path("new.txt").write_text(f"{TEXTS[0]}\n{TEXTS[2]}\n")
    assert f"food -> sport: 1\n  {TEXTS[0]}" in mpd("compare", tiny_folder, "worse", "new.txt")
    assert "needs labels" in mpd("compare", tiny_folder, "worse", "new.txt", "--max-drop", 1, fails=True)
