"""A graph of standard operators only, which takes in the graphs of encoders with their weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from mpd.encoders.stored import StoredEncoder
from mpd.errors import MPDError
from mpd.export.graph import FLOAT, IR_VERSION, Graph

MAX_BYTES = 2**31 - 2**24  # of weights; protobuf, which is ONNX's format, stops at 2 GiB for the whole file


class StandardGraph(Graph):
    def table(self, values: np.ndarray, ids: str, kind: int = FLOAT) -> str:
        """`values[ids]` as that kind of number. The table is stored in its own type."""
        return self("Cast", self("Gather", values, ids), to=kind)

    def total(self, values: str) -> str:
        """Sum over the second axis."""
        return self("ReduceSum", values, [1], keepdims=0)

    def encode(self, encoder: StoredEncoder, inputs: Mapping[str, str]) -> dict[str, str]:
        """Add one pass through the encoder, and return its outputs. Passes share their weights."""
        model = onnx.load_from_string(encoder.read_graph())
        if model.opset_import[0].version != self.opset:
            raise MPDError(f"The graph of {encoder.spec.model} is of another opset than {self.opset}.")
        names = {"": "", **inputs}
        with encoder.unchanged():
            for tensor in model.graph.initializer:
                if tensor.data_location == tensor.EXTERNAL:
                    name = f"{encoder.spec.hash[:8]}/{tensor.name}"
                    names[tensor.name] = self.weight(name, np.array(encoder.weights[tensor.name]))
                else:
                    names[tensor.name] = self._constant(onnx.numpy_helper.to_array(tensor))
        for node in model.graph.node:
            arguments = [names[name] for name in node.input]
            if node.domain and node.op_type in _REWRITES:
                attributes = {one.name: helper.get_attribute_value(one) for one in node.attribute}
                outputs = [_REWRITES[node.op_type](self, *arguments, **attributes)]
            elif node.domain or any(one.HasField("g") for one in node.attribute):  # a branch or a loop
                raise MPDError(
                    f"{encoder.spec.model} uses {node.op_type}, which a portable graph can't hold."
                )
            else:
                outputs = self.several(len(node.output), node.op_type, *arguments)
                self.nodes[-1].attribute.extend(node.attribute)
            names.update((name, new) for name, new in zip(node.output, outputs, strict=True) if name)
        return {output.name: names[output.name] for output in model.graph.output}

    def write(self, path: Path) -> None:
        """Write one file, with the weights inside it."""
        if (size := sum(values.nbytes for values in self.weights.values())) > MAX_BYTES:
            raise MPDError(
                f"The weights take {size / 2**30:.1f} GiB, and an ONNX file holds 2. Use --precision int8."
            )
        weights = (onnx.numpy_helper.from_array(values, name) for name, values in self.weights.items())
        model = onnx.ModelProto(ir_version=IR_VERSION, producer_name="mpd")
        model.opset_import.add(version=self.opset)
        graph = model.graph  # filled in place, as `make_model` would hold two more copies of the weights
        graph.name = "classifier"
        graph.node.extend(self.nodes)
        graph.input.extend(self._inputs)
        graph.output.extend(self._outputs)
        graph.initializer.extend(weights)
        graph.initializer.extend(self._constants.values())
        onnx.save_model(model, path)


def _fused_matmul(g: Graph, query: str, key: str, *, transB: int, alpha: float) -> str:
    """As `mpd.export.packed.attend` uses it, on tensors of four axes."""
    key = g("Transpose", key, perm=[0, 1, 3, 2]) if transB else key
    return g("Mul", g("MatMul", query, key), alpha)


def _integer_matmul(g: Graph, x: str, weights: str, x_scale: str, scales: str, *optional: Any) -> str:
    x_zero, zero, bias = (*optional, "", "", "")[:3]
    sums = g("Cast", g("MatMulInteger", x, weights, x_zero, zero), to=FLOAT)
    product = g("Mul", sums, g("Mul", x_scale, scales))
    return g("Add", product, bias) if bias else product


# ONNX Runtime's own operators that mpd's encoders use on a CPU.
_REWRITES: dict[str, Any] = {"FusedMatMul": _fused_matmul, "MatMulIntegerToFloat": _integer_matmul}
