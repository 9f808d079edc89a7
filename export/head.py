"""The head as an ONNX graph, for programs that have only ONNX Runtime and the tokenizer."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.cpu import open_session
from mpd.errors import MPDError
from mpd.export.graph import FLOAT, INT64, Graph
from mpd.head import Head, LabelWords, Linear, Transport
from mpd.kernels.sinkhorn_numpy import MIN_NORM, RELAXED

MAX_ERROR = 1e-4  # as a share of the largest fused score


class LexicalView(Protocol):
    """`mpd.inference.lexical.Lexical`, which lies in a higher layer."""

    @property
    def keys(self) -> np.ndarray: ...
    @property
    def scales(self) -> np.ndarray: ...
    @property
    def weights(self) -> np.ndarray: ...
    def scores(self, texts: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray: ...


def export_head(
    head: Head, specs: Sequence[EncoderSpec], templates: int, path: Path, lexical: LexicalView | None = None
) -> float:
    """Write the graph, and return its error against the library's head on seeded random features."""
    g, rng = Graph(), np.random.default_rng(0)
    features: dict[str, np.ndarray] = {}
    for spec in {spec.masked: spec for spec in specs}.values():
        masked = {"states": [templates, len(spec.layers), spec.width], "transformed": [templates, spec.width]}
        for name, shape in (masked if spec.masked else {"pooled": [spec.width]}).items():
            features[g.input(name, FLOAT, ["texts", *shape])] = rng.standard_normal((5, *shape), np.float32)

    fused, expected = fused_scores(g, head, {name: name for name in features}), head.fused(features)
    if lexical:
        ngrams = features[g.input("ngrams", INT64, ["texts", "ngrams"])] = rng.choice(
            lexical.keys, (5, 9)
        ).astype(np.int64)
        fused = g("Add", fused, lexical_scores(g, lexical, "ngrams"))
        counted = (np.unique(row, return_counts=True) for row in ngrams)
        expected = expected + lexical.scores((keys, 1 + np.log(counts)) for keys, counts in counted)
    g.output("fused", fused, ["texts", len(head.biases)])
    g.output("probabilities", head_probabilities(g, head, fused), ["texts", len(head.biases)])
    g.save(path)

    error = np.abs(open_session(path, 1).run(["fused"], features)[0] - expected).max() / max(
        1, np.abs(expected).max()
    )
    if not error <= MAX_ERROR:
        raise MPDError(
            f"The exported head differs from the trained one by {error:.1e}, so nothing was saved."
        )
    return float(error)


def fused_scores(g: Graph, head: Head, features: Mapping[str, str]) -> str:
    """`Head.fused`, from the tensors that hold the features."""
    fused = g.weight("biases", head.biases)
    if isinstance(head.layer, Transport):
        fused = g("Add", fused, _transport(g, head.layer, features))
    elif head.layer:
        fused = g("Add", fused, _linear(g, head.layer, features["pooled"]))
    if head.words:
        fused = g("Add", fused, g("Mul", _words(g, head.words, features["transformed"]), float(head.beta)))
    return fused


def head_probabilities(g: Graph, head: Head, fused: str) -> str:
    return g("Softmax" if head.space.exclusive else "Sigmoid", g("Div", fused, float(head.temperature)))


def lexical_scores(g: Graph, lexical: LexicalView, ngrams: str) -> str:
    """`[B, C]`, from the key of each n-gram `[B, N]`, with repeats, and with -1 for padding."""
    size, count = len(lexical.keys) + 1, g("Shape", ngrams, end=1)  # row 0 is for unknown keys, and is zeros
    rows = g("Unsqueeze", g("Range", 0, g("Squeeze", count), 1), [1])
    cells = g("Reshape", g("Add", g("Mul", rows, size), key_finder(g, lexical.keys)(ngrams)), [-1])
    cells, _, _, counts = g.several(4, "Unique", cells)
    texts, places = g("Unsqueeze", g("Div", cells, size), [1]), g("Mod", cells, size)

    def looked_up(name: str, table: np.ndarray) -> str:
        padded = g.weight(name, np.pad(table.reshape(size - 1, -1), ((1, 0), (0, 0))))
        return g("Cast", g("Gather", padded, places), to=FLOAT)

    def by_text(values: str, width: int) -> str:
        zeros = g("Expand", 0.0, g("Concat", count, [width], axis=0))
        return g("ScatterElements", zeros, g("Expand", texts, [1, width]), values, reduction="add")

    frequencies = g("Unsqueeze", g("Add", g("Log", g("Cast", counts, to=FLOAT)), 1.0), [1])
    values = g("Mul", frequencies, looked_up("lexical_scales", lexical.scales))
    sums = by_text(g("Mul", values, looked_up("lexical_weights", lexical.weights)), lexical.weights.shape[1])
    return g("Div", sums, g("Max", g("Sqrt", by_text(g("Mul", values, values), 1)), MIN_NORM))


