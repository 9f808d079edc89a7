"""The features on which a static student is fitted, and the table that the fitted weights make.

A token's scores are the sum of two parts. One is linear in the sentence model's vector for that token, so it
generalises to tokens that the training texts lack. The other is the token's own.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from mpd.encoders import Encoder
from mpd.export.cache import cache_folder, cached_array
from mpd.head import Head
from mpd.prompts import PADDING, TEXT, Prompts
from mpd.sparse import SparseMatrix
from mpd.static import SLOTS, bigram_slots
from mpd.static.export import StaticTable
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text

TOKEN_PRIOR, BIGRAM_PRIOR = 0.6, 0.4  # prior standard deviations, relative to that of the shared part
MAX_WEIGHTS = 500_000  # for tokens, and again for bigrams, the commonest first; it bounds time and memory
MAX_BIGRAMS = 50_000
TOPIC_WIDTH = 64  # principal components of the vectors, kept beside the scores for novelty
SCORE_SCALE = 0.01  # the scores are stored this small, so that they hardly affect novelty
_BLOCK = 4096  # tokens that the sentence model encodes at once

# For augmentation:
MAX_SPAN = 8  # words; short spans show what single words do, and are quick to label
KEEP_RATES = 0.4, 0.9  # the lowest and the highest probability that word dropout keeps a word
SHARES = 0.35, 0.15, 0.5  # of the augmented texts: one span, spans from two texts, and word dropout

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class BagOfTokens:
    """Counts of each text's tokens and bigrams, divided by the square root of its length."""

    tokens: SparseMatrix  # [N, V]
    bigrams: SparseMatrix  # [N, SLOTS]

    @classmethod
    def of(cls, blocks: Iterable[Prompts], vocabulary_size: int) -> "BagOfTokens":
        tokens, bigrams = [], []
        for prompts in blocks:
            present, weights = prompts.owners != PADDING, prompts.lengths.astype(np.float32) ** -0.5
            tokens.append(_counts(prompts.input_ids, present, weights, vocabulary_size))
            bigrams.append(_counts(bigram_slots(prompts.input_ids), present, weights, SLOTS))
        return cls(SparseMatrix.stacked(tokens), SparseMatrix.stacked(bigrams))


@dataclass(frozen=True)
class StaticFeatures:
    """Turns bags of tokens into features for logistic regression, and its weights into a table."""

    vectors: np.ndarray  # [V, H]
    tokens: np.ndarray  # those that get scores of their own
    bigrams: np.ndarray  # the slots of those that do

    @classmethod
    def fit(cls, train: BagOfTokens, source: Encoder, classes: int) -> "StaticFeatures":
        """From the training texts and the sentence model `source`."""
        most = MAX_WEIGHTS // classes
        return cls(
            _idf_weighted(token_vectors(source), train.tokens),
            _commonest(train.tokens, 1, most),
            _commonest(train.bigrams, 2, min(most, MAX_BIGRAMS)),
        )

    def blocks(self, bags: BagOfTokens) -> list[Any]:
        """The features, side by side: summed vectors, tokens, bigrams, and a constant for the biases."""
        return [
            bags.tokens @ self.vectors,
            bags.tokens.take_columns(self.tokens).multiply(TOKEN_PRIOR),
            bags.bigrams.take_columns(self.bigrams).multiply(BIGRAM_PRIOR),
            np.ones((bags.tokens.shape[0], 1), np.float32),
        ]

    def student(self, train: list[Any], weights: np.ndarray, space: LabelSpace) -> tuple[StaticTable, Head]:
        """From the training `blocks` and their weights: the table, and a head on its first columns."""
        shared, own, bigrams, biases = np.split(weights, np.cumsum([block.shape[1] for block in train[:-1]]))
        scores = self.vectors @ shared
        scores[self.tokens] += TOKEN_PRIOR * own
        axes = np.linalg.eigh(train[0].T @ train[0]).eigenvectors[:, -TOPIC_WIDTH:]
        tokens = np.hstack([SCORE_SCALE * scores, self.vectors @ axes])
        head = Head.linear(space, np.eye(scores.shape[1], tokens.shape[1]) / SCORE_SCALE, biases[0])
        return StaticTable(tokens, SCORE_SCALE * BIGRAM_PRIOR * bigrams, self.bigrams), head


def token_vectors(encoder: Encoder) -> np.ndarray:
    """`[V, H]`: the sentence model's vector for each token alone. It is cached on disk."""

    def compute() -> np.ndarray:
        log.info("Reading every token with %s. This is done once.", encoder.spec.model)
        tokens = np.arange(encoder.tokenizer.get_vocab_size())
        blocks = np.split(tokens, range(_BLOCK, len(tokens), _BLOCK))
        vectors = [encoder.encode(_one_token_prompts(ids, encoder))["pooled"] for ids in blocks]
        return np.concatenate(vectors).astype(np.float16)

    path = cache_folder() / "word-pieces" / f"{encoder.spec.hash[:16]}.safetensors"
    return cached_array(path, compute).astype(np.float32)


def augmented_texts(texts: Sequence[Text], count: int, seed: int) -> list[str]:
    """Up to `count` distinct augmented texts. Pairs are not augmented, as each text depends on the other."""
    rng = np.random.default_rng(seed)
    split = [words for text in texts if isinstance(text, str) and len(words := text.split()) > 1]

    def span() -> str:
        words = split[rng.integers(len(split))]
        length = rng.integers(1, min(MAX_SPAN, len(words) - 1) + 1)
        start = rng.integers(len(words) - length + 1)
        return " ".join(words[start : start + length])

    def word_dropout() -> str:
        words = split[rng.integers(len(split))]
        return " ".join(compress(words, rng.random(len(words)) < rng.uniform(*KEEP_RATES)))

    methods = span, lambda: f"{span()} {span()}", word_dropout
    augmented = (methods[index]() for index in rng.choice(len(methods), count if split else 0, p=SHARES))
    return list(filter(None, dict.fromkeys(augmented)))


def _one_token_prompts(tokens: np.ndarray, encoder: Encoder) -> Prompts:
    special = encoder.spec.special
    ids = np.tile([*special.start, 0, *special.end], (len(tokens), 1))
    ids[:, len(special.start)] = tokens
    positions = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    return Prompts(ids, positions, np.full_like(ids, TEXT), ids[:, :0])


def _counts(columns: np.ndarray, present: np.ndarray, weights: np.ndarray, width: int) -> SparseMatrix:
    rows = np.nonzero(present)[0]
    return SparseMatrix.summed(rows, columns[present], weights[rows], (len(columns), width))


def _commonest(bag: SparseMatrix, fewest: int, most: int) -> np.ndarray:
    """Up to `most` columns that are in at least `fewest` texts."""
    counts = np.bincount(bag.columns, minlength=bag.shape[1])
    return np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts >= fewest))]


def _idf_weighted(vectors: np.ndarray, bag: SparseMatrix) -> np.ndarray:
    """The vectors centred, with common tokens weighted down, and scaled so that texts' sums have length 1."""
    counts = np.bincount(bag.columns, minlength=bag.shape[1])
    idf = np.log((2 + bag.shape[0]) / (1 + counts)).astype(np.float32)
    vectors = (vectors - vectors[counts > 0].mean(axis=0)) * np.sqrt(idf)[:, None]
    return vectors / max(np.sqrt(((bag @ vectors) ** 2).sum(axis=1).mean()), 1e-6)
