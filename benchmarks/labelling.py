"""How long the labelling page takes to show the next text: python -m benchmarks.labelling --help

It starts `mpd label` from a table's class names alone, with an empty feature cache, and gives the true
labels at a steady pace. So every answer comes while the pool is being encoded or the head retrained.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from mpd import MPDClassifier
from mpd.machine import cpu_name
from mpd.tables.examples import read_examples
from mpd.training.settings import SMALL_SENTENCE_MODEL


class PageClient(httpx.Client):
    """It calls the server as the page's script does. The tests use it too."""

    def __init__(self, url: str) -> None:
        page = httpx.get(url, trust_env=False, timeout=120).text
        token = re.findall(r'<script nonce="(\w+)"', page)[0]
        super().__init__(base_url=url, headers={"X-Token": token}, trust_env=False, timeout=120)

    def ask(self, route: str) -> dict[str, Any]:
        return self.get(route).raise_for_status().json()

    def send_step(self, route: str, **body: Any) -> dict[str, Any]:
        return self.post(route, json=body).raise_for_status().json()


@contextmanager
def mpd_label(*arguments: object, **env: str) -> Iterator[tuple[subprocess.Popen[str], PageClient]]:
    """The command, in a process of its own."""
    command = [sys.executable, "-m", "mpd", "label", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=os.environ | env) as process:
        try:
            with PageClient(re.findall(r"http://\S+", process.stdout.readline())[0]) as client:
                yield process, client
        finally:
            process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", help="a table of labelled rows, which become the pool")
    parser.add_argument("--model", default=SMALL_SENTENCE_MODEL)
    parser.add_argument(
        "--pool", type=int, default=5000, help="if the table is shorter, rows repeat, numbered"
    )
    parser.add_argument("--labels", type=int, default=150)
    parser.add_argument("--pause", type=float, default=0.2, help="seconds between two labels")
    args = parser.parse_args()
    rows = read_examples(args.rows)
    truth = {}
    for index in range(args.pool):
        turn, row = divmod(index, len(rows.texts))
        truth[rows.texts[row] + f" ({turn})" * bool(turn)] = rows.labels[row]
    with tempfile.TemporaryDirectory() as scratch:
        folder, pool, out = (Path(scratch, name) for name in ("start", "pool.jsonl", "labels.csv"))
        MPDClassifier(model=args.model).fit(classes=sorted(set(rows.labels))).save(folder)
        pool.write_text("".join(json.dumps({"text": text}) + "\n" for text in truth))
        with mpd_label(folder, pool, "--out", out, MPD_CACHE=str(Path(scratch, "cache"))) as (_, client):
            view, times, busy = client.ask("next"), [], 0
            for _ in range(args.labels):
                time.sleep(args.pause)
                busy += (status := client.ask("status"))["retraining"] or status["read"] < status["pool"]
                began = time.perf_counter()
                view = client.send_step("label", row=view["row"], label=str(truth[view["texts"][0]]))
                times.append(1000 * (time.perf_counter() - began))
    milliseconds = dict(
        zip(("median", "p95", "most"), np.percentile(times, [50, 95, 100]).round(1), strict=True)
    )
    facts = {"cpu": cpu_name(), "model": args.model, "classes": len(view["classes"]), "while_busy": busy}
    print(json.dumps({**facts, "milliseconds": milliseconds, **view["status"]}))


if __name__ == "__main__":
    main()
