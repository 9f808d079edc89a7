"""A class's threshold and ordered grades decide the label alike in Python, the commands and the servers."""

import json
import pickle
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from mpd import MPDClassifier, MPDError, Task
from mpd.cli import main
from mpd.serving.client import Client
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import as_toml, load_task
from tests import tiny
from tests.serving_support import classify, in_process
from tests.stored_folders import joined

GRADES = ["weather", "food", "sport"]


def muddled(count, seed):
    """Rows whose texts have words of every topic, and more of their own."""
    rng, every = random.Random(seed), [word for words in tiny.TOPICS.values() for word in words]
    labels = rng.choices(GRADES, k=count)
    return [" ".join(rng.choices(every + tiny.TOPICS[label] * 3, k=9)) for label in labels], labels


@pytest.fixture(scope="module")
def plain(tiny_folder):
    return MPDClassifier.load(tiny_folder)


@pytest.fixture(scope="module")
def careful(plain):
    return plain.calibrate(*muddled(300, 1), min_recall={"Sport": 0.95})


@pytest.fixture(scope="module")
def graded(tiny_model):
    return MPDClassifier(Task(ordered=GRADES), tiny_model(), device="cpu").fit(*muddled(45, 2))


@pytest.fixture(scope="module", params=["careful", "graded", "cascade"])
def case(request, tmp_path_factory):
    """A folder, some texts, and their labels worked out by hand, which are not all the likeliest."""
    folder, texts = tmp_path_factory.mktemp("decisions") / "m", muddled(60, 3)[0]
    if request.param == "cascade":
        first, last = (
            load_classifier(request.getfixturevalue("tiny_folder")),
            request.getfixturevalue("graded")._model,
        )
        last = last.map_stages(lambda stage: replace(stage, head=replace(stage.head, space=first.space)))
        save_classifier(joined(first, 0.9, last), folder, keep_examples=False)
        classifier = MPDClassifier.load(folder).calibrate(*muddled(300, 1), min_recall={"sport": 0.95})
        folder = folder.with_name("calibrated") / "m"
        folder.parent.mkdir()
    else:
        classifier = request.getfixturevalue(request.param)
    classifier.save(folder)
    food, sport, weather = (probabilities := classifier.predict_proba(texts)).T
    if request.param == "graded":
        expected = np.array(GRADES)[1 * (weather < 0.35) + (sport > 0.35)]
    else:
        others = np.where(food >= weather, "food", "weather")
        expected = np.where(sport >= classifier.class_thresholds_["sport"], "sport", others)
    assert (expected != classifier.classes_[probabilities.argmax(axis=1)]).any()
    return folder, texts, expected.tolist()


def test_python_and_the_commands_decide_alike(case, mpd):
    folder, texts, expected = case
    loaded = MPDClassifier.load(folder)
    assert (
        loaded.predict(texts).tolist()
        == expected
        == pickle.loads(pickle.dumps(loaded)).predict(texts).tolist()
    )
    records = json.loads(mpd("predict", folder, *texts, "--json"))
    assert [one["label"] for one in records] == expected
    assert all(one["confidence"] == one["probabilities"][one["label"]] for one in records)
    moved = next(
        row for row, one in enumerate(records) if one["confidence"] < max(one["probabilities"].values())
    )
    [explained] = loaded.explain([texts[moved]])
    assert (
        {span["label"] for span in explained["spans"]}
        == {expected[moved]}
        != {explained["runner_up"]["label"]}
    )
    tiny.write_rows("rows.jsonl", texts, expected)
    mpd("score", folder, "rows.jsonl", "--out", "out.parquet")
    assert pq.read_table("out.parquet")["prediction"].to_pylist() == expected
    assert json.loads(mpd("eval", folder, "rows.jsonl", "--json"))["accuracy"] == 1
    assert json.loads(mpd("compare", folder, folder, "rows.jsonl", "--json"))["new"]["accuracy"] == 1


@pytest.mark.slow
def test_the_server_its_metrics_and_its_client_decide_alike(case, mpd):
    folder, texts, expected = case
    with in_process({"m": folder}) as server:
        results = classify(server, texts, explain=True).json()["results"]
        assert [one["label"] for one in results] == [one["spans"][0]["label"] for one in results] == expected
        assert server.metric("mpd_class_texts_total", label="sport") == expected.count("sport")
        assert Client(str(server.http.base_url), "m").predict(texts) == expected
        served = server.http.get("/v2/models/m/config").json()["parameters"]
    mpd("triton", folder, "--out", "repository")
    [name] = {"grades", "class_thresholds"} & set(served)
    assert json.dumps(served[name]["string_value"]) in Path("repository/m/config.pbtxt").read_text()


