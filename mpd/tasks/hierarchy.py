"""Trees of classes. A class is a path such as `billing > refund`, so no answer can be an impossible one."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.tasks.labels import as_classes
from mpd.texts import as_python, is_blank

SEPARATOR = " > "
MAX_LEVELS = 8


def levels_of(label: Any) -> list[str]:
    return str(label).split(SEPARATOR)


def with_spaces(label: Any) -> Any:
    """The label with each `>` spelt as the separator."""
    return SEPARATOR.join(map(str.strip, label.split(">"))) if isinstance(label, str) else label


def as_path(levels: Any, place: str) -> str:
    """Join one row's levels, the widest first. The last may be empty, and a path may come joined already."""
    cells = list(levels) if isinstance(levels, list | tuple | np.ndarray) else [levels]
    while cells and is_blank(cells[-1]):
        cells.pop()
    if not cells or any(map(is_blank, cells)):
        raise MPDError(f"{place}: a level of the label is empty. Only the last levels may be.")
    if not all(isinstance(as_python(cell), str | int | float) for cell in cells):
        raise MPDError(f"{place}: a hierarchy has one label at each level, not {levels!r:.100}.")
    parts = [part.strip() for cell in cells for part in levels_of(_spelt(as_python(cell)))]
    if len(parts) > MAX_LEVELS:
        raise MPDError(f"{place}: the label has {len(parts)} levels, and the limit is {MAX_LEVELS}.")
    return SEPARATOR.join(parts)


def as_paths(labels: Any, kept: Sequence[bool] | None = None) -> Any:
    """A program's labels as paths, from tuples or a table with a column for each level."""
    if isinstance(labels, str) or not isinstance(labels := as_python(labels), Iterable):
        return labels  # for `as_labels` to refuse
    rows = list(labels)
    checked = kept if kept is not None and len(kept) == len(rows) else [True] * len(rows)
    return [as_path(row, f"At index {at}") if checked[at] else row for at, row in enumerate(rows)]


class Tree:
    """The nodes at each level above a list of paths. A short path is its own node at the deeper levels."""

    def __init__(self, classes: Sequence[Any], exact: bool = False) -> None:
        self._columns = {label: index for index, label in enumerate(classes)}
        paths = list(map(levels_of, classes))
        depths = range(1, max(map(len, paths)) + 1)
        prefixes = ([SEPARATOR.join(path[:depth]) for path in paths] for depth in depths)
        # For each level: its nodes' names, and each class's node.
        self.levels = [np.unique(as_classes(names, exact=exact), return_inverse=True) for names in prefixes]

    def above(self, label: Any, level: int) -> str:
        """A class's node at this level. A label that is no class stands for itself."""
        names, nodes = self.levels[level]
        return str(names[nodes[self._columns[label]]] if label in self._columns else label)

    def totals(self, probabilities: np.ndarray, level: int) -> np.ndarray:
        """`[N, C]`: the probability of each class's node at this level, counted from 0."""
        nodes = self.levels[level][1]
        order = np.argsort(nodes, kind="stable")
        starts = np.flatnonzero(np.diff(nodes[order], prepend=-1))
        return np.add.reduceat(probabilities[:, order], starts, axis=1)[:, nodes]

    def even_split(self) -> np.ndarray:
        """`[C]`: the probabilities that favour no branch over its siblings, at any level."""
        shares = np.ones(len(self._columns))
        parents = np.zeros(len(shares), int)
        for _, nodes in self.levels:
            shares /= np.bincount(parents[np.unique(nodes, return_index=True)[1]])[parents]
            parents = nodes
        return shares

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """`[N]`: the class that is reached by taking the likeliest branch at each level, from the top."""
        allowed = np.ones(probabilities.shape, bool)
        for level, (_, nodes) in enumerate(self.levels):
            chosen = np.where(allowed, self.totals(probabilities, level), -1).argmax(axis=1)
            allowed = nodes == nodes[chosen, None]
        return chosen

    def parents(
        self, probabilities: np.ndarray, chosen: np.ndarray, threshold: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """The deepest node above each chosen class that reaches `threshold`, or None, and its probability."""
        names, found = np.full(len(chosen), None, object), np.zeros(len(chosen), np.float32)
        for level, (nodes, of_class) in enumerate(self.levels[:-1]):
            totals = np.minimum(self.totals(probabilities, level)[np.arange(len(chosen)), chosen], 1)
            sure = totals >= threshold
            names[sure], found[sure] = nodes[of_class[chosen[sure]]].tolist(), totals[sure]
        return names, found


def _spelt(cell: str | float) -> str:
    """A column of numbers with gaps holds floats, and 3.0 is the level 3."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
