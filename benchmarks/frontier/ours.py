"""Our teacher, its students and its cascades, all with default settings."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.frontier.tasks import FrontierTask
from mpd.dataset import Dataset
from mpd.inference.model import Model
from mpd.inference.stage import Stage
from mpd.storage.loading import load_classifier
from mpd.storage.saving import save_classifier
from mpd.training.distillation import STATIC, DistillOptions
from mpd.training.distillation.distill import distill
from mpd.training.distillation.plot import curve_lines
from mpd.training.settings import Settings
from mpd.training.train import train

AGREEMENTS = 0.95, 0.92, 0.9
# Each is what `mpd distill` makes with these flags.
DISTILLED: dict[str, dict[str, Any]] = {
    "default student": {},
    "static student": {"model": STATIC},
    **{f"cascade {agreement:.2f}": {"agreement": agreement} for agreement in AGREEMENTS},
}
OURS = ["teacher", *DISTILLED]


def train_ours(task: FrontierTask) -> None:
    teacher = train_teacher(task)
    for name, flags in DISTILLED.items():
        if not task.results(name):
            distilled = distill(
                teacher, task.pool, DistillOptions(device="cpu", threads=task.threads, **flags)
            )
            if distilled.curve:
                print(*curve_lines(distilled.curve), sep="\n")
            keep(task, name, distilled.model, **({"costs": distilled.curve.costs} if distilled.curve else {}))


def train_teacher(task: FrontierTask) -> Model:
    """Train the teacher on the labelled rows alone, unless that has been done, and load it."""
    if not task.results("teacher"):
        rows, settings = task.rows("train-{}"), Settings(device="cpu", threads=task.threads)
        model = train(Dataset(rows.texts, rows.labels), settings)
        keep(task, "teacher", model, pool_labels=cached(model.first).score(task.pool).labels())
    return load_classifier(task.folder("teacher"), "cpu", task.threads)


def cached(stage: Stage) -> Stage:
    """The stage with the feature cache. It is for measuring accuracy, never speed."""
    return replace(stage, embedder=stage.embedder.cached())


def keep(task: FrontierTask, name: str, model: Model, **facts: object) -> None:
    save_classifier(model, task.folder(name), overwrite=True)
    scores = model.map_stages(cached).score(task.rows("test").texts)
    stages = np.ones(len(scores.cut), int) if scores.stage is None else scores.stage
    teacher = task.results("teacher") or {"predictions": scores.labels()}
    task.record(
        name,
        scores.labels(),
        agreement=round(float(np.mean(np.array(scores.labels()) == teacher["predictions"])), 4),
        models=[stage.summary()["models"] for stage in model.stages],
        shares=np.round(np.bincount(stages, minlength=len(model.stages) + 1)[1:] / len(stages), 3).tolist(),
        stages=stages.tolist(),
        **facts,
    )
