"""Runs an fp16 encoder folder on the GPU, with the first engine that passes a check against the CPU."""

import gc
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from mpd.dataset import Features
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.cuda import NoEngineError, stream
from mpd.encoders.cuda.ort_engine import OrtEngine
from mpd.encoders.cuda.probes import MAX_DEVIATION, Probes
from mpd.encoders.cuda.stream import GpuFeatures, on_device_thread
from mpd.encoders.cuda.torch_engine import TorchEngine
from mpd.encoders.stored import StoredEncoder
from mpd.errors import MPDError, check_choice
from mpd.prompts import Prompts

ENGINES: dict[str, Callable[..., "Engine"]] = {"onnxruntime": OrtEngine, "torch": TorchEngine}
ROWS = 4096  # the most rows whose features are on the device at once

log = logging.getLogger("mpd")


class Engine(Protocol):
    device: str
    budget: int  # tokens in a batch

    def batches(self, prompts: Prompts) -> Iterator[tuple[np.ndarray, GpuFeatures]]:
        """Row numbers and their float32 features, which the next batch may overwrite."""
        ...


class CudaEncoder(StoredEncoder):
    """With `device="cpu"` the same code runs with no graphs, under Triton's interpreter: a rehearsal."""

    device = "cuda"  # tells a stage to run its head here, in a rehearsal too
    token_budget = 8192

    def __init__(self, folder: Path, engine: str = "auto", device: str = "cuda", **options: Any) -> None:
        check_choice("MPD_CUDA_ENGINE", engine, ("auto", *ENGINES))
        super().__init__(folder)
        self.torch_device = device
        probes = Probes.read(self.probes or b"", self.spec.hash) or Probes.of(CpuEncoder(folder))
        failures = []
        for self.engine_name in ENGINES if engine == "auto" else [engine]:
            if (failure := on_device_thread(self._start, probes, options)) is None:
                break
            failures.append(f"The {self.engine_name} engine failed: {failure}")
        else:
            raise NoEngineError(f"{self.spec.model} can't run on this GPU. {' '.join(failures)}")
        if failures:
            log.warning("%s runs on the %s engine. %s", self.spec.model, self.engine_name, " ".join(failures))

    def encode(self, prompts: Prompts) -> Features:
        parts = [
            on_device_thread(
                lambda part: stream.download(self.queue(part)), prompts.take(slice(at, at + ROWS))
            )
            for at in range(0, len(prompts), ROWS)
        ]
        features = {
            name: np.concatenate([part[name] for part in parts]) for name in (parts[0] if parts else ())
        }
        if not all(np.isfinite(values).all() for values in features.values()):
            raise MPDError(f"{self.spec.model} gave NaN or infinite states in fp16. Use --precision fp32.")
        return features

    def encode_on_device(self, prompts: Prompts) -> GpuFeatures:
        """Encode, leaving the features on the device. It waits, so that a batcher can time its batches."""

        def run() -> GpuFeatures:
            features = self.queue(prompts)
            if self.torch_device == "cuda":
                torch.cuda.current_stream().synchronize()
            return features

        return on_device_thread(run)

    def queue(self, prompts: Prompts) -> GpuFeatures:
        """Queue the work for these prompts' features. Call it on the device's thread."""
        return _queue(self._engine.value, prompts)

    def _start(self, probes: Probes, options: dict[str, Any]) -> str | None:
        """Open an engine, and keep it if it passes the probes. Otherwise return why it failed."""
        # ONNX Runtime can't use what torch has cached, such as the memory of a model that was just tuned.
        gc.collect()
        stream.free_unreferenced()
        torch.cuda.empty_cache()
        try:
            with self.opening():
                engine = ENGINES[self.engine_name](self.folder, self.spec, self.torch_device, **options)
            self.deviation = probes.deviation(lambda prompts: stream.download(_queue(engine, prompts)))
        except Exception as error:  # a card, a driver or a compiler can fail with an error of any class
            return stream.reason(error)
        if not np.isfinite(self.deviation):
            return "It gave NaN or infinite states, as a model does that overflows in fp16."
        if self.deviation > MAX_DEVIATION:
            return (
                f"Its states differ from the CPU's by {self.deviation:.2g} of their spread, "
                f"and the limit is {MAX_DEVIATION}."
            )
        self._engine = stream.DeviceOwned(engine)
        return None


def _queue(engine: Engine, prompts: Prompts) -> GpuFeatures:
    if (longest := prompts.lengths.max()) > engine.budget:
        raise MPDError(
            f"A text with its templates has {longest} tokens, and the GPU takes {engine.budget}. "
            "Lower --max-length, or use --passes separate."
        )
    pieces = [
        (rows, {name: values.clone() for name, values in outputs.items()})
        for rows, outputs in engine.batches(prompts)
    ]
    return stream.assemble(pieces)
