"""`LabelSpace` and the limits of `Scores` in a graph, so that no caller has to write their rules again."""

import numpy as np
from onnx import TensorProto

from mpd.export.graph import INT64
from mpd.inference.scores import Limits
from mpd.portable.operators import StandardGraph
from mpd.tasks.label_space import ClassThresholds, LabelSpace, median_levels

BOOL = TensorProto.BOOL


def add_answers(
    g: StandardGraph, space: LabelSpace, limits: Limits, given: str, novelty: str | None, unanswered: str
) -> None:
    """Add the outputs that follow from the `given` probabilities. `unanswered` texts are refused too."""
    if space.exclusive:
        chosen = _decide(g, space, limits.class_thresholds, given)
        confidence = _of_class(g, given, chosen)
        if space.kind == "regression":
            g.output("prediction", g.total(g("Mul", given, np.array(space.classes, np.float32))), ["texts"])
        else:
            g.output("prediction", chosen, ["texts"], INT64)
    else:
        levels = [dict(limits.class_thresholds).get(index, 0.5) for index in range(len(space.classes))]
        labels = g("GreaterOrEqual", given, np.array(levels, np.float32))
        confidence = g("ReduceMin", g("Where", labels, given, g("Sub", 1.0, given)), [1], keepdims=0)
        g.output("prediction", labels, ["texts", len(levels)], BOOL)

    low = g("Less", confidence, float(limits.threshold or 0))
    for index, threshold in limits.class_thresholds:
        low = g("And", low, g("Not", _reaches(g, given, index, threshold)))
    if novelty and limits.max_novelty is not None:
        unanswered = g("Or", unanswered, g("Greater", novelty, float(limits.max_novelty)))
    limits_on = (limits.threshold, limits.max_novelty) != (0, 1)
    g.output("refused", g("And", g("Or", low, unanswered), limits_on), ["texts"], BOOL)

    if space.tree and limits.threshold:  # as in `Scores.parents`
        may_stand_in, parent, first = g("And", low, g("Not", unanswered)), g("Sub", g("Mul", chosen, 0), 1), 0
        for names, nodes in space.tree.levels[:-1]:
            total = g("Min", _of_class(g, _totals(g, given, nodes), chosen), 1.0)
            sure = g("And", may_stand_in, g("GreaterOrEqual", total, float(limits.threshold)))
            parent = g("Where", sure, g("Gather", first + nodes, chosen), parent)
            confidence, first = g("Where", sure, total, confidence), first + len(names)
        g.output("parent", parent, ["texts"], INT64)
    g.output("confidence", confidence, ["texts"])


def parent_names(space: LabelSpace) -> list[str]:
    """What the output `parent` is an index of."""
    return [str(name) for names, _ in space.tree.levels[:-1] for name in names] if space.tree else []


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
        chosen = g("Gather", rest, rank)
    elif space.tree:
        others, allowed = g("Mul", given, np.isin(space.order, rest).astype(np.float32)), ""
        for _, nodes in space.tree.levels:
            totals = _totals(g, others, nodes)
            chosen = g("ArgMax", g("Where", allowed, totals, -1.0) if allowed else totals, axis=1, keepdims=0)
            allowed = g("Equal", nodes, g("Unsqueeze", g("Gather", nodes, chosen), [1]))
    else:
        chosen = g("Gather", rest, g("ArgMax", g("Gather", given, rest, axis=1), axis=1, keepdims=0))
    for index, threshold in reversed(thresholds):
        chosen = g("Where", _reaches(g, given, index, threshold), index, chosen)
    return chosen


def _of_class(g: StandardGraph, values: str, chosen: str) -> str:
    return g.total(g("GatherElements", values, g("Unsqueeze", chosen, [1]), axis=1))


def _totals(g: StandardGraph, given: str, nodes: np.ndarray) -> str:
    """`Tree.totals`, for the level at which the classes have these nodes."""
    at = g("Expand", nodes, g("Shape", given))
    return g(
        "Gather",
        g("ScatterElements", g("Mul", given, 0.0), at, given, axis=1, reduction="add"),
        nodes,
        axis=1,
    )


def _reaches(g: StandardGraph, given: str, index: int, threshold: float) -> str:
    return g("GreaterOrEqual", g("Gather", given, index, axis=1), threshold)


def _past_median(g: StandardGraph, given: str, grades: np.ndarray) -> str:
    cumulative = g("CumSum", g("Gather", given, grades, axis=1), 1)
    needed = g("Mul", g("Gather", cumulative, [-1], axis=1), median_levels(len(grades)))
    return g("Sub", g("Slice", cumulative, [0], [-1], [1]), needed)
