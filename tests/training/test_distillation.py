"""Students and cascades, from tiny teachers."""

import logging
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from mpd import MPDClassifier, MPDError, Task
from mpd.dataset import Dataset
from mpd.export.cache import cache_folder
from mpd.prompts.preparation import Preparation
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import LabelSpace
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.distill import distill
from mpd.training.distillation.frozen import pick_model
from mpd.training.distillation.pool import label_pool
from mpd.training.distillation.stages import needs_static_stage
from mpd.training.distillation.teacher import ModelTeacher, Teacher
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.stored_folders import joined, with_embedder, with_stage

pytestmark = pytest.mark.slow

POOL = tiny.examples(60, seed=5)[0]
NEW, NEW_LABELS = tiny.examples(20, seed=9)


@pytest.fixture(scope="module")
def teacher(tiny_folder):
    return load_classifier(tiny_folder, "cpu")


@pytest.fixture(scope="module")
def quick(tiny_model):
    """Options that tune nothing."""
    return DistillOptions("static", epochs=0, start_from=[tiny_model("sentence")], device="cpu")


def agreement(first, second, texts):
    found, expected = (one.score(texts).labels() for one in (first, second))
    return np.mean([a == b for a, b in zip(found, expected, strict=True)])


@pytest.mark.parametrize("kind", ["sentence", "bert"])
def test_tuning_brings_a_student_closer_to_its_teacher(
    mpd, tiny_folder, tiny_model, teacher, monkeypatch, kind
):
    monkeypatch.setattr("mpd.training.distillation.tuned.NARROW_RATE", 1e-4)  # a random model needs more
    tiny.write_rows("pool.jsonl", *(rows := mixed(80, 3)))  # harder than texts about one topic
    errors, expected = [], with_stage(teacher, discounts_novel=False).score(rows[0]).probabilities
    for epochs in 0, 8:
        flags = "--model", tiny_model(kind), "--epochs", epochs, "--device", "cpu", "--precision", "fp32"
        assert "Agreement" in mpd("distill", tiny_folder, "pool.jsonl", *flags, "--out", epochs)
        errors.append(np.abs(MPDClassifier.load(str(epochs)).predict_proba(rows[0]) - expected).mean())
    student = load_classifier("8")
    assert errors[1] < errors[0] and student.first.choices["agreement"] > 0.7
    assert len(student.first.task.templates) == (kind == "bert")
    mpd("export", "8", "--precision", "int8", "--out", "small")
    assert agreement(load_classifier("small"), student, NEW) > 0.9


def test_tuning_that_does_harm_is_undone(teacher, quick, tiny_model, monkeypatch):
    monkeypatch.setattr("mpd.training.distillation.tuned.NARROW_RATE", 3e-3)
    options = replace(quick, model=tiny_model("sentence"), precision="fp32", seed=5)
    frozen, tuned = (distill(teacher, POOL, replace(options, epochs=count)).model for count in (0, 1))
    assert np.array_equal(tuned.score(NEW).fused, frozen.score(NEW).fused)


def test_a_static_student_is_an_ordinary_folder_that_ignores_the_batch(mpd, tiny_folder, tiny_model, teacher):
    flags = "--model", "static", "--start-from", tiny_model("sentence"), "--epochs", 0
    mpd("distill", tiny_folder, "test.jsonl", *flags, "--out", "m")
    student, texts = load_classifier("m"), [*NEW, "rain " * 900, "猫", "\u200b"]
    assert student.first.embedder.first.encoder.spec.depth == 0 and agreement(student, teacher, NEW) > 0.85
    alone = np.concatenate([student.score([text]).probabilities for text in texts])
    assert np.array_equal(student.score(texts[::-1]).probabilities[::-1], alone)
    familiar, strange = (student.score(one, novelty=True).novelty for one in (NEW, ["It was great 1 2 3"]))
    assert strange[0] > 0.95 and 0.2 < familiar.mean() < 0.8
    assert not any(text.encode() in path.read_bytes() for path in Path("m").rglob("*.json") for text in POOL)


