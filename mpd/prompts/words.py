"""From texts to token ids. For BERT's kind of tokenizer, each word is tokenised once and cached.

Tokenising costs a static classifier more than all the rest of its work, and most words recur.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import chain

import numpy as np
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from mpd.prompts.wordpiece import ID, PieceTable

MAX_WORDS, LONGEST_WORD = 200_000, 40  # the cache's limits, in words and characters: about 30 MB
MANY_TEXTS = 256  # from this many, the vectorised tokenizer is quicker than the cache


class Spellings(dict[str, bytes]):
    """A cache from each space-separated word to its token ids, as bytes. Safe from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.lowers = tokenizer.normalizer.lowercase

    @cached_property
    def table(self) -> PieceTable:
        return PieceTable(self.tokenizer)

    def __missing__(self, word: str) -> bytes:
        # The normalizer only lowers ASCII letters, and WordPiece takes a whole word if it has it.
        plain = word.isascii() and word.isalpha() and len(word) <= LONGEST_WORD
        whole = self.tokenizer.token_to_id(word.lower() if self.lowers else word) if plain else None
        if whole is None:
            spelling = np.array(self.tokenizer.encode(word, add_special_tokens=False).ids, ID).tobytes()
        else:
            spelling = whole.to_bytes(ID.itemsize, "little")
        if len(word) <= LONGEST_WORD:
            if len(self) >= MAX_WORDS:
                self.clear()
            self[word] = spelling
        return spelling


@lru_cache(maxsize=8)
def spellings_of(tokenizer: Tokenizer) -> Spellings | None:
    """The tokenizer's word cache; None if a word's tokens could depend on its neighbours."""
    by_words = (
        isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
        and isinstance(tokenizer.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        and isinstance(tokenizer.model, models.WordPiece)
        and not (tokenizer.get_added_tokens_decoder() or tokenizer.padding or tokenizer.truncation)
    )
    return Spellings(tokenizer) if by_words else None


def token_ids(texts: Sequence[str], tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """All the texts' tokens, one text after another, and how many each text has."""
    if (spellings := spellings_of(tokenizer)) is None:
        rows = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
        return np.fromiter(chain.from_iterable(rows), ID), np.array(list(map(len, rows)))
    spell, join = spellings.__getitem__, b"".join
    if len(texts) >= MANY_TEXTS:
        return spellings.table.token_ids(texts, spell)
    spelt = [join(map(spell, text.split(" "))) for text in texts]
    return np.frombuffer(join(spelt), ID), np.array(list(map(len, spelt))) // ID.itemsize
