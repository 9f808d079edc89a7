"""Suggest the flags that a table needs, for use in error messages. A suggestion is never applied."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from mpd.tables.nested import follow, is_indicator, leaves, parsed
from mpd.tables.options import TableOptions, plain

ROWS = 200  # looked at
LABEL_NAMES = re.compile(
    r"label|choices|accept|intent|categor|class|^tags?$|topic|sentiment|target|^cats$|annotation$|responses$"
    r"|taxonomy|rating|^value$",
    re.IGNORECASE,
)
NOT_LABELS = re.compile(r"predict|suggest|draft|option|user|annotator|(^|[._])ids?$|_at$", re.IGNORECASE)
PAIRS = [("premise", "hypothesis"), *((f"{name}1", f"{name}2") for name in ("sentence", "question", "text"))]
CHAT_ENDS = (["user", "assistant"], ["human", "gpt"])
MARKS = {"0", "1", "0.0", "1.0", "true", "false", "yes", "no", "y", "n", "x"}

Leaves = dict[str, list[list[Any]]]  # by path, the values of each row that has some


def likely_flags(columns: Mapping[str, Sequence[Any]], options: TableOptions) -> str:
    """Return the flags for the columns that look like texts and labels, or an empty string."""
    if chat := _chat_flags(columns):
        return " ".join(chat[: 1 + options.label_flags])
    found, text_column, label_column = _leaves(columns), options.text_columns[0], options.label_columns[0]
    text = text_column if text_column in found else _likely_text(found)
    pair = next((pair for pair in PAIRS if text in pair and set(pair) <= found.keys()), ())
    text = pair[0] if pair else text
    labels = [] if label_column in found or not options.label_flags else _likely_labels(found, text)
    flags = [f"--text-column {shlex.quote(text)}"] if text and plain(text) != plain(text_column) else []
    flags += [f"--text2-column {second}" for second in pair[1:] if second != "text2"]
    flags += [f"--label-column {shlex.quote(name)}" for name in labels if name.casefold() != label_column]
    if len(labels) == 1 and "." not in labels[0] and _one_in_a_list(columns[labels[0]], found[labels[0]]):
        flags.append("--one-label")
    return " ".join(flags)


def likely_columns(rows: Sequence[Sequence[Any]]) -> str:
    """Return the likely --columns flag for rows with no header."""
    names = [f"column{number + 1}" for number in range(max(map(len, rows)))]
    found = _leaves({name: [row[at] for row in rows if at < len(row)] for at, name in enumerate(names)})
    text = _likely_text(found)
    others = [name for name in names if name != text]
    roles = {text: "text"} | dict.fromkeys((_likely_labels(found, text) or others)[:1], "label")
    return "--columns " + ",".join(roles.get(name, name) for name in names)


def _chat_flags(columns: Mapping[str, Sequence[Any]]) -> list[str]:
    """For chats in OpenAI's or ShareGPT's form: the flags for the last question, and for the reply to it."""
    for name, cells in columns.items():
        for speaker, content in (("role", "content"), ("from", "value")):
            chats = [follow(cell, [speaker]) for cell in cells[:ROWS]]
            if chats and all(isinstance(chat, list) and chat[-2:] in CHAT_ENDS for chat in chats):
                lengths = set(map(len, chats))
                end = lengths.pop() if len(lengths) == 1 else 0  # if they differ, count from the end
                question, reply = (shlex.quote(f"{name}.{end - back}.{content}") for back in (2, 1))
                return [f"--text-column {question}", f"--label-column {reply}"]
    return []


def _leaves(columns: Mapping[str, Sequence[Any]]) -> Leaves:
    found: Leaves = {}
    for name, cells in columns.items():
        for cell in cells[:ROWS]:
            row: dict[str, list[Any]] = {}
            for path, value in leaves(cell, name):
                row.setdefault(path, []).append(value)
            for path, values in row.items():
                if values != [""]:
                    found.setdefault(path, []).append(values)
    return found


def _likely_text(found: Leaves) -> str | None:
    """Of the paths with one string in each row, return the one with the largest vocabulary."""
    words = {
        path: len({word for (text,) in rows for word in text.split()} - {text for (text,) in rows})
        for path, rows in found.items()
        if all(len(row) == 1 and isinstance(row[0], str) for row in rows)
    }
    size = {path: sum(len(text) for (text,) in found[path]) for path in words}
    return max(words, key=lambda path: (path.endswith(".text"), words[path], size[path]), default=None)


def _likely_labels(found: Leaves, text: str | None) -> list[str]:
    """Return a path named like a label, or else several 0/1 columns, or else a path with repeated values."""
    values = {
        path: [str(value) for row in rows for value in row]
        for path, rows in found.items()
        if path != text and not NOT_LABELS.search(path)
    }
    marks = [path for path in values if "." not in path and {v.lower() for v in values[path]} <= MARKS]
    varied = [path for path in values if len(set(values[path])) > 1]
    named = [path for path in varied if LABEL_NAMES.search(path.rpartition(".")[2])]
    if len(marks) > 1 and set(named) <= set(marks):
        return marks
    recurring = [path for path in varied if len(set(values[path])) < len(values[path])]
    return sorted(named or recurring, key=lambda path: len(set(values[path])) / len(values[path]))[:1]


def _one_in_a_list(cells: Sequence[Any], rows: list[list[Any]]) -> bool:
    lists = any(isinstance(parsed(cell), list) for cell in cells[:ROWS])
    return lists and all(len(row) == 1 and not is_indicator(row[0]) for row in rows)
