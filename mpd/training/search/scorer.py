"""Scoring a candidate task with the frozen model, by its log loss on validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders import Encoder
from mpd.inference.embedder import join_passes
from mpd.tasks.task import Task, as_toml
from mpd.training.settings import Settings
from mpd.training.trainer import Trainer


@dataclass(frozen=True)
class ScoredTask:
    task: Task
    features: Features  # of the training rows, then of the dev rows
    losses: np.ndarray  # of the training rows in cross-validation, then of the dev rows

    @property
    def loss(self) -> float:
        return float(self.losses.mean())


@dataclass(frozen=True)
class SearchResult:
    """A task, with the comments that its file gets."""

    task: Task
    summary: str
    tokens: list[int]  # each template's length, without the text

    def as_toml(self) -> str:
        return f"# {self.summary}\n{as_toml(self.task, [f'{count} tokens' for count in self.tokens])}"


@dataclass(frozen=True)
class TaskScorer:
    encoder: Encoder
    rows: Dataset  # the training rows, then the dev rows
    train_count: int
    settings: Settings

    def embed_and_score(self, task: Task) -> ScoredTask:
        """Embed every row with the task's templates, and score the task."""
        trainer = self.trainer(task, "shared")
        return self.score(trainer.task, trainer.embedder.embed(self.rows.texts))

    def score(self, task: Task, features: Features) -> ScoredTask:
        """Score a task from the rows' features, which depend on its templates but not on its label words."""
        rows = replace(self.rows, features=features)
        train, dev = rows.take(slice(self.train_count)), rows.take(slice(self.train_count, None))
        # Expansion would search the vocabulary for every candidate.
        fit = replace(self.trainer(replace(task, expand=False), "separate"), examples=train).fitted
        dev_losses, _ = rows.space.cross_entropy(fit.head.logits(dev.features), dev.targets)
        return ScoredTask(task, features, np.append(fit.losses, dev_losses))

    def score_together(self, parts: Sequence[ScoredTask]) -> ScoredTask:
        """Score the templates of several tasks as one task, from the features that they already have."""
        templates = [template for part in parts for template in part.task.templates]
        features = join_passes([part.features for part in parts])
        return self.score(replace(parts[0].task, templates=templates), features)

    def result(self, scored: ScoredTask) -> SearchResult:
        task, special, dev_count = scored.task, self.encoder.spec.special, len(self.rows) - self.train_count
        tokens = self.trainer(task, "shared").embedder.tokenize(self.rows.texts).lengths.mean()
        where = f"by cross-validation on {self.train_count} rows"
        where += f", and on {dev_count} dev rows" if dev_count else ""
        summary = (
            f"Log loss {scored.loss:.3f} {where}. A text with its templates averages {tokens:.0f} tokens."
        )
        layouts = self.trainer(task, "separate").embedder.first.layouts
        lengths = [len(layout.ids) - len(special.start) - len(special.end) for layout in layouts]
        return SearchResult(task, summary, lengths)

    def trainer(self, task: Task, passes: str) -> Trainer:
        return Trainer.new(
            self.encoder, "", task, self.rows, replace(self.settings, passes=passes, windows=1)
        )
