"""The flags that every command which reads a table shares."""

import argparse
import csv
import re
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from mpd.inference.model import Model
from mpd.tables.options import INPUT_FORMATS, TableOptions


def add_table_options(parser: argparse.ArgumentParser, labelled: bool = True) -> None:
    about = "A column's NAME may be a dotted path into nested rows, such as data.text."
    add = parser.add_argument_group("reading the table", about).add_argument
    add(
        "--text-column",
        action="append",
        metavar="NAME",
        help="the column of texts (default: text); repeat it to join several, such as a title and a body",
    )
    add("--text2-column", metavar="NAME", help="the second text of a pair (default: text2, if present)")
    if labelled:
        add(
            "--label-column",
            action="append",
            metavar="NAME",
            help="the column of labels (default: label); repeat it for each level, or each column of 0 and 1",
        )
        add("--label-separator", metavar="SEP", help="split a cell into several labels at SEP")
        add("--label-names", metavar="A,B", type=comma_list, help="names for the labels 0, 1, 2 and so on")
        add("--label-numbers", action="store_true", help="use a ClassLabel column's numbers, not its names")
        add("--empty-label", metavar="CLASS", help="the class of the rows that have no label")
        add("--one-label", action="store_true", help="each text has one label, though it is saved in a list")
        add("--skip-unlabelled", action="store_true", help="leave out the rows whose label is empty")
    add("--rows-path", metavar="A.B", help="where the rows are in a JSON document (default: its one list)")
    add("--input-format", choices=INPUT_FORMATS, help="default: from the file's name")
    add("--encoding", metavar="NAME", help="the encoding that the file was saved in (default: utf-8)")
    add(
        "--delimiter",
        metavar="CHAR",
        type=lambda text: "\t" if text in ("tab", r"\t") else text,
        help="between cells (default: whichever of , ; tab | the header uses)",
    )
    add("--no-quotes", action="store_true", help='" is an ordinary character, and every line is a row')
    add(
        "--exact-cells",
        action="store_true",
        help="in CSV and TSV, neither add nor remove the ' that keeps a spreadsheet from running a cell",
    )
    add("--header-row", metavar="N", type=int, help="default: the row that names the text column")
    add(
        "--columns",
        metavar="A,B",
        type=comma_list,
        help="names for the columns of a file that has no header",
    )
    add("--sheet", metavar="NAME", help="the sheet of a workbook (default: the one with the text column)")


def comma_list(text: str) -> tuple[str, ...]:
    """Read a flag's value as one row of CSV, so that a name in double quotes may hold a comma."""
    try:
        [names] = csv.reader([re.sub(r'"\s+(?=,|$)', '"', text)], skipinitialspace=True, strict=True)
    except csv.Error:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a list on one line, such as '\"Food, drink\",Tobacco'. Check its quotes."
        ) from None
    return tuple(name.strip() for name in names or [""])


def add_none_label(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--none-label", metavar="LABEL", help="the label of the rows that fit no class")


def options_for(model: Model, args: argparse.Namespace) -> TableOptions:
    """The options for a table of rows that are labelled for this classifier."""
    return replace(table_options(args, model.text_columns, model.classes), hierarchy=model.space.hierarchy)


def table_options(
    args: argparse.Namespace, text_columns: Sequence[str] = (), classes: Iterable[Any] = ()
) -> TableOptions:
    """Collect the flags. `text_columns` and `classes` are those of the classifier that the table is for."""
    given = {field.name: getattr(args, field.name, None) for field in fields(TableOptions)}
    given |= {"label_flags": hasattr(args, "label_column"), "classes": tuple(classes)}
    if getattr(args, "regression", False):
        given["label_numbers"] = True
    if text_columns and not given["text_column"]:
        given |= {"text_column": tuple(text_columns), "accept_joined_text": True}
    return TableOptions(**{name: value for name, value in given.items() if value is not None})
