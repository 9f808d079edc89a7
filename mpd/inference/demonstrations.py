"""Demonstrations: labelled examples, one of each class, that are appended to a text's prompt.

Each is sampled from the half of its class's training texts that are most similar to the text.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.texts import Text


@dataclass(frozen=True)
class Demonstrations:
    """The training texts from which demonstrations are sampled."""

    texts: list[Text]
    classes: np.ndarray  # [N], each text's class index
    vectors: np.ndarray  # [N, H], sentence embeddings of unit length
    draws: int  # samples for each text, whose scores are averaged
    seed: int

    def extend(self, texts: Sequence[Text], vectors: np.ndarray) -> list[tuple[str, ...]]:
        """Return `draws` rows for each text: the text, then an example of each class."""
        return [row for text, vector in zip(texts, vectors, strict=True) for row in self._rows(text, vector)]

    def _rows(self, text: Text, vector: np.ndarray) -> list[tuple[str, ...]]:
        # Shuffled by hash, not by numpy, so that a text gets the same samples in any batch and version.
        nearest = [
            row for row in np.argsort(-(self.vectors @ vector), kind="stable") if self.texts[row] != text
        ]
        key = hashlib.sha256(json.dumps([self.seed, text]).encode()).hexdigest()
        columns: list[list[Text]] = [[text] * self.draws]
        for index in range(self.classes.max() + 1):
            rows = [row for row in nearest if self.classes[row] == index]
            candidates = sorted(
                rows[: (len(rows) + 1) // 2], key=lambda row: hashlib.sha256(f"{key}{row}".encode()).digest()
            )
            blank: Text = "" if isinstance(text, str) else ("", "")
            columns.append(
                [
                    self.texts[candidates[draw % len(candidates)]] if candidates else blank
                    for draw in range(self.draws)
                ]
            )
        return [
            tuple(part for example in row for part in ([example] if isinstance(example, str) else example))
            for row in zip(*columns, strict=True)
        ]
