"""The paper's recipe: one projection and Q prototypes a class, trained with Adam on the transport scores."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.head import Head, Transport
from mpd.kernels.sinkhorn_torch import transport_scores
from mpd.training.recipes import Fit, FitOptions, mean_shots

WIDTH, PROTOTYPES, EPOCHS, LEARNING_RATE = 128, 3, 30, 1e-3
_PROBLEMS = 1 << 18  # texts × classes in memory at once; the gradient is still the whole batch's

Scorer = Callable[[Tensor, Tensor, float, int], Tensor]


def fit(train: Dataset, options: FitOptions) -> Fit:
    if train.space.kind != "single" or "states" not in train.features:
        raise MPDError("The paper's recipe needs a masked model and one label a text. Use --recipe auto.")
    transport = fit_transport(train.features["states"][:, :, -1], train.targets, options.seed)
    beta = float(1 / mean_shots(train) if options.beta is None else options.beta)
    biases = np.zeros(len(train.space.classes), np.float32)
    head = Head(train.space, transport, biases, options.words.get(options.expand), beta)
    return Fit(head, {"beta": round(beta, 4)})


def fit_transport(
    states: np.ndarray,
    targets: np.ndarray,
    seed: int,
    count: int = PROTOTYPES,
    score: Scorer = transport_scores,
) -> Transport:
    """Train the projection on `states[N, P, H]`, with `count` prototypes a class."""
    (texts, templates, width), classes = states.shape, targets.shape[1]
    generator = torch.Generator().manual_seed(seed)

    def uniform(bound: float, *shape: int) -> Tensor:
        return torch.empty(shape).uniform_(-bound, bound, generator=generator).requires_grad_()

    projection = uniform(width**-0.5, width, WIDTH)
    prototypes = uniform((6 / (WIDTH * (classes + count))) ** 0.5, classes, count, WIDTH)
    optimiser = torch.optim.Adam([projection, prototypes], lr=LEARNING_RATE)
    inputs, labels = torch.from_numpy(np.ascontiguousarray(states)), torch.from_numpy(targets.argmax(axis=1))
    step = min(4096, _PROBLEMS // classes)
    with torch.enable_grad():
        for _ in range(EPOCHS):
            optimiser.zero_grad()
            for rows, expected in zip(inputs.split(step), labels.split(step), strict=True):
                scores = score(rows.float() @ projection, prototypes, Transport.reg, Transport.rounds)
                (torch.nn.functional.cross_entropy(scores, expected, reduction="sum") / texts).backward()
            optimiser.step()
    offsets = np.zeros((templates, WIDTH), np.float32)
    return Transport(prototypes.detach().numpy(), offsets, projection.detach().numpy()[None])
