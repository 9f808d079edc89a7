"""Explanations: the warnings, the words that decided, and the nearest rows."""

import json
import random
import shutil

import numpy as np
import pytest

from mpd import MPDClassifier
from mpd.inference.explain import explain
from mpd.inference.occlusion import MAX_SPANS, MIN_SPANS, Occlusion, copies_scored
from mpd.storage.loading import load_classifier
from tests import tiny
from tests.stored_folders import FORMAT_1, TEXTS, cascade, stored, with_embedder, with_head

WORDS = [word for topic in tiny.TOPICS.values() for word in topic]


@pytest.fixture(scope="module")
def model(tiny_folder):
    return load_classifier(tiny_folder)


def explained(model, *texts, **options):
    return explain(model, texts, **options)


def warning(found, kind):
    return next((one for one in found["warnings"] if one["kind"] == kind), None)


def read(found, part=0):
    return "".join(span["text"] for span in found["spans"] if span["part"] == part)


@pytest.mark.parametrize(
    "name", ["plain", "two-encoders", "demonstrations", "student", "tuned", "zero-shot", "multi-label"]
)
def test_a_weight_is_the_fall_in_log_odds_when_the_word_is_left_out(name):
    model, words = stored(name), ["rain", "goal", "storm", "soup"]
    (found,) = explained(model, " ".join(words))
    texts = [" ".join(word for word in words if word != gone) for gone in (None, *words)]
    probabilities = model.score(texts).probabilities.astype(float)
    log_odds = np.log(probabilities / (1 - probabilities))
    assert [span["text"].strip() for span in found["spans"]] == words and found["why"]
    for row, span in enumerate(found["spans"], 1):
        column = model.classes.index(span["label"])
        assert span["weight"] == pytest.approx(log_odds[0, column] - log_odds[row, column], abs=0.02)
        assert span["label"] in (found["classes"][0]["label"], *(found["label"] if "multi" in name else []))


def test_in_a_regression_a_weight_is_the_fall_in_the_number():
    model = stored("regression")
    (found,) = explained(model, "rain soup")
    whole, *without = model.score(["rain soup", "soup", "rain"]).labels()
    assert [span["weight"] for span in found["spans"]] == pytest.approx(whole - np.array(without), abs=1e-5)
    assert warning(found, "weak") is None and len(found["nearest"]) == 3


