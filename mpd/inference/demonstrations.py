"""Demonstrations: after a text stands a filled-in training row of each class, drawn from the nearer half."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.texts import Text


@dataclass(frozen=True)
class Demonstrations:
    texts: list[Text]
    classes: np.ndarray  # [N]
    vectors: np.ndarray  # [N, H], of unit length
    draws: int
    seed: int

    def extend(self, texts: Sequence[Text], vectors: np.ndarray) -> list[tuple[str, ...]]:
        """`draws` rows for each text: the text, then a demonstration of each class. Pairs are flattened."""
        return [row for text, vector in zip(texts, vectors, strict=True) for row in self._rows(text, vector)]

    def _rows(self, text: Text, vector: np.ndarray) -> list[tuple[str, ...]]:
        # Hashes rather than a generator: the draws then depend on nothing but the text, in any release.
        nearest = [
            row for row in np.argsort(-(self.vectors @ vector), kind="stable") if self.texts[row] != text
        ]
        key = hashlib.sha256(json.dumps([self.seed, text]).encode()).hexdigest()
        columns: list[list[Text]] = [[text] * self.draws]
        for index in range(self.classes.max() + 1):
            rows = [row for row in nearest if self.classes[row] == index]
            half = sorted(
                rows[: (len(rows) + 1) // 2], key=lambda row: hashlib.sha256(f"{key}{row}".encode()).digest()
            )
            blank: Text = "" if isinstance(text, str) else ("", "")
            columns.append(
                [self.texts[half[draw % len(half)]] if half else blank for draw in range(self.draws)]
            )
        return [
            tuple(part for shown in row for part in ([shown] if isinstance(shown, str) else shown))
            for row in zip(*columns, strict=True)
        ]
