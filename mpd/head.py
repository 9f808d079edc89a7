"""`Head`: features in, scores and probabilities out. It knows no language model.

Every product is made text by text, so that a text's scores are the same, bit for bit, in any batch.
"""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from mpd.dataset import Features, take_features
from mpd.kernels import sinkhorn_numpy
from mpd.tasks.label_space import LabelSpace

_BLOCK = 512  # rows of stored features that are converted to float32 at once


@dataclass(frozen=True)
class Linear:
    """A linear layer on the sentence vector."""

    weights: np.ndarray  # [H, C]
    offsets: np.ndarray  # [C]
    norm_offset: float = 0.0  # if set, the output z becomes z / sqrt(norm_offset² + |z|²)

    def scores(self, features: Features) -> np.ndarray:
        """`[B, C]`."""
        return self.finish((features["pooled"][:, None] @ self.weights)[:, 0])

    def finish(self, products: np.ndarray) -> np.ndarray:
        """The scores, from `pooled @ weights`."""
        scores = products + self.offsets
        if not self.norm_offset:
            return scores
        padded = np.full((len(scores), scores.shape[1] + 1), self.norm_offset, scores.dtype)
        padded[:, :-1] = scores
        return sinkhorn_numpy.unit(padded)[:, :-1]


@dataclass(frozen=True)
class Transport:
    """Optimal transport from a text's V views to each class's Q prototypes.

    A view is a projection of the mask state of one template, or of the sentence vector.
    """

    prototypes: np.ndarray  # [C, Q, D]
    offsets: np.ndarray  # [V, D], added to the projected views
    state_projection: np.ndarray | None = None  # [P or 1, K * H, D], of the last K layers
    pooled_projection: np.ndarray | None = None  # [H, D]
    reg: float = 0.1  # the entropic regularisation
    rounds: int = 20  # of Sinkhorn; with 0, each view simply goes to its nearest prototypes

    def views(self, features: Features) -> np.ndarray:
        """`[B, V, D]`."""
        views = []
        if self.state_projection is not None:
            texts, templates, *_ = features["states"].shape
            states = features["states"].reshape(texts, templates, 1, -1)
            views.append((states[..., -self.state_projection.shape[1] :] @ self.state_projection)[:, :, 0])
        if self.pooled_projection is not None:
            views.append(features["pooled"][:, None] @ self.pooled_projection)
        return np.concatenate(views, axis=1) + self.offsets

    def scores(self, features: Features) -> np.ndarray:
        """`[B, C]`."""
        return sinkhorn_numpy.transport_scores(self.views(features), self.prototypes, self.reg, self.rounds)


@dataclass(frozen=True)
class LabelWords:
    """Calibrated language-model scores of W label words under P templates.

    Word pieces, expansion, calibration and the means over words and templates are all linear in the
    transformed state, so they are folded into one row and one bias for each template and word.
    """

    rows: np.ndarray  # [P, W, H]
    biases: np.ndarray  # [P, W]
    classes: np.ndarray  # [W], ascending: the class of each word. Every class has one.
    spellings: list[str]  # [W]

    def parts(self, features: Features) -> np.ndarray:
        """`[B, P, W]`: each word's score under each template."""
        return (self.rows @ features["transformed"][..., None])[..., 0] + self.biases

    def scores(self, features: Features) -> np.ndarray:
        """`[B, C]`."""
        return self.by_class(reduce(np.add, self.parts(features).swapaxes(0, 1)))

    def as_linear(self) -> tuple[np.ndarray, np.ndarray]:
        """A matrix `[P * H, C]` and biases `[C]` that give the scores in one product."""
        matrix = self.by_class(self.rows.transpose(0, 2, 1))
        return matrix.reshape(-1, matrix.shape[-1]), self.by_class(self.biases.sum(axis=0))

    def bulk_scores(self, features: Features) -> np.ndarray:
        """As `scores`, but faster for many rows, and rounded differently in different batches."""
        (matrix, biases), states = self.as_linear(), features["transformed"]
        return states.reshape(len(states), -1).astype(np.float32) @ matrix + biases

    def minus(self, scores: np.ndarray) -> "LabelWords":
        """The same words, with `scores[C]` subtracted from their classes' scores."""
        each = scores / (len(self.rows) * np.bincount(self.classes))
        return replace(self, biases=(self.biases - each[self.classes]).astype(np.float32))

    def by_class(self, values: np.ndarray) -> np.ndarray:
        """Sum `[..., W]` into `[..., C]`."""
        return np.add.reduceat(values, np.flatnonzero(np.diff(self.classes, prepend=-1)), axis=-1)


@dataclass(frozen=True)
class Head:
    """`fused = layer + beta * words + biases`, and the logits are `fused / temperature`."""

    space: LabelSpace
    layer: Linear | Transport | None
    biases: np.ndarray  # [C]
    words: LabelWords | None = None
    beta: float = 1.0
    temperature: float = 1.0

    @classmethod
    def linear(cls, space: LabelSpace, rows: np.ndarray, biases: np.ndarray) -> "Head":
        """A head whose logits are `pooled @ rows.T + biases`, for `rows[C, H]`."""
        layer = Linear(np.ascontiguousarray(rows.T, np.float32), biases.astype(np.float32))
        return cls(space, layer, np.zeros(len(rows), np.float32))

    @classmethod
    def of_words(cls, space: LabelSpace, words: LabelWords) -> "Head":
        """A head whose logits are the label words' scores."""
        return cls(space, None, np.zeros(len(space.classes), np.float32), words)

    def fused(self, features: Features) -> np.ndarray:
        """`[B, C]`, from float32 features."""
        scores = self.biases
        if self.layer:
            scores = scores + self.layer.scores(features)
        if self.words:
            scores = scores + np.float32(self.beta) * self.words.scores(features)
        return scores

    def probabilities(self, fused: np.ndarray) -> np.ndarray:
        logits = np.divide(fused, self.temperature, dtype=np.float64)
        return self.space.probabilities(logits).astype(np.float32)

    def logits(self, features: Features) -> np.ndarray:
        """`[N, C]` in float64, from any number of rows of a dataset's fp16 features."""
        blocks = [np.zeros((0, len(self.biases)), np.float32)]
        for start in range(0, len(next(iter(features.values()), ())), _BLOCK):
            block = take_features(features, slice(start, start + _BLOCK))
            blocks.append(self.fused({name: values.astype(np.float32) for name, values in block.items()}))
        return np.divide(np.vstack(blocks), self.temperature, dtype=np.float64)

    def predict_proba(self, features: Features) -> np.ndarray:
        """`[N, C]`, from any number of rows of a dataset's fp16 features."""
        return self.space.probabilities(self.logits(features)).astype(np.float32)
