"""Checking a task's training rows, and settling its classes. Training, search and fine-tuning start here."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.tasks.label_space import LabelSpace, Regression
from mpd.tasks.label_words import choose_words, end_words
from mpd.tasks.labels import (
    as_classes,
    as_number,
    as_numbers,
    find_classes,
    label_key,
    label_kind,
    label_sets,
)
from mpd.tasks.task import Task
from mpd.texts import Text, as_texts, text_key

MAX_ROWS = 200_000
SHOWN_CLASSES = 20
SHOWN_TEXTS = 3
MIN_SCALE = 5  # so many different fractions, most of them on one row each, are a scale and not classes

log = logging.getLogger("mpd")


def training_rows(
    task: Task, rows: Dataset, classes: Sequence[Any] = (), shots: int | None = None
) -> tuple[Task, Dataset]:
    """Return the task with its defaults filled in, and the rows with their label space.

    `classes` may name some that have no rows, or all the columns of an indicator matrix in order.
    """
    if rows and task.templates and task.pairs != rows.pairs:
        task_is, rows_are = ("single texts", "pairs") if rows.pairs else ("pairs", "single texts")
        raise MPDError(f"The task's templates are for {task_is}, but the rows are {rows_are} (column text2).")
    check_size(rows)
    if rows.pairs and rows.labels:
        _refuse_labels_as_texts(rows.texts, rows.labels)
    task = replace(task, tidy=True) if rows.pairs and not task.templates else task
    none = [] if task.none_label is None else [task.none_label]
    if task.regression:
        task, rows = _as_regression(task, rows)
    elif rows.labels:
        rows = _with_classes(task, rows, [*classes, *task.ordered, *none])
    elif named := list(classes or task.ordered or task.label_words):
        rows = replace(rows, space=LabelSpace(find_classes(_merged(named, task)), task.exact_labels))
    else:
        raise MPDError("With no labels, name the classes: --classes, or a task with label words.")
    space = rows.space
    if extra := [*task.ordered, *none]:
        space = replace(space, classes=find_classes([*space.classes, *space.match(extra)]))
    space = space.changed(grades=task.ordered, hierarchy=task.hierarchy, none=task.none_label)
    if space.tree and len(space.tree.levels) < 2:
        raise MPDError("A hierarchy needs two levels or more. Give a --label-column for each.")
    rows = replace(rows, space=space)
    return task, rows.first_shots(shots)


def training_sets(
    task: Task, rows: Dataset, dev: Dataset | None, valid: Sequence[Any] | None, shots: int | None
) -> tuple[Task, Dataset, Dataset | None]:
    """For search and fine-tuning: the task, the training rows and any dev rows, all checked."""
    task, rows = training_rows(task, with_valid_labels(rows, valid, task), shots=shots)
    describe(rows)
    return task, rows, None if dev is None else validation_rows(with_valid_labels(dev, valid, task), rows)


def with_valid_labels(rows: Dataset, valid: Sequence[Any] | None, task: Task) -> Dataset:
    """Leave out and count the rows that have a label outside `valid`. The rest are spelt as `valid` is."""
    if valid is None or not rows.labels:
        return rows
    if task.regression:
        raise MPDError("--valid-labels names classes, and a regression has none.")
    if not any(isinstance(label, str) for row in label_sets(rows.labels) for label in row):
        valid = as_classes(
            valid, list({label: 0 for row in label_sets(rows.labels) for label in row})
        )  # 1, not "1"
    valid = list(valid) if task.none_label is None else [*valid, *as_classes([task.none_label], valid)]
    labels, allowed = as_classes(rows.labels, valid, task.exact_labels), set(valid)
    counts = Counter(label for row in label_sets(labels) for label in row)
    kept = [index for index, row in enumerate(label_sets(labels)) if allowed.issuperset(row)]
    others = _listed([f"{label!r:.40} ({n:,})" for label, n in counts.most_common() if label not in allowed])
    if not kept:
        raise MPDError(f"No row has only labels that --valid-labels lists. The rows also have: {others}.")
    if others:
        log.warning(
            "Rows left out, as their label is not valid: %s. They have %s.",
            f"{len(rows) - len(kept):,}",
            others,
        )
    if unused := [repr(label) for label in valid if label not in counts and label != task.none_label]:
        log.warning("No row has these valid labels: %s.", _listed(unused))
    return replace(rows, labels=labels).take(kept)


def validation_rows(rows: Dataset, train: Dataset) -> Dataset:
    """Check other rows of the same task, and give them the training rows' label space."""
    check_size(rows)
    labels = train.space.match(rows.labels)
    for found in [] if train.space.kind == "regression" else label_sets(labels):
        if len(found) != 1 or found[0] not in train.space.classes:
            raise MPDError(f"A dev row has the label {found}, which is not one of the training rows' labels.")
    return Dataset(as_texts(rows.texts, train.pairs), labels, space=train.space)


