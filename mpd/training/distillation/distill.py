"""From a teacher and unlabelled texts to a student, or to a cascade of students and the teacher."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mpd.dataset import Dataset
from mpd.errors import MPDError, require
from mpd.files import Scratch
from mpd.inference.embedder import BLOCK
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.texts import Text, as_texts
from mpd.training.calibration import carry_limits, check_provable
from mpd.training.distillation import AUTO, STATIC, DistillOptions
from mpd.training.distillation.cache import cached_student
from mpd.training.distillation.from_llm import distill_llm
from mpd.training.distillation.frozen import FrozenStudent, candidate_models, fit_frozen, pick_model
from mpd.training.distillation.pool import Splits, label_pool
from mpd.training.distillation.rounds import read_in_rounds
from mpd.training.distillation.savings import write_page
from mpd.training.distillation.stages import Distilled, build_cascade, needs_static_stage, static_then_small
from mpd.training.distillation.student import fidelity, fit_to_teacher, student_reader, student_stage
from mpd.training.distillation.teacher import ModelTeacher, Teacher, narrowed, paid_stage

AUGMENTED_PER_TEXT, MAX_AUGMENTED = 4, 20_000
AUGMENTATION_THRESHOLD = 0.12  # the disagreement before tuning above which augmented texts pay

log = logging.getLogger("mpd")


def distill(teacher: Model | Teacher, texts: Iterable[Any], options: DistillOptions) -> Distilled:
    """Train a student or a cascade. Its first stage's `choices` give its agreement on the test rows.

    It keeps a `Model`'s limits. A threshold is proved again on that model's calibration rows.
    """
    if options.llm:
        raise MPDError("--api and --llm are for a log. To ask an LLM, distil the folder of mpd train --llm.")
    if not isinstance(teacher, Model):
        return _distill(teacher, as_texts(texts, teacher.pairs), options)
    if teacher.hands_on and not options.drop_limits:
        raise MPDError(
            "This classifier leaves some texts to an LLM, and a student of it would answer them all. Distil "
            "the log again, or add --drop-limits to give up the promise."
        )
    if not options.drop_limits:
        obstacle = "the training rows proved it, and a student learns from those"
        check_provable(teacher, None if teacher.calibration else obstacle)
    teacher.limit_calls(options.max_calls)
    pool = _without(as_texts(texts, teacher.pairs), teacher.calibration.texts)  # those must stay unseen
    distilled = _distill(narrowed(ModelTeacher(teacher, options.progress, pool), pool), pool, options)
    hashes = teacher.seen | distilled.model.hashes
    model = replace(distilled.model, hashes=hashes, text_columns=teacher.text_columns, matrix=teacher.matrix)
    model = model if options.drop_limits else carry_limits(teacher, model, options.progress)
    return replace(distilled, model=model)


def _within_install(options: DistillOptions) -> DistillOptions:
    """Only tuning needs torch. A static student can do without it, as it isn't the tuned model itself."""
    try:
        if options.epochs:
            require("train", "torch", "transformers")
    except MPDError as error:
        if options.model != STATIC:
            raise MPDError(
                f"{error} Without them, use --model static, or --epochs 0 to tune nothing."
            ) from None
        log.warning("Without the 'train' extra no model is tuned for the student, as with --epochs 0.")
        return replace(options, epochs=0)
    return options


def _distill(teacher: Teacher, texts: list[Text], options: DistillOptions) -> Distilled:
    if options.agreement is not None and teacher.space.kind == "regression":
        raise MPDError("A regression's numbers never agree exactly. Leave out --agreement to get a student.")
    if options.report and (options.agreement is None or teacher.space.kind != "single"):
        raise MPDError("--report shows what a cascade saves. It needs --agreement, and one class a text.")
    if options.agreement is not None and not teacher.hints.model:
        raise MPDError(
            "A cascade ends with its teacher, and this teacher can't be saved in a classifier. Leave out "
            "--agreement to get a student."
        )
    is_llm = teacher.hints.model and teacher.hints.model.first.recipe == LLM
    if is_llm and options.agreement and teacher.space.kind == "single" and options.model != STATIC:
        return distill_llm(teacher, texts, options)
    options = _within_install(options)
    for name in options.start_from if options.model in (AUTO, STATIC) else [options.model]:
        options.runtime.locate(str(name))  # so that a bad name fails before the slow part
    splits, scratch = label_pool(teacher, texts, options), Scratch()
    trained = train_students(teacher, splits, options, scratch.path)
    students = [replace(student, scratch=scratch, seed=options.seed) for student in trained]
    if options.agreement is None:
        model = static_then_small(students[0], students[1], splits) if students[1:] else Model(students)
        curve, savings, choices = None, None, model.first.choices | held_out_metrics(model, splits)
    else:
        model, curve, savings = build_cascade(students, teacher, splits, options.agreement)
        choices = model.first.choices | curve.summary()
    if savings and options.report:
        write_page(savings, Path(options.report))
    stages = [replace(model.first, choices=choices), *model.stages[1:]]
    return Distilled(Model(stages, hashes=SeenTexts.of(unlabelled=splits.train_texts)), curve, savings)


