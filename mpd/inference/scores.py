"""A classifier's answers for some texts."""

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from mpd.errors import MPDError

UNREADABLE = (
    "The model cannot read this text: its vocabulary lacks most of the characters, as happens with emoji or "
    "another alphabet."
)
ROW_ARRAYS = "fused", "probabilities", "cut", "novelty", "stage", "unreadable", "rare"  # a row for each text


@dataclass(frozen=True)
class Scores:
    """Where a method takes `threshold` or `max_novelty`, None means the value that the classifier stores.

    A threshold of 0, or a `max_novelty` of 1, turns that limit off. An unreadable text has flat
    probabilities, and is refused unless the caller turns both off.
    """

    classes: list[Any]
    kind: str
    fused: np.ndarray  # [N, C]; in a cascade, on the scale of each row's stage
    probabilities: np.ndarray  # [N, C]
    cut: np.ndarray  # [N], whether the end of the text went unread
    novelty: np.ndarray | None = None  # [N], from 0 to 1, if it was measured
    stage: np.ndarray | None = None  # [N], the stage of a cascade that answered, counted from 1
    threshold: float | None = None
    max_novelty: float | None = None
    unreadable: np.ndarray | None = None  # [N], whether the model could not read the text
    rare: np.ndarray | None = None  # [N], from a student: whether the text's tokens are unlike its pool's

    @property
    def confidence(self) -> np.ndarray:
        """The top probability; with several labels a text, that of the least certain yes or no."""
        if self.kind == "multi":
            return np.maximum(self.probabilities, 1 - self.probabilities).min(axis=1)
        return self.probabilities.max(axis=1)

    @property
    def margin(self) -> np.ndarray:
        """From 0 to 1: the top probability less the second.

        With several labels a text, the gap between yes and no for the least certain label. A regression's two
        classes are the ends of its scale, so its margin is 0 in the middle and 1 at either end.
        """
        if self.kind == "multi":
            return 2 * self.confidence - 1
        top = np.partition(self.probabilities, -2, axis=1)
        return top[:, -1] - top[:, -2]

    def refused(self, threshold: float | None = None, max_novelty: float | None = None) -> np.ndarray:
        """`[N]`: whether the text is unreadable, below `threshold` in confidence, or above `max_novelty`."""
        check_refusal(self.kind, threshold, max_novelty)
        if threshold == 0 and max_novelty == 1:
            return np.zeros(len(self.probabilities), bool)
        threshold = self.threshold if threshold is None else threshold
        max_novelty = self.max_novelty if max_novelty is None else max_novelty
        refused = self.confidence < threshold if threshold else np.zeros(len(self.probabilities), bool)
        if needs_novelty(max_novelty):
            if self.novelty is None:
                raise MPDError("These scores have no novelty. Score the texts with novelty=True.")
            refused |= self.novelty > max_novelty
        return refused if self.unreadable is None else refused | self.unreadable

    def labels(self, threshold: float | None = None, max_novelty: float | None = None) -> list[Any]:
        """A label, list of labels or number for each text; None for a text that is refused."""
        labels: list[Any]
        if self.kind == "regression":
            labels = (self.probabilities * self.classes).sum(axis=1).tolist()
        elif self.kind == "multi":
            labels = [[] for _ in self.probabilities]
            for row, index in np.argwhere(self.probabilities >= 0.5).tolist():
                labels[row].append(self.classes[index])
        else:
            labels = [self.classes[index] for index in self.probabilities.argmax(axis=1).tolist()]
        for row in np.flatnonzero(self.refused(threshold, max_novelty)).tolist():
            labels[row] = None
        return labels

    def records(
        self, threshold: float | None = None, top_k: int | None = None, max_novelty: float | None = None
    ) -> list[dict[str, Any]]:
        """A dict for each text, ready for JSON. With `top_k`, it has only the highest probabilities."""
        columns = self.labels(threshold, max_novelty), self.confidence.tolist(), self._by_class(top_k)
        records = [
            {"label": label, "confidence": confidence, "probabilities": probabilities, "cut": cut}
            for label, confidence, probabilities, cut in zip(*columns, self.cut.tolist(), strict=True)
        ]
        for name, values in (("novelty", self.novelty), ("stage", self.stage)):
            if values is not None:
                for record, value in zip(records, values.tolist(), strict=True):
                    record[name] = value
        for row in [] if self.unreadable is None else np.flatnonzero(self.unreadable).tolist():
            records[row]["reason"] = UNREADABLE
        return records

    def merged(self, rows: np.ndarray, later: "Scores") -> "Scores":
        """These scores of a cascade's stage, with `rows` answered instead by the stages after it."""
        stage = np.ones(len(self.probabilities), np.int64)
        stage[rows] += 1 if later.stage is None else later.stage
        arrays: dict[str, Any] = {}
        for name in ROW_ARRAYS:
            if name != "stage" and (values := getattr(self, name)) is not None:
                arrays[name] = values.copy()
                arrays[name][rows] = False if getattr(later, name) is None else getattr(later, name)
        return replace(self, stage=stage, **arrays)

    def without_evidence(self, unreadable: np.ndarray) -> "Scores":
        """Mark the `unreadable[N]` texts, and give them flat probabilities and a novelty of 1."""
        arrays: dict[str, Any] = {}
        if unreadable.any():
            flat = {"fused": 0, "probabilities": flat_probability(self.kind, len(self.classes)), "novelty": 1}
            for name, value in flat.items():
                if (values := getattr(self, name)) is not None:
                    arrays[name] = values.copy()
                    arrays[name][unreadable] = value
        return replace(self, unreadable=unreadable, **arrays)

    def _by_class(self, top_k: int | None) -> list[dict[Any, float]]:
        if top_k is None:
            return [dict(zip(self.classes, row, strict=True)) for row in self.probabilities.tolist()]
        if not isinstance(top_k, Integral) or top_k < 1:
            raise MPDError(f"top_k must be 1 or more, not {top_k!r}.")
        order = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :top_k]
        names = np.array(self.classes, object)[order].tolist()
        values = np.take_along_axis(self.probabilities, order, axis=1).tolist()
        return [dict(zip(*row, strict=True)) for row in zip(names, values, strict=True)]


def flat_probability(kind: str, classes: int) -> np.float32:
    """Of each class, for an unreadable text. Multi-label is just under 0.5, so that no label is given."""
    return np.nextafter(np.float32(0.5), np.float32(0)) if kind == "multi" else np.float32(1 / classes)


def needs_novelty(max_novelty: float | None) -> bool:
    """Whether this limit can refuse a text."""
    return max_novelty is not None and max_novelty != 1


def check_refusal(kind: str, threshold: Any, max_novelty: Any) -> None:
    """Raise an error for limits that don't apply to a classifier of this kind."""
    for what, value in (
        ("The threshold is a probability", threshold),
        ("max_novelty is a share", max_novelty),
    ):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise MPDError(f"{what} from 0 to 1, not {value!r}.")
    if threshold and kind == "regression":
        raise MPDError(
            "A regression takes no threshold: its confidence says how near the answer is to an end of the "
            "scale, not how likely it is to be right. To refuse unfamiliar texts, use --max-novelty."
        )
