"""Taking over from an LLM, whose log is simulated by a rule with noise."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import binom

from mpd import MPDClassifier, MPDError
from mpd.evaluation.bounds import allowed_misses
from mpd.storage.loading import load_classifier
from mpd.tables.logs import Log
from mpd.tasks.label_space import LabelSpace, softmax
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cascade import Trials, answering_stage, thresholds_within
from mpd.training.distillation.cross_validation import FOLDS, Folds, cross_validate
from mpd.training.distillation.from_log import distill_log
from tests import tiny
from tests.hosted_support import FaultyProxy, chat_url


def traffic(count, seed):
    """Texts that mix two topics, and the topic that has more words. Where that is close, it may be either."""
    rng, texts, answers = random.Random(seed), [], []
    for _ in range(count):
        (first, second), most = rng.sample(list(tiny.TOPICS), 2), rng.randint(5, 9)
        words = rng.choices(tiny.TOPICS[first], k=most) + rng.choices(tiny.TOPICS[second], k=9 - most)
        texts.append(" ".join(rng.sample(words, 9)))
        answers.append(rng.choice([first, second]) if most == 5 else first)
    return texts, answers


def write_log(path, count=400):
    """With chatter, failed calls, and the true labels."""
    rng = random.Random(0)
    forms = ["{}"] * 12 + ['"{}"', '{{"label": "{}"}}', "The topic is {}.", ""]
    rows = zip(*traffic(count, 0), strict=True)
    lines = [json.dumps({"text": t, "answer": rng.choice(forms).format(a), "label": a}) for t, a in rows]
    Path(path).write_text("\n".join(lines))


@pytest.fixture(scope="module")
def options(tiny_model):
    return DistillOptions(tiny_model("sentence"), 0.95, device="cpu")


def test_a_log_becomes_a_classifier_that_hands_on_what_it_is_unsure_of(mpd, options):
    write_log("log.jsonl")
    flags = "--answers", "answer", "--agreement", 0.95, "--model", options.model, "--report", "page.html"
    printed = mpd("distill", "log.jsonl", *flags, "--out", "local")
    texts, answers = traffic(1000, 1)
    local = MPDClassifier.load("local")
    labels, share = local.predict(texts), local.choices_["local_share"]
    assert list(local.classes_) == list(tiny.TOPICS) and 0.4 < share < 0.95
    assert labels.astype(bool).mean() == pytest.approx(share, abs=0.08)
    assert np.mean([label in (None, answer) for label, answer in zip(labels, answers, strict=True)]) >= 0.95
    assert None not in local.predict(texts, threshold=0, max_novelty=1)
    assert [one["label"] for one in local.explain(texts[:6])] == labels[:6].tolist()
    assert f"{share:.1%} of texts need no call" in printed and "against the LLM's 100.0%" in printed
    assert f"<b>{share:.1%}</b> of texts are answered locally" in Path("page.html").read_text()
    assert not Path("local.data").exists()

    tiny.write_rows("new.jsonl", texts, answers)
    mpd("score", "local", "new.jsonl", "--out", "scored.jsonl")
    scored = [json.loads(line)["prediction"] for line in Path("scored.jsonl").read_text().splitlines()]
    assert scored == labels.tolist()
    assert json.loads(mpd("eval", "local", "new.jsonl", "--json"))["answered"] == labels.astype(bool).mean()
    for command in ("distill", "local", "new.jsonl"), ("export", "local", "--precision", "fp32"):
        assert "--drop-limits" in mpd(*command, "--out", "other", fails=True)
    assert "--answers" in mpd("distill", "log.jsonl", "--out", "other", fails=True)
    assert load_classifier("local").hands_on


def test_python_does_the_same_and_the_page_escapes_class_names(options, tmp_path):
    texts, answers = traffic(150, 0)
    answers = [answer.replace("food", "<b>food") for answer in answers]
    student = MPDClassifier().distill(
        texts, options.model, answers=answers, labels=answers, report=tmp_path / "p"
    )
    assert None not in student.predict(texts) and student.choices_["agreement"] > 0.7
    assert "&lt;b&gt;food" in (page := (tmp_path / "p").read_text()) and "<b>food" not in page
    with pytest.raises(MPDError, match="takes 299 at the very least"):
        MPDClassifier().distill(texts, options.model, 0.99, answers=answers)


def test_refusals_count_only_if_they_are_of_a_kind_of_text(options):
    texts, answers = traffic(400, 0)
    for refused, counted in ([n % 8 == 0 for n in range(400)], False), (["rain" in t for t in texts], True):
        logged = Log(texts, np.where(refused, "Sorry, I can't help.", answers).tolist())
        savings = distill_log(logged, options).savings
        assert savings.rows == 400 - sum(refused) * (not counted) and savings.bound >= 0.95


def test_only_the_random_sample_of_an_audit_log_proves(options):
    texts, answers = traffic(400, 0)
    savings = distill_log(Log(texts, answers, random_sample=[n < 150 for n in range(400)]), options).savings
    assert savings.rows == 150 and savings.bound >= 0.95


def test_a_larger_model_becomes_a_second_stage_only_if_it_is_clearly_better(options, tmp_path):
    narrow, logged = (
        str(tiny.write_model("sentence", tmp_path / "n", width=4, depth=1)),
        Log(*traffic(300, 0)),
    )
    for models, widths in ([narrow, options.model], [4, 64]), ([options.model, narrow], [64]):
        found = distill_log(logged, DistillOptions(agreement=0.9, start_from=models, device="cpu"))
        assert [stage.embedder.first.encoder.spec.width for stage in found.model.stages] == widths
        assert found.savings.bound >= 0.9 and found.savings.local_share > 0.5


def test_a_new_message_is_predicted_with_no_copy_in_sight_and_a_repeat_with_its_copies():
    groups = np.append(np.arange(300) // 3, [100] * 60)
    folds = Folds.of(groups, np.arange(360) >= 30, 0)
    assert np.array_equal(np.sort(groups[folds.new]), np.arange(10, 100))
    for fold in range(FOLDS):
        training = folds.training(held_out := folds.fold == fold)
        assert not (training & held_out).any() and training[:30].all() and 100 in groups[training]
        assert not np.isin(groups[held_out & folds.new], groups[training]).any()


@pytest.mark.parametrize("seed", range(5))
def test_the_last_threshold_is_the_lowest_that_stays_within_the_misses(seed):
    rng = np.random.default_rng(seed)
    tests = [
        Trials(rng.random((2, n), np.float32).round(2) - 0.1, rng.random((2, n)) < 0.3) for n in (90, 60)
    ]

    def fits(thresholds):
        stages = [answering_stage(one.margins, thresholds) for one in tests]
        misses = [
            sum(one.misses[s, at == s].sum() for s in (0, 1)) for one, at in zip(tests, stages, strict=True)
        ]
        return misses[0] <= 14 and misses[1] <= 9

    first, last = thresholds_within(tests, [14, 9])
    assert fits([first, last]) and not fits([first, last - 1e-6])


@pytest.mark.slow
def test_the_promise_fails_in_at_most_one_log_of_twenty():
    """The true agreement of each log's head is measured on 20,000 fresh rows of the same distribution."""
    rng, logs, rows, space = np.random.default_rng(0), 60, 300, LabelSpace([0, 1, 2])
    weights = rng.normal(size=(16, 3))

    def draw(count):
        vectors = rng.normal(size=(count, 16)).astype(np.float32)
        return vectors, (vectors @ weights + rng.gumbel(size=(count, 3))).argmax(axis=1)

    (fresh, expected), agreements = draw(20_000), []
    for seed in range(logs):
        (vectors, answers), folds = draw(rows), Folds.of(np.arange(rows), np.ones(rows, bool), seed)
        fitted = cross_validate(vectors, np.eye(3, dtype="f")[answers], np.zeros((3, 16), "f"), folds)
        trials = Trials(
            space.margin(fitted.probabilities)[None], fitted.probabilities.argmax(1)[None] != answers
        )
        (threshold,) = thresholds_within([trials], [allowed_misses(rows, 0.95)])
        found = softmax(fresh @ fitted.weights.T + fitted.biases)
        agreements.append(1 - np.mean((space.margin(found) >= threshold) & (found.argmax(1) != expected)))
    assert np.less(agreements, 0.95).sum() <= binom.ppf(0.9, logs, 0.05) and np.median(agreements) < 0.98


