"""MPDClassifier, on tiny models."""

import random
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array
from sklearn.metrics import accuracy_score
from sklearn.preprocessing import MultiLabelBinarizer

from mpd import MPDClassifier, MPDError, Task
from mpd.evaluation.metrics import evaluate
from mpd.storage.loading import load_classifier
from mpd.tasks.label_space import Regression
from tests import tiny
from tests.stored_folders import with_head

TEXTS, LABELS = tiny.examples()
NEW, NEW_LABELS = tiny.examples(20, seed=5)


@pytest.fixture
def make(tiny_model):
    return lambda **settings: MPDClassifier(**{"model": tiny_model(), "device": "cpu", **settings})


@pytest.fixture(scope="module")
def topics(tiny_folder):
    return MPDClassifier.load(tiny_folder, device="cpu")


@pytest.mark.parametrize("recipe", ["auto", "paper"])
@pytest.mark.parametrize("passes", ["shared", "separate"])
def test_it_learns_and_the_same_seed_gives_the_same_classifier(make, recipe, passes):
    first, second = (make(recipe=recipe, passes=passes).fit(TEXTS, LABELS) for _ in range(2))
    assert first.score(NEW, NEW_LABELS) > 0.7
    np.testing.assert_array_equal(first.predict_proba(NEW), second.predict_proba(NEW))


def test_another_seed_gives_the_papers_recipe_another_start(make):
    first, second = (make(recipe="paper", seed=seed).fit(TEXTS, LABELS).predict_proba(NEW) for seed in (0, 1))
    assert not np.allclose(first, second)


@pytest.mark.parametrize("kind", [*tiny.ARCHITECTURES[1:], "sentence"])
@pytest.mark.slow
def test_every_architecture_trains_saves_and_loads(make, tiny_model, kind, tmp_path):
    model = make(model=tiny_model(kind)).fit(TEXTS, LABELS)
    model.save(tmp_path)
    assert model.score(TEXTS, LABELS) > 0.8
    np.testing.assert_array_equal(MPDClassifier.load(tmp_path).predict_proba(NEW), model.predict_proba(NEW))


def test_a_checkpoint_with_no_lm_head_gives_no_label_word_scores_and_says_so(
    make, tiny_model, tmp_path, caplog
):
    caplog.set_level("INFO", "mpd")
    tiny.write_model("sentence", tmp_path)
    (tmp_path / "1_Pooling" / "config.json").unlink()
    assert make(model=tmp_path).fit(TEXTS, LABELS).choices_["label_words"] == []
    assert "neither a masked model nor a sentence model" in caplog.text


def test_a_text_scores_the_same_alone_in_any_batch_and_from_eight_threads(topics):
    texts = [*NEW[:20], "storm " * 700]
    together = topics.predict_proba(texts)
    with ThreadPoolExecutor(8) as pool:
        alone = np.concatenate(list(pool.map(lambda text: topics.predict_proba([text]), texts)))
    np.testing.assert_array_equal(alone, together)
    assert [record["cut"] for record in topics.classify(texts)] == [False] * 20 + [True]


def test_many_blocks_of_texts_keep_their_order(topics, monkeypatch):
    expected = topics.predict_proba(NEW)
    monkeypatch.setattr("mpd.inference.embedder.BLOCK", 7)
    monkeypatch.setattr("mpd.inference.stage.BLOCK", 7)
    for progress in False, True:
        np.testing.assert_array_equal(topics.set_params(progress=progress).predict_proba(NEW), expected)
    assert topics.set_params(progress=False).predict_proba([]).shape == (0, 3)


@pytest.mark.parametrize("names", [(10, 2, 1), (True, False, False), ("b", "007", "a"), (0.5, 2.0, 1.0)])
def test_labels_keep_their_type_and_column_when_saved(make, names, tmp_path):
    labels = [dict(zip(tiny.TOPICS, names, strict=True))[label] for label in LABELS]
    make().fit(TEXTS, labels).save(tmp_path)
    loaded = MPDClassifier.load(tmp_path)
    assert loaded.classes_.tolist() == sorted(set(names))
    assert {type(label) for label in loaded.predict(NEW).tolist()} == {type(names[0])}
    assert loaded.predict(NEW).tolist() == loaded.classes_[loaded.predict_proba(NEW).argmax(axis=1)].tolist()
    assert loaded.score(TEXTS, labels) > 0.8


@pytest.mark.parametrize(
    ("texts", "labels", "message"),
    [
        ("good", ["a"], "not one str"),
        (["good", None], ["a", "b"], "index 1, the text is missing"),
        (["good", " "], ["a", "b"], "index 1, the text is empty"),
        (["good", "\ud800"], ["a", "b"], "not valid Unicode"),
        (["good", ("a", "b")], ["a", "b"], "index 1 holds a pair"),
        (["good", "bad"], ["a"], "2 texts and 1 labels"),
        (["good", "bad"], ["a", "a"], "two classes or more"),
        (["good", "bad"], ["a", 1], "mix strings and numbers"),
        (["good", "bad"], ["a", float("nan")], "index 1, the label is nan"),
        (["good", "bad"], None, "name the classes"),
    ],
)
def test_bad_rows_are_named(make, texts, labels, message):
    with pytest.raises(MPDError, match=message):
        make().fit(texts, labels)


