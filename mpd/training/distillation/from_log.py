"""From a log of an LLM's answers to local stages that answer what they are sure of, and hand on the rest.

Every logged answer was paid for, so each both teaches and tests: a head on a frozen model is cheap enough to
cross-validate, and the thresholds are set on predictions that were made without the row.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.evaluation.bounds import allowed_misses, trials_needed
from mpd.evaluation.copies import copy_groups
from mpd.evaluation.timing import seconds_per_text
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.network.limits import call_limit
from mpd.prompts.rarity import flattened
from mpd.prompts.readability import training_scripts
from mpd.tables.logs import RANDOM_SAMPLE, Log
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.label_words import names_as_texts
from mpd.tasks.labels import as_classes
from mpd.tasks.task import Task
from mpd.texts import Text
from mpd.training.distillation import AUTO, STATIC, DistillOptions
from mpd.training.distillation.answers import FAILED, REFUSED, UNKNOWN, read_answers
from mpd.training.distillation.cascade import Trials, answering_stage, thresholds_within
from mpd.training.distillation.cross_validation import FOLDS, Folds, Validated, cross_validate
from mpd.training.distillation.frozen import MIN_GAIN, FrozenStudent, frozen_vectors, open_frozen
from mpd.training.distillation.savings import Savings, write_page
from mpd.training.distillation.stages import Distilled
from mpd.training.distillation.student import fit_rarity, stage_name, with_novelty
from mpd.training.distillation.teacher import TIMED_SECONDS, TeacherHints
from mpd.training.llm import llm_stage
from mpd.training.readability import language_of
from mpd.training.settings import (
    MULTILINGUAL_SENTENCE_MODEL,
    SENTENCE_MODEL,
    SMALL_SENTENCE_MODEL,
    default_model,
)

MIN_ROWS = 50  # different texts with a class
PICKING_ROWS, PICKING_SHOTS = 600, 8  # on which a larger model is tried: this many, or this many a class
FEW_CALLS = 0.05  # if less than this share of the texts is handed on, no larger model is tried
FEW_ANSWERS = 0.1
MIN_EVIDENCE = 3.0  # standard errors by which refused texts must stand out, to be a kind of text
USUAL_PROMISES = 0.9, 0.95, 0.98, 0.99  # whose savings are shown beside those of the one that was asked for
TIMED_TEXTS = 1024

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class LoggedRows:
    """The rows of a log whose calls did not fail. To a student, they stand for the teacher."""

    rows: Dataset  # whose probabilities are 1 for the LLM's class, or flat if it gave none
    answers: np.ndarray  # [N]: the class, REFUSED or UNKNOWN
    folds: Folds
    space: LabelSpace
    pairs: bool
    hints: TeacherHints
    truth: np.ndarray  # [N]: the true class, or -1

    @classmethod
    def of(
        cls, texts: list[Text], answers: np.ndarray, folds: Folds, space: LabelSpace, hints: TeacherHints
    ) -> "LoggedRows":
        targets = (answers[:, None] == np.arange(len(space.classes))).astype(np.float32)
        targets[answers < 0] = 1 / len(space.classes)  # which teaches a student to hand such texts on
        rows = Dataset(texts, probabilities=targets, space=space)
        return cls(rows, answers, folds, space, rows.pairs, hints, np.full(len(texts), -1))


@dataclass(frozen=True)
class Candidate:
    """A student that was fitted on the whole log, with what it made of each row while that was left out."""

    student: FrozenStudent
    guesses: np.ndarray  # [N]
    margins: np.ndarray  # [N], as `Scores.cascade_margin`


def distill_log(
    logged: Log,
    options: DistillOptions,
    classes: Sequence[Any] = (),
    descriptions: Mapping[Any, str] | None = None,
) -> Distilled:
    """Local stages that agree with the LLM on `options.agreement` of all texts, and what they save.

    With `options.llm`, that LLM is the last stage. Otherwise the texts that it must answer get no label.
    """
    if options.model == STATIC:
        raise MPDError("From a log, --model names a transformer, such as all-mpnet-base-v2, and not static.")
    known, llm = logged_rows(logged, classes, options), None
    described = dict(
        zip(known.space.match(list(descriptions or ())), (descriptions or {}).values(), strict=True)
    )
    if unknown := [label for label in described if label not in known.space.classes]:
        log.warning("The log has no class %r, so its description is not used.", unknown[0])
        described = {label: text for label, text in described.items() if label not in unknown}
    if options.api and options.llm:
        answered = zip(known.rows.texts, known.answers.tolist(), strict=True)
        shown = {text: known.space.classes[index] for text, index in answered if index >= 0}
        examples = Dataset(list(shown), list(shown.values()))
        with call_limit(options.max_calls):
            llm = llm_stage(options.api, options.llm, known.space, examples, described, known.pairs)
    distilled = learn_log(known, options, described, llm)
    return replace(distilled, model=replace(distilled.model, text_columns=logged.text_columns))


def learn_log(
    known: LoggedRows, options: DistillOptions, descriptions: Mapping[Any, str], llm: Stage | None
) -> Distilled:
    """Fit the local stages, set their thresholds, and put `llm` after them if there is one."""
    candidates, agreement = _candidates(known, options, descriptions), options.agreement
    thresholds, savings = prove(candidates, known, agreement)
    others = {*USUAL_PROMISES, agreement} if agreement else ()
    provable = [one for one in others if trials_needed(one) <= savings.tests[-1].sum()]

    held_out = known.folds.fold == 0  # sets the limit on rarity
    texts = [
        known.rows.take(np.flatnonzero(rows)).texts for rows in (known.folds.training(held_out), held_out)
    ]
    stages = []
    for candidate, threshold in zip(candidates, thresholds, strict=True):
        student = candidate.student
        rarity = fit_rarity(student.reader, *texts)
        stage = with_novelty(
            known, student.reader, student.head, known.rows, rarity, student.templates, cached=True
        )
        stages.append(replace(stage, min_margin=threshold if agreement else None, seed=options.seed))
    timed = list(dict.fromkeys(known.rows.texts))[:TIMED_TEXTS]
    savings = replace(
        savings,
        costs=[seconds_per_text(stage, timed, TIMED_SECONDS) for stage in stages],
        alternatives={one: prove(candidates, known, one)[1].local_share for one in provable},
    )
    choices = {"teacher": known.hints.name, "taught_rows": len(known.rows), **_summary(savings)}
    stages[0] = replace(stages[0], choices=choices)
    if savings.local_share < FEW_ANSWERS:
        log.warning("Hardly any text can be answered locally. Bring more answers, or ask for less agreement.")
    if options.report:
        write_page(savings, Path(options.report))
    model = Model([*stages, *filter(None, [llm])], hashes=SeenTexts.of(unlabelled=known.rows.texts))
    return Distilled(model, savings=savings)


def logged_rows(logged: Log, classes: Sequence[Any], options: DistillOptions) -> LoggedRows:
    """Find the classes, say what was made of the answers, and deal the rows into folds."""
    found = read_answers(logged.answers, classes)
    _describe(logged, found.indices, found.classes)
    kept, space = np.flatnonzero(found.indices != FAILED), LabelSpace(found.classes)
    # Where the user names the classes, any other label is as good as a refusal.
    answers = np.where(found.indices == UNKNOWN, REFUSED if classes else UNKNOWN, found.indices)[kept]
    texts = [logged.texts[row] for row in kept.tolist()]
    fair = np.array(logged.random_sample or [True] * len(logged.texts))[kept]
    folds = Folds.of(copy_groups(texts), fair, options.seed)
    _check_size(int((folds.new & (answers >= 0)).sum()), options.agreement, bool(fair.all()))
    hints = TeacherHints(
        options.llm or "a log",
        scripts=training_scripts(texts).tolist(),
        multilingual=options.model == AUTO and not options.start_from and language_of(texts) != "en",
    )
    return replace(LoggedRows.of(texts, answers, folds, space, hints), truth=_truth(logged, space)[kept])


def prove(
    candidates: Sequence[Candidate], known: LoggedRows, agreement: float | None
) -> tuple[Sequence[float], Savings]:
    """The stages' thresholds, and how they did. With no `agreement`, the first stage answers every text."""
    guesses, margins = (
        np.array([one.guesses for one in candidates]),
        np.array([c.margins for c in candidates]),
    )
    tested = known.folds.fold >= 0
    refused = tested & (known.answers == REFUSED)
    if not _stand_out(margins[-1], refused, tested):
        tested &= ~refused
    tests = [tested, tested & known.folds.new]
    thresholds: Sequence[float] = [-1.0]
    if agreement:
        trials = [Trials(margins[:, rows], (guesses != known.answers)[:, rows]) for rows in tests]
        thresholds = thresholds_within(trials, [allowed_misses(int(rows.sum()), agreement) for rows in tests])
    return thresholds, Savings(
        classes=known.space.classes,
        stages=[stage_name(one.student.reader) for one in candidates],
        costs=(),
        promised=agreement,
        teacher=known.answers,
        guesses=list(guesses),
        stage=answering_stage(margins, thresholds),
        tests=tests,
        truth=known.truth,
        cross_validated=True,
    )


