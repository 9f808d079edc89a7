"""Other ways to run the same model. Each maps padded token ids to the last layer's states.

Converted models are kept in `work`, so only a first run builds them.
"""

import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

Engine = Callable[[np.ndarray, np.ndarray], np.ndarray]  # ids and attention mask [B, L] to states [B, L, H]

os.environ["CI"] = "true"  # OpenVINO and NNCF then send no usage data


def baseline(model: str, work: Path, threads: int) -> Engine:
    """What research code does: the whole masked model in fp32, with logits for every token."""
    import torch
    from transformers import AutoModelForMaskedLM

    torch.set_num_threads(threads)
    network = AutoModelForMaskedLM.from_pretrained(model, dtype="float32").eval()
    return _torch_engine(lambda **inputs: network(**inputs, output_hidden_states=True).hidden_states[-1])


def transformers(
    model: str, work: Path, threads: int, dtype: str = "float32", compiled: bool = False
) -> Engine:
    import torch

    torch.set_num_threads(threads)
    network = _body(model, dtype)
    if compiled:
        from torch._inductor import config

        config.freezing = True  # as PyTorch's guide to CPU inference advises
        network = torch.compile(network, dynamic=True)
    return _torch_engine(lambda **inputs: network(**inputs).last_hidden_state)


def onnx_runtime(model: str, work: Path, threads: int, int8: bool = False) -> Engine:
    import onnxruntime

    path = stock_export(model, work)
    if int8 and not (path := work / "onnx" / "int8.onnx").exists():
        from onnxruntime.quantization import QuantType, quantize_dynamic

        from mpd.machine import cpu_name

        # Its docs advise per-channel weights, of 7 bits where the CPU has no VNNI.
        options = {
            "per_channel": True,
            "reduce_range": "vnni" not in cpu_name(),
            "weight_type": QuantType.QInt8,
        }
        quantize_dynamic(stock_export(model, work), path, op_types_to_quantize=["MatMul"], **options)
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    return lambda ids, mask: session.run(None, {"input_ids": ids, "attention_mask": mask})[0]


def openvino(model: str, work: Path, threads: int) -> Engine:
    import openvino as ov

    compiled = ov.Core().compile_model(openvino_int8(model, work), "CPU", {"INFERENCE_NUM_THREADS": threads})
    return lambda ids, mask: compiled({"input_ids": ids, "attention_mask": mask})[0]


def openvino_int8(model: str, work: Path, texts: Sequence[str] = ()) -> Path:
    """Static int8 from NNCF, with its settings for transformers. By default it calibrates on prompts."""
    if not (path := work / "openvino" / "int8.xml").exists():
        import nncf
        import openvino as ov
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(model)
        lines = (files("mpd.export") / "calibration.txt").read_text(encoding="utf-8").splitlines()
        texts = texts or [f"{line} It was {tokenizer.mask_token}." for line in lines]
        samples = [dict(tokenizer(text, return_tensors="np", return_token_type_ids=False)) for text in texts]
        traceable, sample = _traceable(model)
        network = ov.convert_model(traceable, example_input=sample)
        kind = nncf.ModelType.TRANSFORMER
        ov.save_model(
            nncf.quantize(network, nncf.Dataset(samples), model_type=kind, subset_size=len(samples)), path
        )
    return path


def ctranslate2(model: str, work: Path, threads: int) -> Engine:
    import ctranslate2 as ct2

    if not (path := work / "ctranslate2").exists():
        ct2.converters.TransformersConverter(model).convert(str(path), quantization="int8")
    encoder = ct2.Encoder(str(path), compute_type="int8", intra_threads=threads)

    def run(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        rows = [row[present > 0].tolist() for row, present in zip(ids, mask, strict=True)]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return run


def _body(model: str, dtype: str = "float32") -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained(model, dtype=dtype, add_pooling_layer=False).eval()


def _torch_engine(forward: Callable[..., Any]) -> Engine:
    import torch

    @torch.no_grad()
    def run(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return forward(input_ids=torch.from_numpy(ids), attention_mask=torch.from_numpy(mask)).float().numpy()

    return run


def _traceable(model: str) -> tuple[Any, tuple[Any, Any]]:
    """The model as a function of two tensors, and a padded sample of them."""
    import torch

    class Plain(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.body = _body(model)

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.body(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    return Plain().eval(), (torch.full((2, 9), 5), torch.ones(2, 9, dtype=torch.long).tril(7))


def stock_export(model: str, work: Path) -> Path:
    if not (path := work / "onnx" / "fp32.onnx").exists():
        import torch

        path.parent.mkdir(parents=True, exist_ok=True)
        names = ["input_ids", "attention_mask"]
        axes = {name: {0: "texts", 1: "tokens"} for name in names}
        torch.onnx.export(*_traceable(model), path, input_names=names, dynamic_axes=axes, dynamo=False)
    return path
