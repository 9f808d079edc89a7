"""A classifier's answers for some texts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any

import numpy as np

from mpd.dataset import Dataset, Rows
from mpd.errors import MPDError
from mpd.tasks.label_space import ClassThresholds, LabelSpace

UNREADABLE = (
    "The model cannot read this text: its vocabulary lacks most of the characters, as happens with emoji or "
    "another alphabet."
)


@dataclass(frozen=True)
class Limits:
    """When a classifier gives which label, or none, and what was measured of it.

    A threshold of 0, or a `max_novelty` of 1, turns that limit off.
    """

    threshold: float | None = None  # the lowest confidence that is answered
    max_novelty: float | None = None
    # The `confidence` of the proofs, and any of `accuracy`, `min_recall` and `min_precision`. The last two
    # are lists of a class and its rate.
    promise: dict[str, Any] | None = None
    class_thresholds: ClassThresholds = ()
    # For each true class, how its test rows were scored, as counts. `mpd.evaluation.shares` uses it.
    confusion: list[list[int]] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        pairs = tuple((int(index), float(threshold)) for index, threshold in self.class_thresholds)
        object.__setattr__(self, "class_thresholds", pairs)  # JSON gives lists

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> "Limits":
        """From a manifest, or any other mapping that has some of the fields among its keys."""
        return cls(**{one.name: values[one.name] for one in fields(cls) if one.name in values})

    def by_class(self, classes: Sequence[Any]) -> list[dict[str, Any]]:
        """The class thresholds under their classes' names, for JSON."""
        return [{"label": classes[index], "threshold": value} for index, value in self.class_thresholds]


