"""The linear model under a head, by ridge or logistic regression, with its cross-validation."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mpd.dataset import Dataset, take_features
from mpd.head import LabelWords
from mpd.training.logistic import fit_logistic
from mpd.training.recipes import FitOptions, mean_shots
from mpd.training.recipes.design import Design, Projection, Ridge, leave_one_out
from mpd.training.recipes.modes import Modes
from mpd.training.recipes.names import with_names

FOLDS = 5
MAX_VALIDATION_ROWS, MAX_VALIDATION_SCORES = 4000, 2_000_000
STEPS, TOLERANCE = 30, 1e-3  # of L-BFGS
# These were set on the dev rows of the paper's nine tasks, and of two intent tasks.
WORD_WEIGHT = 0.32  # of the label words beside the regression at one shot; it falls with the root of shots
RESIDUAL = 0.5  # the share of the label words' scores that is subtracted from ridge regression's targets
MULTI_INVERSE_TEMPERATURE = 8.0
LOGISTIC_PENALTY = 0.1  # as a share of the ridge penalty
LOGISTIC_GAIN = 2.4  # of its logits, which that penalty leaves too flat for new texts


@dataclass(frozen=True)
class Hyperparameters:
    solver: str = "ridge"  # or "logistic"
    layers: int = 3
    penalty: float = 0.6
    sentence_share: float = 0.5
    expand: bool = True
    centring: float = 0.5  # label-word scores are relative to those of the empty text (0) or the mean row (1)


@dataclass(frozen=True)
class LinearFit:
    hyperparameters: Hyperparameters
    fit_all_rows: Callable[[], Projection]  # lazy, so that a rejected alternative costs only its folds
    validation_views: np.ndarray  # [n, V, M], each from a projection that was fitted without that row
    words: LabelWords | None  # centred
    word_scores: np.ndarray  # [n, C], of the validation rows
    shrinkage: float = 1.0  # multiplies the default inverse temperature

    @property
    def projection(self) -> Projection:
        return self.fit_all_rows()


class LinearProblem:
    """The rows to fit, which are the labelled ones and then the class names, and their folds.

    Scores have the scale of a regression to targets of 0 and 1.
    """

    def __init__(self, train: Dataset, options: FitOptions, split: bool = True) -> None:
        self.train, self.options, space = train, options, train.space
        rows = with_names(train, options)
        self.features, self.targets, self.name_rows = rows.features, rows.targets, len(rows) - len(train)
        self.weights = rows.row_weights
        self.design, self._words = cache(self._design), cache(self._score_words)
        matrix = self.design(Hyperparameters.layers, Hyperparameters.sentence_share).rows
        split = split and space.kind == "single"
        self.modes = Modes.of(matrix, self.targets, split, options.seed, space.none_index)
        self.folds = stratified_folds(train.targets, options.seed, bool(self.name_rows))
        self.validation = np.concatenate([np.zeros(0, int), *self.folds])
        self.validation_rows = replace(train, features={}).take(self.validation)
        shots = max(mean_shots(train), 1)
        self.word_weight = WORD_WEIGHT / shots**0.5 if options.words else 0.0
        # The default factor from scores to logits, which grows with the classes and with the rows.
        self.inverse_temperature = (
            (2 + 2 * np.log(len(space.classes))) * shots / (shots + 0.5)
            if space.exclusive
            else MULTI_INVERSE_TEMPERATURE
        )

    def fit(self, chosen: Hyperparameters) -> LinearFit:
        design, rows = self.design(chosen.layers, chosen.sentence_share), self.validation
        words, word_scores = self._words(chosen.expand)
        if chosen.solver == "ridge" and not (self._names_bias_leave_one_out or self.train.weights):
            ridge, targets = Ridge(design.rows, chosen.penalty), self._ridge_targets(chosen.expand)
            projection = design.projection(ridge.weights(targets))
            fitted = projection.views(take_features(self.features, rows))
            views = leave_one_out(fitted, targets[rows], ridge.leverage(design, rows))
            # Leaving a row out lowers its own class's intercept, which would not happen to a new text.
            shares = self.modes.targets[rows] - self.modes.targets.mean(axis=0, dtype=np.float32)
            views += shares[:, None] / max(len(targets) - 1, 1)
        else:
            projection = None
            folds = self.folds or [rows]
            views = np.concatenate(
                [self.fit_without(chosen, f).views(take_features(self.features, f)) for f in folds]
            )
        centre = self._word_centre(chosen, word_scores)
        whole = cache(lambda: projection or self.fit_without(chosen, rows[:0]))
        return LinearFit(chosen, whole, views, words and words.minus(centre), word_scores[rows] - centre)

    def fit_without(self, chosen: Hyperparameters, fold: np.ndarray) -> Projection:
        """Fit the projection to all rows but those of `fold`."""
        design = self.design(chosen.layers, chosen.sentence_share)
        rows = np.delete(design.rows, fold, axis=0) if len(fold) else design.rows
        if chosen.solver == "ridge":
            targets = np.delete(self._ridge_targets(chosen.expand), fold, axis=0)
            row_weights = np.delete(self.weights, fold)
            roots, mean = np.sqrt(row_weights)[:, None], np.average(rows, axis=0, weights=row_weights)
            weights = Ridge(roots * (rows - mean), chosen.penalty).weights(roots * targets)
            centre = self.weights @ design.rows / self.weights.sum()
            return design.projection(weights).shifted(-centre @ weights)
        targets = class_balanced(np.delete(self.weighted_targets, fold, axis=0))
        penalty = LOGISTIC_PENALTY * chosen.penalty
        weights = fit_logistic(
            [rows], targets, self.train.space, penalty=penalty, steps=STEPS, tolerance=TOLERANCE
        )
        return design.projection(weights * np.float32(LOGISTIC_GAIN / self.inverse_temperature))

    @property
    def weighted_targets(self) -> np.ndarray:
        """`[N, M]`, a new array: the modes' targets, times each row's weight."""
        return self.modes.targets * self.weights[:, None]

    @property
    def _names_bias_leave_one_out(self) -> bool:
        """True if class-name rows would bias leave-one-out scores, so that stratified folds are needed."""
        return (
            bool(self.name_rows) and self.train.space.kind == "single" and 0 < mean_shots(self.train) <= FOLDS
        )

    def _ridge_targets(self, expand: bool) -> np.ndarray:
        scores = self._words(expand)[1][:, self.modes.classes]
        targets = self.modes.targets - np.float32(RESIDUAL * self.word_weight) * scores
        return targets - targets.mean(axis=0)

    def _word_centre(self, chosen: Hyperparameters, scores: np.ndarray) -> np.ndarray:
        """`[C]`: the class-balanced mean of the label words' scores, which is subtracted from them."""
        targets, counts = self.train.targets, self.train.targets.sum(axis=0)
        if not self.train.space.exclusive:
            return scores.mean(axis=0)
        if not counts.all():
            return 0 * scores[0]  # a pool's mean is no substitute, as its classes may be unequal
        shares = (targets / counts).mean(axis=1)
        return (chosen.centring * shares @ scores[: len(targets)]).astype(np.float32)

    def _design(self, layers: int, sentence_share: float) -> Design:
        return Design(self.features, layers, sentence_share)

    def _score_words(self, expand: bool) -> tuple[LabelWords | None, np.ndarray]:
        """The label words, and their scores for every row."""
        if not self.options.words:
            return None, np.broadcast_to(np.float32(0), self.targets.shape)
        words = self.options.words[expand]
        scores = words.bulk_scores(self.features)
        return words, scores - scores.mean(axis=1, keepdims=True) * self.train.space.exclusive


def class_balanced(targets: np.ndarray) -> np.ndarray:
    """Weight the targets so that every class counts alike. Scaling restores the class priors later."""
    counts = targets.sum(axis=0, dtype=np.float32)
    return targets * (counts.mean() / np.maximum(counts, 1))


def stratified_folds(targets: np.ndarray, seed: int, with_names: bool) -> list[np.ndarray]:
    """Each fold's rows. In a large training set, the folds cover only a sample."""
    rows, classes = targets.shape
    order = np.random.default_rng(seed).permutation(rows)
    order = order[np.argsort(targets.argmax(axis=1)[order], kind="stable")]
    most = min(MAX_VALIDATION_ROWS, MAX_VALIDATION_SCORES // classes)
    # With name rows, every class must lose a row in every fold. A class that alone lost one would lean more
    # on its name, and so attract that row.
    fewest = min(FOLDS, int(targets.sum(axis=0).max(initial=1))) if with_names else FOLDS
    count = max(fewest, -(-rows // most))
    folds = [order[start::count] for start in range(min(count, rows))]
    return folds[: max(1, most * count // max(rows, 1))]
