"""Finding the labelled rows that are most like a text, by BM25. It needs no model, in any language."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from mpd.texts import Text

MAX_CHARACTERS = 2000  # of a text, from its start
_STEM = 5  # a word's first letters, which its other forms mostly share
_K1, _B = 1.2, 0.75  # BM25's usual constants
_UNSPACED = r"\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, kana and Han, in which each letter counts as a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+|[^\w\s]")


class Index:
    def __init__(self, texts: Sequence[Text]) -> None:
        counts = list(map(_terms, texts))
        lengths = np.array([terms.total() for terms in counts])
        damping = _K1 * (1 - _B + _B * lengths / max(lengths.mean(), 1))
        postings = defaultdict(list)
        for row, terms in enumerate(counts):
            for term, count in terms.items():
                postings[term].append((row, count))
        self._size, self._postings = len(texts), {}
        for term, found in postings.items():
            rows, times = np.array(found).T
            rarity = np.log1p((len(texts) - len(rows) + 0.5) / (len(rows) + 0.5))
            self._postings[term] = rows, rarity * times / (times + damping[rows])

    def nearest(self, text: Text, count: int) -> list[int]:
        """The indices of the `count` best matches, the best first. Ties go to the earlier row."""
        scores = np.zeros(self._size)
        for term in _terms(text):
            if term in self._postings:
                rows, weights = self._postings[term]
                scores[rows] += weights
        return np.argsort(-scores, kind="stable")[:count].tolist()


def _terms(text: Text) -> Counter[str]:
    parts = [text] if isinstance(text, str) else text
    return Counter(word[:_STEM] for part in parts for word in _WORD.findall(part[:MAX_CHARACTERS].casefold()))
