"""Which words stand for a class."""

import pytest

from mpd import MPDClassifier
from mpd.tasks.label_words import choose_words, names_as_texts
from mpd.tasks.task import Task
from tests import tiny


@pytest.mark.parametrize("odd", ["R", "C#", "C++", "Q7"])
def test_one_odd_name_leaves_the_others_their_words(odd):
    assert choose_words(Task(), ["Python", odd, "Java"], {}) == [["python"], [odd], ["java"]]


@pytest.mark.parametrize("codes", [["A", "B", "C"], ["0", "1", "other"], [1, 2]])
def test_codes_alone_are_no_words(codes):
    assert choose_words(Task(), codes, {}) is None


def test_a_tasks_label_words_stand_as_a_row_before_the_name_of_the_class():
    task = Task(label_words={"negative": ["bad", "awful"], "other": ["else"]})
    assert names_as_texts(task, ["negative", "very_good", "other", 7]) == [
        "bad, awful",
        "very good",
        None,
        None,
    ]


def test_a_classifier_keeps_label_words_for_names_that_differ_only_in_signs(tiny_model):
    texts, labels = tiny.examples()
    names = {"food": "food", "sport": "C#", "weather": "C++"}
    model = MPDClassifier(model=tiny_model(), device="cpu", recipe="paper")
    assert model.fit(texts, [names[label] for label in labels]).choices_["label_words"] == [
        "C#",
        "C++",
        "food",
    ]
