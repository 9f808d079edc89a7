"""Classifiers made of the stored folders, for tests that need no training."""

import shutil
from pathlib import Path

import numpy as np

from mpd.storage.folder import load_classifier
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
    first = stored(names[0])
    if len(names) == 1:
        return first
    stages, margins, texts = list(map(stored, names)), [], TEXTS
    for stage in stages[:-1]:
        found = stage.predictor.score(texts).margin
        margins.append(np.median(found))
        texts = [text for text, margin in zip(texts, found, strict=True) if margin < margins[-1]]
    trained = stages.pop()
    while stages:
        trained = stages.pop().handing_off(margins.pop(), trained)
    return trained
