"""What a cascade saves its owner: the figures, and one page of them. savings.html lays the page out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, StrictUndefined

from mpd.evaluation.bounds import lower_bound
from mpd.files import staged

HANDED_ON = -1  # in place of a local answer
LISTED = 15  # classes that the page shows before their list is opened


@dataclass(frozen=True)
class Savings:
    """How the local stages did on N texts that they had not learnt from."""

    classes: Sequence[Any]
    stages: Sequence[str]  # the local ones' names
    costs: Sequence[float]  # the seconds that a text takes in each
    promised: float | None
    teacher: np.ndarray  # [N]: the teacher's class, or a negative number if it gave none
    guesses: Sequence[np.ndarray]  # for each local stage, its class `[N]`
    stage: np.ndarray  # [N]: the index of the stage that answered; for the teacher, the number of local ones
    tests: Sequence[np.ndarray]  # masks of the test sets: the traffic, and perhaps then the new messages
    truth: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # [N]: the true class, or -1
    alternatives: Mapping[float, float] = field(default_factory=dict)  # the local share, by promise
    llm: bool = True  # whether the teacher is one
    cross_validated: bool = False

    @cached_property
    def local(self) -> np.ndarray:
        """`[N]`: the class that the local stages give, or HANDED_ON."""
        answers = np.vstack([*self.guesses, np.full(len(self.stage), HANDED_ON)])
        return answers[self.stage, np.arange(len(self.stage))]

    @property
    def misses(self) -> np.ndarray:
        return (self.local != HANDED_ON) & (self.local != self.teacher)

    @property
    def local_share(self) -> float:
        return float((self.local != HANDED_ON)[self.tests[0]].mean())

    @property
    def agreement(self) -> float:
        """Over all texts, in the worse test set. A text that is handed on gets the teacher's own answer."""
        return min(1 - float(self.misses[rows].mean()) for rows in self.tests)

    @property
    def bound(self) -> float:
        return min(lower_bound(int((~self.misses[rows]).sum()), int(rows.sum())) for rows in self.tests)

    @property
    def shown_bound(self) -> float:
        """Rounded down, as a bound must be."""
        return math.floor(1000 * self.bound) / 1000

    @property
    def rows(self) -> int:
        return int(self.tests[0].sum())

    @property
    def shares(self) -> list[float]:
        """Of the texts, those that each local stage and then the teacher answers."""
        return (np.bincount(self.stage[self.tests[0]], minlength=len(self.stages) + 1) / self.rows).tolist()

    @property
    def speed(self) -> float | None:
        """The texts a second that the local stages read, if there are any."""
        reaching = np.cumsum(self.shares[::-1])[::-1][:-1]
        return 1 / float(reaching @ self.costs) if self.stages else None

    @property
    def accuracy(self) -> dict[str, Any] | None:
        """Of the whole cascade and of the teacher alone, on the `rows` that have a true label."""
        if not len(self.truth) or not (rows := self.tests[0] & (self.truth >= 0)).any():
            return None
        whole = np.where(self.local == HANDED_ON, self.teacher, self.local)
        right = {"cascade": whole == self.truth, "teacher": self.teacher == self.truth}
        return {"rows": int(rows.sum()), **{name: float(hits[rows].mean()) for name, hits in right.items()}}

    def by_class(self) -> list[dict[str, Any]]:
        """For each of the teacher's classes: its texts, calls and misses. The most calls come first."""
        rows = self.tests[0] & (self.teacher >= 0)
        texts, calls, misses = (
            np.bincount(self.teacher[rows & mask], minlength=len(self.classes)).tolist()
            for mask in (True, self.local == HANDED_ON, self.misses)
        )
        found = [
            {"label": label, "texts": texts[index], "calls": calls[index], "misses": misses[index]}
            for index, label in enumerate(self.classes)
            if texts[index]
        ]
        return sorted(found, key=lambda one: -one["calls"])


def write_page(savings: Savings, path: Path) -> None:
    """The page needs no script and no network. It quotes no text, and the classes' names are escaped."""
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": "{:.1%}".format, "commas": "{:,.0f}".format}
    template = environment.from_string((files(__package__) / "savings.html").read_text(encoding="utf-8"))
    with staged(path) as new:
        new.write_text(template.render(savings=savings, listed=LISTED), encoding="utf-8")
