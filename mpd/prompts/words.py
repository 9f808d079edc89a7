"""Tokenising texts. With a BERT WordPiece tokenizer, each word is tokenised once and cached.

A static classifier spends most of its time on tokenising, and most words recur.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from mpd.prompts.wordpiece import ID, PieceTable

MAX_WORDS, LONGEST_WORD = 200_000, 40  # the cache's limits, in words and characters: about 30 MB
MANY_TEXTS = 256  # from this many, the vectorised tokenizer is quicker than the cache


class WordCache(dict[str, bytes]):
    """A cache from each space-separated word to its token ids, as bytes. Safe from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.lowercase = tokenizer.normalizer.lowercase

    @cached_property
    def table(self) -> PieceTable:
        return PieceTable(self.tokenizer)

    def __missing__(self, word: str) -> bytes:
        # The normalizer only lower-cases an ASCII word, and WordPiece keeps a known word whole.
        plain = word.isascii() and word.isalpha() and len(word) <= LONGEST_WORD
        whole = self.tokenizer.token_to_id(word.lower() if self.lowercase else word) if plain else None
        if whole is None:
            ids = np.array(self.tokenizer.encode(word, add_special_tokens=False).ids, ID).tobytes()
        else:
            ids = whole.to_bytes(ID.itemsize, "little")
        if len(word) <= LONGEST_WORD:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = ids
        return ids


@lru_cache(maxsize=8)
def word_cache(tokenizer: Tokenizer) -> WordCache | None:
    """The tokenizer's word cache; None if a word's tokens could depend on its neighbours."""
    word_by_word = (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.model, models.WordPiece)
        and not (tokenizer.get_added_tokens_decoder() or tokenizer.padding or tokenizer.truncation)
    )
    return WordCache(tokenizer) if word_by_word else None


def token_ids(texts: Sequence[str], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated token ids of all the texts, and each text's number of tokens."""
    if (cache := word_cache(tokenizer)) is None:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(rows), ID), np.array(list(map(len, rows)))
    look_up, join = cache.__getitem__, b"".join
    if len(texts) >= MANY_TEXTS:
        return cache.table.token_ids(texts, look_up)
    rows_as_bytes = [join(map(look_up, text.split(" "))) for text in texts]
    return np.frombuffer(join(rows_as_bytes), ID), np.array(list(map(len, rows_as_bytes))) // ID.itemsize