def test_the_reported_agreement_is_that_on_rows_which_taught_nothing(teacher, quick):
    texts = [*POOL, *POOL[:50], *teacher.first.examples.texts]
    pool = label_pool(ModelTeacher(teacher), texts, replace(quick, teacher_rows=100))
    parts = pool.train.texts, pool.validation.texts, pool.test.texts, pool.unread
    used = [text for part in parts for text in part]
    assert len(used) == len(set(used)) > 0.9 * len({*POOL, *teacher.first.examples.texts})
    assert set(teacher.first.examples.texts) <= set(pool.train.texts)
    assert len({*used, *pool.traffic.texts} - {*pool.unread, *teacher.first.examples.texts}) <= 100
    student = distill(teacher, texts, replace(quick, teacher_rows=100)).model
    assert student.first.choices["held_out_rows"] == len(pool.test) == 25
    assert student.first.choices["agreement"] == pytest.approx(
        min(agreement(student, teacher, rows.texts) for rows in pool.tests)
    )


def test_a_cascade_keeps_its_promise_and_can_teach_again(mpd, tiny_folder, tiny_model, teacher, quick):
    tiny.write_rows("pool.jsonl", *tiny.examples(200, seed=6))
    flags = "--start-from", tiny_model("sentence"), "--epochs", 0, "--agreement", 0.97
    printed = mpd("distill", tiny_folder, "pool.jsonl", *flags, "--out", "m")
    assert "held-out texts" in printed and " @ " in printed and "a random sample" in printed
    cascade = load_classifier("m")
    assert agreement(cascade, teacher, tiny.examples(200, seed=8)[0]) >= 0.97
    assert len(cascade.stages) > 1 and cascade.stages[-1].task == teacher.first.task
    assert cascade.first.choices["times_as_fast"] > 1 and all(
        stage.examples is None for stage in cascade.stages
    )

    student = distill(teacher, POOL, quick).model
    again = distill(joined(student, 0.5, teacher), POOL, quick).model
    assert np.array_equal(again.score(NEW).fused, student.score(NEW).fused)


def test_a_second_run_trains_nothing_and_a_damaged_student_is_trained_again(teacher, quick, caplog):
    options = replace(quick, seed=11)
    first = distill(teacher, POOL, options).model.score(NEW).fused
    caplog.clear()
    with caplog.at_level(logging.INFO, "mpd"):
        distill(teacher, POOL, replace(options, agreement=0.8))
    assert caplog.text.count("kept from an earlier run") == 2 and "Labelling" not in caplog.text
    for path in cache_folder().glob("students/*/student/head.safetensors"):
        path.write_bytes(b"")
    assert np.array_equal(distill(teacher, POOL, options).model.score(NEW).fused, first)


def test_with_no_model_the_one_that_follows_the_teacher_best_is_picked(teacher, quick, tiny_model, tmp_path):
    narrow = str(tiny.write_model("sentence", tmp_path / "narrow", width=4, depth=1))
    options = replace(quick, model="auto", start_from=[narrow, tiny_model()], precision="fp32")
    pool, models = label_pool(ModelTeacher(teacher), POOL, options), list(options.start_from)
    assert pick_model(ModelTeacher(teacher), models, pool, options) == tiny_model()


def test_a_student_that_saves_little_gets_a_static_stage_in_front(teacher, quick, tiny_model, tmp_path):
    def stages(model):
        student = distill(teacher, texts, replace(quick, model="auto", start_from=[model])).model
        tests = label_pool(ModelTeacher(teacher), texts, quick).tests
        found = min(agreement(student, teacher, rows.texts) for rows in tests)
        assert student.first.choices["agreement"] == pytest.approx(found, abs=1e-4)
        return [stage.embedder.first.encoder.spec.depth for stage in student.stages]

    texts = [*POOL, *mixed(60, 3)[0]]
    assert stages(tiny_model("sentence")) == [0, 3]
    assert stages(str(tiny.write_model("sentence", tmp_path / "narrow", width=16, depth=1))) == [1]


