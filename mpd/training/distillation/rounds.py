"""Active learning: the teacher reads the texts that teach most, until the student no longer gains.

Only training rows are chosen in this way. The validation and test rows were drawn at random beforehand.
"""

import logging
import time
from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import CallLimitError
from mpd.texts import Text
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.frozen import FrozenStudent, fit_frozen, frozen_vectors
from mpd.training.distillation.pool import Splits, checked_answers
from mpd.training.distillation.teacher import Teacher, already_answered

GROWTH = 0.5  # a round adds this share to the rows that have been read
CANDIDATES = 3  # the student ranks this many times as many texts as will have been read after the round
RANDOM_SHARE = 0.25  # of a round, so that the student also meets the texts of which it is wrongly sure
MIN_GAIN = 0.04  # the share by which a round must lower the student's divergence, for there to be another

log = logging.getLogger("mpd")


def read_in_rounds(teacher: Teacher, model: str, splits: Splits, options: DistillOptions) -> Splits:
    """The splits with more training rows. A head on the frozen `model` chooses them, and shows the gain."""
    last, count, seconds = np.inf, 0, 0.0
    while left := min(splits.room, len(splits.unread)):
        student = fit_frozen(teacher, model, splits, options)
        divergence = student.divergence(splits.validation)
        log.debug("KL divergence from the teacher, with %d rows: %.4f.", len(splits.train), divergence)
        if divergence > (1 - MIN_GAIN) * last and not options.read_all:
            log.info("The student no longer gains, so the teacher skips the other %s texts.", f"{left:,}")
            break
        if seconds:
            log.info(
                "%s",
                f"The teacher has at most {left:,} more texts to read: {duration(left * seconds / count)}.",
            )
        last, count = divergence, min(left, max(int(GROWTH * len(splits.train)), 1))
        texts, start = _most_teaching(student, splits, count), time.perf_counter()
        try:
            probabilities = checked_answers(teacher, texts)
        except CallLimitError as error:
            log.warning("%s The student learns from those.", error)
            texts = already_answered(teacher, texts)
            return replace(_with_read(splits, texts, checked_answers(teacher, texts)), room=0)
        splits, seconds = _with_read(splits, texts, probabilities), time.perf_counter() - start
    return splits


def duration(seconds: float) -> str:
    return "under a minute" if seconds < 60 else f"about {round(seconds / 60):,} min"


def _most_teaching(student: FrozenStudent, splits: Splits, count: int) -> list[Text]:
    """Those with the lowest margins, and some at random. `splits.unread` is in a random order."""
    texts, space = splits.unread[: CANDIDATES * (len(splits.train) + count)], student.space
    if space.kind == "regression" or count == len(texts):  # a number has no boundary to be near
        return texts[:count]
    margins = space.margin(
        space.probabilities(frozen_vectors(student, texts) @ student.weights.T + student.biases)
    )
    margins[: int(RANDOM_SHARE * count)] = -1
    return [texts[row] for row in np.argsort(margins, kind="stable")[:count].tolist()]


def _with_read(splits: Splits, texts: list[Text], probabilities: np.ndarray) -> Splits:
    read = set(texts)
    return replace(
        splits,
        train=splits.train.concat(Dataset(texts, probabilities=probabilities)),
        unread=[text for text in splits.unread if text not in read],
        room=splits.room - len(texts),
    )
