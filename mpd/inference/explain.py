"""Explanations: whether to trust an answer, the words that decided it, and the nearest training rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders.hosted.function import Precomputed
from mpd.errors import MPDError
from mpd.head import Linear
from mpd.inference.embedder import Tokenized
from mpd.inference.hosted import LLM
from mpd.inference.model import Model, Walk
from mpd.inference.occlusion import Occlusion
from mpd.inference.scores import Limits, Scores
from mpd.inference.stage import Stage
from mpd.kernels import sinkhorn_numpy
from mpd.tasks.label_space import ClassThresholds
from mpd.tasks.labels import label_sets
from mpd.texts import Text

SENTENCE_VIEW = "(sentence vector)"
CLASSES, NEIGHBOURS = 5, 3  # shown for a text, unless told otherwise
WEAK_CONFIDENCE, OFF_TOPIC_NOVELTY = 0.7, 0.95  # an answer gets a warning below the one, or above the other
_BLOCK = 4096  # training rows compared at once
_TEXTS = 128  # explained at once, which bounds the memory that their copies take
_LAST_WORDS, _LAST_CHARACTERS = 5, 60  # quoted from the end of what was read


def explain(
    model: Model,
    texts: Sequence[Text],
    top_k: int = CLASSES,
    neighbours: int = NEIGHBOURS,
    threshold: float | None = None,
    max_novelty: float | None = None,
    novelty: bool = False,
) -> list[dict[str, Any]]:
    """Each text's record with its explanation, for JSON. docs/serving.md describes the keys.

    In a cascade, a text is explained by the stage that answered it.
    """
    for name, value, least in (("top_k", top_k, 1), ("neighbours", neighbours, 0)):
        if not isinstance(value, Integral) or value < least:
            raise MPDError(f"{name} must be {least} or more, not {value!r}.")
    shown, results = model.check_limits(threshold, max_novelty) or model.needs_novelty(novelty), []
    thresholds = model.limits.class_thresholds
    for start in range(0, len(texts), _TEXTS):
        walk, found = Walk(model, texts[start : start + _TEXTS]), dict[int, dict[str, Any]]()
        for index, waiting in walk:
            scores, explained = _explain(
                model.stages[index], thresholds, waiting, top_k, neighbours, model.has_novelty
            )
            found.update(zip(walk.rows.tolist(), explained, strict=True))
            walk.record(scores)
        scores = walk.scores if shown else replace(walk.scores, novelty=None)
        results += [
            record | found[row] for row, record in enumerate(scores.records(threshold, None, max_novelty))
        ]
    return results


def occlusions(stage: Stage, tokenized: Tokenized, scores: Scores) -> dict[int, Occlusion]:
    """By row, for the texts that this stage answers and can read."""
    if stage.recipe == LLM or isinstance(
        stage.embedder.first.encoder, Precomputed
    ):  # a call each, or no words
        return {}
    handed_on = set(stage.unsure(scores).tolist())
    return {
        row: Occlusion.of(stage, tokenized.texts[row], record["cut"])
        for row, record in enumerate(scores.records(top_k=1))
        if row not in handed_on and "reason" not in record
    }


def texts_to_rescore(occluded: dict[int, Occlusion]) -> list[Text]:
    return [text for occlusion in occluded.values() for text in occlusion.texts]


def explanations(
    stage: Stage,
    tokenized: Tokenized,
    features: Features,
    scores: Scores,
    occluded: dict[int, Occlusion],
    rescored: np.ndarray,
    top_k: int = CLASSES,
    neighbours: int = NEIGHBOURS,
) -> list[dict[str, Any]]:
    """What `explain` adds to each text's record, from one stage's own features and scores.

    `rescored` are that stage's probabilities for `texts_to_rescore(occluded)`. The caller computes them, so
    that the server can batch them with its other requests.
    """
    similarity = _similarities(stage.examples, tokenized, features) if neighbours and occluded else None
    found, start = [], 0
    for row, record in enumerate(scores.records(top_k=1)):
        prompts, occlusion = tokenized.rows[row], occluded.get(row)
        windows = {name: values[prompts[prompts >= 0]] for name, values in features.items()}
        explanation: dict[str, Any] = {
            "warnings": _warnings(record, scores, row, occlusion),
            "why": [],
            "spans": [],
            "nearest": [],
            "runner_up": _runner_up(scores, row) if occlusion else None,
            "classes": _classes(stage, windows, scores.probabilities[row], scores.fused[row], top_k),
        }
        if stage.lexical:
            [added] = stage.lexical_scores([tokenized.texts[row]]).tolist()
            for one in explanation["classes"]:
                one["lexical"] = added[scores.space.classes.index(one["label"])]
        if occlusion:
            winners, end = _winners(scores, row), start + 1 + sum(map(len, occlusion.spans))
            explanation |= occlusion.explain(stage, winners, rescored[start:end])
            start = end
            if stage.examples and similarity is not None:
                labels_shown = (
                    None
                    if scores.space.kind == "regression"
                    else {scores.space.classes[index] for index in winners}
                )
                explanation["nearest"] = _nearest(stage.examples, similarity[row], labels_shown, neighbours)
        found.append(explanation)
    return found


def _explain(
    stage: Stage,
    thresholds: ClassThresholds,
    texts: Sequence[Text],
    top_k: int,
    neighbours: int,
    novelty: bool,
) -> tuple[Scores, list[dict[str, Any]]]:
    tokenized = stage.embedder.tokenize(texts)
    features = stage.embedder.encode(tokenized.prompts)
    scores = stage.score_features(tokenized, features, novelty)
    scores = scores.changed(limits=Limits(class_thresholds=thresholds))
    occluded = occlusions(stage, tokenized, scores)
    rescored = stage.score(copies).probabilities if (copies := texts_to_rescore(occluded)) else np.empty(0)
    return scores, explanations(stage, tokenized, features, scores, occluded, rescored, top_k, neighbours)


def _winners(scores: Scores, row: int) -> list[int]:
    """The indices of the classes that a text is given, the likeliest first. If none is, the likeliest one."""
    given, others = _ranked(scores, row)
    return given or others[:1]


def _ranked(scores: Scores, row: int) -> tuple[list[int], list[int]]:
    """The indices of the classes that a text is given, and of the others, each with the likeliest first."""
    order = np.argsort(-scores.probabilities[row], kind="stable")
    given = scores.take(slice(row, row + 1)).given[0, order]
    return order[given].tolist(), order[~given].tolist()


def _warnings(
    record: dict[str, Any], scores: Scores, row: int, occlusion: Occlusion | None
) -> list[dict[str, Any]]:
    """The reasons not to trust an answer, the gravest first."""
    if "reason" in record:
        return [{"kind": "unreadable", "message": record["reason"]}]
    found: list[dict[str, Any]] = []
    if record.get("novelty", 0) > OFF_TOPIC_NOVELTY:
        message = "This text is unlike the training texts, so it may belong to none of the classes."
        if scores.space.kind == "regression":
            message = "This text is unlike the training texts, so the number may mean nothing."
        found.append({"kind": "off_topic", "message": message})
    if scores.space.kind != "regression" and record["confidence"] < WEAK_CONFIDENCE:
        found.append({"kind": "weak", "message": _weak_message(scores, row)})
    if record["cut"] and occlusion:
        found.append({"kind": "cut", "message": _cut_message(occlusion), "read": occlusion.read})
    return found


def _weak_message(scores: Scores, row: int) -> str:
    probabilities, (given, others) = scores.probabilities[row], _ranked(scores, row)
    if scores.space.kind == "multi":
        index = min([*given, *others], key=lambda c: probabilities[c] if c in given else 1 - probabilities[c])
        label = scores.space.classes[index]
        return f"It is unsure whether “{label}” applies: that has {probabilities[index]:.0%}."
    first, second = (
        f"“{scores.space.classes[index]}” has {probabilities[index]:.0%}" for index in (given[0], others[0])
    )
    return f"It is unsure: {first}, and {second}."


def _cut_message(occlusion: Occlusion) -> str:
    percent = min(int(100 * occlusion.read), 99)
    share = f"{percent}%" if percent else "less than 1%"
    if len(occlusion.spans) > 1:
        return f"The two texts are too long: it read {share} of them, from their beginnings."
    end = " ".join("".join(occlusion.spans[0]).split()[-_LAST_WORDS:])[-_LAST_CHARACTERS:]
    return f"The text is too long: it read {share} of it, and stopped after “…{end}”."


def _runner_up(scores: Scores, row: int) -> dict[str, Any] | None:
    """The likeliest class that was not given, and how far its probability is from what would have won.

    That distance is negative if a class threshold, or the median of grades, made a less likely class win.
    """
    probabilities, (given, others) = scores.probabilities[row], _ranked(scores, row)
    if scores.space.kind == "regression" or not others:
        return None
    index, usual = others[0], float(probabilities[given[0]]) if scores.space.exclusive else 0.5
    needed, probability = dict(scores.limits.class_thresholds).get(index, usual), float(probabilities[index])
    return {"label": scores.space.classes[index], "probability": probability, "behind": needed - probability}


def _classes(
    stage: Stage, windows: Features, probabilities: np.ndarray, fused: np.ndarray, top_k: int
) -> list[dict[str, Any]]:
    views = [*stage.task.templates, *([SENTENCE_VIEW] if "pooled" in windows else [])]
    likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
    return [
        {
            "label": stage.head.space.classes[index],
            "probability": float(probabilities[index]),
            "score": float(fused[index]),
            "bias": float(stage.head.biases[index]),
            "views": parts,
        }
        for index, parts in zip(likeliest, _parts(stage, views, windows, likeliest), strict=True)
    ]


def _parts(
    stage: Stage, views: Sequence[str], windows: Features, classes: np.ndarray
) -> list[list[dict[str, Any]]]:
    """For each class and view, what transport and label words added, as means over a text's windows."""
    head = stage.head
    parts: list[list[dict[str, Any]]] = [
        [{"view": view, "transport": 0.0, "plan": [], "words": {}} for view in views] for _ in classes
    ]
    if isinstance(head.layer, Linear):  # its one view's score has the same key as a transport layer's
        for rank, value in enumerate(head.layer.scores(windows).mean(axis=0)[classes].tolist()):
            parts[rank][0].update(transport=value, plan=[1.0])
    elif transport := head.layer:
        similarity = sinkhorn_numpy.cosines(transport.views(windows), transport.prototypes[classes])
        plans = sinkhorn_numpy.solve(similarity, transport.reg, transport.rounds)
        added, plan = (plans * similarity).sum(axis=-1).mean(axis=0), plans.mean(axis=0)
        for rank, view in np.ndindex(added.shape):
            parts[rank][view].update(transport=float(added[rank, view]), plan=plan[rank, view].tolist())
    if words := head.words:
        added = head.beta * words.parts(windows).mean(axis=0)
        for rank, index in enumerate(classes):
            for word in np.flatnonzero(words.classes == index):
                for view, value in enumerate(added[:, word].tolist()):
                    shown = parts[rank][view]["words"]
                    shown[words.spellings[word]] = shown.get(words.spellings[word], 0) + value
    return parts


