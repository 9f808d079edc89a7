"""The contenders. Each lives in a process of its own, so that its memory and load time are its own."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.speed import peers
from mpd import MPDClassifier
from mpd.evaluation.timing import time_batches
from mpd.tasks.task import load_task
from mpd.texts import Text

PEER_BATCH = 16
DEFAULT, BASELINE, REFERENCE = "mpd", "baseline", "transformers fp32"
OURS = {  # precision and passes
    DEFAULT: ("int8", "shared"),
    "our graph": ("fp32", "separate"),
    "our graph + shared pass": ("fp32", "shared"),
    "our graph + int8": ("int8", "separate"),
}
PEERS: dict[str, Callable[..., peers.Engine]] = {
    BASELINE: peers.baseline,
    REFERENCE: peers.transformers,
    "transformers bf16": partial(peers.transformers, dtype="bfloat16"),
    "transformers compiled": partial(peers.transformers, compiled=True),
    "ONNX Runtime fp32": peers.onnx_runtime,
    "ONNX Runtime int8": partial(peers.onnx_runtime, int8=True),
    "OpenVINO int8": peers.openvino,
    "CTranslate2 int8": peers.ctranslate2,
}

_runs: dict[str, Callable[[list[Text]], np.ndarray]] = {}  # this process's contender, for each task


def classifier_folder(work: Path, task: str, name: str) -> Path:
    return work / "-".join([task, *OURS[name]])


def load(name: str, model: str, tasks: list[str], work: Path, threads: int) -> float:
    """Gives the seconds that it took. Ours go on to probabilities; peers stop at the last mask states."""
    start = time.perf_counter()
    if name in OURS:
        for task in tasks:
            folder = classifier_folder(work, task, name)
            _runs[task] = MPDClassifier.load(folder, device="cpu", threads=threads).predict_proba
        return time.perf_counter() - start
    from transformers import AutoTokenizer

    engine, tokenizer = PEERS[name](model, work, threads), AutoTokenizer.from_pretrained(model)
    for task in tasks:
        _runs[task] = partial(
            _pass_per_template, engine, tokenizer, load_task(task).templates, name != BASELINE
        )
    return time.perf_counter() - start


def run(task: str, texts: list[Text]) -> tuple[float, np.ndarray]:
    start = time.perf_counter()
    output = _runs[task](texts)
    return time.perf_counter() - start, output


def latency(task: str, texts: list[Text], batch: int, seconds: float) -> dict[str, Any]:
    return time_batches(_runs[task], texts, batch, seconds)


def _pass_per_template(
    engine: peers.Engine, tokenizer: Any, templates: list[str], sort: bool, texts: list[Text]
) -> np.ndarray:
    """`[texts, templates, H]`. Sorted, all templates' prompts are batched together, by length."""
    pairs = [(text, "") if isinstance(text, str) else text for text in texts]
    prompts = [t.format(text=a, text2=b, mask=tokenizer.mask_token) for t in templates for a, b in pairs]
    ids = tokenizer(prompts).input_ids
    order = np.argsort(list(map(len, ids)), kind="stable") if sort else np.arange(len(ids))
    states = []
    for rows in np.split(order, range(PEER_BATCH, len(order), PEER_BATCH)):
        batch = tokenizer.pad({"input_ids": [ids[row] for row in rows]}, return_tensors="np")
        states.append(
            engine(batch.input_ids, batch.attention_mask)[batch.input_ids == tokenizer.mask_token_id]
        )
    return np.concatenate(states)[np.argsort(order)].reshape(len(templates), len(texts), -1).swapaxes(0, 1)
