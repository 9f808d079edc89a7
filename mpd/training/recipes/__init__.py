"""Recipes fit a head. Each is a pure function, `fit(train, options)`, of arrays: none runs a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.head import Head, LabelWords
from mpd.inference.lexical import Lexical

# A pool may have this feature: vectors from a sentence model that only training runs. Folders store the name.
POOL_VECTORS = "guide"  # the stored name of the sentence vectors that are computed only for a pool
MANY_CLASSES = 16  # from here on, mask states get logistic regression too, and pseudo-labels spread further
MIN_ROWS, MIN_SHOTS = 24, 4  # before validation may overrule a default


@dataclass(frozen=True)
class FitOptions:
    """What a recipe may use beside the labelled rows."""

    seed: int = 0
    words: Mapping[bool, LabelWords] = field(default_factory=dict)  # keyed by the value of `expand`
    expand: bool = True  # which of `words` is the default
    tune_expand: bool = True  # whether validation may choose the other
    beta: float | None = None  # the label words' weight in the paper's recipe
    names: Sequence[Dataset] = ()  # the class names, then the descriptions, embedded as if they were texts
    pool: Dataset = field(default_factory=Dataset)  # unlabelled rows


@dataclass(frozen=True)
class Fit:
    """A fitted head, and how it did in cross-validation."""

    head: Head
    choices: dict[str, Any]  # the hyperparameters that the recipe chose
    validation: Dataset = field(default_factory=Dataset)  # training rows, with out-of-fold probabilities
    losses: np.ndarray = field(default_factory=lambda: np.zeros(0))  # of the validation rows
    validated: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # their indices
    lexical: Lexical | None = None  # whose scores the head needs beside its own


def mean_shots(train: Dataset) -> float:
    """The mean number of labelled rows in a class."""
    return train.targets.sum() / len(train.space.classes)


def most_classes_have_rows(train: Dataset) -> bool:
    return bool(2 * train.targets.any(axis=0).sum() > len(train.space.classes))


def enough_rows(train: Dataset) -> bool:
    """Whether there are enough labelled rows for validation to overrule a default."""
    return len(train) >= max(MIN_ROWS, MIN_SHOTS * len(train.space.classes))


def clearly_better(losses: np.ndarray, default: np.ndarray, share: float) -> bool:
    """Whether the mean of `losses` is below the default's on the same rows, by `share` and beyond chance."""
    gains = default - losses
    return bool(gains.mean() > max(share * default.mean(), 1.5 * gains.std() / np.sqrt(len(gains))))
