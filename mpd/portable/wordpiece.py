"""BERT's tokenizer in a graph, which reads a text back from another model's byte-level tokens.

The usual classifier for topics has RoBERTa and a sentence model. With this, its caller still tokenises once.
The whole batch is worked on as one stream, in which padding becomes spaces.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from tokenizers import Tokenizer

from mpd.export.graph import INT64
from mpd.export.head import key_finder
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import spellings, within

_SPACE = ord(" ")
_CODE_POINTS = 0x34000  # those from here on are invisible, private or unassigned, and are dropped
_MAX_MULTIPLIER = 2**38  # in the hash of a piece, a sum of products with code points, which fits 63 bits
_SEPARATOR = "zqj"  # letters that no normalizer changes, and no character becomes


def retokenised(
    g: StandardGraph, tokens: Tokens, source: Tokenizer, target: Tokenizer, characters: int, marker: str
) -> Tokens:
    """The `target`'s tokens for the first `characters` of each text, less any character before a `marker`."""
    pieces = [*spellings(source), b" "]
    read = g("Greater", within(g, source, tokens, characters), 0.0)
    ids = g("Where", read, tokens.ids, len(pieces) - 1)
    octets, origins = _expanded(g, pieces, g("Reshape", ids, [-1]))
    rows = g("Div", origins, g("Shape", ids, start=1))

    leads = g("Not", g("Equal", g("Div", octets, 64), 2))
    points, rows = (g("Compress", values, leads) for values in (_code_points(g, octets), rows))
    if marker:
        marked = g("ReduceMax", g("Cast", g("Equal", _ahead(g, points, 2), ord(marker)), to=INT64), [1])
        points = g("Where", g("Equal", g("Squeeze", marked, [1]), 1), _SPACE, points)
    points, origins = _expanded(g, _normalised(target), g("Min", points, _CODE_POINTS))
    found, kept = _pieces(g, target, points)
    rows = g("Gather", rows, origins)
    return _padded(g, g("Compress", found, kept), g("Compress", rows, kept), g("Shape", ids, end=1))


def _expanded(g: StandardGraph, table: Sequence[Sequence[int]], keys: str) -> tuple[str, str]:
    """Each key's sequence in the table, one after another, and for each value its index in `keys`."""
    sizes, values = np.array(list(map(len, table)), np.int32), np.fromiter(chain(*table), np.int32)
    lengths = g.table(sizes, keys, INT64)
    ends = g("CumSum", lengths, 0)
    total = g("Gather", ends, -1)
    boundaries = _sums(g, ends, g("Expand", 1, g("Shape", ends)), g("Add", total, [1]))
    origins = g("Slice", g("CumSum", boundaries, 0), [0], [-1])
    shifts = g("Sub", g.table(sizes.cumsum(dtype=np.int32), keys, INT64), ends)
    return g.table(values, g("Add", g("Range", 0, total, 1), g("Gather", shifts, origins)), INT64), origins


def _code_points(g: StandardGraph, octets: str) -> str:
    """Decode UTF-8: the code point of the character that starts at each byte."""
    weights, offsets = np.zeros((256, 4), np.int64), np.zeros(256, np.int64)
    for size, first in enumerate((0, 0xC0, 0xE0, 0xF0), 1):
        weights[first:, :size] = 64 ** np.arange(size)[::-1]
        offsets[first:] = weights[first] @ [first, 0x80, 0x80, 0x80]
    sums = g.total(g("Mul", _ahead(g, octets, 4), g("Gather", weights, octets)))
    return g("Max", g("Sub", sums, g("Gather", offsets, octets)), 0)


@lru_cache(maxsize=1)
def _normalised(tokenizer: Tokenizer) -> list[list[int]]:
    """What each code point becomes, with a space wherever the pre-tokenizer would split."""
    characters = ("" if 0xD800 <= point < 0xE000 else chr(point) for point in range(_CODE_POINTS))
    text = tokenizer.normalizer.normalize_str(_SEPARATOR.join(["", *characters, "", ""]))
    words = " ".join(word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(text))
    return [list(map(ord, part)) for part in words.split(_SEPARATOR)[1:-1]]


