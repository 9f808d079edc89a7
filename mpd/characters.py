"""Normalising what people overlook but tokenizers do not: spaces, accents, capitals and full stops."""

import re
import string
import unicodedata

SPACES = re.compile("[\t\xa0\u1680\u2000-\u200a\u202f\u205f\u3000]")
# A terminal's colours, control codes, the soft hyphen, zero-width spaces, marks of direction, and the BOM.
INVISIBLE = re.compile(
    "\x1b\\[[0-9;]{0,32}m|"
    "[\0-\x08\x0e-\x1b\x1f\x7f\xad\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u206f\ufeff]"
)
# Joiners are spelling in the Arabic and Indic scripts and in emoji, so after those they stay.
_JOINING = "\u0590-\u1cff\u2190-\u2bff\ua800-\uabff\ufb1d-\ufe0f\ufe70-\ufefc\U00010000-\U0001ffff"
STRAY_JOINERS = re.compile(f"(?<![{_JOINING}])[\u200c\u200d]+")
_STRETCH = re.compile(r".{1,160}(?= |\Z)|.{160}", re.DOTALL)

_SMALL_LETTERS = string.ascii_lowercase.encode()
MOSTLY = 0.8  # of the letters; above any ordinary text in the English benchmark sets
_FEWEST_CAPITALS = 3  # so that "OK" and "IT" stay
_CASE_SAMPLE, _ENDING = 200, 32  # characters looked at, from the start and from the end


def stretches(text: str) -> list[str]:
    """The text in parts of up to 160 characters, split before a space where there is one."""
    return _STRETCH.findall(text)


def plain_spacing(text: str) -> str:
    """Replace unusual spaces and line ends with plain spaces, and remove invisible characters."""
    if text.isprintable():  # all the characters to change are unprintable
        return text
    text = STRAY_JOINERS.sub("", INVISIBLE.sub("", SPACES.sub(" ", text)))
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def composed(text: str) -> str:
    """Normalise to NFC, in short parts, since that takes quadratic time in a run of accents."""
    return text if text.isascii() else "".join(unicodedata.normalize("NFC", part) for part in stretches(text))


def mostly_capitals(text: str) -> bool:
    sample = text[:_CASE_SAMPLE]
    encoded = sample.encode("ascii", "ignore")
    small = len(encoded) - len(encoded.translate(None, _SMALL_LETTERS))
    if len(sample) - small < MOSTLY * len(sample):
        return False  # the fast path, which most texts take
    capitals = sum(map(str.isupper, sample))
    return capitals >= _FEWEST_CAPITALS and capitals >= MOSTLY * sum(map(str.isalpha, sample))


def with_full_stop(text: str) -> str:
    """Add a full stop unless punctuation follows the last word. Quotes, brackets and emoji don't count."""
    if not text or text.endswith("."):  # the empty text, which calibrates the label words, stays empty
        return text
    text = text.rstrip()
    for character in reversed(text[-_ENDING:]):
        if character.isalnum():
            return text + ("。" if "\u3040" <= character <= "\u9fff" else ".")  # kana and Chinese characters
        if character not in "\"'%*" and unicodedata.category(character) in ("Po", "Pd"):
            return text
    return f"{text}."
