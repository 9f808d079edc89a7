"""Judging a task with the frozen model, by the loss on rows that the head was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd import reader
from mpd.brief import Brief
from mpd.encoders import Encoder, Features
from mpd.recipes.calibration import log_losses
from mpd.settings import Settings
from mpd.study import Study, read_features
from mpd.task import Task, as_toml
from mpd.trained import Memory
from mpd.training import new_study


@dataclass(frozen=True)
class Trial:
    task: Task
    features: Features  # of the training rows, then of the dev rows
    losses: np.ndarray  # of each training row when it is left out, then of the dev rows

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


@dataclass(frozen=True)
class Found:
    """A task, with what a reader of its file wants to know."""

    task: Task
    remark: str
    tokens: list[int]  # for each template, its own

    def as_toml(self) -> str:
        return f"# {self.remark}\n{as_toml(self.task, [f'{count} tokens' for count in self.tokens])}"


@dataclass(frozen=True)
class Judge:
    encoder: Encoder
    rows: Brief  # the training rows, then the dev rows
    count: int  # of training rows
    settings: Settings

    def read(self, task: Task) -> Trial:
        """Encode every row through the task's templates."""
        study = self._study(task, "shared")
        task = replace(task, templates=study.task.templates)
        return self.weigh(task, read_features(study.readers, self.rows.texts, 1, False))

    def weigh(self, task: Task, features: Features) -> Trial:
        train, rest = self.rows.take(range(self.count)), self.rows.targets[self.count :]
        memory = Memory(
            train.texts, train.labels, {name: values[: self.count] for name, values in features.items()}
        )
        # Expansion would search the vocabulary at every trial.
        fit = replace(self._study(replace(task, expand=False), "separate"), memory=memory).fit()
        losses = fit.losses
        if len(rest):
            fused = fit.head.fused(
                {name: values[self.count :].astype(np.float32) for name, values in features.items()}
            )
            losses = np.append(losses, log_losses(fused / fit.head.temperature, rest, fit.head.kind))
        return Trial(task, features, losses)

    def together(self, trials: Sequence[Trial]) -> Trial:
        """The templates of several trials as one task, with no new encoding."""
        templates = [template for trial in trials for template in trial.task.templates]
        return self.weigh(
            replace(trials[0].task, templates=templates), reader.join([t.features for t in trials])
        )

    def describe(self, trial: Trial) -> Found:
        task, rows = trial.task, len(self.rows.texts)
        tokens = reader.prepare(self._study(task, "shared").readers, self.rows.texts).lengths.mean()
        where = f"by cross-validation on {self.count} rows"
        where += f", and on {rows - self.count} dev rows" * (rows > self.count)
        special = self.encoder.spec.special
        own = [
            len(layout.ids) - len(special.start) - len(special.end)
            for layout in self._study(task, "separate").readers[0].layouts
        ]
        return Found(
            task,
            f"Log loss {trial.loss:.3f} {where}. A text with its templates averages {tokens:.0f} tokens.",
            own,
        )

    def _study(self, task: Task, passes: str) -> Study:
        return new_study(
            self.encoder,
            "",
            replace(self.rows, task=task),
            task.templates,
            replace(self.settings, passes=passes),
        )