def describe(rows: Dataset) -> None:
    """Log the kind of task, the classes with their counts, and the texts whose rows disagree."""
    counted, classes = f"{len(rows):,} {'pairs' if rows.pairs else 'texts'}", rows.space.classes
    if not rows.labels:
        log.info("No labels, and %d classes: %s.", len(classes), _listed(classes))
        return
    if rows.space.kind == "regression":
        log.info("%s, each with a number from %g to %g.", counted, *classes)
        return
    counts = Counter(label for row in label_sets(rows.labels) for label in row)
    if without := rows.labels.count([]):
        counted += f" ({without:,} with no label)"
    each = "one label" if rows.space.exclusive else "any number of labels"
    sizes = [f"{label} ({counts[label]:,})" for label in sorted(classes, key=lambda c: -counts[c])]
    log.info("%s, %s each, in %s classes: %s.", counted, each, f"{len(sizes):,}", _listed(sizes))
    if chatter := _chatter(counts):
        log.warning(
            "Classes that have one row each, and look like remarks and not labels: %d, such as %s. To leave "
            "their rows out, name the real classes with --valid-labels.",
            len(chatter),
            ", ".join(f"{label!r:.60}" for label in chatter[:SHOWN_TEXTS]),
        )
    if conflicts := _conflicts(rows):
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


def required_words(task: Task, rows: Dataset, purpose: str) -> list[Sequence[str]]:
    """Each class's label words. It is an error, which names the `purpose`, if there are none."""
    require_one_label(rows, purpose)
    if (words := choose_words(task, rows.space.classes, rows.pairs)) is None:
        raise MPDError(
            f"{purpose} needs label words, and labels such as {rows.space.classes[0]!r} give none. "
            "Pass a --task that has them: mpd search writes one."
        )
    return words


def require_one_label(rows: Dataset, purpose: str) -> None:
    if not rows.labels or not rows.space.exclusive:
        raise MPDError(f"{purpose} needs rows with one label each.")


def check_size(rows: Dataset) -> None:
    if len(rows) > MAX_ROWS:
        raise MPDError(f"{len(rows):,} rows are over the limit of {MAX_ROWS:,} for training. Take a sample.")


def same_labels(one: Any, other: Any) -> bool:
    return set(one) == set(other) if isinstance(one, list) and isinstance(other, list) else one == other


def _as_regression(task: Task, rows: Dataset) -> tuple[Task, Dataset]:
    numbers = as_numbers(rows.labels)
    if len(set(numbers)) < 2:
        raise MPDError("A regression needs rows with at least two different numbers as labels.")
    if not task.label_words:
        ends = min(numbers), max(numbers)
        task = replace(task, label_words=dict(zip(ends, end_words(rows.pairs), strict=True)))
    return task, replace(rows, labels=numbers, space=Regression(list(map(float, task.label_words))))


def _with_classes(task: Task, rows: Dataset, classes: Sequence[Any]) -> Dataset:
    if not task.ordered:
        _refuse_a_scale(rows.labels)
    labels = _merged(rows.labels, task)
    found = list(dict.fromkeys(label for row in label_sets(labels) for label in row))
    named = list(dict.fromkeys(as_classes(list(classes), found, task.exact_labels)))
    every, kind = find_classes([*found, *named]), label_kind(labels)
    if kind == "multi" and len({frozenset(row) for row in label_sets(labels)}) == 1:
        raise MPDError(
            f"Every row has the same labels, {labels[0]}. List only those that apply to each text."
        )
    in_columns = kind == "multi" and len(named) == len(every)
    space = LabelSpace.of(kind, named if in_columns else every, task.exact_labels)
    return replace(rows, labels=labels, space=space)


def _chatter(counts: Counter[Any]) -> list[Any]:
    """The one-row classes that are much wordier than the others, or that wrap one of those in more words."""
    words = {label: re.findall(r"[^\W_]+", str(label).casefold()) for label in counts}
    usual = [words[label] for label, count in counts.items() if count > 1]
    if len(usual) < 2:
        return []
    longest = sorted(map(len, usual))[len(usual) * 3 // 4] + 2
    names = {f" {' '.join(name)} " for name in usual}

    def is_remark(label: Any) -> bool:
        spaced, is_sentence = f" {' '.join(words[label])} ", re.search(r"[:.!?,](\s|$)|\n", str(label))
        return len(words[label]) > longest or bool(is_sentence and any(name in spaced for name in names))

    return [label for label, count in counts.items() if count == 1 and is_remark(label)]


def _conflicts(rows: Dataset) -> dict[Text, list[Any]]:
    """Each text that is labelled in several ways, and those ways."""
    found: dict[Text, list[Any]] = {}
    for text, label in zip(rows.texts, rows.labels, strict=True):
        ways = found.setdefault(text_key(text), [])
        if not any(same_labels(label, way) for way in ways):
            ways.append(label)
    return {text: ways for text, ways in found.items() if len(ways) > 1}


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
    """The items in one line. The middle of a long list is left out."""
    if len(items) > SHOWN_CLASSES:
        items = [*items[: SHOWN_CLASSES - 3], "...", *items[-2:]]
    return ", ".join(map(str, items))
