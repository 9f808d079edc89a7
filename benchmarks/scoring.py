"""Measure `mpd score`. Each command prints its figures, and adds them to benchmarks/results/scoring.jsonl.

    python -m benchmarks.scoring speed TEXTS CLASSIFIER    file to file, against predict_proba
    python -m benchmarks.scoring speed-parquet TEXTS CLASSIFIER
    python -m benchmarks.scoring ray TEXTS CLASSIFIER      Ray's overhead, against the local engine
    python -m benchmarks.scoring io TEXTS                  reading and writing, with no model
    python -m benchmarks.scoring growth                    time and memory as the input grows tenfold
    python -m benchmarks.scoring growth-parquet            the same, for Parquet in place of CSV
    python -m benchmarks.scoring kills                     kills at random moments, against an unbroken run

TEXTS is any table with a text column. Large inputs are made of its words, shuffled. Where no classifier or
texts are given, a tiny model is built, with texts of its own vocabulary.
"""

import argparse
import json
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.data import RESULTS, add_results
from mpd import MPDClassifier
from mpd.machine import allowed_cpus, cpu_name
from mpd.serving.batch.local import score_to_file
from mpd.serving.batch.outputs import Spool
from mpd.serving.batch.request import Request, input_chunks, texts_and_errors
from mpd.serving.batch.results import Summary, added_schema
from mpd.serving.batch.workspace import ResumePoint, identify, workspace
from mpd.storage.loading import load_classifier
from mpd.tables.examples import read_examples
from mpd.tables.sources import find_sources
from mpd.tables.survey import survey
from mpd.tables.writing import Writer
from mpd.tasks.label_space import LabelSpace

MPD = [sys.executable, "-m", "mpd"]
# A child's peak memory starts at its parent's, so the run is started from a parent that holds nothing.
USAGE = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
    "used = resource.getrusage(resource.RUSAGE_CHILDREN); "
    "print(used.ru_maxrss, used.ru_utime + used.ru_stime)"
)


def write_table(texts: list[str], path: Path) -> Path:
    rows = np.arange(len(texts))
    frame = pd.DataFrame({"id": rows, "branch": [f"{row % 997:03d}" for row in rows], "text": texts})
    frame.to_parquet(path) if path.suffix == ".parquet" else frame.to_csv(path, index=False)
    return path


def shuffled_texts(texts: list[str], rows: int) -> list[str]:
    """New texts with the words and the lengths of the given ones."""
    rng, words = random.Random(0), " ".join(texts).split()
    return [" ".join(rng.choices(words, k=len(rng.choice(texts).split()))) for _ in range(rows)]


def score_command(classifier: Path, source: Path, out: Path, *flags: str) -> list[str]:
    return [*MPD, "score", str(classifier), str(source), "--out", str(out), *flags]


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    work()
    return round(time.perf_counter() - began, 3)


