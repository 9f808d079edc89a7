"""The promises of calibrate and distill, on traffic with repeats and near copies, and after a change."""

import random
import string
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks.copies import Population, failures
from mpd import MPDError
from mpd.dataset import Dataset
from mpd.evaluation.copies import Sample
from mpd.evaluation.labelled import evaluate_model
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.calibration import calibrate
from mpd.training.checking import check
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cascade import Trials
from mpd.training.distillation.distill import distill
from mpd.training.distillation.pool import label_pool, split_rows
from mpd.training.distillation.teacher import ModelTeacher
from mpd.training.editing import add_examples
from mpd.training.precision import change_precision
from mpd.training.settings import Runtime, Settings
from mpd.training.train import train
from tests import tiny
from tests.stored_folders import joined, with_stage
from tests.training.test_calibration import rows
from tests.training.test_distillation import agreement

pytestmark = pytest.mark.slow

TOPIC_WORDS = [word for words in tiny.TOPICS.values() for word in words]


def muddled(count, seed):
    """Texts about every topic at once, on which a student often differs from its teacher."""
    rng = random.Random(seed)
    return [" ".join(rng.choices(TOPIC_WORDS, k=8)) for _ in range(count)]


def with_tickets(texts, copies=8):
    return [f"{text} #{copies * row + copy}" for row, text in enumerate(texts) for copy in range(copies)]


@pytest.fixture(scope="module")
def teacher(tiny_folder):
    return load_classifier(tiny_folder, "cpu")


@pytest.fixture(scope="module")
def settings(tiny_model):
    return Settings(model=tiny_model("sentence"), device="cpu")


@pytest.fixture(scope="module")
def frozen(tiny_model):
    """Options for a student that is quick to train."""
    return DistillOptions(tiny_model("sentence"), epochs=0, device="cpu")


@pytest.fixture(scope="module")
def careful(teacher):
    return calibrate(teacher, Dataset(*rows(150, 1)), 0.8, 0.99)[0]


@pytest.mark.parametrize("traffic", ["zipf", "copies"])
def test_each_promise_fails_in_at_most_one_draw_of_twenty(traffic):
    rng, size = np.random.default_rng(0), 4000
    texts = [" ".join(map("".join, rng.choice(list(string.ascii_lowercase), (5, 3)))) for _ in range(size)]
    confidences, margins, luck = rng.uniform(0.3, 1, size), rng.uniform(0, 1, size), rng.random(size)

    def student(learnt):
        misses = luck < 0.7 * (1 - margins)
        misses[learnt] &= luck[learnt] < 0.05  # it remembers most of what it has learnt
        return Trials(margins[None].astype(np.float32), misses[None])

    population = Population(texts, confidences, rng.random(size) < confidences, student)
    found = {(row["command"], row["method"]): row for row in failures(population, traffic, 0.8, 1000)}
    for command in "calibrate", "distill":
        # 16 is the top of the 95% interval for a rate of 5% in 200 draws.
        assert found[command, "mpd"]["failures"] <= 16 and found[command, "mpd"]["answered"] > 0.15
    assert max(row["failures"] for row in found.values()) > 20  # the baseline breaks its promise


