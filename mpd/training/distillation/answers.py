"""Finding the classes in an LLM's logged answers, which come with quotes, JSON, chatter and refusals."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.tables.chunks import EXCEL_ERRORS, cell_text
from mpd.tables.logs import ASSISTANT, chat_messages, last_message, message_content
from mpd.tables.nested import parsed
from mpd.tasks.labels import as_classes, find_classes, label_key

FAILED, REFUSED, UNKNOWN = -1, -2, -3  # an empty answer; one that names no class; a label that is no class
MIN_ANSWERS = 3  # that give a label, before it is a class
MAX_LABEL_WORDS, MAX_LABEL = 10, 100
MAX_ANSWER = 20_000  # characters; of a longer answer, the end is read
MAX_DEPTH = 8  # of objects and lists inside an answer
SEVERAL_SHARE = 0.1  # of the answers; if more list several labels, the task has several labels a text

_NAMES = "label|category|class|classification|intent|answer|sentiment|topic|prediction|result|output|verdict"
_NAME_KEY = re.compile(rf"(?:\w*_)?(?:{_NAMES})s?", re.IGNORECASE)
_THOUGHTS = re.compile(r".*</(?:think|thinking|reasoning)>", re.DOTALL | re.IGNORECASE)
_TAGGED = re.compile(rf"<({_NAMES})>([^<]*)</\1>", re.IGNORECASE)
_FENCE = re.compile(r"```(?:\w+\n)?")
# As in "Label: x", "**Answer:** x", "The intent is x", and JSON that was cut off.
_LEAD_IN = re.compile(
    rf"""(?<![\w-])(?:(?:{_NAMES})[*"'_]*\s*[:=]\**|(?:{_NAMES})(?: (?:of|for) \w+ \w+| here)? """
    r"(?:is|would be)\b:?|(?:classif|categori[sz]|label)\w* (?:[\w']+ ){0,3}as\b:?)\s*",
    re.IGNORECASE,
)
_LABEL_END = re.compile(r"""\n|(?<=\w\w\w)[.!]\s|(?<=[*"'`])[.!,}]|,? (?:because|since)\b""")
_REFUSAL = re.compile(
    r"\b(?:sorry|apolog\w+|as an ai|i (?:can.?t|can ?not|won.?t|do not|don.?t|am unable|am not)"
    r"|i.m (?:not|unable)|(?:unable to|can.?t|can ?not|could ?n.?t|could not)(?: be)? "
    r"(?:classif|determin|categori|assist|help)\w*)\b",
    re.IGNORECASE,
)
_FAILURE = re.compile(
    r"\W*(?:error\W.*|\w+error\b.*|rate limit \w+.*|nan|null|<NA>)", re.DOTALL | re.IGNORECASE
)
_CHATTER = re.compile(r"(?:^|\s)(?:i|it|it.s|this|that|is|sure|probably|likely|maybe|or|confidence)(?!\w)")
_NEGATIONS = frozenset(("not", "no", "non", "t", "neither", "nor", "than"))
_WORD = re.compile(r"[^\W_]+[#+]*")


@dataclass(frozen=True)
class Answers:
    classes: list[Any]
    indices: np.ndarray  # [N]: each answer's class, or else FAILED, REFUSED or UNKNOWN


def read_answers(cells: Sequence[Any], classes: Sequence[Any] = ()) -> Answers:
    """The class that each answer gives. Unless `classes` are given, they are the labels that recur."""
    values = list(map(_unpacked, cells))
    if sum(isinstance(value, list) for value in values) > SEVERAL_SHARE * len(values):
        raise MPDError("These answers list several labels for a text. A log must give each text one class.")
    answers = [_answer(value) for value in values]
    distinct = list(dict.fromkeys(answers))
    bare = dict(zip(distinct, _without_lead_ins(list(map(_bare, distinct)), classes), strict=True))
    bare = dict(zip(answers, as_classes([bare[answer] for answer in answers]), strict=True))
    given = list(classes) or _recurring(Counter(bare[answer] for answer in answers))
    if len(given) < 2:
        common = ", ".join(f"{answer!r:.60}" for answer, _ in Counter(answers).most_common(3))
        raise MPDError(
            f"The answers do not hold two classes that each come {MIN_ANSWERS} times. The commonest are: "
            f"{common}. Check --answers, or name the classes with --valid-labels."
        )
    given, names = find_classes(given), dict[str, int]()
    for index, label in enumerate(given):
        names.setdefault(_key(label), index)
    exact, mentions = {cell_text(label): index for index, label in enumerate(given)}, _Mentions(given)

    def index_of(answer: str) -> int:
        label = bare[answer]
        for found in exact.get(answer), exact.get(label), names.get(_key(answer)), names.get(_key(label)):
            if found is not None:
                return found
        if not answer or _FAILURE.fullmatch(answer):
            return FAILED
        if _REFUSAL.search(label):
            return REFUSED
        if _is_label(label) and not _CHATTER.search(label.casefold()) and not mentions.leading(label):
            return UNKNOWN
        named = mentions.of(label) or mentions.of(answer)
        return named.pop() if len(named) == 1 else REFUSED

    indices = {answer: index_of(answer) for answer in distinct}
    # Numbers and booleans keep their type, as they would in a table of labels.
    typed = {cell_text(value): value for value in values if isinstance(value, int | float)}
    if not classes and all(label in typed for label in given):
        order = sorted(range(len(given)), key=lambda index: typed[given[index]])
        given, places = [typed[given[index]] for index in order], np.argsort(order).tolist()
        indices = {answer: index if index < 0 else places[index] for answer, index in indices.items()}
    return Answers(given, np.array([indices[answer] for answer in answers]))


class _Mentions:
    """Finds the classes that a sentence names."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._names = {tuple(_words(cell_text(label))): index for index, label in enumerate(classes)}
        self._lengths = sorted({len(name) for name in self._names if name}, reverse=True)

    def of(self, sentence: str) -> set[int]:
        """The longest name wins where two overlap. A name after "not" does not count."""
        words, found, start = _words(sentence), set(), 0
        while start < len(words):
            spans = (tuple(words[start : start + length]) for length in self._lengths)
            name = next((span for span in spans if span in self._names), ())
            before = [word for word in words[max(start - 2, 0) : start] if word not in ("a", "an", "about")]
            if name and not _NEGATIONS.intersection(before[-1:]):
                found.add(self._names[name])
            start += len(name) or 1
        return found

    def leading(self, label: str) -> bool:
        """Whether it is a class with a remark, as in "billing (90%)" and "billing - they ask for money"."""
        name, *remark = re.split(r"\s[(\[]|\s[-\u2013\u2014]\s|[,:;]\s", label, maxsplit=1)
        return bool(remark) and tuple(_words(name)) in self._names


def _recurring(counts: Counter[str]) -> list[str]:
    """The labels that recur, under their commonest spelling, but not chatter round one of them."""
    spellings: dict[str, str] = {}
    totals = Counter[str]()
    for label, count in counts.most_common():
        if _is_label(label) and not (_REFUSAL.search(label) or _FAILURE.fullmatch(label)):
            totals[spellings.setdefault(_key(label), label)] += count
    labels = [label for label, count in totals.items() if count >= MIN_ANSWERS]
    mentions = _Mentions(labels)

    def is_chatter(label: str) -> bool:
        words = label.split()
        inner = [labels[i] for part in (words[1:], words[:-1]) for i in mentions.of(" ".join(part))]
        remark = _CHATTER.search(label.casefold()) or re.search(r"\s[(\[]", label)
        return bool(remark) and any(totals[other] > totals[label] for other in inner)

    return [label for label in labels if not is_chatter(label)]


def _unpacked(value: Any, depth: int = 0) -> Any:
    """What a cell says, from inside any conversation, API response, JSON object or list of one."""
    if isinstance(value, str):
        text = value[-MAX_ANSWER:]
        text = _FENCE.sub("", text[thoughts.end() if (thoughts := _THOUGHTS.match(text)) else 0 :]).strip()
        value = parsed(value) if len(value) > MAX_ANSWER else parsed(text)
        if isinstance(value, str):
            inner = parsed(text[text.find("{") : text.rfind("}") + 1])
            if not isinstance(inner, dict):
                return text.strip("[]") if re.fullmatch(r"\[[^\[\]]+\]", text) else text
            value = inner
    if depth > MAX_DEPTH:
        return "..."
    if isinstance(value, np.ndarray | tuple):
        value = list(value)
    if chat_messages(value):
        return _unpacked(last_message(value, ASSISTANT), depth + 1)
    if isinstance(value, list) and len(value) < 2:
        return _unpacked(value[0], depth + 1) if value else None
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return _unpacked(value[0], depth + 1)  # choices, or classes with their scores, the best first
    return _unpacked(_field(value), depth + 1) if isinstance(value, dict) else value


def _field(fields: dict[Any, Any]) -> Any:
    """The part of an object that holds the answer."""
    if fields.get("error"):
        return None
    if "role" in fields:
        return message_content(fields)
    for key in "choices", "message", "response", "body":
        if isinstance(fields.get(key), dict | list):
            return fields[key]
    named = sorted((str(key).lower() != "label", str(key)) for key in fields if _NAME_KEY.fullmatch(str(key)))
    if named:
        return fields[named[0][1]]
    short = [value for value in fields.values() if isinstance(value, str) and _is_label(value)]
    if len(fields) == 1 or len(short) == 1:
        return short[0] if short else next(iter(fields.values()))
    return "It is " + ", ".join(map(cell_text, fields.values()))


def _answer(value: Any) -> str:
    if isinstance(value, list):
        return "It is " + " or ".join(map(cell_text, value))
    text = cell_text(value)
    return "" if text in EXCEL_ERRORS else text


def _bare(answer: str) -> str:
    """The part of an answer that would be the label: what follows any lead-in, up to a remark."""
    if tagged := _TAGGED.findall(answer):
        return tagged[-1][1].strip()
    lead_ins = list(_LEAD_IN.finditer(answer))
    explicit = [found for found in lead_ins if found[0].rstrip("* \n").endswith((":", "="))]
    if found := explicit[-1] if explicit else next(iter(lead_ins), None):
        answer = answer[found.end() :]
    label = _LABEL_END.split(re.sub(r"^(?:#+|[->]) ", "", answer.strip()), maxsplit=1)[0].strip()
    return re.sub(r"(?<=\w\w\w)[.!]$", "", label)


def _without_lead_ins(labels: list[str], classes: Sequence[Any]) -> list[str]:
    """Remove this log's own lead-ins, such as "Queue: ": those before several labels that also come alone."""
    parts = [re.split(r":\s|\s[-\u2013\u2014]\s", label, maxsplit=1) for label in labels]
    alone = {_key(label) for label in classes} or {_key(found[0]) for found in parts if len(found) == 1}
    pairs = {(found[0], key) for found in parts if found[1:] and (key := _key(found[1])) in alone}
    counts = Counter(lead_in for lead_in, _ in pairs if _key(lead_in) not in alone)
    return [found[-1] if counts[found[0]] > 1 else label for label, found in zip(labels, parts, strict=True)]


def _is_label(text: str) -> bool:
    return 0 < len(text) <= MAX_LABEL and len(text.split()) <= MAX_LABEL_WORDS and text != "..."


def _key(label: Any) -> str:
    """As `label_key`, but an LLM may also write a space or a hyphen for an underscore, or drop a last "?"."""
    return re.sub(r"(?<=\w)(?:\\?_|-(?=[^\W\d]))(?=\w)", " ", label_key(cell_text(label))).rstrip("?") or "?"


def _words(text: str) -> list[str]:
    return _WORD.findall(text.casefold())
