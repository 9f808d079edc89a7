"""Load a table's texts and labels into memory, for training and evaluation."""

import logging
import os
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.tables.chunks import cell_text
from mpd.tables.label_cells import from_indicators, join_columns, warn_of_joined
from mpd.tables.options import TableOptions, plain
from mpd.tables.rows import LeftOut, Row, RowReader
from mpd.tables.sources import find_sources
from mpd.tables.text_files import with_classes
from mpd.tasks.hierarchy import as_path
from mpd.tasks.label_space import LabelSpace, MultiLabel
from mpd.tasks.labels import as_classes, label_kind, label_sets, map_labels
from mpd.texts import is_blank, problem

DEFAULTS = TableOptions()
MAX_DESCRIPTIONS = 100_000
TOTALS = "total", "totals", "grand total"

log = logging.getLogger("mpd")


def read_examples(
    source: str | os.PathLike[str],
    options: TableOptions = DEFAULTS,
    labelled: bool | None = True,
    limit: int | None = None,
    keep_bad_texts: bool = False,
    *,
    skip_unlabelled: bool = False,
    max_rows: int | None = None,
) -> Dataset:
    """Read the first `limit` rows of a file, a folder, a glob or `-`.

    Rows with a blank text are left out and counted, unless `keep_bad_texts`. A malformed row is an error.
    With `labelled` None, labels are read if there are any. More than `max_rows` are refused at once.
    If the labels are columns of 0 and 1, the label space has those classes in order.
    """
    _check_limit(limit)
    name, sources = os.fspath(source), find_sources(source, options)
    if labelled is not False:
        sources = with_classes(sources, options, by_file=bool(labelled))
    reader = RowReader(options, labelled, skip_unlabelled)
    rows: list[Row] = []
    for row in islice(reader.rows(sources), limit):
        if row.problem:
            raise MPDError(f"{row.place}: {row.problem[:200]}\nFix or remove the row.")
        if not keep_bad_texts and (reason := problem(row.text)):
            if not is_blank(row.text):
                raise MPDError(f"{row.place}: {reason}. Fix or remove the row.")
            reader.left_out.add("with no text to read", row.place)
            continue
        if len(rows) == max_rows:
            raise MPDError(f"{name} has over {max_rows:,} rows, which is the limit. Take a sample.")
        rows.append(row)
    labels: list[Any] = []
    classes = None
    if labelled or any(label is not None for row in rows for label in row.labels):
        rows, labels, classes = _labelled(rows, reader)
    return replace(
        _examples(name, rows, reader, bool(labels)),
        labels=labels,
        space=MultiLabel(classes) if classes else LabelSpace([]),
    )


def read_texts(
    source: str | os.PathLike[str], options: TableOptions = DEFAULTS, sample: int | None = None, seed: int = 0
) -> Dataset:
    """Read unlabelled texts, or a random `sample` in file order. Bad rows are left out and counted."""
    _check_limit(sample)
    reader = RowReader(options, labelled=False)

    def good_rows() -> Iterator[Row]:
        for row in reader.rows(find_sources(source, options)):
            if row.problem or problem(row.text):
                reader.left_out.add("malformed" if row.problem else "with no text to read", row.place)
            else:
                yield row

    rows = list(good_rows()) if sample is None else _sampled(good_rows(), sample, random.Random(seed).random)
    return _examples(os.fspath(source), rows, reader, False)


def read_descriptions(source: str | os.PathLike[str], options: TableOptions = DEFAULTS) -> dict[Any, str]:
    """Read class descriptions from the columns label and description. Only `options.encoding` is used."""
    options = TableOptions(text_column="description", encoding=options.encoding)
    try:
        examples = read_examples(source, options, keep_bad_texts=True, max_rows=MAX_DESCRIPTIONS)
    except MPDError as error:
        cause = str(error).splitlines()[0]
        raise MPDError(f"{cause}\nDescriptions are a table with the columns label and description.") from None
    descriptions: dict[Any, str] = {}
    for place, label, text in zip(examples.places, examples.labels, examples.texts, strict=True):
        if isinstance(label, list) or not isinstance(text, str | None):
            raise MPDError(f"{place}: each row needs one label, and a text that describes it.")
        descriptions[label] = f"{descriptions.get(label, '')} {text or ''}".strip()
    return descriptions


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise MPDError(f"--limit must be 1 or more, not {limit}.")


