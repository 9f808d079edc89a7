"""A static student's short cut, against its graph and the general head."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks.scoring import write_table
from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty, TrainingProfile
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import sentence_template
from mpd.prompts.rarity import Rarity
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Request
from mpd.static import bigram_slots, short_cut
from mpd.static.export import StaticTable, export_static
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace
from tests import tiny
from tests.stored_folders import joined, with_embedder, with_head, with_stage

CLASSES, WIDTH = sorted(tiny.TOPICS), 7
ODD = ["rain " * 400, "rain " * 9000, "x" * 20_000, "猫", "\u200b", "RAIN, Cloud!", "cafe\u0301  so\xadup"]
TEXTS = [*tiny.examples(100, seed=1)[0], *ODD]


@pytest.fixture
def student(tiny_model, tmp_path):
    def make(kind="single", pairs=False, bigrams=200):
        source = open_encoder(locate_encoder(tiny_model("sentence"), "int8", "cpu"))
        rng, ids = np.random.default_rng(0), source.tokenizer.encode(" ".join(TEXTS[:50])).ids
        slots = np.unique(bigram_slots(np.array([ids])))[:bigrams]
        tokens = rng.normal(size=(source.tokenizer.get_vocab_size(), WIDTH))
        tokens[source.tokenizer.token_to_id("rain")] = 9  # so that a long text's sums overflow 16 bits
        export_static(StaticTable(tokens, rng.normal(size=(len(slots), 3)), slots), source, tmp_path / "e")
        encoder = open_encoder(str(tmp_path / "e"), "cpu", 2)
        reader = Reader.of(encoder, "", [sentence_template(pairs)], True, None)
        head = Head.linear(LabelSpace.of(kind, CLASSES), np.eye(3, WIDTH) * 2, rng.normal(size=3))
        return Model([Stage(Embedder([reader], pairs), head)])

    return make


def assert_same_bits(model, texts):
    found, expected = model.score(texts), model.score(model.first.embedder.tokenize(texts))
    for name in "fused", "probabilities", "cut", "unreadable", "rare":
        assert np.array_equal(getattr(found, name), getattr(expected, name)), name


@pytest.mark.parametrize(
    ("kind", "pairs", "bigrams"), [("single", False, 200), ("multi", False, 0), ("single", True, 200)]
)
@pytest.mark.parametrize("block", [short_cut.BLOCK, 37])
def test_the_short_cut_gives_the_same_bits(student, monkeypatch, kind, pairs, bigrams, block):
    monkeypatch.setattr(short_cut, "BLOCK", block)
    model = student(kind, pairs, bigrams)
    texts = list(zip(TEXTS, TEXTS[::-1], strict=True)) if pairs else TEXTS
    assert model.first.short_cut and model.score(texts).cut.any()
    assert_same_bits(model, texts)


def test_the_short_cut_gives_the_same_bits_with_an_older_folders_normalised_head(student):
    plain = student()
    older = with_head(plain, layer=replace(plain.first.head.layer, norm_offset=1000.0), temperature=0.001)
    assert older.first.short_cut
    assert_same_bits(older, TEXTS)


def test_a_head_that_mixes_the_columns_takes_the_usual_path(student):
    head = Head.linear(LabelSpace(CLASSES), np.random.default_rng(1).normal(size=(3, WIDTH)), np.zeros(3))
    model = with_stage(student(), head=head)
    assert model.first.short_cut is None
    assert_same_bits(model, TEXTS)


def test_windows_take_the_usual_path(student):
    model = with_embedder(student(), windows=4)
    assert model.first.short_cut is None
    assert_same_bits(model, TEXTS)


def test_a_file_is_scored_by_the_short_cut_and_its_unsure_rows_are_handed_on(student, tiny_folder, tmp_path):
    first, texts = student(), [*TEXTS[:300], *TEXTS[:20]]
    margin = float(np.median(first.score(texts).cascade_margin))
    cascade = joined(first, margin, load_classifier(tiny_folder))
    write_table(texts, tmp_path / "in.csv")
    score_to_file(cascade, Request(source=str(tmp_path / "in.csv"), out=str(tmp_path / "out.parquet")))
    found, expected = (
        pq.read_table(tmp_path / "out.parquet").to_pydict(),
        cascade.score(first.first.embedder.tokenize(texts)),
    )
    assert found["stage"] == expected.stage.tolist() and set(found["stage"]) == {1, 2}
    assert np.array_equal(np.array([found[f"p_{name}"] for name in CLASSES]).T, expected.probabilities)


def with_rarity(model):
    """As a student whose pool had only the tiny topics' words."""
    reader, texts = model.first.embedder.first, TEXTS[:300]
    training, held_out = reader.prompts(texts[:250])[0], reader.prompts(texts[250:])[0][0]
    rarity = Rarity.fit(training, held_out, reader.encoder.tokenizer, reader.encoder.spec.special.unknown)
    profile = TrainingProfile(
        np.ones((1, WIDTH)), np.zeros(1), token_costs=rarity.costs, rarity_limit=[rarity.limit]
    )
    return with_stage(model, novelty=Novelty(profile))


@pytest.mark.parametrize("kind", ["single", "multi"])
def test_rare_tokens_lower_the_confidence_and_change_no_label(student, kind):
    strange = ["asdf qwer zxcv", "Wo ist mein Paket geblieben?", "rain " + "😡 " * 400, "xq " * 300]
    plain, texts = student(kind), [*strange, *tiny.examples(20, seed=3)[0]]
    before, after = plain.score(texts), (guarded := with_rarity(plain)).score(texts)
    assert after.labels() == before.labels()
    assert before.confidence[:4].max() > 0.9 and after.confidence[:4].max() < 0.6
    assert np.array_equal(after.probabilities[4:], before.probabilities[4:])
    assert (after.cascade_margin == -1).tolist() == [True] * 4 + [False] * 60
    assert_same_bits(guarded, [*texts, *ODD, "😡", "Мой заказ"])
    assert np.array_equal(guarded.score(texts, progress=True, novelty=True).fused, after.fused)


def test_a_cascade_hands_on_texts_with_rare_tokens(student, tiny_folder):
    cascade = joined(with_rarity(student()), 0, load_classifier(tiny_folder))
    assert cascade.score(["Wo ist mein Paket geblieben?", *TEXTS[:40]]).stage.tolist() == [2] + [1] * 40
