"""A static student's fast path for many texts. Its scores equal those of its ONNX graph, bit for bit.

It is several times as fast, because it reads only the table's columns of class scores.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil

import numpy as np

from mpd.encoders import Encoder, token_batches
from mpd.encoders.cpu import CpuEncoder
from mpd.head import Head, Linear
from mpd.prompts.rarity import Rarity, dampen
from mpd.static import bigram_slots
from mpd.texts import Text

BLOCK = 2048  # texts at once: fewer add Python overhead, and more overflow the CPU's cache
_ENTRIES, _TOKENS = 1 << 19, 1 << 14  # at most, in one batch of lookups, so that it stays in the cache
_SHORT = np.iinfo(np.int16).max // np.iinfo(np.int8).max  # the most rows whose sum always fits 16 bits

# From texts to their ids, one text after another; each text's number of tokens; and whether it was cut.
Tokenize = Callable[[Sequence[Text]], tuple[np.ndarray, np.ndarray, np.ndarray]]


class ScoreTable:
    """The first `width` columns of a static encoder's weights. Safe from several threads."""

    def __init__(self, weights: dict[str, np.memmap], width: int) -> None:
        def columns(name: str) -> tuple[np.ndarray, np.ndarray]:
            """The int8 values, with a last row of zeros for padding, and each column's scale."""
            scales = np.array(weights[f"{name}.scales"][:width])
            return np.pad(weights[name][:, :width], ((0, 1), (0, 0))), scales

        self._width, self._tokens = width, columns("words")
        self._bigrams = columns("pairs") if "pairs" in weights else None
        self._bigram_rows = np.array(weights.get("pair_rows", ()), np.int32)

    def encode(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`[B, width]`, from the tokens of B texts, one text after another."""
        vectors = np.empty((len(lengths), self._width), np.float32)
        starts, ids = lengths.cumsum() - lengths, np.append(ids, -1)
        for rows in token_batches(lengths, min(_ENTRIES // self._width, _TOKENS)):
            # A column for each text, so that the sums add whole rows of the array.
            positions = np.arange(lengths[rows[0]])[:, None]
            padding = (lengths[rows] - 1 - positions) >> 63  # -1 past the end of a text, and 0 within it
            tokens = ids.take((starts[rows] + positions) | padding)
            sums = _sums(*self._tokens, tokens)
            if self._bigrams:
                found = _sums(*self._bigrams, self._bigram_rows.take(bigram_slots(tokens.T).T) | padding)
                sums[:, : found.shape[1]] += found
            vectors[rows] = sums
        return np.divide(vectors, np.sqrt(lengths, dtype=np.float32)[:, None], out=vectors)


@dataclass(frozen=True)
class ShortCut:
    tokenize: Tokenize
    table: ScoreTable
    head: Head
    layer: Linear  # whose weights are diagonal: class c reads only column c
    threads: int
    rarity: Rarity | None

    @classmethod
    def of(cls, tokenize: Tokenize, encoder: Encoder, head: Head, rarity: Rarity | None) -> "ShortCut | None":
        """None for any classifier but a static student."""
        if not (isinstance(encoder, CpuEncoder) and encoder.spec.static and isinstance(head.layer, Linear)):
            return None
        if np.count_nonzero(head.layer.weights) != np.count_nonzero(head.layer.weights.diagonal()):
            return None
        if "words.scales" not in encoder.weights:  # an older folder has them only in its graph
            return None
        with encoder.unchanged():
            table = ScoreTable(encoder.weights, len(head.biases))
        return cls(tokenize, table, head, head.layer, encoder.threads, rarity)

    def score(self, texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each text's fused scores and probabilities, whether it was cut, and whether it has rare tokens."""
        fused, probabilities = (np.empty((len(texts), len(self.head.biases)), np.float32) for _ in range(2))
        cut, rare = np.zeros((2, len(texts)), bool)

        def fill(rows: slice) -> None:
            ids, lengths, cut[rows] = self.tokenize(texts[rows])
            products = self.table.encode(ids, lengths)
            products *= self.layer.weights.diagonal().copy()  # contiguous, which numpy vectorises
            np.add(self.head.biases, self.layer.finish(products), out=fused[rows])
            if self.rarity:
                excess = self.rarity.excess(ids, lengths)
                rare[rows] = excess > 0
                dampen(fused[rows], excess)
            probabilities[rows] = self.head.probabilities(fused[rows])

        if len(texts) <= BLOCK:
            fill(slice(None))
        else:
            blocks = self.threads * ceil(len(texts) / (self.threads * BLOCK))  # a multiple of the threads
            size = ceil(len(texts) / blocks)
            with ThreadPoolExecutor(self.threads) as pool:
                list(pool.map(fill, (slice(start, start + size) for start in range(0, len(texts), size))))
        return fused, probabilities, cut, rare


def _sums(table: np.ndarray, scales: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`[B, W]`: the sums of the table's `rows[L, B]`."""
    integers = table.take(rows, axis=0).sum(axis=0, dtype=np.int16 if len(rows) <= _SHORT else np.int32)
    return integers.astype(np.float32) * scales
