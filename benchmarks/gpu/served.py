"""`mpd serve` on the GPU: its answers against the library's, and its speed on requests of one text."""

import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import numpy as np

from benchmarks.gpu import model
from benchmarks.gpu.path import SCORE_TOLERANCE, Bench
from mpd.encoders.opening import open_encoder
from mpd.storage.saving import save_classifier

NEEDS = ["fastapi", "uvicorn", "httptools", "prometheus_client", "httpx", "psutil"]
CLIENTS = 1, 16


def measure(bench: Bench) -> Iterator[dict]:
    if missing := [name for name in NEEDS if not find_spec(name)]:
        yield {"skipped": "mpd serve", "why": f"{', '.join(missing)} not installed"}
        return
    from benchmarks.serving.servers import free_ports, running

    classifier, folder = (
        bench.classifier(open_encoder(str(bench.folder), "cuda")),
        bench.folder.parent / "served",
    )
    save_classifier(classifier, folder)
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "mpd", "serve", folder, "--device", "cuda", "--port", port]
    command += ["--max-wait", 600]  # a slow request is to be timed, not refused
    with running(command, port) as server:

        def ask(text: str) -> tuple[float, list[float]]:
            start = time.perf_counter()
            reply = server.http.post("/v1/classify", json={"texts": [text]}).raise_for_status()
            return time.perf_counter() - start, list(reply.json()["results"][0]["probabilities"].values())

        for clients in CLIENTS:
            texts = model.make_texts(
                bench.scale.calls * min(clients, 4), bench.scale.workloads[0][1], clients
            )
            with ThreadPoolExecutor(clients) as pool:
                list(pool.map(ask, texts))  # warms up each new shape
                start = time.perf_counter()
                seconds, found = zip(*pool.map(ask, texts), strict=True)
                rate = round(len(texts) / (time.perf_counter() - start), 1)
            error = float(np.abs(found - classifier.score(texts).probabilities).max())
            p50, p99 = np.percentile(np.multiply(seconds, 1e3), [50, 99]).round(2).tolist()
            row = {"clients": clients, "requests_per_s": rate, "p50_ms": p50, "p99_ms": p99, "error": error}
            yield row | {"ok": error <= SCORE_TOLERANCE and "head runs on the CPU" not in server.log}
