"""A static student's fast path for many texts. Its scores equal the usual path's, bit for bit."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from math import ceil

import numpy as np

from mpd.encoders.static import Columns, StaticEncoder
from mpd.heads.head import Head, Linear
from mpd.inference.embedder import Embedder
from mpd.inference.rarity import Rarity, dampen
from mpd.inference.reader import Reader
from mpd.texts import Text

BLOCK = 2048  # texts at once: fewer add Python overhead, and more overflow the CPU's cache


@dataclass(frozen=True)
class ShortCut:
    """Sums only the table's columns of class scores, with no padding and no ONNX graph."""

    reader: Reader
    columns: Columns
    head: Head
    layer: Linear  # whose weights are diagonal: class c reads only coordinate c
    threads: int
    rarity: Rarity | None

    @classmethod
    def of(cls, embedder: Embedder, head: Head, rarity: Rarity | None = None) -> "ShortCut | None":
        """None for any classifier but a static student."""
        reader, encoder, layer = embedder.first, embedder.first.encoder, head.layer
        if not (isinstance(encoder, StaticEncoder) and isinstance(layer, Linear) and embedder.windows == 1):
            return None
        if np.count_nonzero(layer.weights) != np.count_nonzero(layer.weights.diagonal()):
            return None
        columns = encoder.columns(len(head.biases))
        return cls(reader, columns, head, layer, encoder.threads, rarity) if columns else None

    def score(self, texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each text's fused scores and probabilities, whether it was cut, and whether it has rare tokens."""
        fused, probabilities = (np.empty((len(texts), len(self.head.biases)), np.float32) for _ in range(2))
        cut, rare = np.zeros((2, len(texts)), bool)

        def fill(rows: slice) -> None:
            ids, lengths, cut[rows] = self.reader.unpadded(texts[rows])
            products = self.columns.encode(ids, lengths) * self.layer.weights.diagonal()
            fused[rows] = self.head.biases + self.layer.finish(products)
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
