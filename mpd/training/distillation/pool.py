"""Splitting unlabelled texts into train, validation and test rows, and labelling them with the teacher."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import CallLimitError, MPDError
from mpd.evaluation.bounds import trials_needed
from mpd.evaluation.copies import Sample, one_per_group
from mpd.inference.model import Model
from mpd.inference.seen import SeenTexts
from mpd.texts import Text
from mpd.training.distillation import MAX_UNREAD, DistillOptions
from mpd.training.distillation.teacher import ModelTeacher, Teacher, labelled_rows, paid_stage
from mpd.training.trainer import Trainer

MIN_ROWS = 20
# Shares of the texts that the teacher reads. With 2,500 test rows, a bound at 0.95 costs 0.7 points.
TEST_SHARE, MAX_TEST = 0.25, 2500
VALIDATION_SHARE, MAX_VALIDATION = 0.1, 500
UNPROMISED_TEST = 500  # test rows that are read where no promise rests on them
FIRST_ROUND, FIRST_SHOTS = 400, 8  # random training rows that are read first: so many, or so many a class
FREQUENT = 10  # a message with this many times the median number of copies is too important to hold out

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Splits:
    """A pool's texts, with the teacher's probabilities."""

    train: Dataset  # each text once: random ones, the teacher's labelled rows, and then those of `rounds`
    validation: Dataset  # chooses the student, its penalty, and the order of cascades
    test: Dataset  # messages of which no student sees a copy, each once
    traffic: Dataset  # a second test set: a random sample of the rows, with their repeats
    unread: list[Text]  # training texts that the teacher has not read; a small student labels them
    room: int = 0  # how many of those the teacher may yet read
    typical: int | None = None  # how many of the first training rows were not chosen for being hard

    @property
    def train_texts(self) -> list[Text]:
        return [*self.train.texts, *self.unread]

    @property
    def tests(self) -> list[Dataset]:
        """The test sets, which are one if the pool has no copies. An agreement must hold on each."""
        return [self.test] if self.traffic.texts == self.test.texts else [self.traffic, self.test]


@dataclass(frozen=True)
class SplitIndices:
    """Indices of a pool's rows, as in `Splits`. `train` ends with those that the teacher has no time for."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    traffic: np.ndarray


def split_rows(sample: Sample, labelled: np.ndarray, teacher_rows: int, seed: int) -> SplitIndices:
    """Split by groups of near copies, and sample the traffic by rows. `labelled[N]` is never held out."""
    groups = sample.groups
    order = np.random.default_rng([seed, 1]).permutation(len(groups))  # training shuffles with `seed` itself
    sizes, first = np.bincount(groups), one_per_group(groups, seed)
    frequent = sizes[groups] >= FREQUENT * np.median(sizes[groups[first]])
    free = first & ~frequent & ~np.isin(groups, groups[labelled])
    messages = min(int(free.sum()), teacher_rows)
    test = order[(free & sample.new)[order]][: _test_size(messages)]
    free[test] = False
    # Validation rows come from the end of the order, as the traffic sample comes from its start.
    validation = order[free[order]][::-1][: min(math.ceil(VALIDATION_SHARE * messages), MAX_VALIDATION)]
    rows = min(int((~labelled).sum()), teacher_rows)
    traffic = order[sample.traffic[order]][: max(_test_size(rows), len(test))]
    trains = ~np.isin(groups, groups[np.concatenate([test, validation])])
    trains[traffic] = False
    train = order[trains[order]]
    # One row of every message comes before any further copy.
    firsts = np.unique(groups[train], return_index=True)[1]
    return SplitIndices(
        np.concatenate([train[np.sort(firsts)], np.delete(train, firsts)]), validation, test, traffic
    )


def label_pool(teacher: Teacher, texts: Sequence[Text], options: DistillOptions) -> Splits:
    """Split the texts, and label the held-out rows and a first round of training rows.

    The training and validation rows are the same for any model or agreement that is asked for.
    """
    labelled, model = labelled_rows(teacher), teacher.hints.model
    split, refitted = _split(model, texts, labelled.texts, options)
    train, validation, test, traffic = (
        [texts[row] for row in rows] for rows in (split.train, split.validation, split.test, split.traffic)
    )
    known, embedded = set(labelled.texts), set(model.first.pool.texts if model else ())
    train = [text for text in dict.fromkeys(train) if text not in known]
    room = options.teacher_rows - len({*validation, *test, *traffic})
    if options.agreement is None:
        test, traffic = test[:UNPROMISED_TEST], traffic[:UNPROMISED_TEST]
    train.sort(key=lambda text: text not in embedded)  # training has made their features, so they are free
    first = max(FIRST_ROUND, FIRST_SHOTS * len(teacher.space.classes), len(embedded.intersection(train)))
    train, unread = train[: min(first, room)], train[min(first, room) :][:MAX_UNREAD]

    read, room = list(dict.fromkeys([*test, *traffic, *validation, *train])), room - len(train)
    if cap := calls_exceeded(teacher, read, unread[:room], options):
        return label_pool(teacher, texts, replace(options, teacher_rows=cap))
    probabilities = checked_answers(teacher, read)
    if refitted:
        log.info("The teacher learnt from these texts, so a head fitted without the test rows labels those.")
        probabilities[: len(test)] = ModelTeacher(refitted).answer(test)
    answered = Dataset(read, probabilities=probabilities, space=teacher.space)
    index_of = {text: index for index, text in enumerate(read)}

    def rows(part: list[Text]) -> Dataset:
        return answered.take([index_of[text] for text in part])

    taught = rows(train).concat(labelled)
    return Splits(taught, rows(validation), rows(test), rows(traffic), unread, room, len(taught))


