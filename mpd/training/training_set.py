"""The user's rows and task, checked and completed. Training, search and fine-tuning all start here."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.prompts.texts import Text, as_texts, text_key
from mpd.tables import Examples, TableOptions, read_examples
from mpd.tasks.defaults import end_words, template_sets, usual_words
from mpd.tasks.label_words import choose_words
from mpd.tasks.labels import (
    as_classes,
    as_number,
    as_numbers,
    find_classes,
    first_shots,
    label_key,
    label_kind,
    label_sets,
    targets_of,
)
from mpd.tasks.task import Task

MAX_ROWS = 200_000
SHOWN_CLASSES = 20
SHOWN_TEXTS = 3
MIN_SCALE = 5  # so many different fractions, most of them on one row each, are a scale and not classes

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class TrainingSet:
    task: Task
    texts: list[Text]
    labels: list[Any] | None
    classes: list[Any]  # of a regression, the two ends
    pairs: bool

    @classmethod
    def of(
        cls, task: Task, texts: list[Text], labels: list[Any] | None, classes: Sequence[Any] | None = None
    ) -> "TrainingSet":
        """With labels, `classes` may name some that have no rows, or all of a matrix's columns in order."""
        pairs = isinstance(texts[0], tuple) if texts else task.pairs
        if task.templates and task.pairs != pairs:
            task_is, rows_are = ("single texts", "pairs") if pairs else ("pairs", "single texts")
            raise MPDError(
                f"The task's templates are for {task_is}, but the rows are {rows_are} (column text2)."
            )
        check_rows(texts, labels)
        if pairs and labels:
            _refuse_labels_as_texts(texts, labels)
        task = replace(task, tidy=True) if pairs and not task.templates else task
        if task.regression:
            return cls._regression(task, texts, labels, pairs)
        if labels is None and not (classes or task.label_words):
            raise MPDError("With no labels, name the classes: --classes, or a task with label words.")
        if labels is None:
            return cls(
                task, texts, None, find_classes(_merged(list(classes or task.label_words), task)), pairs
            )
        _refuse_a_scale(labels)
        spelt = _merged(labels, task)
        found = list(dict.fromkeys(label for row in label_sets(spelt) for label in row))
        named = list(dict.fromkeys(as_classes(list(classes or ()), found, task.exact_labels)))
        every = find_classes([*found, *named])
        if label_kind(spelt) == "multi" and len({frozenset(row) for row in label_sets(spelt)}) == 1:
            raise MPDError(
                f"Every row has the same labels, {spelt[0]}. List only those that apply to each text."
            )
        in_columns = label_kind(spelt) == "multi" and len(named) == len(every)
        return cls(task, texts, spelt, named if in_columns else every, pairs)

    @classmethod
    def _regression(
        cls, task: Task, texts: list[Text], labels: list[Any] | None, pairs: bool
    ) -> "TrainingSet":
        numbers = as_numbers(labels or [])
        if len(set(numbers)) < 2:
            raise MPDError("A regression needs rows with at least two different numbers as labels.")
        if not task.label_words:
            task = replace(
                task, label_words=dict(zip((min(numbers), max(numbers)), end_words(pairs), strict=True))
            )
        return cls(task, texts, numbers, list(map(float, task.label_words)), pairs)

    @property
    def kind(self) -> str:
        return "regression" if self.task.regression else label_kind(self.labels or [])

    @property
    def targets(self) -> np.ndarray:
        return targets_of(self.labels or [], self.classes, self.task.regression)

    @property
    def template_sets(self) -> list[Sequence[str]]:
        """The task's templates, or else the built-in sets, the likeliest first."""
        if self.task.templates:
            return [self.task.templates]
        return template_sets(self.classes, self.pairs, self.task.regression)

    @property
    def words(self) -> list[Sequence[str]] | None:
        return choose_words(self.task, self.classes, usual_words(self.pairs))

    def describe(self) -> None:
        """Log the kind of task, the classes with their counts, and the texts whose rows disagree."""
        rows = f"{len(self.texts):,} {'pairs' if self.pairs else 'texts'}"
        if self.labels is None:
            log.info("No labels, and %d classes: %s.", len(self.classes), _listed(self.classes))
            return
        if self.kind == "regression":
            log.info("%s, each with a number from %g to %g.", rows, *self.classes)
            return
        counts = Counter(label for row in label_sets(self.labels) for label in row)
        if self.kind == "multi" and (without := self.labels.count([])):
            rows += f" ({without:,} with no label)"
        each = "any number of labels" if self.kind == "multi" else "one label"
        sizes = [f"{label} ({counts[label]:,})" for label in sorted(self.classes, key=lambda c: -counts[c])]
        log.info("%s, %s each, in %s classes: %s.", rows, each, f"{len(sizes):,}", _listed(sizes))
        if conflicts := self.conflicts():
            shown = [
                f"  {str(text)[:80]!r}: {' and '.join(map(str, found))}"
                for text, found in list(conflicts.items())[:SHOWN_TEXTS]
            ]
            log.warning(
                "Texts with different labels in different rows: %d. Every row is used; to settle one, keep "
                "only the right row, or list all of its labels in one row.\n%s",
                len(conflicts),
                "\n".join(shown),
            )

    def conflicts(self) -> dict[Text, list[Any]]:
        """Each text that is labelled in several ways, and those ways."""
        found: dict[Text, list[Any]] = {}
        for text, label in zip(self.texts, self.labels or [], strict=False):
            ways = found.setdefault(text_key(text), [])
            if not any(same_labels(label, way) for way in ways):
                ways.append(label)
        return {text: ways for text, ways in found.items() if len(ways) > 1}

    def needed_words(self, purpose: str) -> list[Sequence[str]]:
        self.check_one_label(purpose)
        if (words := self.words) is None:
            raise MPDError(
                f"{purpose} needs label words, and labels such as {self.classes[0]!r} give none. "
                "Pass a --task that has them: mpd search writes one."
            )
        return words

    def check_one_label(self, purpose: str) -> None:
        if self.labels is None or self.kind == "multi":
            raise MPDError(f"{purpose} needs rows with one label each.")

    def take(self, rows: Sequence[int] | np.ndarray) -> "TrainingSet":
        labels = self.labels and [self.labels[row] for row in rows]
        return replace(self, texts=[self.texts[row] for row in rows], labels=labels)

    def first_shots(self, shots: int | None) -> "TrainingSet":
        return self.take(first_shots(self.targets, shots)) if shots and self.labels else self

    def dev(self, texts: list[Text], labels: list[Any]) -> "TrainingSet":
        """Other rows of the same task."""
        check_rows(texts, labels)
        labels = (
            as_numbers(labels)
            if self.task.regression
            else as_classes(labels, self.classes, self.task.exact_labels)
        )
        for found in [] if self.task.regression else label_sets(labels):
            if len(found) != 1 or found[0] not in self.classes:
                raise MPDError(
                    f"A dev row has the label {found}, which is not one of the training rows' labels."
                )
        return replace(self, texts=as_texts(texts, self.pairs), labels=labels)


