"""The built-in templates, in English and other languages, for a task that has none of its own."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from mpd.tasks.label_words import choose_words, is_opinion
from mpd.tasks.task import Task

OPINION = "{text} In summary, it was {mask}.", "{text} All in all, it was {mask}.", "{text} A {mask} review."
TOPIC = "[ Topic : {mask} ] {text}", "[ Category : {mask} ] {text}", "{text} The topic is about {mask}."
REQUEST = "{mask} : {text}", "{text} The answer is a {mask}.", "{text} I want the {mask}."
PAIR = "{text}? {mask}, {text2}", "{text}. {mask}, {text2}", "{text}! {mask}, {text2}"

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


def template_sets(task: Task, classes: Sequence[Any], pairs: bool) -> list[Sequence[str]]:
    """The task's own templates, or else the built-in sets, the one most likely to suit it first."""
    if task.templates:
        return [task.templates]
    if pairs:
        return [PAIR]
    if task.regression or is_opinion(classes):
        return [OPINION]
    return [TOPIC, OPINION, REQUEST]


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