def _examples(name: str, rows: list[Row], reader: RowReader, labelled: bool) -> Dataset:
    if not rows:
        cause = f" Left out: {reader.left_out}." if reader.left_out.counts else ""
        raise MPDError(f"{name} has no rows{' to use' if cause else ''}. It needs one for each text.{cause}")
    if reader.left_out.counts:
        log.warning("Rows left out: %s.", reader.left_out)
    origins = f"texts from {reader.text_origin}" + f", labels from {reader.label_origin}" * labelled
    if len(rows) > 1 and isinstance(last := rows[-1].text, str) and plain(last) in TOTALS:
        log.warning("%s: %r is read as a text. If it is a row of totals, remove it.", rows[-1].place, last)
    log.info(
        "%s", f"Read {len(rows):,} row{'s' * (len(rows) > 1)} of {name}: {origins}.{reader.advice * labelled}"
    )
    return Dataset([row.text for row in rows], places=[row.place for row in rows])


def _sampled(rows: Iterable[Row], size: int, uniform: Callable[[], float]) -> list[Row]:
    """Reservoir sampling: every row is as likely to be kept as any other."""
    kept: list[tuple[int, Row]] = []
    for index, row in enumerate(rows):
        if index < size:
            kept.append((index, row))
        elif (slot := int(uniform() * (index + 1))) < size:
            kept[slot] = index, row
    return [row for _, row in sorted(kept)]


def _labelled(rows: list[Row], reader: RowReader) -> tuple[list[Row], list[Any], list[Any] | None]:
    """Return the rows that have labels, those labels, and the classes of an indicator matrix."""
    options, names = reader.options, reader.options.label_names or ()
    if options.empty_label is None:
        rows = [row for row in rows if _is_labelled(row, reader)]
    if not rows:
        return [], [], None
    classes: list[Any] | None = None
    if options.hierarchy:
        labels: list[Any] = [_path(row, options.empty_label) for row in rows]
    elif len(options.label_columns) > 1:
        places = [row.place for row in rows]
        labels, classes = join_columns(options.label_columns, [row.labels for row in rows], places)
    else:
        labels, classes = from_indicators(
            [[] if row.labels[0] is None else row.labels[0] for row in rows], names
        )
    if options.empty_label is not None:
        labels = [options.empty_label if label == [] else label for label in labels]
        classes = classes and list(dict.fromkeys([*classes, options.empty_label]))
    # Where a column mixes strings and numbers, as a worksheet's may, all become strings.
    if any(isinstance(label, str) for row in label_sets(labels) for label in row):
        labels = map_labels(cell_text, labels)
    labels = as_classes(labels, exact=True)  # whether letter case matters is for the task to say
    if label_kind(labels) == "single":
        warn_of_joined(labels)
        return rows, labels, None
    labels = label_sets(labels)
    at_most_one = all(len(row) < 2 for row in labels)
    # A path gives a list wherever it passes through one, which says nothing about the task.
    if options.one_label or (at_most_one and (options.empty_label or (reader.through_path and not classes))):
        return *_one_each(rows, labels, reader.left_out), None
    if classes and not names and len(options.label_columns) == 1:
        reader.advice += "\nThe lists of 0 and 1 mark numbered classes. To name those, add --label-names."
    if len(tags := {label for row in labels for label in row}) == 1 and not classes:
        reader.advice += (
            f"\nThe only label is {tags.pop()!r}, and training needs two classes. To put the other rows "
            "in a second class, add --empty-label other."
        )
    elif at_most_one:
        reader.advice += (
            "\nNo row has two labels, but lists and label columns allow a text any number of them, or none. "
            "For exactly one label a text, add --one-label."
        )
    elif reader.through_path:
        reader.advice += (
            "\nSome rows have several labels. If they come from several people, a 0 in the path takes the "
            "first person's, as in annotations.0.result."
        )
    return rows, labels, classes


def _path(row: Row, empty_label: str | None) -> str:
    if empty_label is not None and all(label is None for label in row.labels):
        return empty_label
    return as_path(row.labels if len(row.labels) > 1 else row.labels[0], row.place)


def _is_labelled(row: Row, reader: RowReader) -> bool:
    empty: tuple[Any, ...] = (None, []) if reader.options.skip_unlabelled else (None,)
    if any(label not in empty for label in row.labels) or reader.empty_means_none:
        return True
    if not (reader.skip_unlabelled or reader.options.skip_unlabelled or reader.through_path):
        raise MPDError(
            f"{row.place}: the label is empty. Fill it in, or add --skip-unlabelled to leave such rows out."
            "\nIf such rows are a class of their own, name it with --empty-label."
        )
    reader.left_out.add("with no label", row.place)
    return False


def _one_each(rows: list[Row], labels: list[list[Any]], left_out: LeftOut) -> tuple[list[Row], list[Any]]:
    for row, found in zip(rows, labels, strict=True):
        if len(found) > 1:
            raise MPDError(f"{row.place} has the labels {found}. Keep one, or leave out --one-label.")
        if not found:
            left_out.add("with no label", row.place)
    return [row for row, found in zip(rows, labels, strict=True) if found], [f[0] for f in labels if f]
