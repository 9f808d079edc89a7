"""`LabelSpace` and the limits of `Scores` in a graph, so that no caller has to write their rules again."""

import numpy as np
from onnx import TensorProto

from mpd.export.graph import INT64
from mpd.inference.scores import Limits, needs_novelty
from mpd.portable.operators import StandardGraph
from mpd.tasks.label_space import ClassThresholds, LabelSpace, median_levels

BOOL = TensorProto.BOOL


def add_prediction(g: StandardGraph, space: LabelSpace, thresholds: ClassThresholds, given: str) -> str:
    """Add the outputs `prediction` and `confidence` for the `given` probabilities, and return the latter."""
    if space.exclusive:
        chosen = _decide(g, space, thresholds, given)
        confidence = g.total(g("GatherElements", given, g("Unsqueeze", chosen, [1]), axis=1))
        if space.kind == "regression":
            g.output("prediction", g.total(g("Mul", given, np.array(space.classes, np.float32))), ["texts"])
        else:
            g.output("prediction", chosen, ["texts"], INT64)
    else:
        levels = [dict(thresholds).get(index, 0.5) for index in range(len(space.classes))]
        labels = g("GreaterOrEqual", given, np.array(levels, np.float32))
        confidence = g("ReduceMin", g("Where", labels, given, g("Sub", 1.0, given)), [1], keepdims=0)
        g.output("prediction", labels, ["texts", len(levels)], BOOL)
    g.output("confidence", confidence, ["texts"])
    return confidence


def refused(
    g: StandardGraph, limits: Limits, given: str, confidence: str, novelty: str | None, always: str
) -> str:
    """`[B]`: `Scores.refused`. The texts in `always` are refused unless both limits are turned off."""
    if limits.threshold == 0 and limits.max_novelty == 1:
        return g("And", always, False)
    found = g("Less", confidence, float(limits.threshold or 0))
    for index, threshold in limits.class_thresholds:
        found = g("And", found, g("Not", _reaches(g, given, index, threshold)))
    if novelty and limits.max_novelty is not None and needs_novelty(limits.max_novelty):
        found = g("Or", found, g("Greater", novelty, float(limits.max_novelty)))
    return g("Or", found, always)


def margin(g: StandardGraph, space: LabelSpace, given: str) -> str:
    """`[B]`: `LabelSpace.margin`."""
    if space.exclusive and not space.grades:
        top, _ = g.several(2, "TopK", given, [2])
        return g.total(g("Mul", top, np.array([1, -1], np.float32)))
    gaps = _past_median(g, given, space.order) if space.grades else g("Sub", given, 0.5)
    return g("Mul", g("ReduceMin", g("Abs", gaps), [1], keepdims=0), 2.0)


def _decide(g: StandardGraph, space: LabelSpace, thresholds: ClassThresholds, given: str) -> str:
    rest = space.order[~np.isin(space.order, [index for index, _ in thresholds])]
    if not len(rest):  # the last threshold is then 0
        rest = space.order
    if space.grades and len(rest) > 1:
        rank = g.total(g("Cast", g("Less", _past_median(g, given, rest), 0.0), to=INT64))
    else:
        rank = g("ArgMax", g("Gather", given, rest, axis=1), axis=1, keepdims=0)
    chosen = g("Gather", rest, rank)
    for index, threshold in reversed(thresholds):
        chosen = g("Where", _reaches(g, given, index, threshold), index, chosen)
    return chosen


def _reaches(g: StandardGraph, given: str, index: int, threshold: float) -> str:
    return g("GreaterOrEqual", g("Gather", given, index, axis=1), threshold)


def _past_median(g: StandardGraph, given: str, grades: np.ndarray) -> str:
    cumulative = g("CumSum", g("Gather", given, grades, axis=1), 1)
    needed = g("Mul", g("Gather", cumulative, [-1], axis=1), median_levels(len(grades)))
    return g("Sub", g("Slice", cumulative, [0], [-1], [1]), needed)
