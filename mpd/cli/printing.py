"""Figures and tables, printed for a person to read."""

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

EXCERPT = 100  # characters of a text

# Control characters and bidirectional overrides. A progress bar starts each write with a carriage return.
_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|(?<!^)\r")


class _EscapingStream:
    """A text stream that writes control characters as visible escapes. Its `buffer` takes data unchanged."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(_CONTROL.sub(lambda found: ascii(found[0])[1:-1], text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def safe_terminal() -> Iterator[None]:
    """Inside, no text or class name that is printed or logged can send commands to the terminal."""
    out, err = (cast(TextIO, _EscapingStream(stream)) for stream in (sys.stdout, sys.stderr))
    with redirect_stdout(out), redirect_stderr(err):
        yield


def print_figures(figures: Mapping[str, Any]) -> None:
    for name, value in figures.items():
        print(f"{name.replace('_', ' '):<19} {round(value, 4) if isinstance(value, float) else shown(value)}")


def print_table(rows: Sequence[Mapping[str, Any]], names: Sequence[str] = (), title: str = "") -> None:
    """Nothing, if there are no rows. The columns are `names`, or else all; the last one is not padded."""
    if not rows:
        return
    names = names or list(rows[0])
    lines = [[name.replace("_", " ") for name in names], *([shown(row[n]) for n in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(f"\n{title}" if title else "")
    for *cells, last in lines:
        print(*map(str.rjust, cells, widths), last, sep="  ")


def shown(value: Any) -> str:
    """On one line, and with no character that a terminal would obey."""
    if isinstance(value, list | tuple):
        return " | ".join(map(shown, value)) or "(none)"
    if value is None or isinstance(value, float):
        return "-" if value is None else f"{value:.3f}"
    text = str(value)
    return "".join(c if c.isprintable() else " " for c in text[:EXCERPT]) + "..." * (len(text) > EXCERPT)
