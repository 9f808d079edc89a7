"""Changing a classifier's rows and classes, without encoding the old rows again."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from mpd.errors import MPDError
from mpd.inference.seen import SeenTexts
from mpd.inference.trained import EncodedRows, Trained
from mpd.prompts.texts import Text, text_key
from mpd.tasks.label_words import name_as_words
from mpd.tasks.labels import (
    as_classes,
    as_labels,
    as_numbers,
    find_classes,
    label_key,
    label_kind,
    label_sets,
    map_labels,
)
from mpd.training.calibration import carry_limits, check_provable, without_limits
from mpd.training.head_trainer import NO_ROWS, HeadTrainer
from mpd.training.training_set import TrainingSet, check_rows, same_labels

Renaming = dict[Any, Any]  # from every old class to its new name, or to None if it is removed

log = logging.getLogger("mpd")


def add_examples(
    trained: Trained,
    texts: Sequence[Text] = (),
    labels: Sequence[Any] = (),
    progress: bool = False,
    *,
    rename: Mapping[Any, Any] | Iterable[tuple[Any, Any]] = (),
    remove: Iterable[Any] = (),
    drop_limits: bool = False,
) -> Trained:
    """Fit the head again with more rows, which may bring new classes. Only new texts are encoded.

    A row whose text is there already replaces that text's label. Classes are renamed and removed first,
    all at once, and the new rows may use either name. Renaming onto another class merges the two.
    A stored threshold is proved again for the new head, or the change is refused, unless `drop_limits`.
    """
    check_rows(list(texts), list(labels))
    names = _renaming(trained, list(rename.items() if isinstance(rename, Mapping) else rename), list(remove))
    if not texts and names is None:
        raise MPDError("There is nothing to change. Give at least one row, or a class to rename or remove.")
    trained = without_limits(trained) if drop_limits else trained
    edited = trained if names is None else trained.map_stages(lambda stage: _renamed(stage, names))
    classes = edited.predictor.classes
    if not texts and trained.examples is None and len(classes) == len(trained.predictor.classes):
        return edited  # new names alone need no rows
    if trained.next_stage:
        raise MPDError("A cascade's classes can only be renamed. Change its teacher, and distil that again.")
    if trained.examples is None and trained.missing_rows:
        raise MPDError(trained.missing_rows)
    trainer = HeadTrainer.of(edited)
    texts, labels = _in_new_names(texts, labels, names or {})
    check_provable(trained, _unfair_calibration(trained, names or {}, classes, texts, labels))
    if texts:
        trainer = _with_rows(trainer, texts, labels, progress)
    trainer = replace(trainer, classes=trainer.classes if trained.matrix else sorted(trainer.classes))
    _check_named(trainer, edited.descriptions)
    rows = trainer.examples
    TrainingSet(trainer.task, rows.texts, rows.labels, trainer.classes, trainer.pairs).describe()
    new = replace(trainer.refit(edited), hashes=trained.hashes, text_columns=trained.text_columns)
    return carry_limits(edited, new, progress)


def _unfair_calibration(
    trained: Trained, names: Renaming, classes: list[Any], texts: list[Text], labels: list[Any]
) -> str | None:
    """Why the stored calibration rows would not be a fair test after this change, if they would not."""
    if trained.calibration is None:
        return None
    if None in names.values() or not set(classes).issuperset(
        chain(*label_sets(as_classes(labels, classes, trained.task.exact_labels)))
    ):
        return "the calibration rows were labelled with other classes"
    # Users add the rows that were wrong, which would leave only the easy ones to test on.
    if SeenTexts.of(trained.calibration.texts).contains(texts).any():
        return "some of the new rows are calibration rows"
    return None


def _renaming(trained: Trained, rename: list[tuple[Any, Any]], remove: list[Any]) -> Renaming | None:
    if not rename and not remove:
        return None
    if trained.task.regression:
        raise MPDError("A regression has no classes to rename or remove.")
    classes = trained.predictor.classes
    changed = as_classes(
        as_labels([*(old for old, _ in rename), *remove]), classes, trained.task.exact_labels
    )
    for label in changed:
        if label not in classes:
            raise MPDError(
                f"There is no class {label!r}. The classes are: {', '.join(map(str, classes[:50]))}."
            )
        if changed.count(label) > 1:
            raise MPDError(f"The class {label!r} is renamed or removed twice. Name it once.")
    kept = [label for label in classes if label not in changed]
    new = as_classes(as_labels([name for _, name in rename]), kept, trained.task.exact_labels)
    names = {label: label for label in classes} | dict(zip(changed, new + [None] * len(remove), strict=True))
    if any(isinstance(name, str) for name in names.values()):  # beside a name, the class 1 becomes "1"
        names = {old: None if name is None else str(name) for old, name in names.items()}
    find_classes([name for name in names.values() if name is not None])
    return names


def _renamed(trained: Trained, names: Renaming) -> Trained:
    """Rename the classes. The head is unchanged, so it must be fitted again if there are fewer of them."""
    classes = [name for name in dict.fromkeys(names.values()) if name is not None]
    by_key = {trained.task.key(old): name for old, name in names.items()}
    words: dict[Any, list[str]] = {}
    for label, found in trained.task.label_words.items():
        if (name := by_key.get(trained.task.key(label))) is not None:
            words[name] = list(dict.fromkeys([*words.get(name, []), *found]))
    descriptions: dict[Any, str] = {}
    for label, description in trained.descriptions.items():
        if (name := by_key.get(trained.task.key(label))) is not None:
            descriptions[name] = f"{descriptions.get(name, '')} {description}".strip()
    rows = trained.examples
    if rows and rows.labels is not None:
        labels = map_labels(names.__getitem__, rows.labels)
        kept = [row for row, label in enumerate(labels) if label is not None]
        features = {name: values[kept] for name, values in rows.features.items()}
        if len(kept) < len(labels):
            log.info("Rows removed with their class: %d.", len(labels) - len(kept))
        rows = EncodedRows([rows.texts[row] for row in kept], [labels[row] for row in kept] or None, features)
    calibration = trained.calibration
    if calibration and calibration.labels:
        calibration = replace(calibration, labels=map_labels(names.__getitem__, calibration.labels))
    return replace(
        trained,
        calibration=calibration,
        predictor=replace(trained.predictor, classes=classes),
        task=replace(trained.task, label_words=words),
        examples=rows,
        descriptions=descriptions,
    )


def _in_new_names(
    texts: Sequence[Text], labels: Sequence[Any], names: Renaming
) -> tuple[list[Text], list[Any]]:
    """The new rows under the classes' new names, without those of a removed class."""
    current = {label_key(name) for name in names.values() if name is not None}
    gone = {label_key(old): name for old, name in names.items() if label_key(old) not in current}
    labels = map_labels(lambda label: gone.get(label_key(label), label), labels)
    kept = [row for row, label in enumerate(labels) if label is not None]
    if len(kept) < len(labels):
        log.warning("New rows left out, as their class is removed: %d.", len(labels) - len(kept))
    return [texts[row] for row in kept], [labels[row] for row in kept]


