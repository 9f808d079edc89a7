"""From labelled texts to a trained classifier, and from one classifier to the next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mpd.defaults import template_sets
from mpd.encoders import Encoder
from mpd.encoders.opening import locate_encoder, open_encoder
from mpd.errors import MPDError
from mpd.labels import find_classes, first_shots, target_matrix
from mpd.reader import Reader
from mpd.recipes.evidence import enough_rows
from mpd.selection import Candidate, select
from mpd.settings import Settings
from mpd.study import Study
from mpd.task import Task, label_key, load_task, sentence_template
from mpd.texts import Text
from mpd.trained import Memory, Trained

MAX_ROWS = 200_000
NO_ROWS = Memory([], None, {})

Opener = Callable[[str, str, int | None], Encoder]

log = logging.getLogger("mpd")


def train(
    texts: list[Text],
    labels: list[Any] | None,
    settings: Settings,
    classes: Sequence[Any] | None = None,
    opener: Opener = open_encoder,
) -> Trained:
    """With no `labels` the classifier is zero-shot, over `classes` or the task's; `texts` may be empty."""
    task = load_task(settings.task)
    pairs = isinstance(texts[0], tuple) if texts else task.pairs
    if task.templates and task.pairs != pairs:
        task_is, rows_are = ("single texts", "pairs") if pairs else ("pairs", "single texts")
        raise MPDError(f"The task's templates are for {task_is}, but the rows are {rows_are} (column text2).")
    if labels is None and not (classes or task.label_words):
        raise MPDError("With no labels, name the classes: --classes, or a task with label words.")
    _check_rows(texts, labels)
    classes = find_classes(list(classes or task.label_words) if labels is None else labels)
    if labels is not None and settings.shots:
        texts, labels = _first_shots(texts, labels, classes, settings.shots)

    def study(model: str, templates: Sequence[str]) -> Study:
        location = locate_encoder(model, settings.precision, settings.device)
        encoder = opener(location, settings.device, settings.threads)
        reader, used = _reader(encoder, location, replace(task, templates=templates), pairs, settings)
        return Study(
            [reader], used, NO_ROWS, classes, pairs, settings.windows, settings.recipe, int(settings.seed)
        )

    if pairs and not task.templates:
        task = replace(task, tidy=True)
    sets = [task.templates] if task.templates else template_sets(classes, pairs)
    first = study(str(settings.model), sets[0])
    masked = first.readers[0].encoder.spec.masked
    if not masked:
        log.warning("%s has no LM head: it is read as a sentence model, with no label words.", settings.model)
    if task.label_words:
        first.verbalizer()  # a bad word is reported before the long work
    if masked and labels and settings.recipe == "auto" and enough_rows(len(labels), len(classes)):
        studies = [first, *(study(str(settings.model), templates) for templates in sets[1:])]
        chosen = select(studies, _sentence_study(study, settings), texts, labels, settings.progress)
    else:
        chosen = Candidate(first.with_rows(texts, labels, settings.progress))
    return chosen.study.trained(chosen.fit)


def add_examples(trained: Trained, texts: list[Text], labels: list[Any], progress: bool = False) -> Trained:
    """Fit the head again with more rows, which may bring new classes. The old rows are not encoded again."""
    study = Study.of(trained)
    if study.memory.labels is None:
        study = replace(study, memory=NO_ROWS)
    known = {label_key(label): label for label in study.classes}

    def spelt_as_before(label: Any) -> Any:
        return (
            list(map(spelt_as_before, label))
            if isinstance(label, list)
            else known.get(label_key(label), label)
        )

    labels = list(map(spelt_as_before, labels))
    every = [*(study.memory.labels or []), *labels]
    _check_rows([*study.memory.texts, *texts], every)
    if lost := set(study.classes) - set(classes := find_classes(every)):
        raise MPDError(f"The class {min(lost)!r} has no examples. Give at least one of every class.")
    study = replace(study, classes=classes).with_rows(texts, labels, progress)
    return replace(study.trained(study.fit()), checkpoint=trained.checkpoint)


def _check_rows(texts: list[Text], labels: list[Any] | None) -> None:
    if labels is not None and len(labels) != len(texts):
        raise MPDError(
            f"There are {len(texts)} texts and {len(labels)} labels. Give one label for each text."
        )
    if len(texts) > MAX_ROWS:
        raise MPDError(f"{len(texts):,} rows are over the limit of {MAX_ROWS:,} for training. Take a sample.")


def _first_shots(
    texts: list[Text], labels: list[Any], classes: list[Any], shots: int
) -> tuple[list[Text], list[Any]]:
    rows = first_shots(target_matrix(labels, classes), shots)
    return [texts[row] for row in rows], [labels[row] for row in rows]


def _reader(
    encoder: Encoder, location: str, task: Task, pairs: bool, settings: Settings
) -> tuple[Reader, Task]:
    """The reader, and the task with its templates in the order in which their states will come."""
    templates = task.templates if encoder.spec.masked else [sentence_template(pairs)]
    reader = Reader.of(encoder, location, templates, settings.passes == "shared", settings.max_length)
    reader = replace(reader, tidy=task.tidy and encoder.spec.masked)
    order = [templates[index] for layout in reader.layouts for index in layout.templates]
    return reader, replace(task, templates=order if encoder.spec.masked else ())


def _sentence_study(study: Callable[[str, Sequence[str]], Study], settings: Settings) -> Study | None:
    if settings.sentence_source is None:
        return None
    try:
        found = study(settings.sentence_source, ["{text} {mask}"])
    except MPDError as error:
        if settings.sentence_model != "auto":
            raise
        log.warning("Going on without a sentence encoder. %s", error)
        return None
    if found.readers[0].encoder.spec.masked:
        raise MPDError(f"{settings.sentence_model} is not a sentence model, such as all-mpnet-base-v2 is.")
    return found
