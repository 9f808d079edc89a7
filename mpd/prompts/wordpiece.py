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
        """All the texts' tokens, and how many each has. `spell` gives those of any other word."""
        encoded = list(map(str.encode, texts))
        data = b" ".join([b"", *encoded, b" " * LONGEST])
        starts, ends = _words(data)
        # At each byte, the 16 bytes that start there.
        windows = np.ndarray(len(data) - 15, "V16", data.translate(self._folding), strides=(1,))
        placed = np.full(len(data), -1, ID)  # tokens, at their words' bytes: a word has no more than that
        for word in self._place(windows, starts, ends, placed).tolist():
            start, end = starts[word], ends[word]
            ids = np.frombuffer(spell(data[start:end].decode()), ID)
            placed[start:end] = -1
            placed[start : start + len(ids)] = ids
        places = np.flatnonzero(placed >= 0)
        text_ends = (np.fromiter(map(len, encoded), np.int64, len(encoded)) + 1).cumsum()
        return placed[places], np.diff(np.searchsorted(places, text_ends), prepend=0)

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
            # Each word's prefixes stand together, the shortest first.
            counts = ends - starts
            firsts = counts.cumsum() - counts
            sizes = np.arange(1, counts.sum() + 1) - firsts.repeat(counts)
            found = self._find(windows[starts].repeat(counts), sizes, flag)
            longest = np.maximum.reduceat(sizes * (found >= 0), firsts)
            placed[starts] = found[firsts + longest - 1]
            failed.append(words[longest == 0])
            going = np.flatnonzero((longest > 0) & (longest < counts))
            words, starts, ends, flag = words[going], (starts + longest)[going], ends[going], _CONTINUES
        return np.concatenate(failed)

    def _find(self, windows: np.ndarray, sizes: np.ndarray, flag: np.uint64) -> np.ndarray:
        """The id of each window's first bytes, or -1. An equal hash and high half mean an equal low half."""
        halves = windows.view("<u8") & _MASKS.take(sizes).view("<u8")
        highs = halves[1::2] | flag
        hashes = _hashes(halves[::2], highs)
        at = self._firsts.take((hashes >> _SHIFT).view(np.int64))
        early = np.flatnonzero(self._hashes.take(at) < hashes)
        while len(early):
            at[early] += 1
            early = early[self._hashes[at[early]] < hashes[early]]
        at *= (self._hashes.take(at) == hashes) & (self._highs.take(at) == highs)
        return self._ids.take(at)


def _hashes(lows: np.ndarray, highs: np.ndarray) -> np.ndarray:
    return lows * _LOW_MIXER + highs * _HIGH_MIXER


def _words(data: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Where each run of letters, and each punctuation mark, starts and ends. `data` is space-padded."""
    kinds = np.frombuffer(data.translate(_KINDS), np.uint8)
    before, after = kinds[:-1], kinds[1:]
    breaks = (before & after) != _LETTER
    return np.flatnonzero(breaks & (after != _SPACE)) + 1, np.flatnonzero(breaks & (before != _SPACE)) + 1
