"""What a user can say about a table."""

from collections.abc import Sequence
from dataclasses import dataclass

from mpd.errors import MPDError

INPUT_FORMATS = ("csv", "tsv", "jsonl", "json", "parquet", "xlsx", "txt", "document")
OUTPUT_FORMATS = ("csv", "tsv", "jsonl", "parquet", "xlsx")


@dataclass(frozen=True, kw_only=True)
class TableOptions:
    """Each field is the command-line flag of the same name; docs/tables.md describes them."""

    text_column: str = "text"
    text2_column: str | None = None  # None: the column `text2`, if there is one
    label_column: str | Sequence[str] = "label"
    label_separator: str | None = None
    label_names: tuple[str, ...] | None = None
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
    label_flags: bool = True  # no flag itself: whether the command has any for labels

    @property
    def label_columns(self) -> tuple[str, ...]:
        return (
            (self.label_column,)
            if isinstance(self.label_column, str)
            else tuple(dict.fromkeys(self.label_column))
        )

    def __post_init__(self) -> None:
        try:
            "".encode(self.encoding)
        except LookupError:
            raise MPDError(f"--encoding {self.encoding} is unknown. Try utf-8, utf-16 or cp1252.") from None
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
