"""Cascades, novelty, stored limits and drift, through the server."""

import asyncio
import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.serving.servers import wait_until
from mpd import MPDClassifier
from mpd.inference import explain
from mpd.inference.embedder import Embedder
from mpd.inference.scores import Scores
from mpd.serving.contract import RequestOptions
from mpd.serving.server import metrics
from mpd.serving.server.batcher import TURN_SIZE, InlineBatcher
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.tasks.label_space import MultiLabel
from tests import tiny
from tests.serving_support import TEXTS, Held, classify, in_process, probabilities, slow_texts, static_student
from tests.stored_folders import joined, with_head, with_limits, with_stage

pytestmark = pytest.mark.slow

ASKED = [*TEXTS, *tiny.examples(8, seed=6)[0], TEXTS[0]]


@pytest.fixture(scope="module")
def folders(tiny_folder, tiny_model, tmp_path_factory):
    root, teacher = tmp_path_factory.mktemp("stages"), load_classifier(tiny_folder)
    MPDClassifier(model=tiny_model("bert")).fit(*tiny.examples()).save(root / "small")
    static = static_student(tiny_folder, tiny_model)
    for name, first in ("cascade", load_classifier(root / "small")), ("light", static):
        margin = np.median(first.space.margin(first.score(ASKED).probabilities)) + 1e-6
        save_classifier(joined(first, margin, teacher), root / name)
    save_classifier(static, root / "static")
    scores = teacher.score(ASKED, novelty=True)
    limits = {
        "threshold": float(np.median(scores.confidence)),
        "max_novelty": float(np.median(scores.novelty)),
    }
    save_classifier(with_limits(teacher, **limits), root / "calibrated")
    save_classifier(
        with_stage(teacher, novelty=None),
        root / "bare",
        keep_examples=False,
    )
    return {"topics": tiny_folder} | {
        name: root / name for name in ("cascade", "light", "static", "calibrated", "bare")
    }


@pytest.fixture(scope="module")
def server(folders):
    with in_process(folders) as up:
        yield up


def infer(server, model, texts, **more):
    text = {"name": "text", "datatype": "BYTES", "shape": [len(texts)], "data": texts}
    reply = server.http.post(f"/v2/models/{model}/infer", json={"inputs": [text], **more})
    assert reply.status_code == 200, reply.text
    return {tensor["name"]: tensor["data"] for tensor in reply.json()["outputs"]}


@pytest.mark.parametrize("name", ["topics", "cascade", "light", "static", "calibrated"])
@pytest.mark.parametrize(
    "limits",
    [{}, {"novelty": True}, {"max_novelty": 0.5, "threshold": 0}, {"max_novelty": 1, "threshold": 0.9}],
)
def test_both_routes_refuse_as_the_library_does(server, folders, name, limits):
    model, threshold, most = (
        load_classifier(folders[name]),
        limits.get("threshold"),
        limits.get("max_novelty"),
    )
    scores = model.score(ASKED, novelty=model.check_limits(threshold, most) or "novelty" in limits)
    expected = scores.records(threshold, None, most)
    assert classify(server, ASKED, model=name, **limits).json()["results"] == expected
    outputs = infer(server, name, ASKED, parameters=limits)
    assert outputs["label"] == [record["label"] or "" for record in expected]
    for key in "novelty", "stage":
        assert outputs.get(key) == (pytest.approx([r[key] for r in expected]) if key in expected[0] else None)
    if name == "calibrated" and not limits:
        assert {label == "" for label in outputs["label"]} == {True, False}
    if name in ("cascade", "light"):
        assert set(outputs["stage"]) == {1, 2}


def test_an_old_request_gets_the_fields_that_it_got(server):
    (result,) = classify(server, ["rain"], model="topics").json()["results"]
    assert list(result) == ["label", "confidence", "probabilities", "cut"]
    assert list(infer(server, "topics", ["rain"])) == ["label", "probabilities", "cut", "fingerprint"]
    assert list(infer(server, "topics", ["rain"], outputs=[{"name": "novelty"}])) == ["novelty"]


def test_limits_are_described_and_bad_ones_refused(server, folders):
    stored, described = (
        load_classifier(folders["calibrated"]),
        server.http.get("/v1/models/calibrated").json(),
    )
    config = server.http.get("/v2/models/calibrated/config").json()["parameters"]
    for name in "threshold", "max_novelty":
        assert described[name] == json.loads(config[name]["string_value"]) == getattr(stored.limits, name)
    for options in {"novelty": True}, {"max_novelty": 0.9}:
        assert "can't measure novelty" in classify(server, ["rain"], model="bare", **options).json()["error"]
    for parameters in {"threshold": 2}, {"threshold": True}, {"max_novelty": "nan"}, {"novelty": "yes"}:
        with pytest.raises(AssertionError, match=r"from 0 to 1|true or false"):
            infer(server, "topics", ["rain"], parameters=parameters)


@pytest.mark.parametrize("name", ["cascade", "light"])
def test_a_large_request_comes_back_in_order_from_its_slices(server, folders, monkeypatch, name):
    monkeypatch.setattr("mpd.serving.server.stage.BATCHED_TURN_SIZE", 300)
    monkeypatch.setattr("mpd.serving.server.stage.TURN_SIZE", 300)
    monkeypatch.setattr("mpd.serving.server.json_routes.TURN_SIZE", 100)
    model = load_classifier(folders[name]).without_rows()
    expected = explain.explain(model, ASKED)
    assert classify(server, ASKED, model=name, explain=True).json()["results"] == expected
    assert classify(server, ASKED, model=name).json()["results"] == model.score(ASKED).records()


