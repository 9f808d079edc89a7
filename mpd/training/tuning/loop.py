"""The training loop of fine-tuning and of distillation.

A step's rows and random numbers depend only on the seed and its index, so a resumed run ends the same.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional
from tqdm import tqdm

from mpd.dataset import Dataset
from mpd.encoders import token_batches
from mpd.encoders.opening import open_encoder
from mpd.encoders.reference import fast_products
from mpd.errors import MPDError
from mpd.evaluation.metrics import evaluate
from mpd.export.encoder import export_tuned
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.inference.scores import Scores
from mpd.inference.stage import Stage
from mpd.machine import free_memory
from mpd.texts import Text
from mpd.training.memory import check_tuning_memory
from mpd.training.tuning.snapshots import Progress
from mpd.training.tuning.tunable_model import TunableModel

CHECKS, MIN_BETWEEN, MAX_BETWEEN = 10, 20, 500  # evaluations in a run, and the steps between two
TOKENS = {"cpu": 256, "cuda": 4096}  # in one backward pass; a larger batch accumulates gradients

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Schedule:
    steps: int
    batch: int
    peak_rate: float
    seed: int
    warm_up: float = 0.0  # the share of the steps over which the rate rises; it then falls to zero
    dropout: bool = True

    def rate(self, step: int) -> float:
        return self.peak_rate * min((step + 1) / (self.warm_up * self.steps + 1), 1 - step / self.steps)

    def rows(self, count: int, step: int) -> np.ndarray:
        """The indices of a step's batch. Each epoch shuffles all `count` rows anew."""
        per_epoch = math.ceil(count / self.batch)
        epoch, index = divmod(step, per_epoch)
        order = np.random.default_rng([self.seed, epoch, 0, 1]).permutation(count)
        return np.array_split(order, per_epoch)[index]


def tune(
    tunable: TunableModel,
    texts: Sequence[Text],
    targets: np.ndarray,
    schedule: Schedule,
    progress: Progress,
    dev: Dataset | None = None,
) -> None:
    """Train on the probabilities `targets[N, C]`. Keeps the weights that did best on dev, or the last."""
    model, parameters, steps = tunable.encoder.model, tunable.parameters(), schedule.steps
    _check_memory(tunable, texts)
    optimiser = torch.optim.AdamW(parameters.values(), weight_decay=0, fused=True)
    progress.restore(parameters, optimiser)
    if progress.step:
        log.info("Resuming at step %d of %d.", progress.step, steps)
    between = min(max(steps // CHECKS, MIN_BETWEEN), MAX_BETWEEN)
    for step in tqdm(range(progress.step, steps), "Tuning", unit="step", delay=2, leave=False, disable=None):
        rows = schedule.rows(len(texts), step)
        seed = int(np.random.default_rng([schedule.seed, step]).integers(2**62))
        model.train(schedule.dropout)
        _add_gradients(tunable, [texts[row] for row in rows], targets[rows].astype(np.float32), seed)
        if not torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0).isfinite():
            raise MPDError(f"Tuning diverged at step {step + 1}. Lower the --rate.")
        optimiser.param_groups[0]["lr"] = schedule.rate(step)
        optimiser.step()
        optimiser.zero_grad()
        progress.step = step + 1
        if progress.step % between == 0 or progress.step == steps:
            if dev:
                progress.keep_if_best(_validate(tunable, dev), parameters)
            progress.save(parameters, optimiser)
    with torch.no_grad():
        for name in list(progress.best):
            parameters[name].copy_(progress.best.pop(name))
    model.eval()


def exported(
    tunable: TunableModel, precision: str, device: str, threads: int | None, folder: Path
) -> tuple[Reader, Path]:
    """A reader of the tuned model's encoder, and the path of its weights. Both lie in `folder`."""
    tuned, built = export_tuned(tunable.encoder.checkpoint, precision, folder)
    encoder = open_encoder(str(built), device, threads)
    return replace(tunable.reader, encoder=encoder, location=str(built)), tuned


def main_metric(rows: Dataset, scores: Scores) -> tuple[str, float]:
    """The name and value of the metric by which models are compared. Higher is better."""
    name = "pearson" if rows.space.kind == "regression" else "accuracy"
    return name, evaluate(rows.labels, scores)[name]


def _check_memory(tunable: TunableModel, texts: Sequence[Text]) -> None:
    model, device = tunable.encoder.model, tunable.encoder.model.device
    longest = sorted(texts, key=lambda text: len("".join(text)))[-8:]
    length = max(int(prompts.lengths.max()) for prompts in tunable.reader.prompts(longest)[0])
    weights = sum(values.numel() for values in model.parameters())
    tuned = sum(values.numel() for values in tunable.parameters().values())
    # The weights count as free memory: on a CPU they are mapped, and on a GPU they are in torch's reserve.
    on_gpu = device.type == "cuda"
    free = (
        torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) if on_gpu else free_memory()
    )
    check_tuning_memory(tunable.encoder.spec, weights, tuned, TOKENS[device.type], length, free)


def _add_gradients(tunable: TunableModel, texts: list[Text], targets: np.ndarray, seed: int) -> None:
    """Backpropagate the mean cross-entropy over rows and templates, with newly drawn demonstrations."""
    reader, first = tunable.reader, 0
    torch.manual_seed(seed)
    if reader.demonstrations:
        reader = replace(reader, demonstrations=replace(reader.demonstrations, draws=1, seed=seed))
    for prompts in reader.prompts(texts)[0]:
        for rows in token_batches(prompts.lengths, TOKENS[tunable.encoder.model.device.type]):
            logits = tunable.logits(prompts.take(rows), first)
            expected = torch.from_numpy(targets[rows]).to(logits)[:, None].expand_as(logits)
            if tunable.space.exclusive:
                loss = -(expected * logits.log_softmax(-1)).sum()
            else:
                loss = functional.binary_cross_entropy_with_logits(logits, expected, reduction="sum")
            (loss / (len(targets) * len(tunable.rows))).backward()
        first += prompts.mask_positions.shape[1]


def _validate(tunable: TunableModel, dev: Dataset) -> list[float]:
    """The main metric on the dev rows, and their log-likelihood to break ties."""
    tunable.encoder.model.eval()
    with fast_products(tunable.encoder.model.device):
        scores = Stage(Embedder([tunable.reader], dev.pairs), tunable.head()).score(dev.texts)
    likelihood = (dev.targets * np.log(np.maximum(scores.probabilities, 1e-12))).sum(axis=1).mean()
    return [main_metric(dev, scores)[1], float(likelihood)]
