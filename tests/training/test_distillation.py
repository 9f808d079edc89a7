"""Students and cascades, from tiny teachers."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

from mpd import MPDClassifier, MPDError, Task
from mpd.export.cache import cache_folder
from mpd.prompts.preparation import Preparation
from mpd.storage.loading import load_classifier
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.distill import distill
from mpd.training.distillation.frozen import pick_model
from mpd.training.distillation.linear import TEMPERATURE, fit_logistic, softened
from mpd.training.distillation.pool import read_pool
from mpd.training.distillation.spans import made_texts
from mpd.training.settings import Settings
from mpd.training.train import train
from tests import tiny
from tests.training.test_tuning import graded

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
    errors, expected = [], teacher.predictor.score(rows[0]).probabilities
    for epochs in 0, 8:
        flags = "--model", tiny_model(kind), "--epochs", epochs, "--device", "cpu", "--precision", "fp32"
        assert "agreement" in mpd("distill", tiny_folder, "pool.jsonl", *flags, "--out", epochs)
        errors.append(np.abs(MPDClassifier.load(str(epochs)).predict_proba(rows[0]) - expected).mean())
    student = load_classifier("8")
    assert errors[1] < errors[0] and student.choices["agreement"] > 0.7
    assert len(student.task.templates) == (kind == "bert")
    mpd("export", "8", "--precision", "int8", "--out", "small")
    assert agreement(load_classifier("small"), student.predictor, NEW) > 0.9


def test_tuning_that_does_harm_is_undone(teacher, quick, tiny_model, monkeypatch):
    monkeypatch.setattr("mpd.training.distillation.tuned.NARROW_RATE", 3e-3)
    options = replace(quick, model=tiny_model("sentence"), precision="fp32", seed=5)
    frozen, tuned = (distill(teacher, POOL, replace(options, epochs=count)).trained for count in (0, 1))
    assert np.array_equal(tuned.predictor.score(NEW).fused, frozen.predictor.score(NEW).fused)


def test_a_static_student_is_an_ordinary_folder_that_ignores_the_batch(mpd, tiny_folder, tiny_model, teacher):
    flags = "--model", "static", "--start-from", tiny_model("sentence"), "--epochs", 0
    mpd("distill", tiny_folder, "test.jsonl", *flags, "--out", "m")
    student, texts = load_classifier("m"), [*NEW, "rain " * 900, "猫", "\u200b"]
    assert student.readers[0].encoder.spec.depth == 0 and agreement(student, teacher.predictor, NEW) > 0.85
    alone = np.concatenate([student.score([text]).probabilities for text in texts])
    assert np.array_equal(student.score(texts[::-1]).probabilities[::-1], alone)
    familiar, strange = (student.score(one, novelty=True).novelty for one in (NEW, ["It was great 1 2 3"]))
    assert strange[0] > 0.95 and 0.2 < familiar.mean() < 0.8
    assert not any(text.encode() in path.read_bytes() for path in Path("m").rglob("*.json") for text in POOL)


def test_the_reported_agreement_is_that_on_rows_which_taught_nothing(teacher, quick):
    texts = [*POOL, *POOL[:50], *teacher.examples.texts]
    pool = read_pool(teacher, texts, replace(quick, teacher_rows=100))
    parts = pool.teaching.texts, pool.choosing.texts, pool.checking.texts, pool.unread
    used = [text for part in parts for text in part]
    assert len(used) == len(set(used)) > 0.9 * len({*POOL, *teacher.examples.texts})
    assert set(teacher.examples.texts) <= set(pool.teaching.texts)
    assert len({*used, *pool.traffic.texts} - {*pool.unread, *teacher.examples.texts}) <= 100
    student = distill(teacher, texts, replace(quick, teacher_rows=100)).trained
    assert student.choices["held_out_rows"] == len(pool.checking) == 25
    assert student.choices["agreement"] == pytest.approx(
        min(agreement(student.predictor, teacher.predictor, rows.texts) for rows in pool.tests)
    )


def test_a_cascade_keeps_its_promise_and_can_teach_again(mpd, tiny_folder, tiny_model, teacher, quick):
    tiny.write_rows("pool.jsonl", *tiny.examples(200, seed=6))
    flags = "--start-from", tiny_model("sentence"), "--epochs", 0, "--agreement", 0.97
    printed = mpd("distill", tiny_folder, "pool.jsonl", *flags, "--out", "m")
    assert "held-out texts" in printed and " @ " in printed and "a random sample" in printed
    cascade = load_classifier("m")
    assert agreement(cascade.predictor, teacher.predictor, tiny.examples(200, seed=8)[0]) >= 0.97
    assert len(cascade.stages) > 1 and cascade.stages[-1].task == teacher.task
    assert cascade.choices["times_as_fast"] > 1 and all(stage.examples is None for stage in cascade.stages)

    student = distill(teacher, POOL, quick).trained
    again = distill(student.handing_off(0.5, teacher), POOL, quick).trained
    assert np.array_equal(again.predictor.score(NEW).fused, student.predictor.score(NEW).fused)


def test_a_second_run_trains_nothing_and_a_damaged_student_is_trained_again(teacher, quick, caplog):
    options = replace(quick, seed=11)
    first = distill(teacher, POOL, options).trained.predictor.score(NEW).fused
    caplog.clear()
    with caplog.at_level(logging.INFO, "mpd"):
        distill(teacher, POOL, replace(options, agreement=0.8))
    assert caplog.text.count("kept from an earlier run") == 2 and "Labelling" not in caplog.text
    for path in cache_folder().glob("students/*/student/head.safetensors"):
        path.write_bytes(b"")
    assert np.array_equal(distill(teacher, POOL, options).trained.predictor.score(NEW).fused, first)


def test_with_no_model_the_one_that_follows_the_teacher_best_is_picked(teacher, quick, tiny_model, tmp_path):
    narrow = str(tiny.write_model("sentence", tmp_path / "narrow", width=4, depth=1))
    options = replace(quick, model="auto", start_from=[narrow, tiny_model()], precision="fp32")
    pool, models = read_pool(teacher, POOL, options), list(options.start_from)
    assert pick_model(teacher, models, pool, options) == tiny_model()


def test_a_student_that_saves_little_gets_a_static_stage_in_front(teacher, quick, tiny_model, tmp_path):
    def stages(model):
        student = distill(teacher, texts, replace(quick, model="auto", start_from=[model])).trained
        tests = read_pool(teacher, texts, quick).tests
        found = min(agreement(student.predictor, teacher.predictor, rows.texts) for rows in tests)
        assert student.choices["agreement"] == pytest.approx(found, abs=1e-4)
        return [stage.readers[0].encoder.spec.depth for stage in student.predictor.stages]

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


@pytest.mark.parametrize("kind", ["pairs", "multi", "regression"])
def test_every_kind_of_task_can_be_taught(tiny_model, quick, kind):
    rows = {"pairs": paired, "multi": mixed, "regression": lambda n, s: graded(3 * n, s)}[kind]
    settings = Settings(Task(regression=kind == "regression"), tiny_model("sentence"), device="cpu")
    teacher, texts, new = train(*rows(15, 0), settings), rows(50, 2)[0], rows(20, 4)[0]
    expected = teacher.predictor.score(new).probabilities
    blind = np.abs(expected - expected.mean(axis=0)).mean()
    for options in replace(quick, model="auto", epochs=1), replace(quick, epochs=1):
        student = distill(teacher, texts, options).trained
        error = np.abs(student.predictor.score(new).probabilities - expected).mean()
        assert error < 0.6 * blind
    if kind == "regression":
        assert student.choices["mean_difference"] < 1
        with pytest.raises(MPDError, match="never agree exactly"):
            distill(teacher, texts, replace(quick, agreement=0.8))
    else:
        cascade = distill(teacher, texts, replace(quick, agreement=0.8)).trained
        assert agreement(cascade.predictor, teacher.predictor, new) >= 0.8


def test_a_student_prepares_texts_as_its_teacher_does_and_needs_no_text_of_every_class(teacher, quick):
    (reader,) = teacher.predictor.readers
    stripping = replace(reader, preparation=Preparation(True, reader.preparation.full_stops, ["html"]))
    bare = replace(teacher.without_rows(), predictor=replace(teacher.predictor, readers=[stripping]))
    dry = [
        text
        for text, label in zip(POOL, bare.predictor.score(POOL).labels(), strict=True)
        if label != "weather"
    ]
    student = distill(bare, dry, quick).trained.predictor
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


def test_made_texts_are_one_or_two_stretches_or_a_text_with_words_left_out():
    stretches = {"a", "b", "c", "a b", "b c", "d", "e"}
    joined = {f"{first} {second}" for first in stretches for second in stretches}
    assert set(made_texts(["a b c", "d e", "f"], 20_000, 0)) == stretches | joined
    assert "a c e" in made_texts(["a b c d e"], 2000, 0) and made_texts([("a b", "c d")], 10, 0) == []


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_softened_probabilities_are_those_of_smaller_logits(kind):
    logits = np.random.default_rng(0).normal(scale=4, size=(20, 3))
    expected = to_probabilities(logits / TEMPERATURE, kind)
    np.testing.assert_allclose(softened(to_probabilities(logits, kind), kind), expected, atol=1e-6)


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_the_logistic_fit_is_scikit_learns(kind):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(80, 6)).astype(np.float32)
    labels = (features[:, :3] + rng.normal(size=(80, 3))).argmax(axis=1)
    blocks = [features[:, :2], sparse.csr_array(features[:, 2:])]
    found = np.vstack(fit_logistic(blocks, np.eye(3)[labels], kind))
    columns = [labels] if kind == "single" else [labels == one for one in range(3)]
    expected = [LogisticRegression(fit_intercept=False, tol=1e-8).fit(features, y).coef_ for y in columns]
    np.testing.assert_allclose(found.T, np.vstack(expected), atol=0.01)
