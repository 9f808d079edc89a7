"""Active learning: the teacher reads the texts that teach most, until the student no longer gains.

Only training rows are chosen in this way. The validation and test rows were drawn at random beforehand.
"""

import logging
import math
import time
from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import CallLimitError
from mpd.texts import Text
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.frozen import FrozenStudent, fit_head, open_frozen
from mpd.training.distillation.pool import Splits, checked_answers
from mpd.training.distillation.teacher import Teacher, already_answered

GROWTH = 0.5  # a round adds this share to the rows that have been read
CANDIDATES = 3  # the student ranks this many times as many texts as will have been read after the round
RANDOM_SHARE = 0.25  # of a round, so that the student also meets the texts of which it is wrongly sure
MIN_GAIN = 0.02  # the share by which a round must lower the student's divergence, for there to be another
# Tuning goes on gaining where a head has stopped, until the texts run out on which the student is wrong.
MIN_SURPRISE = 0.15  # the share of a round that it must have got wrong

log = logging.getLogger("mpd")


def read_in_rounds(teacher: Teacher, model: str, splits: Splits, options: DistillOptions) -> Splits:
    """The splits with more training rows. A head on the frozen `model` chooses them, and shows the gain."""
    last, surprise, seconds_each, space = np.inf, 1.0, 0.0, teacher.space
    unfitted = open_frozen(teacher, model, options)
    while left := min(splits.room, len(splits.unread)):
        student = fit_head(unfitted, splits, options)
        divergence = student.divergence(splits.validation)
        log.debug("%d rows: KL divergence %.4f, surprise %.2f.", len(splits.train), divergence, surprise)
        gains = divergence < (1 - MIN_GAIN) * last or (options.epochs and surprise >= MIN_SURPRISE)
        if not (gains or options.read_all):
            log.info("The student no longer gains, so the teacher skips the other %s texts.", f"{left:,}")
            break
        if seconds_each:
            log.info(
                "%s",
                f"The teacher has at most {left:,} more texts to read: {_duration(left * seconds_each)}.",
            )
        texts = _most_teaching(student, splits, min(left, math.ceil(GROWTH * len(splits.train))))
        start = time.perf_counter()
        try:
            probabilities = checked_answers(teacher, texts)
        except CallLimitError as error:
            log.warning("%s The student learns from those.", error)
            texts = already_answered(teacher, texts)
            return _with_read(splits, texts, checked_answers(teacher, texts)) if texts else splits
        last, seconds_each = divergence, (time.perf_counter() - start) / len(texts)
        if space.kind != "regression":  # whose numbers always differ
            surprise = student.disagreement(texts, probabilities)
        splits = _with_read(splits, texts, probabilities)
    return splits


def _duration(seconds: float) -> str:
    return "under a minute" if seconds < 60 else f"about {round(seconds / 60):,} min"


def _most_teaching(student: FrozenStudent, splits: Splits, count: int) -> list[Text]:
    """Those with the lowest margins, and some at random. `splits.unread` is in a random order."""
    texts, space = splits.unread[: CANDIDATES * (len(splits.train) + count)], student.space
    if space.kind == "regression" or count == len(texts):  # a number has no boundary to be near
        return texts[:count]
    margins = space.margin(student.probabilities(texts))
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
