"""Labels as an LLM writes them: wrapped in quotes and Markdown, with a tail of remarks."""

import re
from pathlib import Path

import pytest

from mpd import MPDClassifier, MPDError
from mpd.cli import main
from mpd.dataset import Dataset
from mpd.storage.loading import load_classifier
from mpd.tasks.task import Task
from mpd.training.rows import describe, training_rows, with_valid_labels
from tests import tiny

CLASSES = ["food", "sport", "weather"]
REMARKS = ["The answer is: sport.", "I am sorry but I cannot classify this text"]


@pytest.fixture
def messy():
    texts, labels = tiny.examples()
    return texts, [*REMARKS, f"**{labels[2]}**", f'"{labels[3].upper()}"', *labels[4:]]


@pytest.mark.parametrize("given", ["food, sport,weather", "classes.txt"])
def test_rows_with_another_label_are_left_out_and_counted(mpd, tiny_model, messy, caplog, given):
    tiny.write_rows("messy.jsonl", *messy)
    Path("classes.txt").write_bytes(b"\xef\xbb\xbffood\r\nsport \r\n\r\nweather\r\n")
    mpd("train", "messy.jsonl", "--valid-labels", given, "--model", tiny_model("sentence"), "--out", "m")
    rows, (texts, labels) = load_classifier("m").first.examples, tiny.examples()
    assert (rows.space.classes, rows.texts, rows.labels) == (CLASSES, texts[2:], labels[2:])
    assert "as their label is not valid: 2" in caplog.text


def test_python_takes_the_same_list(tiny_model, messy):
    classifier = MPDClassifier(model=tiny_model("sentence"), valid_labels=["Food", "Sport", "Weather"])
    assert classifier.fit(*messy).classes_.tolist() == ["Food", "Sport", "Weather"]
    with pytest.raises(MPDError, match="'travel' is named as a class"):
        classifier.fit(*messy, classes=["travel"])
    for valid, cause in ("food,sport", "is a list"), (["a", "b"], "No row has only labels"):
        with pytest.raises(MPDError, match=cause):
            classifier.set_params(valid_labels=valid).fit(*messy)


def test_a_missing_file_is_not_taken_for_a_label(capsys):
    with pytest.raises(SystemExit):
        main(["train", "rows.csv", "--valid-labels", "absent.txt", "--out", "m"])
    assert "nor a file" in capsys.readouterr().err


def test_one_other_label_among_several_leaves_the_row_out(caplog):
    rows = Dataset(["x", "y", "z"], [["a", "B"], ["a", "c"], []])
    assert with_valid_labels(rows, ["a", "b", "d"], Task()).labels == [["a", "b"], []]
    assert "No row has these valid labels: 'd'" in caplog.text


@pytest.mark.parametrize(("tail", "count"), [(REMARKS, ["2"]), (["fast food", "winter_sport", "travel"], [])])
def test_remarks_are_pointed_out_and_small_real_classes_are_not(tail, count, caplog):
    labels = [*CLASSES * 3, *tail]
    describe(training_rows(Task(), Dataset([f"text {row}" for row in range(len(labels))], labels))[1])
    assert re.findall(r"look like remarks and not labels: (\d+)", caplog.text) == count


def test_a_wrapped_label_does_not_bring_back_a_renamed_class(tiny_folder):
    classifier = MPDClassifier.load(tiny_folder)
    classifier.add_examples(["rain frost"], ["**weather**"], rename={"weather": "climate"})
    assert classifier.classes_.tolist() == ["climate", "food", "sport"]


def test_numbers_stay_numbers_though_the_flag_gives_strings():
    assert with_valid_labels(Dataset(["x", "y", "z"], [0, 9, 1]), ["0", "1"], Task()).labels == [0, 1]
