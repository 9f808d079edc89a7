"""Model selection: choosing among templates and language models, by cross-validation on a sample of rows."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from mpd.dataset import Dataset, first_shots
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.tasks.label_words import is_opinion
from mpd.tasks.languages import UNKNOWN_LANGUAGE
from mpd.tasks.task import Task
from mpd.tasks.templates import task_in, template_sets
from mpd.texts import Text
from mpd.training import reading_length
from mpd.training.memory import check_fitting_memory
from mpd.training.readability import UnreadableError, check_readable, language_of, readable_rows, remedy
from mpd.training.recipes import clearly_better, enough_rows
from mpd.training.settings import (
    DEFAULT_MODEL,
    MULTILINGUAL_MODEL,
    MULTILINGUAL_SENTENCE_MODEL,
    SENTENCE_MODEL,
    Settings,
    default_model,
)
from mpd.training.trainer import Trainer, are_long

SAMPLE_ROWS, SAMPLE_SHOTS = 256, 4  # the sample has this many rows, or this many a class if that is more
MIN_MODEL_GAIN = (
    0.05  # the share by which other templates, or a further model, must lower the validation loss
)
LABEL_WORDS_WORK = 0.4  # label words alone must get this share of the way from chance to no errors
SENTENCE_FIRST_CLASSES = 20  # from here a sentence model is tried first, and is kept alone if it is good
GOOD = 0.6  # the validation accuracy of a good fit

log = logging.getLogger("mpd")


class ModelSelection:
    """Opens candidate models, which may download them, and compares a trainer for each."""

    def __init__(
        self, rows: Dataset, pool: list[Text], descriptions: Mapping[Any, str], settings: Settings, task: Task
    ) -> None:
        self.rows, self.descriptions, self.settings, self.task = rows, descriptions, settings, task
        self.language = _language(rows, pool, settings)
        self.pairs = rows.pairs or task.pairs
        self.template_sets = template_sets(task, rows.space.classes, self.pairs)
        self.can_validate = settings.recipe == "auto" and bool(rows.labels) and enough_rows(rows)
        self.sample = np.arange(len(rows.labels))
        if self.can_validate:
            self.sample = first_shots(rows.targets, max(SAMPLE_SHOTS, SAMPLE_ROWS // len(rows.space.classes)))
        self._shortens = False
        self._try_sentence_model = cache(self._try_sentence_model)  # type: ignore[method-assign]

    def choose(self, shorten: bool = False) -> Trainer:
        """The best trainer, with all the labelled rows that it can read.

        With `shorten`, validation also decides how much of a long text its models read.
        """
        settings = self.settings
        self._shortens = (
            shorten
            and self.can_validate
            and len(self.sample) >= reading_length.MIN_ROWS
            and (settings.max_length, settings.windows) == (None, 1)
            and are_long(self.rows.texts)
        )
        try:
            best = self._sentence_model_alone() or (
                self._in_english() if self.language == "en" else self._in_another_language()
            )
        except UnreadableError as error:
            raise MPDError(f"{error} {remedy(self.rows)}") from None
        if self.settings.text_prefix and not any(one.text_prefix for one in best.embedder.readers):
            log.warning("The text prefix is not used, as this classifier has no sentence model.")
        rest = self.rows.take(np.setdiff1d(np.arange(len(self.rows.labels)), self.sample))
        if self._shortens and best.can_read_words:
            sentence = self._try_sentence_model() if settings.chooses_sentence_model else None
            best = reading_length.fastest_reading(best, sentence, rest, settings.progress)
        if rest:
            best = best.with_rows(rest, settings.progress)
        readable = readable_rows(best.embedder, best.examples)
        return best if readable is best.examples else replace(best, examples=readable)

    def open_auxiliary(self) -> Trainer | None:
        """The sentence model that reads the pool. Beside a folder or URL, it must have been named."""
        model = str(self.settings.model)
        return self._open_sentence_model(
            self.settings.model_is_default or not (is_url(model) or Path(model).exists())
        )

    def _sentence_model_alone(self) -> Trainer | None:
        """Prompts separate many fine classes no better than a sentence model does, and cost far more.

        On long texts they cost more still, and what the sentence model misses is left to the lexical view.
        """
        classes = len(self.rows.space.classes)
        if not self.settings.chooses_sentence_model or self.pairs or classes < SENTENCE_FIRST_CLASSES:
            return None
        alone = self._try_sentence_model()
        if alone is None or (self.can_validate and not self._shortens and not _is_good(alone)):
            return None
        log.debug("With %d classes the sentence model works alone. --model names another.", classes)
        return alone

    def _in_english(self) -> Trainer:
        """The masked model, the sentence model, or both."""
        masked = self._try_main_model(replace(self.task, templates=self.template_sets[0]))
        if not masked.embedder.first.encoder.spec.masked:  # the user named a sentence model
            return masked
        if not self.can_validate:
            sentence = self._try_sentence_model() if self._sentence_view_usually_helps() else None
            return masked.joined(sentence) if sentence else masked
        sentence, words_work = self._try_sentence_model(), _label_words_work(masked)
        masked = self._with_best_templates(masked, sentence, words_work)
        if sentence is None:
            return masked
        both = masked.joined(sentence)
        if _beats(both, masked):
            return self._without_useless_masked_model(both, sentence)
        # Where label words do badly, a sentence vector usually helps, though a few rows can't prove it.
        return both if not words_work and not self.pairs and not _beats(masked, both) else masked

    def _with_best_templates(self, masked: Trainer, sentence: Trainer | None, words_work: bool) -> Trainer:
        """Each further set of templates costs an encoding of the sample, so they are tried only if needed."""
        if not (others := self.template_sets[1:]):
            return masked
        best = sentence if sentence and _beats(sentence, masked) else masked
        is_inaccurate = len(self.rows.space.classes) < SENTENCE_FIRST_CLASSES and not _is_good(best)
        if not is_inaccurate and (best is sentence or words_work):
            return masked
        model, tasks = str(self.settings.model), (replace(self.task, templates=one) for one in others)
        rival = min((self._with_sample(self._open(model, task)) for task in tasks), key=_loss)
        return rival if _beats(rival, masked) else masked

    def _sentence_view_usually_helps(self) -> bool:
        """Whether to add the sentence view when there are too few rows to validate it."""
        topics = not (self.pairs or self.task.regression or is_opinion(self.rows.space.classes))
        return topics and (self.settings.chooses_sentence_model or bool(self.descriptions))

    def _in_another_language(self) -> Trainer:
        task = task_in(self.language, self.task, self.rows.space.classes, self.pairs)
        detected = self.settings.language == "auto"
        if detected:
            try:
                best = self._with_sample(self._open(default_model(MULTILINGUAL_MODEL), task))
            except MPDError as error:
                log.warning("Going on without a multilingual model. %s", error)
                return self._in_english()
        else:
            best = self._try_main_model(task)
        if best.embedder.first.encoder.spec.masked and (alone := self._try_sentence_model()):
            best = (
                self._without_useless_masked_model(best.joined(alone), alone)
                if self.can_validate
                else best.joined(alone)
            )
        if detected and self.can_validate and (english := self._try_english_if_readable()):
            log.debug(
                "Validation loss: %.3f with multilingual models, %.3f in English.",
                _loss(best),
                _loss(english),
            )
            best = english if _beats(english, best) else best
        models = " and ".join(reader.encoder.spec.model for reader in best.embedder.readers)
        named = (
            "no known language" if self.language == UNKNOWN_LANGUAGE else f"the language {self.language!r}"
        )
        log.info("Texts in %s will be read by %s.", named, models)
        return best

    def _without_useless_masked_model(self, both: Trainer, alone: Trainer) -> Trainer:
        """The sentence model alone, unless the masked model beside it clearly helps or was asked for."""
        if not self.settings.chooses_sentence_model or _beats(both, alone):
            return both
        model = both.embedder.first.encoder.spec.model
        log.debug(
            "%s adds nothing clear to the sentence model, which is faster alone, so it is dropped.", model
        )
        return alone

    def _try_english_if_readable(self) -> Trainer | None:
        try:
            return self._try_main_model(replace(self.task, templates=self.template_sets[0]))
        except UnreadableError:
            return None

    def _try_main_model(self, task: Task) -> Trainer:
        """Try the settings' model. A mistake in it, or in the task, is reported before the long work."""
        settings, trainer = self.settings, self._open(str(self.settings.model), task)
        spec = trainer.embedder.first.encoder.spec
        if not spec.masked and (self.task.templates or self.task.label_words):
            log.warning("%s has no LM head, so it is read with no templates or label words.", settings.model)
        is_copy_of_default = spec.model == default_model(DEFAULT_MODEL) and settings.model != spec.model
        if is_copy_of_default and settings.sentence_model == "auto":
            log.info("No sentence model is tried beside a folder or URL. --sentence-model names one.")
        if self.task.label_words:
            trainer.label_words(expansions=[False])  # raises now if a label word is unusable
        return self._with_sample(trainer)

    def _try_sentence_model(self) -> Trainer | None:
        """Unless one is named, a sentence model is tried only beside the default model."""
        trainer = self._open_sentence_model(
            self.settings.model_is_default or self.settings.model == DEFAULT_MODEL
        )
        return trainer and self._with_sample(trainer)

    def _open_sentence_model(self, by_default: bool) -> Trainer | None:
        settings, named = self.settings, self.settings.sentence_model != "auto"
        if not settings.allows_sentence_model or not (named or by_default):
            return None
        usual = default_model(SENTENCE_MODEL if self.language == "en" else MULTILINGUAL_SENTENCE_MODEL)
        try:
            task = replace(self.task, templates=self.template_sets[0])
            trainer = self._open(str(settings.sentence_model) if named else usual, task)
        except MPDError as error:
            if named:
                raise
            log.warning("Going on without a sentence model. %s", error)
            return None
        if trainer.embedder.first.encoder.spec.masked:
            raise MPDError(
                f"{settings.sentence_model} is not a sentence model, such as all-mpnet-base-v2 is."
            )
        return trainer

    def _open(self, model: str, task: Task) -> Trainer:
        encoder, location = self.settings.runtime.open(model)
        check_fitting_memory(self.rows, encoder.spec, len(task.templates))
        trainer = Trainer.new(encoder, location, task, self.rows, self.settings)
        check_readable(trainer.embedder, self.rows)
        if self._shortens and trainer.can_read_words:
            trainer = reading_length.with_length(trainer, reading_length.SELECTION_LENGTH)
        return replace(trainer, descriptions=self.descriptions)

    def _with_sample(self, trainer: Trainer) -> Trainer:
        return trainer.with_rows(self.rows.take(self.sample), self.settings.progress)


