"""What counts as a text, checked once where texts enter."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse, takewhile
from typing import Any

from mpd.errors import MPDError
from mpd.prompts.characters import composed, plain_spacing

Text = str | tuple[str, str]  # one text, or a pair


def problem(text: object) -> str | None:
    """Why a text or a pair can't be scored, or None if it can."""
    if isinstance(text, tuple) and len(text) == 2:
        return _problem(text[0], "the first text") or _problem(text[1], "the second text")
    return _problem(text, "the text")


def all_sound(texts: Sequence[Any]) -> bool:
    """Whether these are all single texts with no `problem`. It is much quicker than asking of each."""
    filled = set(map(type, texts)) == {str} and all(texts) and not any(map(str.isspace, texts))
    return filled and not any(map(problem, filterfalse(str.isascii, texts)))


def _problem(text: object, name: str) -> str | None:
    if text is None or (isinstance(text, float) and text != text):
        return f"{name} is missing"
    if not isinstance(text, str):
        return f"{name} is of type {type(text).__name__}, not a string"
    if not text or text.isspace():
        return f"{name} is empty"
    try:
        text.encode()
    except UnicodeEncodeError:
        return f"{name} is not valid Unicode"
    return None


def as_texts(rows: Iterable[Any], pairs: bool | None = None) -> list[Text]:
    """Checked texts from a list, array, pandas column or table. `pairs` is what the caller needs."""
    if isinstance(rows, str | bytes | Mapping):
        raise MPDError(f"Expected a list of texts, not one {type(rows).__name__}. For one text, pass [text].")
    if not isinstance(rows, Iterable) or getattr(rows, "ndim", 1) == 0:
        raise MPDError(f"Expected a list of texts, not {type(rows).__name__}.")
    if hasattr(rows, "to_numpy"):  # iterating over a DataFrame would give its column names
        rows = rows.to_numpy()
    if all_sound(texts := list(rows)) and not pairs:
        return texts
    texts = list(map(_unwrap, texts))
    for index, text in enumerate(texts):
        if reason := problem(text):
            raise MPDError(f"At index {index}, {reason}.")
        if pairs is None:
            pairs = isinstance(text, tuple)
        if isinstance(text, tuple) != pairs:
            wanted, found = ("pairs of texts", "one text") if pairs else ("single texts", "a pair")
            raise MPDError(f"Expected {wanted}, but index {index} holds {found}.")
    return texts


def _unwrap(row: Any) -> Any:
    if isinstance(row, str):
        return row
    if hasattr(row, "tolist"):
        row = row.tolist()
    if isinstance(row, Sequence) and not isinstance(row, bytes) and len(row) in (1, 2):
        return row[0] if len(row) == 1 else tuple(row)
    return row


def text_key(text: Text) -> Text:
    """Equal for texts that differ only in spaces, invisible characters or how accents are stored."""
    if isinstance(text, tuple):
        return str(text_key(text[0])), str(text_key(text[1]))
    return composed(" ".join(plain_spacing(text).split()))


def tidied(text: Text) -> Text:
    """A pair, ready to be one sentence. "I", acronyms and the first text's names keep capitals."""
    if isinstance(text, str):
        return text
    first, second = text[0].rstrip().rstrip(".!?"), text[1].lstrip()
    word = "".join(takewhile(str.isalpha, second))
    is_name = word == "I" or word[1:] != word[1:].lower() or (len(word) > 3 and f" {word}" in first)
    return first, second if is_name else second[:1].lower() + second[1:]
