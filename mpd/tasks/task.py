"""Tasks: templates and label words, from Python, a TOML file or a preset."""

import json
import math
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, fields, replace
from importlib.resources import files
from os import PathLike
from pathlib import Path
from typing import Any

from mpd.errors import MPDError
from mpd.prompts import MASK
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_labels, as_none_label, label_key, label_kind

FORMAT = 1
MAX_TEMPLATES = 16
MAX_FILE_BYTES = 1 << 20

_MASK_SPELLINGS = re.compile(r"\[MASK\]|<mask>|\{mask\}")
_PLACEHOLDER = re.compile(r"\{\s*\w+\s*\}")


@dataclass(frozen=True)
class Task:
    """The prompts for the language model. Training chooses whatever is left out.

    `templates` read like `"{text} It was {mask}."`. `label_words` maps a label to a word or several.
    `expand` says whether to add each word's neighbours, and `beta` weighs their scores in the paper's recipe.
    `tidy` makes a pair read as one sentence: the first text loses its full stop, and the second its capital.
    With `regression` the labels are numbers, and `label_words` has the two ends of their range.
    With `exact_labels`, labels that differ only in letter case, such as `IT` and `it`, are different classes.
    `ordered` lists the classes as grades, the lowest first: a near miss is then better than a far one.
    With `hierarchy` the labels are paths in a tree. `none_label` is the label of texts that fit no class.
    """

    templates: Sequence[str] = ()
    label_words: Mapping[Any, str | Sequence[str]] = field(default_factory=dict)
    expand: bool | None = None
    beta: float | None = None
    tidy: bool = False
    regression: bool = False
    exact_labels: bool = False
    ordered: Sequence[Any] = ()
    hierarchy: bool = False
    none_label: Any = None

    def __post_init__(self) -> None:
        templates = tuple(_MASK_SPELLINGS.sub(MASK, t) for t in _strings(self.templates, "templates"))
        object.__setattr__(self, "templates", templates)
        if len(templates) > MAX_TEMPLATES:
            raise MPDError(f"A task has at most {MAX_TEMPLATES} templates, and this has {len(templates)}.")
        for template in templates:
            _check_template(template)
        if len({"{text2}" in template for template in templates}) > 1:
            raise MPDError("Either every template has {text2} or none has.")
        if not isinstance(self.label_words, Mapping):
            raise MPDError('label_words maps each label to its words, as in: positive = "great".')
        words = {str(k): _strings(v, f"The words of {k!r}") for k, v in self.label_words.items()}
        if len(set(map(self.key, words))) < len(self.label_words) or not all(words.values()):
            raise MPDError("label_words needs one entry a label, each with at least one word.")
        for name in "expand", "tidy", "regression", "exact_labels", "hierarchy":
            if not isinstance(value := getattr(self, name), bool | None):
                raise MPDError(f"{name} is true or false, not {value!r}.")
        object.__setattr__(self, "label_words", _ends(words) if self.regression and words else words)
        object.__setattr__(self, "ordered", self._checked_grades())
        if self.none_label is not None:
            object.__setattr__(self, "none_label", as_none_label(self.none_label))
        if (self.hierarchy or self.none_label is not None) and (self.ordered or self.regression):
            raise MPDError("Grades and numbers lie on one scale, so they take no hierarchy or none label.")
        if self.beta is not None and not (isinstance(self.beta, int | float) and 0 <= self.beta < math.inf):
            raise MPDError(f"beta is a number from 0 up, not {self.beta!r}.")

    @property
    def pairs(self) -> bool:
        return any("{text2}" in template for template in self.templates)

    def of(self, space: LabelSpace) -> "Task":
        """The same prompts, with what the label space says of the labels."""
        return replace(
            self,
            exact_labels=space.exact,
            ordered=space.grades,
            hierarchy=space.hierarchy,
            none_label=space.none,
        )

    def key(self, label: object) -> str:
        """Two labels stand for the same class of this task if their keys are equal."""
        return label_key(label, self.exact_labels)

    def is_none(self, label: object) -> bool:
        return self.none_label is not None and self.key(label) == self.key(self.none_label)

    def _checked_grades(self) -> tuple[str, ...]:
        if isinstance(self.ordered, str | Set | Mapping) or not isinstance(self.ordered, Iterable):
            raise MPDError(f'ordered is a list such as ["low", "medium", "high"], not {self.ordered!r}.')
        if label_kind(labels := as_labels(list(self.ordered))) == "multi":
            raise MPDError(f"ordered is a flat list of grades, not {self.ordered!r}.")
        grades = tuple(map(str, labels))
        if len(grades) == 1 or len(set(map(self.key, grades))) < len(grades):
            raise MPDError(f"ordered needs two grades or more, each named once, not: {', '.join(grades)}.")
        if grades and self.regression:
            raise MPDError("Labels are either ordered grades or a regression's numbers. Choose one.")
        return grades


