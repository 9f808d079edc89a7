"""A trained classifier at work: prepare texts, encode them, score them. It needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mpd import cuda, reader
from mpd.errors import MPDError
from mpd.head import Head
from mpd.prompts import Prompts
from mpd.reader import Job, Reader
from mpd.texts import Text

WINDOW = 4096  # texts tokenised, and sorted by length, at once
_ROWS = 512  # rows whose features are held at once


@dataclass(frozen=True)
class Scores:
    classes: list[Any]
    kind: str
    fused: np.ndarray  # [N, C]
    probabilities: np.ndarray  # [N, C]
    cut: np.ndarray  # [N], whether the end of the text went unread

    @property
    def confidence(self) -> np.ndarray:
        """The top probability; with several labels a text, that of the least sure yes or no."""
        if self.kind == "multi":
            return np.maximum(self.probabilities, 1 - self.probabilities).min(axis=1)
        return self.probabilities.max(axis=1)

    def labels(self, threshold: float | None = None) -> list[Any]:
        """A label, list of labels or number for each text. Below a confidence of `threshold`, None."""
        labels: list[Any]
        if self.kind == "regression":
            labels = (self.probabilities * self.classes).sum(axis=1).tolist()
        elif self.kind == "multi":
            labels = [
                [self.classes[index] for index in np.flatnonzero(row >= 0.5)] for row in self.probabilities
            ]
        else:
            labels = [self.classes[index] for index in self.probabilities.argmax(axis=1).tolist()]
        if threshold is None:
            return labels
        if not 0 <= threshold <= 1:
            raise MPDError(f"The threshold is a probability from 0 to 1, not {threshold}.")
        return [
            label if sure else None for label, sure in zip(labels, self.confidence >= threshold, strict=True)
        ]

    def records(self, threshold: float | None = None, top_k: int | None = None) -> list[dict[str, Any]]:
        """For JSON. With `top_k`, only that many probabilities are given, the highest first."""
        if top_k is not None and top_k < 1:
            raise MPDError(f"top_k must be 1 or more, not {top_k}.")
        records = []
        rows = zip(
            self.labels(threshold),
            self.confidence.tolist(),
            self.probabilities,
            self.cut.tolist(),
            strict=True,
        )
        for label, confidence, row, cut in rows:
            shown = np.argsort(-row, kind="stable")[:top_k] if top_k else range(len(row))
            probabilities = {self.classes[index]: float(row[index]) for index in shown}
            records.append(
                {"label": label, "confidence": confidence, "probabilities": probabilities, "cut": cut}
            )
        return records


@dataclass(frozen=True)
class Predictor:
    """Safe from several threads. Texts must have passed `mpd.texts.problem`."""

    readers: Sequence[Reader]
    head: Head
    classes: list[Any]
    pairs: bool
    windows: int = 1
    fingerprint: str = ""  # of the folder that it came from

    @property
    def kind(self) -> str:
        return self.head.kind

    def prepare(self, texts: Sequence[Text]) -> Job:
        return reader.prepare(self.readers, texts, self.windows)

    def run(self, job: Job) -> Scores:
        return self.finish(job, self._fused(job.prompts))

    def finish(self, job: Job, fused: np.ndarray) -> Scores:
        """From the head's fused scores for each row of the job's prompts."""
        if not np.isfinite(fused).all():
            raise MPDError(
                "The model gave NaN or infinite scores. Export the classifier with --precision fp32."
            )
        return self._scores(job.by_text(fused), job.cut)

    def score(self, texts: Sequence[Text], progress: bool = False) -> Scores:
        """Any number of texts, in their order."""
        fused, cut = np.empty((len(texts), len(self.classes)), np.float32), np.empty(len(texts), bool)
        for rows, job in in_slices(self.prepare, texts, "Scoring" if progress else None):
            fused[rows], cut[rows] = self.run(job).fused, job.cut
        return self._scores(fused, cut)

    def _scores(self, fused: np.ndarray, cut: np.ndarray) -> Scores:
        return Scores(self.classes, self.kind, fused, self.head.probabilities(fused), cut)

    @cached_property
    def _fused(self) -> Callable[[Sequence[Prompts]], np.ndarray]:
        encoders, readers, head = reader.pass_encoders(self.readers), self.readers, self.head
        if all(getattr(encoder, "device", None) == "cuda" for encoder in encoders):
            return cuda.open_runner(encoders, head)
        return partial(_fused_on_cpu, readers, head)


def _fused_on_cpu(readers: Sequence[Reader], head: Head, prompts: Sequence[Prompts]) -> np.ndarray:
    order = np.argsort(prompts[0].lengths, kind="stable")
    fused = np.empty((len(order), len(head.biases)), np.float32)
    for rows in np.split(order, range(_ROWS, len(order), _ROWS)):
        fused[rows] = head.fused(reader.encode(readers, [one_pass.take(rows) for one_pass in prompts]))
    return fused


def in_slices(
    prepare: Callable[[Sequence[Text]], Job], texts: Sequence[Text], title: str | None
) -> Iterator[tuple[np.ndarray, Job]]:
    """Jobs, with the indices of their texts. With a `title`, they are small and drive a progress bar."""
    if title is None:
        yield from _windows(prepare, texts)
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=len(texts), unit="text", delay=2, leave=False, disable=None) as bar:
        for rows, job in _windows(prepare, texts):
            for part in np.array_split(np.argsort(-job.lengths, kind="stable"), min(32, -(-len(job) // 32))):
                yield rows[part], job.take(part)
                bar.update(len(part))


def _windows(
    prepare: Callable[[Sequence[Text]], Job], texts: Sequence[Text]
) -> Iterator[tuple[np.ndarray, Job]]:
    """While the caller runs the model on one window, a thread tokenises the next."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for start in range(0, len(texts), WINDOW):
            job = ahead.result() if ahead else prepare(texts[:WINDOW])
            if following := texts[start + WINDOW : start + 2 * WINDOW]:
                ahead = pool.submit(prepare, following)
            yield start + np.arange(len(job)), job


def load_predictor(
    folder: str | PathLike[str], device: str = "auto", threads: int | None = None, encoder: str | None = None
) -> Predictor:
    from mpd.folder import load_classifier

    return load_classifier(Path(folder), device, threads, encoder).predictor
