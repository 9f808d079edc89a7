"""What a classifier's answers are: one class, any number of labels, or a number on a scale."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from mpd.errors import MPDError
from mpd.tasks.hierarchy import Tree, with_spaces
from mpd.tasks.labels import as_classes, as_numbers, label_sets, map_labels

ClassThresholds = Sequence[tuple[int, float]]  # a class's index, and the probability from which it is given

# The lowest or the highest grade draws the median one step towards itself from this probability. An unsure
# classifier hardly ever gives one 0.5, so the plain median would leave the ends of the scale unused.
END_PROBABILITY = 0.35


@dataclass(frozen=True)
class LabelSpace:
    """One class for each text. Targets, logits and probabilities have the shape `[N, C]`."""

    classes: list[Any]
    exact: bool = False  # whether labels that differ only in letter case are different classes
    grades: tuple[Any, ...] = ()  # if the classes are ordered: all of them, the lowest first
    hierarchy: bool = False  # whether the classes are paths in a tree
    none: Any = None  # the label of texts that fit no class. It is a class too if it was trained with it.

    kind: ClassVar[str] = "single"  # its name in folders and in the server's metadata
    exclusive: ClassVar[bool] = True  # whether a text's probabilities sum to 1

    @staticmethod
    def of(
        kind: str,
        classes: Sequence[Any],
        exact: bool = False,
        grades: Sequence[Any] = (),
        hierarchy: bool = False,
        none: Any = None,
    ) -> "LabelSpace":
        """`grades` may be spelt as labels are."""
        space = {space.kind: space for space in (LabelSpace, MultiLabel, Regression)}[kind]
        ordered = tuple(as_classes(list(grades), classes, exact)) if grades else ()
        if space is not LabelSpace and (ordered or hierarchy or none is not None):
            what = (
                "Ordered grades need"
                if ordered
                else "A hierarchy needs"
                if hierarchy
                else "A none label needs"
            )
            raise MPDError(f"{what} exactly one label for each text.")
        if ordered and (others := [label for label in classes if label not in ordered]):
            raise MPDError(
                f"The label {others[0]!r} is not among the ordered grades ({', '.join(map(str, ordered))}). "
                "Correct its rows, or train with an --ordered that has it."
            )
        none = None if none is None else as_classes([none], classes, exact)[0]
        return space(list(classes), exact, ordered, hierarchy, none)

    def changed(self, **values: Any) -> "LabelSpace":
        """The same space, with some of the arguments of `of` replaced and all of them checked."""
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return LabelSpace.of(**{"kind": self.kind, **own, **values})

    @property
    def known(self) -> list[Any]:
        """The labels that a row may have: the classes, and the none label."""
        return self.classes if self.none is None or self.none in self.classes else [*self.classes, self.none]

    @cached_property
    def none_index(self) -> int | None:
        """The none label's column, if it is a class."""
        return self.classes.index(self.none) if self.none in self.classes else None

    @cached_property
    def tree(self) -> Tree | None:
        return Tree(self.classes, self.exact) if self.hierarchy else None

    @cached_property
    def stray_probabilities(self) -> np.ndarray:
        """`[C]`: those of a text unlike any training text. With no none class, they favour no answer."""
        if self.none_index is not None:
            return np.eye(1, len(self.classes), self.none_index)[0]
        return self.tree.even_split() if self.tree else np.full(len(self.classes), 1 / len(self.classes))

    def distances(self, first: Sequence[Any], second: Sequence[Any]) -> np.ndarray:
        """`[N]`: how many grades lie between each two labels."""
        rank = {grade: index for index, grade in enumerate(self.grades)}
        return np.array([abs(rank[a] - rank[b]) for a, b in zip(first, second, strict=True)])

    def match(self, labels: Sequence[Any]) -> list[Any]:
        """The labels as the classes are spelt. A label that is no class is left for the caller to handle."""
        found = as_classes(labels, self.known, self.exact)
        if not self.hierarchy:
            return found
        known, typed = set(self.known), list({one for row in label_sets(found) for one in row})
        spaced = as_classes(list(map(with_spaces, typed)), self.known, self.exact)  # people type a>b
        paths = {label: path for label, path in zip(typed, spaced, strict=True) if path in known}
        return map_labels(lambda label: label if label in known else paths.get(label, label), found)

    def targets(self, labels: Sequence[Any]) -> np.ndarray:
        """True where a text has a label."""
        columns = {label: index for index, label in enumerate(self.known)}
        targets = np.zeros((len(labels), len(columns)), bool)
        for row, label in enumerate(labels):
            targets[row, [columns[one] for one in (label if isinstance(label, list) else [label])]] = True
        return targets[:, : len(self.classes)]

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

    def decide(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> np.ndarray:
        """`[N]`: the index of each text's class, where a text has exactly one.

        A text gets the first class in `thresholds` whose threshold it reaches. Otherwise it gets the
        likeliest of the other classes or, if they are grades, their median. A tree is followed from the top.
        """
        if not (thresholds or self.grades):
            return self.tree.decide(probabilities) if self.tree else probabilities.argmax(axis=1)
        rest = (
            self.order[~np.isin(self.order, [index for index, _ in thresholds])] if thresholds else self.order
        )
        if not len(rest):  # the last threshold is then 0
            chosen = np.zeros(len(probabilities), int)
        elif self.grades:
            chosen = rest[(_past_median(probabilities[:, rest]) < 0).sum(axis=1)]
        elif self.tree:
            chosen = self.tree.decide(probabilities * np.isin(self.order, rest))
        else:
            chosen = rest[probabilities[:, rest].argmax(axis=1)]
        for index, threshold in reversed(thresholds):
            chosen[probabilities[:, index] >= threshold] = index
        return chosen

    def given(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> np.ndarray:
        """`[N, C]`: true where a text is given a class."""
        return self.decide(probabilities, thresholds)[:, None] == np.arange(len(self.classes))

    def labels(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> list[Any]:
        """The answer for each text."""
        return [self.classes[index] for index in self.decide(probabilities, thresholds).tolist()]

    def disagree(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """`[N]`: whether two classifiers' probabilities give a text different labels."""
        return (self.given(first) != self.given(second)).any(axis=1)

    def confidence(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> np.ndarray:
        """`[N]`: the probability of the class that is given."""
        if not (thresholds or self.grades or self.hierarchy):
            return probabilities.max(axis=1)
        return probabilities[np.arange(len(probabilities)), self.decide(probabilities, thresholds)]

    def margin(self, probabilities: np.ndarray) -> np.ndarray:
        """`[N]`, from 0 to 1: the highest probability minus the second.

        For grades, it is twice the probability that would have to move to change the answer.
        """
        if self.grades:
            return 2 * np.abs(_past_median(probabilities[:, self.order])).min(axis=1)
        top = np.partition(probabilities, -2, axis=1)
        return top[:, -1] - top[:, -2]

    @cached_property
    def order(self) -> np.ndarray:
        """The classes' indices, in the order of the grades if there are any."""
        columns = {label: index for index, label in enumerate(self.classes)}
        return np.array([columns[label] for label in self.grades or self.classes])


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

    def given(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> np.ndarray:
        given = probabilities >= 0.5
        for index, threshold in thresholds:
            given[:, index] = probabilities[:, index] >= threshold
        return given

    def labels(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> list[Any]:
        labels: list[list[Any]] = [[] for _ in probabilities]
        for row, index in np.argwhere(self.given(probabilities, thresholds)).tolist():
            labels[row].append(self.classes[index])
        return labels

    def confidence(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> np.ndarray:
        return np.where(self.given(probabilities, thresholds), probabilities, 1 - probabilities).min(axis=1)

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

    def labels(self, probabilities: np.ndarray, thresholds: ClassThresholds = ()) -> list[Any]:
        return (probabilities * self.classes).sum(axis=1).tolist()


def median_levels(count: int) -> np.ndarray:
    """`[count - 1]`: the cumulative probability from which each grade but the last is the answer."""
    levels = np.full(count - 1, 0.5, np.float32)
    if len(levels) > 1:
        levels[[0, -1]] = END_PROBABILITY, 1 - END_PROBABILITY
    return levels


def _past_median(probabilities: np.ndarray) -> np.ndarray:
    """`[N, C - 1]`, for grades in order. The answer is above a grade where this is negative."""
    cumulative, needed = probabilities.cumsum(axis=1), median_levels(probabilities.shape[1])
    return cumulative[:, :-1] - needed * cumulative[:, -1:]


def softmax(logits: np.ndarray) -> np.ndarray:
    odds = logits - logits.max(axis=-1, keepdims=True)
    np.exp(odds, out=odds)
    return np.divide(odds, odds.sum(axis=-1, keepdims=True), out=odds)
