"""The automatic recipe."""

from dataclasses import replace

import numpy as np

from mpd.errors import MPDError
from mpd.head import Head
from mpd.recipes import Fit, Lesson


def fit(lesson: Lesson) -> Fit:
    from mpd.recipes import paper

    return replace(paper.fit(lesson), losses=np.ones(2))


def zero_shot(lesson: Lesson) -> Fit:
    if lesson.verbalizer is None:
        raise MPDError("With no examples, mpd needs a masked model, and classes whose names are words.")
    words = lesson.verbalizer.in_slot(bool(lesson.task.expand))
    return Fit(Head(None, words, 1.0, np.zeros(lesson.targets.shape[1], np.float32)), {})
