"""Data augmentation for a static student: spans of the pool's texts, joined spans, and word dropout."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from mpd.texts import Text

LONGEST = 8  # words in a span; short spans show what single words do, and are quick to label
KEPT = 0.4, 0.9  # the least and the greatest share of its words that a thinned text is expected to keep
SHARES = 0.35, 0.15, 0.5  # of the augmented texts: a span, two spans from two texts, and a thinned text


def made_texts(texts: Sequence[Text], count: int, seed: int) -> list[str]:
    """Up to `count` distinct augmented texts. Pairs are not augmented, as each text depends on the other."""
    rng = np.random.default_rng(seed)
    split = [words for text in texts if isinstance(text, str) and len(words := text.split()) > 1]

    def span() -> str:
        words = split[rng.integers(len(split))]
        length = rng.integers(1, min(LONGEST, len(words) - 1) + 1)
        start = rng.integers(len(words) - length + 1)
        return " ".join(words[start : start + length])

    def thinned() -> str:
        words = split[rng.integers(len(split))]
        return " ".join(compress(words, rng.random(len(words)) < rng.uniform(*KEPT)))

    makers = span, lambda: f"{span()} {span()}", thinned
    made = (makers[kind]() for kind in rng.choice(len(makers), count if split else 0, p=SHARES))
    return list(filter(None, dict.fromkeys(made)))
