"""Fitting the lexical view, and stacking it on a head by their out-of-fold scores.

It is a ridge regression on n-grams that are scaled by their correlation with a class, which beats TF-IDF
where a few words of a long text decide. The words of a class's name count for it even if it has no rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset
from mpd.inference.lexical import FIRST_BIGRAM, Lexical, Ngrams
from mpd.inference.novelty import MIN_DISTINCT
from mpd.sparse import SparseMatrix
from mpd.training.recipes import Fit, clearly_better
from mpd.training.recipes.linear import stratified_folds
from mpd.training.recipes.scaling import fit_weights

# These were set on the training rows of the food recalls.
PENALTY, STEPS = 0.2, 20  # of the regression, and of conjugate gradients
MIN_SCALE = 0.01
MAX_KEYS, MAX_WEIGHTS = 100_000, 8_000_000
PASSAGE_BIGRAMS = 3  # so many that always come together are taken for a passage
MIN_GAIN = 0.05  # the share by which the view must lower the validation loss
# Normal priors of the weights of: the head's logits, the regression, the names, the class priors, a constant.
STACK_MEANS, STACK_STDS = np.array([1.0, 0, 0, 0, 0]), np.array([0.7, 5.0, 3.0, 0.3, 3.0])
MIN_HEAD_WEIGHT = 0.05
TINY = 1e-12


@dataclass(frozen=True)
class LexicalFit:
    """The view before it is stacked. It has two terms: the regression, and the match with the names."""

    view: Lexical  # with weights [K, 2 * C]
    scores: np.ndarray  # [N, 2 * C], out of fold; zero for the rows of a large set that are in no fold

    @classmethod
    def of(cls, train: Dataset, texts: Sequence[Ngrams], names: Sequence[Ngrams], seed: int) -> "LexicalFit":
        """`texts` are the n-grams of the rows, and `names` those of each class's name."""
        targets = train.targets.astype(np.float32)
        keys = _vocabulary(texts, names, min(MAX_KEYS, MAX_WEIGHTS // len(names)))
        if not len(keys):
            return cls(Lexical(keys, *np.zeros((2, 0))), np.zeros((len(train), 2 * len(names))))
        counts, named = (
            _matrix(texts, keys),
            _signs(_matrix(names, keys)).multiply(keys < FIRST_BIGRAM),
        )
        scores, rows = np.zeros((len(train), 2 * len(names)), np.float32), np.arange(len(train))

        def fit(kept: np.ndarray) -> Lexical:
            return Lexical(keys, *_fit(counts.take_rows(kept), targets[kept], train.row_weights[kept], named))

        for fold in stratified_folds(train.targets, seed, with_names=False):
            scores[fold] = fit(np.delete(rows, fold)).scores([texts[row] for row in fold])
        return cls(fit(rows), scores)


def stack(fit: Fit, lexical: LexicalFit, train: Dataset) -> Fit:
    """`fit` with the lexical view, if that clearly helps. Both were fitted to `train`."""
    space, validation, head = train.space, fit.validation, fit.head
    counts = train.row_weights @ train.targets + 0.5
    logits, priors = np.log(validation.probabilities + TINY), np.log(counts / counts.mean())
    if not space.exclusive:
        logits, priors = logits - np.log1p(TINY - validation.probabilities), np.log(counts / len(train))
    terms = np.stack(
        np.broadcast_arrays(logits, *np.hsplit(lexical.scores[fit.validated], 2), priors, 1), axis=-1
    )
    weights = fit_weights(terms, validation, STACK_MEANS, STACK_STDS)
    weights[:3] = np.maximum(weights[:3], [MIN_HEAD_WEIGHT, 0, 0])
    losses = validation.losses(stacked := terms @ weights)
    # A head that is merely scaled anew would pass for a gain of the view.
    rescaled = terms[..., [0, 3, 4]] @ fit_weights(
        terms[..., [0, 3, 4]], validation, STACK_MEANS[[0, 3, 4]], STACK_STDS[[0, 3, 4]]
    )
    if not clearly_better(losses, validation.losses(rescaled), MIN_GAIN):
        return fit
    temperature = float(head.temperature / weights[0])
    regression, names = np.hsplit(lexical.view.weights, 2)
    table = (temperature * (weights[1] * regression + weights[2] * names)).astype(np.float32)
    biases = (head.biases + temperature * (weights[3] * priors + weights[4])).astype(np.float32)
    return replace(
        fit,
        head=replace(head, biases=biases, temperature=temperature),
        lexical=replace(lexical.view, weights=table),
        choices=fit.choices | {"temperature": round(temperature, 4), "ngrams": len(table)},
        validation=replace(validation, probabilities=space.probabilities(stacked)),
        losses=losses,
    )


def _vocabulary(texts: Sequence[Ngrams], names: Sequence[Ngrams], most: int) -> np.ndarray:
    """The names' tokens, and the commonest keys.

    What only one or two texts say stays out of the folder. So do the bigrams of a passage that some texts
    share, such as a signature or a quoted mail, since they could be chained to read it.
    """
    distinct = list({keys.tobytes(): keys for keys, _ in texts}.values())
    frequency = np.bincount(every := np.concatenate(distinct))
    common = np.flatnonzero(frequency >= MIN_DISTINCT)
    # Keys that are in just the same texts have the same sum of the texts' random marks.
    marks = np.random.default_rng(0).random(len(distinct)).repeat(list(map(len, distinct)))
    bigrams = common[common >= FIRST_BIGRAM]
    _, group, sizes = np.unique(np.bincount(every, marks)[bigrams], return_inverse=True, return_counts=True)
    common = np.setdiff1d(common, bigrams[sizes[group] >= PASSAGE_BIGRAMS])
    common = common[np.argsort(-frequency[common], kind="stable")[:most]]
    return np.unique(np.concatenate([common, *(keys[keys < FIRST_BIGRAM] for keys, _ in names)])).astype(
        np.int32
    )


def _matrix(texts: Sequence[Ngrams], keys: np.ndarray) -> SparseMatrix:
    """`[N, K]`."""
    columns, values = map(np.concatenate, zip(*texts, strict=True))
    rows = np.arange(len(texts)).repeat([len(own) for own, _ in texts])
    shape = len(texts), max(columns.max(initial=0), keys.max(initial=0)) + 1
    return SparseMatrix(rows, columns, values, shape).take_columns(keys)


def _fit(
    counts: SparseMatrix, targets: np.ndarray, row_weights: np.ndarray, named: SparseMatrix
) -> tuple[np.ndarray, np.ndarray]:
    """The scales `[K]`, and the weights `[K, 2 * C]` of the regression and of the names."""
    present, total = _signs(counts).T, row_weights.sum()
    frequency, sizes = present @ row_weights, row_weights @ targets
    # The phi coefficient of each key and class.
    excess = present @ (row_weights[:, None] * targets) * total - np.outer(frequency, sizes)
    excess /= np.sqrt(np.maximum(sizes * (total - sizes), 1))
    scales = excess.max(axis=1, initial=0) / np.sqrt(np.maximum(frequency * (total - frequency), 1))
    scales = np.maximum(scales, MIN_SCALE).astype(np.float32)

    rows, lengths = _unit_rows(counts.multiply(scales))
    roots = np.sqrt(row_weights)[:, None]
    regression = _ridge(rows.multiply(roots), roots * targets)
    # The cosine of a text and a name under TF-IDF, but for the length of the text's vector.
    idf = np.log((total + 1) / (frequency + 1)).astype(np.float32)
    gain = np.float32(lengths.mean() / np.log(total + 1))
    names = _unit_rows(named.multiply(idf))[0].multiply(gain * idf / scales).T.toarray()
    return scales, np.hstack([regression, names], dtype=np.float32)


def _signs(matrix: SparseMatrix) -> SparseMatrix:
    return matrix.with_values(np.sign(matrix.values))


def _unit_rows(matrix: SparseMatrix) -> tuple[SparseMatrix, np.ndarray]:
    """The rows at unit length, and the lengths that they had."""
    lengths = np.sqrt(matrix.with_values(matrix.values**2) @ np.ones(matrix.shape[1], matrix.dtype))
    return matrix.multiply(1 / np.maximum(lengths, TINY)[:, None]), lengths


def _ridge(rows: SparseMatrix, targets: np.ndarray) -> np.ndarray:
    """`[K, C]`, by conjugate gradients on the dual, in time that is linear in the rows."""
    dual, residual, direction = np.zeros_like(targets), targets.copy(), targets.copy()
    squares = (residual**2).sum(axis=0)
    for _ in range(STEPS):
        product = rows @ (rows.T @ direction) + PENALTY * direction
        step = squares / ((direction * product).sum(axis=0) + TINY)
        dual += step * direction
        residual -= step * product
        squares, previous = (residual**2).sum(axis=0), squares
        direction = residual + squares / (previous + TINY) * direction
    return rows.T @ dual