def _similarities(examples: Dataset | None, tokenized: Tokenized, features: Features) -> np.ndarray | None:
    """`[texts, training rows]`: the mean cosine of the last states and of the sentence vectors, centred."""
    if not examples:
        return None
    by_text = {name: tokenized.by_text(values) for name, values in features.items()}
    known, asked = _vectors(examples.features), _vectors(by_text)
    similarity = np.zeros((len(tokenized), len(examples.texts)), np.float32)
    for rows, queries in zip(known, asked, strict=True):
        centre = rows.mean(axis=0, dtype=np.float32)
        for start in range(0, len(rows), _BLOCK):
            block = (rows[start : start + _BLOCK] - centre).reshape(-1, 1, centre.size)
            cosines = sinkhorn_numpy.cosines((queries - centre).reshape(len(tokenized), 1, -1), block)
            similarity[:, start : start + _BLOCK] += cosines[..., 0, 0] / len(known)
    return similarity


def _nearest(
    examples: Dataset, similarity: np.ndarray, labels_shown: set[Any] | None, count: int
) -> list[dict[str, Any]]:
    """The `count` most similar training rows that have a label in `labels_shown`, or any if that is None."""
    labels, ranked = examples.labels, np.argsort(-similarity, kind="stable")
    rows = (
        row for row in ranked if labels_shown is None or labels_shown.intersection(*label_sets([labels[row]]))
    )
    return [
        {"text": examples.texts[row], "label": labels[row], "similarity": float(similarity[row])}
        for row in islice(rows, count)
    ]


def _vectors(features: Features) -> list[np.ndarray]:
    last = [features["states"][:, :, -1]] if "states" in features else []
    return last + ([features["pooled"]] if "pooled" in features else [])
