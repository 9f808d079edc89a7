"""From rows to a tuned, exported classifier."""

from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import torch

from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import choose_precision, training_device
from mpd.encoders.source import ModelSource, find_model
from mpd.errors import require
from mpd.evaluation.metrics import evaluate
from mpd.export.encoder import check_exportable
from mpd.files import Scratch
from mpd.manifest import value_hash
from mpd.training.recipes.scaling import fit_weights
from mpd.training.settings import Settings
from mpd.training.tuning import FinetuneOptions, tunable_model
from mpd.training.tuning.loop import Schedule, exported, tune
from mpd.training.tuning.snapshots import Progress

# The logits' factor has a normal prior around 1, so that a few dev rows can't flatten them. Set by eye.
SHARPNESS_DOUBT, MIN_SHARPNESS = 0.5, 0.05


def finetune(
    train: TrainingSet,
    dev: TrainingSet | None,
    settings: Settings,
    options: FinetuneOptions,
    work: Path | None = None,
) -> Trained:
    """Given `work`, the classifier's files lie there until it is saved. So does the progress, to resume."""
    if work is None:
        scratch = Scratch()
        return replace(finetune(train, dev, settings, options, scratch.path), scratch=scratch)
    require("train", "peft")
    train.check_one_label("Fine-tuning")
    if options.method == "prompt":
        train.needed_words("Prompt-based fine-tuning")
    templates, source = train.template_sets[0], find_model(str(settings.model))
    if settings.threads:
        torch.set_num_threads(settings.threads)
    members = []
    for index, share in enumerate(
        [[template] for template in templates] if options.ensemble else [templates]
    ):
        training_set = replace(train, task=replace(train.task, templates=share))
        members.append(_tune_one(source, training_set, dev, settings, options, work / f"model-{index}"))
    trained = _averaged(members) if members[1:] else members[0]
    if options.head == "mpd":
        return _with_transport(trained, train, dev, settings.progress)
    familiar = [rows for rows in (dev, train) if rows]
    texts = [text for rows in familiar for text in rows.texts]
    predictor = with_novelty(trained.predictor, texts, np.vstack([rows.targets for rows in familiar]))
    trained = replace(trained, predictor=predictor)
    return _calibrated(trained, dev) if dev else trained


def _tune_one(
    source: ModelSource,
    train: TrainingSet,
    dev: TrainingSet | None,
    settings: Settings,
    options: FinetuneOptions,
    folder: Path,
) -> Trained:
    standard = options.method == "standard"
    checkpoint = load_checkpoint(source, pooled=standard)
    precision = choose_precision(settings.precision, settings.device, checkpoint.spec.architecture)
    check_exportable(checkpoint.spec, precision)
    checkpoint.model.to(training_device(settings.device))
    torch.manual_seed(settings.seed)
    tunable = (tunable_model.standard if standard else tunable_model.prompted)(checkpoint, train, settings)
    torch.manual_seed(settings.seed)  # building a sentence encoder may have drawn numbers
    adapted = tunable_model.choose_parameters(checkpoint.model, options.lora)

    rows = [(training_set.texts, training_set.labels) for training_set in (train, dev) if training_set]
    chosen = (
        settings.seed,
        settings.passes,
        settings.max_length,
        settings.demonstrations,
        settings.sentence_model,
        asdict(tunable.reader.preparation),
    )
    key = value_hash([source.revision, asdict(train.task), rows, asdict(options), chosen])
    progress = Progress(folder.with_suffix(".safetensors"), key)
    schedule = Schedule(options.steps_for(len(train.texts)), options.batch, options.peak_rate, settings.seed)
    tune(tunable, train.texts, train.targets, schedule, progress, dev)
    if adapted:
        adapted.merge_and_unload()

    reader, tuned = exported(tunable, precision, settings.device, settings.threads, folder)
    predictor = Predictor([reader], tunable.head(), train.classes, train.pairs)
    choices = {
        "method": options.method,
        "steps": progress.step,
        "chosen_step": progress.best_step or progress.step,
    }
    return Trained(predictor, tunable.task, "auto", settings.seed, None, choices, [tuned])


def _averaged(members: list[Trained]) -> Trained:
    """One classifier that runs every member's model, and takes the mean of their logits."""
    first, parts = members[0], [words for member in members if (words := member.predictor.head.words)]
    rows, biases = (
        np.concatenate([getattr(p, name) for p in parts]) / len(parts) for name in ("rows", "biases")
    )
    head = replace(first.predictor.head, words=Words(rows, biases, parts[0].classes, parts[0].spellings))
    return replace(
        first,
        predictor=replace(
            first.predictor, readers=[member.predictor.readers[0] for member in members], head=head
        ),
        task=replace(first.task, templates=[member.task.templates[0] for member in members]),
        choices=first.choices | {"chosen_step": [member.choices["chosen_step"] for member in members]},
        checkpoints=[member.checkpoints[0] for member in members],
    )


def _calibrated(trained: Trained, dev: TrainingSet) -> Trained:
    """A tuned model is too sure of itself. The temperature comes from dev, through the exported encoder."""
    predictor, head = trained.predictor, trained.predictor.head
    scores = predictor.score(dev.texts)
    logits = scores.fused[..., None].astype(np.float64) / head.temperature
    (sharpness,) = fit_weights(logits, dev.targets, head.kind, np.ones(1), np.array([SHARPNESS_DOUBT]))
    head = replace(head, temperature=head.temperature / max(float(sharpness), MIN_SHARPNESS))
    name = "pearson" if dev.task.regression else "accuracy"
    facts = {f"dev_{name}": round(evaluate(dev.labels or [], scores)[name], 4)}
    return replace(trained, predictor=replace(predictor, head=head), choices=trained.choices | facts)


def _with_transport(trained: Trained, train: TrainingSet, dev: TrainingSet | None, progress: bool) -> Trained:
    """The automatic recipe's head. Dev rows count too: the model knows the training rows by heart."""
    trainer = HeadTrainer.of(replace(trained, examples=NO_ROWS))
    for training_set in filter(None, (train, dev)):
        trainer = trainer.with_rows(training_set.texts, training_set.labels or [], progress)
    refitted = trainer.trained(trainer.fit())
    return replace(refitted, choices=trained.choices | refitted.choices, checkpoints=trained.checkpoints)