def train_students(teacher: Teacher, splits: Splits, options: DistillOptions, scratch: Path) -> list[Stage]:
    """The student that was asked for, or else a static and a small one, which are to be stages."""
    is_cheap = teacher.hints.model and not (teacher.hints.large or paid_stage(teacher))
    labeller = teacher if is_cheap else None
    if options.model not in (AUTO, STATIC):
        splits = read_in_rounds(teacher, str(options.model), splits, options)
        return [small_student(teacher, str(options.model), splits, options, scratch, labeller).first]
    models = list(map(str, options.start_from)) or candidate_models(teacher.hints)
    source = next((model for model in models if not options.runtime.open(model)[0].spec.masked), None)
    optional = options.model == AUTO and options.agreement is None  # the static student, that is
    if not (source or optional):
        raise MPDError("A static student starts from a sentence model. Name one with --start-from.")
    picked = pick_model(teacher, models, splits, options)
    splits = read_in_rounds(teacher, picked, splits, options)
    small = small_student(teacher, picked, splits, options, scratch, labeller)
    if not source or (optional and not needs_static_stage(small.first, teacher, splits)):
        return [small.first]
    static = static_student(teacher, source, small, splits, options, scratch)
    return [static.first] if options.model == STATIC else [static.first, small.first]


def small_student(
    teacher: Teacher,
    model: str,
    splits: Splits,
    options: DistillOptions,
    scratch: Path,
    labeller: Teacher | None = None,
) -> Model:
    """A small transformer. It is tuned if that brings it closer to the teacher on the validation rows.

    If it often disagrees with the teacher, it also learns `labeller`'s answers for augmented texts.
    """

    def train(work: Path) -> Stage:
        frozen = fit_frozen(teacher, model, splits, options)
        if options.epochs:
            from mpd.training.distillation.tuned import tune_student

            rows, epochs = splits.train, options.epochs
            if labeller and _needs_augmentation(frozen, splits) and (extra := _augmented(splits, options)):
                log.info("Labelling %d more texts for %s.", len(extra), model)
                rows = rows.concat(Dataset(extra, probabilities=labeller.answer(extra)))
                epochs = math.ceil(epochs / 2)  # they repeat the words of the rows many times
            log.info("Tuning %s on %d texts.", model, len(rows))
            reader, weights = tune_student(frozen, rows, replace(options, epochs=epochs), work)
            before, after = frozen.divergence(splits.validation), frozen.divergence(splits.validation, reader)
            log.debug("KL divergence from the teacher: %.3f before tuning, %.3f after.", before, after)
            if after < before:
                tuned = student_stage(teacher, reader, frozen.head, splits, frozen.templates)
                return replace(tuned, checkpoints=[weights])
            log.info("Tuning did not help, so the model stays as it was.")
        return student_stage(teacher, frozen.reader, frozen.head, splits, frozen.templates)

    built = Path(options.runtime.locate(model)).name  # which includes the revision and precision
    key = built, options.epochs, options.seed, _cache_key(teacher, splits), labeller is not None
    return cached_student(key, train, options, scratch)


