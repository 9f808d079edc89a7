"""Novelty, an out-of-distribution score: the percentile of the distance to the nearest training centroid.

Large classes are split into several centroids, since one class is often several ways of saying a thing. The
directions in which a class's sentence vectors vary most count for less, as in a Mahalanobis distance. The
percentile is taken among the training texts, each measured against centroids that were fitted without it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders import Encoder
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.inference.wording import fit_wording, wording
from mpd.prompts.rarity import Rarity
from mpd.prompts.readability import training_scripts
from mpd.texts import Text

MIN_GROUP = 6  # rows; a group that has twice as many is split in two
MIN_DISTINCT = 3  # rows in a centroid, so that a saved folder holds no single row's vector
MAX_GROUPS = 512  # splitting stops here, so that novelty costs a few microseconds a text
MAX_ROWS = 4096  # about so many training texts are used, but at least `2 * MIN_GROUP` of each class
FOLDS = 10
# Directions that are shrunk: one for so many rows, so that they give away no single row's vector.
MAX_AXES, ROWS_PER_AXIS = 32, 10
AXIS_VARIANCE = 3.0  # in mean variances: a direction that has so much counts half in a squared distance
MIN_SAMPLE, SAMPLE_SHOTS = 300, 16  # texts that `fit_novelty` embeds; 300 give a percentile to about 3 points
# For `wording`, in standard deviations of the training texts' log distances.
TOPIC_WEIGHT, FEW_ROWS = 0.5, 64  # with more rows than this, the weight falls in proportion
FRAGMENT_WEIGHT, USUAL_FRAGMENTS = 80.0, 0.28  # a share of fragments up to this far above the mean is ignored
SLACK = 3.0  # over the square root of the rows: a small sample shows too few styles, so allow for others
# Confidence falls between these distances, counted from the training texts' median in units of the gap from
# there to their 90th percentile. So about five familiar texts in six keep their probabilities exactly.
DISCOUNT_RANGE, MAX_DISCOUNT = (0.8, 2.7), 0.8
WHITENED_RANGE = 0.8, 2.0  # with `axes`, distances are the more telling
FAR_RATIO, FAR_DISTANCE = 2.6, 1.1  # the fall ends no sooner than so many medians, or this squared distance
# Where the head is very sure, the fall starts later: by so much of its span for each factor of e by which the
# probability of the other classes lies below the top of this range. Accurate classifiers so stay calibrated.
DOUBT_RANGE, DELAY = (0.001, 0.05), 0.1
MIN_DISCOUNT_ROWS = 16  # fewer training texts say too little about what is familiar
_MIN_DEVIATIONS = 0.05, 0.005  # of the log distance and the topic
STEPS = 2048  # in a unit of length. Products of such integers add up exactly in float32, in any batch.
_ROUNDING = 1.5  # steps by which rounding may change a unit vector's length
_POWER_ROUNDS = 8  # of power iteration, to find a group's principal direction


def _absent() -> np.ndarray:
    """An optional array is empty, not None, so that every field can be saved."""
    return np.zeros(0, np.int32)


@dataclass(frozen=True)
class TrainingProfile:
    """What a classifier keeps of its training texts, to tell how unlike them a new text is."""

    means: np.ndarray  # [K, H]: the centroids, in `STEPS`
    reference: np.ndarray  # [R], ascending: the training texts' held-out `distances`
    scripts: np.ndarray = field(default_factory=_absent)  # the `training_scripts`
    token_costs: np.ndarray = field(default_factory=_absent)  # [V], of a student's `rarity`
    rarity_limit: np.ndarray = field(default_factory=_absent)  # [1]
    word_cosines: np.ndarray = field(default_factory=_absent)  # [V], for `wording`
    scaling: np.ndarray = field(default_factory=_absent)  # [2, 3]: offsets and factors of the three measures
    min_rows: np.ndarray = field(default_factory=_absent)  # [1], in a centroid; format 2 had no minimum
    axes: np.ndarray = field(default_factory=_absent)  # [H, A]; a vector v becomes v - v @ axes @ axes.T

    @classmethod
    def fit(
        cls,
        features: Features,
        targets: np.ndarray,
        texts: Sequence[Text] = (),
        encoder: Encoder | None = None,
    ) -> "TrainingProfile":
        """From two or more texts' features, and their labels or probabilities `[N, C]`.

        With the `texts` it notes their scripts. With their `encoder` too, it weighs their `wording`, unless
        the features have a sentence vector, which needs no such help, or the encoder is remote.
        """
        members = _members(targets)
        rows = _sample(members)
        vectors, members = _on_sphere(topic_vectors(features)[rows]), members[rows]
        folds = np.arange(len(rows)) % FOLDS  # the rows come class by class, so each fold has some of each
        distances = np.empty(len(rows), np.float32)
        whitens = "pooled" in features and targets.dtype == bool

        def fit(kept: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            axes = _axes(vectors[kept], members[kept]) if whitens else _absent()
            return axes, _whitened(_means(vectors[kept], members[kept]), axes)

        for fold in np.unique(folds):
            axes, means = fit(folds != fold)
            distances[folds == fold] = _distances(_whitened(vectors[folds == fold], axes), means)
        axes, means = fit(folds >= 0)
        profile = cls(
            means, np.sort(distances), training_scripts(texts), min_rows=np.array([MIN_DISTINCT]), axes=axes
        )
        if "pooled" in features or encoder is None or encoder.url:
            return profile
        cosines, words = fit_wording(encoder, [texts[row] for row in rows])
        measures = np.column_stack([np.log1p(distances), words])
        weights = np.array([1, TOPIC_WEIGHT * min(1, FEW_ROWS / len(rows))])
        factors = [*weights / np.maximum(measures[:, :2].std(axis=0), _MIN_DEVIATIONS), FRAGMENT_WEIGHT]
        scaling = np.array([np.add(measures.mean(axis=0), [0, 0, USUAL_FRAGMENTS]), factors])
        reference = np.sort(_combined(measures, scaling)) + SLACK / np.sqrt(len(rows))
        return replace(profile, reference=reference, word_cosines=cosines, scaling=scaling)

    @property
    def rarity(self) -> Rarity | None:
        return Rarity(self.token_costs, float(self.rarity_limit[0])) if len(self.token_costs) else None

    def distances(self, vectors: np.ndarray, texts: Sequence[Text], reader: Reader | None) -> np.ndarray:
        """`[N]`: the squared distance to the nearest centroid, combined with any `wording`."""
        distances = _distances(_whitened(_on_sphere(vectors), self.axes), self.means)
        if not len(self.word_cosines):
            return distances
        assert reader, "This novelty needs the texts and their reader."
        words = wording(self.word_cosines, reader.encoder.tokenizer, reader.prepared(texts))
        return _combined(np.column_stack([np.log1p(distances), words]), self.scaling)

    def percentiles(self, distances: np.ndarray) -> np.ndarray:
        """`[N]`, from 0 to 1: the novelty of texts that have these `distances`."""
        return np.searchsorted(self.reference, distances) / len(self.reference)

    @property
    def discount_range(self) -> tuple[float, float] | None:
        """The distances between which confidence falls, or None if the training texts say too little."""
        count = len(self.reference)
        median, high = float(self.reference[count // 2]), float(self.reference[count * 9 // 10])
        if count < MIN_DISCOUNT_ROWS or high <= median:
            return None
        start, end = median + (high - median) * np.array(WHITENED_RANGE if len(self.axes) else DISCOUNT_RANGE)
        if not len(self.word_cosines):  # rows made from templates vary too little to show what is far
            end = max(end, min(FAR_RATIO * median, FAR_DISTANCE * STEPS**2))
        return float(start), float(end)

    def discounted(self, probabilities: np.ndarray, distances: np.ndarray, target: np.ndarray) -> np.ndarray:
        """Move the probabilities of unfamiliar texts towards `target[C]`."""
        if not (span := self.discount_range):
            return probabilities
        start, end = np.array(span)
        delays = DELAY * np.log(DOUBT_RANGE[1] / np.clip(1 - probabilities.max(axis=1), *DOUBT_RANGE))
        shares = np.clip((distances - start) / (end - start) - delays, 0, MAX_DISCOUNT)[:, None]
        return ((1 - shares) * probabilities + shares * target).astype(np.float32)

    def anonymised(self) -> "TrainingProfile":
        """With each centroid of a single row, which has unit length, merged with its nearest neighbours."""
        single = np.linalg.norm(self.means, axis=1) > STEPS - _ROUNDING
        if len(self.min_rows) or not single.any():
            return self
        # The other centroids' counts are unknown, so each stands for the fewest rows that are allowed.
        copies = np.where(single, 1, MIN_DISTINCT)
        groups = np.split(np.arange(copies.sum()), copies.cumsum()[:-1])
        return replace(self, means=_merged_means(self.means.repeat(copies, axis=0), groups))


class Novelty:
    """A `TrainingProfile` that is fitted when first used, so that a rejected candidate model costs none."""

    def __init__(self, profile: TrainingProfile | Callable[[], TrainingProfile]) -> None:
        self._profile = profile

    @property
    def profile(self) -> TrainingProfile:
        if callable(profile := self._profile):
            self._profile = profile = profile()
        return profile

    @property
    def rarity(self) -> Rarity | None:
        """Only a student has one. It is never fitted lazily, so asking for it fits nothing."""
        return None if callable(self._profile) else self._profile.rarity


def lazy_novelty(
    head: Head, examples: Dataset, pool: Dataset, reader: Reader | None = None
) -> Novelty | None:
    """Fitted lazily to the labelled rows, or else to the unlabelled ones, which the head then groups."""
    if (none := examples.space.none) is not None:
        examples = examples.take([row for row, label in enumerate(examples.labels) if label != none])
    rows = examples if len(examples) > 1 else pool
    if len(rows) < 2:
        return None

    def fit() -> TrainingProfile:
        sample = rows if rows.labels else rows.take(slice(None, None, -(-len(rows) // MAX_ROWS)))
        targets = sample.targets if rows.labels else head.predict_proba(sample.features)
        texts = reader.prepared(sample.texts) if reader else sample.texts
        return TrainingProfile.fit(sample.features, targets, texts, reader.encoder if reader else None)

    return Novelty(fit)


def fit_novelty(embedder: Embedder, texts: Sequence[Text], targets: np.ndarray) -> Novelty:
    """For a classifier that keeps no rows. It embeds a sample of the texts, whose targets are `[N, C]`."""
    rows = np.random.default_rng(0).permutation(len(texts))[
        : max(MIN_SAMPLE, SAMPLE_SHOTS * targets.shape[1])
    ]
    sample = [texts[row] for row in rows]
    prepared, encoder = embedder.first.prepared(sample), embedder.first.encoder
    return Novelty(TrainingProfile.fit(embedder.embed(sample), targets[rows], prepared, encoder))


def topic_vectors(features: Features) -> np.ndarray:
    """`[N, H]`: the sentence vectors, or else the last mask states, as a mean over the templates."""
    if "pooled" in features:
        return features["pooled"].astype(np.float32, copy=False)
    return features["states"][:, :, -1].mean(axis=1, dtype=np.float32)


def first_component(vectors: np.ndarray, rounds: int) -> np.ndarray:
    """`[N]`: the vectors' first principal component, up to a factor, by power iteration."""
    centred = vectors - vectors.mean(axis=0)
    along = centred @ centred[(centred**2).sum(axis=1).argmax()]
    for _ in range(rounds):
        along = centred @ (along / max(np.abs(along).max(), 1) @ centred)
    return along


