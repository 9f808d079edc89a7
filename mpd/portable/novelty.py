"""`mpd.inference.novelty` and `mpd.prompts.rarity` in a graph."""

from collections.abc import Mapping, Sequence

import numpy as np
from tokenizers import Tokenizer

from mpd.export.graph import FLOAT
from mpd.inference import novelty, wording
from mpd.inference.novelty import TrainingProfile
from mpd.portable.first_word import first_word_spaced
from mpd.portable.operators import StandardGraph
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import is_byte_level, within
from mpd.prompts import PADDING, rarity
from mpd.prompts.rarity import Rarity
from mpd.tasks.label_space import LabelSpace


def distances(g: StandardGraph, profile: TrainingProfile, features: Mapping[str, str]) -> str:
    """`[B]`: each text's squared distance to the nearest centroid."""
    vectors = features.get("pooled") or g(
        "ReduceMean", g("Gather", features["states"], -1, axis=2), [1], keepdims=0
    )
    scale = g("Div", float(novelty.STEPS), g("Max", g("ReduceL2", vectors, [1]), 1e-12))
    vectors, means = g("Round", g("Mul", vectors, scale)), profile.means.astype(np.float32)
    if len(profile.axes):
        along = g("Gemm", g("MatMul", vectors, profile.axes), profile.axes, transB=1)
        vectors = g("Round", g("Sub", vectors, along))
    nearest = g("Gemm", vectors, means, (means**2).sum(axis=1), alpha=-2.0, transB=1)
    return g("Add", g("ReduceSumSquare", vectors, [1], keepdims=0), g("ReduceMin", nearest, [1], keepdims=0))


def with_wording(
    g: StandardGraph,
    profile: TrainingProfile,
    distance: str,
    tokenizer: Tokenizer,
    texts: Sequence[tuple[Tokens, bool]],
) -> str:
    """`[B]`: the distance combined with the texts' `wording`. Each has whether it lacks a leading space."""
    weights, fragments = wording.token_weights(tokenizer)
    columns = [weights * profile.word_cosines, weights, fragments & (weights > 0), weights > 0]
    table, parts = np.column_stack(columns).astype(np.float32), []
    for tokens, unspaced in texts:
        ids, examined = tokens.ids, within(g, tokenizer, tokens, wording.SAMPLE)
        if unspaced and is_byte_level(tokenizer):
            replaced, word = first_word_spaced(g, tokenizer, tokens)
            used = g("Cast", g("GreaterOrEqual", word, 0), to=FLOAT)
            ids = g("Concat", word, ids, axis=1)
            examined = g("Concat", used, g("Where", replaced, 0.0, examined), axis=1)
        parts.append(g.total(g("Mul", g("Gather", table, ids), g("Unsqueeze", examined, [2]))))
    sums = g("Sum", *parts)
    cosines, weight, pieces, words = (g("Gather", sums, column, axis=1) for column in range(len(columns)))
    measures = (
        g("Log", g("Add", distance, 1.0)),
        g("Div", g("Neg", cosines), g("Add", weight, 1.0)),
        g("Div", pieces, g("Add", words, 2.0)),
    )
    far, topic, broken = (
        g("Mul", g("Sub", measure, offset), factor)
        for measure, (offset, factor) in zip(measures, profile.scaling.T.tolist(), strict=True)
    )
    return g("Sum", far, topic, g("Relu", broken))


def percentiles(g: StandardGraph, profile: TrainingProfile, distance: str) -> str:
    below = g("Less", profile.reference.astype(np.float32), g("Unsqueeze", distance, [1]))
    return g("Div", g.total(g("Cast", below, to=FLOAT)), float(len(profile.reference)))


def discounted(
    g: StandardGraph, profile: TrainingProfile, distance: str, given: str, space: LabelSpace
) -> str:
    """`[B, C]`: the `given` probabilities, moved towards those of a stray for unfamiliar texts."""
    if not profile.discount_range:
        return given
    (start, end), target = profile.discount_range, space.stray_probabilities
    doubt = g("Clip", g("Sub", 1.0, g("ReduceMax", given, [1], keepdims=0)), *novelty.DOUBT_RANGE)
    delays = g("Mul", g("Log", g("Div", novelty.DOUBT_RANGE[1], doubt)), novelty.DELAY)
    shares = g("Sub", g("Div", g("Sub", distance, start), end - start), delays)
    shares = g("Clip", shares, 0.0, novelty.MAX_DISCOUNT)
    return g("Add", given, g("Mul", g("Unsqueeze", shares, [1]), g("Sub", target.astype(np.float32), given)))


def excess_rarity(g: StandardGraph, student: Rarity, prompts: Mapping[str, str]) -> str:
    """`[B]`: `Rarity.excess`."""
    present = g("Cast", g("Greater", prompts["owners"], PADDING), to=FLOAT)
    costs = g.total(g("Mul", g.table(student.costs, prompts["input_ids"]), present))
    tokens = g("Add", g.total(present), float(rarity.PRIOR_TOKENS))
    return g("Sub", g("Div", costs, g("Mul", tokens, float(rarity.STEPS))), student.limit)


def dampened(g: StandardGraph, fused: str, excess: str) -> str:
    halvings = g("Clip", g("Div", excess, rarity.HALVING), 0.0, float(rarity.MAX_HALVINGS))
    return g("Div", fused, g("Unsqueeze", g("Pow", 2.0, halvings), [1]))
