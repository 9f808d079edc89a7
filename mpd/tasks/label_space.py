"""What a classifier's answers are: one class, any number of labels, or a number on a scale."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mpd.errors import MPDError
from mpd.tasks.labels import as_classes, as_numbers


@dataclass(frozen=True)
class LabelSpace:
    """One class for each text. Targets, logits and probabilities have the shape `[N, C]`."""

    classes: list[Any]
    exact: bool = False  # whether labels that differ only in letter case are different classes

    kind: ClassVar[str] = "single"  # its name in folders and in the server's metadata
    exclusive: ClassVar[bool] = True  # whether a text's probabilities sum to 1

    @staticmethod
    def of(kind: str, classes: Sequence[Any], exact: bool = False) -> "LabelSpace":
        return {space.kind: space for space in (LabelSpace, MultiLabel, Regression)}[kind](
            list(classes), exact
        )

    def match(self, labels: Sequence[Any]) -> list[Any]:
        """The labels as the classes are spelt. A label that is no class is left for the caller to handle."""
        return as_classes(labels, self.classes, self.exact)

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """True where a text has a label."""
        columns = {label: index for index, label in enumerate(self.classes)}
        targets = np.zeros((len(labels), len(self.classes)), bool)
        for row, label in enumerate(labels):
            targets[row, [columns[one] for one in (label if isinstance(label, list) else [label])]] = True
        return targets

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return softmax(logits)

    def cross_entropy(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each row's loss, and its gradient by the logits. The sum of a row's targets is its weight."""
        shifted = logits - logits.max(axis=1, keepdims=True)
        weights, on_targets = targets.sum(axis=1), np.einsum("nc,nc->n", shifted, targets)
        gradient = np.exp(shifted, out=shifted)
        totals = gradient.sum(axis=1)
        gradient *= (weights / totals)[:, None]
        gradient -= targets
        return weights * np.log(totals) - on_targets, gradient

    def softened(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        """The probabilities that the same logits give at this temperature."""
        roots = probabilities ** (1 / temperature)
        return roots / roots.sum(axis=1, keepdims=True)

    def labels(self, probabilities: np.ndarray) -> list[Any]:
        """The likeliest answer for each text."""
        return [self.classes[index] for index in probabilities.argmax(axis=1).tolist()]

    def disagree(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """`[N]`: whether two classifiers' probabilities give a text different labels."""
        return first.argmax(axis=1) != second.argmax(axis=1)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """`[N]`: the highest probability."""
        return probabilities.max(axis=1)

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        """`[N]`, from 0 to 1: the highest probability minus the second."""
        top = np.partition(probabilities, -2, axis=1)
        return top[:, -1] - top[:, -2]


class MultiLabel(LabelSpace):
    """Any number of labels for each text, each with a sigmoid. Confidence is that of the least sure label."""

    kind, exclusive = "multi", False

    def probabilities(self, logits: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -logits))

    def cross_entropy(self, logits: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return (np.logaddexp(0, logits) - targets * logits).sum(axis=1), self.probabilities(logits) - targets

    def softened(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        roots = probabilities ** (1 / temperature)
        return roots / (roots + (1 - probabilities) ** (1 / temperature))

    def labels(self, probabilities: np.ndarray) -> list[Any]:
        labels: list[list[Any]] = [[] for _ in probabilities]
        for row, index in np.argwhere(probabilities >= 0.5).tolist():
            labels[row].append(self.classes[index])
        return labels

    def disagree(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return ((first >= 0.5) != (second >= 0.5)).any(axis=1)

    def confidence(self, probabilities: np.ndarray) -> np.ndarray:
        return np.maximum(probabilities, 1 - probabilities).min(axis=1)

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        return 2 * self.confidence(probabilities) - 1


class Regression(LabelSpace):
    """A number for each text. The two classes are the ends of the scale, and a number is a mix of them."""

    kind = "regression"

    def match(self, labels: Sequence[Any]) -> list[Any]:
        return as_numbers(labels)

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        low, high = self.classes
        if outside := [number for number in labels if not low <= number <= high]:
            raise MPDError(f"The label {outside[0]:g} is outside the task's range, {low:g} to {high:g}.")
        upper = (np.array(labels, np.float32) - low) / (high - low)
        return np.column_stack([1 - upper, upper])

    def labels(self, probabilities: np.ndarray) -> list[Any]:
        return (probabilities * self.classes).sum(axis=1).tolist()


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = logits - logits.max(axis=-1, keepdims=True)
    np.exp(odds, out=odds)
    return np.divide(odds, odds.sum(axis=-1, keepdims=True), out=odds)
