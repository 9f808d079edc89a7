"""Training within a speed budget. The models really run, but a clock that counts their work times them."""

import logging
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest

from mpd import MPDClassifier, MPDError
from mpd.encoders.cpu import CpuEncoder
from mpd.storage.loading import load_classifier
from mpd.training.budget import Budget, Timing
from mpd.training.distillation.cascade import LAST, SKIPPED, Trials, every_cascade
from mpd.training.distillation.teacher import token_work
from tests import tiny
from tests.training.test_from_log import traffic

ROWS, POOL, NEW = tiny.examples(12), traffic(500, 3)[0], traffic(300, 4)[0]
SIZES = {
    "roberta-large": ("roberta", 64, 4),
    "roberta-base": ("roberta", 48, 3),
    "distilroberta-base": ("roberta", 48, 2),
    "all-mpnet-base-v2": ("sentence", 48, 2),
    "all-MiniLM-L6-v2": ("sentence", 32, 1),
}
WORK_A_SECOND = 1e7  # at which the five read about 20, 60, 90, 200 and 900 of these texts a second


@pytest.fixture(scope="module")
def sized_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("sized")
    for name, (kind, width, depth) in SIZES.items():
        tiny.write_model(kind, root / name, width, depth)
    return root


@pytest.fixture
def clock(sized_models, monkeypatch):
    """`now` advances with the models' arithmetic, and `rows` counts what each model has read."""
    state, encode = SimpleNamespace(now=0.0, rows=dict.fromkeys(SIZES, 0)), CpuEncoder.encode

    def counted(self, prompts):
        state.now += token_work(self.spec) * int(prompts.lengths.sum()) / WORK_A_SECOND
        if (name := self.spec.model.rpartition("/")[2]) in SIZES:
            state.rows[name] += len(prompts)
        return encode(self, prompts)

    def now():
        state.now += 0.01  # or a static student, which has no arithmetic, would be timed for ever
        return state.now

    monkeypatch.setenv("MPD_MODELS", str(sized_models))
    monkeypatch.setattr(CpuEncoder, "encode", counted)
    monkeypatch.setattr("mpd.training.fast_students.find_spec", lambda name: None)  # so that nothing is tuned
    for module in "mpd.training.budget", "mpd.evaluation.timing":
        monkeypatch.setattr(f"{module}.time", SimpleNamespace(perf_counter=now))
    return state


def speed_of(classifier, clock):
    start = clock.now
    classifier.predict(NEW)
    return len(NEW) / max(clock.now - start, 1e-9)


def chosen(classifier):
    (one,) = [record for record in classifier.choices_["frontier"] if record.get("chosen")]
    return one


@pytest.mark.slow
def test_a_model_that_is_far_too_slow_is_never_run_and_the_frontier_is_printed(mpd, clock):
    printed = mpd("train", "train.jsonl", "--speed", 300, "--out", "fast")
    fast = MPDClassifier.load("fast")
    assert chosen(fast)["name"] == "all-MiniLM-L6-v2" and speed_of(fast, clock) >= 300
    assert clock.rows["roberta-large"] == clock.rows["roberta-base"] == 0
    assert "Yours is 300 texts a second" in printed and "\n@ " in printed and "roberta-large" in printed
    assert fast.score(*tiny.examples(20, seed=1)) > 0.8 and load_classifier("fast").first.examples


@pytest.mark.slow
def test_a_loose_budget_gives_the_plain_classifier(clock):
    plain, loose = (MPDClassifier(speed=speed).fit(*ROWS) for speed in (None, 1))
    assert np.array_equal(plain.predict_proba(NEW[:9]), loose.predict_proba(NEW[:9])) and chosen(loose)


