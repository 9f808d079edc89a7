"""From labelled rows to a fine-tuned classifier, or to the frozen one if tuning does not help."""

import logging
import math
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import torch

from mpd.dataset import Dataset
from mpd.encoders import EncoderSpec
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import training_device
from mpd.encoders.source import ModelSource, find_model
from mpd.errors import MPDError, require
from mpd.files import Scratch
from mpd.head import Head
from mpd.inference.model import Model
from mpd.inference.novelty import fit_novelty
from mpd.inference.seen import SeenTexts, text_hashes
from mpd.inference.stage import Stage
from mpd.manifest import value_hash
from mpd.tasks.task import Task
from mpd.training.calibration import with_confusion
from mpd.training.readability import readable_rows
from mpd.training.recipes.scaling import fit_weights
from mpd.training.rows import require_one_label, required_words
from mpd.training.selection import ModelSelection
from mpd.training.settings import Settings
from mpd.training.trainer import Trainer
from mpd.training.tuning import FinetuneOptions, tunable_model
from mpd.training.tuning.loop import Schedule, exported, main_metric, tune
from mpd.training.tuning.snapshots import Progress

# Without dev rows, so many training rows are held out, within these shares of them. Where rows are many,
# tuning may gain only a point, which a few hundred rows can't show.
HELD_OUT, HELD_OUT_SHARES = 500, (0.1, 0.25)
NEGLIGIBLE_SHARE = 0.125  # if more of the rows were held out, the model is tuned again with them

MIN_STEPS, EPOCHS, BATCH, RATE, LORA_RATE = 100, 3, 8, 2e-5, 3e-4
# For a sentence model. Its batch grows with the rows, and its rate with the root of the batch.
MAX_BATCH, STEPS_PER_EPOCH, WARM_UP = 32, 50, 0.1
SENTENCE_RATE, SENTENCE_WIDTH = 1.4e-4, 384  # at MAX_BATCH; a wider model gets a lower rate
# The frozen head already fits most training rows. Softer logits and targets let every row give a gradient.
START_TEMPERATURE, LABEL_SMOOTHING = 2.0, 0.1

# The inverse temperature has a normal prior around 1, so that a few rows can't flatten the probabilities.
SCALE_STD, MIN_SCALE = 0.5, 0.05

log = logging.getLogger("mpd")


def finetune(
    task: Task,
    train: Dataset,
    dev: Dataset | None,
    settings: Settings,
    options: FinetuneOptions,
    work: Path | None = None,
) -> Model:
    """Fit the frozen classifier, tune its model, and return whichever is better on validation rows.

    The tuned model's files stay in `work` until it is saved. So does the progress, which a new run resumes.
    """
    if work is None:
        scratch = Scratch()
        model = finetune(task, train, dev, settings, options, scratch.path)
        return model.map_stages(lambda stage: replace(stage, scratch=scratch))
    require("train", "peft")
    require_one_label(train, "Fine-tuning")
    if settings.threads:
        torch.set_num_threads(settings.threads)
    if options.method != "auto" or options.ensemble:  # these rule out a change to a sentence model
        settings = replace(settings, model=str(settings.model))
    named = None if settings.model_is_default else find_model(str(settings.model))
    frozen = ModelSelection(train, [], {}, replace(settings, task=task), task).choose()
    main = replace(frozen.embedder, readers=frozen.embedder.readers[:1])
    if (readable := readable_rows(main, frozen.examples)) is not frozen.examples:
        frozen = replace(frozen, examples=readable)
    dev = readable_rows(main, dev or Dataset(space=train.space))
    options = replace(options, method=_method(frozen, options))

    tuner = _Tuner(named or find_model(main.first.encoder.spec.model), settings, options, work)
    stage = tuner.best_stage(frozen, dev)
    model = Model([stage], hashes=SeenTexts.of([*frozen.examples.texts, *dev.texts]))
    return model if stage.checkpoints else with_confusion(model)


