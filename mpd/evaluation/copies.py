"""Grouping texts that are repeats or near copies of each other, in near-linear time.

Two texts are near copies if their character 4-grams overlap enough, by IDF-weighted Jaccard similarity, and
most of their characters come in the same order. Words with digits are ignored, and so are short clauses,
which are mostly greetings and signatures. MinHash proposes the pairs to compare.

Copies in a sample can mean two things, and the sample can't tell which. If the same messages will keep
coming, every row is an independent draw from the traffic. If new messages will come instead, each group is
one draw. So a promise must pass two tests, one for each reading, and then holds under either at no cost in
confidence. Where there are no copies, the two tests are the same.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.inference.seen import text_hashes
from mpd.texts import Text, text_key

SIMILARITY = 0.5
ROOT_SIMILARITY = 0.4  # of two groups' first texts, so that a chain of small edits can't join unlike texts
IN_ORDER = 0.8  # the share of two texts' characters that they must have in the same order
HASHES, SHARED_HASHES = 32, 10  # two texts are compared in full only if they share this many MinHash values
# The floor lets a very frequent message count. The cap stops a rare name from outweighing the message.
MIN_IDF, MAX_IDF = 0.5, 3.0
GRAM, BITS = 4, 20  # characters in an n-gram, and bits in its hash
SHORT_CLAUSES = 4, 2  # words: clauses of up to this length are ignored, if the text has a longer one
MAX_CHARACTERS = 1000  # of a longer text, the start and the end are compared
BLOCK = 4096  # texts that are hashed at once

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # each character is a word
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s!-/:-@\[-`{{-~\u2010-\u2027{_UNSPACED}]+")
_CLAUSE_END = re.compile(r"[,.:;!?\])](?:\s|$)|\s[-\u2013\u2014(\[]|[\u3001\u3002\uff01\uff0c\uff1a\uff1f]")
_DIGIT = re.compile(r"\d")


@dataclass(frozen=True)
class Sample:
    """Which of N rows may test a classifier."""

    groups: np.ndarray  # [N], the group of near copies that each row is in
    traffic: np.ndarray  # [N] mask: every row, less the one occurrence of each text that was trained on
    new: np.ndarray  # [N] mask: one row of each group that holds no training text

    @classmethod
    def of(
        cls, texts: Sequence[Text], seen: np.ndarray, training: Sequence[Text] = (), seed: int = 0
    ) -> "Sample":
        """`seen[N]` marks training texts. Near copies are also found of the texts in `training`."""
        groups, trained_groups = np.split(copy_groups([*texts, *training]), [len(texts)])
        rows, traffic = np.flatnonzero(seen), np.ones(len(texts), bool)
        traffic[rows[one_per_group(text_hashes(texts[row] for row in rows.tolist()), seed)]] = False
        is_new = ~np.isin(groups, np.concatenate([trained_groups, groups[rows]]))
        return cls(groups, traffic, one_per_group(groups, seed) & is_new)


def copy_groups(texts: Sequence[Text]) -> np.ndarray:
    """`[N]`: each text's group, numbered from 0. Two pairs are copies only if both of their texts are."""
    if not texts:
        return np.zeros(0, int)
    if isinstance(texts[0], tuple):
        first, second = (copy_groups([pair[side] for pair in texts]) for side in (0, 1))
        return np.unique(first * len(texts) + second, return_inverse=True)[1]
    distinct: dict[str, int] = {}
    rows = {text: distinct.setdefault(_normalised(str(text)), len(distinct)) for text in dict.fromkeys(texts)}
    return np.unique(_components(list(distinct))[[rows[text] for text in texts]], return_inverse=True)[1]


def one_per_group(groups: np.ndarray, seed: int = 0) -> np.ndarray:
    """`[N]`: a mask of one random row from each group."""
    order = np.random.default_rng(seed).permutation(len(groups))
    chosen = np.zeros(len(groups), bool)
    chosen[order[np.unique(groups[order], return_index=True)[1]]] = True
    return chosen


