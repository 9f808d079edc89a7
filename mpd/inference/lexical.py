"""The lexical view: a linear model of a text's token unigrams and bigrams, which reads the whole text."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mpd.inference.reader import Reader
from mpd.prompts.words import token_ids
from mpd.texts import Text

MAX_CHARACTERS = 1_000_000  # that are read of a text
# A unigram's key is its token id. A bigram's is a hash, which obscures the pair but does not hide it: of the
# many pairs that share a hash, few consist of two tokens that the folder lists as unigrams.
FIRST_BIGRAM, BIGRAM_BUCKETS, BIGRAM_FACTOR = 1 << 18, 1 << 20, 1_000_003
_BLOCK = 64  # texts that are tokenised at once

Ngrams = tuple[np.ndarray, np.ndarray]  # a text's distinct keys, ascending, and 1 + the log of their counts


@dataclass(frozen=True)
class Lexical:
    """A text's vector has `(1 + log count) * scale` for each known key, and is scaled to unit length."""

    keys: np.ndarray  # [K], ascending
    scales: np.ndarray  # [K]
    weights: np.ndarray  # [K, C]

    def scores(self, texts: Iterable[Ngrams]) -> np.ndarray:
        """`[N, C]`, to add to the head's fused scores. Each text is scored by itself."""
        rows = []
        for keys, counts in texts:
            places = np.minimum(np.searchsorted(self.keys, keys), len(self.keys) - 1)
            known = self.keys[places] == keys
            values = counts[known] * self.scales[places[known]]
            rows.append(values @ self.weights[places[known]] / (np.linalg.norm(values) or 1))
        return np.array(rows, np.float32).reshape(-1, self.weights.shape[1])


def ngrams(reader: Reader, texts: Sequence[Text]) -> Iterator[Ngrams]:
    """The n-grams of single texts, from the same tokens as the reader's model gets."""
    space = " " * reader.layouts[0].spaces[0]
    for start in range(0, len(texts), _BLOCK):
        prepared = reader.prepared(texts[start : start + _BLOCK])
        ids, lengths = token_ids(
            [space + str(text)[:MAX_CHARACTERS].strip() for text in prepared], reader.encoder.tokenizer
        )
        for tokens in np.split(ids.astype(np.int64), lengths.cumsum()[:-1]):
            bigrams = FIRST_BIGRAM + (tokens[:-1] * BIGRAM_FACTOR + tokens[1:]) % BIGRAM_BUCKETS
            keys, counts = np.unique(np.concatenate([tokens, bigrams]), return_counts=True)
            yield keys.astype(np.int32), 1 + np.log(counts, dtype=np.float32)
