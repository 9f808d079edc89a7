"""Changing a classifier's rows and classes, without embedding the old rows again."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import Any

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.class_thresholds import RATES
from mpd.inference.model import Model
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.label_words import name_as_words
from mpd.tasks.labels import as_classes, as_labels, find_classes, label_kind, label_sets, map_labels
from mpd.tasks.task import Task
from mpd.texts import text_key
from mpd.training.calibration import DROP_LIMITS, carry_limits, check_provable
from mpd.training.readability import readable_rows
from mpd.training.rows import check_size, describe, same_labels
from mpd.training.trainer import Trainer

Renaming = dict[Any, Any]  # from every old class to its new name, or to None if it is removed

log = logging.getLogger("mpd")


def add_examples(
    model: Model,
    rows: Dataset,
    progress: bool = False,
    *,
    rename: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (),
    remove: Iterable[Any] = (),
    drop_limits: bool = False,
    none_label: Any = None,
) -> Model:
    """Fit the head again with more rows, which may bring new classes. Only new texts are embedded.

    A row whose text is there already replaces that text's label. Classes are renamed and removed first,
    all at once, and the new rows may use either name. Renaming onto another class merges the two.
    A stored threshold is proved again for the new head, or the change is refused, unless `drop_limits`.
    """
    check_size(rows)
    model = model.with_none_label(none_label)
    names = _renaming(
        model.space, list(rename.items() if isinstance(rename, Mapping) else rename), list(remove)
    )
    if not rows and not names and none_label is None:
        raise MPDError("There is nothing to change. Give at least one row, or a class to rename or remove.")
    model = model.without_limits() if drop_limits else model
    edited = _renamed(model, names) if names else model
    if (
        not rows
        and none_label is None
        and model.first.examples is None
        and len(edited.classes) == len(model.classes)
    ):
        return edited  # new names alone need no rows
    if model.is_cascade:
        raise MPDError("A cascade's classes can only be renamed. Change its teacher, and distil that again.")
    trainer = Trainer.of(edited)
    rows = _in_new_names(rows, names, trainer.task, edited.classes)
    check_provable(model, _unfair_calibration(edited, names, rows))
    examples = _with_rows(trainer, rows, progress) if rows else trainer.examples
    if none_label is not None or examples.space.none in examples.labels:
        examples = replace(examples, space=replace(examples.space, classes=examples.space.known))
    if not model.matrix:
        examples = replace(
            examples, space=replace(examples.space, classes=find_classes(examples.space.classes))
        )
    trainer = replace(trainer, examples=readable_rows(trainer.embedder, examples))
    _check_named(trainer)
    describe(trainer.examples)
    old = replace(edited.first, discounts_novel=edited.first.discounts_novel or none_label is not None)
    new = replace(edited, stages=[trainer.refitted(old)], fingerprint="")
    return carry_limits(edited, new, progress)


def _unfair_calibration(model: Model, names: Renaming, rows: Dataset) -> str | None:
    """Why the stored calibration rows would not be a fair test after this change, if they would not."""
    if not model.calibration:
        return None
    labels = chain(*label_sets(model.space.match(rows.labels)))
    if None in names.values() or not set(model.space.known).issuperset(labels):
        return "the calibration rows were labelled with other classes"
    # Users add the rows that were wrong, which would leave only the easy ones to test on.
    if SeenTexts.of(model.calibration.texts).contains(rows.texts).any():
        return "some of the new rows are calibration rows"
    return None


def _renaming(space: LabelSpace, rename: list[tuple[Any, Any]], remove: list[Any]) -> Renaming:
    if not rename and not remove:
        return {}
    if space.kind == "regression":
        raise MPDError("A regression has no classes to rename or remove.")
    classes, changed = space.classes, space.match(as_labels([*(old for old, _ in rename), *remove]))
    for label in changed:
        if label not in classes:
            raise MPDError(
                f"There is no class {label!r}. The classes are: {', '.join(map(str, classes[:50]))}."
            )
        if changed.count(label) > 1:
            raise MPDError(f"The class {label!r} is renamed or removed twice. Name it once.")
    kept = replace(space, classes=[label for label in classes if label not in changed])
    new = kept.match(as_labels([name for _, name in rename]))
    names = {label: label for label in classes} | dict(zip(changed, new + [None] * len(remove), strict=True))
    if any(isinstance(name, str) for name in names.values()):  # beside a name, the class 1 becomes "1"
        names = {old: None if name is None else str(name) for old, name in names.items()}
    find_classes([name for name in names.values() if name is not None])
    return names


def _renamed(model: Model, names: Renaming) -> Model:
    """Rename the classes. The heads' arrays stay, so they must be fitted again if there are fewer classes."""
    space = replace(model.space, classes=[name for name in dict.fromkeys(names.values()) if name is not None])
    space = replace(
        space, grades=_renamed_grades(space.grades, names), none=names.get(space.none, space.none)
    )
    promise = model.limits.promise and {
        name: [[names[label], rate] for label, rate in value] if name in RATES else value
        for name, value in model.limits.promise.items()
    }
    for label in (model.classes[index] for index, _ in model.limits.class_thresholds):
        if names[label] is None or list(names.values()).count(names[label]) > 1:
            raise MPDError(
                f"The class {label!r} has a threshold, so it can't be removed or merged. {DROP_LIMITS}"
            )
    model = replace(model, limits=replace(model.limits, promise=promise))
    calibration = replace(
        model.calibration, labels=map_labels(lambda old: names.get(old, old), model.calibration.labels)
    )
    return replace(
        model.map_stages(lambda stage: _renamed_stage(stage, names, space)), calibration=calibration
    )