def paired(count, seed):
    """Pairs whose label is the topic of their second text."""
    texts, labels = tiny.examples(count, seed)
    return [("It was great", text) for text in texts], labels


def mixed(count, seed):
    """Texts about two topics, and the topics."""
    (first, a), (second, b) = tiny.examples(count, seed), tiny.examples(count, seed + 1)
    order = np.random.default_rng(seed).permutation(len(a))
    rows = [(f"{first[i]} {second[j]}", sorted({a[i], b[j]})) for i, j in enumerate(order)]
    return [text for text, _ in rows], [labels for _, labels in rows]


def graded(count, seed):
    """Texts whose label is how many of their eight words are about sport."""
    rng, sport, food = random.Random(seed), tiny.TOPICS["sport"], tiny.TOPICS["food"]
    labels = [index % 9 for index in range(3 * count)]
    words = [rng.choices(sport, k=k) + rng.choices(food, k=8 - k) for k in labels]
    return [" ".join(rng.sample(row, 8)) for row in words], labels


@pytest.mark.parametrize("kind", ["pairs", "multi", "regression"])
def test_every_kind_of_task_can_be_taught(tiny_model, quick, kind):
    rows = {"pairs": paired, "multi": mixed, "regression": graded}[kind]
    settings = Settings(Task(regression=kind == "regression"), tiny_model("sentence"), device="cpu")
    teacher, texts, new = train(Dataset(*rows(15, 0)), settings), rows(50, 2)[0], rows(20, 4)[0]
    expected = teacher.score(new).probabilities
    blind = np.abs(expected - expected.mean(axis=0)).mean()
    for options in replace(quick, model="auto", epochs=1), replace(quick, epochs=1):
        student = distill(teacher, texts, options).model
        error = np.abs(student.score(new).probabilities - expected).mean()
        assert error < 0.6 * blind
    if kind == "regression":
        assert student.first.choices["mean_difference"] < 1
        with pytest.raises(MPDError, match="never agree exactly"):
            distill(teacher, texts, replace(quick, agreement=0.8))
    else:
        cascade = distill(teacher, texts, replace(quick, agreement=0.8)).model
        assert agreement(cascade, teacher, new) >= 0.8


def test_a_student_prepares_texts_as_its_teacher_does_and_needs_no_text_of_every_class(teacher, quick):
    reader = teacher.first.embedder.first
    stripping = replace(reader, preparation=Preparation(True, reader.preparation.full_stops, ["html"]))
    bare = with_embedder(teacher.without_rows(), readers=[stripping])
    dry = [text for text, label in zip(POOL, bare.score(POOL).labels(), strict=True) if label != "weather"]
    student = distill(bare, dry, quick).model
    plain, marked_up = student.score([dry[0], f"<p>{dry[0]}</p>"]).fused
    assert np.array_equal(plain, marked_up) and student.classes == list(tiny.TOPICS)


def test_what_cannot_work_is_refused_by_name(teacher, quick, tiny_model):
    for texts, changes, cause in (
        (POOL[:19] * 3, {}, "19 distinct texts"),
        (POOL, {"agreement": 0.95}, "takes 233 at the very least"),
        (POOL, {"agreement": 0.8, "teacher_rows": 30}, "Raise --teacher-rows"),
        (POOL, {"agreement": 0.9999}, "too close to 1"),
        (POOL, {"agreement": 95}, "between 0 and 1"),
        (POOL, {"epochs": -1}, "epochs is a whole number"),
        (POOL, {"start_from": tiny_model()}, "starts from a sentence model"),
        ([("a", "b")], {}, "Expected single texts"),
    ):
        with pytest.raises(MPDError, match=cause):
            distill(teacher, texts, replace(quick, **changes))


