"""Choosing each class's label words: those that the task gives, or else the class's name."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from mpd.errors import MPDError
from mpd.tasks.hierarchy import levels_of
from mpd.tasks.task import Task

_CODE = re.compile(
    r"(label|class|category|cat|cluster|group|intent|topic|type|code|id|[a-z]{1,2})?[\W_]*\d[\W\d_]*"
    r"|[\W_]*|true|false",
    re.IGNORECASE,
)
# The name of a catch-all class says nothing about its texts.
_CATCH_ALL = {
    "other",
    "others",
    "misc",
    "miscellaneous",
    "none",
    "unknown",
    "oos",
    "out of scope",
    "fallback",
}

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


def name_as_words(label: Any) -> str | None:
    """`card_not_working` and `CardNotWorking` read as "card not working". Numbers and codes give None."""
    if not isinstance(label, str) or _CODE.fullmatch(label):
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[_/|]", " ", label).split()
    return " ".join(word if word.isupper() and len(word) < 4 else word.lower() for word in words)


def class_names(classes: Sequence[Any]) -> list[str | None]:
    """Each class's name as words. `R` beside `Python` is a name, but `A`, `B` and `C` alone are codes."""
    names = list(map(name_as_words, classes))
    letters = all(name is None or (len(name) == 1 and name.isascii()) for name in names)
    return [None] * len(names) if letters else names


def _names(task: Task, classes: Sequence[Any]) -> list[str | None]:
    """In a hierarchy a class goes by its last level, unless another path ends in the same."""
    if not task.hierarchy:
        return class_names(classes)
    leaves = Counter(levels_of(label)[-1] for label in classes)
    return class_names(
        [path[-1] if leaves[path[-1]] == 1 else " ".join(path) for path in map(levels_of, classes)]
    )


def names_as_texts(task: Task, classes: Sequence[Any]) -> list[str | None]:
    """For each class, a text to use as an extra training example: its label words, or else its name."""
    given = {task.key(label): ", ".join(words) for label, words in task.label_words.items()}
    return [
        None if str(name).lower() in _CATCH_ALL or task.is_none(label) else given.get(task.key(label)) or name
        for label, name in zip(classes, _names(task, classes), strict=True)
    ]


def end_words(pairs: bool) -> tuple[str, str]:
    """The label words for the low and the high end of a regression's scale."""
    return ("No", "Yes") if pairs else ("bad", "great")


def is_opinion(classes: Sequence[Any]) -> bool:
    return all(str(name_as_words(label)).lower() in OPINION_WORDS for label in classes)


def choose_words(task: Task, classes: Sequence[Any], pairs: bool) -> list[Sequence[str]] | None:
    """Each class's label words: the task's, or else its name, or a better word for a common name.

    The result is None if half or more of the classes are codes. If fewer are, each is its own label word.
    """
    given = {task.key(label): words for label, words in task.label_words.items()}
    names = dict(zip(classes, _names(task, classes), strict=True))
    lacking = [label for label in classes if task.key(label) not in given and not task.is_none(label)]
    codes = [label for label in lacking if names[label] is None]
    unused = set(given) - set(map(task.key, classes))
    if given and (codes or (lacking and unused)):
        raise MPDError(
            f"The task has no label words for the label {lacking[0]!r}. It has them for: "
            f"{', '.join(task.label_words)}. Rename the labels, or write a task file."
        )
    if 2 * len(codes) >= len(classes):
        return None
    usual = PAIR_WORDS if pairs else OPINION_WORDS
    if all(str(names[label]).lower() in usual for label in lacking):
        names |= {label: usual[str(names[label]).lower()] for label in lacking}
    return [given.get(task.key(label)) or [names[label] or str(label)] for label in classes]
