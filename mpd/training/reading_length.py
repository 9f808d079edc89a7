"""Choosing how many tokens of a long text the language model reads, beside a lexical view of all of it."""

import logging
from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset
from mpd.inference.reader import DEFAULT_LENGTH, Reader
from mpd.training.recipes import clearly_better, lexical
from mpd.training.trainer import Trainer

LENGTHS = 64, 128, 256  # the tokens of a text that are tried, beside all that fit the model
SELECTION_LENGTH = 128  # at which models and templates are compared
MIN_ROWS = 128  # fewer could not show what a shorter reading loses
LEXICAL_ROWS = 2000
MIN_GAIN = 0.05  # the share by which a slower reading must lower the validation loss

log = logging.getLogger("mpd")


def with_length(trainer: Trainer, tokens: int) -> Trainer:
    """The trainer with no rows, whose models read so many tokens of a text beside their templates."""

    def limited(reader: Reader) -> Reader:
        length = tokens + max(layout.span for layout in reader.layouts)
        return replace(reader, max_length=min(length, DEFAULT_LENGTH, reader.encoder.spec.max_length))

    embedder = replace(trainer.embedder, readers=list(map(limited, trainer.embedder.readers)))
    return replace(trainer, embedder=embedder, examples=Dataset(space=trainer.space))


def fastest_reading(best: Trainer, sentence: Trainer | None, others: Dataset, progress: bool) -> Trainer:
    """The fastest trainer that validates about as well as `best` does when it reads all that fits.

    Both trainers have embedded the same sample at `SELECTION_LENGTH`. `sentence` is a faster model that may
    take the place of `best`. `others` are the labelled rows outside the sample, for the lexical view.
    """
    sample = replace(best.examples, features={})
    others = others.take(np.random.default_rng(best.seed).permutation(len(others))[:LEXICAL_ROWS])
    view = best.lexical_fit(sample.concat(others))

    def beats(slow: Trainer, fast: Trainer) -> bool:
        losses, default = (lexical.stack(one.fitted, view, one.examples).losses for one in (slow, fast))
        return clearly_better(losses, default, MIN_GAIN)

    if sentence and not beats(best, sentence):
        best = sentence

    def reading(tokens: int) -> Trainer:
        return best if tokens == SELECTION_LENGTH else with_length(best, tokens).with_rows(sample, progress)

    whole = reading(DEFAULT_LENGTH)
    chosen = next((trainer for trainer in map(reading, LENGTHS) if not beats(whole, trainer)), whole)
    log.info("The texts are long. The model reads %d tokens of each.", chosen.embedder.first.max_length)
    return chosen
