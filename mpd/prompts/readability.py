"""Finding the texts that a model cannot read, such as emoji or Thai for an English vocabulary.

A character is out of vocabulary (OOV) if it becomes the unknown token, or if the vocabulary has no words in
its script, only single letters or raw bytes. A text is unreadable if most of its letters are OOV, or if it
has nothing but OOV symbols and punctuation. Typos, codes and gibberish in a known script are
readable: novelty measures how strange they are.
"""

import string
import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import repeat
from operator import contains
from typing import cast

import numpy as np
from tokenizers import Tokenizer, decoders, models

from mpd.texts import Text

MAX_OOV_RATIO = 2  # OOV letters for each known letter; a text with more is unreadable
MAX_CHARACTERS = 2000  # characters of a text that are examined, from its start
MIN_PIECES, MIN_SHARE = 100, 0.02  # a vocabulary knows a script if it has this many pieces, or share, in it
MIN_CJK_PIECES = 1000  # an English vocabulary has a few hundred Chinese characters
MIN_TRAINING_TEXTS, MIN_TRAINING_SHARE = 3, 0.02  # in a script, for a classifier to have learned it

_LATIN, _SYMBOLS = "LATIN", "SYMBOLS"
_ASCII = bytes(range(128))
_NOT_LETTERS = bytes(byte for byte in range(256) if chr(byte) not in string.ascii_letters)
_CACHE_SIZE = 1 << 15  # the most characters whose properties are cached
_LONG_WORD = 100  # WordPiece gives the unknown token for any longer word


def unreadable(tokenizer: Tokenizer, texts: Sequence[Text], learned: Collection[int] = ()) -> np.ndarray:
    """`[N]`: whether each text, or either text of a pair, is unreadable for a model with this tokenizer.

    `learned` are a classifier's `training_scripts`. Their characters count as known even if they are split
    into bytes, as long as they are not the unknown token.
    """
    found = np.zeros(len(texts), bool)
    columns = zip(*texts, strict=True) if len(texts) and isinstance(texts[0], tuple) else [texts]
    for column in cast(Iterable[Sequence[str]], columns):
        # ASCII with a space in it is readable. A static student's speed depends on finding that quickly.
        plain = np.frombuffer(bytes(map(str.isascii, column)), np.bool_)
        spaced = np.frombuffer(bytes(map(contains, column, repeat(" "))), np.bool_)
        for row in np.flatnonzero(~(plain & spaced)).tolist():
            found[row] |= _is_unreadable(column[row][:MAX_CHARACTERS], tokenizer, learned)
    return found


def training_scripts(texts: Sequence[Text]) -> np.ndarray:
    """Ids of the scripts in which several of these texts are mostly written. Emoji count as one script."""
    counts: Counter[str] = Counter()
    for text in dict.fromkeys(texts):
        for part in [text] if isinstance(text, str) else text:
            scripts = Counter(() if part.isascii() else filter(None, map(_script, part[:MAX_CHARACTERS])))
            if len(scripts) > 1:
                del scripts[_SYMBOLS]  # emoji beside words teach nothing about emoji alone
            counts.update(name for name, count in scripts.items() if 4 * count >= scripts.total())
    enough = max(MIN_TRAINING_TEXTS, MIN_TRAINING_SHARE * len(texts))
    common = (name for name, count in counts.items() if count >= enough and name != _LATIN)
    return np.array(sorted(map(_script_id, common)), np.int64)


def _is_unreadable(text: str, tokenizer: Tokenizer, learned: Collection[int]) -> bool:
    if len(text) <= _LONG_WORD and text.isascii() and text.isprintable():
        return False
    words = text.split()
    if len(words) > 2 * (len(text.encode()) - len(text)) + 2:  # so most of the words are ASCII
        return False
    vocabulary, others = _vocabulary(tokenizer), text.encode().translate(None, _ASCII).decode()
    if others and all(map(vocabulary.knows, others)) and any(map(str.isalpha, text)):
        return False
    # Most other texts have enough plain ASCII words to be readable whatever their other characters are.
    plain = "".join([word for word in words if word.isascii() and len(word) <= _LONG_WORD])
    letters = len(plain.encode().translate(None, _NOT_LETTERS))
    if letters and MAX_OOV_RATIO * letters >= len(text) - len(plain):
        return False
    return vocabulary.cannot_read(text, learned)


