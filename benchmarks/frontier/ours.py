"""Our teacher, its students and its cascades, all with default settings."""

from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.frontier.tasks import Task
from mpd.encoders.cached import CachedEncoder
from mpd.encoders.opening import open_encoder
from mpd.export.cache import cache_folder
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


def train_ours(task: Task) -> None:
    teacher = train_teacher(task)
    for name, flags in DISTILLED.items():
        if not task.marks(name):
            distilled = distill(
                teacher, task.pool, DistillOptions(device="cpu", threads=task.threads, **flags)
            )
            if distilled.curve:
                print(*curve_lines(distilled.curve), sep="\n")
            _keep(
                task, name, distilled.trained, **({"costs": distilled.curve.costs} if distilled.curve else {})
            )


def train_teacher(task: Task) -> Trained:
    """From the labelled rows alone."""
    if not task.marks("teacher"):
        rows, settings = task.rows("train-{}"), Settings(device="cpu", threads=task.threads)
        trained = train(rows.texts, rows.labels, settings, opener=_open_cached)
        _keep(task, "teacher", trained, pool_labels=trained.predictor.score(task.pool).labels())
    return load_classifier(task.folder("teacher"), "cpu", task.threads)


def cached(stage: Trained) -> Trained:
    """For accuracy alone, never for timing."""
    readers = with_feature_cache(stage.predictor.readers)
    return replace(stage, predictor=replace(stage.predictor, readers=readers))


def _open_cached(location: str, device: str, threads: int | None) -> CachedEncoder:
    return CachedEncoder(open_encoder(location, device, threads), cache_folder() / "features")


def _keep(task: Task, name: str, trained: Trained, **facts: object) -> None:
    save_classifier(trained, task.folder(name), overwrite=True)
    scores = trained.map_stages(cached).predictor.score(task.rows("test").texts)
    stages = np.ones(len(scores.cut), int) if scores.stage is None else scores.stage
    teacher = task.marks("teacher") or {"predictions": scores.labels()}
    task.mark(
        name,
        scores.labels(),
        agreement=round(float(np.mean(np.array(scores.labels()) == teacher["predictions"])), 4),
        models=[replace(stage, next_stage=None).summary()["models"] for stage in trained.stages],
        shares=np.round(np.bincount(stages, minlength=len(trained.stages) + 1)[1:] / len(stages), 3).tolist(),
        stages=stages.tolist(),
        **facts,
    )
