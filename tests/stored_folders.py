"""Classifiers made of the stored folders, for tests that need no training."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpd.inference.model import Model
from mpd.inference.scores import Limits
from mpd.storage.loading import load_classifier
from tests import tiny

FORMAT_1 = Path(__file__).parent / "stored" / "format-1"
FORMAT_2 = FORMAT_1.with_name("format-2")
TEXTS = [*tiny.examples(6, seed=9)[0], "Yes No Topic", "zzz qq 123"]


def unpacked(name, folder):
    """Folders of format 2 are kept packed, since a static student's table is megabytes of zeros."""
    shutil.unpack_archive(FORMAT_2 / f"{name}.tar.xz", folder, filter="data")
    return folder


def stored(name):
    return load_classifier(FORMAT_1 / name, "cpu")


def cascade(*names):
    """Each stage but the last hands on half of the `TEXTS` that reach it."""
    if len(names) == 1:
        return stored(names[0])
    stages, texts = [stored(name).first for name in names], TEXTS
    for index, stage in enumerate(stages[:-1]):
        margins = stage.head.space.margin(stage.score(texts).probabilities)
        stages[index] = replace(stage, min_margin=float(np.median(margins)))
        texts = [text for text, margin in zip(texts, margins, strict=True) if margin < np.median(margins)]
    return Model(stages)


def joined(first, min_margin, later):
    """A cascade of one classifier and then another's stages."""
    return replace(first, stages=[replace(first.first, min_margin=min_margin), *later.stages])


def with_stage(model, **fields):
    """The classifier, with these fields of its first stage replaced."""
    return replace(model, stages=[replace(model.first, **fields), *model.stages[1:]])


def with_embedder(model, **fields):
    return with_stage(model, embedder=replace(model.first.embedder, **fields))


def with_head(model, **fields):
    return with_stage(model, head=replace(model.first.head, **fields))


def with_limits(model, **limits):
    return replace(model, limits=Limits(**limits))
