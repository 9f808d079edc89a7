"""Choosing texts to label makes no paid call that it has not announced."""

import pandas as pd
import pytest

from mpd import MPDClassifier
from mpd.cli import main
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from tests import tiny
from tests.hosted_support import FaultyProxy, chat_url, embeddings_url
from tests.stored_folders import joined

pytestmark = pytest.mark.slow


def test_suggest_does_not_ask_a_cascades_llm(mpd, tiny_folder, tmp_path):
    local = load_classifier(tiny_folder)
    with FaultyProxy(chat_url()) as proxy:
        llm = MPDClassifier(api=proxy.url, llm="m").fit(classes=local.classes)
        save_classifier(joined(local, 1.0, llm._model), tmp_path / "cascade")
        mpd("suggest", "cascade", "test.jsonl", "--count", 5, "--out", "next.csv")
        assert len(proxy.answered) == 1  # that of training
    rows = pd.read_csv("next.csv")
    assert rows.prediction.tolist() == local.score(rows.text.tolist()).labels()


def test_suggest_says_what_a_hosted_encoder_will_take(tmp_path, capsys):
    tiny.write_rows(pool := tmp_path / "pool.jsonl", *tiny.examples(3, seed=5))
    MPDClassifier(api=embeddings_url(), model="hints").fit(*tiny.examples(1)).save(tmp_path / "hosted")
    assert main(["suggest", str(tmp_path / "hosted"), str(pool), "--out", str(tmp_path / "next.csv")]) == 0
    assert "takes 1 call" in capsys.readouterr().err
