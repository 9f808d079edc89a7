"""The automatic recipe. docs/method.md gives the reasons for its defaults.

A linear model projects each view to one coordinate for each class, and a class's prototypes lie on its axis.
Every hyperparameter starts from a default, and changes only if the validation loss clearly falls.
"""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset, take_features
from mpd.errors import MPDError
from mpd.head import Head, Transport
from mpd.kernels.sinkhorn_numpy import RELAXED, transport_scores
from mpd.training.recipes import MANY_CLASSES, Fit, FitOptions, clearly_better, enough_rows, mean_shots
from mpd.training.recipes.design import Design, Projection
from mpd.training.recipes.linear import Hyperparameters, LinearFit, LinearProblem
from mpd.training.recipes.modes import median_class_size
from mpd.training.recipes.off_topic import on_topic
from mpd.training.recipes.pool import assess_clusters, fit_with_pool
from mpd.training.recipes.scaling import scale_scores

MIN_GAIN = 0.02  # the share by which an alternative must lower the validation loss
MIN_ROWS_AGAINST_WORDS = 6  # labelled rows, before they can overrule the label words
MIN_SHOTS_AGAINST_MODES = 8  # rows in the median class, before validation may decide against modes
CENTRING_SHOTS = 2  # unlabelled rows a class at which zero-shot scores are centred half-way
MAX_SCORES = 2_000_000  # rows × classes, past which logistic regression is too slow to try alternatives
MIN_POOL = 50  # unlabelled rows, and one a class, before they are learnt from
MAX_POOL_HARM = 0.03  # a pool that clearly raises the validation loss by more than this is left out
SCALE_ROWS = 256  # rows on which the scale of the transport scores is estimated
ANCHOR = 1.5  # a view's constant last coordinate, in typical lengths; it gives weak evidence a small cosine
MODE_REG = 0.02  # low enough that a view goes almost wholly to its nearest mode

ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "solver": ("ridge", "logistic"),
    "penalty": (0.15, 0.04, 2.4),
    "layers": (1,),
    "sentence_share": (0.8,),
    "expand": (False, True),
    "centring": (1.0, 0.0),
}

log = logging.getLogger("mpd")


def fit(train: Dataset, options: FitOptions) -> Fit:
    if not train and not options.names:
        return _zero_shot(train, options)
    if _words_contradict_labels(train, options):
        log.warning(
            "The label words say the opposite of the labels, so they are left out. Are labels swapped?"
        )
        options = replace(options, words={})
    if _can_use_pool(train, options):
        options = replace(options, pool=on_topic(train, options))
    problem, best, losses = _default_fit(train, options, split=True)
    if problem.modes.any_split and median_class_size(problem.targets) >= MIN_SHOTS_AGAINST_MODES:
        *_, unsplit_losses = unsplit = _default_fit(train, options, split=False)
        if not clearly_better(losses, unsplit_losses, MIN_GAIN):
            problem, best, losses = unsplit
    tunable = _tunable_hyperparameters(problem, best.hyperparameters)
    for name in tunable if enough_rows(train) else ():
        for value in [value for value in ALTERNATIVES[name] if value != getattr(best.hyperparameters, name)]:
            trial = problem.fit(replace(best.hyperparameters, **{name: value}))
            if clearly_better(found := _validation_losses(problem, trial), losses, MIN_GAIN):
                best, losses = trial, found
    choices = {name: getattr(best.hyperparameters, name) for name in ("solver", *tunable)}
    if problem.name_rows:
        choices["name_rows"] = problem.name_rows
    if problem.modes.any_split:
        choices["modes"] = int(problem.modes.counts.max())
    if _can_use_pool(train, options):
        with_pool, measures = fit_with_pool(problem, best)
        pool_hurts = enough_rows(train) and clearly_better(
            losses + MAX_POOL_HARM, _validation_losses(problem, with_pool), 0
        )
        choices["pool_rows"] = 0
        if with_pool is not best and not pool_hurts:
            best, choices["pool_rows"] = with_pool, len(options.pool)
        choices |= measures
    return _as_head(problem, best, choices)


def _can_use_pool(train: Dataset, options: FitOptions) -> bool:
    return train.space.kind == "single" and len(options.pool) >= max(MIN_POOL, len(train.space.classes))


def _default_fit(
    train: Dataset, options: FitOptions, split: bool
) -> tuple[LinearProblem, LinearFit, np.ndarray]:
    """Fit with the default hyperparameters. `split` lets a very large class have several modes."""
    problem = LinearProblem(train, options, split)
    many = len(train.space.classes) >= (MANY_CLASSES if "states" in problem.features else 3)
    logistic = train.space.kind == "single" and (many or problem.modes.any_split)
    linear = problem.fit(Hyperparameters("logistic" if logistic else "ridge", expand=options.expand))
    return problem, linear, _validation_losses(problem, linear)