def read_training_rows(
    source: str | os.PathLike[str], options: TableOptions, labelled: bool | None = True
) -> Examples:
    """Reading stops at the first row over the limit. What was read is logged."""
    examples = read_examples(source, options, labelled, most=MAX_ROWS)
    log.info("%s", examples.summary)
    return examples


def check_rows(texts: list[Text], labels: list[Any] | None) -> None:
    if labels is not None and len(labels) != len(texts):
        raise MPDError(
            f"There are {len(texts)} texts and {len(labels)} labels. Give one label for each text."
        )
    if len(texts) > MAX_ROWS:
        raise MPDError(f"{len(texts):,} rows are over the limit of {MAX_ROWS:,} for training. Take a sample.")


def same_labels(one: Any, other: Any) -> bool:
    return set(one) == set(other) if isinstance(one, list) and isinstance(other, list) else one == other


def _refuse_a_scale(labels: list[Any]) -> None:
    if label_kind(labels) == "multi":
        return
    numbers = set(map(as_number, set(labels)))
    if None in numbers or len(numbers) < MIN_SCALE or 2 * len(numbers) <= len(labels):
        return
    if any(number and not number.is_integer() for number in numbers):
        raise MPDError(
            f"The labels are {len(numbers):,} different numbers on {len(labels):,} rows. If they are scores "
            "on a scale, add --regression (Task(regression=True)). If they are classes, give them names."
        )


def _refuse_labels_as_texts(pairs: list[Text], labels: list[Any]) -> None:
    """`fit(frame, frame.label)` would otherwise learn to read the answer from each pair."""
    for side, name in enumerate(("first", "second")):
        if all(pair[side] == str(label) for pair, label in zip(pairs, labels, strict=True)):
            raise MPDError(
                f"The rows have two columns, so they are read as pairs, but the {name} text of each is its "
                'own label. Give only the column of texts, as in fit(frame["text"], frame["label"]).'
            )


def _merged(labels: list[Any], task: Task) -> list[Any]:
    """The labels with one spelling for each class. The spellings that were merged are logged."""
    merged = as_classes(labels, exact=task.exact_labels)
    before, after = ({label for row in label_sets(rows) for label in row} for rows in (labels, merged))
    if changed := sorted(before - after, key=str):
        pairs = list(zip(changed, as_classes(changed, list(after), task.exact_labels), strict=True))
        separable = any(label_key(old, exact=True) != label_key(new, exact=True) for old, new in pairs)
        advice = " To keep them apart, add --exact-labels (Task(exact_labels=True))." * separable
        log.warning("Labels read as one: %s.%s", _listed([f"{a!r} as {b!r}" for a, b in pairs]), advice)
    return merged


def _listed(items: Sequence[Any]) -> str:
    """The first of many, and the last."""
    if len(items) > SHOWN_CLASSES:
        items = [*items[: SHOWN_CLASSES - 3], "...", *items[-2:]]
    return ", ".join(map(str, items))
