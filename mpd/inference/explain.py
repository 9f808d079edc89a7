"""Explanations: whether to trust an answer, the words that decided it, and the nearest training rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np

from mpd.encoders import Features
from mpd.errors import MPDError
from mpd.inference import reader
from mpd.inference.occlusion import Occlusion
from mpd.inference.predictor import Predictor
from mpd.inference.reader import Job
from mpd.inference.scores import Scores, needs_novelty
from mpd.inference.trained import EncodedRows, Trained
from mpd.kernels import sinkhorn_numpy
from mpd.prompts.texts import Text
from mpd.tasks.labels import label_sets

SENTENCE_VIEW = "(sentence vector)"
CLASSES, NEIGHBOURS = 5, 3  # shown for a text, unless told otherwise
WEAK_CONFIDENCE, OFF_TOPIC_NOVELTY = 0.7, 0.95  # an answer gets a warning below the one, or above the other
_BLOCK = 4096  # training rows compared at once
_TEXTS = 128  # explained at once, which bounds the memory that their copies take
_LAST_WORDS, _LAST_CHARACTERS = 5, 60  # quoted from the end of what was read


def explain(
    trained: Trained,
    job: Job,
    features: Features | None = None,
    top_k: int = CLASSES,
    neighbours: int = NEIGHBOURS,
    threshold: float | None = None,
    max_novelty: float | None = None,
    novelty: bool = False,
) -> list[dict[str, Any]]:
    """Each text's record with its explanation, for JSON. docs/serving.md describes the keys.

    `features` are those of the job's prompts, if the caller has them. In a cascade, a text is explained by
    the stage that answered it.
    """
    for name, value, least in (("top_k", top_k, 1), ("neighbours", neighbours, 0)):
        if not isinstance(value, Integral) or value < least:
            raise MPDError(f"{name} must be {least} or more, not {value!r}.")
    predictor = trained.predictor
    shown = predictor.check(threshold, max_novelty) or novelty or needs_novelty(predictor.max_novelty)
    blocks, results = np.split(np.arange(len(job)), range(_TEXTS, len(job), _TEXTS)), []
    for block in [job] if features else map(job.take, blocks):
        scores, found = _explain(trained, block, features, top_k, neighbours, shown or predictor.has_novelty)
        records = (scores if shown else replace(scores, novelty=None)).records(threshold, None, max_novelty)
        results += [record | explanation for record, explanation in zip(records, found, strict=True)]
    return results


def occlusions(predictor: Predictor, job: Job, scores: Scores) -> dict[int, Occlusion]:
    """By row of the job, for the texts that this stage answers and can read."""
    handed_on = set(predictor.unsure(scores).tolist())
    return {
        row: Occlusion.of(predictor, job.texts[row], record["cut"])
        for row, record in enumerate(scores.records(top_k=1))
        if row not in handed_on and "reason" not in record
    }


def texts_to_rescore(occluded: dict[int, Occlusion]) -> list[Text]:
    return [text for occlusion in occluded.values() for text in occlusion.texts]


def explanations(
    trained: Trained,
    job: Job,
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
    similarity = _similarities(trained.examples, job, features) if neighbours else None
    found, start = [], 0
    for row, record in enumerate(scores.records(top_k=1)):
        prompts, occlusion = job.rows[row], occluded.get(row)
        windows = {name: values[prompts[prompts >= 0]] for name, values in features.items()}
        explanation = {
            "warnings": _warnings(record, scores, row, occlusion),
            "why": [],
            "spans": [],
            "nearest": [],
            "runner_up": _runner_up(scores, row) if occlusion else None,
            "classes": _classes(trained, windows, scores.probabilities[row], scores.fused[row], top_k),
        }
        if occlusion:
            winners, end = _winners(scores, row), start + 1 + sum(map(len, occlusion.spans))
            explanation |= occlusion.explain(trained.predictor, winners, rescored[start:end])
            start = end
            if trained.examples and similarity is not None:
                wanted = None if scores.kind == "regression" else {scores.classes[index] for index in winners}
                explanation["nearest"] = _nearest(trained.examples, similarity[row], wanted, neighbours)
        found.append(explanation)
    return found


def _explain(
    trained: Trained, job: Job, features: Features | None, top_k: int, neighbours: int, novelty: bool
) -> tuple[Scores, list[dict[str, Any]]]:
    predictor = trained.predictor
    features = features or reader.encode(predictor.readers, job.prompts)
    scores = predictor.answer(job, features, novelty)
    occluded = occlusions(predictor, job, scores)
    alone = replace(predictor, handoff=None) if predictor.handoff else predictor
    rescored = alone.score(texts).probabilities if (texts := texts_to_rescore(occluded)) else np.empty(0)
    found = explanations(trained, job, features, scores, occluded, rescored, top_k, neighbours)
    if trained.next_stage and len(unsure := predictor.unsure(scores)):
        later_job = trained.next_stage.predictor.prepare([job.texts[row] for row in unsure])
        measured = scores.novelty is not None
        later, later_found = _explain(trained.next_stage, later_job, None, top_k, neighbours, measured)
        scores = scores.merged(unsure, later)
        for row, explanation in zip(unsure, later_found, strict=True):
            found[row] = explanation
    return scores, found


def _winners(scores: Scores, row: int) -> list[int]:
    """The indices of the classes that a text is given, the likeliest first. If none is, the likeliest one."""
    probabilities = scores.probabilities[row]
    count = int((probabilities >= 0.5).sum()) if scores.kind == "multi" else 1
    return np.argsort(-probabilities, kind="stable")[: max(count, 1)].tolist()


def _warnings(
    record: dict[str, Any], scores: Scores, row: int, occlusion: Occlusion | None
) -> list[dict[str, Any]]:
    """The reasons not to trust an answer, the gravest first."""
    if "reason" in record:
        return [{"kind": "unreadable", "message": record["reason"]}]
    found: list[dict[str, Any]] = []
    if record.get("novelty", 0) > OFF_TOPIC_NOVELTY:
        message = "This text is unlike the training texts, so it may belong to none of the classes."
        if scores.kind == "regression":
            message = "This text is unlike the training texts, so the number may mean nothing."
        found.append({"kind": "off_topic", "message": message})
    if scores.kind != "regression" and record["confidence"] < WEAK_CONFIDENCE:
        found.append({"kind": "weak", "message": _weak_message(scores, row)})
    if record["cut"] and occlusion:
        found.append({"kind": "cut", "message": _cut_message(occlusion), "read": occlusion.read})
    return found


def _weak_message(scores: Scores, row: int) -> str:
    probabilities = scores.probabilities[row]
    if scores.kind == "multi":
        index = np.abs(probabilities - 0.5).argmin()
        return f"It is unsure whether “{scores.classes[index]}” applies: that has {probabilities[index]:.0%}."
    first, second = (
        f"“{scores.classes[index]}” has {probabilities[index]:.0%}"
        for index in np.argsort(-probabilities, kind="stable")[:2]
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
    """The likeliest class that was not given, and how far its probability is from what would have won."""
    probabilities = scores.probabilities[row]
    multi = scores.kind == "multi"
    given, needed = (int((probabilities >= 0.5).sum()), 0.5) if multi else (1, probabilities.max())
    if scores.kind == "regression" or given == len(probabilities):
        return None
    index = np.argsort(-probabilities, kind="stable")[given]
    probability = float(probabilities[index])
    return {"label": scores.classes[index], "probability": probability, "behind": float(needed) - probability}


def _classes(
    trained: Trained, windows: Features, probabilities: np.ndarray, fused: np.ndarray, top_k: int
) -> list[dict[str, Any]]:
    views = [*trained.task.templates, *([SENTENCE_VIEW] if "pooled" in windows else [])]
    likeliest = np.argsort(-probabilities, kind="stable")[:top_k]
    return [
        {
            "label": trained.predictor.classes[index],
            "probability": float(probabilities[index]),
            "score": float(fused[index]),
            "bias": float(trained.predictor.head.biases[index]),
            "views": parts,
        }
        for index, parts in zip(likeliest, _parts(trained, views, windows, likeliest), strict=True)
    ]


def _parts(
    trained: Trained, views: Sequence[str], windows: Features, classes: np.ndarray
) -> list[list[dict[str, Any]]]:
    """For each class and view, what transport and label words added, as means over a text's windows."""
    head = trained.predictor.head
    parts: list[list[dict[str, Any]]] = [
        [{"view": view, "transport": 0.0, "plan": [], "words": {}} for view in views] for _ in classes
    ]
    if transport := head.transport:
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


