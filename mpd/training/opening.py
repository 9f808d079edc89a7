"""Opening the models that a training may use, each as a trainer with no rows yet."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mpd.encoders import Encoder
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.export.cache import locate_encoder
from mpd.inference.reader import Reader
from mpd.prompts.templates import sentence_template
from mpd.prompts.texts import Text
from mpd.tasks.task import Task
from mpd.training.coverage import check_readable, language_of
from mpd.training.demonstrations import demonstrate
from mpd.training.footprint import check_memory
from mpd.training.head_trainer import NO_ROWS, HeadTrainer
from mpd.training.settings import (
    DEFAULT_MODEL,
    MULTILINGUAL_SENTENCE_MODEL,
    SENTENCE_MODEL,
    Settings,
    default_model,
)
from mpd.training.training_set import TrainingSet

Opener = Callable[[str, str, int | None], Encoder]

log = logging.getLogger("mpd")


@dataclass
class Trainers:
    training_set: TrainingSet
    pool: list[Text]
    descriptions: Mapping[Any, str]
    settings: Settings
    opener: Opener

    @cached_property
    def language(self) -> str:
        """The language that the user gave. Otherwise it is detected, if it may choose the model."""
        if self.settings.language != "auto":
            return self.settings.language
        if not self.settings.chooses_model:
            return "en"
        labelled = language_of(self.training_set.texts)
        return language_of(self.pool) if labelled == "en" and self.training_set.labels else labelled

    def open(self, model: str, templates: Sequence[str], task: Task | None = None) -> HeadTrainer:
        settings, rows = self.settings, replace(self.training_set, task=task or self.training_set.task)
        location = locate_encoder(model, settings.precision, settings.device)
        encoder = self.opener(location, settings.device, settings.threads)
        check_memory(len(rows.texts), len(rows.classes), encoder.spec, len(templates))
        trainer = new_trainer(encoder, location, rows, templates, settings)
        check_readable(trainer.readers[0], rows)
        return replace(trainer, descriptions=self.descriptions)

    def first(self, templates: Sequence[str], task: Task | None = None) -> HeadTrainer:
        """The model of the settings. What is wrong with it or with the task is said before the long work."""
        settings, trainer = self.settings, self.open(str(self.settings.model), templates, task)
        task = self.training_set.task
        spec = trainer.readers[0].encoder.spec
        if not spec.masked and (task.templates or task.label_words):
            log.warning("%s has no LM head, so it is read with no templates or label words.", settings.model)
        if spec.model == default_model(DEFAULT_MODEL) != settings.model and settings.sentence_model == "auto":
            log.info("No sentence model is tried beside a folder or URL. --sentence-model names one.")
        if task.label_words:
            trainer.verbalizer()
        return trainer

    @cached_property
    def sentence(self) -> HeadTrainer | None:
        """The sentence model that the classifier may run. Unasked, one is tried only beside the default."""
        return self._sentence_model(self.settings.default_model or self.settings.model == DEFAULT_MODEL)

    @cached_property
    def guide(self) -> HeadTrainer | None:
        """The sentence model that reads the pool. Unasked, none is fetched for a local or served model."""
        model = str(self.settings.model)
        return self._sentence_model(
            self.settings.default_model or not (is_url(model) or Path(model).exists())
        )

    def _sentence_model(self, unasked: bool) -> HeadTrainer | None:
        settings, named = self.settings, self.settings.sentence_model != "auto"
        if not settings.takes_sentence_model or not (named or unasked):
            return None
        usual = default_model(SENTENCE_MODEL if self.language == "en" else MULTILINGUAL_SENTENCE_MODEL)
        try:
            found = self.open(str(settings.sentence_model) if named else usual, ["{text} {mask}"])
        except MPDError as error:
            if named:
                raise
            log.warning("Going on without a sentence encoder. %s", error)
            return None
        if found.readers[0].encoder.spec.masked:
            raise MPDError(
                f"{settings.sentence_model} is not a sentence model, such as all-mpnet-base-v2 is."
            )
        return found


def new_trainer(
    encoder: Encoder, location: str, training_set: TrainingSet, templates: Sequence[str], settings: Settings
) -> HeadTrainer:
    """With no rows yet. Its task has the templates in the order in which their states will come."""
    masked = encoder.spec.masked
    templates = templates if masked else [sentence_template(training_set.pairs)]
    reader = Reader.of(encoder, location, templates, settings.passes == "shared", settings.max_length)
    reader = replace(reader, preparation=replace(reader.preparation, strip=tuple(settings.strip)))
    reader = demonstrate(
        replace(reader, tidy=training_set.task.tidy and masked), training_set, templates, settings
    )
    order = [templates[index] for layout in reader.layouts for index in layout.templates]
    task = replace(training_set.task, templates=order if masked else ())
    return HeadTrainer(
        [reader],
        task,
        NO_ROWS,
        training_set.classes,
        training_set.pairs,
        settings.windows,
        settings.recipe,
        int(settings.seed),
    )
