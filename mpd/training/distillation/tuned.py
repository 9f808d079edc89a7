"""A student whose model is tuned on the teacher's probabilities. Its head stays as it was fitted."""

import math
from dataclasses import replace
from pathlib import Path

import torch

from mpd.dataset import Dataset
from mpd.encoders.checkpoint import load_checkpoint
from mpd.encoders.opening import training_device
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.source import find_model
from mpd.inference.reader import Reader
from mpd.tasks.task import Task
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.frozen import FrozenStudent
from mpd.training.distillation.pruning import prune
from mpd.training.distillation.student import temperature_for
from mpd.training.tuning.loop import Schedule, exported, tune
from mpd.training.tuning.snapshots import Progress
from mpd.training.tuning.tunable_model import TunableModel, choose_parameters

BATCH, WARM_UP = 16, 0.1
NARROW_RATE, WIDE_RATE = 5e-5, 3e-5  # the usual rates for a MiniLM, and for a model as wide as a base one
WIDE = 768
KEPT_NEURONS = 1 / 6  # past this, attention is most of the work, and little more is saved


def tune_student(
    frozen: FrozenStudent, train: Dataset, options: DistillOptions, work: Path, to_prune: str = ""
) -> tuple[Reader, Path]:
    """Returns the tuned model's reader and the path of its weights, in `work`. It resumes a stopped run.

    `to_prune` names weights of the same model. It then prunes those, and starts from them.
    """
    spec, source = frozen.reader.encoder.spec, find_model(to_prune or frozen.model)
    if to_prune:
        source = replace(source, name=f"{spec.model}-pruned")
    checkpoint = load_checkpoint(source, pooled=not (spec.masked or spec.normalised))
    checkpoint.model.to(training_device(options.device))
    if options.threads:
        torch.set_num_threads(options.threads)
    choose_parameters(checkpoint.model, rank=0)
    encoder, device = TorchEncoder(checkpoint), checkpoint.model.device
    temperature = temperature_for(train)
    rows, biases = (
        torch.tensor(one[None] / temperature, device=device) for one in (frozen.weights, frozen.biases)
    )
    reader = replace(frozen.reader, encoder=encoder)
    tunable = TunableModel(encoder, reader, Task(), frozen.space, frozen.head.words, rows, biases)

    steps = options.epochs * math.ceil(len(train) / BATCH)
    rate = WIDE_RATE if spec.width >= WIDE and not to_prune else NARROW_RATE
    if to_prune:
        prune(tunable, train.texts, train.probabilities, KEPT_NEURONS)
    # Dropout stays off: probabilities as targets regularise, and it is slow on a CPU.
    schedule = Schedule(steps, BATCH, rate, options.seed, WARM_UP, dropout=False)
    progress = Progress(work / "progress.safetensors", work.name)
    tune(tunable, train.texts, train.space.softened(train.probabilities, temperature), schedule, progress)
    return exported(tunable, spec.precision, options.device, options.threads, work)
