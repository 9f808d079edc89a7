"""Splitting unlabelled texts into train, validation and test rows, and labelling them with the teacher."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.errors import MPDError
from mpd.evaluation.bounds import trials_needed
from mpd.evaluation.copies import Sample, one_per_group
from mpd.inference.embedder import BLOCK
from mpd.texts import Text
from mpd.training.distillation import MAX_UNREAD, DistillOptions

MIN_ROWS = 20
# Shares of the texts that the teacher reads. With 2,500 test rows, a bound at 0.95 costs 0.7 points.
TEST_SHARE, MAX_TEST = 0.25, 2500
VALIDATION_SHARE, MAX_VALIDATION = 0.1, 500
FREQUENT = 10  # a message with this many times the median number of copies is too important to hold out

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Answers:
    """Texts, with the probabilities that a teacher gave them."""

    texts: list[Text]
    probabilities: np.ndarray  # [N, C]

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, rows: slice) -> "Answers":
        return Answers(self.texts[rows], self.probabilities[rows])

    def __add__(self, other: "Answers") -> "Answers":
        return Answers(self.texts + other.texts, np.vstack([self.probabilities, other.probabilities]))


@dataclass(frozen=True)
class Pool:
    teaching: Answers  # the train rows, each once, ending with the teacher's labelled rows
    choosing: Answers  # the validation rows: they choose the student, its penalty, and the order of cascades
    checking: Answers  # the test rows: messages of which no student sees a copy, each once
    traffic: Answers  # a second test set: a random sample of the rows, with their repeats
    unread: list[Text]  # train rows that the teacher has no time for; a tuned student labels them

    @property
    def tests(self) -> list[Answers]:
        """The test sets, which are one if the pool has no copies. An agreement must hold on each."""
        return [self.checking] if self.traffic.texts == self.checking.texts else [self.traffic, self.checking]


@dataclass(frozen=True)
class Split:
    """Indices of a pool's rows, as in `Pool`. `train` ends with those that the teacher has no time for."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray
    traffic: np.ndarray


def split_rows(sample: Sample, labelled: np.ndarray, teacher_rows: int, seed: int) -> Split:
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
    return Split(
        np.concatenate([train[np.sort(firsts)], np.delete(train, firsts)]), validation, test, traffic
    )


def read_pool(teacher: Trained, texts: Sequence[Text], options: DistillOptions) -> Pool:
    """Split the texts, and label them. The split is the same for any model or agreement that is asked for."""
    labelled = _labelled_rows(teacher)
    split, withheld = _split(teacher, texts, labelled.texts, options)
    train, validation, test, traffic = (
        [texts[row] for row in rows] for rows in (split.train, split.validation, split.test, split.traffic)
    )
    known = set(labelled.texts)
    train = [text for text in dict.fromkeys(train) if text not in known]
    room = options.teacher_rows - len({*validation, *test, *traffic})
    train, unread = train[:room], train[room:][:MAX_UNREAD]

    read = list(dict.fromkeys([*test, *traffic, *validation, *train]))
    probabilities = _cached(teacher.predictor).score(read, options.progress).probabilities
    if withheld is not None:
        log.info("The teacher learnt from these texts, so a head fitted without the test rows labels those.")
        blind = replace(HeadTrainer.of(teacher), pool=withheld)
        predictor = _cached(blind.trained(blind.fit()).predictor)
        probabilities[: len(test)] = predictor.score(test).probabilities
    places = {text: place for place, text in enumerate(read)}

    def answers(part: list[Text]) -> Answers:
        return Answers(part, probabilities[[places[text] for text in part]])

    return Pool(answers(train) + labelled, answers(validation), answers(test), answers(traffic), unread)


def _split(
    teacher: Trained, texts: Sequence[Text], labelled: list[Text], options: DistillOptions
) -> tuple[Split, EncodedRows | None]:
    """Test on texts that are new to the teacher.

    If most are its own unlabelled rows, test on those too, and also return its pool without the test rows.
    """
    seen, pool = teacher.seen, teacher.pool
    has_label = seen.contains(texts, labelled_only=True)
    sample = Sample.of(texts, seen.contains(texts), teacher.kept_texts, options.seed)
    messages = len(np.unique(sample.groups[~has_label]))
    if messages < MIN_ROWS:
        raise MPDError(
            f"{messages} distinct texts, not counting near copies or the teacher's training rows, are too "
            "few to teach a student. Bring a few thousand."
        )
    split, withheld = split_rows(sample, has_label, options.teacher_rows, options.seed), None
    wanted = _test_size(min(messages, options.teacher_rows))
    if pool and teacher.examples is not None and 2 * len(split.test) < wanted:
        # The pool's texts are grouped too, to find those that are near copies of a test row.
        both = Sample.of([*texts, *pool.texts], np.append(has_label, [False] * len(pool.texts)), labelled)
        groups, pool_groups = np.split(both.groups, [len(texts)])
        new = one_per_group(groups, options.seed) & np.isin(groups, both.groups[both.new])
        sample = Sample(groups, both.traffic[: len(texts)], new)
        split = split_rows(sample, has_label, options.teacher_rows, options.seed)
        kept = np.flatnonzero(~np.isin(pool_groups, groups[split.test]))
        features = {name: values[kept] for name, values in pool.features.items()}
        withheld = EncodedRows([pool.texts[row] for row in kept], None, features) if len(kept) else None
    _check_size(split, messages, teacher, options)
    return split, withheld


def _test_size(rows: int) -> int:
    return min(math.ceil(TEST_SHARE * rows), MAX_TEST)


def _cached(predictor: Predictor) -> Predictor:
    return replace(predictor, readers=with_feature_cache(predictor.readers))


def decisions(probabilities: np.ndarray, kind: str) -> np.ndarray:
    """`[N, 1]` indices of classes or, with several labels a text, `[N, C]` yes or no."""
    return probabilities >= 0.5 if kind == "multi" else probabilities.argmax(axis=1, keepdims=True)


def differing(found: np.ndarray, expected: np.ndarray, kind: str) -> np.ndarray:
    """`[N]`: whether two classifiers' probabilities give a text different labels."""
    return (decisions(found, kind) != decisions(expected, kind)).any(axis=1)


def _labelled_rows(teacher: Trained) -> Answers:
    """The teacher's labelled rows with its probabilities, which teach more than hard labels do."""
    rows, head = teacher.examples, teacher.predictor.head
    if rows is None or not rows.labels:
        return Answers([], np.zeros((0, len(head.biases)), np.float32))
    fused = [
        head.fused(
            {name: values[start : start + BLOCK].astype(np.float32) for name, values in rows.features.items()}
        )
        for start in range(0, len(rows.texts), BLOCK)
    ]
    return Answers(list(rows.texts), head.probabilities(np.vstack(fused)))


def _check_size(split: Split, messages: int, teacher: Trained, options: DistillOptions) -> None:
    agreement, count = options.agreement, min(messages, options.teacher_rows)
    remedy = "Raise --teacher-rows" if count < messages else "Bring a few thousand"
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
            + (f" {teacher.missing_rows}" if teacher.missing_rows else "")
        )
