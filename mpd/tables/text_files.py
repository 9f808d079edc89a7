"""Read plain text files, with a text on each line or in each file.

Labels may come from fastText's `__label__`, or from the names of the files or their folders.
"""

import csv
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, at_least_one, grouped
from mpd.tables.hints import ROWS, likely_columns
from mpd.tables.options import TableOptions, plain
from mpd.tables.sources import MAX_LINE, Source, read_lines

FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*(?:, )?")

log = logging.getLogger("mpd")


def read_txt(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    """Every line up to the last text is a row, an empty one too, so that results line up with the file."""
    lines = read_lines(source, options)
    head = list(islice(lines, ROWS))
    cells = [plain(cell).strip('"') for line in head[:1] for cell in re.split("[\t,;]", line)]
    if options.input_format is None and options.header_names.intersection(cells):
        raise MPDError(
            f"{source.name} starts with what looks like a header. If it is a table, add --input-format tsv "
            "(or csv). If every line is a text, add --input-format txt."
        )
    if not (options.input_format or options.columns or source.label) and (rows := _as_table(head)):
        raise MPDError(
            f"{source.name} looks like a table with no header. If every line is a text, add "
            f"--input-format txt.\nIf it is a table, add: {likely_columns(rows)}"
        )
    groups = grouped(_up_to_last_text(chain(head, lines)), lambda row: len(row[1]), count)
    chunks = (_chunk(source, group, options) for group in groups)
    return at_least_one(chunks, Chunk(source, [], {options.text_name: []}))


def read_document(source: Source, options: TableOptions, count: int) -> Iterator[Chunk]:
    parts, size = [], 0
    for line in read_lines(source, options):
        parts.append(line)
        if (size := size + len(line)) > MAX_LINE:
            raise MPDError(f"{source.name} has over {MAX_LINE:,} characters, which is too long for one text.")
    yield Chunk(source, [1], {"file": [source.name], options.text_name: ["".join(parts).strip()]})


def _as_table(head: list[str]) -> list[list[str]]:
    """Return the cells of lines that all split alike, or nothing if they look like plain texts.

    Prose has commas too, so with any delimiter but a tab, the first or last column must repeat its values.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    lines = [line.strip() for line in head if line.strip() and "__label__" not in line]
    for delimiter in "\t;|,":
        rows = [next(csv.reader([line], delimiter=delimiter)) for line in lines]
        if len(widths := set(map(len, rows))) == 1 and widths != {1}:
            ends = [[row[at] for row in rows if row[at][:1].strip()] for at in (0, -1)]
            repeats = all(ends) and any(len(set(cells)) < len(cells) == len(rows) for cells in ends)
            if delimiter == "\t" or repeats:
                return rows
    return []


def _up_to_last_text(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    last = 0
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield from ((blank, "") for blank in range(last + 1, number))
            yield (last := number), line.rstrip("\r\n")


def _chunk(source: Source, numbered: list[tuple[int, str]], options: TableOptions) -> Chunk:
    lines = [line for _, line in numbered]
    derived: dict[str, list[Any]] = {}
    if "__label__" in "".join(lines):
        labels = map(FASTTEXT_LABEL.findall, lines)
        derived[options.label_columns[0]] = [
            found[0] if len(found) == 1 else found or None for found in labels
        ]
        derived[options.text_name] = [FASTTEXT_LABEL.sub("", line).strip() for line in lines]
    return Chunk(source, [number for number, _ in numbered], {options.text_name: lines}, derived=derived)


def with_classes(sources: list[Source], options: TableOptions, by_file: bool) -> list[Source]:
    """Label plain text files by the name of their folder, if they lie in a folder for each class.

    In class folders each file is one text, as scikit-learn reads them, unless no class has two files.
    With `by_file`, each file of a single folder is a class, named after the file.
    """
    paths = [source.path for source in sources if source.path and source.format in ("txt", "document")]
    if len(paths) < max(len(sources), 2) or options.columns:
        return sources
    root = Path(os.path.commonpath([path.absolute() for path in paths]))
    folders = [path.absolute().parent.relative_to(root).parts for path in paths]
    sizes = Counter(filter(None, folders))
    if len(sizes) < 2:
        names = [path.name.removesuffix(".gz").rsplit(".", 1)[0] for path in paths]
        by_file = by_file and sources[0].format == "txt"
        return (
            [replace(s, label=name) for s, name in zip(sources, names, strict=True)] if by_file else sources
        )
    if deep := [parts for parts in sizes if len(parts) > 1]:
        raise MPDError(
            f"{root} has folders within folders, such as {Path(*deep[0])}. Give the one that holds a folder "
            f"for each class, such as {root / Path(*deep[0][:-1])}."
        )
    if beside := folders.count(()):
        log.warning("Files left out, as they lie in no class's folder: %d.", beside)
    form = options.input_format or ("document" if max(sizes.values()) > 1 else "txt")
    return [
        replace(s, label=parts[0], format=form) for s, parts in zip(sources, folders, strict=True) if parts
    ]