@pytest.mark.slow
def test_ray_decides_and_estimates_as_one_machine_does(careful, mpd, capsys, monkeypatch):
    monkeypatch.setenv("RAY_worker_niceness", "0")
    careful.save("m")
    texts, labels = muddled(200, 3)
    tiny.write_rows("rows.jsonl", [*texts, ""], [*labels, "food"])
    summaries = []
    for engine in (
        ["--out", "one.parquet"],
        ["--out", "many", "--engine", "ray", "--workers", "1", "--threads", "1"],
    ):
        assert main(["score", "m", "rows.jsonl", *engine]) == 0
        summaries.append(capsys.readouterr().err.partition("Estimated true shares")[2])
    assert summaries[0] and summaries[0] == summaries[1]
    assert pq.read_table("many")["prediction"].to_pylist() == [*careful.predict(texts), None]


@pytest.mark.slow
def test_calibrate_promises_a_recall_and_score_estimates_shares(mpd, tiny_folder, careful, capsys):
    tiny.write_rows("some.jsonl", *muddled(300, 1))
    printed = mpd("calibrate", tiny_folder, "some.jsonl", "--min-recall", "sport=0.95", "--out", "m")
    assert "the recall of sport is at least 95%" in printed
    assert (
        MPDClassifier.load("m").class_thresholds_ == careful.class_thresholds_ and careful.threshold_ is None
    )
    texts, labels = muddled(600, 4)
    tiny.write_rows("new.jsonl", texts, labels)
    found = json.loads(mpd("eval", "m", "new.jsonl", "--json", "--threshold", 0.99, "--report"))
    assert found["answered"] < 1 and found["classes"][1]["recall"] >= 0.95
    assert f"threshold {careful.class_thresholds_['sport']}" in Path("report.html").read_text()
    assert "average precision" in mpd("eval", "m", "new.jsonl")
    assert main(["score", "m", "new.jsonl", "--out", "out.csv"]) == 0
    sport = careful.class_shares(texts)[1]
    assert sport["interval"][0] < labels.count("sport") / 600 < sport["interval"][1]
    assert f"{sport['share']:.1%}, likely from" in capsys.readouterr().err


def test_promises_add_up_and_outlast_changes(careful):
    more = careful.calibrate(accuracy=0.45, min_precision={"food": 0.55})
    assert list(more.class_thresholds_) == ["sport", "food"] and more.threshold_
    with pytest.raises(MPDError, match="'sport' has a threshold, so it can't be removed or merged"):
        more.add_examples(rename={"weather": "sport"})
    with pytest.raises(MPDError, match="threshold for 'sport', 'food' would not hold"):
        more.add_examples(["yes no"], ["other"])
    before = more.class_thresholds_["sport"]
    more.add_examples(*muddled(20, 5), rename={"sport": "athletics"})
    assert (
        list(more.class_thresholds_) == ["athletics", "food"]
        and more.class_thresholds_["athletics"] != before
    )
    assert (more.predict(muddled(300, 1)[0]) == "athletics")[
        np.array(muddled(300, 1)[1]) == "sport"
    ].mean() > 0.95
    assert more.add_examples(remove=["food"], drop_limits=True).class_thresholds_ == {}


@pytest.mark.slow
def test_a_student_keeps_the_recall_and_the_grades(graded, tiny_model):
    texts, labels = muddled(300, 1)
    teacher = graded.calibrate(texts, labels, min_recall={"sport": 0.9})
    student = teacher.distill(muddled(300, 6)[0], tiny_model("sentence"), epochs=0)
    found = student.evaluate(texts, labels)
    assert student.class_thresholds_["sport"] != teacher.class_thresholds_["sport"]
    assert found["classes"][1]["recall"] > 0.9 and "mean_absolute_error" in found


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--min-recall", "sport"], "takes CLASS=SHARE"),
        (["--min-recall", "sport=90"], "above 0 and below 1"),
        (["--min-precision", "golf=0.9"], "no class 'golf'"),
        (["--min-recall", "sport=0.8", "--min-recall", "Sport=0.9"], "given twice"),
        (["train.jsonl", "--min-recall", "sport=0.9"], "All of these texts are training rows"),
        (["test.jsonl", "--min-recall", "sport=0.99"], "texts of that class. It takes at least 299"),
        (["--min-recall", "sport=0.5"], "Give a file of labelled rows"),
    ],
)
def test_what_cannot_be_promised_of_a_class_is_refused(mpd, tiny_folder, flags, message):
    assert message in mpd("calibrate", tiny_folder, *flags, "--out", "m", fails=True)
    assert not Path("m").exists()


