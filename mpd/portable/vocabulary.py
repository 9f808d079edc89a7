"""What each token of a vocabulary spells, since a portable graph sees tokens and no text."""

from functools import lru_cache

import numpy as np
from tokenizers import Tokenizer

from mpd.export.graph import FLOAT
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens

# A byte-level vocabulary writes the printable bytes as themselves, and the others as characters from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTES = {byte: byte for byte in _PRINTABLE} | dict(enumerate(sorted({*range(256)} - {*_PRINTABLE}), 256))
_CONTINUATIONS = bytes(range(0x80, 0xC0))


def is_byte_level(tokenizer: Tokenizer) -> bool:
    """By what it does to a space. A multilingual vocabulary may have Ġ as a letter of Maltese."""
    splitter = tokenizer.pre_tokenizer
    return splitter is not None and any("Ġ" in word for word, _ in splitter.pre_tokenize_str("a b"))


@lru_cache(maxsize=2)
def spellings(tokenizer: Tokenizer) -> list[bytes]:
    """Each token in UTF-8, with the space before it. A byte-level token may hold part of a character."""
    vocabulary, byte_level = tokenizer.get_vocab(), is_byte_level(tokenizer)
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None)
    found = [b""] * (max(vocabulary.values()) + 1)
    for piece, token in vocabulary.items():
        if byte_level:
            found[token] = piece.translate(_BYTES).encode("latin-1", "ignore")
        elif prefix:
            word = f" {piece}" if piece.isalnum() else piece
            found[token] = word.removeprefix(prefix).encode()
        else:
            found[token] = piece.replace("▁", " ").encode()
    return found


def within(g: StandardGraph, tokenizer: Tokenizer, tokens: Tokens, characters: int) -> str:
    """`[B, L]`: 1.0 for the tokens that spell the first so many characters of each text, and otherwise 0."""
    lengths = [min(255, len(piece.translate(None, _CONTINUATIONS))) for piece in spellings(tokenizer)]
    present = g("Cast", tokens.present, to=FLOAT)
    starts = g("CumSum", g("Mul", g.table(np.array(lengths, np.uint8), tokens.ids), present), 1, exclusive=1)
    return g("Where", g("Less", starts, float(characters)), present, 0.0)
