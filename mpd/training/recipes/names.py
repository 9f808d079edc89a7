"""Class names and descriptions as further training rows."""

from dataclasses import replace

import numpy as np

from mpd.dataset import Dataset, concat_features, take_features
from mpd.training.recipes import FitOptions, most_classes_have_rows
from mpd.training.recipes.design import Design

MIN_ROWS = 12  # labelled rows, before they can show that the names are uninformative
MIN_EVIDENCE = 1.0  # standard errors by which rows must lie nearer to their own class's name than to others
SAMPLE = 1000  # rows that the names are compared with


def with_names(train: Dataset, options: FitOptions) -> Dataset:
    """The labelled rows, followed by each set of names that agrees with them."""
    rows = train
    for names in options.names:
        if _agree(names, train, options.seed):
            rows = rows.concat(_recentred(names, train))
    return rows


def _recentred(names: Dataset, train: Dataset) -> Dataset:
    """Move the names' mean to the labelled rows' mean, which removes what names have in common as names."""
    if not most_classes_have_rows(train) or 2 * len(names) <= len(train.space.classes):
        return names
    moved = {
        name: (values - _mean(values) + _mean(train.features[name][:SAMPLE])).astype(values.dtype)
        for name, values in names.features.items()
    }
    return replace(names, features=moved)


def _agree(names: Dataset, train: Dataset, seed: int) -> bool:
    """False if there is enough evidence to tell, and rows lie no nearer to their own names than to others."""
    named = names.targets.argmax(axis=1)
    rows = np.flatnonzero(train.targets[:, named].any(axis=1))
    rows = np.random.default_rng(seed).permutation(rows)[:SAMPLE]
    targets = train.targets[rows][:, named]
    if len(rows) < MIN_ROWS or not targets.any(axis=0).all() or len(names) < 2:
        return True  # a class with no rows has nothing but its name
    both = Design(concat_features([take_features(train.features, rows), names.features])).rows
    text_rows, name_rows = (part - part.mean(axis=0) for part in np.split(both, [len(rows)]))
    leads = (text_rows @ name_rows.T * targets).sum(axis=1)
    return bool(leads.mean() > MIN_EVIDENCE * leads.std() / np.sqrt(len(leads)))


def _mean(values: np.ndarray) -> np.ndarray:
    return values.mean(axis=0, dtype=np.float32)
