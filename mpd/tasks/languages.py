"""Detecting the language of the training texts, and built-in templates for languages other than English."""

import random
import re
import unicodedata
from collections.abc import Callable, Sequence

from tokenizers import Tokenizer

from mpd.prompts.preparation import without_html
from mpd.texts import Text

UNKNOWN_LANGUAGE = "und"
SAMPLE_TEXTS = 256
SAMPLE_CHARACTERS, MARKUP_CHARACTERS = 400, 100_000  # of each text: after its HTML is removed, and before
MIN_FOREIGN_SHARE = 0.2  # of the texts, for the multilingual models to be chosen
MAX_ENGLISH_TOKENS_PER_WORD = 1.3  # RoBERTa needs about 1.1 for English, and about 2 for German or Spanish
MAX_FOREIGN_TOKEN_RATIO = 0.85  # XLM-R's tokens over RoBERTa's: about 1.1 for English, and 0.7 for German

_ADDRESS = re.compile(r"[@#_]|://|^www\.")  # in a handle, hashtag, identifier, e-mail address or URL


def detect_language(texts: Sequence[Text], english: Tokenizer, multilingual: Callable[[], Tokenizer]) -> str:
    """The ISO 639-1 code of the language that should choose the models: "en" unless many texts are not.

    A text is foreign if the English tokenizer breaks up its words and the multilingual one needs clearly
    fewer tokens. Names and jargon, which both break up, are not. A statistical detector is often wrong about
    short texts, so it only names the language of the foreign ones. `multilingual` is called only if needed.
    """
    sample = _sample(texts)
    if not sample:
        return "en"
    needed = max(MIN_FOREIGN_SHARE * len(sample), min(2, len(sample)))
    counts = zip(sample, _token_counts(english, sample), strict=True)
    broken = [
        (text, count) for text, count in counts if count > MAX_ENGLISH_TOKENS_PER_WORD * len(text.split())
    ]
    if len(broken) < needed:
        return "en"
    others = _token_counts(multilingual(), [text for text, _ in broken])
    foreign = [
        text
        for (text, count), other in zip(broken, others, strict=True)
        if other < MAX_FOREIGN_TOKEN_RATIO * count
    ]
    return _name_language(foreign) if len(foreign) >= needed else "en"


def _sample(texts: Sequence[Text]) -> list[str]:
    """The words of a random sample, in lower case and without markup, addresses, numbers and symbols."""
    chosen = random.Random(0).sample(texts, min(len(texts), SAMPLE_TEXTS))
    sample = []
    for part in (part for text in chosen for part in ([text] if isinstance(text, str) else text)):
        words = without_html(part[:MARKUP_CHARACTERS])[:SAMPLE_CHARACTERS].lower().split()
        plain = unicodedata.normalize("NFC", " ".join(word for word in words if not _ADDRESS.search(word)))
        sample.append(" ".join("".join(c if _is_letter(c) else " " for c in plain).split()))
    return list(filter(None, sample))


def _is_letter(character: str) -> bool:
    """Vowel signs count, but not the selector that follows an emoji."""
    return unicodedata.category(character)[0] in "LM" and character != "\ufe0f"


def _token_counts(tokenizer: Tokenizer, texts: list[str]) -> list[int]:
    return [len(tokenizer.encode(f" {text}", add_special_tokens=False)) for text in texts]


def _name_language(texts: list[str]) -> str:
    from langdetect import PROFILES_DIRECTORY, DetectorFactory, LangDetectException

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)
    detector = factory.create()
    detector.append(" ".join(texts))
    try:
        return detector.detect().partition("-")[0]
    except LangDetectException:  # it knows none of the letters
        return UNKNOWN_LANGUAGE
