"""Splitting a large request into slices, between which other requests run and it can be cancelled."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.inference.scores import Scores

SLICE = 2**14  # characters to tokenise, or numbers to write: a few milliseconds of either
QUICK = 2**12  # the same, in about a millisecond, which is less than a switch of threads can take


def runs(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Slices of consecutive items whose sizes add up to at most `limit`. A larger item gets its own."""
    start = used = 0
    for index, size in enumerate(sizes):
        if index > start and used + size > limit:
            yield slice(start, index)
            start, used = index, 0
        used += size
    yield slice(start, len(sizes))


def take(scores: Scores, rows: slice | Sequence[int]) -> Scores:
    arrays: dict[str, Any] = {n: v[rows] for n in ROW_ARRAYS if (v := getattr(scores, n)) is not None}
    return replace(scores, **arrays)


def joined(parts: Sequence[Scores]) -> Scores:
    names = [name for name in ROW_ARRAYS if getattr(parts[0], name) is not None]
    arrays: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in names}
    return replace(parts[0], **arrays)
