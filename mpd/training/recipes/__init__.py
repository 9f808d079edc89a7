"""Recipes make a head from encoded examples."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpd.encoders import Features
from mpd.heads.head import Head
from mpd.tasks.task import Task
from mpd.training.verbalizer import Verbalizer

GUIDE = "guide"  # among a pool's features: the vectors of a sentence model that the classifier does not run
MANY_CLASSES = 16  # from here on, mask states too get logistic regression, and a pool's guesses spread


@dataclass(frozen=True)
class NameRows:
    """The names of some classes, or their descriptions, read as if they were texts."""

    features: Features
    classes: np.ndarray  # [K]: the class of each


@dataclass(frozen=True)
class FitData:
    features: Features  # fp16; empty if there are no labelled rows
    targets: np.ndarray  # [N, C], true where a text has a label; for a regression, the ends' shares
    kind: str
    verbalizer: Verbalizer | None
    task: Task
    seed: int
    names: Sequence[NameRows] = ()
    pool: Features = field(default_factory=dict)  # of unlabelled rows

    @property
    def expand(self) -> bool:
        """Unless the task says so, the words of pairs are not expanded: yes is too near to no."""
        return not self.task.pairs if self.task.expand is None else self.task.expand

    @property
    def pool_rows(self) -> int:
        return len(next(iter(self.pool.values()), ()))

    @property
    def shots(self) -> float:
        return self.targets.sum() / self.targets.shape[1]


@dataclass(frozen=True)
class Fit:
    head: Head
    choices: dict[str, Any]  # what the recipe settled, to show to the user
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of rows, each while it was left out
    held_out: np.ndarray | None = None  # [n, C]: those rows' probabilities, each while it was left out
    sample: np.ndarray | None = None  # [n]: which of the training rows those are


def take(features: Features, rows: np.ndarray | slice) -> Features:
    return {name: values[rows] for name, values in features.items()}


def stack(parts: Sequence[Features]) -> Features:
    """The rows of all parts, with the features that the first has."""
    first, *others = filter(None, parts)
    return (
        {name: np.concatenate([part[name] for part in (first, *others)]) for name in first}
        if others
        else first
    )
