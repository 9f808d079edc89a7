"""A model's fp32 graph, run in numpy. It calibrates int8, and every build is checked against it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module

import numpy as np

from mpd.dataset import Features
from mpd.encoders import EncoderSpec, LMHead, encode_in_batches
from mpd.encoders.pretrained import Pretrained
from mpd.export.evaluate import evaluate
from mpd.export.graph import Graph
from mpd.export.int8 import InputRange, summarise
from mpd.export.packed import FloatDense
from mpd.prompts import Prompts


class NumpyEncoder(LMHead):
    device, queries, token_budget = "cpu", 0, 2048
    url: str | None = None

    def __init__(self, model: Pretrained) -> None:
        self.model, self.spec, self.tokenizer = model, model.spec, model.tokenizer
        self._graph = _fp32_layers(model, model.spec).g

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        return self.model.output_layer()

    def encode(self, prompts: Prompts) -> Features:
        def run(batch: Prompts) -> Features:
            return dict(evaluate(self._graph, vars(batch), self._graph.output_names()))

        return encode_in_batches(prompts, run, self.token_budget)


def input_ranges(model: Pretrained, batches: Iterable[Prompts]) -> dict[str, InputRange]:
    """Measure the input of each dense layer. Tokens are packed, so no padding is measured."""
    spec = model.spec
    if spec.masked and not spec.family.encoder_decoder:  # or the last layer would see only the masks
        spec = replace(spec, pooling="first", layers=[])
    dense, seen = _fp32_layers(model, spec), defaultdict(list)
    for batch in batches:
        for tensor, rows in evaluate(dense.g, vars(batch), set(dense.inputs.values()), np.float64):
            seen[tensor].append(summarise(rows))
    return {path: InputRange.of(seen[tensor]) for path, tensor in dense.inputs.items()}


def _fp32_layers(model: Pretrained, spec: EncoderSpec) -> FloatDense:
    dense = FloatDense(Graph())
    import_module(f"mpd.export.{spec.family.graph}").build(dense.g, dense, model, spec)
    return dense
