"""Encoders and head on the GPU: tokens go up, and only the fused scores come down."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpd.cuda.device import Tensors, on_device_thread
from mpd.cuda.encoder import ROWS, CudaEncoder
from mpd.head import Head, Transport
from mpd.kernels.sinkhorn_triton import transport_scores
from mpd.prompts import Prompts


@dataclass(frozen=True)
class DeviceHead:
    """`Head.fused` on the device."""

    transport: Transport | None
    arrays: Tensors  # the transport's, by the names of its fields
    words: Tensor | None  # [P * H, C]: each class's label words, summed and times beta
    biases: Tensor  # [C], with the label words'

    @classmethod
    def of(cls, head: Head, device: str) -> "DeviceHead":
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=device)

        fields = vars(head.transport) if head.transport else {}
        arrays = {name: tensor(values) for name, values in fields.items() if isinstance(values, np.ndarray)}
        if not head.words:
            return cls(head.transport, arrays, None, tensor(head.biases))
        firsts = np.flatnonzero(np.diff(head.words.classes, prepend=-1))
        rows = np.add.reduceat(head.words.rows, firsts, axis=1).swapaxes(1, 2).reshape(-1, len(firsts))
        biases = head.biases + head.beta * np.add.reduceat(head.words.biases.sum(axis=0), firsts)
        return cls(head.transport, arrays, tensor(head.beta * rows), tensor(biases))

    def fused(self, features: Tensors) -> Tensor:
        if self.words is None:
            linear = self.biases.expand(len(next(iter(features.values()))), -1)
        else:
            linear = torch.addmm(self.biases, features["transformed"].flatten(1), self.words)
        if self.transport is None:
            return linear
        views, prototypes = self._views(features), self.arrays["prototypes"]
        return transport_scores(views, prototypes, self.transport.reg, self.transport.rounds, linear)

    def _views(self, features: Tensors) -> Tensor:
        views = []
        if (projection := self.arrays.get("state_projection")) is not None:
            states = features["states"].flatten(2)[..., -projection.shape[1] :]
            views.append((states.transpose(0, 1) @ projection).transpose(0, 1))
        if (projection := self.arrays.get("pooled_projection")) is not None:
            views.append((features["pooled"] @ projection)[:, None])
        return torch.cat(views, 1) + self.arrays["offsets"]


class Runner:
    """From the prompts for each pass to fused scores `[N, C]`. Safe from several threads."""

    def __init__(self, encoders: Sequence[CudaEncoder], head: Head) -> None:
        self._encoders = encoders
        self._head = on_device_thread(DeviceHead.of, head, encoders[0].engine.device)

    def __call__(self, prompts: Sequence[Prompts]) -> np.ndarray:
        return on_device_thread(self._fused, prompts)

    def _fused(self, prompts: Sequence[Prompts]) -> np.ndarray:
        scores = []
        for start in range(0, len(prompts[0]), ROWS):
            parts = [each.take(slice(start, start + ROWS)) for each in prompts]
            passes = [encoder.on_device(part) for encoder, part in zip(self._encoders, parts, strict=True)]
            scores.append(self._head.fused(_join(passes)))
        return torch.cat(scores).cpu().numpy()  # the only wait for the device


def _join(passes: Sequence[Tensors]) -> Tensors:
    """The features of several passes as one, their templates side by side."""
    if len(passes) == 1:
        return passes[0]
    names = {name for features in passes for name in features}
    return {name: torch.cat([features[name] for features in passes if name in features], 1) for name in names}
