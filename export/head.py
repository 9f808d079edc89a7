"""The head as an ONNX graph, for programs that have only ONNX Runtime and the tokenizer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.cpu import open_session
from mpd.errors import MPDError
from mpd.export.graph import FLOAT, Graph
from mpd.head import Head, LabelWords, Linear, Transport
from mpd.kernels.sinkhorn_numpy import MIN_NORM, RELAXED

MAX_ERROR = 1e-4  # as a share of the largest fused score


def export_head(head: Head, specs: Sequence[EncoderSpec], templates: int, path: Path) -> float:
    """Write the graph, and return its error against the library's head on seeded random features."""
    g, rng = Graph(), np.random.default_rng(0)
    features = {}
    for spec in {spec.masked: spec for spec in specs}.values():
        masked = {"states": [templates, len(spec.layers), spec.width], "transformed": [templates, spec.width]}
        for name, shape in (masked if spec.masked else {"pooled": [spec.width]}).items():
            features[g.input(name, FLOAT, ["texts", *shape])] = rng.standard_normal((5, *shape), np.float32)

    fused = fused_scores(g, head, {name: name for name in features})
    g.output("fused", fused, ["texts", len(head.biases)])
    g.output("probabilities", head_probabilities(g, head, fused), ["texts", len(head.biases)])
    g.save(path)

    expected = head.fused(features)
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
