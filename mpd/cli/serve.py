"""mpd serve: classifiers, or an encoder alone, over HTTP."""

import argparse
import logging
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from mpd.cli.common import add_command, add_device_options
from mpd.cli.hosted_options import add_call_limit
from mpd.errors import MPDError, require
from mpd.serving.server.admission import ServerLimits
from mpd.storage.rows import without_data_folders

EXAMPLES = """
  mpd serve sentiment
  curl localhost:8000/v1/classify -H 'Content-Type: application/json' -d '{"texts": ["A joy to watch."]}'

  MPD_API_KEY=... mpd serve sentiment router --host 0.0.0.0 --port 8080
  mpd export --out roberta && mpd serve roberta     # then: mpd train TRAIN --model http://localhost:8000"""

LIMITS = {
    "max_body": ("BYTES", "of a request"),
    "max_texts": ("N", "in a request"),
    "max_characters": ("N", "of a text"),
    "max_queue": ("N", "requests in progress"),
    "max_wait": ("SECONDS", "refuse a request that would wait longer for others"),
}


def add_parser(commands: Any) -> None:
    parser = add_command(commands, "serve", "serve classifiers over HTTP, as JSON and KServe v2", EXAMPLES)
    add = parser.add_argument
    add(
        "folders",
        nargs="+",
        metavar="DIR",
        help="classifiers or encoders, each named after its folder; or owner/name on the Hugging Face hub",
    )
    add("--host", default="127.0.0.1", help="default: %(default)s, which only this machine can reach")
    add("--port", type=int, default=8000, metavar="N", help="default: %(default)s; 0 takes any free port")
    add(
        "--watch",
        type=float,
        default=2,
        metavar="SECONDS",
        help="look this often for a changed folder to reload (default: %(default)s; 0 never looks)",
    )
    add("--show-examples", action="store_true", help="let explanations quote the nearest training rows")
    add(
        "--allow-origin",
        action="append",
        default=[],
        type=_origin,
        metavar="ORIGIN",
        help="let pages from this site, such as https://app.example.com, call the server (repeatable)",
    )
    add("--workers", type=int, default=1, metavar="N", help="processes that share the CPUs and the weights")
    add(
        "--audit",
        type=float,
        nargs="?",
        const=0.02,
        metavar="SHARE",
        help="check this share of a cascade's texts against its teacher (%(const)s if none is given; "
        "0 for no audit). By default only a local teacher is asked, within 5%% of the CPU",
    )
    add("--log-answers", type=Path, metavar="FILE", help="add the teacher's answers to this JSON Lines file")
    add(
        "--api-timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long a request waits for an LLM or a hosted encoder (default: %(default)s)",
    )
    add("--no-fallback", action="store_true", help="answer 503 if an LLM is down, not from an earlier stage")
    add_call_limit(parser)
    add("--quiet", action="store_true", help="log only warnings and errors")
    add_device_options(parser)
    limits = parser.add_argument_group("limits")
    for name, (metavar, meaning) in LIMITS.items():
        default = getattr(ServerLimits, name)
        limits.add_argument(
            f"--{name.replace('_', '-')}",
            type=type(default),
            default=default,
            metavar=metavar,
            help=f"{meaning} (default: %(default)s)",
        )
    parser.set_defaults(run=run)


def _origin(text: str) -> str:
    """As a browser sends it. Any other spelling would never match."""
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
        raise argparse.ArgumentTypeError(
            "give a scheme and a host, as in https://app.example.com, or * for all"
        )
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def run(args: argparse.Namespace) -> None:
    require("serve", "fastapi", "uvicorn", "httptools", "prometheus_client")
    from mpd.network.calls import key_in_environment
    from mpd.serving.contract import HostedOptions, model_names
    from mpd.serving.forking import worker_threads
    from mpd.serving.server.audit import AuditOptions, append_answers
    from mpd.serving.server.folders import LoadOptions, check_folder
    from mpd.serving.server.registry import ModelRegistry
    from mpd.serving.server.running import ServerOptions, serve

    folders = model_names(without_data_folders(args.folders))
    for folder in folders.values():
        check_folder(folder)
    if not 0 <= args.watch <= 86_400:
        raise MPDError(f"--watch is from 0 to 86400 seconds, not {args.watch}.")
    limits = ServerLimits(**{field.name: getattr(args, field.name) for field in fields(ServerLimits)})
    threads, audit = worker_threads(args.workers, args.threads), AuditOptions(args.audit, args.log_answers)
    if args.log_answers:
        if len(folders) > 1:
            raise MPDError("--log-answers takes one classifier, so that the file has one teacher's answers.")
        append_answers(args.log_answers, [])  # fails now, if it can't be written
    for handler in logging.getLogger("mpd").handlers:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def announce(url: str) -> None:
        print(f"Serving {', '.join(folders)} at {url}", flush=True)

    hosted = HostedOptions(args.api_timeout, not args.no_fallback, args.max_calls)
    loading = LoadOptions(args.device, threads, args.show_examples, audit, hosted)
    registry = ModelRegistry(folders, loading, limits)
    options = ServerOptions(args.host, args.port, key_in_environment(), args.watch, args.allow_origin)
    if args.workers == 1:
        return serve(registry, options, announce)
    from mpd.serving.server.supervisor import Supervisor  # it needs Unix sockets

    Supervisor(registry, options, args.workers).run(announce)
