"""The whole path, texts to probabilities: checked against transformers in fp32, and timed beside fp16."""

import copy
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime import get_available_providers

from benchmarks.gpu import model, peers
from benchmarks.gpu.timing import wall_seconds
from mpd.encoders import Encoder
from mpd.encoders.checkpoint import Checkpoint
from mpd.encoders.cpu import CpuEncoder
from mpd.encoders.cuda import PROVIDER
from mpd.encoders.cuda.encoder import ENGINES, CudaEncoder
from mpd.encoders.cuda.probes import Probes
from mpd.encoders.reference import TorchEncoder
from mpd.errors import MPDError
from mpd.export.check import MIN_COSINE, centred_cosine
from mpd.export.encoder import write_encoder
from mpd.inference.embedder import Embedder
from mpd.inference.gpu import GpuScorer
from mpd.inference.model import Model
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import Prompts
from mpd.tasks.task import Task

STATE_TOLERANCE = 0.02  # as a share of the largest value
SCORE_TOLERANCE = 0.005


@dataclass(frozen=True)
class Scale:
    width: int
    depth: int
    checked: tuple[int, int]  # texts, and their mean tokens
    workloads: tuple[tuple[int, int], ...]
    batches: tuple[int, ...]
    calls: int  # for each latency
    rounds: int  # of each throughput


# SST-2's sentences average 23 tokens, and Yelp's reviews about 160.
FULL = Scale(1024, 24, (700, 60), ((32768, 23), (4096, 160)), (1, 8, 64), 100, 3)
TINY = Scale(32, 1, (3, 6), ((2, 6),), (1,), 1, 1)


@dataclass(frozen=True)
class Bench:
    scale: Scale
    device: str
    tokenizer: Any
    checkpoint: Checkpoint
    folder: Path
    classifiers: dict[str, Model]  # by engine, filled by `load`

    @classmethod
    def build(cls, scale: Scale, device: str, scratch: Path) -> "Bench":
        tokenizer, folder = model.make_tokenizer(), scratch / "encoder"
        checkpoint = model.make_checkpoint(tokenizer, scale.width, scale.depth, device)
        folder.mkdir()
        write_encoder(checkpoint, "fp16", folder)
        on_cpu = CpuEncoder(folder)
        Probes.of(on_cpu).write(folder, on_cpu.spec.hash)
        return cls(scale, device, tokenizer, checkpoint, folder, {})

    def classifier(self, encoder: Encoder) -> Model:
        reader = Reader.of(encoder, str(self.folder), model.TEMPLATES, True, None)
        return Model(
            [Stage(Embedder([reader]), model.make_head(self.scale.width, 2), task=Task(model.TEMPLATES))]
        )


def load(bench: Bench) -> Iterator[dict]:
    """An engine that is not installed is skipped. One that is, and doesn't load, is a failure."""
    for engine in ENGINES:
        if engine == "onnxruntime" and bench.device == "cuda" and PROVIDER not in get_available_providers():
            yield {"skipped": "the onnxruntime engine", "why": "onnxruntime-gpu is not installed"}
            continue
        start = time.perf_counter()
        try:
            encoder = CudaEncoder(bench.folder, engine, bench.device)
        except MPDError as error:
            yield {"engine": engine, "broke": str(error), "ok": False}
            continue
        bench.classifiers[engine] = bench.classifier(encoder)
        seconds = round(time.perf_counter() - start, 2)
        yield {"engine": engine, "load_s": seconds, "probe_deviation": encoder.deviation, "ok": True}