def _language(rows: Dataset, pool: list[Text], settings: Settings) -> str:
    """The language that the user gave, or else that of the rows or, if those are English, of the pool."""
    if settings.language != "auto":
        return settings.language
    if not settings.chooses_model:
        return "en"
    found = language_of(rows.texts)
    return language_of(pool) if found == "en" and rows.labels else found


def _loss(trainer: Trainer) -> float:
    return float(trainer.fitted.losses.mean())


def _beats(trainer: Trainer, other: Trainer) -> bool:
    return clearly_better(trainer.fitted.losses, other.fitted.losses, MIN_MODEL_GAIN)


def _is_good(trainer: Trainer) -> bool:
    rows = trainer.fitted.validation
    return _accuracy(rows, rows.probabilities) >= GOOD


def _label_words_work(trainer: Trainer) -> bool:
    """Whether the label words alone classify the rows well above chance."""
    words, chance = trainer.fitted.head.words, 1 / len(trainer.space.classes)
    if words is None or trainer.space.kind != "single":
        return False
    rows = trainer.examples
    return _accuracy(rows, words.scores(rows.features)) > chance + LABEL_WORDS_WORK * (1 - chance)


def _accuracy(rows: Dataset, scores: np.ndarray) -> float:
    return float(rows.targets[np.arange(len(rows)), scores.argmax(axis=1)].mean())
