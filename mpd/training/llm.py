"""A chat model as a classifier. Nothing is fitted: its prompt has the classes and some labelled rows."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders.hosted import LOCATION, MAX_BYTES
from mpd.encoders.hosted.chat import HostedChat
from mpd.errors import MPDError
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.hosted import LLM, NO_ANSWER
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import MASK
from mpd.prompts.layout import build_layouts
from mpd.prompts.preparation import Preparation
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.training.settings import Settings

DEFAULT_BYTES = 8192  # of a text: about 2,000 tokens
MAX_EXAMPLES = 20_000  # from which the nearest are chosen

log = logging.getLogger("mpd")


def llm_stage(
    api: str,
    name: str,
    space: LabelSpace,
    examples: Dataset | None = None,
    descriptions: Mapping[Any, str] | None = None,
    pairs: bool = False,
    max_length: int | None = None,
    strip: Sequence[str] = (),
) -> Stage:
    """A stage that asks the chat model `name` at the URL `api`. Making it takes no call."""
    if space.kind == "regression":
        raise MPDError("An LLM chooses among classes, and a regression has none. Try --ordered grades.")
    rows = Dataset(examples.texts, examples.labels, space=space) if examples else Dataset(space=space)
    if rows and space.exclusive:  # a none label need not be a class
        rows = rows.take(np.flatnonzero(rows.targets.any(axis=1)))
    if len(rows) > MAX_EXAMPLES:
        rows = rows.first_shots(MAX_EXAMPLES // len(space.classes))
    encoder = HostedChat.at(api, name, rows, descriptions or {}, pairs)
    length = min(max_length or DEFAULT_BYTES, MAX_BYTES)
    template = f"{{text}}{MASK}{{text2}}" if pairs else "{text}"  # the mask keeps two texts apart
    layouts = build_layouts([template], encoder.tokenizer, encoder.spec.special, False, length)
    reader = Reader(encoder, LOCATION, layouts, length, preparation=Preparation(strip=strip))
    count = len(space.classes)
    return Stage(
        Embedder([reader], pairs),
        Head.linear(space, np.eye(count), np.zeros(count)),
        recipe=LLM,
        choices={"examples": len(rows)},
        descriptions=dict(descriptions or {}),
        examples=rows if rows else None,
    )


def train_llm(rows: Dataset, task: Task, descriptions: Mapping[Any, str], settings: Settings) -> Stage:
    """The stage for `mpd train --llm`. One call shows that the host, the key and the model work."""
    assert settings.api and settings.llm
    words = {task.key(label): ", ".join(found) for label, found in task.label_words.items()}
    described = {label: words[key] for label in rows.space.classes if (key := task.key(label)) in words}
    pairs = rows.pairs or task.pairs
    stage = llm_stage(
        settings.api,
        settings.llm,
        rows.space,
        rows if rows.labels else None,
        described | dict(descriptions),
        pairs,
        settings.max_length,
        settings.strip,
    )
    probe = str(rows.space.classes[0]).strip() or "Hello."
    texts = [(probe, probe) if pairs else probe]
    if (estimate := stage.estimate(texts)).calls:
        log.info(
            "%s is tried once. A text takes one call, and about %s tokens beside its own.",
            settings.llm,
            f"{estimate.tokens:,}",
        )
    if not stage.score(texts).readable.all():
        log.warning("%s Check that %s is a chat model that can answer in JSON.", NO_ANSWER, settings.llm)
    return replace(stage, task=replace(task, templates=[], tidy=False), seed=settings.seed)
