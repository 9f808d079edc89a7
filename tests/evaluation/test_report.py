"""The report, in a real browser."""

from dataclasses import replace
from string import ascii_lowercase

import numpy as np
import pytest
from selenium.webdriver import Keys

from mpd.evaluation.labelled import Evaluation
from mpd.evaluation.metrics import evaluate
from mpd.evaluation.report import render_report
from mpd.inference.scores import Scores
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace, softmax
from tests import tiny
from tests.browser import chromium
from tests.storage.test_stored import STORED

pytestmark = pytest.mark.slow

SLY = "<img src=x onerror=alert(1)>" + "w" * 200


@pytest.fixture(scope="module")
def page():
    with chromium() as browser:
        yield browser


def evaluation_of(classes, rows):
    """Most answers are right, and a dozen texts of the first class are surely taken for the second."""
    rng, names = np.random.default_rng(0), [f"<i>intent_with_a_long_name_{n}" for n in range(classes)]
    truth = np.append([0] * 12, rng.integers(classes, size=rows - 12))
    logits = 1.5 * rng.normal(size=(rows, classes)) + 6.5 * np.eye(classes)[truth]
    logits[:12, 1] += 12
    chances = softmax(logits).astype(np.float32)
    scores, labels = (
        Scores(LabelSpace(names), logits, chances, np.zeros(rows, bool)),
        [names[n] for n in truth],
    )
    texts = [SLY] * 12 + ["".join(rng.choice(list(ascii_lowercase), 20)) for _ in range(12, rows)]
    return Evaluation(texts, labels, scores, evaluate(labels, scores))


@pytest.mark.parametrize("classes", [12, 150])
def test_it_is_short_fits_a_phone_and_opens_by_keyboard(page, tmp_path, classes):
    evaluation = evaluation_of(classes, 3000)
    (tmp_path / "report.html").write_text(render_report(evaluation, SLY), encoding="utf-8")
    page.set_width()
    page.get((tmp_path / "report.html").as_uri())
    assert page.execute_script("return document.body.scrollHeight") < 10_000
    while page.switch_to.active_element.tag_name != "summary":
        page.press(Keys.TAB)
    assert "name_0 taken for <i>intent_with_a_long_name_1" in page.switch_to.active_element.text
    page.press(Keys.ENTER)
    assert SLY in page.texts("details[open] li span")
    page.execute_script("document.querySelectorAll('details').forEach(one => one.open = true)")
    assert not page.scrolls_sideways() and not page.fetched() and not page.errors()

    promised, threshold, answered, _ = page.texts("#thresholds tr:nth-child(3) td")
    guesses = np.array(evaluation.scores.labels(float(threshold)))
    kept = np.not_equal(guesses, None)
    assert (promised, answered) == ("95%", f"{kept.mean():.0%}")
    assert (guesses == evaluation.labels)[kept].mean() > 0.95


def test_copies_of_a_few_texts_prove_no_threshold():
    evaluation, needs = evaluation_of(12, 600), "needs 29 different labelled texts"
    assert needs not in render_report(evaluation, "")
    assert needs in render_report(replace(evaluation, texts=evaluation.texts[20:30] * 60), "")


def test_the_report_is_no_more_readable_than_the_rows_that_it_quotes(mpd, tiny_folder, tmp_path):
    (tmp_path / "test.jsonl").chmod(0o600)
    mpd("eval", tiny_folder, "test.jsonl", "--limit", 6, "--report")
    assert (tmp_path / "report.html").stat().st_mode & 0o077 == 0


def test_class_names_wrap_on_a_phone_and_every_confusion_can_be_opened(page, tmp_path):
    evaluation = evaluation_of(150, 3000)
    (tmp_path / "report.html").write_text(render_report(evaluation, "banking"), encoding="utf-8")
    page.set_width(390)
    page.get((tmp_path / "report.html").as_uri())
    pairs = {(a, b) for a, b in zip(evaluation.labels, evaluation.scores.labels(), strict=True) if a != b}
    assert f"the 15 commonest of {len(pairs)}." in page.shown("#confusions p").text
    page.shown("#other-confusions > summary").click()
    visible = "return [...document.querySelectorAll('.confusion > summary')].filter(e => e.checkVisibility())"
    assert len(page.execute_script(visible)) == len(pairs) > 100
    page.shown("#classes summary").click()
    edges = "return [...document.querySelectorAll('.classes td')].map(e => e.getBoundingClientRect().right)"
    assert len(found := page.execute_script(edges)) == 5 * 150 and max(found) <= 390


def test_it_shows_what_is_deployed_and_leaves_training_rows_out(page, mpd, tiny_folder, tmp_path):
    (texts, labels), (own, own_labels) = tiny.examples(20, seed=5), tiny.examples()
    tiny.write_rows(tmp_path / "rows.jsonl", [*texts, own[0]], [*labels, own_labels[0]])
    scores = load_classifier(tiny_folder).score(texts)
    threshold = float(np.median(scores.confidence))
    mpd("eval", tiny_folder, "rows.jsonl", "--threshold", threshold, "--report")
    page.get((tmp_path / "report.html").as_uri())
    assert page.shown(".lead").text.startswith("It answered 50.0% of 60 texts")
    assert "1 text is a training row, and is left out" in page.shown("#notes").text
    right = np.array(scores.labels(threshold)) == labels
    recalls = {name: f"{right[np.equal(labels, name)].mean():.0%}" for name in scores.space.classes}
    names, found = (page.texts(f".classes td:nth-child({column})") for column in (1, 2))
    assert dict(zip(names, found, strict=True)) == recalls and not page.texts(".warning")

    mpd("eval", tiny_folder, "train.jsonl", "--threshold", 1, "--report", "own.html")
    page.get((tmp_path / "own.html").as_uri())
    assert "the figures are too high" in page.shown("h1 + .warning").text
    assert page.shown(".lead").text == "It refused all 24 texts."


@pytest.mark.parametrize(
    ("kind", "label", "said"),
    [
        ("regression", 1.5, "it was off by"),
        ("multi-label", ["food"], "needs 299 different labelled texts or more"),
    ],
)
def test_other_kinds_of_classifier(page, mpd, tmp_path, kind, label, said):
    tiny.write_rows(tmp_path / "rows.jsonl", ["rain wind", "soup rice"], [label, label])
    mpd("eval", STORED / kind, "rows.jsonl", "--report")
    page.get((tmp_path / "report.html").as_uri())
    assert said in page.shown("main").text and "rain wind" in page.texts("li span")