def _renamed_grades(grades: tuple[Any, ...], names: Renaming) -> tuple[Any, ...]:
    renamed = tuple(name for name, _ in groupby(names[grade] for grade in grades if names[grade] is not None))
    if len(set(renamed)) < len(renamed):
        raise MPDError(
            "Only neighbouring grades can be merged, as any others would have no place in the order."
        )
    return renamed


def _renamed_stage(stage: Stage, names: Renaming, space: LabelSpace) -> Stage:
    by_key = {stage.task.key(old): name for old, name in names.items()}
    words: dict[Any, list[str]] = {}
    for label, found in stage.task.label_words.items():
        if (name := by_key.get(stage.task.key(label))) is not None:
            words[name] = list(dict.fromkeys([*words.get(name, []), *found]))
    descriptions: dict[Any, str] = {}
    for label, description in stage.descriptions.items():
        if (name := by_key.get(stage.task.key(label))) is not None:
            descriptions[name] = f"{descriptions.get(name, '')} {description}".strip()
    if (rows := stage.examples) is not None:
        renamed = replace(rows, labels=map_labels(names.__getitem__, rows.labels), space=space)
        rows = _without_removed(renamed)
        if len(rows) < len(renamed):
            log.info("Rows removed with their class: %d.", len(renamed) - len(rows))
    head, task = (
        replace(stage.head, space=space),
        replace(stage.task.of(space), label_words=words),
    )
    return replace(stage, head=head, task=task, examples=rows, descriptions=descriptions)


def _in_new_names(rows: Dataset, names: Renaming, task: Task, classes: Sequence[Any]) -> Dataset:
    """The new rows under the classes' new names, without those of a removed class."""
    current = {task.key(name) for name in names.values() if name is not None}
    gone = {task.key(old): name for old, name in names.items() if task.key(old) not in current}
    spelt = (
        as_classes(rows.labels, [*classes, *(old for old in names if old not in classes)], task.exact_labels)
        if gone
        else rows.labels
    )
    labels = map_labels(lambda label: gone.get(task.key(label), label), spelt)
    kept = _without_removed(replace(rows, labels=labels))
    if len(kept) < len(rows):
        log.warning("New rows left out, as their class is removed: %d.", len(rows) - len(kept))
    return kept


def _without_removed(rows: Dataset) -> Dataset:
    return rows.take([row for row, label in enumerate(rows.labels) if label is not None])


def _with_rows(trainer: Trainer, rows: Dataset, progress: bool) -> Dataset:
    """The trainer's examples with corrected labels, followed by the new rows."""
    old, space = trainer.examples, trainer.space
    old_labels, labels = _of_one_kind(old.labels, space.match(rows.labels))
    keys = list(map(text_key, old.texts))
    last_row = {text_key(text): row for row, text in enumerate(rows.texts)}
    corrected = [
        labels[last_row[key]] if key in last_row else label
        for key, label in zip(keys, old_labels, strict=True)
    ]
    changed = {key for key, a, b in zip(keys, old_labels, corrected, strict=True) if not same_labels(a, b)}
    held = set(keys)
    new = Dataset(rows.texts, labels).take([row for key, row in last_row.items() if key not in held])
    log.info(
        "New rows: %d. Labels corrected: %d. Rows that were there already, or are repeated further down: %d.",
        *(len(new), len(changed), len(rows) - len(new) - len(changed)),
    )
    check_size(Dataset([*old.texts, *new.texts]))

    if space.kind != "regression":
        every, known = [*corrected, *new.labels], set(space.classes)
        added = [label for label in find_classes([*space.classes, *every]) if label not in known]
        space = space.changed(kind=label_kind(every), classes=[*space.classes, *added])
        if added:
            log.warning("New classes: %s.", ", ".join(map(str, added)))
    return replace(old, labels=corrected, space=space).concat(trainer.embedder.embedded(new, progress))


def _of_one_kind(old: list[Any], new: list[Any]) -> tuple[list[Any], list[Any]]:
    """Put old and new labels in one form. Lists of one label keep a single-label classifier as it is."""
    if old and label_kind(old) == "single":
        if all(len(row) == 1 for row in label_sets(new)):
            return old, [row[0] for row in label_sets(new)]
        log.warning("A new row has several labels or none, so the classifier now gives any number a text.")
    return (label_sets(old), label_sets(new)) if label_kind([*old, *new]) == "multi" else (old, new)


def _check_named(trainer: Trainer) -> None:
    """Refuse a class that would have no rows, and no meaningful name, label words or description."""
    if trainer.space.kind != "single" or trainer.space.grades:  # a grade has its place on the scale
        return
    task = trainer.task
    known = set(map(task.key, {*trainer.examples.labels, *task.label_words, *trainer.descriptions}))
    for label in trainer.space.classes:
        if task.key(label) not in known and not task.is_none(label) and name_as_words(label) is None:
            raise MPDError(
                f"The class {label!r} would have no rows, and its name says nothing. "
                "Give it a row, rename it in words, or remove it."
            )
