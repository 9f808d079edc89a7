"""Datasets of made-up features, for testing recipes with no language model."""

from mpd.dataset import Dataset
from mpd.tasks.label_space import LabelSpace


def embedded(features, labels=(), classes=0):
    """Rows with these features. The labels, if there are any, are numbers below `classes`."""
    texts = [""] * len(next(iter(features.values()), ()))
    return Dataset(texts, list(map(int, labels)), features, space=LabelSpace(list(range(classes))))
