"""mpd score: add predictions to a table."""

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.hosted_options import add_call_limit
from mpd.cli.table_options import add_table_options, table_options
from mpd.errors import MPDError
from mpd.tables.options import OUTPUT_FORMATS

if TYPE_CHECKING:
    from mpd.serving.batch.request import Listener, Request
    from mpd.serving.batch.results import Summary

EXAMPLES = """
  mpd score sentiment reviews.xlsx --text-column Review --out scored.xlsx
  mpd score sentiment 'exports/*.csv.gz' --out scored.parquet
  cat reviews.jsonl | mpd score sentiment - --input-format jsonl --out -
  mpd score sentiment reviews/ --engine ray --workers 8 --out scored/

The output has the input's columns, then prediction, confidence, p_<label>, text_cut and score_error.
A limit on novelty adds the column novelty, and a cascade adds stage.
If a run is interrupted, the same command resumes it."""


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "score", "add predictions to a table of any size", EXAMPLES)
    add = parser.add_argument
    add("folder", metavar="DIR", help="a classifier's folder, or its name on the Hugging Face hub")
    add("input", metavar="INPUT", help="a table, a folder or quoted glob of tables, or - for standard input")
    add("--out", required=True, metavar="FILE", help="a table, - for standard output, or a folder with Ray")
    add("--output-format", choices=OUTPUT_FORMATS, help="default: from the name of --out")
    add("--overwrite", action="store_true", help="replace --out, or another job's unfinished work on it")
    add("--prefix", default="", help="put before the new columns' names, if the input has those names")
    add("--threshold", type=float, metavar="P", help="leave the prediction empty below this confidence")
    add(
        "--max-novelty",
        type=float,
        metavar="N",
        help="add each text's novelty, and leave the prediction empty above N",
    )
    add("--quiet", action="store_true", help="show no progress and no summary")
    add(
        "--workers",
        type=int,
        metavar="N",
        help="processes, each with --threads CPUs (default: as many as fit, for a static student or on Ray)",
    )
    add_call_limit(parser)
    add(
        "--api-timeout",
        type=float,
        default=120,
        metavar="SECONDS",
        help="how long a call to an LLM or a hosted encoder may take (default: %(default)s)",
    )
    add(
        "--no-fallback",
        action="store_true",
        help="stop if an LLM is down, and take no earlier stage's answer",
    )
    add_device_options(parser)
    add_table_options(parser, labelled=False)
    add = parser.add_argument_group("several machines").add_argument
    add("--engine", choices=("local", "ray"), default="local", help="ray spreads the work over a cluster")
    add(
        "--ray-address",
        metavar="HOST:PORT",
        help="a cluster, or auto (default: a private Ray on this machine)",
    )
    add("--gpus", type=float, metavar="N", help="GPUs for each worker (default: 1 on cuda, else 0)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    # Read when Arrow is imported. Its default allocator holds on to freed memory, so a long run grows.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from mpd.serving.batch.request import Request
    from mpd.serving.contract import HostedOptions
    from mpd.storage.folder import listed_stages, reading
    from mpd.storage.hub import find_folder

    with reading(folder := find_folder(args.folder)):
        stored = listed_stages(folder)[0]
    request = Request(
        source=args.input,
        out=args.out,
        options=table_options(args, stored["text_columns"]),
        output_format=args.output_format,
        threshold=args.threshold,
        max_novelty=args.max_novelty,
        prefix=args.prefix,
        overwrite=args.overwrite,
        fallback=not args.no_fallback,
        api_timeout=HostedOptions(args.api_timeout).timeout,
    )
    with _progress_bar(args.quiet) as listener:
        summary = (_on_ray if args.engine == "ray" else _locally)(str(folder), args, request, listener)
    if not args.quiet:
        print(_describe(summary, args), *_true_shares(summary, stored), sep="\n", file=sys.stderr)
    if summary.fallback:
        print(
            f"{summary.fallback:,} rows have an earlier stage's answer, as {args.prefix}fallback shows. "
            "Run the same command again to fill them in.",
            file=sys.stderr,
        )


def _locally(folder: str, args: argparse.Namespace, request: "Request", listener: "Listener") -> "Summary":
    from mpd.serving.batch.local import score_to_file, score_to_stream
    from mpd.serving.forking import worker_threads
    from mpd.storage.loading import load_classifier

    if (args.ray_address, args.gpus) != (None, None):
        raise MPDError("--ray-address and --gpus need --engine ray.")
    model = load_classifier(folder, device=args.device, threads=worker_threads(args.workers, args.threads))
    model.limit_calls(args.max_calls)
    if args.out != "-":
        return score_to_file(model, request, listener, args.workers)
    return score_to_stream(model, request, sys.stdout.buffer, listener, args.workers)


def _on_ray(folder: str, args: argparse.Namespace, request: "Request", listener: "Listener") -> "Summary":
    from mpd.serving.batch.ray_cluster import ClusterOptions
    from mpd.serving.batch.ray_engine import score_on_ray

    if args.max_calls is not None:
        raise MPDError("Ray's workers share no count of calls. Leave out --max-calls, or --engine ray.")
    cluster = ClusterOptions(
        address=args.ray_address,
        workers=args.workers,
        threads=args.threads,
        gpus=args.gpus,
        device=args.device,
    )
    return score_on_ray(folder, request, cluster, listener)


def _describe(summary: "Summary", args: argparse.Namespace) -> str:
    lines = [f"Wrote {summary.rows:,} rows to {'standard output' if args.out == '-' else args.out}."]
    counts = sorted(summary.classes.items(), key=lambda item: (-item[1], item[0]))
    if len(counts) > 20:
        counts[19:] = [(f"{len(counts) - 19} other classes", sum(count for _, count in counts[19:]))]
    others = [
        *((f"(stage {stage})", count) for stage, count in sorted(summary.stages.items())),
        ("(fallback)", summary.fallback),
        ("(abstained)", summary.abstained),
        ("(of those, unreadable)", summary.unreadable),
        ("(text cut to fit)", summary.cut),
        ("(failed)", summary.failed),
    ]
    counts += [(name, count) for name, count in others if count]
    width = max((len(name) for name, _ in counts), default=0)
    lines += [f"  {name:<{width}}  {count:>11,}  {count / summary.rows:6.1%}" for name, count in counts]
    if summary.failed:
        lines += [f"Failed rows keep their place, with the reason in {args.prefix}score_error:"]
        lines += [f"  {failure}" for failure in summary.failures]
    return "\n".join(lines)


def _true_shares(summary: "Summary", stored: dict[str, Any]) -> list[str]:
    """The lines on the classes' true shares, from the first stage's entry in the manifest."""
    from mpd.evaluation.shares import estimate_shares

    shares = estimate_shares(stored["classes"], stored.get("confusion"), summary.bins)
    width = max((len(str(one["label"])) for one in shares), default=0)
    lines = [
        "  {!s:<{}}  {:6.1%}, likely from {:.1%} to {:.1%}".format(
            one["label"], width, one["share"], *one["interval"]
        )
        for one in sorted(shares, key=lambda one: -one["share"])
    ]
    return lines and ["Estimated true shares, if it makes the same mistakes as on its labelled rows:", *lines]


@contextmanager
def _progress_bar(quiet: bool) -> Iterator["Listener"]:
    """Yield a listener that shows progress, rate and time left on standard error."""
    from tqdm import tqdm

    from mpd.serving.batch.request import SILENT, Listener

    bars: list[tqdm] = []

    def progress(done: int, total: int | None) -> None:
        if not bars:  # made late, so that neither loading nor resumed rows count towards the rate
            every = 0.2 if sys.stderr.isatty() else 30  # seconds; a log needs few lines
            bar = tqdm(
                total=total, initial=done, unit=" rows", mininterval=every, maxinterval=60, smoothing=0.05
            )
            bars.append(stack.enter_context(bar))
        bars[0].total = total  # it may be an estimate
        bars[0].update(done - bars[0].n)

    with ExitStack() as stack:
        yield SILENT if quiet else Listener(lambda message: tqdm.write(message, file=sys.stderr), progress)