def _zero_shot(train: Dataset, options: FitOptions) -> Fit:
    """Score by label words alone, minus the bias towards some classes that an even pool reveals."""
    if not options.words:
        raise MPDError("With no examples, mpd needs classes whose names are words, or --descriptions.")
    head, centring = Head.of_words(train.space, words := options.words[options.expand]), 0.0
    if pool := options.pool:
        scores, rows = words.bulk_scores(pool.features), Design(pool.features).rows
        centring = len(pool) / (len(pool) + CENTRING_SHOTS * len(train.space.classes))
        centring *= math.prod(assess_clusters(rows, scores, rows[:0], train.targets))
        head = replace(head, biases=-np.float32(centring) * scores.mean(axis=0))
    return Fit(head, {"centring": round(centring, 2)})


def _words_contradict_labels(train: Dataset, options: FitOptions) -> bool:
    """Whether rows score clearly lower on their own classes' words than on the others'."""
    if not options.words or len(train) < MIN_ROWS_AGAINST_WORDS:
        return False
    scores = options.words[False].bulk_scores(train.features)
    own = train.targets - train.targets.mean(axis=1, keepdims=True)
    leads = ((scores - scores.mean(axis=0)) * own).sum(axis=1)
    return bool(leads.mean() < -3 * leads.std(ddof=1) / np.sqrt(len(leads)))


def _tunable_hyperparameters(problem: LinearProblem, defaults: Hyperparameters) -> list[str]:
    train, features, words = problem.train, problem.features, bool(problem.options.words)
    if problem.modes.any_split or train.targets.size > MAX_SCORES:
        return []  # with modes, the large class dominates the loss, so tuning would hurt the other classes
    applies = {
        "solver": train.space.kind == "single" and 2 < len(train.space.classes) < MANY_CLASSES,
        "penalty": defaults.solver == "ridge" or mean_shots(train) >= 32,
        "layers": "states" in features,
        "sentence_share": "states" in features and "pooled" in features,
        "expand": words and problem.options.tune_expand,
        "centring": words and train.space.exclusive,
    }
    return [name for name in ALTERNATIVES if applies[name]]


def _validation_losses(problem: LinearProblem, linear: LinearFit) -> np.ndarray:
    """Hyperparameters are compared on the mean of the views, which is much cheaper than transport."""
    scores = problem.modes.by_class(linear.validation_views.mean(axis=1))
    return scale_scores(problem, linear, scores).losses


def _as_head(problem: LinearProblem, linear: LinearFit, choices: dict[str, Any]) -> Fit:
    """Turn the linear model into a transport head, and calibrate it."""
    if choices.get("pool_rows"):  # the prototypes then stay on the class axes, and the pool sets the scale
        features, targets = take_features(problem.options.pool.features, slice(SCALE_ROWS)), None
    else:
        rows = problem.validation if len(problem.validation) > 1 else np.arange(len(problem.targets))
        features, targets = take_features(problem.features, rows), problem.targets[rows]
    views = linear.projection.views(features)
    transport, score = _transport(problem, linear.projection, views, targets)

    # Bring the transport scores to the scale of the regression, on which the priors are stated.
    sample = views[:: math.ceil(len(views) / SCALE_ROWS)]
    means, found = problem.modes.by_class(sample.mean(axis=1)), score(sample)
    factor = float((means * found).sum() / (found**2).sum()) if (means * found).sum() > 1e-9 else 1.0
    fitted = scale_scores(problem, linear, factor * score(linear.validation_views), factor)
    choices |= {"beta": round(fitted.head.beta, 4), "temperature": round(fitted.head.temperature, 4)}
    return replace(fitted, head=replace(fitted.head, layer=transport), choices=choices)


def _transport(
    problem: LinearProblem, projection: Projection, views: np.ndarray, targets: np.ndarray | None
) -> tuple[Transport, Callable[[np.ndarray], np.ndarray]]:
    """The transport layer, and a function that scores views as it does.

    `views[n, V, M]` of some rows, and their `targets[n, C]` if known, place the prototypes.
    """
    modes, count = problem.modes, len(problem.modes.classes)
    axes = np.eye(count, dtype=np.float32) - problem.train.space.exclusive / count
    anchor = ANCHOR * max(float(np.sqrt((views**2).sum(axis=-1).mean())), 1e-3)
    states, pooled = (
        None if part is None else _append_column(part, 0) for part in (projection.states, projection.pooled)
    )
    transport = Transport(
        _append_column(axes[modes.table()], 0),
        _append_column(projection.offsets, anchor),
        None if states is None else states[None],
        pooled,
        rounds=1,  # exact, with one prototype a class
    )
    if modes.any_split:
        transport = replace(transport, reg=MODE_REG, rounds=RELAXED)
    elif targets is not None and views.shape[1] > 1:
        # A prototype for each view: the class's axis, shifted to where that view puts the class's rows.
        weights = np.float32(targets / np.maximum(targets.sum(axis=0), 1))
        means = (weights.T @ views.reshape(len(views), -1)).reshape(count, -1, count)
        shifted = axes[:, None] + means - means.mean(axis=1, keepdims=True)
        transport = replace(transport, prototypes=_append_column(shifted, 0), rounds=Transport.rounds)

    def score(some: np.ndarray) -> np.ndarray:
        anchored = _append_column(some, anchor)
        return transport_scores(anchored, transport.prototypes, transport.reg, transport.rounds)

    return transport, score


def _append_column(values: np.ndarray, last: float) -> np.ndarray:
    return np.concatenate([values, np.full((*values.shape[:-1], 1), last)], axis=-1, dtype=np.float32)
