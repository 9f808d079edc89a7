"""Detecting the language of the training texts, and built-in templates for languages other than English."""

import random
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tokenizers import Tokenizer

from mpd.errors import require
from mpd.prompts.preparation import without_html
from mpd.tasks.label_words import choose_words, is_opinion
from mpd.tasks.task import Task
from mpd.texts import Text

UNKNOWN_LANGUAGE = "und"
SAMPLE_TEXTS = 256
SAMPLE_CHARACTERS, MARKUP_CHARACTERS = 400, 100_000  # of each text: after its HTML is removed, and before
MIN_FOREIGN_SHARE = 0.2  # of the texts, for the multilingual models to be chosen
MAX_ENGLISH_TOKENS_PER_WORD = 1.3  # RoBERTa needs about 1.1 for English, and about 2 for German or Spanish
MAX_FOREIGN_TOKEN_RATIO = 0.85  # XLM-R's tokens over RoBERTa's: about 1.1 for English, and 0.7 for German

_ADDRESS = re.compile(r"[@#_]|://|^www\.")  # in a handle, hashtag, identifier, e-mail address or URL

# Each language's "It was", "All in all" and "Topic", and its terrible, bad, okay, great and amazing.
_PHRASES = {
    "de": ("Das ist", "Ich finde das", "Thema", "schrecklich schlecht normal toll super"),
    "es": ("Esto es", "Me parece", "Tema", "horrible malo normal genial excelente"),
    "fr": ("C'est", "Je trouve ça", "Sujet", "horrible mauvais normal super excellent"),
    "it": ("Questo è", "Mi sembra", "Tema", "terribile brutto normale bello fantastico"),
    "nl": ("Dat is", "Ik vind het", "Onderwerp", "vreselijk slecht normaal leuk geweldig"),
    "pt": ("Isso é", "Eu acho", "Tema", "horrível ruim normal ótimo excelente"),
}
_GRADES = {"terrible": 0, "bad": 1, "okay": 2, "good": 3, "great": 3, "amazing": 4}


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
    require("train", "langdetect")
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


def task_in(language: str, task: Task, classes: Sequence[Any], pairs: bool) -> Task:
    """`task` with built-in templates in that language, or of punctuation alone, unless it has its own."""
    if task.templates:
        return task
    if pairs:
        return replace(task, templates=["{text}? {mask}, {text2}"])
    if language not in _PHRASES:
        return replace(task, templates=["{mask} : {text}", "{text} ( {mask} )"])
    it_is, i_find, topic, grades = _PHRASES[language]
    if not (task.regression or is_opinion(classes)):
        return replace(task, templates=[f"[ {topic} : {{mask}} ] {{text}}", f"{{text}} {topic} : {{mask}}."])
    english = choose_words(task, classes, pairs=False) or []
    translated = {word: grades.split()[grade] for word, grade in _GRADES.items()}
    words = {
        label: [translated.get(word, word) for word in found]
        for label, found in zip(classes, english, strict=True)
    }
    templates = [f"{{text}} {it_is} {{mask}}.", f"{{text}} {i_find} {{mask}}."]
    return replace(task, templates=templates, label_words=words)
