"""Novelty: the share of familiar texts that look more familiar than a text does.

A text looks familiar when its vector lies near the mean of a group of training rows. The groups are the
classes, halved while they are large, since one class is often several ways of saying a thing.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mpd.encoders import Features
from mpd.inference.rarity import Rarity
from mpd.prompts.readability import training_scripts
from mpd.prompts.texts import Text

# On CLINC150's dev rows at 16 shots, whole classes gave an AUROC of 98.7 and halves 98.9. The cosine gave
# 98.4, the nearest row 97.7, and whitening lost up to a point.
MIN_GROUP = 6  # rows; a group that has twice as many is halved
MAX_GROUPS = 512  # halving stops here, so that novelty costs a few microseconds a text
MAX_ROWS = 4096  # about so many familiar texts are used, but at least `2 * MIN_GROUP` of each class
FOLDS = 10
_STEPS = 2048  # in a unit of length. Products of such whole numbers add up exactly in float32, in any batch.
_POWER_ROUNDS = 8  # to find the direction in which a group is widest


def _absent() -> np.ndarray:
    """An optional array is empty, not None, so that every field can be saved."""
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class Familiar:
    means: np.ndarray  # [K, H], in `_STEPS`
    reference: np.ndarray  # [R], ascending: familiar texts' squared distances to means made without them
    scripts: np.ndarray = field(default_factory=_absent)  # the `training_scripts`
    token_costs: np.ndarray = field(default_factory=_absent)  # [V], of a student's `rarity`
    rarity_limit: np.ndarray = field(default_factory=_absent)  # [1]

    @property
    def rarity(self) -> Rarity | None:
        return Rarity(self.token_costs, float(self.rarity_limit[0])) if len(self.token_costs) else None

    @classmethod
    def fit(cls, features: Features, targets: np.ndarray, texts: Sequence[Text] = ()) -> "Familiar":
        members = _members(targets)
        rows = _sample(members)
        vectors, members = _on_sphere(topic_vectors(features)[rows]), members[rows]
        folds = np.arange(len(rows)) % FOLDS  # the rows come class by class, so each fold has some of each
        reference = [
            _distances(vectors[folds == fold], _means(vectors[folds != fold], members[folds != fold]))
            for fold in np.unique(folds)
        ]
        return cls(_means(vectors, members), np.sort(np.concatenate(reference)), training_scripts(texts))


class Novelty:
    """It is fitted when first used, so a classifier that is never asked for novelty never pays for it."""

    def __init__(self, familiar: Familiar | Callable[[], Familiar]) -> None:
        self._familiar = familiar

    @classmethod
    def fit(cls, features: Features, targets: np.ndarray, texts: Sequence[Text] = ()) -> "Novelty":
        """From the features of two or more familiar texts, and their labels or probabilities `[N, C]`."""
        return cls(partial(Familiar.fit, features, targets, texts))

    @property
    def familiar(self) -> Familiar:
        if callable(familiar := self._familiar):
            self._familiar = familiar = familiar()
        return familiar

    @property
    def rarity(self) -> Rarity | None:
        """Only a student has one. It is never fitted lazily, so asking for it fits nothing."""
        return None if callable(self._familiar) else self._familiar.rarity

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        """`[N]`, from the texts' `topic_vectors`."""
        familiar = self.familiar
        distances = _distances(_on_sphere(vectors), familiar.means)
        return np.searchsorted(familiar.reference, distances) / len(familiar.reference)


def topic_vectors(features: Features) -> np.ndarray:
    """`[N, H]`: the sentence vectors, or else the last mask states, as a mean over the templates."""
    if "pooled" in features:
        return features["pooled"].astype(np.float32, copy=False)
    return features["states"][:, :, -1].mean(axis=1, dtype=np.float32)


def _members(targets: np.ndarray) -> np.ndarray:
    """`[N, classes]`. A number counts for its nearer end, and the rows with no label are a class too."""
    top = targets.max(axis=1, keepdims=True)
    members = np.column_stack([(targets >= 0.5) | ((targets == top) & (top > 0)), top == 0])
    return members[:, members.any(axis=0)]


def _sample(members: np.ndarray) -> np.ndarray:
    """Rows, class by class, each class keeping about its share."""
    kept, rng = min(1, MAX_ROWS / members.sum()), np.random.default_rng(0)
    shuffled = [rng.permutation(np.flatnonzero(column)) for column in members.T]
    rows = np.concatenate([own[: max(2 * MIN_GROUP, round(kept * len(own)))] for own in shuffled])
    return rows[np.sort(np.unique(rows, return_index=True)[1])]


def _means(vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
    smallest = max(MIN_GROUP, members.sum() / MAX_GROUPS)
    groups = [group for column in members.T if column.any() for group in _halved(vectors[column], smallest)]
    return np.rint([group.mean(axis=0) for group in groups])


def _halved(vectors: np.ndarray, smallest: float) -> Iterator[np.ndarray]:
    if len(vectors) < 2 * smallest:
        yield vectors
        return
    centred = vectors - vectors.mean(axis=0)
    along = centred @ centred[(centred**2).sum(axis=1).argmax()]
    for _ in range(_POWER_ROUNDS):
        along = centred @ (along / max(np.abs(along).max(), 1) @ centred)
    for half in np.array_split(np.argsort(along, kind="stable"), 2):
        yield from _halved(vectors[half], smallest)


def _distances(vectors: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each vector's squared distance to the nearest mean."""
    return (vectors**2).sum(axis=1) + ((means**2).sum(axis=1) - 2 * (vectors @ means.T)).min(axis=1)


def _on_sphere(vectors: np.ndarray) -> np.ndarray:
    return np.rint(vectors * (_STEPS / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)))
