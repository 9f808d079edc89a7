"""Ways to run a sentence model from strings to unit vectors. Each lives in a process of its own."""

import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from benchmarks.speed import peers
from mpd.encoders import token_batches
from mpd.encoders.opening import open_encoder
from mpd.export.cache import locate_encoder
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader

Embed = Callable[[list[str], int], np.ndarray]  # texts and the tokens in a batch, to vectors [N, H]
MAX_LENGTH = 256
OURS, REFERENCE = "mpd", "sentence-transformers"


def convert(model: str, work: Path, calibration: list[str]) -> None:
    """Write all that the peers load into `work`."""
    from transformers import AutoConfig, AutoTokenizer

    folder = peers.stock_export(model, work).parent
    limits = {"model_max_length": MAX_LENGTH, "max_length": MAX_LENGTH}  # fastembed cuts at the lesser
    AutoTokenizer.from_pretrained(model, **limits).save_pretrained(folder)
    AutoConfig.from_pretrained(model).save_pretrained(folder)
    peers.onnx_runtime(model, work, 1, int8=True)
    peers.openvino_int8(model, work, calibration)


def ours(model: str, work: Path, threads: int) -> Embed:
    """With its defaults: it chooses its own batches."""
    location = locate_encoder(model, "int8", "cpu")
    reader = Reader.of(open_encoder(location, "cpu", threads), location, ["{text}"], False, MAX_LENGTH)
    return lambda texts, tokens: Embedder([reader]).embed(texts)["pooled"]


def openvino(model: str, work: Path, threads: int, streams: bool = False) -> Embed:
    import openvino as ov

    settings = {"INFERENCE_NUM_THREADS": threads}
    if streams:
        settings |= {"PERFORMANCE_HINT": "THROUGHPUT", "NUM_STREAMS": threads}
    compiled = ov.Core().compile_model(peers.openvino_int8(model, work), "CPU", settings)
    requests = [compiled.create_infer_request() for _ in range(threads)]

    def engine(ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        request = requests.pop()
        states = request.infer({"input_ids": ids, "attention_mask": mask}, share_inputs=True)[0]
        requests.append(request)
        return states

    return _around(engine, work, threads if streams else 1)


def onnx_runtime(model: str, work: Path, threads: int, streams: bool = False) -> Embed:
    engine = peers.onnx_runtime(model, work, 1 if streams else threads, int8=True)
    return _around(engine, work, threads if streams else 1)


def sentence_transformers(model: str, work: Path, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    network = SentenceTransformer(model, device="cpu")
    return lambda texts, tokens: network.encode(texts)


def fastembed(model: str, work: Path, threads: int) -> Embed:
    """On the stock fp32 export, as its own list of models lacks mpnet."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType

    folder, name = work / "onnx", f"local/{work.name}"
    width = json.loads((folder / "config.json").read_text())["hidden_size"]
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), width, "fp32.onnx")
    network = TextEmbedding(
        name, str(work / "fastembed"), threads, cuda=False, specific_model_path=str(folder)
    )
    return lambda texts, tokens: np.array(list(network.embed(texts)))


def _around(engine: peers.Engine, work: Path, streams: int) -> Embed:
    """Give a bare engine the Rust tokenizer, batches sorted by length, and mean pooling."""
    tokenizer, pool = Tokenizer.from_file(str(work / "onnx" / "tokenizer.json")), ThreadPoolExecutor(streams)
    padding = json.loads((work / "onnx" / "config.json").read_text())["pad_token_id"]
    tokenizer.no_padding()
    tokenizer.enable_truncation(MAX_LENGTH)

    def run(rows: list[list[int]]) -> np.ndarray:
        ids = np.array([row + [padding] * (len(rows[0]) - len(row)) for row in rows])
        mask = (ids != padding).astype(np.int64)
        return (mask[:, None].astype(np.float32) @ engine(ids, mask))[:, 0]

    def embed(texts: list[str], tokens: int) -> np.ndarray:
        rows = [one.ids for one in tokenizer.encode_batch_fast(texts)]
        batches = token_batches(np.array(list(map(len, rows))), tokens)
        each = pool.map if streams > 1 and len(batches) > 1 else map
        sums = np.vstack(list(each(run, ([rows[row] for row in batch] for batch in batches))))
        return (sums / np.linalg.norm(sums, axis=1, keepdims=True))[np.argsort(np.concatenate(batches))]

    return embed


# A bare engine runs both ways: all threads on one batch, and a stream of batches for each thread.
BARE: dict[str, Callable[[str, Path, int], Embed]] = {
    "OpenVINO int8": openvino,
    "OpenVINO int8, streams": partial(openvino, streams=True),
    "ONNX Runtime int8": onnx_runtime,
    "ONNX Runtime int8, streams": partial(onnx_runtime, streams=True),
}
FP32 = {"fastembed": fastembed, REFERENCE: sentence_transformers}
CONTENDERS = {OURS: ours, **BARE, **FP32}

_loaded: dict[str, Embed] = {}  # this process's contender


def load(name: str, model: str, work: Path, threads: int) -> None:
    _loaded[name] = CONTENDERS[name](model, work, threads)


def run(name: str, calls: list[list[str]], tokens: int) -> tuple[float, np.ndarray]:
    """The seconds that these calls take, and their vectors."""
    start = time.perf_counter()
    vectors = [_loaded[name](texts, tokens) for texts in calls]
    return time.perf_counter() - start, np.vstack(vectors).astype(np.float32)
