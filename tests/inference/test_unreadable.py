"""A text that the model can't read gets no label, from any kind of classifier and by any route."""

from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest

from mpd import MPDClassifier
from mpd.inference.novelty import fit_novelty
from mpd.inference.scores import UNREADABLE
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.request import Request
from mpd.serving.client import Client
from tests import tiny
from tests.serving_support import classify, in_process
from tests.stored_folders import FORMAT_1, joined, stored, with_embedder, with_stage

TEXTS = ["rain cloud", "😡", "soup and bread 👍", "พัสดุยังมาไม่ถึง", "Мой заказ не пришёл", "goal"]
EXPECTED = [False, True, False, True, True, False]


def assert_refused(records):
    assert [record["label"] is None for record in records] == EXPECTED
    assert [record.get("reason") for record in records] == [UNREADABLE if x else None for x in EXPECTED]
    for record in np.array(records)[EXPECTED]:
        assert len(set(record["probabilities"].values())) == 1 and record["confidence"] <= 0.5


@pytest.mark.parametrize("kind", ["plain", "multi-label", "regression", "two-encoders", "student"])
def test_every_kind_refuses_them_unless_both_limits_are_turned_off(kind):
    scores = stored(kind).score(TEXTS)
    assert_refused(scores.records())
    assert scores.refused(threshold=0).tolist() == scores.refused(max_novelty=1).tolist() == EXPECTED
    assert None not in scores.labels(0, 1) + scores.with_limits(0, 1).labels()
    assert kind != "multi-label" or scores.labels(0, 1)[1] == []


def test_windows_progress_bars_and_parts_of_a_job_give_the_same():
    model = with_embedder(stored("plain"), windows=3)
    scores = model.score(TEXTS, progress=True, novelty=True)
    assert_refused(scores.records())
    assert (scores.novelty[EXPECTED] == 1).all()
    assert model.score(model.first.embedder.tokenize(TEXTS).take(np.array([3, 0]))).unreadable.tolist() == [
        True,
        False,
    ]


def test_a_pair_needs_both_its_texts():
    pairs = [("rain", text) for text in TEXTS]
    model = stored("student")
    layouts = type(reader := model.first.embedder.first).of(
        reader.encoder, "", ["{text} {text2}"], True, None
    )
    assert_refused(with_embedder(model, readers=[layouts], pairs=True).score(pairs).records())


def test_only_what_is_left_after_stripping_counts():
    model = stored("plain")
    reader = replace(
        model.first.embedder.first,
        preparation=replace(model.first.embedder.first.preparation, strip=["html"]),
    )
    page = '<div class="message body" style="color: black">Мой заказ</div>'
    assert with_embedder(model, readers=[reader]).score([page]).labels() == [None]


def test_a_cascade_hands_them_on_whatever_its_threshold():
    scores = joined(stored("student"), 0, stored("plain")).score(TEXTS)
    assert_refused(scores.records())
    assert (scores.stage == 2).tolist() == EXPECTED


def test_a_classifier_answers_in_a_spelled_out_script_that_it_was_trained_on():
    texts = [f"заказ номер {number}" for number in range(6)]
    plain = stored("plain")
    model = with_stage(plain, novelty=fit_novelty(plain.first.embedder, texts, np.eye(3)[np.arange(6) % 3]))
    assert model.score(TEXTS).unreadable.tolist() == [False, True, False, True, False, False]


@pytest.mark.parametrize("kind", ["plain", "multi-label", "regression"])
def test_scoring_a_file_gives_the_reason_and_counts_no_failure(kind, tmp_path):
    source = tiny.write_rows(tmp_path / "in.jsonl", [*TEXTS, ""], [0] * 7)
    request = Request(source=str(source), out=str(tmp_path / "out.parquet"))
    summary = score_to_file(stored(kind), request)
    found = pq.read_table(tmp_path / "out.parquet").to_pydict()
    assert [label is None for label in found["prediction"]] == [*EXPECTED, True]
    assert [error == UNREADABLE for error in found["score_error"]] == [*EXPECTED, False]
    assert (summary.unreadable, summary.abstained, summary.failed, len(summary.failures)) == (3, 3, 1, 1)


@pytest.mark.parametrize("kind", ["plain", "multi-label", "regression"])
def test_the_server_and_its_client_refuse_them(kind):
    with in_process({kind: FORMAT_1 / kind}) as server:
        assert_refused(classify(server, TEXTS).json()["results"])
        client = Client(str(server.http.base_url), kind)
        assert_refused(client.classify(TEXTS))
        assert None not in client.predict(TEXTS, threshold=0, max_novelty=1)
        assert server.metric("mpd_refused_total", reason="unreadable") == 9
        assert server.metric("mpd_refused_total", reason="novelty") == 0


def test_they_count_towards_no_classs_share(tiny_model):
    classifier = MPDClassifier(model=tiny_model("sentence")).fit(*tiny.examples(100))
    texts = tiny.examples(200, seed=4)[0]
    assert classifier.class_shares([*texts, *["😡"] * 200]) == classifier.class_shares(texts) != []