def speed(
    texts: list[str], classifier: Path, folder: Path, rows: int = 300, form: str = "csv"
) -> dict[str, Any]:
    pa.set_memory_pool(pa.system_memory_pool())  # as in `mpd score`
    texts = texts[:rows] if rows <= len(texts) else shuffled_texts(texts, rows)
    source = write_table(texts, folder / f"in.{form}")
    request = Request(source=str(source), out=str(folder / f"out.{form}"), overwrite=True)
    estimator, model = MPDClassifier.load(classifier), load_classifier(classifier)
    estimator.predict_proba(texts[: max(16, rows // 100)])
    model.score(texts[: max(16, rows // 100)])
    runs: dict[str, Any] = {
        "memory": partial(estimator.predict_proba, texts),
        "file": partial(score_to_file, model, request),
    }
    times: dict[str, list[float]] = {"memory": [], "file": []}
    for name in ("memory", "file", "file", "memory"):  # in this order, a drift in speed cancels
        Path(request.out).unlink(missing_ok=True)
        times[name].append(seconds(runs[name]))
    return {
        "format": form,
        "rows": len(texts),
        "seconds": times,
        "ratio": round(sum(times["memory"]) / sum(times["file"]), 3),
    }


def io(texts: list[str], classifier: None, folder: Path, rows: int = 200_000) -> dict[str, Any]:
    pa.set_memory_pool(pa.system_memory_pool())  # as in `mpd score`
    texts, rates = shuffled_texts(texts, rows), {}
    for form in ("csv", "parquet"):
        source = write_table(texts, folder / f"in.{form}")
        request = Request(source=str(source), out=str(folder / f"out.{form}"), overwrite=True)
        rates[form] = round(
            rows / statistics.median(seconds(partial(_copy, request, form)) for _ in range(3))
        )
    return {"rows": rows, "rows_per_second": rates}


def _copy(request: Request, form: str) -> None:
    """All that a run does but tokenise and score: hash, survey, read, check, write and checkpoint."""
    sources, schema = (
        find_sources(request.source, request.options),
        added_schema(LabelSpace(["no", "yes"]), ""),
    )
    chunks, rng = partial(input_chunks, sources, request.options, False, schema), np.random.default_rng(0)
    with workspace(request, sources) as work:
        resume_point = ResumePoint(identify(request, sources, "", ""), survey(chunks()), {})
        work.start()
        writer = Writer(form, resume_point.surveyed, schema)
        with Spool.opened(work, resume_point, writer, Summary()) as spool:
            for chunk in chunks():
                _, errors = texts_and_errors(chunk, request.options, False)
                p = rng.random(len(chunk), np.float32)
                added = [np.where(p > 0.5, "yes", "no"), np.maximum(p, 1 - p), 1 - p, p, p > 0.99, errors]
                spool.write(chunk, pa.table(added, schema=schema))
            spool.save()
        work.publish(writer.finish(spool.path, work.files / "finished"), spool.resume_point, overwrite=True)


def growth(
    texts: list[str], classifier: Path, folder: Path, rows: int = 1_000_000, form: str = "csv"
) -> dict[str, Any]:
    texts, runs = shuffled_texts(texts, rows), []
    for count in (1, rows // 10, rows):  # one row shows the cost of starting
        source = write_table(texts[:count], folder / f"{count}.{form}")
        command = score_command(classifier, source, folder / f"{count}.out.{form}", "--quiet")
        began = time.perf_counter()
        peak, cpu = map(float, subprocess.check_output([sys.executable, "-c", USAGE, *command]).split())
        wall = round(time.perf_counter() - began, 2)
        runs.append({"rows": count, "seconds": wall, "cpu_seconds": round(cpu, 2), "peak_mb": peak // 1024})
    return {"format": form, "runs": runs}


def kills(
    texts: list[str], classifier: Path, folder: Path, rows: int = 30_000, count: int = 20
) -> dict[str, Any]:
    """Each run is killed once, at some time between its first step and its usual end, then run again."""
    source, rng = write_table(shuffled_texts(texts, rows), folder / "in.csv"), random.Random(0)
    expected, durations = {}, {}
    for form in ("csv", "parquet", "jsonl.gz"):
        with _started(classifier, source, out := folder / f"unbroken.{form}") as process:
            durations[form] = seconds(process.wait)
        expected[form] = out.read_bytes()
    tally = {"rows": rows, "kills": 0, "resumed": 0, "identical": 0, "partial_targets": 0}
    while tally["kills"] < count:
        form = list(expected)[tally["kills"] % len(expected)]
        (out := folder / f"killed.{form}").unlink(missing_ok=True)
        with _started(classifier, source, out) as process:
            began = time.perf_counter()
            with suppress(subprocess.TimeoutExpired):
                process.wait(rng.uniform(0, durations[form]))
                durations[form] = time.perf_counter() - began  # it ended first: aim earlier next time
            process.kill()
        if not out.with_name(out.name + ".partial").exists():  # it had finished
            continue
        tally["kills"] += 1
        tally["partial_targets"] += out.exists() and out.read_bytes() != expected[form]
        again = subprocess.run(
            score_command(classifier, source, out), capture_output=True, text=True, check=True
        )
        tally["resumed"] += "Going on" in again.stderr
        tally["identical"] += out.read_bytes() == expected[form]
    return tally


def _started(classifier: Path, source: Path, out: Path) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(score_command(classifier, source, out, "--quiet"))
    while process.poll() is None and not out.with_name(out.name + ".partial").exists():
        time.sleep(0.005)
    return process


def ray(texts: list[str], classifier: Path, folder: Path, rows: int = 300) -> dict[str, Any]:
    """The local engine on two threads, against two workers of one. One row shows the cost of starting."""
    texts = shuffled_texts(texts, rows)
    engines = {"local": ["--threads", "2"], "ray": ["--engine", "ray", "--workers", "2", "--threads", "1"]}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for count in (1, rows):
        source = write_table(texts[:count], folder / "in.parquet")
        for name, flags in engines.items():
            command = score_command(
                classifier, source, folder / f"{name}.parquet", "--overwrite", "--quiet", *flags
            )
            times[name].append(seconds(partial(subprocess.run, command, check=True)))
    local, sharded = (pd.read_parquet(folder / f"{name}.parquet") for name in engines)
    return {
        "rows": rows,
        "start_seconds": {name: one for name, (one, _) in times.items()},
        "rows_per_second": {name: round((rows - 1) / (all_ - one), 1) for name, (one, all_) in times.items()},
        "identical": local.equals(sharded[local.columns]),
    }


def main() -> None:
    commands: dict[str, Any] = {command.__name__: command for command in (speed, io, growth, kills, ray)}
    commands["speed-parquet"] = partial(speed, form="parquet")
    commands["growth-parquet"] = partial(growth, form="parquet")
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("texts", nargs="?")
    parser.add_argument("classifier", type=Path, nargs="?")
    parser.add_argument("--rows", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, classifier = Path(scratch), args.classifier
        if args.texts:
            texts = read_examples(args.texts, labelled=False).texts
        else:
            texts, classifier = _tiny(folder)
        if classifier is None and args.command != "io":
            parser.error("give a classifier's folder")
        result = {"command": args.command, "classifier": classifier and classifier.name}
        result |= commands[args.command](texts, classifier, folder, *([args.rows] if args.rows else []))
    result["machine"] = {"cpu": cpu_name(), "cores": allowed_cpus(), "python": platform.python_version()}
    result["machine"] |= {name: version(name) for name in ("pyarrow", "ray")}
    print(json.dumps(result, indent=1))
    add_results(RESULTS / "scoring.jsonl", [result])


def _tiny(folder: Path) -> tuple[list[str], Path]:
    from tests import tiny

    model = tiny.write_model("roberta", folder / "model", width=16, depth=1)
    texts, labels = tiny.examples()
    MPDClassifier(model=model, recipe="paper", device="cpu").fit(texts, labels).save(folder / "tiny")
    return texts, folder / "tiny"


if __name__ == "__main__":
    main()