def check(bench: Bench) -> Iterator[dict]:
    texts = model.make_texts(*bench.scale.checked, seed=1)
    for engine, classifier in bench.classifiers.items():
        embedder, head = classifier.first.embedder, classifier.first.head
        (prompts,), encoder = embedder.tokenize(texts).prompts, embedder.first.encoder
        expected, found = TorchEncoder(bench.checkpoint, 8192).encode(prompts), encoder.encode(prompts)
        for name, values in expected.items():
            error = float(np.abs(found[name] - values).max() / np.abs(values).max())
            cosine = centred_cosine(found[name], values)
            ok = error < STATE_TOLERANCE and cosine > MIN_COSINE["fp16"]
            yield {
                "engine": engine,
                "check": f"{name} against fp32",
                "error": error,
                "cosine": cosine,
                "ok": ok,
            }

        scorer = GpuScorer([encoder], head)
        run = partial(_fused, scorer)
        scores, few = run(prompts), min(len(prompts), 32)
        yield {"engine": engine, "check": "head is on the device", "ok": scorer.gpu_head is not None}
        singles = [prompts.take(slice(row, row + 1)) for row in range(few)]
        alone = np.concatenate(list(map(run, singles)))
        with ThreadPoolExecutor(8) as pool:
            threaded = np.concatenate(list(pool.map(run, singles)))
        for name, difference, tolerance in (
            ("head against numpy", scores - head.fused(found), 1e-4),
            ("scores against fp32", scores - head.fused(expected), SCORE_TOLERANCE),
            ("alone against in a batch", alone - scores[:few], SCORE_TOLERANCE),
            ("eight threads against one", threaded - alone, 0),
            ("replayed after other shapes", run(prompts) - scores, 0),
        ):
            error = float(np.abs(difference).max())
            yield {"engine": engine, "check": name, "error": error, "ok": error <= tolerance}


def _fused(scorer: GpuScorer, prompts: Prompts) -> np.ndarray:
    return scorer.run([prompts])[0]


def throughput(bench: Bench) -> Iterator[dict]:
    half = copy.deepcopy(bench.checkpoint.model).half()
    for count, tokens in bench.scale.workloads:
        texts = model.make_texts(count, tokens)
        few, some = texts[:1024], texts[:8192]  # the slower contenders get fewer
        # For each contender and whether it is timed with its tokenising: its count of texts, and its work.
        work: dict[tuple[str, bool], tuple[int, Callable[[], object]]] = {}
        work["transformers, plain", True] = len(few), partial(peers.plain, half, bench.tokenizer, few)
        for budget in (8192, 32768):
            work[f"transformers, tuned, {budget} tokens", False] = (
                len(some),
                peers.tuned(half, bench.tokenizer, some, budget),
            )
        for engine, classifier in bench.classifiers.items():
            work[f"mpd, {engine}", True] = count, partial(classifier.score, texts)
            work[f"mpd, {engine}", False] = (
                len(some),
                partial(classifier.score, classifier.first.embedder.tokenize(some)),
            )
        # Contenders alternate. The first round is the warm-up, and is reported separately.
        timings = [
            [wall_seconds(call, bench.device) for _, call in work.values()]
            for _ in range(1 + bench.scale.rounds)
        ]
        for ((name, tokenising), (size, _)), seconds in zip(work.items(), np.transpose(timings), strict=True):
            first, *rates = (size / seconds).round(1).tolist()
            row = {"mean_tokens": tokens, "contender": name, "tokenising": tokenising, "texts": size}
            yield row | {"texts_per_s": float(np.median(rates)), "rounds": rates, "first_round": first}


def latency(bench: Bench) -> Iterator[dict]:
    half = copy.deepcopy(bench.checkpoint.model).half()
    for batch in bench.scale.batches:
        contenders: dict[str, Callable] = {
            "transformers, plain": partial(peers.plain, half, bench.tokenizer, batch=batch)
        }
        contenders |= {f"mpd, {engine}": classifier.score for engine, classifier in bench.classifiers.items()}
        requests = [
            model.make_texts(batch, bench.scale.workloads[0][1], seed) for seed in range(bench.scale.calls)
        ]
        for name, call in contenders.items():
            # The first run pays for each new shape.
            cold, warm = (
                [1e3 * wall_seconds(partial(call, texts), bench.device) for texts in requests] for _ in "12"
            )
            p50, p95, p99 = np.percentile(warm, [50, 95, 99]).round(2).tolist()
            row = {"batch": batch, "contender": name, "p50_ms": p50, "p95_ms": p95, "p99_ms": p99}
            yield row | {"worst_cold_ms": round(max(cold), 1)}
