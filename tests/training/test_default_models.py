"""Training with no model named, on tiny models that stand in for the default ones."""

import json
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest

from mpd import MPDClassifier, MPDError
from mpd.tables.examples import read_texts
from mpd.training.settings import parameters_of
from tests import tiny

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("tiny_defaults")]

ENGLISH = ["roberta-large", "all-mpnet-base-v2"]
MULTILINGUAL = ["xlm-roberta-base", "paraphrase-multilingual-MiniLM-L12-v2"]
EMOJI = list("😀😍🎉🥰😡🤬😠💢"), ["happy"] * 4 + ["angry"] * 4
THAI = ["ใบแจ้งหนี้", "ขอคืนเงิน", "บัตรเครดิต", "พัสดุไม่มา", "ติดตามพัสดุ", "ส่งของผิด"], ["bill"] * 3 + ["post"] * 3


def models(classifier):
    return [Path(name.rpartition(" (")[0]).name for name in classifier.choices_["models"]]


def test_the_readmes_first_command(mpd):
    import pandas as pd

    texts, labels = tiny.examples(4)
    pd.DataFrame({"text": texts, "label": labels}).to_csv("tickets.csv", index=False)
    pd.DataFrame({"text": tiny.examples(20, seed=1)[0]}).to_excel("inbox.xlsx", index=False)
    command = "train tickets.csv --unlabelled inbox.xlsx --out router"
    subprocess.run([sys.executable, "-m", "mpd", *command.split()], check=True)
    router = MPDClassifier.load("router")
    assert models(router) == ENGLISH and router.choices_["pool_rows"] == len(read_texts("inbox.xlsx").texts)
    assert json.loads(mpd("eval", "router", "test.jsonl", "--json"))["accuracy"] > 0.8


def test_many_classes_are_left_to_the_sentence_model():
    words = [word for topic in tiny.TOPICS.values() for word in topic]
    pairs = list(combinations(words, 2))[::7][:20]
    texts, labels = [f"{a} {b} {a}" for a, b in pairs], [f"{a} {b}" for a, b in pairs]
    assert models(MPDClassifier().fit(texts, labels)) == ["all-mpnet-base-v2"]
    assert models(MPDClassifier().fit(texts[:19], labels[:19])) == ENGLISH


def test_german_gets_the_multilingual_models_and_german_templates():
    texts, labels = tiny.examples(3, topics=tiny.GERMAN)
    german = MPDClassifier().fit(texts, labels)
    assert models(german) == MULTILINGUAL and "Thema" in german.choices_["templates"][0]
    assert models(MPDClassifier(sentence_model="none").fit(texts, labels)) == MULTILINGUAL[:1]
    assert models(MPDClassifier(language="en").fit(texts, labels))[0] == "roberta-large"


def test_a_named_language_is_obeyed(mpd, tiny_model):
    mpd("train", "train.jsonl", "--shots", 2, "--language", "fr-CA", "--out", "french")
    french = MPDClassifier.load("french")
    assert models(french) == MULTILINGUAL and "Sujet" in french.choices_["templates"][0]
    named = MPDClassifier(model=tiny_model(), language="de").fit(*tiny.examples(2))
    assert models(named) == ["roberta"] and "Thema" in named.choices_["templates"][0]
    assert "two-letter code" in mpd("train", "train.jsonl", "--language", "german", "--out", "x", fails=True)


def test_demonstrations_are_found_by_the_replaced_model():
    classifier = MPDClassifier(demonstrations=1).fit(*tiny.examples(2))
    assert Path(parameters_of(classifier._model.first)["sentence_model"], "config.json").is_file()


def test_a_folder_of_models_that_is_not_there_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("MPD_MODELS", str(tmp_path / "gone"))
    with pytest.raises(MPDError, match=r"MPD_MODELS is .*gone, which is not a folder"):
        MPDClassifier().fit(*tiny.examples(2))


@pytest.mark.parametrize("rows", [EMOJI, THAI])
def test_a_model_that_cannot_read_the_rows_is_refused_and_one_that_can_is_named(rows, tiny_model):
    with pytest.raises(MPDError, match=r"can't read \d of the \d texts.* Use --model (\S+),") as refusal:
        MPDClassifier(model=tiny_model("sentence")).fit(*rows)
    named = str(refusal.value).split("--model ")[1].partition(",")[0]
    for classifier in MPDClassifier(model=named), MPDClassifier():
        assert models(classifier.fit(*rows)) == ["roberta-large"]
        assert set(classifier.predict(rows[0])) == set(rows[1])


def test_emoji_get_the_multilingual_models_which_have_tokens_for_them():
    assert models(MPDClassifier().fit(list(tiny.FACES), ["happy"] * 3 + ["sad"] * 3)) == MULTILINGUAL


def test_a_few_unreadable_rows_teach_nothing(tiny_model, caplog):
    (texts, labels), pool = tiny.examples(5), tiny.examples(20, seed=1)[0]
    clean, mixed = (
        MPDClassifier(model=tiny_model("sentence")).fit(
            texts + odd, labels + ["sport"] * len(odd), unlabelled=pool + [text * 2 for text in odd]
        )
        for odd in ([], ["😀", "ใบแจ้งหนี้"])
    )
    assert mixed.predict_proba(pool) == pytest.approx(clean.predict_proba(pool), abs=1e-4)
    assert "Rows left out, as the model can't read them: 2" in caplog.text


def test_a_class_of_unreadable_rows_is_refused_however_small(tiny_model):
    texts, labels = tiny.examples()
    with pytest.raises(MPDError, match="can't read 2 of the 2 texts of 'joy'"):
        MPDClassifier(model=tiny_model("sentence")).fit([*texts, "😀", "🎉"], [*labels, "joy", "joy"])


def test_predict_gives_an_unreadable_text_no_class_unless_both_limits_are_off(tiny_model):
    classifier = MPDClassifier(model=tiny_model("sentence")).fit(*tiny.examples(2))
    assert classifier.predict(["😀", "rain wind"]).tolist() == [None, "weather"]
    assert classifier.predict(["😀"], threshold=0, max_novelty=1)[0] in classifier.classes_


def test_a_student_starts_from_the_replaced_model(tiny_folder):
    student = MPDClassifier.load(tiny_folder).distill(tiny.examples(60, seed=2)[0], epochs=0)
    assert Path(parameters_of(student._model.first)["model"], "config.json").is_file()