@dataclass(frozen=True)
class Scores:
    """Where a method takes `threshold` or `max_novelty`, None means the value in `limits`.

    An unreadable text has flat probabilities, and is refused unless the caller turns both limits off.
    """

    space: LabelSpace
    fused: np.ndarray  # [N, C]; in a cascade, on the scale of each row's stage
    probabilities: np.ndarray  # [N, C]
    cut: np.ndarray  # [N], whether the end of the text went unread
    novelty: np.ndarray | None = None  # [N], from 0 to 1, if it was measured
    stage: np.ndarray | None = None  # [N], the stage of a cascade that answered, counted from 1
    limits: Limits = field(default_factory=Limits)
    unreadable: np.ndarray | None = None  # [N], whether the model could not read the text
    rare: np.ndarray | None = None  # [N], from a student: whether the text's tokens are unlike its pool's
    # [N], if the last stage has a `min_margin`: whether it left the text for the caller to send to an LLM
    handed_on: np.ndarray | None = None
    # [N], if a later stage is hosted: whether that gave no answer, so that the stage before it stands in
    fallback: np.ndarray | None = None
    reason: str = UNREADABLE  # why the `unreadable` texts have no answer

    @classmethod
    def of(cls, rows: Dataset) -> "Scores":
        """The scores of rows that have probabilities, such as those of cross-validation."""
        return cls(rows.space, rows.probabilities, rows.probabilities, np.zeros(len(rows), bool))

    @classmethod
    def concat(cls, parts: Sequence["Scores"]) -> "Scores":
        arrays: dict[str, Any] = {
            name: np.concatenate([getattr(p, name) for p in parts]) for name in parts[0]._arrays
        }
        return replace(parts[0], **arrays)

    def take(self, rows: Rows) -> "Scores":
        return self.changed(**{name: values[rows] for name, values in self._arrays.items()})

    def changed(self, **values: Any) -> "Scores":
        """A faster `dataclasses.replace`, as the server calls it several times for each request."""
        new = object.__new__(Scores)
        vars(new).update(vars(self), **values)
        return new

    @property
    def predictions(self) -> list[Any]:
        """The answer for each text, with none refused."""
        return self.space.labels(self.probabilities, self.limits.class_thresholds)

    @property
    def given(self) -> np.ndarray:
        """The predictions as a mask, `[N, C]`."""
        return self.space.given(self.probabilities, self.limits.class_thresholds)

    @property
    def confidence(self) -> np.ndarray:
        return self.space.confidence(self.probabilities, self.limits.class_thresholds)

    @property
    def readable(self) -> np.ndarray:
        return np.ones(len(self.cut), bool) if self.unreadable is None else ~self.unreadable

    @property
    def flagged(self) -> np.ndarray:
        """`[N]`: whether the text reaches the threshold of some class."""
        flagged = np.zeros(len(self.probabilities), bool)
        for index, threshold in self.limits.class_thresholds:
            flagged |= self.probabilities[:, index] >= threshold
        return flagged

    @property
    def cascade_margin(self) -> np.ndarray:
        """`[N]`: the margin that a cascade compares with a stage's minimum.

        It is -1 for a text that is unreadable or has rare tokens, so that every stage hands it on.
        """
        margins = self.space.margin(self.probabilities)
        for strange in self.unreadable, self.rare:
            if strange is not None:
                margins[strange] = -1
        return margins

    def with_limits(self, threshold: float | None, max_novelty: float | None) -> "Scores":
        """The same scores under other limits. None keeps the present one."""
        given = {"threshold": threshold, "max_novelty": max_novelty}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        return replace(self, limits=replace(self.limits, **changes))

    def refused(self, threshold: float | None = None, max_novelty: float | None = None) -> np.ndarray:
        """`[N]`: whether the text is unreadable, handed on, below `threshold`, or above `max_novelty`.

        A text that reaches a class's threshold is not refused for its confidence, to keep that promise.
        """
        check_limits(self.space, threshold, max_novelty)
        threshold = self.limits.threshold if threshold is None else threshold
        max_novelty = self.limits.max_novelty if max_novelty is None else max_novelty
        if threshold == 0 and max_novelty == 1:
            return np.zeros(len(self.probabilities), bool)
        refused = self.confidence < threshold if threshold else np.zeros(len(self.probabilities), bool)
        if threshold and self.limits.class_thresholds:
            refused &= ~self.flagged
        return refused | self._always_refused(max_novelty)

    def _always_refused(self, max_novelty: float | None) -> np.ndarray:
        """`[N]`: whether the text is refused whatever its confidence."""
        max_novelty = self.limits.max_novelty if max_novelty is None else max_novelty
        refused = np.zeros(len(self.probabilities), bool)
        if needs_novelty(max_novelty):
            if self.novelty is None:
                raise MPDError("These scores have no novelty. Score the texts with novelty=True.")
            refused |= self.novelty > max_novelty
        if self.handed_on is not None:
            refused |= self.handed_on
        return refused if self.unreadable is None else refused | self.unreadable

    def labels(self, threshold: float | None = None, max_novelty: float | None = None) -> list[Any]:
        """A label, list of labels or number for each text. One that is refused gets None, or its parent."""
        labels = self.predictions
        for row in self.refused(threshold, max_novelty).nonzero()[0].tolist():
            labels[row] = None
        for row, (parent, _) in self.parents(threshold, max_novelty).items():
            labels[row] = parent
        return labels

    def parents(
        self, threshold: float | None = None, max_novelty: float | None = None
    ) -> dict[int, tuple[str, float]]:
        """In a hierarchy, by row: the parent that stands in for an unsure class, and its probability."""
        threshold = self.limits.threshold if threshold is None else threshold
        if not (self.space.tree and threshold):
            return {}
        rows = np.flatnonzero(self.refused(threshold, max_novelty) & ~self._always_refused(max_novelty))
        chosen = self.space.decide(self.probabilities[rows], self.limits.class_thresholds)
        found = zip(
            rows.tolist(), *self.space.tree.parents(self.probabilities[rows], chosen, threshold), strict=True
        )
        return {row: (name, float(total)) for row, name, total in found if name is not None}

    def answer_confidence(
        self, threshold: float | None = None, max_novelty: float | None = None
    ) -> np.ndarray:
        """`[N]`: the `confidence`, or the parent's where that is the answer."""
        confidence = self.confidence
        for row, (_, total) in self.parents(threshold, max_novelty).items():
            confidence[row] = total
        return confidence

    def records(
        self, threshold: float | None = None, top_k: int | None = None, max_novelty: float | None = None
    ) -> list[dict[str, Any]]:
        """A dict for each text, ready for JSON. With `top_k`, it has only the highest probabilities."""
        confidences = self.answer_confidence(threshold, max_novelty).tolist()
        columns = self.labels(threshold, max_novelty), confidences, self._by_class(top_k)
        records = [
            {"label": label, "confidence": confidence, "probabilities": probabilities, "cut": cut}
            for label, confidence, probabilities, cut in zip(*columns, self.cut.tolist(), strict=True)
        ]
        for name, values in (("novelty", self.novelty), ("stage", self.stage), ("fallback", self.fallback)):
            if values is not None:
                for record, value in zip(records, values.tolist(), strict=True):
                    record[name] = value
        for row in [] if self.unreadable is None else self.unreadable.nonzero()[0].tolist():
            records[row]["reason"] = self.reason
        return records

    def updated(self, rows: np.ndarray, other: "Scores") -> "Scores":
        """A copy in which `rows` have the other's scores. An array that the other lacks is False there."""
        arrays: dict[str, Any] = {name: values.copy() for name, values in self._arrays.items()}
        for name, values in arrays.items():
            values[rows] = other._arrays.get(name, False)
        return replace(self, **arrays)

    def with_unreadable(self, unreadable: np.ndarray) -> "Scores":
        """Mark the `unreadable[N]` texts, and give them flat probabilities and a novelty of 1."""
        arrays: dict[str, Any] = {}
        if unreadable.any():
            flat = {"fused": 0, "probabilities": flat_probability(self.space), "novelty": 1}
            for name, value in flat.items():
                if (values := getattr(self, name)) is not None:
                    arrays[name] = values.copy()
                    arrays[name][unreadable] = value
        return self.changed(unreadable=unreadable, **arrays)

    @property
    def _arrays(self) -> dict[str, np.ndarray]:
        """The fields that have a row for each text."""
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def _by_class(self, top_k: int | None) -> list[dict[Any, float]]:
        if top_k is None:
            return [dict(zip(self.space.classes, row, strict=True)) for row in self.probabilities.tolist()]
        check_top_k(top_k)
        order = np.argsort(-self.probabilities, axis=1, kind="stable")[:, :top_k]
        names = np.array(self.space.classes, object)[order].tolist()
        values = np.take_along_axis(self.probabilities, order, axis=1).tolist()
        return [dict(zip(*row, strict=True)) for row in zip(names, values, strict=True)]