def _members(targets: np.ndarray) -> np.ndarray:
    """`[N, classes]`. A regression's row counts for its nearer end. Rows with no label are a class too."""
    top = targets.max(axis=1, keepdims=True)
    members = np.column_stack([(targets >= 0.5) | ((targets == top) & (top > 0)), top == 0])
    return members[:, members.any(axis=0)]


def _sample(members: np.ndarray) -> np.ndarray:
    """A stratified sample of the rows, sorted by class."""
    kept, rng = min(1, MAX_ROWS / members.sum()), np.random.default_rng(0)
    shuffled = [rng.permutation(np.flatnonzero(column)) for column in members.T]
    rows = np.concatenate([own[: max(2 * MIN_GROUP, round(kept * len(own)))] for own in shuffled])
    return rows[np.sort(np.unique(rows, return_index=True)[1])]


def _combined(measures: np.ndarray, scaling: np.ndarray) -> np.ndarray:
    """`[N]`: the sum of the standardised measures `[N, 3]`. Fragments count only where they are unusual."""
    distance, topic, fragments = ((measures - scaling[0]) * scaling[1]).T
    return distance + topic + np.maximum(fragments, 0)


def _means(vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
    """`[K, H]`: the centroids. Copies of a row count once."""
    first: dict[bytes, int] = {}
    original = np.array([first.setdefault(vector.tobytes(), row) for row, vector in enumerate(vectors)])
    smallest = max(MIN_GROUP, members.sum() / MAX_GROUPS)
    classes = [np.unique(original[column]) for column in members.T if column.any()]
    return _merged_means(vectors, [group for rows in classes for group in _halved(vectors, rows, smallest)])


def _halved(vectors: np.ndarray, rows: np.ndarray, smallest: float) -> Iterator[np.ndarray]:
    """The rows in groups, split again and again at the median of their principal direction."""
    if len(rows) < 2 * smallest:
        yield rows
        return
    along = first_component(vectors[rows], _POWER_ROUNDS)
    for half in np.array_split(np.argsort(along, kind="stable"), 2):
        yield from _halved(vectors, rows[half], smallest)


def _merged_means(vectors: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """The means of groups of rows, once each group under `MIN_DISTINCT` has joined its nearest."""
    means = np.array([vectors[rows].mean(axis=0) for rows in groups])
    sizes, kept = np.array(list(map(len, groups))), np.ones(len(groups), bool)
    squares = (means**2).sum(axis=1)
    while kept.sum() > 1 and len(small := np.flatnonzero(kept & (sizes < MIN_DISTINCT))):
        one = small[0]
        kept[one] = False
        # Ward's criterion. By plain distance the largest group would attract all the others.
        costs = (squares - 2 * (means @ means[one]) + squares[one]) * sizes / (sizes + sizes[one])
        other = np.where(kept, costs, np.inf).argmin()
        groups[other] = rows = np.union1d(groups[other], groups[one])
        means[other], sizes[other] = vectors[rows].mean(axis=0), len(rows)
        squares[other] = (means[other] ** 2).sum()
    return np.rint(means[kept])


def _axes(vectors: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The principal directions of the rows about their classes' means, scaled for `_whitened`."""
    vectors, first = np.unique(vectors, axis=0, return_index=True)
    own = members[first] / members[first].sum(axis=1, keepdims=True, dtype=np.float32)
    residuals = vectors - own @ (own.T @ vectors / np.maximum(own.sum(axis=0), 1e-6)[:, None])
    count = min(MAX_AXES, len(vectors) // ROWS_PER_AXIS, vectors.shape[1] // ROWS_PER_AXIS)
    if not (count and residuals.any()):
        return _absent()
    basis = np.random.default_rng(0).standard_normal((vectors.shape[1], count), np.float32)
    for _ in range(_POWER_ROUNDS // 2):
        basis = np.linalg.qr(residuals.T @ (residuals @ basis))[0]
    variances = (residuals @ basis).var(axis=0) / (AXIS_VARIANCE * residuals.var(axis=0).mean())
    return (basis * np.sqrt(1 - 1 / np.sqrt(1 + variances))).astype(np.float32)


def _whitened(vectors: np.ndarray, axes: np.ndarray) -> np.ndarray:
    """The products are made text by text, so that a result does not depend on the batch."""
    return np.rint(vectors - (vectors[:, None] @ axes @ axes.T)[:, 0]) if len(axes) else vectors


def _distances(vectors: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Each vector's squared distance to the nearest mean."""
    return (vectors**2).sum(axis=1) + ((means**2).sum(axis=1) - 2 * (vectors @ means.T)).min(axis=1)


def _on_sphere(vectors: np.ndarray) -> np.ndarray:
    return np.rint(vectors * (STEPS / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)))