class _Vocabulary:
    """Tells which characters are in a tokenizer's vocabulary. Safe from several threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._byte_level = isinstance(tokenizer.model, models.BPE) and tokenizer.token_to_id("Ġ") is not None
        self.knows = lru_cache(maxsize=_CACHE_SIZE)(self._knows_character)
        # No vocabulary has this unassigned code point. Unigram does not name its unknown token otherwise.
        name = getattr(tokenizer.model, "unk_token", None)
        probe = tokenizer.model.tokenize("\U000d0000") if isinstance(tokenizer.model, models.Unigram) else []
        self._unknown = probe[0].id if len(probe) == 1 else tokenizer.token_to_id(name or "")

    def cannot_read(self, text: str, learned: Collection[int]) -> bool:
        # One unknown character can make its whole word unknown, so the text itself is tokenised.
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        unknown = {
            place
            for token, span in zip(encoding.ids, encoding.offsets, strict=True)
            if token == self._unknown
            for place in range(*span)
        }
        letters, symbols = Counter[bool](), Counter[bool]()  # counted by whether they are known
        for place, character in enumerate(text):
            script = _script(character)
            if script or character.isalnum() or place in unknown:
                known = place not in unknown and (self.knows(character) or _script_id(script) in learned)
                (letters if character.isalpha() else symbols)[known] += 1
        if letters.total():
            return letters[False] > MAX_OOV_RATIO * letters[True]
        return not symbols[True] and (symbols[False] > 0 or not any(map(_is_punctuation, text)))

    def _knows_character(self, character: str) -> bool:
        """False for a letter whose script has no words in the vocabulary, or a symbol with no token."""
        if not _script(character):
            return True
        encoding = self._tokenizer.encode(character, add_special_tokens=False)
        if self._unknown in encoding.ids:
            return False
        pieces = "".join(self._decoded(piece).lstrip("▁") for piece in encoding.tokens)
        if not character.isalpha():
            return bool(pieces) and "\ufffd" not in pieces and "<0x" not in pieces  # neither is raw bytes
        # The normalizer may have turned it into a letter of another script, such as a plain Latin one.
        script = _script(pieces[0] if pieces[:1].isalpha() else character)
        return script == _LATIN or script in self._scripts

    def _decoded(self, piece: str) -> str:
        return decoders.ByteLevel().decode([piece]) if self._byte_level else piece

    @cached_property
    def _scripts(self) -> set[str]:
        """The scripts in which the vocabulary has words."""
        pieces = {piece.lstrip("#▁Ġ") for piece in self._tokenizer.get_vocab()}
        decoded = (self._decoded(piece) for piece in pieces if not piece.isascii())
        counts = Counter(_script(piece[0]) for piece in decoded if piece[:1].isalpha())
        return {
            script
            for script, count in counts.items()
            if count >= min(MIN_CJK_PIECES if script == "CJK" else MIN_PIECES, MIN_SHARE * len(pieces))
        }


_vocabulary = lru_cache(maxsize=8)(_Vocabulary)


@lru_cache(maxsize=_CACHE_SIZE)
def _script(character: str) -> str:
    """The first word of a letter's Unicode name, such as THAI; SYMBOLS for emoji; otherwise empty."""
    if character.isalpha():
        return unicodedata.name(character, "UNNAMED").partition(" ")[0]
    return _SYMBOLS if unicodedata.category(character) in ("So", "Co", "Cn") else ""


def _script_id(script: str) -> int:
    return zlib.crc32(script.encode())


def _is_punctuation(character: str) -> bool:
    return unicodedata.category(character)[0] in "PS"
