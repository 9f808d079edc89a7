"""From a classifier and unlabelled texts to a student, or to a cascade of students and the classifier."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError, require
from mpd.export.cache import locate_encoder
from mpd.files import Scratch
from mpd.inference.seen import SeenTexts
from mpd.prompts import sentence_template
from mpd.texts import Text, as_texts
from mpd.training.calibration import carry_limits, check_provable
from mpd.training.distillation import AUTO, STATIC, DistillOptions
from mpd.training.distillation.cache import cached_student
from mpd.training.distillation.frozen import fit_frozen, pick_model, usual_models
from mpd.training.distillation.pool import Answers, Pool, read_pool
from mpd.training.distillation.spans import made_texts
from mpd.training.distillation.stages import Curve, build_cascade, needs_front, with_front
from mpd.training.distillation.static import static_student
from mpd.training.distillation.student import as_student, closeness, student_reader

MADE_PER_TEXT, MAX_MADE = 4, 20_000  # augmented texts for a static student

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Distilled:
    trained: Trained
    curve: Curve | None = None  # of a cascade: agreement against speed


def distill(teacher: Trained, texts: Iterable[Any], options: DistillOptions) -> Distilled:
    """Train a student or a cascade. Its `choices` give its agreement with the teacher on the test rows.

    It keeps the teacher's limits. A threshold is proved again on the teacher's calibration rows.
    """
    require("train", "torch", "transformers", "onnx")
    source, teacher = teacher, as_teacher(teacher)
    if not options.drop_limits:
        obstacle = "the training rows proved it, and a student learns from those"
        check_provable(source, None if source.calibration else obstacle)
    if options.agreement is not None and teacher.predictor.kind == "regression":
        raise MPDError("A regression's numbers never agree exactly. Leave out --agreement to get a student.")
    for model in options.start_from if options.model in (AUTO, STATIC) else [options.model]:
        locate_encoder(str(model), options.precision, options.device)  # a bad name fails at once
    pool = read_pool(teacher, _less_calibration(as_texts(texts, teacher.predictor.pairs), source), options)
    scratch = Scratch()
    hashes = source.seen | SeenTexts.of(unlabelled=[*pool.teaching.texts, *pool.unread])
    students = [
        replace(student, scratch=scratch, hashes=hashes, text_columns=source.text_columns)
        for student in teach(teacher, pool, options, scratch.path)
    ]
    if options.agreement is None:
        trained, curve = with_front(students[0], students[1], pool) if students[1:] else students[0], None
        trained = replace(trained, choices=trained.choices | _test_figures(trained, pool))
    else:
        trained, curve = build_cascade(students, teacher, pool, options.agreement)
        if trained.next_stage:  # the first stage's own agreement would be read as the cascade's
            trained = replace(trained, choices={k: v for k, v in trained.choices.items() if k != "agreement"})
    return Distilled(
        trained if options.drop_limits else carry_limits(source, trained, options.progress), curve
    )


def as_teacher(trained: Trained) -> Trained:
    """The classifier, or a cascade's last stage, with no limits, so that it answers every text."""
    last = without_limits(trained.stages[-1])
    return replace(last, scratch=last.scratch or trained.scratch, text_columns=trained.text_columns)


def _less_calibration(texts: list[Text], teacher: Trained) -> list[Text]:
    """Remove the teacher's calibration rows, which can test a student only if it has not learnt them."""
    reserved, kept = Counter(teacher.calibration.texts if teacher.calibration else ()), []
    for text in texts:
        if reserved[text]:
            reserved[text] -= 1
        else:
            kept.append(text)
    return kept


def _test_figures(student: Trained, pool: Pool) -> dict[str, float]:
    """The worse of the student's figures on the two test sets, and both if they differ."""
    found = [closeness(student.predictor, rows) for rows in pool.tests]
    (name,) = found[0]
    traffic, new = found[0][name], found[-1][name]
    worst = {name: min(traffic, new) if name == "agreement" else max(traffic, new)}
    return worst if traffic == new else worst | {"with_repeats": traffic, "on_new_messages": new}


