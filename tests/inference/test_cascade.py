"""A cascade gives each text the answer of the first stage that is sure of it."""

import numpy as np
import pytest

from mpd import MPDError
from mpd.evaluation.timing import stage_shares
from mpd.inference.explain import explain
from tests.stored_folders import TEXTS, cascade, joined, stored, with_limits

STAGES = "plain", "demonstrations", "two-encoders"


@pytest.fixture(scope="module")
def three():
    return cascade(*STAGES)


def test_all_that_is_said_of_a_text_comes_from_its_stage_in_any_batch(three):
    alone = [stored(name).score(TEXTS, novelty=True) for name in STAGES]
    margins = [stage.min_margin for stage in three.stages[:2]]
    expected = np.select(
        [alone[0].cascade_margin >= margins[0], alone[1].cascade_margin >= margins[1]], [1, 2], 3
    )
    scores = three.score(TEXTS, novelty=True)
    assert scores.stage.tolist() == expected.tolist() and set(expected) == {1, 2, 3}
    assert stage_shares(three, TEXTS) == [0.5, 0.25, 0.25]
    for row, (text, record) in enumerate(zip(TEXTS, scores.records(), strict=True)):
        own = alone[expected[row] - 1]
        assert record == {**own.records()[row], "stage": expected[row]}
        assert scores.fused[row].tolist() == own.fused[row].tolist()
        assert three.score(three.first.embedder.tokenize([text]), novelty=True).records() == [record]


def test_the_first_stages_limits_hold_for_every_stage(three):
    limited = with_limits(three, threshold=0.7, max_novelty=0.9)
    assert limited.score(TEXTS).labels() == three.score(TEXTS, novelty=True).labels(0.7, 0.9)
    strict = stored("plain")
    strict = with_limits(strict, threshold=1, max_novelty=0)
    scores = joined(stored("two-encoders"), 2, strict).score(TEXTS)
    assert None not in scores.labels() and scores.novelty is None


@pytest.mark.parametrize("kind", ["multi-label", "regression"])
def test_other_kinds_hand_on_by_their_margins(kind):
    scores = cascade(kind, kind).score(TEXTS)
    assert np.bincount(scores.stage).tolist() == [0, 10, 10]
    assert scores.labels() == stored(kind).score(TEXTS).labels()


def test_an_explanation_comes_from_the_stage_that_answered(three):
    explanations = explain(three, TEXTS)
    for text, found, record in zip(TEXTS, explanations, three.score(TEXTS).records(), strict=True):
        stage = stored(STAGES[record["stage"] - 1])
        (own,) = explain(stage, [text])
        assert found["stage"] == record["stage"] and found["label"] == record["label"]
        assert found["classes"] == own["classes"]
        assert [near["text"] for near in found["nearest"]] == [near["text"] for near in own["nearest"]]
        first, second = found["classes"][:2]
        assert found["runner_up"]["label"] == second["label"]
        assert found["runner_up"]["behind"] == pytest.approx(first["probability"] - second["probability"])


def test_the_runner_up_of_several_labels_is_the_likeliest_that_was_not_given():
    model = stored("multi-label")
    for found in explain(model, TEXTS):
        left = {name: p for name, p in found["probabilities"].items() if name not in found["label"]}
        assert (found["runner_up"] or {}).get("label") == max(left, key=left.get, default=None)


def test_stages_must_share_a_task_and_be_few():
    model = plain = stored("plain")
    with pytest.raises(MPDError, match="same classes"):
        joined(plain, 0.5, stored("regression"))
    with pytest.raises(MPDError, match="at most 8 stages"):
        for _ in range(8):
            model = joined(plain, 0.5, model)
    assert len(model.stages) == 8
