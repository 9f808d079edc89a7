"""Which texts the teacher reads, and when it stops."""

from dataclasses import replace

import numpy as np
import pytest

from mpd import MPDClassifier
from mpd.encoders.cpu import CpuEncoder
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.pool import label_pool
from mpd.training.distillation.rounds import read_in_rounds
from mpd.training.distillation.teacher import ModelTeacher
from tests import tiny
from tests.training.test_distillation import Keywords
from tests.training.test_from_log import traffic

POOL = traffic(1500, 0)[0]


@pytest.fixture
def options(tiny_model, monkeypatch):
    monkeypatch.setattr("mpd.training.distillation.pool.FIRST_ROUND", 60)
    return DistillOptions(tiny_model("sentence"), 0.9, epochs=0, device="cpu")


def lead(text):
    """The words that its main topic has."""
    return max(sum(word in words for word in text.split()) for words in tiny.TOPICS.values())


def test_the_teacher_reads_hard_texts_and_stops_early_while_the_test_rows_stay_fair(options):
    rules = Keywords()
    first = label_pool(rules, POOL, options)
    splits = read_in_rounds(rules, options.model, first, options)
    chosen = splits.train.texts[splits.typical :]
    assert splits.test is first.test and splits.validation is first.validation
    assert len(rules.asked) == len(set(rules.asked)) < 0.9 * len(POOL)
    assert sorted(splits.train_texts) == sorted(first.train_texts)
    hard, tested, usual = (np.mean(list(map(lead, texts))) for texts in (chosen, splits.test.texts, POOL))
    assert hard < usual - 0.4 and tested == pytest.approx(usual, abs=0.2)
    assert not read_in_rounds(rules, options.model, splits, replace(options, read_all=True)).unread
    capped = label_pool(rules := Keywords(), POOL, few := replace(options, teacher_rows=200, read_all=True))
    assert read_in_rounds(rules, options.model, capped, few).room == 0 and len(rules.asked) == 200


def test_the_texts_that_training_embedded_are_read_first_and_not_embedded_again(
    options, tiny_model, tmp_path, monkeypatch
):
    model = (
        MPDClassifier(model=tiny_model(), device="cpu").fit(*tiny.examples(), unlabelled=POOL[:100])._model
    )
    monkeypatch.setenv("MPD_CACHE", str(tmp_path))  # so that only the classifier has their features
    teacher, encoded, encode = ModelTeacher(model), [], CpuEncoder.encode
    splits = label_pool(teacher, POOL[:400], options)
    assert not set(splits.unread) & set(POOL[:100])
    expected = replace(model.first, discounts_novel=False).score(POOL[:100]).probabilities
    monkeypatch.setenv("MPD_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(CpuEncoder, "encode", lambda self, rows: encoded.append(rows) or encode(self, rows))
    assert np.allclose(teacher.answer(POOL[:100]), expected, atol=0.01) and not encoded
