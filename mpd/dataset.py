"""`Dataset`: texts, with their labels and features where it has them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text, as_python

# Named arrays with a row for each text. A masked model gives `states[N, P, K, H]`, the hidden states at the
# masks of P templates in its last K layers, and `transformed[N, P, H]`, the last of them after the LM head's
# transform. A sentence model gives `pooled[N, H]`.
Features = Mapping[str, np.ndarray]
Rows = Sequence[int] | np.ndarray | slice


@dataclass(frozen=True)
class Dataset:
    """Every field but `space` has an entry for each text, or else is empty."""

    texts: list[Text] = field(default_factory=list)
    labels: list[Any] = field(default_factory=list)
    features: Features = field(default_factory=dict)  # in fp16
    probabilities: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))  # by some model
    places: list[str] = field(default_factory=list)  # where each row came from, for error messages
    space: LabelSpace = field(default_factory=lambda: LabelSpace([]))  # set once the classes are known
    weights: list[float] = field(default_factory=list)  # of the labelled rows in training, beside each other

    @classmethod
    def labelled(cls, texts: list[Text], labels: list[Any]) -> "Dataset":
        """Rows that a program passed in, checked to have a label for each text."""
        if len(labels) != len(texts):
            raise MPDError(
                f"There are {len(texts)} texts and {len(labels)} labels. Give one label for each text."
            )
        return cls(texts, labels)

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def pairs(self) -> bool:
        return bool(self.texts) and isinstance(self.texts[0], tuple)

    @cached_property
    def targets(self) -> np.ndarray:
        """The labels as a matrix, `[N, C]`."""
        return self.space.targets(self.labels)

    @cached_property
    def row_weights(self) -> np.ndarray:
        """`[N]`: the weights at a mean of 1, whichever rows have been left out since they were given."""
        if not self.weights:
            return np.ones(len(self), np.float32)
        return (np.array(self.weights) / np.mean(self.weights)).astype(np.float32)

    def losses(self, logits: np.ndarray) -> np.ndarray:
        """`[N]`: each row's weighted cross-entropy."""
        return self.space.cross_entropy(logits, self.targets)[0] * self.row_weights

    def place(self, row: int) -> str:
        return self.places[row] if self.places else f"Index {row}"

    def take(self, rows: Rows) -> "Dataset":
        indices = np.arange(len(self))[rows] if isinstance(rows, slice) else np.asarray(rows, np.int64)

        def some(column: list[Any]) -> list[Any]:
            return [column[row] for row in indices.tolist()] if column else []

        features = take_features(self.features, rows if isinstance(rows, slice) else indices)
        probabilities = self.probabilities[indices] if len(self.probabilities) else self.probabilities
        texts, labels, places, weights = map(some, (self.texts, self.labels, self.places, self.weights))
        return Dataset(texts, labels, features, probabilities, places, self.space, weights)

    def concat(self, other: "Dataset") -> "Dataset":
        """These rows and then the other's, with the fields that both have and this one's label space."""
        if not self or not other:
            return replace(self or other, space=self.space)

        def both(first: list[Any], second: list[Any]) -> list[Any]:
            return first + second if first and second else []

        answers = self.probabilities, other.probabilities
        weights = self.weights + other.weights
        if bool(self.weights) != bool(other.weights):  # the rows that have none get the mean
            weights = np.append(self.row_weights, other.row_weights).tolist()
        return Dataset(
            self.texts + other.texts,
            both(self.labels, other.labels),
            concat_features([self.features, other.features]) if self.features and other.features else {},
            np.vstack(answers) if all(map(len, answers)) else self.probabilities[:0],
            both(self.places, other.places),
            self.space,
            weights,
        )

    def weighted(self, weights: Any, kept: Sequence[bool]) -> "Dataset":
        """The rows with a program's `sample_weight`, scaled to a mean of 1. A row of weight 0 is left out.

        `kept` says for each weight whether its row is among these.
        """
        try:
            values = np.array(as_python(weights), np.float64)
        except (TypeError, ValueError):
            values = np.zeros(0)
        if not self.labels or values.shape != (len(kept),) or not (np.isfinite(values) & (values >= 0)).all():
            raise MPDError("sample_weight needs a number from 0 up for each labelled row.")
        if not (values := values[np.array(kept)]).any():
            raise MPDError("Every sample_weight is zero, so there is nothing to learn from.")
        positive = values[values > 0] / values.max()
        rows = self.take(np.flatnonzero(values))
        return rows if positive.min() == 1 else replace(rows, weights=(positive / positive.mean()).tolist())

    def first_shots(self, shots: int | None) -> "Dataset":
        """The first `shots` rows of each class, or all rows if `shots` is None."""
        return self.take(first_shots(self.targets, shots)) if shots and self.labels else self


def take_features(features: Features, rows: Rows) -> Features:
    return {name: values[rows] for name, values in features.items()}


def concat_features(parts: Sequence[Features]) -> Features:
    """The rows of all non-empty parts, with the features that the first of them has."""
    first, *others = filter(None, parts)
    if not others:
        return first
    return {name: np.concatenate([part[name] for part in (first, *others)]) for name in first}


def first_shots(targets: np.ndarray, shots: int) -> np.ndarray:
    """The indices of the first `shots` rows of each class, and of the rows with no label."""
    members = targets >= 0.5  # a number counts for the nearer end of its scale
    groups = np.column_stack([members, ~members.any(axis=1)])
    return np.unique(np.concatenate([np.flatnonzero(column)[:shots] for column in groups.T]))
