"""The CPU's int8 limit, and how mpd's cost grows with length, templates and classes."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from mpd.encoders.cpu import open_session
from mpd.evaluation.timing import time_batches
from mpd.export.graph import Graph
from mpd.head import Head, LabelWords, Transport
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.tasks.label_space import LabelSpace

ROWS, INNER, COLUMNS = 1024, 1024, 4096
OPENINGS = "It was", "All in all,", "That is", "How", "Just", "Quite", "So", "In a word,"


def int8_gops(work: Path, threads: int) -> float:
    """Plain `MatMulInteger`, the median of 100."""
    g, rng = Graph(), np.random.default_rng(0)
    weights = g.weight("weights", rng.integers(-64, 64, (INNER, COLUMNS), np.int8))
    g.output(
        "y",
        g("MatMulInteger", g.input("x", TensorProto.UINT8, [ROWS, INNER]), weights),
        [ROWS, COLUMNS],
        TensorProto.INT32,
    )
    g.save(work / "limit.onnx")
    session, x, times = (
        open_session(work / "limit.onnx", threads),
        rng.integers(0, 256, (ROWS, INNER), np.uint8),
        [],
    )
    for _ in range(100):
        start = time.perf_counter()
        session.run(None, {"x": x})
        times.append(time.perf_counter() - start)
    return 2 * ROWS * INNER * COLUMNS / float(np.median(times)) / 1e9


def growth(reader: Reader) -> Iterator[dict[str, Any]]:
    """From 24 tokens, 3 templates and 2 classes, one thing at a time. Heads are random: only time matters."""
    cases = [("tokens", n) for n in (8, 24, 64, 128, 256, 480)]
    cases += [("templates", n) for n in (1, 2, 3, 5, 8)] + [("classes", n) for n in (2, 10, 77, 300, 1000)]
    for name, value in cases:
        shape = {"tokens": 24, "templates": 3, "classes": 2, name: value}
        templates = [f"{{text}} {opening} {{mask}}." for opening in OPENINGS[: shape["templates"]]]
        readers = [Reader.of(reader.encoder, reader.location, templates, True, None)]
        head = _random_head(reader, len(templates), shape["classes"])
        model = Model([Stage(Embedder(readers), head)])
        texts = [str(index) + " word" * (shape["tokens"] - 1) for index in range(64)]
        found = time_batches(model.score, texts, max(1, 400 // shape["tokens"]), 0.5)
        yield {"grows_with": name, "value": value, "ms_per_text": round(1000 / found["texts_per_second"], 1)}


def _random_head(reader: Reader, views: int, classes: int) -> Head:
    """Of the shape that the automatic recipe gives."""
    spec, rng = reader.encoder.spec, np.random.default_rng(0)

    def random(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    projection = random(1, len(spec.layers) * spec.width, classes + 1)
    transport = Transport(random(classes, views, classes + 1), random(views, classes + 1), projection)
    words = LabelWords(random(views, classes, spec.width), random(views, classes), np.arange(classes), [])
    return Head(LabelSpace(list(range(classes))), transport, random(classes), words, 0.1)
