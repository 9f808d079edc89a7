"""From labelled texts to a trained classifier, and from one classifier to the next."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mpd.brief import Brief, check_rows
from mpd.demonstrations import demonstrate
from mpd.encoders import Encoder
from mpd.encoders.opening import locate_encoder, open_encoder
from mpd.errors import MPDError
from mpd.labels import as_numbers, find_classes
from mpd.reader import Reader
from mpd.recipes.evidence import enough_rows
from mpd.selection import Candidate, select
from mpd.settings import Settings
from mpd.study import Study
from mpd.task import label_key, load_task, sentence_template
from mpd.texts import Text
from mpd.trained import Memory, Trained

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
    brief = Brief.of(load_task(settings.task), texts, labels, classes).first_shots(settings.shots)
    texts, labels = brief.texts, brief.labels

    def study(model: str, templates: Sequence[str]) -> Study:
        location = locate_encoder(model, settings.precision, settings.device)
        return new_study(
            opener(location, settings.device, settings.threads), location, brief, templates, settings
        )

    sets = brief.template_sets
    first = study(str(settings.model), sets[0])
    masked = first.readers[0].encoder.spec.masked
    if not masked:
        log.warning("%s has no LM head: it is read as a sentence model, with no label words.", settings.model)
    if brief.task.label_words:
        first.verbalizer()  # a bad word is reported before the long work
    if masked and labels and settings.recipe == "auto" and enough_rows(len(labels), len(brief.classes)):
        studies = [first, *(study(str(settings.model), templates) for templates in sets[1:])]
        chosen = select(studies, _sentence_study(study, settings), brief, settings.progress)
    else:
        chosen = Candidate(first.with_rows(texts, labels, settings.progress))
    return chosen.study.trained(chosen.fit)


def new_study(
    encoder: Encoder, location: str, brief: Brief, templates: Sequence[str], settings: Settings
) -> Study:
    """With no rows yet. Its task has the templates in the order in which their states will come."""
    masked = encoder.spec.masked
    templates = templates if masked else [sentence_template(brief.pairs)]
    reader = Reader.of(encoder, location, templates, settings.passes == "shared", settings.max_length)
    reader = demonstrate(replace(reader, tidy=brief.task.tidy and masked), brief, templates, settings)
    order = [templates[index] for layout in reader.layouts for index in layout.templates]
    task = replace(brief.task, templates=order if masked else ())
    return Study(
        [reader],
        task,
        NO_ROWS,
        brief.classes,
        brief.pairs,
        settings.windows,
        settings.recipe,
        int(settings.seed),
    )


def add_examples(trained: Trained, texts: list[Text], labels: list[Any], progress: bool = False) -> Trained:
    """Fit the head again with more rows, which may bring new classes. The old rows are not encoded again."""
    study = Study.of(trained)
    if study.memory.labels is None:
        study = replace(study, memory=NO_ROWS)
    known = {label_key(label): label for label in study.classes}

    def spelt_as_before(label: Any) -> Any:
        if isinstance(label, list):
            return list(map(spelt_as_before, label))
        return known.get(label_key(label), label)

    labels = as_numbers(labels) if study.task.regression else list(map(spelt_as_before, labels))
    every = [*(study.memory.labels or []), *labels]
    check_rows([*study.memory.texts, *texts], every)
    classes = study.classes if study.task.regression else find_classes(every)
    if lost := set(study.classes) - set(classes):
        raise MPDError(f"The class {min(lost)!r} has no examples. Give at least one of every class.")
    study = replace(study, classes=classes).with_rows(texts, labels, progress)
    return study.refit(trained)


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
