"""Running encoders and head on the GPU, so that only tokens and fused scores are copied."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpd.encoders.cuda.encoder import ROWS
from mpd.encoders.cuda.stream import GpuFeatures, assemble, download, on_device_thread, reason
from mpd.encoders.pieces import Piece
from mpd.errors import MPDError
from mpd.head import Head, Linear, Transport
from mpd.kernels.sinkhorn_triton import transport_scores
from mpd.prompts import Prompts

CHECKED_ROWS = 8  # of the first batch, scored in numpy too as a check on the GPU's head
MAX_LOGIT_ERROR = 0.02  # it moves no probability by more than a point

Outputs = tuple[np.ndarray, np.ndarray | None]  # fused scores [N, C] and, for novelty, topic vectors [N, H]

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class GpuHead:
    """`Head.fused` on the GPU, where the Triton kernel solves the transport."""

    layer: Linear | Transport | None
    arrays: GpuFeatures  # the layer's, by the names of its fields
    words: Tensor | None  # [P * H, C]: each class's label words, summed and multiplied by beta
    biases: Tensor  # [C], including the label words'

    @classmethod
    def of(cls, head: Head, device: str) -> "GpuHead":
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=device)

        fields = vars(head.layer) if head.layer else {}
        arrays = {name: tensor(values) for name, values in fields.items() if isinstance(values, np.ndarray)}
        if not head.words:
            return cls(head.layer, arrays, None, tensor(head.biases))
        matrix, biases = head.words.as_linear()
        return cls(head.layer, arrays, tensor(head.beta * matrix), tensor(head.biases + head.beta * biases))

    def fused(self, features: GpuFeatures) -> Tensor:
        if self.words is None:
            base = self.biases.expand(len(next(iter(features.values()))), -1)
        else:
            base = torch.addmm(self.biases, features["transformed"].flatten(1), self.words)
        if isinstance(self.layer, Transport):
            views, prototypes = self._views(features), self.arrays["prototypes"]
            return transport_scores(views, prototypes, self.layer.reg, self.layer.rounds, base)
        if self.layer is None:
            return base
        scores = torch.addmm(self.arrays["offsets"], features["pooled"], self.arrays["weights"])
        if offset := self.layer.norm_offset:
            scores = scores * (offset**2 + scores.square().sum(1, keepdim=True)).rsqrt()
        return base + scores

    def _views(self, features: GpuFeatures) -> Tensor:
        views = []
        if (projection := self.arrays.get("state_projection")) is not None:
            states = features["states"].flatten(2)[..., -projection.shape[1] :]
            views.append((states.transpose(0, 1) @ projection).transpose(0, 1))
        if (projection := self.arrays.get("pooled_projection")) is not None:
            views.append((features["pooled"] @ projection)[:, None])
        return torch.cat(views, 1) + self.arrays["offsets"]


class GpuScorer:
    """Runs a stage's encoders and head on the GPU. Safe from several threads."""

    def __init__(self, encoders: Sequence[Any], head: Head) -> None:
        self._encoders, self._head = encoders, head
        self.gpu_head: GpuHead | None = None  # set once it has agreed with numpy
        self._checked = False

    def run(self, prompts: Sequence[Prompts], novelty: bool = False) -> Outputs:
        """Encode and score the prompts of each pass."""

        def work() -> Outputs:
            results = []
            for start in range(0, len(prompts[0]), ROWS):
                parts = zip(self._encoders, prompts, strict=True)
                passes = [encoder.queue(each.take(slice(start, start + ROWS))) for encoder, each in parts]
                results.append(self._queue(passes, novelty))
            return _download(results)

        return on_device_thread(work)

    def finish(self, passes: Sequence[Sequence[Piece]], novelty: bool = False) -> Outputs:
        """Score each pass's features, which a server's batcher left on the device."""
        return on_device_thread(lambda: _download([self._queue(list(map(assemble, passes)), novelty)]))

    def _queue(self, passes: Sequence[GpuFeatures], novelty: bool) -> GpuFeatures:
        features = _join(passes)
        if not self._checked:
            self._check({name: values[:CHECKED_ROWS] for name, values in features.items()})
        if self.gpu_head:
            results = {"fused": self.gpu_head.fused(features)}
        else:
            results = {"fused": torch.from_numpy(self._head.fused(download(features)))}
        if novelty:  # as `novelty.topic_vectors`
            pooled = features.get("pooled")
            results["vectors"] = features["states"][:, :, -1].mean(1) if pooled is None else pooled
        return results

    def _check(self, features: GpuFeatures) -> None:
        """Use the GPU's head only if its kernel builds, runs and gives numpy's scores."""
        expected = self._head.fused(download(features))
        if not np.isfinite(expected).all():  # the stage raises for these; check the next batch
            return
        self._checked = True
        try:
            head = GpuHead.of(self._head, self._encoders[0].torch_device)
            error = np.abs(head.fused(features).cpu().numpy() - expected).max() / self._head.temperature
            if not error <= MAX_LOGIT_ERROR:
                raise MPDError(f"On the GPU, its logits differ from the CPU's by {error:.2g}.")
            self.gpu_head = head
        except Exception as failure:  # a card, a driver or a compiler can fail with an error of any class
            log.warning("The head runs on the CPU. %s", reason(failure))


def _join(passes: Sequence[GpuFeatures]) -> GpuFeatures:
    """The features of several passes as one, their templates side by side."""
    if len(passes) == 1:
        return passes[0]
    names = {name for features in passes for name in features}
    return {name: torch.cat([features[name] for features in passes if name in features], 1) for name in names}


def _download(results: Sequence[GpuFeatures]) -> Outputs:
    """Copy the results to the host. Nothing else waits for the device."""
    parts = list(map(download, results))
    whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return whole["fused"], whole.get("vectors")