def _candidates(
    known: LoggedRows, options: DistillOptions, descriptions: Mapping[Any, str]
) -> list[Candidate]:
    """A small model, and after it a larger one if that is clearly closer to the LLM."""

    def validate(student: FrozenStudent, rows: np.ndarray) -> Validated:
        some = known.rows.take(rows)
        vectors = frozen_vectors(student, some.texts, options.progress)
        names = name_vectors(student, known, descriptions)
        return cross_validate(vectors, some.probabilities, names, known.folds.take(rows))

    def candidate(student: FrozenStudent) -> Candidate:
        log.info("Learning from the log with %s.", student.model)
        found = validate(student, np.arange(len(known.rows)))
        margins = np.where(strange_rows(student, known), -1, known.space.margin(found.probabilities))
        fitted = replace(student, weights=found.weights, biases=found.biases)
        return Candidate(fitted, known.space.decide(found.probabilities), margins)

    first, *larger = log_models(known.hints, options)
    chosen, agreement = [candidate(open_frozen(known, first, options))], options.agreement
    order = np.random.default_rng(options.seed).permutation(np.flatnonzero(known.folds.new))
    sample = order[: max(PICKING_ROWS, PICKING_SHOTS * len(known.space.classes))]
    for model in larger:
        savings = prove(chosen, known, agreement)[1]
        if 1 - (savings.local_share if agreement else savings.agreement) < FEW_CALLS:
            break
        best, rival = chosen[-1].student, open_frozen(known, model, options)
        old, new = validate(best, sample).loss, validate(rival, sample).loss
        log.debug("Validation loss: %.3f with %s, and %.3f with %s.", old, best.model, new, model)
        if new < (1 - MIN_GAIN) * old:
            chosen = [chosen[0], candidate(rival)] if agreement else [candidate(rival)]
    return chosen