def test_the_median_has_the_least_expected_distance_but_favours_the_ends():
    space = LabelSpace.of("single", list("abcde"), grades=list("daceb"))
    probabilities = np.random.default_rng(0).dirichlet(np.ones(5), 2000).astype(np.float32)
    distances = np.array([space.distances([label] * 5, space.classes) for label in space.classes])
    best, chosen = (probabilities @ distances).argmin(axis=1), space.decide(probabilities)
    middling = probabilities[:, [3, 1]].max(axis=1) < 0.35
    assert (chosen == best)[middling].all() and distances[chosen, best].max() == 1
    assert (chosen == 3).sum() > 1.5 * (best == 3).sum() and (chosen == 1).sum() > 1.5 * (best == 1).sum()
    assert 2 not in space.decide(probabilities, [(2, 1.0)])


def test_grades_are_measured_by_distance(mpd, tiny_model, tiny_folder):
    numbers = {"weather": 2, "food": 10, "sport": 30}
    for name, (texts, labels) in ("train", muddled(45, 2)), ("test", muddled(60, 3)):
        tiny.write_rows(f"{name}.jsonl", texts, [numbers[label] for label in labels])
    printed = mpd("train", "train.jsonl", "--model", tiny_model(), "--ordered", "2,10,30,40", "--out", "m")
    assert "4 grades from 2 to 40" in printed and "grades on average" in printed
    assert "Expected error" in mpd("check", "m")
    ranks = np.searchsorted(
        [2, 10, 30, 40], [MPDClassifier.load("m").predict(texts), [*map(numbers.get, labels)]]
    )
    error = np.abs(ranks[0] - ranks[1]).mean()
    assert json.loads(mpd("eval", "m", "test.jsonl", "--json", "--report"))["mean_absolute_error"] == error
    assert f"off by <b>{error:.2f}</b> grades" in Path("report.html").read_text()
    mpd("train", "train.jsonl", "--model", tiny_model(), "--out", "unordered")
    found = json.loads(mpd("compare", "unordered", "m", "test.jsonl", "--json"))
    assert found["error_difference"] == pytest.approx(error - found["old"]["mean_absolute_error"])
    assert "by distance" in mpd("compare", "unordered", "m", "test.jsonl")
    assert "30 is not among the ordered grades" in mpd(
        "train", "train.jsonl", "--ordered", "2,10", "--out", "x", fails=True
    )


def test_grades_keep_their_order_through_changes(graded, tmp_path):
    changed = graded._copy_with(graded._model)
    with pytest.raises(MPDError, match="'golf' is not among the ordered grades"):
        changed.add_examples(["yes no"], ["golf"])
    with pytest.raises(MPDError, match="Only neighbouring grades"):
        changed.add_examples(rename={"weather": "sport"})
    changed.add_examples(*muddled(6, 5), rename={"sport": "athletics"}).save(tmp_path / "m")
    assert MPDClassifier.load(tmp_path / "m").task.ordered == ("weather", "food", "athletics")
    assert changed.add_examples(rename={"weather": "food"})._model.space.grades == ("food", "athletics")


def test_a_task_checks_its_grades_and_keeps_them_in_its_file(tmp_path):
    (tmp_path / "task.toml").write_text(as_toml(task := Task(ordered=[1, 2, 3])))
    assert load_task(tmp_path / "task.toml") == task
    for ordered in "a,b", ["a"], ["a", "b", "A"], {"a", "b"}, 3, [["a"], ["b"]]:
        with pytest.raises(MPDError, match="ordered"):
            Task(ordered=ordered)
    with pytest.raises(MPDError, match="Choose one"):
        Task(ordered=[1, 2], regression=True)
    with pytest.raises(MPDError, match="exactly one label"):
        MPDClassifier(Task(ordered=["a", "b"])).fit(["x", "y"], [["a"], ["a", "b"]])
