"""Read a table row by row, as texts and labels."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from mpd.errors import MPDError
from mpd.tables.chunks import Chunk, as_values
from mpd.tables.hints import likely_columns
from mpd.tables.label_cells import are_numbered, cell_labels, class_label_names, decode_class_labels
from mpd.tables.nested import REJECTED
from mpd.tables.options import TableOptions, plain
from mpd.tables.reading import read_chunks
from mpd.tables.sources import Source
from mpd.tasks.labels import matrix_classes

log = logging.getLogger("mpd")


class Row(NamedTuple):
    place: str
    text: Any
    labels: list[Any]  # for each label column: a label, a list of them, or None
    problem: str | None  # why the row is malformed


@dataclass
class LeftOut:
    """Counts the rows that were left out, by reason, and remembers the first of each."""

    counts: Counter[str] = field(default_factory=Counter)
    firsts: dict[str, str] = field(default_factory=dict)

    def add(self, reason: str, place: str) -> None:
        self.counts[reason] += 1
        self.firsts.setdefault(reason, place)

    def __str__(self) -> str:
        return "; ".join(f"{n:,} {why} (the first is {self.firsts[why]})" for why, n in self.counts.items())


@dataclass
class RowReader:
    """Yields the rows of tables. The fields after the first three are filled in while reading."""

    options: TableOptions
    labelled: bool | None
    skip_unlabelled: bool = False
    pairs: bool | None = None
    text_origin: str = ""  # this and the next two are parts of the summary that the user sees
    label_origin: str = ""
    advice: str = ""
    through_path: bool = False  # the labels lie inside a cell, at a dotted path
    empty_means_none: bool = (
        False  # an empty cell means that no label applies, not that the row is unlabelled
    )
    class_names: dict[str, Sequence[str]] = field(default_factory=dict)  # of this file's ClassLabel columns
    left_out: LeftOut = field(default_factory=LeftOut)

    def rows(self, sources: Iterable[Source]) -> Iterator[Row]:
        for source in sources:
            for number, chunk in enumerate(filter(len, read_chunks(source, self.options))):
                if source.label is not None and not chunk.derived:
                    chunk = replace(
                        chunk, derived={self.options.label_columns[0]: [source.label] * len(chunk)}
                    )
                if number == 0:
                    self._check_columns(chunk)
                yield from self._rows_of(chunk)

    def _check_columns(self, chunk: Chunk) -> None:
        options, source = self.options, chunk.source
        second = options.text2_column or "text2"
        if self.pairs is None:  # a template for pairs, with the second column left blank, has none
            self.pairs = bool(options.text2_column) or any(chunk.values(second, "--text2-column"))
        chunk.require_texts(options, self.pairs)
        self.text_origin = {"txt": "the lines", "document": "whole files"}.get(
            "csv" if options.columns else source.format,
            " + ".join(map(repr, chunk.text_columns(options))) + f" and {second!r}" * self.pairs,
        )
        self.label_origin = ", ".join(map(repr, options.label_columns))
        if self.labelled is False:
            return
        self.class_names = {
            name: self._class_names(chunk, name, names)
            for name in options.label_columns
            if (names := class_label_names(chunk, name))
        }
        self.skip_unlabelled |= bool(self.class_names)  # ClassLabel marks an unlabelled row with -1
        if self.labelled is None and options.label_columns == ("label",):
            return
        if source.format in ("txt", "document") and not chunk.derived and not options.columns:
            raise _no_labels(chunk, options)
        for name in options.label_columns:
            chunk.require(name, "--label-column", options)
        if chunk.derived:
            self.label_origin = "__label__" if options.text_name in chunk.derived else "the names on disk"
        if source.format == "document" and not options.input_format:
            self.advice = "\nIf each line is a text of its own, add --input-format txt."
        elif repeats := chunk.repeated(name := options.label_columns[0]):
            self.label_origin += f" ({len(repeats)} columns of that name)"
        elif self.class_names.get(name):
            self.label_origin += ", by the file's names for them"
        elif chunk.find(f"{name}_text") and not options.label_names:  # as in SetFit's data sets
            self.advice = f"\nTo give the classes their names, add --label-column {name}_text."

    def _class_names(self, chunk: Chunk, column: str, names: list[str]) -> Sequence[str]:
        """Return the names to put in place of a ClassLabel column's numbers. If none, the numbers stay."""
        options = self.options
        if options.label_numbers:
            return ()
        if len(options.label_columns) > 1 and len(names) == 2:  # a yes or a no for the column's class
            return ()
        if len(chunk) > 1 and matrix_classes(chunk.values(column, "--label-column")):
            return ()
        if given := options.label_names:
            if list(given) == names or sorted(given) != sorted(names):
                return ()
            log.warning("%s has --label-names in another order. Its own is used.", chunk.source.name)
        elif are_numbered(options.classes, names):
            log.warning(
                "The classes are numbers, so the labels of %s are matched by number: %s.",
                *(chunk.source.name, ", ".join(f"{n} is {name}" for n, name in enumerate(names[:20]))),
            )
            return ()
        return names

    def _label_cells(self, chunk: Chunk, column: str) -> list[Any]:
        if repeats := chunk.repeated(column):  # Jira writes a column for each of a row's labels
            rows = zip(*(as_values(chunk.columns[key]) for key in repeats), strict=True)
            return list(map(list, rows))
        cells = chunk.values(column, "--label-column")
        if (names := self.class_names.get(column)) is None:
            return cells
        if given := names and self.options.label_names:  # renumber, as --label-names is applied later
            return decode_class_labels(chunk, cells, [given.index(name) for name in names])
        return decode_class_labels(chunk, cells, names)

    def _rows_of(self, chunk: Chunk) -> Iterator[Row]:
        options, second = self.options, self.options.text2_column or "text2"
        if not self.pairs and any(chunk.values(second, "--text2-column")):
            raise MPDError(
                f"{chunk.source.name} has pairs, but the rows before them don't. Keep to one kind."
            )
        texts = chunk.texts(options, bool(self.pairs))
        names = () if self.labelled is False else options.label_columns
        columns = [self._label_cells(chunk, name) for name in names]
        rejected = _rejected(chunk, names) if names else {}
        self.through_path |= any("." in name for name in names)
        # In a file that mpd suggest wrote, an empty cell is one that has not been filled in yet.
        unfilled = options.skip_unlabelled or (self.skip_unlabelled and chunk.find("prediction"))
        several = len(names) > 1 or any(map(chunk.repeated, names))
        self.empty_means_none = bool(options.label_separator or several) and not (
            unfilled or options.hierarchy
        )
        lines = (
            chunk.columns[options.text_name]
            if names and chunk.derived and chunk.source.format == "txt"
            else None
        )
        for index, text in enumerate(texts):
            place = chunk.place(index)
            if index in rejected:
                self.left_out.add(rejected[index], place)
            elif lines is None or lines[index]:  # skip the blank lines of a labelled text file
                labels = [cell_labels(place, cells[index], options.label_separator) for cells in columns]
                yield Row(place, text, labels, chunk.problems.get(index))