def teach(teacher: Trained, pool: Pool, options: DistillOptions, scratch: Path) -> list[Trained]:
    """The student that was asked for, or a static one and then a tuned one, which are to be stages."""
    if options.model not in (AUTO, STATIC):
        return [_small(teacher, str(options.model), pool, options, scratch)]
    models = list(map(str, options.start_from)) or usual_models(teacher)
    location, plain = _sentence_encoder(models, options), options.model == AUTO and options.agreement is None
    if not (location or plain):
        raise MPDError("A static student starts from a sentence model. Name one with --start-from.")
    small = _small(teacher, pick_model(teacher, models, pool, options), pool, options, scratch)
    if not location or (plain and not needs_front(small, teacher, pool)):
        return [small]
    static = _static(teacher, location, small, pool, options, scratch)
    return [static] if options.model == STATIC else [static, small]


def _small(teacher: Trained, model: str, pool: Pool, options: DistillOptions, scratch: Path) -> Trained:
    """A small transformer. It is tuned if that brings it closer to the teacher on the validation rows."""

    def train(work: Path) -> Trained:
        frozen = fit_frozen(teacher, model, pool, options)
        if options.epochs:
            from mpd.training.distillation.tuned import tune_student

            log.info("Tuning %s on %d texts.", model, len(pool.teaching))
            reader, weights = tune_student(frozen, pool.teaching, options, work)
            after = frozen.divergence_with(reader, pool.choosing)
            log.info("Divergence from the teacher: %.3f before tuning, %.3f after.", frozen.divergence, after)
            if after < frozen.divergence:
                return as_student(teacher, reader, frozen.head(), frozen.templates, pool, [weights])
            log.info("Tuning did not help, so the model stays as it was.")
        return as_student(teacher, frozen.reader, frozen.head(), frozen.templates, pool)

    built = Path(locate_encoder(model, options.precision, options.device)).name  # with revision and precision
    facts = built, options.epochs, options.seed, _cache_key(teacher, pool)
    return cached_student(facts, train, options, scratch)


def _static(
    teacher: Trained, location: str, helper: Trained, pool: Pool, options: DistillOptions, scratch: Path
) -> Trained:
    """A static student. It needs more rows than the teacher has time for, so `helper` labels more."""
    texts = [*pool.teaching.texts, *pool.unread]
    made = made_texts(texts, min(MADE_PER_TEXT * len(texts), MAX_MADE), options.seed)
    further = [*pool.unread, *made]

    def train(work: Path) -> Trained:
        log.info("Labelling %d more texts for the static student.", len(further))
        answers = Answers(further, helper.predictor.score(further, options.progress).probabilities)
        encoder = open_encoder(location, options.device, options.threads)
        source = student_reader(teacher, encoder, location, sentence_template(teacher.predictor.pairs))
        return static_student(teacher, source, pool, answers, options.threads, work / STATIC)

    facts = STATIC, Path(location).name, helper.predictor.fingerprint, further, _cache_key(teacher, pool)
    return cached_student(facts, train, options, scratch)


def _sentence_encoder(models: Sequence[str], options: DistillOptions) -> str | None:
    for model in models:
        location = locate_encoder(model, options.precision, options.device)
        if not open_encoder(location, options.device, options.threads).spec.masked:
            return location
    return None


def _cache_key(teacher: Trained, pool: Pool) -> list[Any]:
    """The cache key: everything that a student takes from the teacher and the pool, as JSON values."""
    taught, first, rows = teacher.predictor, teacher.predictor.readers[0], pool.teaching
    rows += pool.choosing + pool.checking
    return [
        [taught.classes, taught.kind, taught.windows, teacher.matrix, list(teacher.task.templates)],
        [first.encoder.spec.model, first.max_length, first.tidy, asdict(first.preparation)],
        taught.head.words and taught.head.words.spellings,
        [rows.texts, len(pool.teaching), hashlib.sha256(rows.probabilities.tobytes()).hexdigest()],
    ]
