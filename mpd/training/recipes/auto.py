"""The automatic recipe. docs/method.md gives the reasons for its defaults.

A linear model gives the projection, and a class's prototypes are its corner of that space. Every choice
starts from a default, and moves only if the rows that were left out clearly say so.
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.heads.head import Head
from mpd.training.recipes import MANY_CLASSES, Fit, FitData, take
from mpd.training.recipes.calibration import Calibration, calibrate
from mpd.training.recipes.evidence import clearly_better, enough_rows
from mpd.training.recipes.linear import Hyperparameters, LinearFit, LinearProblem
from mpd.training.recipes.modes import usual_size
from mpd.training.recipes.pool import with_pool
from mpd.training.recipes.prototypes import as_transport
from mpd.training.verbalizer import word_scores

MIN_GAIN = 0.02  # of the held-out loss, for an alternative to be taken
MIN_TO_DOUBT = 6  # rows, before they can overrule the label words
UNLABELLED_SHOTS = 2  # rows a class at which zero-shot scores are centred half-way
MAX_SCORES = 2_000_000  # rows × classes, past which logistic regression is too slow to try alternatives
JUDGES_MODES = 8  # rows in the usual class, before the held-out loss may decide against modes
MIN_POOL = 50  # unlabelled rows, and one a class, before they are learnt from
POOL_DOUBT = 0.03  # a pool that clearly raises the held-out loss by more than this is left out
SCALE_ROWS = 256  # on which the scale of the transport scores is found

ALTERNATIVES: dict[str, tuple[Any, ...]] = {
    "solver": ("ridge", "logistic"),
    "penalty": (0.15, 0.04, 2.4),
    "layers": (1,),
    "sentence_share": (0.8,),
    "expand": (False, True),
    "centring": (1.0, 0.0),
}

log = logging.getLogger("mpd")


def fit(data: FitData) -> Fit:
    if not len(data.targets) and not data.names:
        return _words_alone(data)
    if _words_mislead(data):
        log.warning(
            "The label words say the opposite of the labels, so they are left out. Are labels swapped?"
        )
        data = replace(data, verbalizer=None)
    problem, best, losses = _usual_fit(data, split=True)
    if problem.modes.any_split and usual_size(problem.targets) >= JUDGES_MODES:
        whole = _usual_fit(data, split=False)
        if not clearly_better(losses, whole[2], MIN_GAIN):
            problem, best, losses = whole
    questions = _open_questions(problem, best.choice)
    for name in questions if enough_rows(*data.targets.shape) else ():
        for value in [value for value in ALTERNATIVES[name] if value != getattr(best.choice, name)]:
            trial = problem.fit(replace(best.choice, **{name: value}))
            if clearly_better(found := _linear_losses(problem, trial), losses, MIN_GAIN):
                best, losses = trial, found
    choices = {name: getattr(best.choice, name) for name in ("solver", *questions)}
    if problem.names:
        choices["name_rows"] = problem.names
    if problem.modes.any_split:
        choices["modes"] = int(problem.modes.counts.max())
    if data.kind == "single" and data.pool_rows >= max(MIN_POOL, data.targets.shape[1]):
        taught = with_pool(problem, best)
        harms = enough_rows(*data.targets.shape) and clearly_better(
            losses + POOL_DOUBT, _linear_losses(problem, taught), 0
        )
        best, choices["pool_rows"] = (best, 0) if harms else (taught, data.pool_rows)
    return _finish(problem, best, choices)


def _usual_fit(data: FitData, split: bool) -> tuple[LinearProblem, LinearFit, np.ndarray]:
    """With the held-out losses. `split` lets a very large class have modes."""
    problem = LinearProblem(data, split)
    linear = problem.fit(Hyperparameters(_usual_solver(problem), expand=data.expand))
    return problem, linear, _linear_losses(problem, linear)


def _words_alone(data: FitData) -> Fit:
    """Label words alone. Unlabelled rows show which classes the model favours whatever the text."""
    if data.verbalizer is None:
        raise MPDError("With no examples, mpd needs classes whose names are words, or --descriptions.")
    words, classes = data.verbalizer.in_slot(data.expand), data.targets.shape[1]
    centring, biases = 0.0, np.zeros(classes, np.float32)
    if data.pool:
        scores = word_scores(words, data.pool)
        centring = len(scores) / (len(scores) + UNLABELLED_SHOTS * classes)
        biases = -np.float32(centring) * scores.mean(axis=0)
    return Fit(Head(None, words, 1.0, biases), {"centring": round(centring, 2)})


def _words_mislead(data: FitData) -> bool:
    """Whether rows score clearly lower on their own classes' words than on the others'."""
    if data.verbalizer is None or len(data.targets) < MIN_TO_DOUBT:
        return False
    scores = word_scores(data.verbalizer.in_slot(False), data.features)
    own = data.targets - data.targets.mean(axis=1, keepdims=True)
    leads = ((scores - scores.mean(axis=0)) * own).sum(axis=1)
    return bool(leads.mean() < -3 * leads.std(ddof=1) / np.sqrt(len(leads)))


def _usual_solver(problem: LinearProblem) -> str:
    classes = problem.targets.shape[1]
    many = classes >= (MANY_CLASSES if "states" in problem.features else 3)
    return "logistic" if problem.data.kind == "single" and (many or problem.modes.any_split) else "ridge"


def _open_questions(problem: LinearProblem, usual: Hyperparameters) -> list[str]:
    data, features, words = problem.data, problem.features, problem.data.verbalizer is not None
    if problem.modes.any_split or data.targets.size > MAX_SCORES:
        return []  # with modes, the loss is nearly all the large class's, and would choose against the rest
    applies = {
        "solver": data.kind == "single" and 2 < data.targets.shape[1] < MANY_CLASSES,
        "penalty": usual.solver == "ridge" or data.shots >= 32,
        "layers": "states" in features,
        "sentence_share": "states" in features and "pooled" in features,
        "expand": words and data.task.expand is None,
        "centring": words and problem.exclusive,
    }
    return [name for name in ALTERNATIVES if applies[name]]


def _linear_losses(problem: LinearProblem, linear: LinearFit) -> np.ndarray:
    """Choices are compared on the mean of the views, which is much cheaper than transport."""
    return calibrate(problem, linear, problem.modes.by_class(linear.held_out.mean(axis=1))).losses


def _finish(problem: LinearProblem, linear: LinearFit, choices: dict[str, Any]) -> Fit:
    if choices.get("pool_rows"):  # the labelled rows are too few to say where such views put a class
        fitted, targets = linear.projection.views(take(problem.data.pool, slice(SCALE_ROWS))), None
    else:
        rows = problem.sample if len(problem.sample) > 1 else np.arange(len(problem.targets))
        fitted, targets = linear.projection.views(take(problem.features, rows)), problem.targets[rows]
    transport, score = as_transport(linear.projection, fitted, targets, problem.modes, problem.exclusive)

    # Bring the transport scores to the scale of the regression, on which the defaults are stated.
    some = fitted[:: -(-len(fitted) // SCALE_ROWS)]
    means, found = problem.modes.by_class(some.mean(axis=1)), score(some)
    slope = float((means * found).sum() / (found**2).sum()) if (means * found).sum() > 1e-9 else 1.0
    weights: Calibration = calibrate(problem, linear, slope * score(linear.held_out))

    temperature = float(1 / (weights.sharpness * slope))
    beta, biases = float(weights.words * temperature), (weights.biases * temperature).astype(np.float32)
    head = Head(transport, linear.words, beta, biases, temperature, problem.data.kind)
    choices |= {"beta": round(beta, 4), "temperature": round(temperature, 4)}
    return Fit(head, choices, weights.losses, weights.probabilities, problem.sample)