def strange_rows(student: FrozenStudent, known: LoggedRows) -> np.ndarray:
    """`[N]`: the rows that a stage hands on whatever its margin, had it been fitted without them."""
    reader, texts = student.reader, np.fromiter(known.rows.texts, object)
    strange = reader.unreadable(known.rows.texts, known.hints.scripts)
    for fold in range(FOLDS):
        if (rows := known.folds.fold == fold).any():
            rarity = fit_rarity(reader, list(texts[known.folds.training(rows)]), list(texts[rows]))
            strange[rows] |= rarity.excess(*flattened(reader.prompts(list(texts[rows]))[0][0])) > 0
    return strange


def log_models(hints: TeacherHints, options: DistillOptions) -> list[str]:
    """The models to try, the fastest first."""
    if options.model != AUTO:
        return [str(options.model)]
    usual = [MULTILINGUAL_SENTENCE_MODEL] if hints.multilingual else [SMALL_SENTENCE_MODEL, SENTENCE_MODEL]
    return list(map(str, options.start_from)) or list(map(default_model, usual))


def name_vectors(student: FrozenStudent, known: LoggedRows, descriptions: Mapping[Any, str]) -> np.ndarray:
    """`[C, H]`: a sentence model's vector for each class's name and description, or zeros."""
    classes, vectors = known.space.classes, np.zeros_like(student.weights)
    parts = zip(names_as_texts(Task(), classes), map(descriptions.get, classes), strict=True)
    texts = {index: text for index, both in enumerate(parts) if (text := ": ".join(filter(None, both)))}
    if texts and not (known.pairs or student.templates):
        vectors[list(texts)] = Embedder([student.reader]).cached().embed(list(texts.values()))["pooled"]
    return vectors