def flat_probability(space: LabelSpace) -> np.float32:
    """Of each class, for an unreadable text. Multi-label is just under 0.5, so that no label is given."""
    return (
        np.float32(1 / len(space.classes))
        if space.exclusive
        else np.nextafter(np.float32(0.5), np.float32(0))
    )


def needs_novelty(max_novelty: float | None) -> bool:
    """Whether this limit can refuse a text."""
    return max_novelty is not None and max_novelty != 1


def check_top_k(top_k: Any) -> None:
    if top_k is not None and not (isinstance(top_k, Integral) and int(top_k) >= 1):
        raise MPDError(f"top_k must be 1 or more, not {top_k!r}.")


def check_limits(space: LabelSpace, threshold: Any, max_novelty: Any) -> None:
    """Raise an error for limits that don't apply to a classifier of this kind."""
    for what, value in (
        ("The threshold is a probability", threshold),
        ("max_novelty is a share", max_novelty),
    ):
        if value is not None and not (isinstance(value, Real) and 0 <= float(value) <= 1):
            raise MPDError(f"{what} from 0 to 1, not {value!r}.")
    if threshold and space.kind == "regression":
        raise MPDError(
            "A regression takes no threshold: its confidence says how near the answer is to an end of the "
            "scale, not how likely it is to be right. To refuse unfamiliar texts, use --max-novelty."
        )