def pruned_student(
    teacher: Teacher, model: str, small: Model, splits: Splits, options: DistillOptions, scratch: Path
) -> Model:
    """`small`, a tuned `model`, pruned and tuned again. Pruning before any tuning loses more."""
    from mpd.training.distillation.tuned import tune_student

    def train(work: Path) -> Stage:
        frozen = fit_frozen(teacher, model, splits, options)
        log.info("Pruning %s, and tuning it again.", model)
        start = str(next(iter(small.first.checkpoints), model))  # it has none if tuning did not help
        reader, weights = tune_student(frozen, splits.train, options, work, start)
        stage = student_stage(teacher, reader, frozen.head, splits, frozen.templates)
        return replace(stage, checkpoints=[weights])

    key = "pruned", small.fingerprint, options.epochs, options.seed, _cache_key(teacher, splits)
    return cached_student(key, train, options, scratch)


def static_student(
    teacher: Teacher, source: str, labeller: Model, splits: Splits, options: DistillOptions, scratch: Path
) -> Model:
    """A static student. It needs more rows than the teacher has time for, so `labeller` labels the rest."""
    from mpd.static.export import export_static  # it imports onnx
    from mpd.static.fitting import BagOfTokens, StaticFeatures

    extra = [*splits.unread, *_augmented(splits, options)]
    encoder, location = options.runtime.open(source)
    reader = student_reader(teacher, encoder, location)

    def bags(texts: list[Text]) -> BagOfTokens:
        blocks = (reader.prompts(texts[start : start + BLOCK])[0][0] for start in range(0, len(texts), BLOCK))
        return BagOfTokens.of(blocks, encoder.tokenizer.get_vocab_size())

    def train(work: Path) -> Stage:
        log.info("Labelling %d more texts for the static student.", len(extra))
        pseudo_labels = labeller.score(extra, options.progress).probabilities
        rows = splits.train.concat(Dataset(extra, probabilities=pseudo_labels))
        features = StaticFeatures.fit(counts := bags(rows.texts), encoder, len(teacher.space.classes))
        blocks = features.blocks(counts), features.blocks(bags(splits.validation.texts))
        weights = fit_to_teacher(rows, splits.validation, blocks)
        table, head = features.student(blocks[0], weights, teacher.space)
        export_static(table, encoder, work / STATIC)
        static = replace(options.runtime, device="cpu", precision="auto").open(str(work / STATIC))
        return student_stage(teacher, student_reader(teacher, *static), head, splits)

    key = STATIC, Path(location).name, labeller.fingerprint, extra, _cache_key(teacher, splits)
    return cached_student(key, train, options, scratch)


def _augmented(splits: Splits, options: DistillOptions) -> list[Text]:
    from mpd.static.fitting import augmented_texts  # it imports onnx

    count = min(AUGMENTED_PER_TEXT * len(splits.train_texts), MAX_AUGMENTED)
    return [*augmented_texts(splits.train_texts, count, options.seed)]


def _needs_augmentation(student: FrozenStudent, splits: Splits) -> bool:
    rows = splits.validation
    if rows.space.kind == "regression":  # whose numbers always differ
        return False
    return student.disagreement(rows.texts, rows.probabilities) > AUGMENTATION_THRESHOLD


def _without(texts: list[Text], reserved: Sequence[Text]) -> list[Text]:
    """The texts, less one occurrence for each occurrence in `reserved`."""
    remaining, kept = Counter(reserved), []
    for text in texts:
        if remaining[text]:
            remaining[text] -= 1
        else:
            kept.append(text)
    return kept


def held_out_metrics(student: Model, splits: Splits) -> dict[str, float]:
    """The worse of the student's metrics on the two test sets, and both if they differ."""
    found = [fidelity(student, rows) for rows in splits.tests]
    (name,) = found[0]
    traffic, new = found[0][name], found[-1][name]
    worst = {
        "held_out_rows": len(splits.test),
        name: min(traffic, new) if name == "agreement" else max(traffic, new),
    }
    return worst if traffic == new else worst | {"with_repeats": traffic, "on_new_messages": new}


def _cache_key(teacher: Teacher, splits: Splits) -> list[Any]:
    """Everything that a student takes from the teacher and the pool, as JSON values."""
    rows = splits.train.concat(splits.validation)
    return [
        [teacher.space.kind, asdict(teacher.space), asdict(replace(teacher.hints, model=None))],
        [
            rows.texts,
            len(splits.train),
            splits.unread,
            hashlib.sha256(rows.probabilities.tobytes()).hexdigest(),
        ],
    ]
