"""How often a cascade's promise fails, over many random draws of its validation and test rows.

The population is the pool's held-out rows and the test file, on which no student was trained. Drawing from it
with replacement makes each cascade's true agreement known exactly.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.frontier.ours import AGREEMENTS, cached, train_teacher
from benchmarks.frontier.tasks import FrontierTask
from mpd.dataset import Dataset
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cascade import Trials, last_proved, measure, safest_first
from mpd.training.distillation.distill import train_students
from mpd.training.distillation.pool import label_pool
from mpd.training.distillation.stages import trials_on
from mpd.training.distillation.teacher import ModelTeacher

SPLITS = 200


def check_promise(task: FrontierTask) -> Iterator[dict[str, Any]]:
    teacher, texts = ModelTeacher(train_teacher(task)), task.rows("test").texts
    options = DistillOptions(agreement=AGREEMENTS[0], device="cpu", threads=task.threads)
    pool, costs = label_pool(teacher, task.pool, options), task.results(f"cascade {AGREEMENTS[0]}")["costs"]
    tested = Dataset(texts, probabilities=teacher.answer(texts))
    rows, rng = pool.validation.concat(pool.test).concat(tested), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        population = trials_on(list(map(cached, train_students(teacher, pool, options, Path(scratch)))), rows)

    def draw(count: int) -> Trials:
        drawn = rng.integers(len(rows), size=count)
        return Trials(population.margins[:, drawn], population.misses[:, drawn])

    test_rows = len(pool.test)
    curves = [
        measure(safest_first(draw(len(pool.validation)), costs), draw(test_rows), costs)
        for _ in range(SPLITS)
    ]
    for agreement in AGREEMENTS:
        chosen = [last_proved(curve, test_rows, agreement).thresholds for curve in curves]
        true = np.array([point.agreement for point in measure(chosen, population, costs)])
        yield {
            "task": task.name,
            "promised": agreement,
            "splits": SPLITS,
            "failures": int((true < agreement).sum()),
            "median_agreement": round(float(np.median(true)), 4),
            "test_rows": test_rows,
            "population": len(rows),
        }