def _stand_out(margins: np.ndarray, refused: np.ndarray, tested: np.ndarray) -> bool:
    """Whether the student can tell the refused texts from the others, by a rank-sum test on its margins.

    If it can, the LLM refuses a kind of text, and to answer one is to disagree. Refusals that fall at random
    are failed calls, and leaving them out keeps the sample fair.
    """
    ordered, own = np.sort(margins[tested]), margins[refused]
    ranks = (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(ordered))
    return bool((0.5 - ranks).sum() > MIN_EVIDENCE * np.sqrt(len(own) * (1 - len(own) / len(ordered)) / 12))


def _truth(logged: Log, space: LabelSpace) -> np.ndarray:
    """`[N]`: each row's true class, or -1. A label that is none of the classes is one past the last."""
    truth = np.full(len(logged.texts), -1)
    given = {row: one for row, one in enumerate(logged.labels) if isinstance(one, str | int | float)}
    given = {row: one for row, one in given.items() if one == one and str(one).strip()}
    index = {label: place for place, label in enumerate(space.classes)}
    found = [index.get(label, len(index)) for label in as_classes(list(given.values()), space.classes)]
    if 2 * found.count(len(index)) > len(found):
        log.warning("Most of the true labels are none of the LLM's classes, so no accuracy is measured.")
    else:
        truth[list(given)] = found
    return truth


def _describe(logged: Log, indices: np.ndarray, classes: Sequence[Any]) -> None:
    shown = ", ".join(map(str, classes[:8])) + ", ..." * (len(classes) > 8)
    log.info("%s", f"The answers have {len(classes):,} classes: {shown}.")
    for kind, what in (
        (FAILED, "are empty or errors, and are left out"),
        (REFUSED, "name no single class"),
        (UNKNOWN, "give a label that is too rare to learn, or is not among the classes"),
    ):
        if len(rows := np.flatnonzero(indices == kind)):
            log.warning("Answers that %s: %d, such as %.100r.", what, len(rows), logged.answers[rows[0]])


def _check_size(rows: int, agreement: float | None, all_fair: bool) -> None:
    if rows < (needed := max(MIN_ROWS, trials_needed(agreement) if agreement else 0)):
        marked = "" if all_fair else f" and are marked as a {RANDOM_SAMPLE}"
        aim = f"promise an agreement of {agreement:g}" if agreement else "teach a student"
        raise MPDError(
            f"Only {rows:,} texts of the log have a class{marked}, not counting repeats and near copies. To "
            f"{aim} takes {needed:,} at the very least, and a few thousand do far better."
        )


def _summary(savings: Savings) -> dict[str, float]:
    measured = {"held_out_rows": savings.rows}
    if savings.promised is None:
        return measured | {"agreement": round(savings.agreement, 4)}
    return measured | {
        "promised_agreement": float(savings.promised),
        "cascade_agreement": round(savings.agreement, 4),
        "local_share": round(savings.local_share, 4),
    }
