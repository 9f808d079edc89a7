"""The templates that are used when a task has none of its own."""

from collections.abc import Sequence
from typing import Any

from mpd.tasks.label_words import is_opinion
from mpd.tasks.task import Task

OPINION = "{text} In summary, it was {mask}.", "{text} All in all, it was {mask}.", "{text} A {mask} review."
TOPIC = "[ Topic : {mask} ] {text}", "[ Category : {mask} ] {text}", "{text} The topic is about {mask}."
REQUEST = "{mask} : {text}", "{text} The answer is a {mask}.", "{text} I want the {mask}."
PAIR = "{text}? {mask}, {text2}", "{text}. {mask}, {text2}", "{text}! {mask}, {text2}"


def template_sets(task: Task, classes: Sequence[Any], pairs: bool) -> list[Sequence[str]]:
    """The task's own templates, or else the built-in sets, the one most likely to suit it first."""
    if task.templates:
        return [task.templates]
    if pairs:
        return [PAIR]
    if task.regression or is_opinion(classes):
        return [OPINION]
    return [TOPIC, OPINION, REQUEST]
