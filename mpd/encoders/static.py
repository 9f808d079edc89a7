"""A static encoder: an int8 embedding for each token and for common bigrams, summed over the text.

The ONNX graph computes that for any caller. For many texts, `Columns` gives the same bits several times as
fast, because it reads only the columns that are needed, and takes the tokens with no padding.
"""

from pathlib import Path

import numpy as np

from mpd.encoders.batching import token_batches
from mpd.encoders.cpu import CpuEncoder

ARCHITECTURE = "static"
SLOTS = 1 << 20  # of the hash table of pairs: with 50,000 pairs in it, 5% of the unknown ones hit a known one
MULTIPLIER = 648_055  # odd, and SLOTS over the golden ratio, which spreads neighbouring ids over the table
GRAPH_TOKENS = 8192  # in one batch of the graph; their rows then stay in the CPU's cache
_ENTRIES, _TOKENS = 1 << 19, 1 << 14  # at most, in one batch of `Columns`, for the same reason
_SHORT = np.iinfo(np.int16).max // np.iinfo(np.int8).max  # the most rows whose sum always fits 16 bits


def pair_slots(ids: np.ndarray) -> np.ndarray:
    """From `ids[B, L]`, the hash slot `[B, L]` of each token paired with the one before, or with 0."""
    slots = ids.astype(np.int64)
    slots[:, 1:] += ids[:, :-1] * np.int64(MULTIPLIER)
    return slots & (SLOTS - 1)


class Columns:
    """The first `width` coordinates of a static encoder's vectors. Safe from several threads."""

    def __init__(self, weights: dict[str, np.memmap], width: int) -> None:
        def table(name: str) -> tuple[np.ndarray, np.ndarray]:
            """The first columns, with a last row of zeros for padding, and their scales."""
            return np.pad(weights[name][:, :width], ((0, 1), (0, 0))), np.array(
                weights[f"{name}.scales"][:width]
            )

        self._width, self._words = width, table("words")
        self._pairs = table("pairs") if "pairs" in weights else None
        self._pair_rows = np.array(weights.get("pair_rows", ()), np.int32)

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`[B, width]`, from the tokens of B texts, one text after another."""
        vectors = np.empty((len(lengths), self._width), np.float32)
        starts, ids = lengths.cumsum() - lengths, np.append(ids, -1)
        for rows in token_batches(lengths, min(_ENTRIES // self._width, _TOKENS)):
            # A column for each text, so that the sums add whole rows of the array.
            places = np.arange(lengths[rows[0]])[:, None]
            padding = (lengths[rows] - 1 - places) >> 63  # -1 past the end of a text, and 0 within it
            pieces = ids.take((starts[rows] + places) | padding)
            sums = _sums(*self._words, pieces)
            if self._pairs:
                found = _sums(*self._pairs, self._pair_rows.take(pair_slots(pieces.T).T) | padding)
                sums[:, : found.shape[1]] += found
            vectors[rows] = sums
        return vectors / np.sqrt(lengths, dtype=np.float32)[:, None]


def _sums(table: np.ndarray, scales: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`[B, W]`, of the table's `rows[L, B]`."""
    whole = table.take(rows, axis=0).sum(axis=0, dtype=np.int16 if len(rows) <= _SHORT else np.int32)
    return whole.astype(np.float32) * scales


class StaticEncoder(CpuEncoder):
    def __init__(self, folder: Path, threads: int | None = None) -> None:
        super().__init__(folder, threads, shared=False)  # a table lookup is too little work to share
        self.token_budget = GRAPH_TOKENS

    def columns(self, width: int) -> Columns | None:
        """The first `width` columns; None for an older folder, whose scales are only in its graph."""
        with self.unchanged():
            return Columns(self._weights, width) if "words.scales" in self._weights else None