def _pieces(g: StandardGraph, tokenizer: Tokenizer, points: str) -> tuple[str, str]:
    """WordPiece. For each character: the token that starts there, and whether that token is used."""
    model, space = tokenizer.model, g("Equal", points, _SPACE)
    letters = g("Cast", g("Not", space), to=INT64)
    inside = g("Mul", letters, g("Slice", g("Pad", letters, [1, 0]), [0], [-1]))
    ids, lengths = _longest_matches(g, tokenizer, points, inside)

    # Follow the matches from each word's start. Each round doubles how many are followed.
    reached = starts = g("Sub", letters, inside)
    jumps = g("Add", g("Range", 0, g("Size", points), 1), lengths)
    for _ in range(model.max_input_chars_per_word.bit_length()):
        reached = g("ScatterElements", reached, jumps, reached, reduction="max")
        jumps = g("Gather", jumps, jumps)
    reached = g("Mul", reached, letters)

    # A word is unknown if it is too long. A character where no piece matches counts for that many.
    stuck = g("Where", g("Equal", lengths, 0), g("Mul", reached, model.max_input_chars_per_word), 0)
    words = g("CumSum", starts, 0)
    sizes = _sums(g, words, g("Add", letters, stuck), g("Shape", points))
    unknown = g("Greater", g("Gather", sizes, words), model.max_input_chars_per_word)
    used = g("Greater", g("Where", unknown, starts, reached), 0)
    return g("Where", unknown, tokenizer.token_to_id(model.unk_token), ids), used


def _longest_matches(g: StandardGraph, tokenizer: Tokenizer, points: str, inside: str) -> tuple[str, str]:
    """The id and the length of the longest piece that starts at each character. The length may be 0."""
    prefix, vocabulary = tokenizer.model.continuing_subword_prefix, tokenizer.get_vocab()
    spelt = {
        token: [piece.startswith(prefix), *map(ord, piece.removeprefix(prefix))]
        for piece, token in vocabulary.items()
    }
    longest = max(map(len, spelt.values())) - 1
    multipliers = np.random.default_rng(0).integers(_MAX_MULTIPLIER, size=longest + 1)
    terms = g(
        "Mul", g("Concat", g("Unsqueeze", inside, [1]), _ahead(g, points, longest), axis=1), multipliers
    )
    keys = g("CumSum", terms, 1)  # of each length from 0
    known = np.array([multipliers[: len(values)] @ values for values in spelt.values()])
    ids = g.table(np.array([-1, *spelt], np.int32), key_finder(g, known)(keys), INT64)
    lengths = g("ReduceMax", g("Where", g("Less", ids, 0), 0, np.arange(longest + 1)), [1])
    return g("Squeeze", g("GatherElements", ids, lengths, axis=1), [1]), g("Squeeze", lengths, [1])


def _padded(g: StandardGraph, ids: str, rows: str, count: str) -> Tokens:
    """From a stream of ids, and the row of each among `count[1]`."""
    lengths = _sums(g, rows, g("Expand", 1, g("Shape", rows)), count)
    firsts = g("Gather", g("CumSum", lengths, 0, exclusive=1), rows)
    columns = g("Sub", g("Range", 0, g("Size", rows), 1), firsts)
    blank = g("Expand", -1, g("Concat", count, g("Add", g("ReduceMax", lengths), 1), axis=0))
    at = g("Concat", g("Unsqueeze", rows, [1]), g("Unsqueeze", columns, [1]), axis=1)
    ids = g("ScatterND", blank, at, ids)
    return Tokens.of(g, ids, g("GreaterOrEqual", ids, 0))


def _ahead(g: StandardGraph, values: str, count: int) -> str:
    """`[N, count]`: each value with those that follow it. Spaces follow the last."""
    at = g("Add", g("Unsqueeze", g("Range", 0, g("Size", values), 1), [1]), np.arange(count))
    return g("Gather", g("Pad", values, [0, count], _SPACE), at)


def _sums(g: StandardGraph, groups: str, values: str, count: str) -> str:
    """The sum of the values in each of `count[1]` groups."""
    return g("ScatterElements", g("Expand", 0, count), groups, values, reduction="add")
