"""Hashes of the texts that a classifier was trained on, so that no test or calibration uses them again."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from hashlib import blake2b

import numpy as np

from mpd.texts import Text, text_key


def text_hashes(texts: Iterable[Text]) -> np.ndarray:
    """`[N]`, 32 bits each: enough to recognise a text, and far too few to recover it. Folders store them."""
    keys = (key if isinstance(key, str) else "\0".join(key) for key in map(text_key, texts))
    digests = (blake2b(key.casefold().encode(errors="replace"), digest_size=4).digest() for key in keys)
    return np.frombuffer(b"".join(digests), "<u4")


@dataclass(frozen=True)
class SeenTexts:
    """Sorted hashes of the texts that were learnt with a label, and of those that were learnt without."""

    labelled: np.ndarray = field(default_factory=lambda: text_hashes(()))
    unlabelled: np.ndarray = field(default_factory=lambda: text_hashes(()))

    @classmethod
    def of(cls, labelled: Iterable[Text] = (), unlabelled: Iterable[Text] = ()) -> "SeenTexts":
        return cls(np.unique(text_hashes(labelled)), np.unique(text_hashes(unlabelled)))

    def __or__(self, other: "SeenTexts") -> "SeenTexts":
        return SeenTexts(
            np.union1d(self.labelled, other.labelled), np.union1d(self.unlabelled, other.unlabelled)
        )

    def contains(self, texts: Iterable[Text], labelled_only: bool = False) -> np.ndarray:
        """`[N]`: whether each text was learnt from."""
        known = self.labelled if labelled_only else np.concatenate([self.labelled, self.unlabelled])
        return np.isin(text_hashes(texts), known)
