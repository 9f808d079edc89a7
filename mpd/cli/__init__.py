"""The command line. It only parses and prints: each command is a module with `add_parser` and `run`."""

import argparse
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from mpd.cli.hosted_options import CALLERS, add_call_limit
from mpd.cli.printing import safe_terminal
from mpd.errors import MPDError
from mpd.network.limits import call_limit

COMMANDS = (
    *("train", "predict", "score", "eval", "add", "export", "serve", "triton"),
    *("suggest", "label", "check", "calibrate", "compare"),
    *("distill", "search", "finetune", "bench", "demo", "doctor"),
)


class _StoreOnce(argparse.Action):
    """Refuses a second value for a flag that takes one, where argparse would drop the first."""

    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        if vars(namespace).setdefault("_given", {}).setdefault(self.dest, values) != values:
            parser.error(f"{option_string} is given twice, with different values. It takes one.")
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.register("action", None, _StoreOnce)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}\nSee: {self.prog} --help\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="mpd", description="Turn a few labelled examples into a fast text classifier.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    arguments = sys.argv[1:] if arguments is None else arguments
    for name in arguments[:1] if arguments and arguments[0] in COMMANDS else COMMANDS:  # for a quick start
        import_module(f"mpd.cli.{name}").add_parser(commands)
        if name in CALLERS:
            add_call_limit(commands.choices[name])
    args = parser.parse_args(arguments)

    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe on Windows is in cp1252, which has no emoji
        sys.stdout.reconfigure(errors="backslashreplace")
    with safe_terminal(), call_limit(getattr(args, "max_calls", None)):
        return _run(args)


def _run(args: argparse.Namespace) -> int:
    log, handler = logging.getLogger("mpd"), logging.StreamHandler()
    log.addHandler(handler)
    before, level = log.level, logging.DEBUG if getattr(args, "verbose", False) else logging.INFO
    log.setLevel(logging.WARNING if getattr(args, "quiet", False) else level)
    try:
        return args.run(args) or 0
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (MPDError, OSError) as error:
        print(f"mpd: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(before)
