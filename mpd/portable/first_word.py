"""Byte-pair encoding of a text's first word in a graph.

`wording` puts a space before a text. Where a template starts with the text, the graph's input has none, and a
byte-level tokenizer splits the first word differently.
"""

import json
import re

import numpy as np
from tokenizers import Tokenizer

from mpd.export.graph import INT64
from mpd.export.head import key_finder
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import spellings

MAX_BYTES = 20  # that are read of the word; each takes a round of merging
_LETTERS = re.compile(rb"[A-Za-z\x80-\xff]+")


def first_word_spaced(g: StandardGraph, tokenizer: Tokenizer, tokens: Tokens) -> tuple[str, str]:
    """`[B, L]` whether each token is of the first word, and that word's ids after a space, padded with -1."""
    pieces = spellings(tokenizer)
    is_word = np.array([bool(_LETTERS.fullmatch(piece)) for piece in pieces])
    ends = g("And", g("Not", g("Gather", is_word, tokens.ids)), tokens.present)
    in_word = g("And", g("Equal", g("CumSum", g("Cast", ends, to=INT64), 1), 0), tokens.present)

    by_spelling = {piece: token for token, piece in enumerate(pieces)}
    spelt = np.full((len(pieces), MAX_BYTES), -1, np.int32)
    for token in np.flatnonzero(is_word):
        octets = pieces[token][:MAX_BYTES]
        spelt[token, : len(octets)] = [by_spelling[bytes([octet])] for octet in octets]
    symbols = g("Flatten", g("Where", g("Unsqueeze", in_word, [2]), g.table(spelt, tokens.ids, INT64), -1))
    present = g("Cast", g("GreaterOrEqual", symbols, 0), to=INT64)
    columns = g(
        "Where", g("Less", symbols, 0), MAX_BYTES + 1, g("Min", g("CumSum", present, 1), MAX_BYTES + 1)
    )
    blank = g("Add", g("Mul", tokens.count, 0), [by_spelling[b" "], *[-1] * (MAX_BYTES + 1)])
    word = g("Slice", g("ScatterElements", blank, columns, symbols, axis=1), [0], [-1], [1])
    return in_word, _merged(g, tokenizer, word)


def _merged(g: StandardGraph, tokenizer: Tokenizer, word: str) -> str:
    """In each round, the two neighbours whose merge comes first in the tokenizer's list become one."""
    vocabulary, merges = tokenizer.get_vocab(), json.loads(tokenizer.to_str())["model"]["merges"]
    size, columns = len(spellings(tokenizer)) + 1, np.arange(MAX_BYTES + 1)
    pairs = [vocabulary[first] * size + vocabulary[second] for first, second in merges[::-1]]
    results = np.array([-1, *(vocabulary[first + second] for first, second in merges[::-1])], np.int32)
    find = key_finder(g, np.array(pairs))
    for _ in range(MAX_BYTES):
        following = g("Pad", g("Slice", word, [1], [2**31], [1]), [0, 0, 0, 1], -1)
        priorities = find(g("Add", g("Mul", word, size), following))
        best, result = (
            g("ArgMax", priorities, axis=1),
            g.table(results, g("ReduceMax", priorities, [1]), INT64),
        )
        merged = g("Where", g("Equal", columns, best), result, following)
        word = g("Where", g("Or", g("Less", result, 0), g("Less", columns, best)), word, merged)
    return word
