"""Structured pruning of a student's feed-forward layers, which are two thirds of its arithmetic.

One task uses few of their neurons. Those that move its logits most are kept, and least squares refits each
layer's output weights, so that they also stand in for the neurons that are dropped.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import Linear

from mpd.encoders import token_batches
from mpd.prompts import PADDING
from mpd.texts import Text
from mpd.training.tuning.tunable_model import TunableModel

MAX_TOKENS, BATCH_TOKENS = 16_384, 1024  # that are read to choose the neurons, in all and at once
RIDGE = 0.01  # of the neurons' mean variance


@dataclass
class Activations:
    """Sums over some texts, for a layer of F neurons."""

    importance: Tensor  # [F]: the squared first-order change of a text's margin, if the neuron is dropped
    sums: Tensor  # [F], over tokens
    products: Tensor  # [F, F], over tokens
    tokens: int = 0

    def add(self, values: Tensor, gradients: Tensor, present: Tensor) -> None:
        """`values` and `gradients` are `[B, L, F]`, and `present[B, L]` is false for padding."""
        self.importance += (values.float() * gradients).sum(1).square().sum(0)
        rows = values[present].float()
        self.sums += rows.sum(0)
        self.products += rows.T @ rows
        self.tokens += len(rows)


def prune(tunable: TunableModel, texts: Sequence[Text], targets: np.ndarray, share: float) -> None:
    """Keep this share of each layer's neurons, in place. The model is of the BERT family."""
    model, spec = tunable.encoder.model, tunable.encoder.spec
    *_, up, down, _ = spec.family.layer_modules.split()
    layers = [model.base_model.get_submodule(f"{spec.family.stack}.layer.{i}") for i in range(spec.depth)]
    ups, downs = ([layer.get_submodule(path) for layer in layers] for path in (up, down))
    count = round(share * ups[0].out_features)
    for first, second, seen in zip(ups, downs, _activations(tunable, downs, texts, targets), strict=True):
        keep_neurons(first, second, seen, count)
    setattr(model.config, "hidden_dim" if spec.architecture == "distilbert" else "intermediate_size", count)


@torch.no_grad()
def keep_neurons(up: Linear, down: Linear, seen: Activations, count: int) -> None:
    """Shrink the two layers to the `count` most important neurons between them."""
    kept, mean = seen.importance.argsort(descending=True, stable=True)[:count], seen.sums / seen.tokens
    covariance = (seen.products[kept] / seen.tokens - mean[kept, None] * mean).double()
    own = covariance[:, kept]
    penalty = RIDGE * own.diagonal().mean().clamp(min=1e-12) * torch.eye(count, device=own.device)
    weight = torch.linalg.solve(own + penalty, covariance @ down.weight.T.double()).T.float().contiguous()
    down.bias.data += down.weight @ mean - weight @ mean[kept]
    up.weight.data, up.bias.data, down.weight.data = up.weight[kept], up.bias[kept], weight
    up.out_features = down.in_features = count


def _activations(
    tunable: TunableModel, downs: list[Linear], texts: Sequence[Text], targets: np.ndarray
) -> list[Activations]:
    """What goes into each of `downs`. A text's margin is that between the teacher's two likeliest classes."""
    [prompts], size = tunable.reader.prompts(texts[: MAX_TOKENS // 8])[0], downs[0].in_features
    lengths = prompts.lengths[: 1 + np.searchsorted(prompts.lengths.cumsum(), MAX_TOKENS)]
    top_two, zeros = torch.from_numpy(np.argsort(-targets, axis=1)[:, :2]), downs[0].weight.new_zeros
    found, inputs = [Activations(zeros(size), zeros(size), zeros(size, size)) for _ in downs], list[Tensor]()
    with ExitStack() as hooks:
        for down in downs:
            hooks.callback(down.register_forward_pre_hook(lambda _, given: inputs.append(given[0])).remove)
        for rows in token_batches(lengths, BATCH_TOKENS):
            inputs.clear()
            logits = tunable.logits(batch := prompts.take(rows), 0)[:, 0]
            best = logits.gather(1, top_two[rows].to(logits.device))
            gradients = torch.autograd.grad((best[:, 0] - best[:, 1:].sum(1)).sum(), inputs)
            present = torch.from_numpy(batch.owners != PADDING).to(logits.device)
            for seen, values, gradient in zip(found, inputs, gradients, strict=True):
                seen.add(values.detach(), gradient, present)
    return found
