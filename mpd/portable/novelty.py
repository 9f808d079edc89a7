"""`mpd.inference.novelty` and `mpd.prompts.rarity` in a graph."""

from collections.abc import Mapping, Sequence

import numpy as np
from tokenizers import Tokenizer

from mpd.export.graph import FLOAT, INT64
from mpd.inference import novelty, wording
from mpd.inference.novelty import TrainingProfile
from mpd.portable.operators import StandardGraph, hash_multipliers, sequence_hash
from mpd.portable.prompts import Tokens
from mpd.portable.vocabulary import spellings, within
from mpd.prompts import PADDING, rarity
from mpd.prompts.rarity import Rarity
from mpd.tasks.label_space import LabelSpace

_MAX_PIECES = 6  # of a first word that is looked up whole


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
        if unspaced:
            ids, examined = _first_word_spaced(g, tokenizer, tokens, examined)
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


def _first_word_spaced(g: StandardGraph, tokenizer: Tokenizer, tokens: Tokens, used: str) -> tuple[str, str]:
    """The ids and the mask `used`, as if a space came before the text, which is how `wording` reads it.

    That is exact if the spaced word is one token. Otherwise only its first piece is replaced.
    """
    pieces = spellings(tokenizer)
    by_spelling = {piece: token for token, piece in enumerate(pieces)}
    words = {token: piece[1:].decode() for token, piece in enumerate(pieces) if _is_word(piece)}
    rows = tokenizer.encode_batch_fast(list(words.values()), add_special_tokens=False)
    multipliers = hash_multipliers(_MAX_PIECES + 1)
    keys = {
        sequence_hash((one + 1 for one in row.ids), multipliers): token
        for token, row in zip(words, rows, strict=True)
    }
    ends_word = g("Gather", np.array([not piece.isalpha() for piece in pieces]), tokens.ids)
    ended = g("CumSum", g("Cast", g("And", ends_word, tokens.present), to=INT64), 1)
    in_word = g("And", g("Equal", ended, 0), tokens.present)
    terms = g("Mul", g("Add", tokens.ids, 1), g("Gather", multipliers, g("Min", tokens.index, _MAX_PIECES)))
    key = g("Gather", g("CumSum", g("Where", in_word, terms, 0), 1), [-1], axis=1)
    whole = g.look_up(keys, key)

    known, first = g("GreaterOrEqual", whole, 0), g("Equal", tokens.index, 0)
    spaced = np.array([by_spelling.get(b" " + piece, token) for token, piece in enumerate(pieces)], np.int32)
    opening = g("Where", known, whole, g.table(spaced, tokens.ids, INT64))
    absorbed = g("And", g("And", known, in_word), g("Not", first))
    return g("Where", first, opening, tokens.ids), g("Where", absorbed, 0.0, used)


def _is_word(piece: bytes) -> bool:
    return piece.startswith(b" ") and piece[1:].isalpha()


def percentiles(g: StandardGraph, profile: TrainingProfile, distance: str) -> str:
    below = g("Less", profile.reference.astype(np.float32), g("Unsqueeze", distance, [1]))
    return g("Div", g.total(g("Cast", below, to=FLOAT)), float(len(profile.reference)))


def discounted(
    g: StandardGraph, profile: TrainingProfile, distance: str, given: str, space: LabelSpace
) -> str:
    """`[B, C]`: the `given` probabilities, moved to equal ones or the none label for unfamiliar texts."""
    if not profile.discount_range:
        return given
    (start, end), count = profile.discount_range, len(space.classes)
    target = np.full(count, 1 / count) if space.none_index is None else np.arange(count) == space.none_index
    shares = g("Clip", g("Div", g("Sub", distance, start), end - start), 0.0, novelty.MAX_DISCOUNT)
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
