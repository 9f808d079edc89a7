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
from mpd.recipes import Fit
from mpd.recipes.evidence import clearly_better, enough_rows
from mpd.settings import Settings
from mpd.study import Study
from mpd.task import Task, label_key, load_task, sentence_template
from mpd.texts import Text
from mpd.trained import Memory, Trained

MAX_ROWS = 200_000
TRIAL_ROWS, TRIAL_SHOTS = 400, 4  # templates are compared on this many rows, or this many a class if more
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
    """With no `labels` the classifier is zero-shot, over `classes` or the task's, and `texts` may be empty."""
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

    sets = [task.templates] if task.templates else template_sets(classes, pairs)
    chosen = study(str(settings.model), sets[0])
    masked = chosen.readers[0].encoder.spec.masked
    if not masked:
        log.warning(
            "%s has no LM head, so it is read as a sentence model, with no label-word scores.", settings.model
        )
    chosen.verbalizer()  # a bad label word is reported before the long work
    chosen = chosen.with_rows(texts, labels, settings.progress)
    fit = chosen.fit()
    if masked and labels is not None and settings.recipe == "auto" and enough_rows(len(labels), len(classes)):
        others = [study(str(settings.model), templates) for templates in sets[1:]]
        chosen, fit = _try_templates(chosen, fit, others, settings.progress)
        if source := settings.sentence_source:
            chosen, fit = _try_sentences(chosen, fit, lambda: study(source, ()), settings)
    return chosen.trained(fit)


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
    order = [templates[index] for layout in reader.layouts for index in layout.templates]
    return reader, replace(task, templates=order if encoder.spec.masked else ())


def _try_templates(first: Study, fit: Fit, others: list[Study], progress: bool) -> tuple[Study, Fit]:
    """Keep the first set of templates, unless another is clearly better on a sample of the rows."""
    if not others:
        return first, fit
    texts, labels = first.memory.texts, first.memory.labels or []
    rows = first_shots(
        target_matrix(labels, first.classes), max(TRIAL_SHOTS, TRIAL_ROWS // len(first.classes))
    )
    if len(rows) > 10 * TRIAL_ROWS:
        return first, fit
    sample = first.memory.take(rows)
    usual = fit if len(rows) == len(texts) else replace(first, memory=sample).fit()
    trials = [other.with_rows(sample.texts, sample.labels, progress) for other in others]
    best, best_fit = min(((trial, trial.fit()) for trial in trials), key=lambda pair: pair[1].losses.mean())
    if not clearly_better(best_fit.losses, usual.losses):
        return first, fit
    if len(rows) == len(texts):
        return best, best_fit
    best = replace(best, memory=NO_ROWS).with_rows(texts, labels, progress)
    return best, best.fit()


def _try_sentences(
    masked: Study, fit: Fit, open_study: Callable[[], Study], settings: Settings
) -> tuple[Study, Fit]:
    """A sentence encoder joins if that is clearly better, and stands alone if the masks then add nothing."""
    try:
        alone = open_study()
    except MPDError as error:
        if settings.sentence_model != "auto":
            raise
        log.warning("Going on without a sentence encoder. %s", error)
        return masked, fit
    if alone.readers[0].encoder.spec.masked:
        raise MPDError(
            f"{settings.sentence_model} is a masked model, not a sentence model such as all-mpnet-base-v2."
        )
    alone = alone.with_rows(masked.memory.texts, masked.memory.labels, settings.progress)
    memory = replace(masked.memory, features=masked.memory.features | alone.memory.features)
    both = replace(masked, readers=[*masked.readers, *alone.readers], memory=memory)
    both_fit = both.fit()
    if not clearly_better(both_fit.losses, fit.losses):
        return masked, fit
    alone_fit = alone.fit()
    return (alone, alone_fit) if alone_fit.losses.mean() <= both_fit.losses.mean() else (both, both_fit)
