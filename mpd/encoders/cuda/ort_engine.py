"""The ONNX Runtime engine: bound buffers, and a CUDA graph for each bucket of texts and tokens.

Its outputs are torch tensors that ONNX Runtime writes on torch's stream, so the head reads them in place.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from mpd.encoders import EncoderSpec
from mpd.encoders.cuda import PROVIDER, provider_problem
from mpd.encoders.cuda.stream import OUT_OF_MEMORY, GpuFeatures, bucket, upload
from mpd.encoders.stored import GRAPH
from mpd.errors import MPDError
from mpd.prompts import PADDING, Prompts

_NO_GRAPH = -1
# Flags of `sdpa_kernel`: memory-efficient attention (2), or else unfused (16). Left to choose, ONNX Runtime
# takes cuDNN's from sm_90 on, which builds a plan for each new shape while a request waits.
_ATTENTION_KERNELS = 2 | 16
_FLOAT32_NORMS_FROM = (1, 28)  # in earlier versions, SkipLayerNormalization may sum its squares in fp16

# With an attention bias, ONNX Runtime's fused attention takes only lengths that are multiples of 8.
# Each bucket costs a capture when it is first met, so there are few: 20 lengths up to 512 tokens.
length_bucket = partial(bucket, least_step=8, per_octave=4)
text_bucket = partial(bucket, least_step=1, per_octave=1)


@dataclass(frozen=True)
class _Bucket:
    binding: onnxruntime.IOBinding
    options: onnxruntime.RunOptions
    outputs: GpuFeatures


class OrtEngine:
    def __init__(self, folder: Path, spec: EncoderSpec, device: str, budget: int = 8192) -> None:
        self.spec, self.device, self.budget = spec, device, length_bucket(budget)
        self._session = _open_session(folder / GRAPH, device)
        self._names = [tensor.name for tensor in self._session.get_inputs()]
        # Every bucket binds the start of the same buffers. There are never more masks than tokens.
        vectors = {"states": len(spec.layers), "transformed": 1} if spec.masked else {"pooled": 1}
        self._inputs = torch.zeros(len(self._names) * self.budget, dtype=torch.int64, device=device)
        self._outputs = {
            name: torch.empty(self.budget * count * spec.width, dtype=torch.float32, device=device)
            for name, count in vectors.items()
        }
        self._buckets: dict[tuple[int, int, int], _Bucket] = {}

    def batches(self, prompts: Prompts) -> Iterator[tuple[np.ndarray, GpuFeatures]]:
        lengths = prompts.lengths
        order = np.argsort(-lengths, kind="stable")
        while len(order):
            length = length_bucket(int(lengths[order[0]]))
            texts = min(text_bucket(len(order)), self.budget // length)
            rows, order = order[:texts], order[texts:]
            outputs = self._run(prompts.take(np.resize(rows, texts)), length)  # repeats fill the bucket
            yield rows, {name: values[: len(rows)] for name, values in outputs.items()}

    def _run(self, batch: Prompts, length: int) -> GpuFeatures:
        arrays = [_padded(batch, name, length) for name in self._names]
        flat = np.concatenate(arrays, axis=None)
        self._inputs[: len(flat)] = upload(flat, self.device)
        key = len(batch), length, batch.mask_positions.shape[1]
        if key not in self._buckets:
            self._buckets[key] = self._bind([array.shape for array in arrays])
        bound = self._buckets[key]
        self._execute(bound.binding, bound.options)
        return bound.outputs

    def _execute(self, binding: onnxruntime.IOBinding, options: onnxruntime.RunOptions) -> None:
        try:
            self._session.run_with_iobinding(binding, options)
        except Exception as error:  # ONNX Runtime's errors have no common base
            raise _failure(error) from None

    def _bind(self, shapes: list[tuple[int, ...]]) -> _Bucket:
        binding, start = self._session.io_binding(), 0
        for name, shape in zip(self._names, shapes, strict=True):
            binding.bind_input(name, self.device, *_address(self._inputs[start:], np.int64, shape))
            start += math.prod(shape)
        lead, width = shapes[-1], self.spec.width  # [B, P] in a masked model
        sizes = {
            "states": (*lead, len(self.spec.layers), width),
            "transformed": (*lead, width),
            "pooled": (lead[0], width),
        }
        outputs = {}
        for name, buffer in self._outputs.items():
            binding.bind_output(name, self.device, *_address(buffer, np.float32, sizes[name]))
            outputs[name] = buffer[: math.prod(sizes[name])].view(sizes[name])
        # A plain run first grows the arena to fit this shape, which it can't do during a capture.
        torch.cuda.empty_cache()  # the arena can't have the memory that torch keeps for later
        self._execute(binding, _run_options(_NO_GRAPH))
        return _Bucket(binding, _run_options(len(self._buckets) + 1), outputs)


def _padded(batch: Prompts, name: str, length: int) -> np.ndarray:
    values = getattr(batch, name)
    if name == "mask_positions":
        return values
    padded = np.full((len(values), length), PADDING if name == "owners" else 0, np.int64)
    padded[:, : values.shape[1]] = values
    return padded


def _address(buffer: Tensor, kind: type, shape: tuple[int, ...]) -> tuple[int, type, tuple[int, ...], int]:
    return buffer.device.index or 0, kind, shape, buffer.data_ptr()


def _run_options(graph: int) -> onnxruntime.RunOptions:
    options = onnxruntime.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    options.add_run_config_entry("disable_synchronize_execution_providers", "1")  # the stream keeps the order
    return options


def provider_settings(version: str, stream: int) -> dict[str, str]:
    """With CUDA graphs on, ONNX Runtime refuses a model that computes anything but shapes on the CPU."""
    settings = {"enable_cuda_graph": 1, "user_compute_stream": stream, "sdpa_kernel": _ATTENTION_KERNELS}
    if tuple(map(int, version.split(".")[:2])) < _FLOAT32_NORMS_FROM:
        settings["enable_skip_layer_norm_strict_mode"] = 1
    return {name: str(value) for name, value in settings.items()}


def _failure(error: Exception) -> MPDError:
    message = " ".join(str(error).split())
    if re.search("Failed to allocate memory|out of memory|ALLOC_FAILED", message):
        return MPDError(OUT_OF_MEMORY)
    return MPDError(f"ONNX Runtime failed on CUDA: {message.rstrip('.')}.")


def _open_session(graph: Path, device: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern = False  # its one block for each shape would be allocated during the capture
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    if device == "cpu":
        return onnxruntime.InferenceSession(str(graph), options, ["CPUExecutionProvider"])
    if problem := provider_problem():
        raise MPDError(problem)
    settings = provider_settings(onnxruntime.__version__, torch.cuda.current_stream().cuda_stream)
    try:
        session = onnxruntime.InferenceSession(str(graph), options, [(PROVIDER, settings)], enable_fallback=0)
    except Exception as error:
        raise _failure(error) from None
    if PROVIDER not in session.get_providers():  # it logs a provider's failure to start, and raises nothing
        raise MPDError(f"onnxruntime-gpu {onnxruntime.__version__} can't start CUDA. Its log above says why.")
    return session
