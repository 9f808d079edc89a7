"""Choosing among templates and encoders, on a sample of the training rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from mpd.brief import Brief
from mpd.labels import first_shots, target_matrix
from mpd.recipes import Fit
from mpd.recipes.evidence import clearly_better
from mpd.study import Study

SAMPLE_ROWS, SAMPLE_SHOTS = 256, 4  # the sample has this many rows, or this many a class if that is more
MIN_GAIN = 0.05  # of the held-out loss, for other templates or a further encoder
NAMES_WORK = 0.4  # label words alone get this share of the way from chance to no mistakes


@dataclass(frozen=True)
class Candidate:
    study: Study

    @cached_property
    def fit(self) -> Fit:
        return self.study.fit()

    def beats(self, other: "Candidate") -> bool:
        return clearly_better(self.fit.losses, other.fit.losses, MIN_GAIN)


def select(masked: Sequence[Study], sentence: Study | None, brief: Brief, progress: bool) -> Candidate:
    """Of studies with no rows yet, the one to keep, with all rows. `masked[0]` is the default."""
    rows = first_shots(brief.targets, max(SAMPLE_SHOTS, SAMPLE_ROWS // len(brief.classes)))

    def extended(study: Study, rows: np.ndarray) -> Candidate:
        some = brief.take(rows)
        return Candidate(study.with_rows(some.texts, some.labels, progress))

    best, alone = extended(masked[0], rows), sentence and extended(sentence, rows)
    names_work = _names_work(best)
    # Other templates cost an encoding each, so they are tried only where they may matter.
    if masked[1:] and not names_work and not (alone and alone.beats(best)):
        rival = min((extended(study, rows) for study in masked[1:]), key=lambda one: one.fit.losses.mean())
        best = rival if rival.beats(best) else best
    if alone:
        both = _joined(best.study, alone.study)
        if both.beats(best):
            best = both if both.beats(alone) else alone  # alone, it is several times as fast
        elif not names_work and not brief.pairs and not best.beats(both):
            best = both  # with no help from the names it usually gains, by less than a few rows can show
    rest = np.setdiff1d(np.arange(len(brief.texts)), rows)
    return extended(best.study, rest) if len(rest) else best


def _names_work(candidate: Candidate) -> bool:
    study, head = candidate.study, candidate.fit.head
    if head.words is None or head.kind != "single":
        return False
    guesses = head.words.scores(study.memory.features).argmax(axis=1)
    right = target_matrix(study.memory.labels or [], study.classes)[np.arange(len(guesses)), guesses].mean()
    chance = 1 / len(study.classes)
    return right > chance + NAMES_WORK * (1 - chance)


def _joined(masked: Study, sentence: Study) -> Candidate:
    memory = replace(masked.memory, features=masked.memory.features | sentence.memory.features)
    return Candidate(replace(masked, readers=[*masked.readers, *sentence.readers], memory=memory))
