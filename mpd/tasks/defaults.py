"""The templates and label words that are used when a task has none of its own."""

from collections.abc import Sequence
from typing import Any

from mpd.tasks.label_words import name_as_words

OPINION = "{text} In summary, it was {mask}.", "{text} All in all, it was {mask}.", "{text} A {mask} review."
TOPIC = "[ Topic : {mask} ] {text}", "[ Category : {mask} ] {text}", "{text} The topic is about {mask}."
REQUEST = "{mask} : {text}", "{text} The answer is a {mask}.", "{text} I want the {mask}."
PAIR = "{text}? {mask}, {text2}", "{text}. {mask}, {text2}", "{text}! {mask}, {text2}"

# Better label words for common class names. They are used only if every class of the task is listed here.
OPINION_WORDS = {
    **dict.fromkeys(("positive", "pos"), "great"),
    **dict.fromkeys(("negative", "neg"), "bad"),
    **dict.fromkeys(("neutral", "mixed"), "okay"),
    "very positive": "amazing",
    "very negative": "terrible",
    **{word: word for word in ("good", "bad", "great", "okay", "terrible")},
}
PAIR_WORDS = {
    **dict.fromkeys(("entailment", "entails", "equivalent", "duplicate", "paraphrase", "same", "yes"), "Yes"),
    **dict.fromkeys(("contradiction", "contradicts", "different", "no"), "No"),
    **{f"not {name}": "No" for name in ("entailment", "equivalent", "duplicate", "paraphrase")},
    **dict.fromkeys(("neutral", "maybe"), "Maybe"),
}


def usual_words(pairs: bool) -> dict[str, str]:
    return PAIR_WORDS if pairs else OPINION_WORDS


def end_words(pairs: bool) -> tuple[str, str]:
    """The label words for the low and the high end of a regression's scale."""
    return ("No", "Yes") if pairs else ("bad", "great")


def is_opinion(classes: Sequence[Any]) -> bool:
    return all(str(name_as_words(label)).lower() in OPINION_WORDS for label in classes)


def template_sets(classes: Sequence[Any], pairs: bool, regression: bool) -> list[Sequence[str]]:
    """The built-in sets of templates, the one most likely to suit the task first."""
    if pairs:
        return [PAIR]
    if regression or is_opinion(classes):
        return [OPINION]
    return [TOPIC, OPINION, REQUEST]
