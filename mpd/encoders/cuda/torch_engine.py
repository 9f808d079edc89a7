"""The torch engine: texts packed end to end with no padding, and a CUDA graph for each count of tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import torch

from mpd.encoders import EncoderSpec
from mpd.encoders.cuda.bert import TorchBert
from mpd.encoders.cuda.operators import COLUMNS, END, FIRST, ID, OWNER, POSITION, TEMPLATES
from mpd.encoders.cuda.stream import GpuFeatures, bucket, upload
from mpd.errors import MPDError
from mpd.prompts import PADDING, Prompts

token_bucket = partial(bucket, least_step=64, per_octave=8)
_STREAMS = 32  # torch hands out this many in turn, and then the same ones again
_capture_streams: WeakKeyDictionary["TorchEngine", int] = WeakKeyDictionary()


class TorchEngine:
    def __init__(self, folder: Path, spec: EncoderSpec, device: str, budget: int = 16384) -> None:
        self.spec, self.device, self.budget = spec, device, token_bucket(budget)
        self._model = TorchBert.load(folder, spec, device)
        # Every graph reads the start of one table and writes the start of one buffer.
        self._tokens = upload(_padding(self.budget), device)
        shape = max(1, len(spec.layers)) + 1, self.budget, self._model.weights["words"].shape[1]
        self._trunk = torch.empty(shape, dtype=torch.float16, device=device)
        self._graphs = self._capture() if device == "cuda" else {}

    def batches(self, prompts: Prompts) -> Iterator[tuple[np.ndarray, GpuFeatures]]:
        lengths = prompts.lengths
        ends, start = lengths.cumsum(), 0
        while start < len(lengths):
            stop = np.searchsorted(ends, ends[start] - lengths[start] + self.budget, "right")
            yield np.arange(start, stop), self._run(prompts.take(slice(start, stop)))
            start = int(stop)

    def _run(self, batch: Prompts) -> GpuFeatures:
        lengths, present = batch.lengths, batch.owners != PADDING
        count, firsts = int(lengths.sum()), lengths.cumsum() - lengths
        tokens = _padding(token_bucket(count))
        for column, values in ((ID, batch.input_ids), (POSITION, batch.position_ids), (OWNER, batch.owners)):
            tokens[:count, column] = values[present]
        tokens[:count, FIRST], tokens[:count, END] = (
            firsts.repeat(lengths),
            (firsts + lengths).repeat(lengths),
        )
        # Row by row: a server's batch may hold texts of classifiers with different counts of templates.
        tokens[:count, TEMPLATES] = np.maximum(batch.owners.max(axis=1), 1).repeat(lengths)

        self._tokens[: len(tokens)] = upload(tokens, self.device)
        if self._graphs:
            self._graphs[len(tokens)]()
        else:
            self._forward(len(tokens))
        # The rest has a shape for each count of texts. It is small, and is queued while the graph runs.
        if self.spec.masked:
            return self._model.at_masks(
                self._trunk, upload(firsts[:, None] + batch.mask_positions, self.device)
            )
        return self._model.pooled(self._trunk[:, :count], upload(firsts, self.device))

    def _forward(self, count: int) -> None:
        for target, values in zip(self._trunk, self._model.trunk(self._tokens[:count]), strict=True):
            target[:count] = values

    def _capture(self) -> dict[int, Callable[[], None]]:
        """Capture all graphs at load, so that no request waits. They reuse the largest one's memory."""
        graphs, pool = {}, torch.cuda.graph_pool_handle()
        # A graph uses the cuBLAS workspace of the stream that captured it, and freeing any graph frees that
        # workspace. So no two engines capture on the same stream.
        stream = _unused_stream({torch.cuda.current_stream().cuda_stream, *_capture_streams.values()})
        _capture_streams[self] = stream.cuda_stream
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for count in sorted({token_bucket(size) for size in range(1, self.budget + 1, 16)}, reverse=True):
                self._forward(count)  # Triton compiles and cuBLAS allocates outside the capture
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._forward(count)
                finally:
                    graph.capture_end()
                graphs[count] = graph.replay
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        return graphs


def _unused_stream(taken: set[int]) -> torch.cuda.Stream:
    for _ in range(_STREAMS):
        if (stream := torch.cuda.Stream()).cuda_stream not in taken:
            return stream
    raise MPDError(f"The torch engine runs up to {_STREAMS - 1} encoders in a process. Use more processes.")


def _padding(count: int) -> np.ndarray:
    """A token table of padding: each token is a text of its own, and so attends only to itself."""
    tokens = np.zeros((count, COLUMNS), np.int32)
    tokens[:, FIRST], tokens[:, END], tokens[:, TEMPLATES] = np.arange(count), np.arange(count) + 1, 1
    return tokens
