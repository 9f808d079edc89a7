"""The graph of a model that has no hand-written one, through torch's exporter.

The exporter is given no weights. Its nodes are copied into a `Graph`, in which the dense layers and the
embedding table are mpd's own, so that they get the same int8 and the same files as any other model's.
"""

import io
import warnings
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import onnx
import torch
from transformers.pytorch_utils import Conv1D

from mpd.encoders import EncoderSpec
from mpd.encoders.checkpoint import Checkpoint, quietly
from mpd.encoders.generic import Generic
from mpd.encoders.reference import TorchEncoder
from mpd.encoders.weights import LinearWeights, as_float32
from mpd.errors import MPDError
from mpd.export import packed
from mpd.export.check import check_prompts
from mpd.export.graph import INT64, Graph
from mpd.export.int8 import InputRange, summarise
from mpd.prompts import PADDING, Prompts

_OPSET = 20  # the exporter's newest; its operators mean the same in the graph's own opset
_INPUTS = "input_ids", "attention_mask", "mask_positions"


def build(g: Graph, dense: packed.Dense, checkpoint: Checkpoint, spec: EncoderSpec) -> None:
    module = Generic(checkpoint.model, spec)
    traced = _trace(module, checkpoint)
    packed.add_inputs(g, spec)
    g.name("attention_mask", g("Cast", g("Greater", "owners", PADDING), to=INT64))
    _copy(g, dense, traced, module)
    outputs = [output.name for output in traced.output]
    if spec.with_head:
        g.output("pooled", outputs[0], ["texts", spec.width])
    elif spec.masked:
        g.output("states", outputs[0], ["texts", "templates", len(spec.layers), spec.width])
        g.output("transformed", outputs[1], ["texts", "templates", spec.width])
    else:
        packed.pooled_output(g, outputs[0], spec, checkpoint.dense_layers)


def input_ranges(checkpoint: Checkpoint, batches: Iterable[Prompts]) -> dict[str, InputRange]:
    """Measure the input of each dense layer in torch, a text at a time, so that no padding is measured."""
    seen = defaultdict(list)

    def record(path: str, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        seen[path].append(summarise(as_float32(inputs[0].flatten(0, -2))))

    layers = _dense_layers(Generic(checkpoint.model, checkpoint.spec))
    hooks = [layer.register_forward_pre_hook(partial(record, path)) for path, layer in layers.items()]
    try:
        for batch in batches:
            TorchEncoder(checkpoint, token_budget=1).encode(batch)
    finally:
        for hook in hooks:
            hook.remove()
    return {path: InputRange.of(summaries) for path, summaries in seen.items()}


def _dense_layers(module: Generic) -> dict[str, Any]:
    """By the name of their weight, which the exporter gives to an input of its graph."""
    kinds = torch.nn.Linear, Conv1D
    return {f"{path}.weight": layer for path, layer in module.named_modules() if type(layer) in kinds}


def _trace(module: Generic, checkpoint: Checkpoint) -> onnx.GraphProto:
    """It traces a batch with padding, as a model may take a short cut where there is none."""
    batch, file = check_prompts(checkpoint).take(slice(1, 4)), io.BytesIO()
    arrays = batch.input_ids, (batch.owners != PADDING).astype(np.int64), batch.mask_positions
    # The exporter turns its log on even when it is not verbose, and a failure would print the whole graph.
    module.register_forward_pre_hook(lambda *_: torch._C._jit_set_onnx_log_enabled(False))
    try:
        with quietly(), warnings.catch_warnings(action="ignore"), torch.no_grad():
            torch.onnx.export(
                module,
                tuple(map(torch.from_numpy, arrays)),
                file,  # type: ignore[arg-type]
                input_names=list(_INPUTS),
                output_names=["traced_0", "traced_1"][: 1 + module.spec.masked],
                dynamic_axes={name: [0, 1] for name in _INPUTS},
                opset_version=_OPSET,
                export_params=False,
                do_constant_folding=False,
                dynamo=False,
            )
    except Exception as error:  # from the exporter, or from any line of the model
        reason = str(error).strip().partition("\n")[0][:200]
        spec = module.spec
        raise MPDError(f"torch can't export {spec.model}, a {spec.architecture} model: {reason}") from error
    return onnx.load_from_string(file.getvalue()).graph


def _copy(g: Graph, dense: packed.Dense, traced: onnx.GraphProto, module: Generic) -> None:
    tensors, layers = module.state_dict(keep_vars=True), _dense_layers(module)
    table = module.model.get_input_embeddings().weight
    # A dense layer is a MatMul with its transposed weight, or in GPT-2 a Gemm with the weight itself.
    transposed = {
        n.output[0]: n.input[0] for n in traced.node if n.op_type == "Transpose" and n.input[0] in layers
    }
    read_otherwise = {name for n in traced.node for name in n.input[: 1 if n.op_type == "MatMul" else None]}
    for node in traced.node:
        if node.op_type == "MatMul" and (path := transposed.get(node.input[1])):
            weight = as_float32(tensors[path])  # the bias is added by the next node
            linear = LinearWeights(weight, np.zeros(len(weight), np.float32), path)
            g.name(node.output[0], _product(g, dense, node.input[0], linear))
        elif node.op_type == "Gemm" and isinstance(layer := layers.get(node.input[1]), Conv1D):
            linear = LinearWeights(as_float32(layer.weight).T, as_float32(layer.bias), node.input[1])
            g.name(node.output[0], _product(g, dense, node.input[0], linear))
        elif node.op_type == "Gather" and tensors.get(node.input[0]) is table:
            g.name(node.output[0], packed.look_up(g, "words", as_float32(table), node.input[1], module.spec))
        elif node.output[0] not in transposed.keys() - read_otherwise:
            node.ClearField("name")  # it could be one of the graph's own
            g.nodes.append(node)
    parameters = {one.name for one in traced.input} & tensors.keys()
    for name in sorted(parameters & {name for node in g.nodes for name in node.input}):
        g.weight(name, tensors[name].detach().cpu().numpy())


def _product(g: Graph, dense: packed.Dense, x: str, linear: LinearWeights) -> str:
    """A dense layer on the last axis of `x`."""
    rows = g("Reshape", x, [-1, linear.weight.shape[1]])
    product = dense.per_token_scale(linear.path.replace(".weight", ".product"), rows, linear)
    return g("Reshape", product, g("Concat", g("Shape", x, end=-1), [-1], axis=0))
