"""A WordPiece tokenizer vectorised in numpy, for the ASCII words of many texts at once."""

import string
from collections.abc import Callable, Sequence

import numpy as np
from tokenizers import Tokenizer

ID = np.dtype("<i4")
LONGEST = 15  # bytes of a piece. It is read as two 64-bit numbers, whose last byte marks a continuation.

_SPACE, _LETTER, _MARK = 0, 1, 2
_SPACES, _MARKS = b" \t\n\r", string.punctuation.encode()
_KINDS = bytes(_SPACE if byte in _SPACES else _MARK if byte in _MARKS else _LETTER for byte in range(256))
_PRINTABLE = bytes(byte if 32 < byte < 127 else 0xFF for byte in range(256))  # no piece here holds 0xFF
_MASKS = np.array([b"\xff" * size for size in range(LONGEST + 1)], "S16")
_BEGINS, _CONTINUES, _ONES = np.uint64(0), np.uint64(1 << 63), ~np.uint64(0)
_LOW_MIXER, _HIGH_MIXER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xC2B2AE3D27D4EB4F)  # large and odd
_BUCKET_BITS = 18  # several buckets for each piece of an English vocabulary
_SHIFT = np.uint64(64 - _BUCKET_BITS)


class PieceTable:
    """A hash table of a BERT tokenizer's printable ASCII pieces."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        prefix, keys, ids = tokenizer.model.continuing_subword_prefix, [], []
        for piece, number in tokenizer.get_vocab().items():
            for spelling, flag in (piece, b"\0"), (piece[len(prefix) :] * piece.startswith(prefix), b"\x80"):
                if 0 < len(spelling) <= LONGEST and spelling.isascii() and spelling.isprintable():
                    keys.append(spelling.encode().ljust(LONGEST, b"\0") + flag)
                    ids.append(number)
        lows, highs = np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2).T
        order = np.argsort(hashes := _hashes(lows, highs))
        # The first entry stands for no piece. The last stops every search. Neither matches anything.
        self._hashes = np.pad(hashes[order], 1, constant_values=(np.uint64(0), _ONES))
        self._highs = np.pad(highs[order], 1, constant_values=_ONES)
        self._ids = np.pad(np.array(ids, ID)[order], 1, constant_values=-1)
        self._firsts = np.searchsorted(self._hashes, np.arange(1 << _BUCKET_BITS, dtype=np.uint64) << _SHIFT)
        self._folding = _PRINTABLE.lower() if tokenizer.normalizer.lowercase else _PRINTABLE
        self._longest = min(LONGEST, tokenizer.model.max_input_chars_per_word)

    def token_ids(self, texts: Sequence[str], spell: Callable[[str], bytes]) -> tuple[np.ndarray, np.ndarray]:
        """All the texts' tokens, and how many each has. `spell` tokenises words that the table can't."""
        data, text_ends = _joined(texts)
        starts, ends = _words(data)
        # At each byte, the 16 bytes that start there.
        windows = np.ndarray(len(data) - 15, "V16", data.translate(self._folding), strides=(1,))
        placed = np.full(len(data), -1, ID)  # each token, at a byte of its word, which has bytes enough
        for word in self._place(windows, starts, ends, placed).tolist():
            start, end = starts[word], ends[word]
            ids = np.frombuffer(spell(data[start:end].decode()), ID)
            placed[start:end] = -1
            placed[start : start + len(ids)] = ids
        places = np.flatnonzero(placed >= 0)
        return placed.take(places), np.diff(np.searchsorted(places, text_ends), prepend=0)

    def _place(
        self, windows: np.ndarray, starts: np.ndarray, ends: np.ndarray, placed: np.ndarray
    ) -> np.ndarray:
        """Greedy longest-match tokenisation of all the words. Returns the words for which it fails."""
        sizes = ends - starts
        placed[starts] = whole = self._find(windows[starts], np.minimum(sizes, LONGEST), _BEGINS)
        failed = [np.flatnonzero(sizes > self._longest)]
        words = np.flatnonzero((whole < 0) & (sizes <= self._longest))
        starts, ends, flag = starts[words], ends[words], _BEGINS
        while len(words):
            # Every prefix of every word is looked up. A word's prefixes are adjacent, the shortest first.
            counts = ends - starts
            firsts = counts.cumsum() - counts
            sizes = np.arange(1, counts.sum() + 1) - firsts.repeat(counts)
            found = self._find(windows[starts].repeat(counts), sizes, flag)
            longest = np.maximum.reduceat(sizes * (found >= 0), firsts)
            placed[starts] = found.take(firsts + longest - 1)
            failed.append(words[longest == 0])
            going = np.flatnonzero((longest > 0) & (longest < counts))
            words, starts, ends, flag = words[going], (starts + longest)[going], ends[going], _CONTINUES
        return np.concatenate(failed)

    def _find(self, windows: np.ndarray, sizes: np.ndarray, flag: np.uint64) -> np.ndarray:
        """The id of the piece that is each window's first `sizes` bytes, or -1."""
        halves = windows.view("<u8") & _MASKS.take(sizes).view("<u8")
        highs = halves[1::2] | flag
        hashes = _hashes(halves[::2], highs)
        at = self._firsts.take((hashes >> _SHIFT).view(np.int64))
        stored = self._hashes.take(at)
        early = np.flatnonzero(stored < hashes)
        while len(early):  # linear probing, among the entries of a bucket
            at[early] = following = at.take(early) + 1
            stored[early] = found = self._hashes.take(following)
            early = early.compress(found < hashes.take(early))
        # If the hash and the high half are equal, so is the low half.
        at *= (stored == hashes) & (self._highs.take(at) == highs)
        return self._ids.take(at)


def _joined(texts: Sequence[str]) -> tuple[bytes, np.ndarray]:
    """The texts in UTF-8, between spaces and with padding, and the byte offset at which each one ends."""
    joined = " ".join(["", *texts, " " * LONGEST])
    data, ends = joined.encode(), (np.fromiter(map(len, texts), np.int64, len(texts)) + 1).cumsum()
    if len(data) > len(joined):  # a character's bytes after its first are 0b10xxxxxx, which is below -64
        extra = np.flatnonzero(np.frombuffer(data, np.int8) < -64)
        ends += np.searchsorted(extra - np.arange(len(extra)), ends, side="right")
    return data, ends


def _hashes(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return lows * _LOW_MIXER + highs * _HIGH_MIXER


def _words(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of letters, and each punctuation mark, starts and ends. `data` is space-padded."""
    kinds = np.frombuffer(data.translate(_KINDS), np.uint8)
    before, after = kinds[:-1], kinds[1:]
    breaks = (before & after) != _LETTER
    return np.flatnonzero(breaks & (after != _SPACE)) + 1, np.flatnonzero(breaks & (before != _SPACE)) + 1
