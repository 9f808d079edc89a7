"""Judging a task with the frozen model, by the loss on rows that the head was not fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.inference import reader
from mpd.tasks.task import Task, as_toml
from mpd.training.settings import Settings


@dataclass(frozen=True)
class ScoredTask:
    task: Task
    features: Features  # of the training rows, then of the dev rows
    losses: np.ndarray  # of each training row when it is left out, then of the dev rows

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


@dataclass(frozen=True)
class SearchResult:
    """A task, with what a reader of its file wants to know."""

    task: Task
    remark: str
    tokens: list[int]  # for each template, its own

    def as_toml(self) -> str:
        return f"# {self.remark}\n{as_toml(self.task, [f'{count} tokens' for count in self.tokens])}"


@dataclass(frozen=True)
class TaskScorer:
    encoder: Encoder
    rows: TrainingSet  # the training rows, then the dev rows
    train_count: int
    settings: Settings

    def encode_and_score(self, task: Task) -> ScoredTask:
        """Encode every row through the task's templates."""
        trainer = self._trainer(task, "shared")
        task = replace(task, templates=trainer.task.templates)
        return self.score(task, read_features(trainer.readers, self.rows.texts, 1, False))

    def score(self, task: Task, features: Features) -> ScoredTask:
        """From the rows' features under the task's templates, which new label words leave as they are."""
        train, dev_targets = self.rows.take(range(self.train_count)), self.rows.targets[self.train_count :]
        examples = EncodedRows(
            train.texts, train.labels, {name: values[: self.train_count] for name, values in features.items()}
        )
        # Expansion would search the vocabulary for every candidate.
        fit = replace(self._trainer(replace(task, expand=False), "separate"), examples=examples).fit()
        losses = fit.losses
        if len(dev_targets):
            fused = fit.head.fused(
                {name: values[self.train_count :].astype(np.float32) for name, values in features.items()}
            )
            losses = np.append(losses, log_losses(fused / fit.head.temperature, dev_targets, fit.head.kind))
        return ScoredTask(task, features, losses)

    def together(self, parts: Sequence[ScoredTask]) -> ScoredTask:
        """The templates of several tasks as one task, with no new encoding."""
        templates = [template for part in parts for template in part.task.templates]
        return self.score(
            replace(parts[0].task, templates=templates), reader.join([part.features for part in parts])
        )

    def describe(self, scored: ScoredTask) -> SearchResult:
        task, rows = scored.task, len(self.rows.texts)
        tokens = reader.prepare(self._trainer(task, "shared").readers, self.rows.texts).lengths.mean()
        where = f"by cross-validation on {self.train_count} rows"
        where += f", and on {rows - self.train_count} dev rows" * (rows > self.train_count)
        special = self.encoder.spec.special
        template_tokens = [
            len(layout.ids) - len(special.start) - len(special.end)
            for layout in self._trainer(task, "separate").readers[0].layouts
        ]
        return SearchResult(
            task,
            f"Log loss {scored.loss:.3f} {where}. A text with its templates averages {tokens:.0f} tokens.",
            template_tokens,
        )

    def _trainer(self, task: Task, passes: str) -> HeadTrainer:
        return new_trainer(
            self.encoder,
            "",
            replace(self.rows, task=task),
            task.templates,
            replace(self.settings, passes=passes),
        )
