"""A small builder of ONNX graphs, whose weights can be stored in a safetensors file beside them."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper, save_model
from safetensors import SafetensorError
from safetensors.numpy import save_file

from mpd.encoders.stored import map_weights

IR_VERSION, OPSET = 10, 21  # ONNX Runtime reads these from 1.18 on, whatever `onnx` is installed
FLOAT, HALF, INT64 = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.INT64

Shape = list[int | str]


class Graph:
    """Tensors are passed by name. A number, list or array in place of a name becomes a constant."""

    def __init__(self) -> None:
        self.opset = OPSET
        self.weights: dict[str, np.ndarray] = {}
        self.nodes: list[Any] = []
        self._constants: dict[tuple[str, tuple[int, ...], bytes], Any] = {}
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    def input(self, name: str, kind: int, shape: Shape) -> str:
        self._inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name: str, value: str, shape: Shape, kind: int = FLOAT) -> None:
        self.name(name, value)
        self._outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def name(self, name: str, value: str) -> None:
        """Give a tensor a second name."""
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def weight(self, name: str, values: np.ndarray) -> str:
        self.weights[name] = np.ascontiguousarray(values)
        return name

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node. An operator of ONNX Runtime's own is written `com.microsoft.Name`."""
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        domain, _, kind = operator.rpartition(".")
        name = f"{kind}_{len(self.nodes)}"
        outputs = [f"{name}_{index}" for index in range(count)]
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(kind, names, outputs, name, domain=domain, **attributes))
        return outputs

    def values(self) -> dict[str, np.ndarray]:
        """The weights and constants, by name."""
        return self.weights | {one.name: numpy_helper.to_array(one) for one in self._constants.values()}

    def output_names(self) -> list[str]:
        return [output.name for output in self._outputs]

    def save(self, path: Path, weights_file: str | None = None) -> None:
        """Write the graph, with its weights inside it or in `weights_file` beside it."""
        if weights_file:
            try:
                save_file(self.weights, path.with_name(weights_file))
            except SafetensorError as error:  # its own type, even for a full disk
                raise OSError(str(error)) from error
            mapped = map_weights(path.with_name(weights_file))
            used = {name for node in self.nodes for name in node.input}
            weights = [_external(name, mapped[name], weights_file) for name in self.weights if name in used]
        else:
            weights = [numpy_helper.from_array(values, name) for name, values in self.weights.items()]
        tensors = [*weights, *self._constants.values()]
        graph = helper.make_graph(self.nodes, path.stem, self._inputs, self._outputs, tensors)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        save_model(
            helper.make_model(graph, ir_version=IR_VERSION, opset_imports=opsets, producer_name="mpd"), path
        )

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if type(value) is float else None)
        key = array.dtype.str, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = numpy_helper.from_array(array, f"constant_{len(self._constants)}")
        return self._constants[key].name


def _external(name: str, values: np.memmap, file: str) -> TensorProto:
    kind = helper.np_dtype_to_tensor_dtype(values.dtype)
    tensor = TensorProto(name=name, data_type=kind, dims=values.shape, data_location=TensorProto.EXTERNAL)
    for key, value in (("location", file), ("offset", values.offset), ("length", values.nbytes)):
        tensor.external_data.add(key=key, value=str(value))
    return tensor
