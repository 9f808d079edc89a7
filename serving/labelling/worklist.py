"""The state behind the page: the labels, the skipped texts and each tab's undo stack."""

import threading
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from mpd.errors import MPDError
from mpd.serving.labelling.label_file import LabelFile, check_class_name
from mpd.serving.labelling.learner import ActiveLearner
from mpd.tasks.labels import find_classes, label_sets
from mpd.texts import Text, problem

MAX_NAME = 200  # characters in the name of a new class
MAX_SHOWN = 20_000  # characters shown of the text that is being labelled
MAX_LISTED = 200  # characters shown of a text in the list of past labels


class ConflictError(MPDError):
    """A tab tried to change a label that it had not seen. `view` shows the text with that label."""

    def __init__(self, view: dict[str, Any]) -> None:
        saved = view["saved"]
        now = "was removed" if saved is None else f"was set to “{', '.join(saved) or 'no class'}”"
        super().__init__(f"This text's label {now} in the meantime, probably in another tab.")
        self.view = view


@dataclass(frozen=True)
class Step:
    """Something that a tab can undo. A label of None means that the text has none."""

    row: int
    before: Any = None
    after: Any = None
    skipped: bool = False


class Worklist:
    """It is thread-safe, and never waits for the model.

    A `row` is an index into the learner's texts, followed by the other texts of the label file. A "view" is
    what the page shows of one text.
    """

    def __init__(self, learner: ActiveLearner, file: LabelFile) -> None:
        self._learner, self._file, self._lock = learner, file, threading.RLock()
        self._texts = list(dict.fromkeys([*learner.texts, *file.earlier]))
        self._rows = {text: row for row, text in enumerate(self._texts)}
        labelled = {text: label for text, label in file.earlier.items() if label is not None}
        spelt = learner.space.match(list(labelled.values()))
        self._earlier = file.earlier | dict(zip(labelled, spelt, strict=True))
        self._changes: dict[Text, Any] = {}  # since the file was opened; None for a label that was removed
        self._skipped: set[int] = set()
        self._steps: defaultdict[str, list[Step]] = defaultdict(list)  # by tab
        self._version = 0  # counts the changes, so that a tab knows when its list of past labels is stale
        self._refresh()

    @property
    def blank_rows(self) -> int:
        """The number of texts that the file has a row for, with an empty label."""
        return sum(label is None and text not in self.labels for text, label in self._earlier.items())

    def next(self, tab: str = "", resume: Any = None) -> dict[str, Any]:
        """The view of the next text. That is the row `resume`, if it is given and still to be labelled."""
        with self._lock:
            first = [resume] if self._is_row(resume) else []
            rows = chain(first, self._learner.ranking.rows, range(len(self._learner.texts)))
            return self._view(tab, next((row for row in rows if row not in self._done), None))

    def open(self, tab: str, row: Any) -> dict[str, Any]:
        """The view of any text, to correct its label."""
        with self._lock:
            return self._view(tab, self._checked_row(row))

    def label(self, tab: str, row: Any, label: Any, saved: Any = None) -> None:
        """Save a class's name, which may be new, or a list of names for a multi-label classifier.

        `saved` repeats that field of the tab's view, so that no tab replaces a label that it has not seen.
        """
        with self._lock:
            self._change(tab, self._checked_row(row), self._checked_label(label), saved)

    def remove(self, tab: str, row: Any, saved: Any) -> None:
        """Delete a text's label. `saved` is as in `label`."""
        with self._lock:
            self._change(tab, self._checked_row(row), None, saved)

    def skip(self, tab: str, row: Any) -> None:
        with self._lock:
            self._skipped.add(self._checked_row(row))
            self._steps[tab].append(Step(row, skipped=True))
            self._refresh()

    def undo(self, tab: str) -> dict[str, Any]:
        """Revert the tab's last step. Returns that text's view, with the reverted label as `undone`."""
        with self._lock:
            if not (steps := self._steps[tab]):
                raise MPDError("There is nothing to undo.")
            step = steps[-1]
            if step.skipped:
                self._skipped.discard(step.row)
                self._refresh()
            elif self._label_of(step.row) == step.after:
                self._save(step.row, step.before)
            else:
                steps.pop()
                raise ConflictError(self._view(tab, step.row))
            steps.pop()
            return self._view(tab, step.row) | {"undone": _names(step.after)}

    def history(self, find: str, count: int) -> dict[str, Any]:
        """The file's last `count` rows whose text or label contains `find`, the newest first."""
        with self._lock:
            labels = self._earlier | self._changes
        rows = [
            (text, _names(label))
            for text, label in reversed(labels.items())
            if label is not None or text in self._earlier
        ]
        if find := find.strip().casefold():
            rows = [row for row in rows if find in "\n".join([*_parts(row[0]), *(row[1] or [])]).casefold()]
        listed = [
            {"row": self._rows[text], "texts": _shortened(text, MAX_LISTED), "saved": names}
            for text, names in rows[:count]
        ]
        return {"rows": listed, "total": len(rows)}

    def status(self) -> dict[str, Any]:
        with self._lock:
            pool = len(self._learner.texts)
            left = pool - sum(row < pool for row in self._done)
            counts = {"labelled": len(self.labels), "left": left, "version": self._version}
            return counts | self._learner.status()

    def _change(self, tab: str, row: int, label: Any, saved: Any) -> None:
        before = self._label_of(row)
        if _names(before) != saved:
            raise ConflictError(self._view(tab, row))
        if label != before:
            self._save(row, label)
            self._steps[tab].append(Step(row, before, label))

    def _save(self, row: int, label: Any) -> None:
        text = self._texts[row]
        changes = self._changes | {text: label}
        if text in self._earlier and label == self._earlier[text]:
            del changes[text]  # so that the row gets its original bytes back
        self._file.write(changes)  # if this fails, nothing has changed
        self._changes = changes
        self._refresh()

    def _refresh(self) -> None:
        labels = self._earlier | self._changes
        self.labels = {text: label for text, label in labels.items() if label is not None}
        self._done = frozenset(self._skipped.union(map(self._rows.__getitem__, self.labels)))
        self._classes = find_classes([*self._learner.space.classes, *self.labels.values()])
        self._version += 1
        self._learner.update(self.labels, self._done)

    def _label_of(self, row: int) -> Any:
        return self.labels.get(self._texts[row])

    def _view(self, tab: str, row: int | None) -> dict[str, Any]:
        probabilities = {} if row is None else self._learner.probabilities(row)
        ranked = sorted(self._classes, key=lambda label: -probabilities.get(label, 0))
        return {
            "row": row,
            "texts": [] if row is None else _shortened(self._texts[row], MAX_SHOWN),
            "saved": None if row is None else _names(self._label_of(row)),
            "classes": [{"name": str(label), "probability": probabilities.get(label)} for label in ranked],
            "multi": not self._learner.space.exclusive,
            "can_undo": bool(self._steps.get(tab)),
            "status": self.status(),
        }

    def _is_row(self, row: Any) -> bool:
        return type(row) is int and 0 <= row < len(self._texts)

    def _checked_row(self, row: Any) -> int:
        if not self._is_row(row):
            raise MPDError("There is no such text. Reload the page.")
        return row

    def _checked_label(self, label: Any) -> Any:
        multi = not self._learner.space.exclusive
        if isinstance(label, list) != multi:
            raise MPDError(f"This classifier takes {'a list of labels' if multi else 'one label'}.")
        [names] = label_sets([label])
        if any(not isinstance(name, str) or problem(name) for name in names):
            raise MPDError("A class needs a name.")
        space = replace(self._learner.space, classes=self._classes)
        found = list(dict.fromkeys(space.match([" ".join(name.split()) for name in names])))
        for name in map(str, set(found) - set(self._classes)):
            if len(name) > MAX_NAME:
                raise MPDError(f"The name of a new class has at most {MAX_NAME} characters.")
            check_class_name(name)
        find_classes([*self._classes, *found])  # it refuses what training would refuse
        return found if multi else found[0]


def _names(label: Any) -> list[str] | None:
    """A label as the page gets it."""
    return None if label is None else list(map(str, label_sets([label])[0]))


def _parts(text: Text) -> list[str]:
    return [text] if isinstance(text, str) else list(text)


def _shortened(text: Text, limit: int) -> list[str]:
    return [part if len(part) <= limit else f"{part[:limit]} […]" for part in _parts(text)]