@pytest.mark.slow
def test_with_a_pool_a_looser_budget_buys_a_cascade_that_is_closer_to_the_teacher(
    clock, sized_models, tmp_path
):
    agreements = []
    for budget in {"speed": 60}, {"speed": 3000}, {"latency": 40}:
        MPDClassifier(model=sized_models / "roberta-large", **budget).fit(*ROWS, unlabelled=POOL).save(
            tmp_path / "m", overwrite=True
        )
        fast, stages = MPDClassifier.load(tmp_path / "m"), load_classifier(tmp_path / "m").stages
        assert speed_of(fast, clock) >= 0.8 * budget.get("speed", 0) and stages[-1].min_margin is None
        assert stages[-1].embedder.first.encoder.spec.masked == (budget == {"speed": 60})
        assert chosen(fast)["agreement"] == pytest.approx(fast.choices_["agreement"], abs=0.1)
        agreements.append(fast.choices_["agreement"])
    assert agreements[0] > agreements[1] > 0.5


@pytest.mark.slow
def test_a_student_that_is_too_slow_is_pruned_and_teaches_the_smallest(
    clock, sized_models, monkeypatch, caplog
):
    caplog.set_level(logging.INFO, "mpd")
    wide = str(sized_models / "distilroberta-base")
    monkeypatch.setattr("mpd.training.fast_students.find_spec", find_spec)
    monkeypatch.setattr("mpd.training.fast_students.pick_model", lambda *_: wide)
    monkeypatch.setattr("mpd.training.distillation.distill.AUGMENTATION_THRESHOLD", 0)
    fast = MPDClassifier(model=sized_models / "roberta-large", speed=400, precision="fp32")
    names = {record["name"] for record in fast.fit(*ROWS, unlabelled=POOL).choices_["frontier"]}
    assert {"distilroberta-base-pruned student", "all-MiniLM-L6-v2 student"} <= names
    assert f"more texts for {sized_models / 'all-MiniLM-L6-v2'}" in caplog.text
    assert speed_of(fast, clock) >= 0.8 * 400


@pytest.mark.slow
def test_with_no_pool_a_static_student_learns_from_the_rows(clock, caplog):
    fast = MPDClassifier(speed=1500).fit(*tiny.examples(30))
    assert chosen(fast)["name"] == "static student" and fast.score(*tiny.examples(20, seed=1)) > 0.8
    assert "--unlabelled" in caplog.text and clock.rows["all-mpnet-base-v2"] == 0


def test_a_budget_that_nothing_can_meet_is_refused_before_any_training(tiny_defaults, caplog):
    caplog.set_level(logging.INFO, "mpd")
    with pytest.raises(
        MPDError, match="Nothing that mpd can train meets a budget of 1,000,000,000,000 texts a second"
    ):
        MPDClassifier(speed=1e12).fit(*ROWS)
    assert "Training" not in caplog.text
    for options, cause in (
        ({"speed": 0}, "above 0"),
        ({"latency": np.nan}, "above 0"),
        ({"speed": 5, "recipe": "paper"}, "no api"),
    ):
        with pytest.raises(MPDError, match=cause):
            MPDClassifier(**options).fit(*ROWS)
    with pytest.raises(MPDError, match="depends on the texts"):
        MPDClassifier(speed=5).fit(classes=["food", "sport"])


def test_both_limits_of_a_budget_hold():
    budget = Budget(speed=100, latency=20)
    found = [budget.allows(Timing(*one)) for one in ((0.009, 0.019), (0.011, 0.019), (0.009, 0.021))]
    assert found == [True, False, False]


def test_a_student_that_ends_a_cascade_answers_even_the_texts_that_are_strange_to_it():
    trials = Trials(np.array([[-1, 0.9, 0.5, 0.1]], np.float32), np.array([[0.4, 0, 0, 0.2]]))
    points = {point.thresholds: point for point in every_cascade(trials, [1, 10], partial=False)}
    assert set(points) == {(SKIPPED,), (LAST,)}
    assert (points[LAST,].speed, points[LAST,].agreement) == pytest.approx((10, 0.85))
