"""The portable files give the library's answers, for every kind of classifier."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
from transformers import AutoModel

from mpd import MPDClassifier, Task
from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.lexical import Lexical, ngrams
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty, TrainingProfile
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts.rarity import Rarity
from mpd.static import bigram_slots
from mpd.static.export import StaticTable, export_static
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import LabelSpace, MultiLabel
from tests import tiny
from tests.portable.running import TYPED, assert_same_answers, config_of, run, run_stage
from tests.stored_folders import TEXTS, stored, with_embedder, with_head, with_limits, with_stage

PATHS = ["a > x > 1", "b", "a > y", "c > x", "a > x > 2", "c > y", "c > z"]
POOL = tiny.examples(20)[0]


def fitted(model, rows=None, task=None, **settings):
    classifier = MPDClassifier(task, model, device="cpu", precision="fp32", **settings)
    return classifier.fit(*rows or tiny.examples())._model


@pytest.fixture(scope="module")
def masked(tiny_model):
    return fitted(tiny_model(), sentence_model=None)


def test_templates_preparation_truncation_and_the_discount_are_carried(masked, tmp_path):
    scores = assert_same_answers(masked, tmp_path, TEXTS + TYPED)
    undiscounted = masked.first.head.probabilities(scores.fused)
    assert np.abs(scores.probabilities - undiscounted).max() > 0.05 and scores.cut.any()
    assert scores.unreadable.sum() == 3
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.onnx", "tokenizer.json"]


def test_the_discount_goes_to_a_none_label(masked, tmp_path):
    model = with_head(masked, space=masked.space.changed(none="sport"))
    scores = assert_same_answers(model, tmp_path, TYPED)
    assert scores.labels() != masked.score(TYPED).labels() and config_of(tmp_path)["none_label"] == "sport"


def test_int8_has_only_standard_operators_and_no_batch_changes_an_answer(tiny_folder, tmp_path):
    assert_same_answers(load_classifier(tiny_folder, "cpu"), tmp_path, TEXTS, atol=0.02)
    graph = onnx.load(tmp_path / "model.onnx", load_external_data=False)
    onnx.checker.check_model(graph, full_check=True)
    assert [opset.domain for opset in graph.opset_import] == [""]
    assert "MatMulInteger" in {node.op_type for node in graph.graph.node}
    assert [one.name for one in graph.graph.input] == ["input_ids", "attention_mask"]
    assert graph.graph.output[0].name == "probabilities"
    together = run(tmp_path, TEXTS, side="left")["probabilities"]
    np.testing.assert_allclose(run(tmp_path, TEXTS[:1])["probabilities"], together[:1], atol=1e-5)
    assert run(tmp_path, [""])["refused"].all()


@pytest.mark.parametrize("kind", ["sentence", "t5"])
def test_a_sentence_model_and_a_model_with_a_pass_for_each_template(tiny_model, tmp_path, kind):
    task = Task(templates=["{text} It was {mask}.", "{mask} topic {text}"])
    model = fitted(tiny_model(kind), task=task, sentence_model=None)
    assert_same_answers(model, tmp_path, TEXTS + TYPED[:5])
    assert bool(len(model.first.novelty.profile.axes)) == (kind == "sentence")


@pytest.mark.slow
def test_a_traced_decoder_with_no_special_tokens(tmp_path):
    model = fitted(tiny.write_other_model("gpt2", AutoModel, tmp_path / "model", frame=False))
    assert_same_answers(model, tmp_path / "out", [*TEXTS, *TYPED[:5]])


def test_a_template_that_starts_with_the_text_keeps_the_novelty_of_its_first_word(tiny_model, tmp_path):
    model = fitted(tiny_model(), task=Task(templates=["{text} It was {mask}."]), sentence_model=None)
    assert len(model.first.novelty.profile.word_cosines)
    assert_same_answers(
        model, tmp_path, [*TEXTS, *TYPED, "storm", "rainsoup, rice", "Topicé wind", "cheeseeee goal"]
    )
    assert len(config_of(tmp_path)["stages"][0]["inputs"]) == 1


@pytest.mark.parametrize(("kind", "inputs"), [("roberta", 1), ("xlm-roberta", 2)])
def test_a_masked_model_with_a_sentence_model(tiny_model, tmp_path, kind, inputs):
    task = Task(templates=["{text} It was {mask}."])
    masked, sentence = (fitted(tiny_model(one), task=task, sentence_model=None) for one in (kind, "sentence"))
    both = with_embedder(sentence, readers=[masked.first.embedder.first, sentence.first.embedder.first])
    model = with_head(both, words=masked.first.head.words)
    assert_same_answers(model, tmp_path, [*TEXTS, *TYPED, "rain.", "猫", "犬。", "rain\x01"])
    assert len(config_of(tmp_path)["stages"][0]["inputs"]) == inputs


def test_the_lexical_view_reads_past_the_models_tokens(masked, tmp_path):
    texts, rng = [*TEXTS, *TYPED, "rice " * 600 + "goal match"], np.random.default_rng(0)
    keys = np.unique(np.concatenate([keys for keys, _ in ngrams(masked.first.embedder.first, texts[3:])]))
    lexical = Lexical(
        keys, rng.random(len(keys), np.float32), rng.standard_normal((len(keys), 3), np.float32)
    )
    scores = assert_same_answers(with_stage(masked, lexical=lexical), tmp_path, texts)
    assert np.abs(scores.fused - masked.score(texts).fused)[-1].max() > 0.1


@pytest.mark.parametrize("templates", [(), ["{text} {mask} {text2}", "{text2} It was {mask} {text}"]])
def test_pairs(tiny_model, tmp_path, templates):
    model = fitted(tiny_model(), tiny.pair_examples(), Task(templates=templates), max_length=40)
    long, short = "rice " * 50, "soup."
    pairs = [(long, short), (short, long), (long, long), ("rain!", "Rain frost"), ("rain", "ฝนตก")]
    assert_same_answers(model, tmp_path, tiny.pair_examples(2, seed=4)[0] + pairs)


@pytest.fixture(scope="module")
def student(tiny_model, tmp_path_factory):
    """A static student with random weights, seven classes, and the rarity of `tiny.examples`."""
    source, rng = (
        open_encoder(locate_encoder(tiny_model("sentence"), "fp32", "cpu")),
        np.random.default_rng(0),
    )
    slots = np.unique(bigram_slots(np.array([source.tokenizer.encode(" ".join(TEXTS)).ids])))
    table = StaticTable(
        rng.normal(size=(source.tokenizer.get_vocab_size(), 9)), np.ones((len(slots), 2)), slots
    )
    export_static(table, source, folder := tmp_path_factory.mktemp("static") / "encoder")
    embedder = Embedder([Reader.of(open_encoder(str(folder)), str(folder), ["{text}"], True, None)])
    head = Head.linear(LabelSpace(list("abcdefg")), np.eye(7, 9), np.zeros(7))
    features, (prompts,) = embedder.embed(POOL), embedder.tokenize(POOL).prompts
    rarity = Rarity.fit([prompts], prompts, source.tokenizer, source.spec.special.unknown)
    profile = TrainingProfile.fit(features, head.predict_proba(features))
    profile = replace(profile, token_costs=rarity.costs, rarity_limit=np.array([rarity.limit]))
    return Model([Stage(embedder, head, Novelty(profile))])


@pytest.mark.parametrize(
    ("space", "limits"),
    [
        (LabelSpace(list("abcdefg")), {"threshold": 0.5, "max_novelty": 0.8}),
        (LabelSpace(list("abcdefg")), {"threshold": 0.6, "class_thresholds": [(5, 0.1), (0, 0.05)]}),
        (LabelSpace(list("abcdefg")), {"threshold": 0, "max_novelty": 1}),
        (LabelSpace(list("abcdefg"), grades=tuple("gcabfde")), {}),
        (LabelSpace(list("abcdefg"), grades=tuple("gcabfde")), {"class_thresholds": [(2, 0.2)]}),
        (LabelSpace(PATHS, hierarchy=True), {}),
        (LabelSpace(PATHS, hierarchy=True), {"threshold": 0.6, "class_thresholds": [(1, 0.4)]}),
        (MultiLabel(list("abcdefg")), {"threshold": 0.52, "class_thresholds": [(3, 0.9)]}),
    ],
)
def test_limits_grades_and_several_labels_decide_as_in_the_library(student, tmp_path, space, limits):
    model = with_limits(with_head(student, space=space), **limits)
    scores = assert_same_answers(model, tmp_path, TYPED + tiny.examples(30, seed=3)[0])
    assert scores.rare.any() and len(set(map(str, scores.labels()))) > 3


@pytest.mark.parametrize("space", [LabelSpace, partial(LabelSpace, grades=tuple("gcabfde")), MultiLabel])
def test_each_stage_hands_on_the_same_texts_and_so_may_the_last(student, tmp_path, space):
    stage, texts = with_head(student, space=space(list("abcdefg"))).first, TYPED + POOL
    margin = float(np.median(stage.score(texts).cascade_margin)) + 1e-3
    later = replace(stage, head=replace(stage.head, temperature=0.5))
    model = Model([replace(one, min_margin=margin) for one in (stage, later)])
    scores = assert_same_answers(model, tmp_path, texts)
    assert set(scores.stage) == {1, 2} and 0 < scores.handed_on.sum() < (scores.stage == 2).sum()
    first = run_stage(tmp_path, config_of(tmp_path)["stages"][0], texts)
    assert first["refused"].tolist() == (scores.stage == 2).tolist()


@pytest.mark.parametrize("name", ["regression", "zero-shot"])
def test_folders_of_the_first_format(tmp_path, name):
    model = stored(name)
    texts = tiny.pair_examples(4)[0] if model.pairs else TEXTS
    anonymised = model.map_stages(
        lambda stage: replace(stage, novelty=stage.novelty and Novelty(stage.novelty.profile.anonymised()))
    )
    assert_same_answers(anonymised, tmp_path, texts, atol=0.01)
