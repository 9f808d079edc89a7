"""Trees of classes."""

import json
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mpd import MPDClassifier, MPDError
from mpd.inference.novelty import TrainingProfile
from mpd.inference.scores import Scores
from mpd.tasks.label_space import LabelSpace
from mpd.training.calibration import _threshold
from tests import tiny

TEAM = {"food": "shop", "sport": "news", "weather": "news"}
PATHS = ["a > x > 1", "a > x > 2", "a > y", "b > x > 1", "c"]


def rows(count=8, seed=0):
    texts, topics = tiny.examples(count, seed)
    return pd.DataFrame({"text": texts, "team": [TEAM[topic] for topic in topics], "topic": topics})


@pytest.fixture(scope="module")
def router(tiny_model):
    table = rows()
    return MPDClassifier(model=tiny_model(), hierarchy=True).fit(table.text, table[["team", "topic"]])


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(0, 9999), st.floats(0.1, 0.95))
def test_each_level_takes_its_likeliest_branch_and_an_unsure_class_gives_way_to_its_parent(seed, threshold):
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(5), 1).astype(np.float32)
    total = {node: 0.0 for path in PATHS for node in prefixes(path)}
    for path, probability in zip(PATHS, probabilities[0].tolist(), strict=True):
        total |= {node: total[node] + probability for node in prefixes(path)}
    walked = []
    while not walked or walked[-1] not in PATHS:
        walked.append(max((node for node in total if prefixes(node)[:-1] == walked), key=total.get))
    scores = Scores(LabelSpace(PATHS, hierarchy=True), probabilities, probabilities, np.zeros(1, bool))
    assert scores.labels() == walked[-1:]
    sure = [node for node in walked if total[node] >= threshold]
    [record] = scores.records(threshold)
    assert record["label"] == (sure[-1] if sure else None)
    assert record["confidence"] == pytest.approx(total[(sure or walked)[-1]], abs=1e-6)


def test_the_discount_for_strange_texts_favours_no_large_branch():
    space = LabelSpace(PATHS, hierarchy=True)
    assert space.stray_probabilities == pytest.approx([1 / 12, 1 / 12, 1 / 6, 1 / 3, 1 / 3])
    before = np.random.default_rng(0).dirichlet(np.ones(5), 200).astype(np.float32)
    profile = TrainingProfile(np.zeros((1, 1)), np.arange(100.0))
    after = profile.discounted(before, np.full(200, 1e6), space.stray_probabilities)
    assert space.labels(after) == space.labels(before)
    assert (space.confidence(after) < space.confidence(before)).all()


def test_a_path_that_is_typed_without_spaces_is_no_new_class():
    space = LabelSpace([*PATHS, "pay > >50K"], hierarchy=True)
    assert space.match(["A>y", "b >x> 1", "pay > >50K", "p>q"]) == ["a > y", "b > x > 1", "pay > >50K", "p>q"]


def prefixes(path):
    return [" > ".join(path.split(" > ")[:depth]) for depth in range(1, path.count(">") + 2)]


def test_python_takes_a_table_tuples_or_paths(router):
    assert router.classes_.tolist() == ["news > sport", "news > weather", "shop > food"]
    test = rows(20, 5)
    forms = (
        test[["team", "topic"]],
        list(zip(test.team, test.topic, strict=True)),
        test.team + " > " + test.topic,
    )
    assert min(router.score(test.text, labels) for labels in forms) > 0.9
    test["topic"] = test.topic.replace({"sport": "weather", "weather": "sport"})
    top, leaves = router.evaluate(test.text, test[["team", "topic"]])["levels"]
    assert (top["classes"], leaves["classes"]) == (2, 3)
    assert top["accuracy"] > 0.9 and leaves["accuracy"] < 0.4
    assert [level["level"] for level in router.check()["levels"]] == [1, 2]


def test_the_commands_answer_with_the_parent(mpd, tiny_model):
    rows().to_csv("tickets.csv", index=False)
    levels = "--label-column", "team", "--label-column", "topic"
    mpd("train", "tickets.csv", *levels, "--hierarchy", "--model", tiny_model(), "--out", "m")
    rng, words = random.Random(0), tiny.TOPICS["sport"] + tiny.TOPICS["weather"]
    mixed = pd.DataFrame({"text": [" ".join(rng.sample(words, 8)) for _ in range(40)]})
    mixed.assign(team="News", topic="sport").to_csv("mixed.csv", index=False)
    found = json.loads(mpd("eval", "m", "mixed.csv", *levels, "--threshold", 0.6, "--json", "--report"))
    assert found["answered_with_parent"] > 0.1 and found["parent_accuracy"] == 1
    assert "only a parent class" in Path("report.html").read_text()
    mpd("score", "m", "mixed.csv", "--threshold", 0.6, "--out", "scored.csv")
    scored = pd.read_csv("scored.csv")
    assert (scored.prediction == "news").mean() == found["answered_with_parent"]
    rows(2, 9).assign(topic="other").to_csv("more.csv", index=False)
    mpd("add", "m", "more.csv", *levels, "--out", "m2")
    assert "shop > other" in MPDClassifier.load("m2").classes_


def test_a_promise_counts_the_answers_that_name_a_parent():
    """The full answers are all right at any threshold, but below 0.8 the wrong parent is named."""
    space = LabelSpace(["a > x", "a > y", "b > z"], hierarchy=True)
    sure = [[top, 1 - top, 0] for top in np.linspace(0.5, 1, 400)]
    probabilities = np.array(sure + [[0.4, 0.4, 0.2]] * 100, np.float32)
    labels, scores = (
        ["a > x"] * 400 + ["b > z"] * 100,
        Scores(space, probabilities, probabilities, np.zeros(500, bool)),
    )
    assert 0.8 < _threshold(labels, scores, np.ones(500, bool), 0.95, 0.95) < 0.81


def test_a_log_refuses_a_hierarchy():
    with pytest.raises(MPDError, match="plain classes"):
        MPDClassifier(hierarchy=True).distill(["soup"], answers=["shop > food"])


def test_bad_levels_are_refused(tiny_model):
    model = MPDClassifier(model=tiny_model(), hierarchy=True)
    with pytest.raises(MPDError, match="index 1: a level of the label is empty"):
        model.fit(["soup", "goal"], [("shop", "food"), (None, "sport")])
    with pytest.raises(MPDError, match="two levels or more"):
        model.fit(["soup", "goal"], ["shop", "news"])
    assert model.fit(["soup", "goal"], [("shop", None), (7, 1.0)]).classes_.tolist() == ["7 > 1", "shop"]
