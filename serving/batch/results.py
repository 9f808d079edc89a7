"""The columns that scoring adds, and their summary."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mpd.evaluation.shares import LEVELS, bin_counts
from mpd.inference.hosted import NO_ANSWER
from mpd.inference.scores import UNREADABLE, Limits, Scores
from mpd.tables.cells import as_strings
from mpd.tables.chunks import cell_text
from mpd.tasks.label_space import LabelSpace

EXAMPLES = 3  # failed rows that a summary quotes
STAGE = pa.int8()  # no other added column has this type


def added_schema(
    space: LabelSpace, prefix: str, novelty: bool = False, stage: bool = False, fallback: bool = False
) -> pa.Schema:
    """The names and types of the columns that scoring adds."""
    classes = [] if space.kind == "regression" else space.classes
    label = pa.array(classes).type if classes else pa.float32()
    fields = [
        ("prediction", label if space.exclusive else pa.list_(label)),
        ("confidence", pa.float32()),
        *((f"p_{cell_text(name)}", pa.float32()) for name in classes),
        *[("novelty", pa.float32())] * novelty,
        *[("stage", STAGE)] * stage,
        *[("fallback", pa.bool_())] * fallback,
        ("text_cut", pa.bool_()),
        ("score_error", pa.string()),
    ]
    return pa.schema([(prefix + name, kind) for name, kind in fields])


def scores_table(
    scores: Scores, schema: pa.Schema, threshold: float | None, max_novelty: float | None
) -> pa.Table:
    """Every added column but the last, the error."""
    probabilities = (
        [] if scores.space.kind == "regression" else list(np.ascontiguousarray(scores.probabilities.T))
    )
    optional = [column for column in (scores.novelty, scores.stage, scores.fallback) if column is not None]
    columns = [
        scores.labels(threshold, max_novelty),
        scores.answer_confidence(threshold, max_novelty),
        *probabilities,
        *optional,
        scores.cut,
    ]
    arrays = [pa.array(column, kind) for column, kind in zip(columns, schema.types[:-1], strict=True)]
    return pa.table(arrays, schema.names[:-1])


def spread(
    scores: pa.Table, rows: np.ndarray, errors: list[str | None], schema: pa.Schema, reason: str
) -> pa.Table:
    """The added columns of a chunk, whose `rows` index `scores`. A failed row, at -1, has only its error.

    An unreadable text has not failed, but its error column gives the `reason` why it has no prediction.
    """
    if (unreadable := _unreadable(scores)).any():
        marked = np.append(unreadable, False)[rows].tolist()
        errors = [reason if mark else error for mark, error in zip(marked, errors, strict=True)]
    in_order = np.array_equal(rows, np.arange(len(scores)))
    taken = scores if in_order else scores.take(pa.array(rows, mask=rows < 0))
    return pa.table([*taken.columns, as_strings(errors)], schema=schema)


def _unreadable(scores: pa.Table) -> np.ndarray:
    """The rows of a `scores_table` that have no prediction, and the confidence of flat probabilities."""
    prediction, confidence, *_ = scores.columns
    if not prediction.null_count:
        return np.zeros(len(scores), bool)
    prefix = scores.column_names[0].removesuffix("prediction")
    classes = sum(name.startswith(f"{prefix}p_") for name in scores.column_names) or 2  # a regression's ends
    flat = 0.5 if pa.types.is_list(prediction.type) else np.float32(1 / classes)
    return prediction.is_null().to_numpy() & np.isclose(confidence.to_numpy(), flat, rtol=0, atol=1e-7)


@dataclass
class Summary:
    """The counts that `mpd score` prints at the end."""

    rows: int = 0
    cut: int = 0
    failed: int = 0
    abstained: int = 0
    unreadable: int = 0  # these also count as abstained
    fallback: int = 0  # rows that a hosted stage has yet to answer
    classes: dict[str, int] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # the first few, with their places
    stages: dict[str, int] = field(default_factory=dict)  # of a cascade: the rows that each answered
    bins: list[int] = field(default_factory=list)  # as `bin_counts`, if the true shares can be estimated

    @classmethod
    def empty(cls, limits: Limits) -> "Summary":
        return cls(bins=[0] * len(limits.confusion or ()) * LEVELS)

    def add(self, added: pa.Table, place: Callable[[int], str]) -> None:
        prediction, *_, cut, error = added.columns
        failures = pc.and_not(error.is_valid(), pc.is_in(error, pa.array([UNREADABLE, NO_ANSWER]))).to_numpy()
        failed = int(failures.sum())
        self.unreadable += len(error) - error.null_count - failed
        self.rows += len(added)
        self.cut += pc.sum(cut, min_count=0).as_py()
        self.failed += failed
        self.abstained += prediction.null_count - failed
        for index in np.flatnonzero(failures)[: EXAMPLES - len(self.failures)]:
            self.failures.append(f"{place(int(index))}: {error[int(index)].as_py()[:100]!r}")
        if not pa.types.is_float32(prediction.type):  # a regression has no classes to count
            labels = pc.list_flatten(prediction) if pa.types.is_list(prediction.type) else prediction
            _count(labels, self.classes)
        if self.bins:
            columns = added.columns[2 : 2 + len(self.bins) // LEVELS]  # the probabilities
            scored = np.column_stack([column.to_numpy() for column in columns])[error.is_null().to_numpy()]
            self.bins = (bin_counts(scored) + self.bins).tolist()
        if STAGE in added.schema.types:
            if added.schema.types[-3] == pa.bool_():
                self.fallback += pc.sum(added.columns[-3], min_count=0).as_py()
            _count(added.column(added.schema.types.index(STAGE)), self.stages)

    def merge(self, later: "Summary") -> None:
        """Add the counts of the rows that follow."""
        for name, value in vars(later).items():
            if isinstance(value, int):
                setattr(self, name, getattr(self, name) + value)
            elif isinstance(value, dict):
                setattr(self, name, dict(Counter(getattr(self, name)) + Counter(value)))
        self.failures = [*self.failures, *later.failures][:EXAMPLES]
        if later.bins:
            self.bins = np.add(self.bins, later.bins).tolist()


def _count(column: pa.ChunkedArray, counts: dict[str, int]) -> None:
    for count in column.drop_null().value_counts().to_pylist():
        name = cell_text(count["values"])
        counts[name] = counts.get(name, 0) + count["counts"]