def hold_out(rows: Dataset, seed: int) -> np.ndarray:
    """`[N]`: a stratified sample for validation. Copies of a text stay together, and no class is emptied."""
    rng, hashes = np.random.default_rng(seed), text_hashes(rows.texts)
    distinct = rng.permutation(np.unique(hashes, return_index=True)[1])
    classes = rows.targets.argmax(axis=1)
    distinct = distinct[np.argsort(classes[distinct], kind="stable")]
    spare = distinct[np.diff(classes[distinct], prepend=-1) == 0]  # all but the first of each class
    count = min(len(spare), math.ceil(np.clip(HELD_OUT, *np.multiply(HELD_OUT_SHARES, len(distinct)))))
    return np.isin(hashes, hashes[spare[np.arange(count) * len(spare) // max(count, 1)]])


def choose_schedule(spec: EncoderSpec, rows: int, options: FinetuneOptions, seed: int) -> Schedule:
    """The schedule for tuning a model on so many rows. What the user chose is kept."""
    batch, rate, warm_up = options.batch or BATCH, RATE, 0.0
    if not spec.masked:
        batch = options.batch or min(max(rows // STEPS_PER_EPOCH, BATCH), MAX_BATCH)
        warm_up = WARM_UP
        rate = SENTENCE_RATE * math.sqrt(batch / MAX_BATCH) * min(1, SENTENCE_WIDTH / spec.width)
    steps = options.steps or max(MIN_STEPS, math.ceil(EPOCHS * rows / batch))
    rate = options.rate or (LORA_RATE if options.lora else rate)
    return Schedule(steps, batch, rate, seed, warm_up, dropout=spec.masked)


def _method(frozen: Trainer, options: FinetuneOptions) -> str:
    """The method for the frozen classifier's main model. One that can't work with it is refused."""
    spec = frozen.embedder.first.encoder.spec
    if not spec.masked and (options.method == "prompt" or options.ensemble):
        flag = "--ensemble" if options.ensemble else "--method prompt"
        raise MPDError(f"{spec.model} has no LM head, so it takes no prompts. Leave out {flag}.")
    if not spec.masked or options.method == "standard":
        return "standard"
    required_words(frozen.task, frozen.examples, "Prompt-based fine-tuning")
    return "prompt"


@dataclass(frozen=True)
class _Tuner:
    """One run of fine-tuning, whose method has been chosen."""

    source: ModelSource
    settings: Settings
    options: FinetuneOptions
    work: Path

    def best_stage(self, frozen: Trainer, dev: Dataset) -> Stage:
        """The tuned classifier, unless the frozen one is better on the dev rows or on held-out rows."""
        rows, keep_tuned = frozen.examples, self.options.keep_tuned
        is_held = np.zeros(len(rows), bool) if dev or keep_tuned else hold_out(rows, frozen.seed)
        trial = replace(frozen, examples=rows.take(np.flatnonzero(~is_held))) if is_held.any() else frozen
        tuned = self._tune(trial, dev, "model")
        if not (validation := dev or rows.take(np.flatnonzero(is_held))):
            if not keep_tuned:
                log.warning("With no row to spare, tuning can't be compared with not tuning. Pass --dev.")
            return self._finish(tuned, rows)

        scores = tuned.score(validation.texts)
        name, tuned_value = main_metric(validation, scores)
        _, frozen_value = main_metric(validation, trial.stage().score(validation.texts))
        where = f"{len(validation):,} {'dev' if dev else 'held-out training'} rows"
        report = f"{name.title()} on {where}: {tuned_value:.3f} tuned, {frozen_value:.3f} frozen."
        if tuned_value < frozen_value and not keep_tuned:
            log.warning("%s Tuning did not help, so the model stays frozen (see --keep-tuned).", report)
            stage = (frozen.with_rows(dev, self.settings.progress) if dev else frozen).stage()
            return replace(stage, choices={"method": "frozen"} | stage.choices)
        log.info("%s", report)
        if is_held.mean() > NEGLIGIBLE_SHARE:
            log.info("Tuning again, with the held-out rows too.")
            tuned = self._tune(frozen, dev, "final")
        metrics = {f"{'dev' if dev else 'held_out'}_{name}": tuned_value, f"frozen_{name}": frozen_value}
        choices = tuned.choices | {key: round(value, 4) for key, value in metrics.items()}
        head = replace(tuned.head, temperature=_temperature(scores.fused, validation))
        return self._finish(replace(tuned, head=head, choices=choices), rows.concat(dev))

    def _finish(self, tuned: Stage, rows: Dataset) -> Stage:
        """Fit the novelty to the rows, and with `--head mpd` the automatic recipe's head too."""
        if self.options.head != "mpd":
            return replace(tuned, novelty=fit_novelty(tuned.embedder, rows.texts, rows.targets))
        trainer = Trainer(tuned.embedder, tuned.task, Dataset(space=rows.space), seed=tuned.seed)
        stage = trainer.with_rows(replace(rows, features={}), self.settings.progress).refitted(tuned)
        # The model has memorised the training rows, so the head's cross-validation overstates its accuracy.
        return replace(stage, choices=tuned.choices | stage.choices, validation=Dataset())

    def _tune(self, frozen: Trainer, dev: Dataset, name: str) -> Stage:
        """Tune on the frozen trainer's rows: one model, or one for each template."""
        task, work = frozen.task, self.work
        if not self.options.ensemble:
            return self._tune_one(frozen, task, dev, work / f"{name}-0")
        members = [
            self._tune_one(frozen, replace(task, templates=[template]), dev, work / f"{name}-{index}")
            for index, template in enumerate(task.templates)
        ]
        return _ensemble(members) if members[1:] else members[0]

    def _tune_one(self, frozen: Trainer, task: Task, dev: Dataset, folder: Path) -> Stage:
        settings, options, train = self.settings, self.options, frozen.examples
        spec = frozen.embedder.first.encoder.spec
        checkpoint = load_checkpoint(self.source, pooled=spec.masked and options.method == "standard")
        checkpoint.model.to(training_device(settings.device))
        torch.manual_seed(settings.seed)
        targets = train.targets
        if not spec.masked:
            tunable = tunable_model.from_frozen_head(checkpoint, frozen)
            if train.space.kind == "single":
                tunable = tunable.softened(START_TEMPERATURE)
                targets = (1 - LABEL_SMOOTHING) * targets + LABEL_SMOOTHING / targets.shape[1]
        elif options.method == "standard":
            tunable = tunable_model.standard(checkpoint, task, train, settings)
        else:
            tunable = tunable_model.prompted(checkpoint, task, train, settings)
        torch.manual_seed(settings.seed)  # building a sentence encoder may have drawn random numbers
        adapted = tunable_model.choose_parameters(checkpoint.model, options.lora)

        schedule = choose_schedule(spec, len(train), options, settings.seed)
        log.debug("%s", schedule)
        reading = settings.passes, settings.max_length, settings.demonstrations, settings.sentence_model
        inputs = [self.source.revision, asdict(task), [(rows.texts, rows.labels) for rows in (train, dev)]]
        recipe = [options.method, options.lora, asdict(schedule), reading, asdict(tunable.reader.preparation)]
        progress = Progress(folder.with_suffix(".safetensors"), value_hash([inputs, recipe]))
        tune(tunable, train.texts, targets, schedule, progress, dev)
        if adapted:
            adapted.merge_and_unload()

        reader, weights = exported(tunable, spec.precision, settings.device, settings.threads, folder)
        chosen = progress.best_step or progress.step
        return Stage(
            replace(frozen.embedder, readers=[reader]),
            tunable.head(),
            task=tunable.task,
            seed=settings.seed,
            choices={"method": options.method, "steps": progress.step, "chosen_step": chosen},
            checkpoints=[weights],
        )


def _ensemble(members: list[Stage]) -> Stage:
    """One stage that runs every member's model, and averages their logits."""
    first, words = members[0], [member.head.words for member in members if member.head.words]
    rows = np.concatenate([one.rows for one in words]) / len(words)
    biases = np.concatenate([one.biases for one in words]) / len(words)
    return replace(
        first,
        embedder=replace(first.embedder, readers=[member.embedder.first for member in members]),
        head=Head.of_words(first.head.space, replace(words[0], rows=rows, biases=biases)),
        task=replace(first.task, templates=[member.task.templates[0] for member in members]),
        choices=first.choices | {"chosen_step": [member.choices["chosen_step"] for member in members]},
        checkpoints=[member.checkpoints[0] for member in members],
    )


def _temperature(logits: np.ndarray, rows: Dataset) -> float:
    """The temperature that calibrates the rows' logits."""
    terms = logits[..., None].astype(np.float64)
    (scale,) = fit_weights(terms, rows, np.ones(1), np.array([SCALE_STD]))
    return 1 / max(float(scale), MIN_SCALE)