def preset_names() -> list[str]:
    return sorted(
        f.name.removesuffix(".toml") for f in files("mpd.tasks.presets").iterdir() if ".toml" in f.name
    )


def load_task(source: Task | str | PathLike[str] | None) -> Task:
    """Load a task from a preset's name or a TOML file's path. None gives the empty task."""
    if source is None or isinstance(source, Task):
        return source or Task()
    path = Path(str(files("mpd.tasks.presets") / f"{source}.toml") if source in preset_names() else source)
    if not path.is_file():
        raise MPDError(f"No task file or preset is named {source}. Presets: {', '.join(preset_names())}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise MPDError(f"{path} is over the limit of {MAX_FILE_BYTES >> 20} MiB for a task file.")
    try:
        return _from_table(tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except UnicodeDecodeError:
        raise MPDError(f"{path} is not UTF-8. Save it as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MPDError(f"{path} is not valid TOML: {error}.") from None
    except MPDError as error:
        raise MPDError(f"{path}: {error}") from None


def as_toml(task: Task, remarks: Sequence[str] = ()) -> str:
    """The text of a task file. `remarks` are comments, one for each template."""

    def value(item: object) -> str:
        return json.dumps(item, ensure_ascii=False).replace("\x7f", r"\u007f")  # TOML reads JSON's values

    lines = [f"format = {FORMAT}", "templates = ["]
    for index, template in enumerate(task.templates):
        lines.append(f"    {value(template)}," + (f"  # {remarks[index]}" if remarks else ""))
    lines.append("]")
    for name in "expand", "beta", "tidy", "regression", "exact_labels", "ordered", "hierarchy", "none_label":
        if getattr(task, name) != getattr(Task, name):
            lines.append(f"{name} = {value(getattr(task, name))}")
    lines += ["", "[label_words]", *(f"{value(k)} = {value(v)}" for k, v in task.label_words.items())]
    return "\n".join(lines) + "\n"


def _ends(words: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
    """A regression's label words, the low end first."""
    try:
        low, high = sorted(words, key=float)
        if -math.inf < float(low) < float(high) < math.inf:
            return {str(float(end)): words[end] for end in (low, high)}
    except ValueError:
        pass
    raise MPDError('A regression has label words for its two ends, as in: 0 = "No" and 5 = "Yes".')


def _from_table(table: dict[str, Any]) -> Task:
    if (version := table.pop("format", FORMAT)) != FORMAT:
        raise MPDError(f"This mpd reads task format {FORMAT}, not {version!r}. Upgrade mpd.")
    known = [f.name for f in fields(Task)]
    if unknown := sorted(set(table) - set(known)):
        raise MPDError(f"Unknown key {unknown[0]!r}. The keys are: {', '.join(known)}.")
    if not table:
        raise MPDError("It has neither templates nor label_words.")
    return Task(**table)


def _strings(value: object, name: str) -> tuple[str, ...]:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, Sequence) or not all(isinstance(item, str) and item.strip() for item in items):
        raise MPDError(f"{name} must be text or a list of texts, none empty, not {value!r}.")
    return tuple(item.strip() for item in items)


def _check_template(template: str) -> None:
    if unknown := set(_PLACEHOLDER.findall(template)) - {"{text}", "{text2}", MASK}:
        raise MPDError(f"Template {template!r} has {min(unknown)}. Use {{text}}, {{text2}} and {MASK}.")
    if (masks := template.count(MASK)) != 1:
        raise MPDError(f"Template {template!r} needs exactly one {MASK}, and has {masks}.")
    if "{text}" not in template:
        raise MPDError(f"Template {template!r} has no {{text}}.")
