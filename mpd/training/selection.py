"""Choosing among templates and encoders, on a sample of the training rows."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpd.errors import MPDError
from mpd.inference.trained import EncodedRows
from mpd.tasks.defaults import is_opinion
from mpd.tasks.labels import first_shots, target_matrix
from mpd.tasks.languages import UNKNOWN_LANGUAGE, task_in
from mpd.training.coverage import UnreadableError, remedy, unreadable_rows
from mpd.training.head_trainer import HeadTrainer
from mpd.training.opening import Trainers
from mpd.training.recipes import Fit, take
from mpd.training.recipes.evidence import clearly_better, enough_rows
from mpd.training.settings import MULTILINGUAL_MODEL, default_model
from mpd.training.training_set import TrainingSet

SAMPLE_ROWS, SAMPLE_SHOTS = 256, 4  # the sample has this many rows, or this many a class if that is more
MIN_GAIN = 0.05  # of the held-out loss, for other templates or a further encoder
NAMES_WORK = 0.4  # label words alone get this share of the way from chance to no mistakes
MANY_CLASSES = 20  # from here a sentence model is tried first, and is kept alone if it is good
GOOD = 0.6  # the share of held-out rows that a good fit gets right

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class FittedTrainer:
    trainer: HeadTrainer

    @cached_property
    def fit(self) -> Fit:
        return self.trainer.fit()

    @property
    def loss(self) -> float:
        return float(self.fit.losses.mean())

    def beats(self, other: "FittedTrainer") -> bool:
        return clearly_better(self.fit.losses, other.fit.losses, MIN_GAIN)

    def joined(self, sentence: "FittedTrainer") -> "FittedTrainer":
        return FittedTrainer(self.trainer.joined(sentence.trainer))


class Selection:
    def __init__(self, trainers: Trainers) -> None:
        self.trainers, self.settings, self.rows = trainers, trainers.settings, trainers.training_set
        count, classes = len(self.rows.labels or []), len(self.rows.classes)
        self.comparable = self.settings.recipe == "auto" and enough_rows(count, classes)
        self.sample = np.arange(count)
        if self.comparable:
            self.sample = first_shots(self.rows.targets, max(SAMPLE_SHOTS, SAMPLE_ROWS // classes))

    def chosen(self) -> FittedTrainer:
        """The trainer to keep, with all the labelled rows that it can read."""
        try:
            best = self._sentence_suffices() or (
                self._in_english() if self.trainers.language == "en" else self._in_another_language()
            )
        except UnreadableError as error:
            raise MPDError(f"{error} {remedy(self.rows)}") from None
        rest = np.setdiff1d(np.arange(len(self.rows.labels or [])), self.sample)
        if len(rest):
            best = _extended(best.trainer, self.rows.take(rest), self.settings.progress)
        return _without_unreadable(best)

    @cached_property
    def _sentence(self) -> FittedTrainer | None:
        return self._read(self.trainers.sentence) if self.trainers.sentence else None

    def _sentence_suffices(self) -> FittedTrainer | None:
        """Prompts tell many fine classes apart no better than a sentence model, and cost far more."""
        if not self.settings.free or self.rows.pairs or len(self.rows.classes) < MANY_CLASSES:
            return None
        if (alone := self._sentence) is None:
            return None
        if self.comparable and not self._is_good(alone):
            return None
        log.info(
            "With %d classes the sentence model works alone. --model names another.", len(self.rows.classes)
        )
        return alone

    def _is_good(self, tried: FittedTrainer) -> bool:
        fit, targets = tried.fit, self.rows.take(self.sample).targets
        assert fit.held_out is not None
        return bool(targets[fit.sample, fit.held_out.argmax(axis=1)].mean() >= GOOD)

    def _in_english(self) -> FittedTrainer:
        first, *others = self.rows.template_sets
        best = self._read(self.trainers.first(first))
        if not best.trainer.readers[0].encoder.spec.masked:
            return best
        if not self.comparable:
            return best.joined(self._sentence) if self._usually_gains() and self._sentence else best
        alone, names_work = self._sentence, _names_work(best.trainer, best.fit)
        if others and self._templates_may_matter(best, names_work):
            model = str(self.settings.model)
            rival = min(
                (self._read(self.trainers.open(model, one)) for one in others), key=lambda one: one.loss
            )
            best = rival if rival.beats(best) else best
        if alone is None:
            return best
        both = best.joined(alone)
        if both.beats(best):
            return self._cheapest(both, alone)
        # With no help from the names the sentence view usually gains, by less than a few rows can show.
        return both if not names_work and not self.rows.pairs and not best.beats(both) else best

    def _templates_may_matter(self, first: FittedTrainer, names_work: bool) -> bool:
        """Whether to try the other templates, which cost an encoding each."""
        alone = self._sentence
        leader = alone if alone and alone.beats(first) else first
        poor = len(self.rows.classes) < MANY_CLASSES and not self._is_good(leader)
        return poor or (leader is first and not names_work)

    def _usually_gains(self) -> bool:
        """Whether to add the sentence view where there are too few rows to try it."""
        rows = self.rows
        topics = not (rows.pairs or rows.task.regression or is_opinion(rows.classes))
        return topics and (self.settings.free or bool(self.trainers.descriptions))

    def _in_another_language(self) -> FittedTrainer:
        rows, language = self.rows, self.trainers.language
        task = task_in(language, rows.task, rows.classes, rows.pairs)
        detected = self.settings.language == "auto"
        if detected:
            try:
                best = self._read(self.trainers.open(default_model(MULTILINGUAL_MODEL), task.templates, task))
            except MPDError as error:
                log.warning("Going on without a multilingual model. %s", error)
                return self._in_english()
        else:
            best = self._read(self.trainers.first(task.templates, task))
        if best.trainer.readers[0].encoder.spec.masked and (alone := self._sentence):
            best = self._cheapest(best.joined(alone), alone) if self.comparable else best.joined(alone)
        if detected and self.comparable and (english := self._in_english_if_readable()):
            log.info(
                "Held-out loss: %.3f with multilingual models, %.3f in English.", best.loss, english.loss
            )
            best = english if english.beats(best) else best
        models = " and ".join(reader.encoder.spec.model for reader in best.trainer.readers)
        named = "no known language" if language == UNKNOWN_LANGUAGE else f"the language {language!r}"
        log.info("Texts in %s will be read by %s.", named, models)
        return best

    def _cheapest(self, both: FittedTrainer, alone: FittedTrainer) -> FittedTrainer:
        if not self.settings.free or both.beats(alone):
            return both
        model = both.trainer.readers[0].encoder.spec.model
        log.info(
            "%s adds nothing clear to the sentence model, which is faster alone, so it is dropped.", model
        )
        return alone

    def _in_english_if_readable(self) -> FittedTrainer | None:
        try:
            return self._read(self.trainers.first(self.rows.template_sets[0]))
        except UnreadableError:
            return None

    def _read(self, trainer: HeadTrainer) -> FittedTrainer:
        return _extended(trainer, self.rows.take(self.sample), self.settings.progress)


def _extended(trainer: HeadTrainer, rows: TrainingSet, progress: bool) -> FittedTrainer:
    return FittedTrainer(trainer.with_rows(rows.texts, rows.labels or [], progress))


def _without_unreadable(chosen: FittedTrainer) -> FittedTrainer:
    """Unreadable texts all look alike, so one such row would pull every other into its class."""
    rows = chosen.trainer.examples
    if not rows.labels or not (unread := unreadable_rows(chosen.trainer.readers, rows.texts)).any():
        return chosen
    log.warning(
        "Rows left out, as the model can't read them: %d, such as %.80r.",
        unread.sum(),
        rows.texts[unread.argmax()],
    )
    kept = np.flatnonzero(~unread)
    texts, labels = [rows.texts[row] for row in kept], [rows.labels[row] for row in kept]
    return FittedTrainer(
        replace(chosen.trainer, examples=EncodedRows(texts, labels, take(rows.features, kept)))
    )


def _names_work(trainer: HeadTrainer, fit: Fit) -> bool:
    if fit.head.words is None or fit.head.kind != "single":
        return False
    guesses = fit.head.words.scores(trainer.examples.features).argmax(axis=1)
    right = target_matrix(trainer.examples.labels or [], trainer.classes)[np.arange(len(guesses)), guesses]
    chance = 1 / len(trainer.classes)
    return right.mean() > chance + NAMES_WORK * (1 - chance)