def test_the_demo_ends_with_a_cascade(mpd, tiny_model):
    printed = mpd("demo", "--model", tiny_model(), "--start-from", tiny_model("sentence"))
    assert "texts a second" in printed and "held-out texts" in printed


class Keywords(Teacher):
    """A teacher that is no `Model`: the topic with the most words in the text. It gives only labels."""

    space, pairs = LabelSpace(list(tiny.TOPICS)), False

    def __init__(self, seconds=1000):
        self.seconds, self.asked = seconds, []

    def labels(self, texts):
        return [
            max(tiny.TOPICS, key=lambda topic: sum(map(text.count, tiny.TOPICS[topic]))) for text in texts
        ]

    def answer(self, texts):
        self.asked += texts
        return self.space.targets(self.labels(texts))

    def cost(self, texts):
        return self.seconds


@pytest.mark.parametrize(("model", "depth"), [("static", 0), ("auto", 3), ("bert", 3)])
def test_a_teacher_need_not_be_a_model(quick, tiny_model, tmp_path, model, depth):
    rules, name = Keywords(), tiny_model(model) if model == "bert" else model
    student = distill(rules, POOL, replace(quick, model=name, teacher_rows=150)).model
    assert len(rules.asked) == len(set(rules.asked)) <= 150
    save_classifier(student, tmp_path / "student")
    student = load_classifier(tmp_path / "student", "cpu")
    assert [stage.embedder.first.encoder.spec.depth for stage in student.stages] == [depth]
    assert student.space == rules.space and student.first.choices["agreement"] > 0.8
    assert np.mean(np.equal(student.score(NEW).labels(), rules.labels(NEW))) > 0.8
    assert 0.6 < student.seen.contains(POOL).mean() < 0.8


def test_a_cheap_teachers_student_needs_a_static_stage(teacher, quick):
    splits = label_pool(Keywords(), POOL, quick)
    assert needs_static_stage(teacher.first, Keywords(seconds=0), splits)
    assert not needs_static_stage(teacher.first, Keywords(seconds=1000), splits)


def test_a_teacher_that_is_no_model_cannot_end_a_cascade_or_give_bad_answers(quick):
    rules = Keywords()
    with pytest.raises(MPDError, match="A cascade ends with its teacher"):
        distill(rules, POOL, replace(quick, agreement=0.8))
    assert not rules.asked
    for row, cause in ([1, 0], "shape"), ([2, -1, 0], "not probabilities"), ([1, 1, 0], "not probabilities"):
        rules.answer = lambda texts, row=row: [row] * len(texts)
        with pytest.raises(MPDError, match=cause):
            distill(rules, POOL, quick)


def test_a_student_keeps_its_teachers_label_space_columns_and_seen_texts(tiny_model, quick):
    rows = Dataset(*mixed(15, 0))
    teacher = train(rows, Settings(Task(exact_labels=True), tiny_model("sentence"), device="cpu"))
    student = distill(replace(teacher, matrix=True, text_columns=("a", "b")), POOL, quick).model
    assert student.space == teacher.space and student.space.exact and student.space.kind == "multi"
    assert student.matrix and student.text_columns == ("a", "b") and not student.kept_texts
    assert student.seen.contains(rows.texts, labelled_only=True).all()


def test_a_students_cache_that_cannot_be_written_is_skipped(
    teacher, quick, tiny_model, tmp_path, monkeypatch, caplog
):
    options = replace(quick, model=tiny_model("sentence"))
    expected = distill(teacher, POOL, options).model.score(NEW).fused
    (tmp_path / "students").touch()  # a file in its place stops even root, whom a read-only folder does not
    monkeypatch.setattr("mpd.training.distillation.cache.cache_folder", lambda: tmp_path)
    assert np.array_equal(distill(teacher, POOL, options).model.score(NEW).fused, expected)
    assert "can't be kept for later runs" in caplog.text