def calls_exceeded(
    teacher: Teacher, needed: list[Text], optional: list[Text], options: DistillOptions
) -> int:
    """Say what a paid teacher will cost. If its cap is too low for the `needed` texts, returns that cap."""
    if not (stage := paid_stage(teacher)) or not stage.hosted:
        return 0
    least, cap = stage.estimate(needed), stage.hosted.endpoint.max_calls
    if cap is not None and least.calls > (left := cap - stage.hosted.calls):
        if not MIN_ROWS <= (rows := left * stage.hosted.batch_size) < options.teacher_rows:
            raise CallLimitError(f"This takes at least {least}, which is over the cap of {cap:,} calls.")
        log.warning("To stay within the cap on calls, the teacher reads only %s texts.", f"{rows:,}")
        return rows
    if optional:
        most = stage.estimate([*needed, *optional])
        log.info("%s", f"In all, this takes {least.calls:,} calls at least, and at most {most}.")
    elif not options.progress:  # which would have the stage say so
        log.info("Asking %s takes %s.", teacher.hints.name, least)
    return 0


def checked_answers(teacher: Teacher, texts: list[Text]) -> np.ndarray:
    probabilities, shape = (
        np.array(teacher.answer(texts), np.float32),
        (len(texts), len(teacher.space.classes)),
    )
    if probabilities.shape != shape:
        raise MPDError(f"The teacher's answers have the shape {probabilities.shape}, not {shape}.")
    in_range = ((probabilities >= 0) & (probabilities <= 1)).all()
    if not in_range or (teacher.space.exclusive and not np.allclose(probabilities.sum(axis=1), 1, atol=0.01)):
        raise MPDError("The teacher's answers are not probabilities.")
    return probabilities


def _split(
    model: Model | None, texts: Sequence[Text], labelled: list[Text], options: DistillOptions
) -> tuple[SplitIndices, Model | None]:
    """Split the rows so that the test rows are new to the teacher's `model`.

    If most are its own unlabelled rows, test on those too, and also return the model refitted without them.
    """
    seen, kept_texts = (model.seen, model.kept_texts) if model else (SeenTexts(), [])
    has_label = seen.contains(texts, labelled_only=True)
    sample = Sample.of(texts, seen.contains(texts), kept_texts, options.seed)
    messages = len(np.unique(sample.groups[~has_label]))
    if messages < MIN_ROWS:
        raise MPDError(
            f"{messages} distinct texts, not counting near copies or the teacher's training rows, are too "
            "few to teach a student. Bring a few thousand."
        )
    split, refitted = split_rows(sample, has_label, options.teacher_rows, options.seed), None
    wanted = _test_size(min(messages, options.teacher_rows))
    if (
        model
        and (pool := model.first.pool)
        and model.first.examples is not None
        and 2 * len(split.test) < wanted
    ):
        # The pool's texts are grouped too, to find those that are near copies of a test row.
        both = Sample.of([*texts, *pool.texts], np.append(has_label, [False] * len(pool.texts)), labelled)
        groups, pool_groups = np.split(both.groups, [len(texts)])
        new = one_per_group(groups, options.seed) & np.isin(groups, both.groups[both.new])
        sample = Sample(groups, both.traffic[: len(texts)], new)
        split = split_rows(sample, has_label, options.teacher_rows, options.seed)
        kept = pool.take(np.flatnonzero(~np.isin(pool_groups, groups[split.test])))
        refitted = Model([replace(Trainer.of(model), pool=kept).stage()]) if kept else None
    _check_size(split, messages, model.missing_rows if model else None, options)
    return split, refitted


def _test_size(rows: int) -> int:
    return min(math.ceil(TEST_SHARE * rows), MAX_TEST)


def _check_size(
    split: SplitIndices, messages: int, missing_rows: str | None, options: DistillOptions
) -> None:
    agreement, count = options.agreement, min(messages, options.teacher_rows)
    remedy = "Raise --teacher-rows, and any --max-calls" if count < messages else "Bring a few thousand"
    if count < MIN_ROWS or not (len(split.validation) and len(split.train)):
        raise MPDError(f"{count} distinct texts are too few to teach a student. {remedy}.")
    needed = _test_size(MIN_ROWS) if agreement is None else trials_needed(agreement)
    if needed > MAX_TEST:
        raise MPDError(f"An agreement of {agreement} is too close to 1 to be proved. Ask for 0.998 or less.")
    if needed > _test_size(count):
        raise MPDError(
            f"{count:,} distinct texts, not counting near copies, are too few to promise an agreement of "
            f"{agreement}: that takes {math.floor((needed - 1) / TEST_SHARE) + 1:,} at the very least. "
            f"{remedy}, or ask for less."
        )
    if needed > len(split.test):
        raise MPDError(
            f"Only {len(split.test):,} of these texts can test a student, and that takes {needed:,}. Bring "
            "more that are not the teacher's training texts or near copies of them."
            + (f" {missing_rows}" if missing_rows else "")
        )
