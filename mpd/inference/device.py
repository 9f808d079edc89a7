"""Running encoders and head on the GPU, so that only tokens and fused scores are copied."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from mpd.encoders.cuda.device import Tensors, assemble, download, on_device_thread, reason
from mpd.encoders.cuda.encoder import ROWS
from mpd.encoders.pieces import Piece
from mpd.errors import MPDError
from mpd.heads.device import DeviceHead
from mpd.heads.head import Head
from mpd.prompts import Prompts

CHECKED_ROWS = 8  # of the first batch, scored in numpy too as a check on the GPU's head
MAX_LOGIT_ERROR = 0.02  # it moves no probability by more than a point

Rows = tuple[np.ndarray, np.ndarray | None]  # fused scores [N, C] and, for novelty, topic vectors [N, H]

log = logging.getLogger("mpd")


class Runner:
    """Runs a classifier's head on the device that holds its features. Safe from several threads."""

    def __init__(self, encoders: Sequence[Any], head: Head) -> None:
        self._encoders, self._head = encoders, head
        self.device_head: DeviceHead | None = None  # set once it has agreed with numpy
        self._checked = False

    def run(self, prompts: Sequence[Prompts], novelty: bool = False) -> Rows:
        """Encode and score the prompts of each pass."""

        def work() -> Rows:
            results = []
            for start in range(0, len(prompts[0]), ROWS):
                parts = zip(self._encoders, prompts, strict=True)
                passes = [encoder.queue(each.take(slice(start, start + ROWS))) for encoder, each in parts]
                results.append(self._queue(passes, novelty))
            return _download(results)

        return on_device_thread(work)

    def finish(self, passes: Sequence[Sequence[Piece]], novelty: bool = False) -> Rows:
        """Score each pass's features, which a server's batcher left on the device."""
        return on_device_thread(lambda: _download([self._queue(list(map(assemble, passes)), novelty)]))

    def _queue(self, passes: Sequence[Tensors], novelty: bool) -> Tensors:
        features = _join(passes)
        if not self._checked:
            self._check({name: values[:CHECKED_ROWS] for name, values in features.items()})
        if self.device_head:
            results = {"fused": self.device_head.fused(features)}
        else:
            results = {"fused": torch.from_numpy(self._head.fused(download(features)))}
        if novelty:  # as `novelty.topic_vectors`
            pooled = features.get("pooled")
            results["vectors"] = features["states"][:, :, -1].mean(1) if pooled is None else pooled
        return results

    def _check(self, features: Tensors) -> None:
        """Use the GPU's head only if its kernel builds, runs and gives numpy's scores."""
        expected = self._head.fused(download(features))
        if not np.isfinite(expected).all():  # the predictor raises for these; check the next batch
            return
        self._checked = True
        try:
            head = DeviceHead.of(self._head, self._encoders[0].torch_device)
            error = np.abs(head.fused(features).cpu().numpy() - expected).max() / self._head.temperature
            if not error <= MAX_LOGIT_ERROR:
                raise MPDError(f"On the GPU, its logits differ from the CPU's by {error:.2g}.")
            self.device_head = head
        except Exception as failure:  # a card, a driver or a compiler can fail with an error of any class
            log.warning("The head runs on the CPU. %s", reason(failure))


def _join(passes: Sequence[Tensors]) -> Tensors:
    """The features of several passes as one, their templates side by side."""
    if len(passes) == 1:
        return passes[0]
    names = {name for features in passes for name in features}
    return {name: torch.cat([features[name] for features in passes if name in features], 1) for name in names}


def _download(results: Sequence[Tensors]) -> Rows:
    """Copy the results to the host. Nothing else waits for the device."""
    parts = list(map(download, results))
    whole = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return whole["fused"], whole.get("vectors")
