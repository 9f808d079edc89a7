"""A classifier that exists already: a `...ForSequenceClassification` model, with its own head and labels."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

import numpy as np

from mpd.encoders.opening import open_encoder
from mpd.encoders.pretrained import ClassifierLayer
from mpd.encoders.source import find_model
from mpd.errors import MPDError
from mpd.export.cache import locate_encoder
from mpd.head import Head
from mpd.inference.embedder import Embedder
from mpd.inference.model import Model
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import sentence_template
from mpd.prompts.preparation import Preparation
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_labels
from mpd.tasks.task import Task
from mpd.training.settings import Runtime

# A regression's scale is at least this many times its usual outputs, which it then keeps to 1 in 30,000.
SCALE_ROOM = 100

log = logging.getLogger("mpd")


def import_classifier(name: str, runtime: Runtime, classes: Sequence[Any] | None = None) -> Model:
    """It answers as transformers' pipeline does. `classes` replace the model's own labels, in their order."""
    from mpd.export.encoder import read_model

    source = find_model(name)
    if not source.is_classifier():
        raise MPDError(
            f"{name} is no ...ForSequenceClassification model, so it has no head to take. To train one on "
            f"it, run: mpd train FILE --model {name} --out DIR"
        )
    layer = read_model(replace(source, with_head=True)).classifier
    assert layer
    space = _label_space(name, layer, classes)
    if any("entail" in label.lower() for label in layer.labels):
        log.warning("%s seems to be for pairs of texts, but mpd will give it single texts only.", name)

    location = locate_encoder(name, runtime.precision, runtime.device, with_head=True)
    encoder = open_encoder(location, runtime.device, runtime.threads)
    reader = Reader.of(encoder, location, [sentence_template(False)], True, encoder.spec.max_length)
    embedder = Embedder([replace(reader, preparation=Preparation())])  # it was tuned on texts as they come
    head = _regression(layer, embedder) if space is None else Head.linear(space, layer.weight, layer.bias)
    task = Task(regression=space is None)
    return Model([Stage(embedder, head, task=task, choices={"head": "the model's own"})])


def _label_space(name: str, layer: ClassifierLayer, classes: Sequence[Any] | None) -> LabelSpace | None:
    """None for a regression."""
    count, multi = len(layer.labels), layer.problem_type == "multi_label_classification"
    if layer.problem_type == "regression" or (count == 1 and not multi):
        if count > 1:
            raise MPDError(f"{name} gives {count} numbers for each text, and a regression in mpd gives one.")
        if classes is not None:
            raise MPDError(f"{name} gives a number, so it has no classes to name.")
        return None
    labels = layer.labels if classes is None else as_labels(classes)
    if len(labels) != count or len(set(map(str, labels))) != count or "" in labels:
        raise MPDError(
            f"{name} has {count} classes ({', '.join(layer.labels):.200}). Give as many distinct names, in "
            "that order, with --classes (classes=)."
        )
    exact = len({str(label).casefold() for label in labels}) < count
    return LabelSpace.of("multi" if multi else "single", labels, exact)


def _regression(layer: ClassifierLayer, embedder: Embedder) -> Head:
    """A regression's answer is `low + (high - low) * sigmoid(z)`, where z is the difference of two logits.

    With no problem type, transformers gives the sigmoid too. Otherwise it gives the output y itself, which
    has no range. On a scale from -R to R with z = 2y / R, the answer is `R * tanh(y / R)`, which is nearly y.
    """
    ends, slope = [0.0, 1.0], 1.0
    if layer.problem_type == "regression":
        texts = (files("mpd.export") / "calibration.txt").read_text(encoding="utf-8").splitlines()
        largest = np.abs(embedder.embed(texts)["pooled"] @ layer.weight.T + layer.bias).max()
        reach = 10.0 ** math.ceil(math.log10(SCALE_ROOM * max(largest, 0.1)))
        ends, slope = [-reach, reach], 2 / reach
    halves = np.array([-slope, slope]) / 2
    return Head.linear(LabelSpace.of("regression", ends), halves[:, None] * layer.weight, halves * layer.bias)