@pytest.mark.slow
def test_the_llm_becomes_the_last_stage_and_is_asked_only_about_what_is_handed_on(options, tmp_path):
    (texts, answers), new = traffic(300, 0), traffic(40, 1)[0]
    with FaultyProxy(chat_url()) as proxy:
        plain = MPDClassifier().distill(texts, options.model, 0.95, answers=answers)
        both = MPDClassifier().distill(texts, options.model, 0.95, answers=answers, api=proxy.url, llm="chat")
        both.save(tmp_path / "both")
        assert not proxy.asked
        records, local = MPDClassifier.load(tmp_path / "both").classify(new), plain.predict(new)
        assert [one["label"] if one["stage"] == 1 else None for one in records] == local.tolist()
        assert all(one["label"] for one in records) and 0 < len(proxy.answered) == local.tolist().count(None)


@pytest.mark.slow
def test_an_llm_that_teaches_is_told_of_beforehand_capped_and_never_timed(mpd, options, monkeypatch, caplog):
    monkeypatch.setattr("mpd.training.distillation.from_llm.RANDOM_TEXTS", 80)
    tiny.write_rows("pool.jsonl", *traffic(300, 2))
    with FaultyProxy(chat_url()) as proxy:
        mpd("train", "train.jsonl", "--api", proxy.url, "--llm", "teacher", "--out", "llm")
        command = "distill", "llm", "pool.jsonl", "--model", options.model, "--agreement", 0.8, "--overwrite"
        assert "--max-calls" in mpd(*command, "--max-calls", 30, "--out", "fast", fails=True)
        for cap, calls in (60, 60), (30, 90), (0, 90):
            mpd(*command, "--max-calls", cap, "--out", "fast")
            assert len(proxy.answered) == 1 + calls and not proxy.repeats
        assert "takes 60 calls" in caplog.text
        cascade = load_classifier("fast")
        assert (
            cascade.first.choices["held_out_rows"] == 80 and cascade.first.choices["cascade_agreement"] > 0.8
        )
        assert cascade.score(traffic(3, 9)[0]).readable.all() and cascade.stages[-1].hosted
