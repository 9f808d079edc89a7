"""Resolve a path, folder or glob to input files and their formats, and open them."""

import codecs
import glob
import gzip
import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any
from urllib.parse import unquote

from mpd.errors import MPDError
from mpd.tables.options import INPUT_FORMATS, TableOptions

MAX_LINE = 32_000_000  # characters in a line or a cell
NOT_DATA = (".", "_", "~$")  # how Spark's _SUCCESS, Excel's lock files and our unfinished work begin
SUFFIXES = {name: name for name in INPUT_FORMATS if name != "document"} | {
    "ndjson": "jsonl",
    "tab": "tsv",
    "pq": "parquet",
    "xlsm": "xlsx",
}

ARCHIVES = {".zip", ".7z", ".rar", ".tar", ".tgz", ".bz2", ".xz", ".zst"}
# Formats that no --input-format can read.
OTHER_FORMATS = {
    *(".yml", ".yaml", ".toml", ".arff", ".xml", ".html", ".pdf", ".doc", ".docx", ".xls", ".xlsb", ".ods"),
    *(
        ".numbers",
        ".sav",
        ".dta",
        ".rds",
        ".pkl",
        ".pickle",
        ".arrow",
        ".feather",
        ".avro",
        ".orc",
        ".sqlite",
    ),
}


@dataclass(frozen=True)
class Source:
    name: str  # as the user knows it
    path: Path | None  # None is standard input
    format: str
    partition: tuple[tuple[str, str], ...] = ()  # columns that are kept in folders' names, such as year=2024/
    label: str | None = None  # the class of all its texts, if its folder's or its own name gives one

    @property
    def is_pipe(self) -> bool:
        """Whether it can be read only once."""
        return self.path is None or not self.path.is_file()


def is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def format_of(path: Path) -> str | None:
    return SUFFIXES.get(_suffix(path)[1:])


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_sources(source: str | os.PathLike[str], options: TableOptions) -> list[Source]:
    """Return the files that a path, a folder, a glob or `-` stands for, in order of name."""
    name = os.fspath(source)
    if name == "-":
        return [Source("standard input", None, options.input_format or "csv")]
    name = os.path.expanduser(name)
    matches = [name] if os.path.exists(name) else glob.glob(name, recursive=True)
    if not matches:
        raise MPDError(f"There is no file {name}. Give a local file, a folder, a quoted glob or -.")
    folders: dict[Path, Path] = {}  # from each file to the folder in which it was found
    for match in sorted(map(Path, matches), reverse=True):
        if match.is_dir():
            folders |= dict.fromkeys(_tables_in(match, options), match)
        elif matches == [name] or not match.name.startswith(NOT_DATA):
            folders[match] = match.parent
    if not folders:
        raise MPDError(
            f"{name} holds no file that is named like a table ({', '.join(SUFFIXES)}).\n"
            "Say what its files are with --input-format. If each is one text, add --input-format document."
        )
    return [_source(path, folders[path], options) for path in sorted(folders)]


def _source(path: Path, folder: Path, options: TableOptions) -> Source:
    form = options.input_format or format_of(path)
    if _suffix(path) in ARCHIVES and form != "xlsx":
        raise MPDError(f"{path} is an archive. Unzip it, and give the file or folder that it holds.")
    if form is None and _suffix(path) in OTHER_FORMATS:
        raise MPDError(
            f"mpd does not read {_suffix(path)} files such as {path}. Convert it to CSV, with a header and "
            "a row for each text."
        )
    if form is None:
        raise MPDError(
            f"{path} is not named like a format that mpd reads ({', '.join(SUFFIXES)}).\n"
            "If it is one of them, add --input-format (txt for fastText's lines). If not, convert it to CSV."
        )
    parts = [part.split("=", 1) for part in path.parent.relative_to(folder).parts if "=" in part]
    return Source(str(path), path, form, tuple((unquote(key), unquote(value)) for key, value in parts))


def _tables_in(folder: Path, options: TableOptions) -> list[Path]:
    files = [
        path
        for path in folder.rglob("*")
        if path.is_file() and not any(part.startswith(NOT_DATA) for part in path.relative_to(folder).parts)
    ]
    tables = [path for path in files if format_of(path)]
    if options.input_format:
        wanted = "txt" if options.input_format == "document" else options.input_format
        return [path for path in tables if format_of(path) == wanted] or files
    if len(formats := {str(format_of(path)) for path in tables}) > 1:
        raise MPDError(
            f"{folder} mixes {' and '.join(sorted(formats))} files. "
            f"Choose with --input-format, or a quoted glob such as '{folder}/*.{min(formats)}'."
        )
    return tables


@contextmanager
def open_bytes(source: Source) -> Iterator[IO[bytes]]:
    if source.path is None:
        # Not sys.stdin.buffer: Python aborts at exit if a thread is still waiting on that.
        with open(sys.stdin.fileno(), "rb", closefd=False) as file:
            yield file
        return
    opener: Any = gzip.open if is_gzip(source.path) else open
    with opener(source.path, "rb") as file:
        yield file


def read_lines(source: Source, options: TableOptions, limit: int = MAX_LINE) -> Iterator[str]:
    """Yield lines with their line endings kept, as those may be part of a quoted cell."""
    encoding = "utf-8-sig" if codecs.lookup(options.encoding).name == "utf-8" else options.encoding
    with open_bytes(source) as file, io.TextIOWrapper(file, encoding, newline="") as text:
        try:
            while line := text.readline(limit + 1):
                if len(line) > limit:
                    raise MPDError(f"{source.name} has a line of over {limit:,} characters. Split it.")
                yield line
        except UnicodeError:
            raise MPDError(
                f'{source.name} is not {options.encoding} text. Save it as UTF-8 (in Excel, "CSV UTF-8").\n'
                "Or name the code page that it was saved in with --encoding. A wrong one garbles the texts."
            ) from None
