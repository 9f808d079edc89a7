"""What class names and a pool add, and what the pool's transport adds to that."""

from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

from benchmarks.accuracy.cell import Cell
from benchmarks.accuracy.methods import Method, recipe
from benchmarks.data import Rows
from mpd.training.recipes import self_training

TEST_ROWS = 500  # of the tasks that a large model reads
WHOLE_TEST_SETS = "banking77", "clinc150", "tweets-de", "tweets-es"


def by_default(cell: Cell, **given: Any) -> dict[str, Any]:
    return recipe(cell, False, None if cell.task in WHOLE_TEST_SETS else TEST_ROWS, **given)


def with_pool(cell: Cell) -> dict[str, Any]:
    return by_default(cell, unlabelled=cell.pool.texts)


def relaxed(cell: Cell, relaxation: float) -> dict[str, Any]:
    with patch.object(self_training, "RELAXATION", relaxation):
        return with_pool(cell)


def half_of_the_classes(cell: Cell, pooled: bool) -> dict[str, Any]:
    """Every second class is taught and tested. The pool keeps them all, so half of its texts fit no class."""
    kept = cell.classes[::2]

    def among(rows: Rows) -> Rows:
        return rows.take([row for row, label in enumerate(rows.labels) if label in kept])

    stage, test = cell.train(among(cell.train_rows), cell.pool.texts * pooled)[0], among(cell.test_rows())
    return replace(cell, test=test).measure(stage)


UNLABELLED: dict[str, Method] = {
    "no pool": by_default,
    "pool": with_pool,
    "pool, no transport": partial(relaxed, relaxation=0.0),
    "pool, equal classes": partial(relaxed, relaxation=1.0),
    "half the classes": partial(half_of_the_classes, pooled=False),
    "half the classes, pool": partial(half_of_the_classes, pooled=True),
}