def key_finder(g: Graph, known: np.ndarray) -> Callable[[str], str]:
    """A hash table, which ONNX lacks. The function gives each key's place in `known` from 1, or else 0."""
    count = 2 * len(known) + 1
    buckets = known.astype(np.int64) % count
    order, sizes = np.argsort(buckets, kind="stable"), np.bincount(buckets, minlength=count)
    # Each bucket's keys lie together, so a look-up compares as many as the fullest bucket has.
    starts, keys, places = (
        g("Identity", np.pad(values, (0, sizes.max() + 1)))
        for values in (
            (sizes.cumsum() - sizes).astype(np.int32),
            known[order].astype(np.int64),
            (order + 1).astype(np.int32),
        )
    )

    def find(wanted: str) -> str:
        wanted = g("Unsqueeze", wanted, [-1])
        at = g("Add", g("Gather", starts, g("Mod", wanted, count)), np.arange(sizes.max(), dtype=np.int32))
        found = g("Where", g("Equal", g("Gather", keys, at), wanted), g("Gather", places, at), np.int32(0))
        return g("Cast", g("ReduceMax", found, [-1], keepdims=0), to=INT64)

    return find


def _linear(g: Graph, linear: Linear, pooled: str) -> str:
    scores = g("Gemm", pooled, g.weight("weights", linear.weights), g.weight("offsets", linear.offsets))
    if not linear.norm_offset:
        return scores
    return g("Div", scores, g("Sqrt", g("Add", g("ReduceSumSquare", scores, [-1]), linear.norm_offset**2)))


def _transport(g: Graph, transport: Transport, features: Mapping[str, str]) -> str:
    views = []
    if transport.state_projection is not None:
        states = g("Reshape", features["states"], [0, 0, 1, -1])
        used = g("Slice", states, [-transport.state_projection.shape[1]], [2**31], [3])
        views.append(
            g("Squeeze", g("MatMul", used, g.weight("state_projection", transport.state_projection)), [2])
        )
    if transport.pooled_projection is not None:
        views.append(
            g(
                "Unsqueeze",
                g("MatMul", features["pooled"], g.weight("pooled_projection", transport.pooled_projection)),
                [1],
            )
        )
    shifted = g("Add", g("Concat", *views, axis=1), g.weight("offsets", transport.offsets))
    units = [
        g("Div", x, g("Max", g("ReduceL2", x, [-1]), MIN_NORM))
        for x in (shifted, g.weight("prototypes", transport.prototypes))
    ]
    similarity = g("Einsum", *units, equation="bpd,cqd->bcpq")
    logits = g("Div", similarity, float(transport.reg))
    for _ in range(transport.rounds):
        logits = g("LogSoftmax", g("LogSoftmax", logits, axis=3), axis=2)
    if transport.rounds == RELAXED:
        plan = g("Div", g("Softmax", logits, axis=3), float(len(transport.offsets)))
    else:
        plan = g("Div", g("Exp", logits), float(transport.prototypes.shape[1]))
    return g("ReduceSum", g("Mul", plan, similarity), [2, 3], keepdims=0)


def _words(g: Graph, words: LabelWords, transformed: str) -> str:
    rows, biases = words.as_linear()
    flat = g("Flatten", transformed)
    return g("Gemm", flat, g.weight("word_rows", rows), g.weight("word_biases", biases))
