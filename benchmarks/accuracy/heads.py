"""The head beside logistic regression, on the same sentence vectors."""

import json
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.accuracy.cell import Cell
from benchmarks.accuracy.methods import Method
from benchmarks.data import Rows
from mpd.inference.stage import Stage
from mpd.training.recipes import modes
from mpd.training.settings import SMALL_SENTENCE_MODEL

PEER_C = 100  # logistic regression's inverse penalty, on unit vectors
SMALL_CLASSES, OTHER_ROWS, OTHER = 13, 100, "other"


def coded(cell: Cell, peer: bool) -> dict[str, Any]:
    """The labels are numbers, so that names can't help."""
    train, test = (
        replace(rows, labels=[cell.classes.index(label) for label in rows.labels])
        for rows in (cell.train_rows, cell.test_rows())
    )
    stage, cell = cell.train(train, model=SMALL_SENTENCE_MODEL)[0], replace(cell, test=test)
    if not peer:
        return cell.measure(stage)
    model = LogisticRegression(C=PEER_C, max_iter=1000).fit(_unit_vectors(stage, train), train.labels)
    return cell.share_right(model.predict(_unit_vectors(stage, test)))


def several_labels(cell: Cell, peer: bool) -> dict[str, Any]:
    """Micro F1, from all of the split's rows. Only our head can use the labels' descriptions."""
    train, test = cell.bench.rows(cell.task, f"train-{cell.seed}"), cell.test_rows()
    with (cell.bench.data / cell.task / "classes.jsonl").open(encoding="utf-8") as file:
        descriptions = {row["label"]: row["description"] for row in map(json.loads, file)}
    stage = cell.train(train, descriptions=descriptions, model=SMALL_SENTENCE_MODEL)[0]
    space = stage.head.space
    if peer:
        model = OneVsRestClassifier(LogisticRegression(C=PEER_C, max_iter=1000))
        model.fit(_unit_vectors(stage, train), space.targets(train.labels))
        given = model.predict(_unit_vectors(stage, test))
    else:
        given = space.targets(stage.score(test.texts).predictions)
    found = f1_score(space.targets(test.labels), given, average="micro")
    return {"micro_f1": round(found, 4), "rows": len(test.labels)}


def beside_other(cell: Cell, most_modes: int = modes.MAX_MODES) -> dict[str, Any]:
    """A few classes of 1 to 4 rows, alone and then beside rows of all the other classes under one label."""
    rng, rows, test = np.random.default_rng(cell.seed), cell.train_rows, cell.test_rows()
    small = rng.choice(cell.classes, SMALL_CLASSES, replace=False).tolist()
    labels, known = np.array(rows.labels), np.isin(test.labels, small)
    few = rows.take(
        [row for at, name in enumerate(small) for row in np.flatnonzero(labels == name)[: at % 4 + 1]]
    )
    others = rows.take(rng.choice(np.flatnonzero(~np.isin(labels, small)), OTHER_ROWS, replace=False))

    def answers(rows: Rows) -> np.ndarray:
        with patch.object(modes, "MAX_MODES", most_modes):
            stage = cell.train(rows, model=SMALL_SENTENCE_MODEL)[0]
        return np.array(stage.score(test.texts).predictions)

    alone, beside = answers(few), answers(Rows(few.texts + others.texts, few.labels + [OTHER] * OTHER_ROWS))
    found = {
        "accuracy_alone": (alone == test.labels)[known],
        "accuracy": (beside == test.labels)[known],
        "other_found": (beside == OTHER)[~known],
    }
    return {name: round(float(right.mean()), 4) for name, right in found.items()}


def _unit_vectors(stage: Stage, rows: Rows) -> np.ndarray:
    vectors = stage.embedder.embed(rows.texts)["pooled"].astype(np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


HEADS: dict[str, Method] = {
    "MiniLM, coded": partial(coded, peer=False),
    "MiniLM, coded, logistic regression": partial(coded, peer=True),
    "MiniLM, described": partial(several_labels, peer=False),
    "MiniLM, logistic regression": partial(several_labels, peer=True),
    "beside other": beside_other,
    "beside other, one prototype": partial(beside_other, most_modes=1),
}
