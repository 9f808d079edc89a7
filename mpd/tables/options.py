"""The options for reading a table."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mpd.errors import MPDError

INPUT_FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "txt", "document")
OUTPUT_FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command-line flag of the same name; docs/tables.md describes them."""

    text_column: str | Sequence[str] = "text"  # several are joined into one text
    text2_column: str | None = None  # None: the column `text2`, if there is one
    label_column: str | Sequence[str] = "label"
    hierarchy: bool = False  # whether the label columns are the levels of one label
    label_separator: str | None = None
    label_names: tuple[str, ...] | None = None
    label_numbers: bool = False
    empty_label: str | None = None
    one_label: bool = False
    skip_unlabelled: bool = False
    rows_path: str | None = None
    input_format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    no_quotes: bool = False
    exact_cells: bool = False
    header_row: int | None = None
    columns: tuple[str, ...] | None = None
    sheet: str | None = None
    # These three are not flags.
    label_flags: bool = True  # whether the command has flags for labels, which a message may then name
    accept_joined_text: bool = False  # whether a single column `text` may stand in for the named ones
    classes: tuple[Any, ...] = ()  # of the classifier or task that the labels are for, if there is one

    @property
    def text_columns(self) -> tuple[str, ...]:
        return _as_tuple(self.text_column)

    @property
    def label_columns(self) -> tuple[str, ...]:
        return _as_tuple(self.label_column)

    @property
    def text_name(self) -> str:
        """The column's name for texts that come with none, such as plain lines."""
        return "text" if self.accept_joined_text else self.text_columns[0]

    @property
    def header_names(self) -> set[str]:
        """The normalised names by which a header is recognised: the text columns, or their paths' roots."""
        names = [self.text_name, *self.text_columns]
        return {plain(part) for name in names for part in (name, name.partition(".")[0])} - {""}

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise MPDError(
                f"--encoding {self.encoding} is unknown. Use a name such as utf-8 or utf-16."
            ) from None
        if not self.text_columns:
            raise MPDError("Name at least one text column.")
        if self.empty_label is not None and not self.empty_label.strip():
            raise MPDError("--empty-label needs a class's name, such as other.")
        if self.input_format not in (None, *INPUT_FORMATS):
            raise MPDError(f"--input-format must be one of {', '.join(INPUT_FORMATS)}.")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise MPDError("--delimiter must be one character, such as ';', or the word tab.")
        if self.label_separator == "":
            raise MPDError("--label-separator is empty. Give what stands between labels, such as '|'.")
        if self.label_names and not all(map(str.strip, self.label_names)):
            raise MPDError(
                "--label-names has an empty name. Give one for each of the labels 0, 1, 2 and so on."
            )
        if self.header_row is not None and self.header_row < 1:
            raise MPDError("--header-row counts from 1. For a file with no header, use --columns.")


def plain(name: str) -> str:
    """Normalise a column's name, so that letter case and spaces don't matter."""
    return " ".join(name.split()).casefold()


def _as_tuple(names: str | Sequence[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))
