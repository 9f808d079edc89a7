"""What a text's words say about its novelty, for classifiers that have no sentence vector.

A masked model's states reflect style as much as subject. With few training rows, a review in another style
lies far from them, while lower-case gibberish lies near. Two measures of the words correct that: how far
their embeddings point away from the training texts' words, and how many tokens are fragments of words.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer

from mpd.encoders import Encoder
from mpd.prompts.rarity import fragments
from mpd.texts import Text

SAMPLE = 1000  # characters of a text that are examined, from its start
COMMON_WORDS = 2000  # at the start of a vocabulary, which is sorted by frequency; these are weighted down
_BLOCK = 8192  # embeddings that are read at once


def fit_wording(encoder: Encoder, texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray]:
    """Each token's cosine `[V]` with the texts' mean word embedding, and their leave-one-out `wording`."""
    tokenizer = encoder.tokenizer
    weights, size = token_weights(tokenizer)[0], tokenizer.get_vocab_size()
    centre = encoder.word_rows(np.arange(0, size, -(-size // _BLOCK)))[0].mean(axis=0)

    def embeddings(ids: np.ndarray) -> np.ndarray:
        return _unit(encoder.word_rows(ids)[0] - centre)

    words = _words(tokenizer, texts)
    sums = np.array([weights[ids] @ embeddings(ids) if len(ids) else 0 * centre for ids in words])
    total = sums.sum(axis=0)
    blocks = np.split(np.arange(size), range(_BLOCK, size, _BLOCK))
    cosines = np.concatenate([embeddings(ids) @ _unit(total) for ids in blocks]).astype(np.float16)
    measures = wording(cosines, tokenizer, texts)
    measures[:, 0] = -(sums * _unit(total - sums)).sum(axis=1) / [weights[ids].sum() + 1 for ids in words]
    return cosines, measures


def wording(cosines: np.ndarray, tokenizer: Tokenizer, texts: Sequence[Text]) -> np.ndarray:
    """`[N, 2]`: each text's negated mean cosine, and its share of fragments. Both grow with novelty."""
    weights, fragment = token_weights(tokenizer)
    return np.array(
        [
            (
                -(weights[ids] * cosines[ids]).sum() / (weights[ids].sum() + 1),
                fragment[ids].sum() / (len(ids) + 2),
            )
            for ids in _words(tokenizer, texts)
        ]
    )


def _words(tokenizer: Tokenizer, texts: Sequence[Text]) -> list[np.ndarray]:
    """Each text's tokens that have letters."""
    weights = token_weights(tokenizer)[0]
    parts = ([text] if isinstance(text, str) else text for text in texts)
    joined = ["".join(f" {part[:SAMPLE].strip()}" for part in each) for each in parts]
    rows = (
        np.array(row.ids, np.int64) for row in tokenizer.encode_batch_fast(joined, add_special_tokens=False)
    )
    return [ids[weights[ids] > 0] for ids in rows]


@lru_cache(maxsize=8)
def token_weights(tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """`[V]` each: a token's weight, or 0 if it is not letters, and whether it is a fragment of a word."""
    letters = np.zeros(tokenizer.get_vocab_size(), bool)
    for piece, token in tokenizer.get_vocab().items():
        letters[token] = piece.lstrip("#▁Ġ").isalpha()
    rank = np.minimum(letters.cumsum(), COMMON_WORDS)
    return letters * np.log1p(rank / 100) / np.log1p(COMMON_WORDS / 100), fragments(tokenizer)


def _unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