def _rejected(chunk: Chunk, label_columns: Iterable[str]) -> dict[int, str]:
    """Find the rows that a labelling tool marks as rejected. Returns the reason for each, by position."""
    found: dict[int, str] = {}
    for name, marks in REJECTED.items():
        if name not in chunk.columns:
            continue
        cells = chunk.values(name, "--label-column")
        if name == "answer" and not all(cell in ("accept", "", None, *marks) for cell in cells):
            continue  # a column of ordinary answers
        if name in map(plain, label_columns):  # accept or reject is itself the label
            marks = ("ignore",)
        found |= {row: f"whose {name} is {cell}" for row, cell in enumerate(cells) if cell in marks}
    return found


def _no_labels(chunk: Chunk, options: TableOptions) -> MPDError:
    lines = [line for line in chunk.columns[options.text_name] if line]
    for delimiter in "\t;|,":
        widths = {line.count(delimiter) for line in lines}
        if chunk.source.format == "txt" and len(widths) == 1 and widths != {0}:
            flag = likely_columns([line.split(delimiter) for line in lines])
            return MPDError(f"{chunk.source.name} has no header. If it is a table, add: {flag}")
    return MPDError(
        f"{chunk.source.name} holds texts with no labels. Give a table, or a folder for each class. If each "
        "line starts with its label and a space, put __label__ before each line, as fastText does.\n"
        "If it is a table with no header, name its columns: --columns text,label"
    )
