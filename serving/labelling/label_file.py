"""The file that the labels go into. Each write is atomic, so `mpd add` can read it at any time."""

import csv
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from mpd.errors import MPDError
from mpd.files import claimed, staged
from mpd.tables.chunks import cell_text
from mpd.tables.formulas import escape_formula, unescape_formula
from mpd.tables.label_cells import cell_labels
from mpd.tables.nested import parsed
from mpd.tables.sources import MAX_LINE
from mpd.tasks.labels import label_key, map_labels
from mpd.texts import Text, problem

DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
BOM = "\ufeff"


@dataclass(frozen=True)
class _Row:
    """A part of the file as it was opened. The header and rows without a text have only a `source`."""

    source: str
    text: Text | None = None
    label: Any = None
    fields: Mapping[str, Any] = field(default_factory=dict)  # by column, so that a correction keeps the rest


class LabelFile:
    """A table of texts and labels. Inside its `with` block, no other mpd command can write it.

    `earlier` has the label of each text that was in the file when it was opened, or None if that was empty.
    """

    def __init__(self, path: Path, pairs: bool, exact_cells: bool = False) -> None:
        if path.suffix.lower() not in DELIMITERS:
            raise MPDError(f"End {path} with one of {', '.join(DELIMITERS)}.")
        self.path, self._delimiter = path, DELIMITERS[path.suffix.lower()]
        self._text_columns = ["text", *["text2"] * pairs]
        self._columns = [*self._text_columns, "label"]
        self._escapes = not exact_cells
        self.earlier: dict[Text, Any] = {}
        self._stamp: tuple[int, int] | None = None

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            # A claim belongs to one thread, so that thread makes every write.
            self._writer = stack.enter_context(ThreadPoolExecutor(1))
            self._writer.submit(stack.enter_context, claimed(self.path)).result()
            self._read()
            self.write({})  # so that a file which can't be written is found before anyone labels
            self._held = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def write(self, changes: Mapping[Text, Any]) -> None:
        """Save the file as it was opened, with these labels. They are on the disk when this returns.

        A text that had a row is changed in place, and others are appended. A label of None removes the row.
        """
        lines = []
        for row in self._rows:
            if row.text is None or row.text not in changes:
                lines.append(row.source)
            elif changes[row.text] is not None:
                lines.append(self._line(row.fields, changes[row.text]))
        for text, label in changes.items():
            if text not in self.earlier and label is not None:
                parts = [text] if isinstance(text, str) else text
                lines.append(self._line(dict(zip(self._text_columns, parts, strict=True)), label))
        self._writer.submit(self._replace, "".join(lines).encode(errors="backslashreplace")).result()

    def _line(self, fields: Mapping[str, Any], label: Any) -> str:
        [label] = map_labels(_readable, [label])
        row = {**fields, "label": label}
        if not self._delimiter:
            return json.dumps(row, ensure_ascii=False) + "\n"
        if isinstance(label, list):
            row["label"] = json.dumps(label, ensure_ascii=False)
        return self._csv_line([str(row[column]) for column in self._columns])

    def _csv_line(self, cells: list[str]) -> str:
        line = io.StringIO()
        writer = csv.writer(line, delimiter=str(self._delimiter))
        writer.writerow(map(escape_formula, cells) if self._escapes else cells)
        return line.getvalue()

    def _replace(self, content: bytes) -> None:
        if self._read_stamp() != self._stamp:
            raise MPDError(f"Another program has changed {self.path}. Start mpd label again to go on.")
        with staged(self.path) as new, open(new, "wb", opener=partial(os.open, mode=0o600)) as file:
            if self._stamp:
                shutil.copymode(self.path, new)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        self._stamp = self._read_stamp()
        if os.name == "posix":  # the rename must survive a power cut too
            folder = os.open(self.path.resolve().parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)

    def _read_stamp(self) -> tuple[int, int] | None:
        """The file's size and modification time, which show whether another program has written it."""
        found = self.path.stat() if self.path.exists() else None
        return (found.st_size, found.st_mtime_ns) if found else None

    def _read(self) -> None:
        self._stamp = self._read_stamp()
        try:
            content = self.path.read_bytes().decode() if self._stamp else ""
        except UnicodeError:
            raise MPDError(f"{self.path} is not UTF-8. Save it as UTF-8, or choose another --out.") from None
        except OSError as error:
            raise MPDError(f"Can't read {self.path}: {error.strerror}. Choose another --out.") from None
        self._rows = [_Row(BOM)] * content.startswith(BOM)
        content = content.removeprefix(BOM)
        if not content.strip():
            content = self._csv_line(self._columns) if self._delimiter else ""
        elif not content.endswith("\n"):
            content += "\n"
        lines = list(io.StringIO(content, newline=""))
        self._rows += self._csv_rows(lines) if self._delimiter else self._json_rows(lines)
        for row in self._rows:
            if row.text is not None and (row.label is not None or row.text not in self.earlier):
                self.earlier[row.text] = row.label

    def _csv_rows(self, lines: list[str]) -> Iterator[_Row]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
        reader, start = csv.reader(lines, delimiter=str(self._delimiter), strict=True), 0
        try:
            for cells in reader:
                source, place = "".join(lines[start : reader.line_num]), f"{self.path}, line {start + 1}"
                if self._escapes:
                    written, cells = cells, list(map(unescape_formula, cells))
                    if list(map(escape_formula, cells)) != written:  # the row holds a live formula
                        source = self._csv_line(cells)
                if cells == self._columns:
                    yield _Row(source)
                elif start == 0:
                    raise self._wrong_columns()
                elif "".join(cells[len(self._columns) :]).strip():
                    raise MPDError(f"{place}: the row has more cells than the header. Fix or remove it.")
                else:
                    yield self._row(source, dict(zip(self._columns, cells, strict=False)), place)
                start = reader.line_num
        except csv.Error:
            raise MPDError(f"{self.path}, line {start + 1}: a quote is not closed. Fix the row.") from None

    def _json_rows(self, lines: list[str]) -> Iterator[_Row]:
        for number, line in enumerate(lines, 1):
            place = f"{self.path}, line {number}"
            if not line.strip():
                yield _Row(line)
                continue
            try:
                fields = json.loads(line)
            except (ValueError, RecursionError):
                raise MPDError(f"{place}: the row is not JSON. Fix or remove it.") from None
            if not isinstance(fields, dict) or not fields.keys() >= set(self._columns):
                raise self._wrong_columns()
            if fields.get("text2") and "text2" not in self._columns:
                raise self._wrong_columns()
            yield self._row(line, fields, place)

    def _row(self, source: str, fields: dict[str, Any], place: str) -> _Row:
        first, *second = (cell_text(fields.get(column)) for column in self._text_columns)
        text = (first, second[0]) if second else first
        return (
            _Row(source) if problem(text) else _Row(source, text, _label(fields.get("label"), place), fields)
        )

    def _wrong_columns(self) -> MPDError:
        columns = ", ".join(self._columns)
        return MPDError(f"{self.path} exists, and its columns are not {columns}. Choose another --out.")


def check_class_name(name: str) -> None:
    """Refuse a name that `mpd add` would not read back from the file as that one class."""
    if not isinstance(parsed(name), str) or not label_key(name):
        raise MPDError(f"A table can't hold {name!r} as the name of one class. Choose a name in words.")


def _readable(name: Any) -> Any:
    """Tables read `#N/A` and `NaN` as empty cells. In lower case they are read as that same class."""
    is_missed = isinstance(name, str) and name != name.lower() and cell_labels("", name, None) is None
    return name.lower() if is_missed else name


def _label(cell: Any, place: str) -> Any:
    """A cell's label as in any table, except that here a name such as `#N/A` is a class."""
    value = parsed(cell)
    if isinstance(value, list) and all(isinstance(name, str) for name in value):
        return [name for name in value if label_key(name)]
    label = cell_labels(place, cell, None)
    return cell.strip() if label is None and isinstance(value, str) and label_key(cell) else label