def _with_rows(trainer: HeadTrainer, texts: list[Text], labels: list[Any], progress: bool) -> HeadTrainer:
    old = trainer.examples if trainer.examples.labels else NO_ROWS
    labels = (
        as_numbers(labels)
        if trainer.task.regression
        else as_classes(labels, trainer.classes, trainer.task.exact_labels)
    )
    old_labels, labels = _of_one_kind(old.labels or [], labels)

    keys = list(map(text_key, old.texts))
    given = {
        text_key(text): (text, label) for text, label in zip(texts, labels, strict=True)
    }  # the last wins
    corrected = [
        given[key][1] if key in given else label for key, label in zip(keys, old_labels, strict=True)
    ]
    changed = {key for key, a, b in zip(keys, old_labels, corrected, strict=True) if not same_labels(a, b)}
    held = set(keys)
    new = [row for key, row in given.items() if key not in held]
    log.info(
        "New rows: %d. Labels corrected: %d. Rows that were there already, or are repeated further down: %d.",
        *(len(new), len(changed), len(texts) - len(new) - len(changed)),
    )
    texts, labels = [text for text, _ in new], [label for _, label in new]
    check_rows([*old.texts, *texts], [*corrected, *labels])

    classes = trainer.classes
    if not trainer.task.regression:
        known = set(classes)
        added = [label for label in find_classes([*classes, *corrected, *labels]) if label not in known]
        if added:
            log.warning("New classes: %s.", ", ".join(map(str, added)))
        classes = [*classes, *added]
    trainer = replace(trainer, classes=classes, examples=replace(old, labels=corrected or None))
    return trainer.with_rows(texts, labels, progress) if texts else trainer


def _of_one_kind(old: list[Any], new: list[Any]) -> tuple[list[Any], list[Any]]:
    """Put old and new labels in one form. Lists of one label keep a single-label classifier as it is."""
    if old and label_kind(old) == "single":
        if all(len(row) == 1 for row in label_sets(new)):
            return old, [row[0] for row in label_sets(new)]
        log.warning("A new row has several labels or none, so the classifier now gives any number a text.")
    return (label_sets(old), label_sets(new)) if label_kind([*old, *new]) == "multi" else (old, new)


def _check_named(trainer: HeadTrainer, descriptions: Mapping[Any, str]) -> None:
    """Refuse a class that would have no rows, and no meaningful name, label words or description."""
    labels = trainer.examples.labels or []
    if trainer.task.regression or label_kind(labels) == "multi":
        return
    known = set(map(label_key, {*labels, *trainer.task.label_words, *descriptions}))
    for label in trainer.classes:
        if label_key(label) not in known and name_as_words(label) is None:
            raise MPDError(
                f"The class {label!r} would have no rows, and its name says nothing. "
                "Give it a row, rename it in words, or remove it."
            )
