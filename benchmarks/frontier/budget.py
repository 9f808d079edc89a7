"""What `mpd train --speed` gives, at multiples of the plain classifier's speed."""

import time
from collections.abc import Iterator
from typing import Any

from benchmarks.frontier.ours import keep
from benchmarks.frontier.tasks import FrontierTask
from benchmarks.frontier.timing import time_ours
from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.training.frontier import train_within
from mpd.training.settings import Settings

MULTIPLES = 10, 25, 100, 1000


def check_budgets(task: FrontierTask) -> Iterator[dict[str, Any]]:
    """The speed is measured anew, on the test texts. A later budget finds its students in the cache."""
    rows, plain = task.rows("train-{}"), time_ours(task, "teacher")
    yield plain
    for multiple in MULTIPLES:
        name, asked = f"{multiple} times", round(multiple * plain["texts_per_second"])
        settings, start = Settings(device="cpu", threads=task.threads, speed=asked), time.perf_counter()
        try:
            model = train_within(Dataset(rows.texts, rows.labels), settings, unlabelled=task.pool)
        except MPDError as error:
            yield {"task": task.name, "name": name, "asked": asked, "refused": str(error)}
            continue
        keep(task, name, model, asked=asked, training_seconds=round(time.perf_counter() - start))
        yield time_ours(task, name)