def _similarities(examples: EncodedRows | None, job: Job, features: Features) -> np.ndarray | None:
    """`[texts, training rows]`: the mean cosine of the last states and of the sentence vectors, centred."""
    if examples is None or examples.labels is None:
        return None
    by_text = {name: job.by_text(values) for name, values in features.items()}
    known, asked = _vectors(examples.features), _vectors(by_text)
    similarity = np.zeros((len(job), len(examples.texts)), np.float32)
    for rows, queries in zip(known, asked, strict=True):
        centre = rows.mean(axis=0, dtype=np.float32)
        for start in range(0, len(rows), _BLOCK):
            block = (rows[start : start + _BLOCK] - centre).reshape(-1, 1, centre.size)
            cosines = sinkhorn_numpy.cosines((queries - centre).reshape(len(job), 1, -1), block)
            similarity[:, start : start + _BLOCK] += cosines[..., 0, 0] / len(known)
    return similarity


def _nearest(
    examples: EncodedRows, similarity: np.ndarray, wanted: set[Any] | None, count: int
) -> list[dict[str, Any]]:
    """The `count` most similar training rows that have one of the `wanted` labels, or any label if None."""
    labels, ranked = examples.labels or [], np.argsort(-similarity, kind="stable")
    rows = (row for row in ranked if wanted is None or wanted.intersection(*label_sets([labels[row]])))
    return [
        {"text": examples.texts[row], "label": labels[row], "similarity": float(similarity[row])}
        for row in islice(rows, count)
    ]


def _vectors(features: Features) -> list[np.ndarray]:
    last = [features["states"][:, :, -1]] if "states" in features else []
    return last + ([features["pooled"]] if "pooled" in features else [])
