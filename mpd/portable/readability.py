"""`mpd.prompts.readability` in a graph, which must judge a text by its tokens.

They don't show what the unknown token stands for, or always which character a byte begins. Such doubts are
settled towards reading the text.
"""

import codecs
import unicodedata
from collections import Counter
from collections.abc import Collection
from functools import cache

import numpy as np

from mpd.encoders import Encoder
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import spellings, within
from mpd.prompts import readability

LETTER, OOV_LETTER, SYMBOL, OOV_SYMBOL, PUNCTUATION, OTHER = KINDS = range(6)


def unreadable(g: StandardGraph, encoder: Encoder, tokens: Tokens, learned: Collection[int]) -> str:
    """`[B]`: whether the encoder can't read the text."""
    examined = g("Unsqueeze", within(g, encoder.tokenizer, tokens, readability.MAX_CHARACTERS), [2])
    counts = g.total(g("Mul", g.table(_counts(encoder, learned), tokens.ids), examined))
    letters, oov_letters, symbols, oov_symbols, punctuation = (
        g("Gather", counts, kind, axis=1) for kind in KINDS[:OTHER]
    )
    foreign = g("Greater", oov_letters, g("Mul", letters, float(readability.MAX_OOV_RATIO)))
    nothing_known = g("Equal", g("Add", letters, symbols), 0.0)
    only_punctuation = g("And", g("Equal", oov_symbols, 0.0), g("Greater", punctuation, 0.0))
    return g("Or", foreign, g("And", nothing_known, g("Not", only_punctuation)))


def _counts(encoder: Encoder, learned: Collection[int]) -> np.ndarray:
    """`[V, KINDS]`: how many characters of each kind begin in each token."""

    @cache
    def kind(character: str) -> int:
        category = unicodedata.category(character)
        if character.isalnum() or category in ("So", "Co", "Cn"):
            oov = readability.unreadable(encoder.tokenizer, [character], learned)[0]
            return (LETTER if character.isalpha() else SYMBOL) + int(oov)
        return PUNCTUATION if category[0] in "PS" else OTHER

    @cache
    def kind_of_start(start: bytes) -> int:
        """The usual kind of the characters that begin with these bytes, unless one is a known letter."""
        endings = (bytes([byte, 0xA4, 0xA4]) for byte in range(0x80, 0xC0))
        kinds = Counter(kind(one) for ending in endings for one in (start + ending).decode(errors="ignore"))
        return LETTER if LETTER in kinds else max(kinds, key=kinds.__getitem__, default=OTHER)

    rows = []
    for piece in spellings(encoder.tokenizer):
        whole, used = codecs.utf_8_decode(piece, "ignore", False)
        rest = piece[used:]
        kinds = [*map(kind, whole), kind_of_start(rest) if rest else OTHER]
        rows.append([min(255, kinds.count(one)) for one in KINDS[:OTHER]])
    counts = np.array(rows, np.uint8)
    if (unknown := encoder.spec.special.unknown) is not None:
        counts[unknown] = np.arange(OTHER) == OOV_SYMBOL
    return counts