@pytest.mark.parametrize("name", ["cascade", "light"])
def test_an_easy_text_passes_hard_ones_which_share_a_batch(server, folders, monkeypatch, name):
    texts = tiny.examples(8, seed=6)[0]
    scores = load_classifier(folders[name]).score(texts)
    easy, hard = (np.flatnonzero(scores.stage == stage)[:4] for stage in (1, 2))
    model = server.registry.models[name]
    teacher, waiting = model.encoders[-1], server.registry.models["topics"].workers.backlog.reservations
    held = Held(monkeypatch, teacher, "encode")
    with ThreadPoolExecutor(5) as pool:
        try:
            pool.submit(classify, server, slow_texts(1), model="topics")
            wait_until(lambda: held.calls)
            handed_on = [pool.submit(classify, server, [texts[row]], model=name) for row in hard]
            wait_until(lambda: len(waiting) == 1 + len(hard))
            (result,) = classify(server, [texts[easy[0]]], model=name).json()["results"]
            assert result["stage"] == 1 and not any(future.done() for future in handed_on)
        finally:
            held.go.set()
    for row, future in zip(hard, handed_on, strict=True):
        np.testing.assert_array_equal(probabilities(future.result()), scores.probabilities[[row]])
    assert len(held.calls) - 1 < len(hard) == 4


def test_a_static_models_requests_are_scored_together_and_a_bad_one_fails_alone(folders, monkeypatch):
    model = load_classifier(folders["static"])
    requests, expected = (
        [ASKED[:1], ASKED[1:4], ASKED[4:5]],
        model.score(ASKED[:5], novelty=True).records(),
    )
    (watched := Held(monkeypatch, Embedder, "tokenize")).go.set()

    async def gather(size, *more):
        watched.calls.clear()
        batcher = InlineBatcher(model.first, novelty=True)
        batcher.submit(["left"], 1).cancel()
        futures = [batcher.submit(texts, size) for texts in (*requests, *more)]
        results = await asyncio.gather(*futures, return_exceptions=True)
        assert [record for scores in results[:3] for record in scores.records()] == expected
        return [len(texts) for _, texts in watched.calls], results[3:]

    assert asyncio.run(gather(10)) == ([5], [])
    assert asyncio.run(gather(TURN_SIZE // 2)) == ([4, 1], [])
    batches, (failed,) = asyncio.run(gather(10, [None]))
    assert batches == [6, 1, 3, 1, 1] and isinstance(failed, Exception)


def test_drift_adds_up_the_answers(folders):
    with in_process({"watched": folders["cascade"]}) as server:
        assert (
            server.metric("mpd_class_texts_total") == 0 and 'label="food"' in server.http.get("/metrics").text
        )
        scores = load_classifier(folders["cascade"]).score(ASKED, novelty=True)
        threshold, most = float(np.median(scores.confidence)), float(np.median(scores.novelty))
        classify(server, ASKED[:9])
        classify(server, ASKED[9:], threshold=threshold, max_novelty=most)
        limited, chosen = np.arange(len(ASKED)) >= 9, np.array(scores.labels())
        limited &= ~scores.unreadable
        novel, unsure = limited & (scores.novelty > most), limited & (scores.confidence < threshold)
        for label in scores.space.classes:
            own = chosen == label
            sums = {
                "texts": own,
                "refused": novel | unsure,
                "confidence": scores.confidence,
                "novelty": scores.novelty,
            }
            for name, values in sums.items():
                assert server.metric(f"mpd_class_{name}_total", label=label) == pytest.approx(
                    values[own].sum()
                )
        assert server.metric("mpd_refused_total", reason="unreadable") == scores.unreadable.sum() > 0
        assert server.metric("mpd_refused_total", reason="novelty") == novel.sum()
        assert server.metric("mpd_refused_total", reason="threshold") == (unsure & ~novel).sum()
        assert server.metric("mpd_confidence_bucket", le="0.9") == (scores.confidence <= 0.9).sum()
        assert server.metric("mpd_novelty_bucket", le="0.95") == (scores.novelty <= 0.95).sum()
        assert server.metric("mpd_stage_texts_total", stage="2") == (scores.stage == 2).sum()

        page = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
        served = set(re.findall(r"(?m)^(?:# TYPE )?(mpd_\w+)", server.http.get("/metrics").text))
        assert set(re.findall(r"\bmpd_\w+", page)) <= served


def test_drift_has_a_bounded_number_of_series(tiny_folder):
    classes = [f"class {number}" for number in range(2000)]
    counts = metrics.DriftMetrics(
        with_head(with_stage(load_classifier(tiny_folder), novelty=None), space=MultiLabel(classes))
    )
    given = np.zeros((2, len(classes)), np.float32)
    given[0, [3, 1500]], given[1, 1999] = 1, 1
    counts.add(Scores(MultiLabel(classes), given, given, np.zeros(2, bool)), RequestOptions())
    families = {family.name: family.samples for family in metrics.DriftCollector({"many": counts}).collect()}
    assert len(families["mpd_class_texts"]) == metrics.MAX_CLASS_SERIES + 1
    assert {s.labels["label"]: s.value for s in families["mpd_class_texts"] if s.value} == {
        "class 3": 1,
        "(other)": 2,
    }


def test_nan_scores_are_the_servers_fault(tiny_folder):
    with in_process({"topics": tiny_folder}) as server:
        head = server.registry.models["topics"].model.first.head
        object.__setattr__(head, "biases", np.float32([0, np.nan, 0]))
        reply = classify(server, ["rain"])
    assert (reply.status_code, "NaN" in reply.text) == (500, True)
