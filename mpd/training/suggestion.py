"""Active learning: choose the texts to label next, by uncertainty, density and diversity."""

import heapq
import logging
from collections.abc import Iterable
from hashlib import blake2b
from itertools import compress
from numbers import Integral
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.inference.novelty import topic_vectors
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.texts import Text, text_key
from mpd.training.trainer import refuse_llm

SAMPLE, MAX_SAMPLE = 2000, 20_000  # texts of a pool that the model reads: by default, and at most
TEXTS_PER_CHOICE, MAX_COUNT = 4, 1000
CANDIDATES = 3000  # only this many of the most uncertain texts are compared, as that takes quadratic time
COMPONENTS = 32  # principal components in which texts are compared

log = logging.getLogger("mpd")


def suggest(
    model: Model,
    texts: Iterable[Text | None],
    count: int,
    progress: bool = False,
    sample: int | None = None,
) -> list[int]:
    """Indices into `texts`, the most useful first. A training row, a repeat or a None is never among them.

    Of a larger pool, only `sample` texts are read. A cascade uses only its first stage, for speed.
    """
    refuse_llm(model.first)
    _check_number("The count", count, 1, MAX_COUNT)
    sample = max(SAMPLE, TEXTS_PER_CHOICE * count) if sample is None else sample
    _check_number("The sample", sample, count, MAX_SAMPLE)
    pool = _sample(texts, model.seen, sample)
    if not pool:
        raise MPDError("There is no text to suggest: each is empty, or is a training row already.")
    if len(pool) < count:
        log.warning("Only %d texts are left, without training rows and repeats.", len(pool))
    if progress:
        model.first.announce_calls(list(pool.values()))
    indices, features = list(pool), model.first.embedder.cached().embed(list(pool.values()), progress)
    return [
        indices[row]
        for row in choose_for(model.first, Dataset(list(pool.values()), features=features), count)
    ]


def choose_for(stage: Stage, rows: Dataset, count: int) -> list[int]:
    """As `choose`, from a stage and unlabelled rows that it has embedded."""
    margins = stage.head.space.margin(stage.predict_proba(rows))
    labelled = topic_vectors(stage.examples.features) if stage.examples else None
    return choose(topic_vectors(rows.features), margins, count, labelled)


def choose(
    vectors: np.ndarray, margins: np.ndarray, count: int, labelled: np.ndarray | None = None
) -> list[int]:
    """Up to `count` of N texts, from `vectors[N, H]` and `margins[N]`, the most useful first.

    This is greedy facility location. A text's coverage is its highest cosine similarity to a chosen text or
    to a row of `labelled[M, H]`. Each step chooses the text that adds most coverage, weighted by uncertainty.
    """
    weights = 1 - margins.astype(np.float32)
    rows = np.argsort(-weights, kind="stable")[: max(CANDIDATES, count)]
    weights, centre = weights[rows], vectors.mean(axis=0)
    axes = _principal_axes(centred := vectors[rows] - centre)
    units = _unit(centred @ axes)
    similarity, coverage = units @ units.T, np.zeros(len(rows), np.float32)
    if labelled is not None and len(labelled):
        coverage = (_unit((labelled[-MAX_SAMPLE:] - centre) @ axes) @ units.T).max(axis=0, initial=0)
    gains, chosen = weights @ np.maximum(similarity - coverage[:, None], 0), []
    for _ in range(min(count, len(rows))):
        chosen.append(best := int(gains.argmax()))
        raised = np.flatnonzero(similarity[best] > coverage)
        before, after = coverage[raised, None], similarity[best, raised, None]
        gains -= weights[raised] @ (np.clip(similarity[raised], before, after) - before)
        coverage[raised], gains[best] = after[:, 0], -np.inf
    return rows[chosen].tolist()


def _principal_axes(centred: np.ndarray) -> np.ndarray:
    """`[H, COMPONENTS]`: an approximate basis of the principal subspace, by power iteration."""
    axes = np.random.default_rng(0).standard_normal((centred.shape[1], COMPONENTS), np.float32)
    for _ in range(4):
        axes = np.linalg.qr(centred.T @ (centred @ axes))[0]
    return axes


def _sample(texts: Iterable[Text | None], seen: SeenTexts, size: int) -> dict[int, Text]:
    """A random sample of the distinct texts that are not training rows, by their index in `texts`.

    It takes the texts with the lowest hashes. So each round of labelling draws nearly the same sample, and
    finds its features in the cache.
    """

    def lowest(rows: dict[bytes, tuple[int, Text]]) -> dict[bytes, tuple[int, Text]]:
        known = seen.contains((text for _, text in rows.values()), labelled_only=True)
        # One more than the sample, to tell whether any text was left out.
        return dict(heapq.nsmallest(size + 1, compress(rows.items(), ~known)))

    kept: dict[bytes, tuple[int, Text]] = {}
    cutoff, total = None, 0
    for total, text in enumerate(texts, 1):
        if text is None:
            continue
        key = _hash(text)
        if cutoff is None or key < cutoff:
            kept.setdefault(key, (total - 1, text))
        if len(kept) > 4 * size:
            kept = lowest(kept)
            cutoff = max(kept) if len(kept) > size else None
    kept = lowest(kept)
    if len(kept) > size:
        log.info("Choosing among a sample of %d of the %d texts; --sample sets how many.", size, total)
    return dict(sorted(list(kept.values())[:size]))


def _hash(text: Text) -> bytes:
    return blake2b(repr(text_key(text)).casefold().encode(), digest_size=8).digest()


def _check_number(name: str, value: Any, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= int(value) <= most:
        raise MPDError(f"{name} is a whole number from {least:,} to {most:,}, not {value!r}.")


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
