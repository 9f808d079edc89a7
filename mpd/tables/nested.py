"""Parse lists and objects inside a cell, and follow dotted paths into them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

# How labelling tools mark a row, or one person's answer, that must not be learnt.
REJECTED = {"answer": ("reject", "ignore"), "status": ("discarded", "Discarded"), "was_cancelled": (True,)}

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d*)?(?![\d.])|True|False"""
# As numpy prints an array, and so as pandas and Hugging Face datasets write one: ['a' 'b'].
_NO_COMMAS = re.compile(rf"\[\s*(?:{_ITEM})(?:\s+(?:{_ITEM}))+\s*\]")
_BRACKETS = ("[]", "{}", "()")


def parsed(cell: Any) -> Any:
    """Parse a string that holds a list or an object, as JSON or a Python literal. Other cells are kept."""
    if not isinstance(cell, str) or (text := cell.strip())[:1] + text[-1:] not in _BRACKETS:
        return cell
    if _NO_COMMAS.fullmatch(text):
        text = f"[{', '.join(re.findall(_ITEM, text))}]"
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(value, set):
            return sorted(value, key=str)
        if isinstance(value, list | tuple | dict):
            return list(value) if isinstance(value, tuple) else value
    return cell


def is_rejected(value: Any) -> bool:
    return isinstance(value, dict) and any(value.get(key) in marks for key, marks in REJECTED.items())


def follow(value: Any, steps: Sequence[str]) -> Any:
    """Return the value at a path, or None.

    At a list, a number picks one item. Any other step is taken in every item, and gives one flat list.
    """
    if not steps:
        return value
    value, step = parsed(value), steps[0]
    if isinstance(value, dict):
        # A path that asks for the answer itself gets it, as "reject" is then a class like any other.
        return None if step != "answer" and is_rejected(value) else follow(value.get(step), steps[1:])
    if not isinstance(value, list):
        return None
    if step.removeprefix("-").isdecimal():
        return follow(value[int(step)], steps[1:]) if -len(value) <= int(step) < len(value) else None
    found = [end for item in value if (end := follow(item, steps)) is not None]
    return list(flat(found)) if found else None


def flat(value: Any) -> Iterator[Any]:
    if isinstance(value, list):
        for item in value:
            yield from flat(item)
    elif value is not None:
        yield value


def is_indicator(value: Any) -> bool:
    """Whether it is an object such as {"billing": 1, "login": 0}."""
    return isinstance(value, Mapping) and all(mark in (0, 1, None) for mark in value.values())


def leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yield every scalar or indicator object inside a cell, with its path."""
    for item in flat(parsed(value)):
        if isinstance(item, dict) and not is_indicator(item):
            for key, part in item.items():
                yield from leaves(part, f"{path}.{key}")
        else:
            yield path, item
