"""The flags for hosted models."""

import argparse

# These commands get `--max-calls` from `mpd.cli`. Others that may call a host add it themselves.
CALLERS = ("train", "predict", "eval", "add", "suggest", "label", "calibrate", "compare")


def add_api_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--api", metavar="URL", help="an OpenAI-compatible host, such as https://api.openai.com/v1")
    add("--llm", metavar="NAME", help="the chat model at --api that is asked for each text's class")


def add_call_limit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-calls",
        type=_count,
        metavar="N",
        help="make at most N calls to a hosted model (default: no cap)",
    )


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up.")
    return int(text)