def test_bad_settings_are_named(make):
    with pytest.raises(MPDError, match="recipe is one of auto, paper"):
        make(recipe="best").fit(TEXTS, LABELS)
    with pytest.raises(MPDError, match="seed is a whole number"):
        make(seed=None).fit(TEXTS, LABELS)
    with pytest.raises(MPDError, match="templates are for pairs"):
        make(task="rte").fit(TEXTS, LABELS)


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("predict", {"X": None}, "list of texts"),
        ("predict", {"X": NEW, "threshold": {"food": 0.5}}, "threshold is a probability"),
        ("predict", {"X": NEW, "max_novelty": 95}, "max_novelty is a share"),
        ("classify", {"X": NEW, "top_k": "2"}, "top_k must be"),
        ("explain", {"X": NEW, "neighbours": None}, "neighbours must be"),
        ("score", {"X": NEW, "y": LABELS}, "60 texts and 24 labels"),
        ("score", {"X": [], "y": []}, "no texts"),
        ("score", {"X": NEW, "y": None}, "list of labels"),
        ("add_examples", {"X": [], "y": []}, "nothing to change"),
        ("add_examples", {"remove": "food"}, "remove is a list"),
        ("add_examples", {"rename": {"fod": "meals"}}, "no class 'fod'"),
        ("fit", {"classes": "food,sport"}, "list of labels"),
        ("save", {"folder": None}, "Expected a path"),
        ("load", {"folder": None}, "Expected a path"),
    ],
)
def test_bad_arguments_are_named(topics, method, arguments, message):
    with pytest.raises(MPDError, match=message):
        getattr(topics, method)(**arguments)


def test_pairs_are_explicit(topics, tiny_pair_folder):
    pairs = MPDClassifier.load(tiny_pair_folder)
    assert len(topics.predict(["good", "bad"])) == 2
    table = pd.DataFrame({"a": ["good"], "b": ["bad"]})
    np.testing.assert_array_equal(pairs.predict_proba(table), pairs.predict_proba([("good", "bad")]))
    with pytest.raises(MPDError, match="Expected pairs"):
        pairs.predict(["good", "bad"])


def test_nan_is_an_error_and_never_a_class(tiny_folder):
    model = load_classifier(tiny_folder)
    broken = with_head(model, biases=np.float32([0, np.nan, 0]))
    with pytest.raises(MPDError, match="NaN"):
        broken.score(["rain"])


def test_top_k_and_abstaining(topics):
    chances = topics.predict_proba(NEW)
    threshold = float(np.median(chances.max(axis=1)))
    assert [label is None for label in topics.predict(NEW, threshold)] == (
        chances.max(1) < threshold
    ).tolist()
    assert list(topics.classify(NEW[:1], top_k=2)[0]["probabilities"].values()) == sorted(chances[0])[:0:-1]


def test_a_limit_on_novelty_refuses_the_unfamiliar_texts(topics):
    texts = [*NEW[:9], "Q7 #@ zx 99 !?"]
    novelty = topics.novelty(texts)
    limit = float(np.median(novelty))
    assert novelty[-1] == novelty.max() > limit
    labels = topics.predict(texts, max_novelty=limit).tolist()
    assert labels == np.where(novelty > limit, None, topics.predict(texts)).tolist()
    records = topics.classify(texts, max_novelty=limit)
    assert [(record["label"], record["novelty"]) for record in records] == list(
        zip(labels, novelty, strict=True)
    )


def test_classes_are_renamed_merged_and_removed(topics):
    renamed = copy(topics).add_examples(rename={"food": "meals"})
    assert renamed.score(NEW, [label.replace("food", "meals") for label in NEW_LABELS]) > 0.7
    assert copy(topics).add_examples(rename={"food": "sport"}).classes_.tolist() == ["sport", "weather"]
    assert copy(topics).add_examples(remove=["sport"]).classes_.tolist() == ["food", "weather"]


@pytest.mark.parametrize("form", ["lists", "generator", "sparse", "frame", "named"])
def test_an_indicator_matrix_keeps_its_columns_in_every_form(make, form):
    names = ["weather", "unused", "food", "sport"]
    matrix = (np.array(LABELS)[:, None] == names).astype(int)
    y = {
        "generator": (row for row in matrix.tolist()),
        "sparse": csr_array(matrix),
        "frame": pd.DataFrame(matrix, columns=names),
    }.get(form, matrix.tolist())
    classifier = make().fit(TEXTS, y, classes=names if form == "named" else None)
    assert classifier.classes_.tolist() == (names if form in ("frame", "named") else [0, 1, 2, 3])
    assert classifier.score(TEXTS, matrix) == accuracy_score(matrix, classifier.predict(TEXTS)) > 0.8


