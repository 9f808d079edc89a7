"""A static student's short cut, against its graph and the general head."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.scoring import write_table
from mpd.encoders.opening import open_encoder
from mpd.encoders.static import pair_slots
from mpd.export.cache import locate_encoder
from mpd.export.static import StaticTable, export_static
from mpd.inference import static
from mpd.inference.novelty import Novelty, TrainingProfile
from mpd.inference.rarity import Rarity
from mpd.inference.reader import Reader
from mpd.prompts import sentence_template
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Request
from mpd.storage.loading import load_classifier
from tests import tiny

CLASSES, WIDTH = sorted(tiny.TOPICS), 7
ODD = ["rain " * 400, "rain " * 9000, "x" * 20_000, "猫", "\u200b", "RAIN, Cloud!", "cafe\u0301  so\xadup"]
TEXTS = [*tiny.examples(100, seed=1)[0], *ODD]


@pytest.fixture
def student(tiny_model, tmp_path):
    def make(kind="single", pairs=False, word_pairs=200):
        source = open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"))
        rng, ids = np.random.default_rng(0), source.tokenizer.encode(" ".join(TEXTS[:50])).ids
        slots = np.unique(pair_slots(np.array([ids])))[:word_pairs]
        pieces = rng.normal(size=(source.tokenizer.get_vocab_size(), WIDTH))
        pieces[source.tokenizer.token_to_id("rain")] = 9  # so that a long text's sums overflow 16 bits
        export_static(StaticTable(pieces, rng.normal(size=(len(slots), 3)), slots), source, tmp_path / "e")
        encoder = open_encoder(str(tmp_path / "e"), "cpu", 2)
        reader = Reader.of(encoder, "", [sentence_template(pairs)], True, None)
        head = linear_head(np.eye(3, WIDTH) * 2, rng.normal(size=3), kind)
        return Predictor([reader], head, CLASSES, pairs, 1)

    return make


def assert_same_bits(predictor, texts):
    found, expected = predictor.score(texts), predictor.run(predictor.prepare(texts))
    for name in "fused", "probabilities", "cut", "unreadable", "rare":
        assert np.array_equal(getattr(found, name), getattr(expected, name)), name


@pytest.mark.parametrize(
    ("kind", "pairs", "word_pairs"), [("single", False, 200), ("multi", False, 0), ("single", True, 200)]
)
@pytest.mark.parametrize("block", [static.BLOCK, 37])
def test_the_short_cut_gives_the_same_bits(student, monkeypatch, kind, pairs, word_pairs, block):
    monkeypatch.setattr(static, "BLOCK", block)
    predictor = student(kind, pairs, word_pairs)
    texts = list(zip(TEXTS, TEXTS[::-1], strict=True)) if pairs else TEXTS
    assert predictor.short_cut() and predictor.score(texts).cut.any()
    assert_same_bits(predictor, texts)


def test_a_head_that_mixes_the_columns_takes_the_usual_path(student):
    head = linear_head(np.random.default_rng(1).normal(size=(3, WIDTH)), np.zeros(3), "single")
    predictor = replace(student(), head=head)
    assert predictor.short_cut() is None
    assert_same_bits(predictor, TEXTS)


def test_windows_take_the_usual_path(student):
    predictor = replace(student(), windows=4)
    assert predictor.short_cut() is None
    assert_same_bits(predictor, TEXTS)


def test_a_file_is_scored_by_the_short_cut_and_its_unsure_rows_are_handed_on(student, tiny_folder, tmp_path):
    first, texts = student(), [*TEXTS[:300], *TEXTS[:20]]
    margin = float(np.median(first.score(texts).margin))
    cascade = replace(first, handoff=Handoff(margin, load_classifier(tiny_folder)))
    write_table(texts, tmp_path / "in.csv")
    score_to_file(cascade, Request(source=str(tmp_path / "in.csv"), out=str(tmp_path / "out.parquet")))
    found, expected = pq.read_table(tmp_path / "out.parquet").to_pydict(), cascade.run(cascade.prepare(texts))
    assert found["stage"] == expected.stage.tolist() and set(found["stage"]) == {1, 2}
    assert np.array_equal(np.array([found[f"p_{name}"] for name in CLASSES]).T, expected.probabilities)


def with_rarity(predictor):
    """As a student whose pool had only the tiny topics' words."""
    reader, texts = predictor.readers[0], TEXTS[:300]
    training, held_out = reader.prompts(texts[:250])[0], reader.prompts(texts[250:])[0][0]
    rarity = Rarity.fit(training, held_out, reader.encoder.tokenizer, reader.encoder.spec.special.unknown)
    familiar = TrainingProfile(
        np.ones((1, WIDTH)), np.zeros(1), token_costs=rarity.costs, rarity_limit=[rarity.limit]
    )
    return replace(predictor, novelty=Novelty(familiar))


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_rare_tokens_lower_the_confidence_and_change_no_label(student, kind):
    strange = ["asdf qwer zxcv", "Wo ist mein Paket geblieben?", "rain " + "😡 " * 400, "xq " * 300]
    plain, texts = student(kind), [*strange, *tiny.examples(20, seed=3)[0]]
    before, after = plain.score(texts), (guarded := with_rarity(plain)).score(texts)
    assert after.labels() == before.labels()
    assert before.confidence[:4].max() > 0.9 and after.confidence[:4].max() < 0.6
    assert np.array_equal(after.probabilities[4:], before.probabilities[4:])
    assert (guarded.margins(after) == -1).tolist() == [True] * 4 + [False] * 60
    assert_same_bits(guarded, [*texts, *ODD, "😡", "Мой заказ"])
    assert np.array_equal(guarded.score(texts, progress=True, novelty=True).fused, after.fused)


def test_a_cascade_hands_on_texts_with_rare_tokens(student, tiny_folder):
    cascade = replace(with_rarity(student()), handoff=Handoff(0, load_classifier(tiny_folder)))
    assert cascade.score(["Wo ist mein Paket geblieben?", *TEXTS[:40]]).stage.tolist() == [2] + [1] * 40