def test_a_split_costs_nothing_without_copies_and_keeps_copies_on_one_side():
    texts = muddled(400, 0)
    split = split_rows(Sample.of(texts, np.zeros(400, bool)), np.zeros(400, bool), 10_000, 0)
    assert np.array_equal(split.test, split.traffic)
    assert list(map(len, (split.train, split.validation, split.test))) == [260, 40, 100]
    copies, none = with_tickets(texts), np.zeros(3200, bool)
    split = split_rows(Sample.of(copies, none), none, 10_000, 0)
    train, validation, test = (set(part // 8) for part in (split.train, split.validation, split.test))
    assert len(test) == 100 and not (train & test or train & validation or validation & test)
    assert len(split.traffic) == 800 and not set(split.traffic) & set(split.train)


def test_calibration_counts_every_repeat_of_a_message(teacher):
    texts, labels = tiny.examples(100, seed=1)
    surest = texts[teacher.score(texts).confidence.argmax()]
    wrong = next(label for label in tiny.TOPICS if label != labels[texts.index(surest)])
    calibrate(teacher, Dataset([*texts, surest], [*labels, wrong]), 0.8)
    with pytest.raises(MPDError, match="wrong too often"):
        calibrate(teacher, Dataset(texts + [surest] * 150, labels + [wrong] * 150), 0.8)


def test_near_copies_are_no_further_evidence(teacher):
    texts, labels = tiny.examples(4, seed=1)
    with pytest.raises(MPDError, match=r"240 rows \(\d+ without repeats.* 29 labelled rows with different"):
        calibrate(teacher, Dataset(with_tickets(texts, 20), np.repeat(labels, 20).tolist()), 0.9)


def test_near_copies_among_the_training_rows_do_not_vouch_for_each_other(settings):
    texts = muddled(60, 0)
    labels = random.Random(0).choices(list(tiny.TOPICS), k=60)  # so nothing can be learnt
    trained = train(Dataset(with_tickets(texts, 5), np.repeat(labels, 5).tolist()), settings)
    found = check(trained)
    assert found["rows"] == 60 and found["interval"][0] < 1 / 3 and found["accuracy"] < 0.6
    with pytest.raises(MPDError, match="wrong too often"):
        calibrate(trained, None, accuracy=0.7)


def test_the_printed_agreement_holds_on_a_pool_with_a_frequent_message(teacher, frozen):
    texts = muddled(300, 1)
    student = distill(teacher, texts, frozen).model
    found, expected = (one.score(texts).labels() for one in (student, teacher))
    missed = next(text for text, a, b in zip(texts, found, expected, strict=True) if a != b)
    pool = texts + [missed] * 300
    assert label_pool(ModelTeacher(teacher), pool, frozen).traffic.texts.count(missed) > 50
    student = distill(teacher, pool, frozen).model
    assert student.first.choices["agreement"] < agreement(student, teacher, pool) + 0.1
    cascade = distill(teacher, pool, replace(frozen, agreement=0.9)).model
    assert agreement(cascade, teacher, pool) >= 0.9


def test_a_cascade_from_near_copies_agrees_on_new_messages(teacher, frozen):
    texts = with_tickets(muddled(200, 2), 4)
    pool = label_pool(ModelTeacher(teacher), texts, frozen)
    learnt, tested = ({text.split(" #")[0] for text in part.texts} for part in (pool.train, pool.test))
    assert len(tested) == len(pool.test) == 50 and not learnt & tested
    cascade = distill(teacher, texts, replace(frozen, agreement=0.85)).model
    assert agreement(cascade, teacher, with_tickets(muddled(300, 3), 1)) >= 0.85


def test_texts_that_taught_the_teacher_do_not_test_its_student(settings, frozen, monkeypatch):
    monkeypatch.setattr("mpd.training.train.POOL_ROWS", 100)
    texts = muddled(300, 4)
    teacher = train(Dataset(*tiny.examples()), settings, unlabelled=texts)
    pool = label_pool(ModelTeacher(teacher), texts, frozen)
    assert len(pool.test) == 75 and not set(pool.test.texts) & set(teacher.first.pool.texts)

    tested = label_pool(ModelTeacher(teacher), teacher.first.pool.texts, frozen).test
    others = [text for text in teacher.first.pool.texts if text not in tested.texts]
    blind = train(Dataset(*tiny.examples()), settings, unlabelled=others).score(tested.texts)
    np.testing.assert_allclose(tested.probabilities, blind.probabilities, atol=0.01)
    with pytest.raises(MPDError, match="Only 0 of these texts can test a student"):
        distill(teacher.without_rows(), teacher.first.pool.texts, frozen)


def test_a_student_and_a_folder_with_no_rows_know_their_training_texts(teacher, frozen, tmp_path):
    texts, labels = tiny.examples(60, seed=5)
    save_classifier(distill(teacher, texts, frozen).model, tmp_path / "student")
    save_classifier(teacher, tmp_path / "bare", keep_examples=False)
    for folder in "student", "bare":
        with pytest.raises(MPDError, match="All of these texts are training rows"):
            calibrate(load_classifier(tmp_path / folder), Dataset(*tiny.examples()), 0.6)
    assert calibrate(load_classifier(tmp_path / "student"), Dataset(texts, labels), 0.6)[1][
        "rows"
    ] < 0.4 * len(texts)


@pytest.mark.parametrize("change", ["add", "distill", "precision"])
def test_a_change_proves_the_threshold_again(careful, frozen, change):
    new = {
        "add": lambda: add_examples(careful, Dataset(*tiny.examples(3, seed=7)), rename={"food": "meals"}),
        "distill": lambda: distill(careful, rows(60, 8)[0] + careful.calibration.texts, frozen).model,
        "precision": lambda: change_precision(careful, Runtime("cpu", precision="fp32")),
    }[change]()
    assert new.limits.promise == careful.limits.promise and new.limits.max_novelty == 0.99
    assert new.calibration.texts == careful.calibration.texts
    texts, labels = rows(200, 2)
    labels = ["meals" if change == "add" and label == "food" else label for label in labels]
    found = evaluate_model(new, Dataset(texts, labels)).metrics
    assert found["threshold"] and found["answered_accuracy"] >= 0.8


def test_a_threshold_that_cannot_be_proved_again_is_never_lost_unasked(careful, teacher, frozen):
    known = careful.calibration
    for arguments, cause in (
        ({"rows": Dataset(["It was great"], ["music"])}, "other classes"),
        ({"rows": Dataset(), "remove": ["food"]}, "other classes"),
        ({"rows": known.take([0])}, "new rows are calibration rows"),
    ):
        with pytest.raises(MPDError, match=f"{cause}.*--drop-limits"):
            add_examples(careful, **arguments)
    by_training_rows, texts = calibrate(teacher, None, accuracy=0.6)[0], muddled(100, 5)
    with pytest.raises(MPDError, match=r"training rows proved it.*--drop-limits"):
        distill(by_training_rows, texts, frozen)
    student = distill(by_training_rows, texts, replace(frozen, drop_limits=True)).model
    assert student.limits.threshold is None and student.limits.promise is None
    with pytest.raises(MPDError, match="rows that proved it are not here"):
        change_precision(careful.without_rows(), Runtime("cpu", precision="fp32"))


def test_the_commands_keep_limits_and_promises_until_told(mpd, careful, teacher, frozen):
    save_classifier(careful, Path("careful"))
    tiny.write_rows("more.jsonl", *tiny.examples(2, seed=7))
    mpd("add", "careful", "more.jsonl", "--out", "more")
    assert load_classifier("more").limits.promise == careful.limits.promise
    assert "--drop-limits" in mpd("add", "careful", "--remove", "food", "--out", "less", fails=True)
    mpd("add", "careful", "--remove", "food", "--drop-limits", "--out", "less")
    assert load_classifier("less").limits.threshold is None

    cascade = joined(distill(teacher, muddled(100, 5), frozen).model, 0.5, teacher)
    promised = with_stage(cascade, choices={"promised_agreement": 0.8})
    save_classifier(promised, Path("fast"))
    flags = "export", "fast", "--precision", "fp32", "--out", "exact"
    assert "agreement of 0.8 was proved at its present precision" in mpd(*flags, fails=True)
    mpd(*flags, "--drop-limits")
    assert "promised_agreement" not in load_classifier("exact").first.choices