def common_length(first: str, second: str) -> int:
    """The length of the longest common subsequence, by the bit-parallel algorithm."""
    places: dict[str, int] = {}
    for place, character in enumerate(first):
        places[character] = places.get(character, 0) | 1 << place
    unmatched = every = (1 << len(first)) - 1
    for character in second:
        matches = unmatched & places.get(character, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & every
    return len(first) - unmatched.bit_count()


def _normalised(text: str) -> str:
    """The words by which a text is compared, padded to at least one n-gram."""
    if len(text) > MAX_CHARACTERS:
        text = f"{text[: MAX_CHARACTERS // 2]} {text[-MAX_CHARACTERS // 2 :]}"
    text = str(text_key(text.replace("\n", ". "))).casefold()
    clauses = [_WORD.findall(clause) for clause in _CLAUSE_END.split(text)]
    if _DIGIT.search(text):
        clauses = [[word for word in words if not _DIGIT.search(word)] for words in clauses]
    short = next((length for length in SHORT_CLAUSES if length < max(map(len, clauses))), 0)
    kept = [words for words in clauses if len(words) > short]
    return f" {' '.join(word for words in kept for word in words) or text} ".ljust(GRAM)


def _ngrams(texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The hashes of each text's distinct n-grams, end to end, and how many each text has."""
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "replace"), "<u4")
    owners = np.repeat(np.arange(len(texts)), list(map(len, texts)))
    count = len(characters) - GRAM + 1
    hashes = np.zeros(count, np.uint64)
    for offset in range(GRAM):
        hashes = (hashes + characters[offset : offset + count]) * np.uint64(0x9E3779B97F4A7C15)
    keys = (owners[:count] << BITS) + (hashes >> np.uint64(64 - BITS)).astype(np.int64)
    keys = np.sort(keys[owners[:count] == owners[GRAM - 1 :]])
    keys = keys[np.diff(keys, prepend=-1) > 0]
    return (keys % 2**BITS).astype(np.int32), np.bincount(keys >> BITS)


def _components(texts: list[str]) -> np.ndarray:
    """`[N]`: for each text, the index of the first text of its group."""
    blocks = [_ngrams(texts[start : start + BLOCK]) for start in range(0, len(texts), BLOCK)]
    terms, sizes = (np.concatenate(parts) for parts in zip(*blocks, strict=True))
    counts = np.bincount(terms)
    terms = (np.cumsum(counts > 0, dtype=np.int32) - 1)[terms]
    weights = np.clip(np.log(len(texts) / counts[counts > 0]), MIN_IDF, MAX_IDF).astype(np.float32)
    starts = sizes.cumsum() - sizes
    totals, by_text = np.add.reduceat(weights[terms], starts).tolist(), np.split(terms, starts[1:])
    parents, marked = list(range(len(texts))), np.zeros_like(weights)

    def root(row: int) -> int:
        while parents[row] != row:
            parents[row] = parents[parents[row]]
            row = parents[row]
        return row

    def similarity(a: int, b: int) -> float:
        marked[by_text[a]] = weights[by_text[a]]
        shared = float(marked[by_text[b]].sum())
        marked[by_text[a]] = 0
        return shared / (totals[a] + totals[b] - shared)

    for a, b in _candidates(terms, starts, weights):
        first, second = sorted((root(a), root(b)))
        if first == second or similarity(a, b) < SIMILARITY or similarity(first, second) < ROOT_SIMILARITY:
            continue
        if 2 * common_length(texts[a], texts[b]) >= IN_ORDER * (len(texts[a]) + len(texts[b])):
            parents[second] = first
    return np.array(list(map(root, range(len(texts)))))


def _candidates(terms: np.ndarray, starts: np.ndarray, weights: np.ndarray) -> list[list[int]]:
    """At most `HASHES` pairs for each text: its neighbours when sorted by weighted MinHash values."""
    rng, size = np.random.default_rng(0), len(starts)
    draws = ((rng.exponential(size=len(weights)) / weights).astype(np.float32) for _ in range(HASHES))
    hashes = np.array([np.minimum.reduceat(values[terms], starts) for values in draws])
    signatures, found = np.ascontiguousarray(hashes.T), []
    for index in range(HASHES):
        order = np.lexsort(hashes[[index - 2, index - 1, index]])
        ordered = signatures[order]
        close = np.flatnonzero((ordered[:-1] == ordered[1:]).sum(axis=1) >= SHARED_HASHES)
        a, b = order[close], order[close + 1]
        found.append(np.minimum(a, b) * size + np.maximum(a, b))
    return np.column_stack(np.divmod(np.unique(np.concatenate(found)), size)).tolist()