def test_shots_keeps_the_first_rows_of_each_class(make):
    few, first = make(shots=2).fit(TEXTS, LABELS), make().fit(TEXTS[:6], LABELS[:6])
    np.testing.assert_array_equal(few.predict_proba(NEW), first.predict_proba(NEW))


def test_several_labels_a_text(make, tiny_model, tmp_path):
    rng = random.Random(0)
    labels = [sorted(rng.sample(list(tiny.TOPICS), rng.randint(0, 2))) for _ in range(260)]
    texts = [
        " ".join(["It was", *(w for label in row for w in rng.choices(tiny.TOPICS[label], k=5))])
        for row in labels
    ]
    make(model=tiny_model("sentence")).fit(texts[:200], labels[:200]).save(tmp_path)
    loaded = MPDClassifier.load(tmp_path)
    assert loaded.score(texts[200:], labels[200:]) > 0.8 and loaded.predict(["It was"]).tolist() == [[]]
    matrix = MultiLabelBinarizer().fit_transform(labels)
    make().fit(texts[:150], matrix[:150]).save(tmp_path / "matrix")
    loaded = MPDClassifier.load(tmp_path / "matrix").add_examples(texts[150:200], matrix[150:200])
    assert (loaded.predict(texts[200:]) == matrix[200:]).mean() > 0.8


def test_zero_shot_needs_names_and_learns_rows_later(make):
    assert make().fit(classes=list(tiny.TOPICS)).add_examples(TEXTS, LABELS).score(NEW, NEW_LABELS) > 0.7
    with pytest.raises(MPDError, match="names are words"):
        make().fit(classes=[1, 2])


def test_adding_a_class_encodes_only_the_new_rows_and_equals_training_at_once(make, tmp_path, monkeypatch):
    task = Task(["{text} It was {mask}."])
    order = sorted(range(24), key=lambda row: LABELS[row] == "sport")
    texts, labels = [TEXTS[row] for row in order], [LABELS[row] for row in order]
    expected = make(task=task).fit(texts, labels).predict_proba(NEW)
    make(task=task).fit(texts[:16], labels[:16]).save(tmp_path)
    grown, encoded = MPDClassifier.load(tmp_path), []
    encoder = grown._model.first.embedder.first.encoder
    encode = encoder.encode
    monkeypatch.setattr(encoder, "encode", lambda prompts: encoded.append(len(prompts)) or encode(prompts))
    grown.add_examples(texts[16:], labels[16:])
    assert encoded == [8, 1]  # the new rows, and the empty text
    np.testing.assert_array_equal(grown.predict_proba(NEW), expected)


def test_the_parts_of_an_explanation_add_up_to_the_score(make):
    classifier = make(max_length=48, windows=4).fit(TEXTS, LABELS)
    texts = [TEXTS[4], " ".join(NEW[:8])]
    explanations = classifier.explain(texts, neighbours=2)
    for explanation, scores in zip(explanations, classifier.decision_function(texts), strict=True):
        assert explanation["classes"][0]["label"] == explanation["label"]
        for found in explanation["classes"]:
            total = found["bias"] + sum(
                view["transport"] + sum(view["words"].values()) for view in found["views"]
            )
            assert total == pytest.approx(scores[classifier.classes_ == found["label"]][0], abs=1e-5)
            assert np.sum([view["plan"] for view in found["views"]]) == pytest.approx(1, abs=1e-5)
    assert explanations[0]["nearest"][0] == {
        "text": TEXTS[4],
        "label": LABELS[4],
        "similarity": pytest.approx(1, abs=1e-3),
    }


@pytest.mark.slow
def test_a_sentence_encoder_is_taken_only_where_it_helps(make, tiny_model):
    # This template leaves room for eight tokens, so the masked model sees only the filler.
    blind = Task(["{text}" + " rain" * 501 + " {mask}"])
    texts = ["It was very very very very very very very " + text for text in TEXTS]
    helped = make(task=blind, sentence_model=tiny_model("sentence")).fit(texts, LABELS)
    assert (
        any("sentence" in model for model in helped.choices_["models"]) and helped.score(texts, LABELS) > 0.9
    )
    noise = random.Random(0).sample(LABELS, len(LABELS))
    assert len(make(sentence_model=tiny_model("sentence")).fit(TEXTS, noise).choices_["templates"]) == 3


def test_a_regression_head_gives_a_mix_of_its_two_ends(tiny_pair_folder):
    model, pairs = load_classifier(tiny_pair_folder), tiny.pair_examples(2)[0]
    scale = with_head(model, space=Regression([1.0, 5.0]))
    expected = 1 + 4 * model.score(pairs).probabilities[:, 1]
    np.testing.assert_allclose(scale.score(pairs).labels(), expected, atol=1e-6)
    assert evaluate((2 * expected).tolist(), scale.score(pairs))["pearson"] == pytest.approx(1)
