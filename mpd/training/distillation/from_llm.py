"""A cascade in front of an LLM that can be asked. Its answers become a log, so that no call only tests."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.bounds import trials_needed
from mpd.evaluation.copies import copy_groups
from mpd.texts import Text
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.answers import REFUSED
from mpd.training.distillation.cross_validation import Folds
from mpd.training.distillation.from_log import MIN_ROWS, LoggedRows, learn_log, log_models
from mpd.training.distillation.pool import Splits, calls_exceeded, checked_answers
from mpd.training.distillation.rounds import read_in_rounds
from mpd.training.distillation.stages import Distilled
from mpd.training.distillation.teacher import Teacher, labelled_rows

RANDOM_TEXTS = 3000  # asked about at random. More would tighten the bound less than hard texts help.
VALIDATION_SHARE = 0.25  # of those, which show whether a round of hard texts helped


def distill_llm(teacher: Teacher, texts: Sequence[Text], options: DistillOptions) -> Distilled:
    """The teacher answers a random sample, which proves the promise, and then the texts that teach most."""
    assert teacher.hints.model and options.agreement
    labelled, space = labelled_rows(teacher), teacher.space
    known, order = set(labelled.texts), np.random.default_rng([options.seed, 1]).permutation(len(texts))
    shuffled = [text for row in order.tolist() if (text := texts[row]) not in known]
    distinct, count = list(dict.fromkeys(shuffled)), min(RANDOM_TEXTS, options.teacher_rows)
    asked, unread, room = distinct[:count], distinct[count:], options.teacher_rows - count
    if len(set(copy_groups(asked))) < (needed := max(MIN_ROWS, trials_needed(options.agreement))):
        raise MPDError(
            f"To promise an agreement of {options.agreement:g}, the LLM must answer {needed:,} texts at the "
            "very least, not counting near copies. Bring more, or raise --teacher-rows and --max-calls."
        )
    models = log_models(teacher.hints, options)
    options.runtime.locate(models[0])  # so that a bad name fails before any call
    if cap := calls_exceeded(teacher, asked, unread[:room], options):
        return distill_llm(teacher, texts, replace(options, teacher_rows=cap))

    sample = Dataset(asked, probabilities=checked_answers(teacher, asked), space=space)
    edge = int(VALIDATION_SHARE * len(sample))
    splits = Splits(
        sample.take(slice(edge, None)), sample.take(slice(edge)), Dataset(), Dataset(), unread, room
    )
    read = read_in_rounds(teacher, models[0], splits, replace(options, epochs=0))
    hard = read.train.take(slice(len(splits.train), None))
    # The sample keeps its repeats: it is every row before the first text that was not asked about.
    index = {text: row for row, text in enumerate(asked)}
    fair = shuffled[: shuffled.index(unread[0]) if unread else None][: 2 * options.teacher_rows]
    rows = sample.take([index[text] for text in fair]).concat(hard).concat(labelled)
    refused = (rows.probabilities == rows.probabilities[:, :1]).all(axis=1)
    logged = LoggedRows.of(
        rows.texts,
        np.where(refused, REFUSED, space.decide(rows.probabilities)),
        Folds.of(copy_groups(rows.texts), np.arange(len(rows)) < len(fair), options.seed),
        space,
        teacher.hints,
    )
    llm = teacher.hints.model.first
    return learn_log(logged, options, llm.descriptions, llm)
