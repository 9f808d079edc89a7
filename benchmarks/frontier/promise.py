"""How often a cascade's promise fails, over many random draws of its validation and test rows.

The population is every text that the teacher has answered and that taught no student: the pool's held-out
rows and the test rows. Drawing from it with replacement makes each cascade's true agreement known exactly.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.frontier.ours import AGREEMENTS, cached, train_teacher
from benchmarks.frontier.tasks import Task
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.cascade import Trials, last_proved, measure, safest_first
from mpd.training.distillation.distill import teach
from mpd.training.distillation.pool import Answers, read_pool
from mpd.training.distillation.stages import trials_on

SPLITS = 200


def check_promise(task: Task) -> Iterator[dict[str, Any]]:
    teacher, texts = train_teacher(task), task.rows("test").texts
    options = DistillOptions(agreement=AGREEMENTS[0], device="cpu", threads=task.threads)
    pool, costs = read_pool(teacher, task.pool, options), task.marks(f"cascade {AGREEMENTS[0]}")["costs"]
    tested = Answers(texts, cached(teacher).predictor.score(texts).probabilities)
    rows, rng = pool.choosing + pool.checking + tested, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as scratch:
        population = trials_on(list(map(cached, teach(teacher, pool, options, Path(scratch)))), rows)

    def draw(count: int) -> Trials:
        drawn = rng.integers(len(rows), size=count)
        return Trials(population.margins[:, drawn], population.misses[:, drawn])

    checking = len(pool.checking)
    curves = [
        measure(safest_first(draw(len(pool.choosing)), costs), draw(checking), costs) for _ in range(SPLITS)
    ]
    for agreement in AGREEMENTS:
        chosen = [last_proved(curve, checking, agreement).thresholds for curve in curves]
        true = np.array([point.agreement for point in measure(chosen, population, costs)])
        yield {
            "task": task.name,
            "promised": agreement,
            "splits": SPLITS,
            "failures": int((true < agreement).sum()),
            "median_agreement": round(float(np.median(true)), 4),
            "checking_rows": checking,
            "population": len(rows),
        }
