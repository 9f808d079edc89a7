"""Training on vectors from elsewhere: a host's embeddings, a function's, or the user's own."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.encoders.hosted import LOCATION, MAX_BYTES, TextEncoder
from mpd.encoders.hosted.embeddings import HostedEmbeddings
from mpd.encoders.hosted.function import FunctionEncoder, Precomputed
from mpd.errors import MPDError
from mpd.inference.hosted import sent
from mpd.tasks.label_words import name_as_words
from mpd.texts import Text
from mpd.training.memory import check_fitting_memory
from mpd.training.recipes import clearly_better
from mpd.training.selection import MIN_MODEL_GAIN, ModelSelection
from mpd.training.trainer import Trainer

DEFAULT_BYTES = 2048  # of a text: about the 512 tokens that a local model reads
MAX_NAMED_CLASSES = 8  # more would make the instruction longer than most texts

log = logging.getLogger("mpd")


def choose_trainer(selection: ModelSelection, pool: Sequence[Text]) -> Trainer:
    """A trainer with all the labelled rows. A host's model gets the instructions that validation favours."""
    settings, rows = selection.settings, selection.rows
    if settings.api:
        trainer = _with_best_instructions(selection, pool)
    elif callable(settings.model):
        trainer = _trainer(selection, FunctionEncoder.of(settings.model), MAX_BYTES)
    elif rows.labels:
        trainer = _trainer(selection, Precomputed.of(rows.texts[0]), MAX_BYTES)
    else:
        raise MPDError("Precomputed vectors need labels, as the names of classes have no vectors.")
    rest = np.setdiff1d(np.arange(len(rows.labels)), selection.sample)
    return trainer.with_rows(rows.take(rest), settings.progress) if len(rest) else trainer


def instructions_for(classes: Sequence[Any]) -> list[str]:
    """One in the form that instruction-tuned embedding models are trained on, and one in plain words."""
    names = [str(name) for name in map(name_as_words, classes) if name]
    if len(names) == len(classes) <= MAX_NAMED_CLASSES:
        task = f"Classify the text as {', '.join(names[:-1])} or {names[-1]}"
    else:
        task = "Identify the topic and the intent of the text"
    return [f"Instruct: {task}\nQuery: ", "Represent this text for classification: "]


def _with_best_instructions(selection: ModelSelection, pool: Sequence[Text]) -> Trainer:
    """Every view is paid for on every text, so each must clearly lower the validation loss."""
    settings, rows = selection.settings, selection.rows
    assert settings.api
    plain = HostedEmbeddings.at(settings.api, str(settings.model))
    has_prefix = settings.text_prefix is not None or plain.spec.text_prefix
    tried = instructions_for(rows.space.classes) if selection.can_validate and not has_prefix else []
    embedder = _empty_trainer(selection, plain, DEFAULT_BYTES).embedder
    texts = sent(embedder, [*(rows.texts if rows.labels else ()), *pool])
    if (estimate := plain.estimate(texts)).calls:
        log.info("The texts take %s at %s.", estimate, plain.url)
    if tried:
        sample = sent(embedder, rows.take(selection.sample).texts)
        log.info("Trying instructions takes %s more.", plain.with_instructions(tried).estimate(sample))

    def with_views(instructions: list[str]) -> Trainer:
        return _trainer(selection, plain.with_instructions(instructions), DEFAULT_BYTES)

    best, chosen = with_views([""]), [""]
    for candidates in ([[one] for one in tried], [["", *tried]]) if tried else ():
        rivals = [(with_views(instructions), instructions) for instructions in candidates]
        rival, instructions = min(rivals, key=lambda one: one[0].fitted.losses.mean())
        if clearly_better(rival.fitted.losses, best.fitted.losses, MIN_MODEL_GAIN):
            best, chosen = rival, instructions
    if chosen != [""]:
        rest = plain.with_instructions(chosen).estimate(texts)
        log.info("Held-out rows favour the instructions %s. With them, the rest takes %s.", chosen, rest)
    return best


def _empty_trainer(selection: ModelSelection, encoder: TextEncoder, length: int) -> Trainer:
    settings = replace(selection.settings, max_length=selection.settings.max_length or length)
    task = replace(selection.task, templates=selection.template_sets[0])
    check_fitting_memory(selection.rows, encoder.spec, 1)
    trainer = Trainer.new(encoder, LOCATION, task, selection.rows, settings)
    return replace(trainer, descriptions=selection.descriptions)


def _trainer(selection: ModelSelection, encoder: TextEncoder, length: int) -> Trainer:
    """With the selection's sample of rows."""
    sample = selection.rows.take(selection.sample)
    return _empty_trainer(selection, encoder, length).with_rows(sample, selection.settings.progress)