@pytest.mark.slow
def test_a_real_model_is_decided_by_the_word_that_a_person_would_name():
    texts = [
        "A wonderful film.",
        "I loved it.",
        "Great acting.",
        "An awful film.",
        "I hate it.",
        "So boring.",
    ]
    model = MPDClassifier(model="sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    (found,) = model.fit(texts, ["good"] * 3 + ["bad"] * 3).explain(["We saw it on Monday and it was awful."])
    assert found["why"][0].startswith("The words that point most to “bad”: “awful”")


def test_a_cascades_words_come_from_the_stage_that_answered():
    names = "plain", "two-encoders"
    results = explained(cascade(*names), *TEXTS[:8])
    assert {found["stage"] for found in results} == {1, 2}
    for text, found in zip(TEXTS, results, strict=False):
        (own,) = explained(stored(names[found["stage"] - 1]), text)
        weights = [[span["weight"] for span in one["spans"]] for one in (found, own)]
        assert weights[0] == pytest.approx(weights[1], abs=1e-3)


def test_the_nearest_texts_are_the_winning_classs(model):
    for found in explained(model, "rain goal soup", "bread match", *TEXTS, neighbours=8):
        assert [row["label"] for row in found["nearest"]] == [found["label"]] * 8


def test_weak_and_off_topic_answers_are_warned_of_without_being_asked(model):
    texts = [*TEXTS, "rain goal soup", "bread match", "Yes No Topic Category"]
    blunt = with_head(model, temperature=4 * model.first.head.temperature)
    kinds = set()
    for one in model, blunt:
        scores = one.score(texts, novelty=True)
        for found, novelty in zip(explained(one, *texts), scores.novelty, strict=True):
            if "reason" not in found:
                expected = ["off_topic"] * int(novelty > 0.95) + ["weak"] * (found["confidence"] < 0.7)
                assert [each["kind"] for each in found["warnings"]] == expected and "novelty" not in found
                kinds.add(tuple(expected))
    assert kinds >= {(), ("weak",)} and any("off_topic" in each for each in kinds)


@pytest.mark.parametrize("windows", [1, 3])
def test_a_cut_text_says_how_much_was_read(model, windows):
    model = with_embedder(model, windows=windows)
    words = random.Random(0).choices(WORDS, k=4000)
    (found,) = explained(model, " ".join(words))
    cut, count = warning(found, "cut"), len(read(found).split())
    assert read(found).split() == words[:count] and len(found["spans"]) == MIN_SPANS
    fits, too_long = model.score([" ".join(words[:n]) for n in (count, count + 1)]).cut
    assert too_long and not fits
    assert cut["read"] == pytest.approx(count / 4000, abs=0.01)
    assert f"read {int(100 * cut['read'])}% of it" in cut["message"]
    assert cut["message"].endswith(f"{' '.join(words[count - 3 : count])}”.")


def test_both_texts_of_a_pair_are_explained(tiny_pair_folder):
    short, long = explained(load_classifier(tiny_pair_folder), ("rain wind", "soup"), ("rain", "soup " * 900))
    assert (read(short, 0), read(short, 1)) == ("rain wind", "soup")
    assert read(long, 0) == "rain" and 0.4 < warning(long, "cut")["read"] < 0.6


def test_any_text_is_split_into_a_bounded_number_of_spans_that_lose_nothing(model):
    rng, pieces = random.Random(0), [*WORDS, "猫犬", ".", "!", "x" * 90, "é", " ", " ", " ", "\n"]
    for _ in range(200):
        text = "rain" + "".join(rng.choices(pieces, k=rng.choice([0, 3, 30, 300])))
        occlusion = Occlusion.of(model.first, text, cut=False)
        (spans,) = occlusion.spans
        assert "".join(spans).split() == text.split() and all(map(str.strip, occlusion.texts))
        assert len(occlusion.texts) == len(spans) + 1 <= min(MAX_SPANS + 1, copies_scored(text, 10**6) + 1)


def test_the_command_says_what_python_says(mpd, tiny_folder):
    texts = ["rain goal storm", "soup " * 900]
    expected = MPDClassifier.load(tiny_folder).explain(texts)
    assert json.loads(mpd("predict", tiny_folder, *texts, "--explain", "--json")) == expected
    printed = mpd("predict", tiny_folder, *texts, "--explain")
    assert f"  Warning: {warning(expected[1], 'cut')['message']}\n" in printed
    assert expected[0]["why"][0] in printed and expected[0]["nearest"][0]["text"] in printed
    assert "transport" not in printed


def test_an_unreadable_text_gets_its_reason_and_no_explanation(mpd):
    found, other = explained(stored("student"), "😡😡", "rain wind")
    assert found["label"] is None and found["warnings"] == [
        {"kind": "unreadable", "message": found["reason"]}
    ]
    assert not (found["why"] or found["spans"] or found["nearest"] or found["runner_up"]) and other["spans"]
    for flags in [], ["--explain"], ["--top-k", 2]:
        (line,) = mpd("predict", FORMAT_1 / "student", "😡😡", *flags).splitlines()
        assert line.startswith("(abstained)") and line.endswith(found["reason"])


def test_a_copy_without_its_rows_says_why_it_shows_no_similar_texts(mpd, tiny_folder, caplog):
    shutil.copytree(tiny_folder, "copy")
    printed = mpd("predict", "copy", "rain storm", "--explain")
    assert "The words that point" in printed and "Similar" not in printed
    assert load_classifier("copy").missing_rows in caplog.text
