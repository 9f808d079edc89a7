"""Measure the servers on loopback. Each command prints its figures, and adds them to the results file.

  rate         requests a second, against an empty route, in 40 s (use a static student)
  workers      the gain from a second worker, in 30 s (use a static student)
  latency      one text at a time, against the library
  throughput   32 callers, against predict_proba and a plain wrapper of transformers
  curve        latency against offered load, and its plot (after throughput)
  overload     five times the capacity (after throughput)
  memory       over 50,000 requests (use a small model)
  classifiers  the memory of twenty on one encoder

All but rate, workers, overload, memory and classifiers need NVIDIA Triton: make triton-server
"""

import argparse
import json
import statistics
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.data import RESULTS, read_rows
from benchmarks.serving import measures
from benchmarks.serving.plot import plot_curve
from benchmarks.serving.servers import ROOT
from mpd.machine import allowed_cpus, cpu_name

COMMANDS = "rate", "workers", "latency", "throughput", "curve", "overload", "memory", "classifiers"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=COMMANDS)
    parser.add_argument("classifier", type=Path, help="a classifier of single texts")
    parser.add_argument("data", type=Path, help="a folder with test.jsonl")
    parser.add_argument("--count", type=int, help="texts, seconds, requests or copies, by the command")
    parser.add_argument("--name", help="the result's key (default: the command)")
    parser.add_argument("--results", type=Path, default=RESULTS / "serving.json")
    parser.add_argument("--plot", type=Path, default=ROOT / "docs" / "plots" / "serving-load.png")
    args = parser.parse_args()

    results = json.loads(args.results.read_text()) if args.results.exists() else {}
    options: dict[str, Any] = {"count": args.count} if args.count else {}
    if args.command in ("curve", "overload"):
        if "throughput" not in results:
            parser.error("run throughput first, which finds each server's capacity")
        rates = results["throughput"]["texts_per_second"]
        options["capacities"] = {name: statistics.harmonic_mean(values) for name, values in rates.items()}
    classifier = args.classifier.resolve()
    result = getattr(measures, args.command)(classifier, read_rows(args.data, "test").texts, **options)

    encoder = json.loads((classifier / "classifier.json").read_bytes())["readers"][0]
    result["model"] = f"{Path(encoder['model']).name} on {args.data.name}"
    result["machine"] = {"cpu": cpu_name(), "cores": allowed_cpus()}
    result["machine"] |= {name: version(name) for name in ("fastapi", "uvicorn", "transformers", "torch")}
    print(json.dumps(result))
    args.results.parent.mkdir(exist_ok=True)
    args.results.write_text(json.dumps(results | {args.name or args.command: result}, indent=1) + "\n")
    if args.command == "curve":
        plot_curve(result, args.plot)


if __name__ == "__main__":
    main()
