"""Which words decided an answer: each word or span is left out in turn, and the text is scored again."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np

from mpd.inference.stage import Stage
from mpd.texts import Text

# Each span costs one more reading of the text, so a longer text is split into fewer, longer spans.
MIN_SPANS, MAX_SPANS = 8, 32
CHARACTER_BUDGET = 8192  # of all the copies of a text, unless that would give fewer than `MIN_SPANS`
MIN_LOG_ODDS, MIN_SHARE_OF_SCALE = 0.1, 0.01  # smaller effects on a class, or on a number, go unmentioned
MIN_SHARE_OF_STRONGEST = 1 / 3
NAMED_SPANS, NAMED_LABELS, QUOTED_CHARACTERS = 3, 5, 60

_CJK = "\u3040-\u30ff\u3400-\u9fff"  # written without spaces, so each character counts as a word
_WORD = re.compile(rf"(?:[{_CJK}]|[^\s{_CJK}]{{1,40}})\s*")
_CLAUSE_END = re.compile(r"[.!?;:,\u3001\u3002\uff01\uff0c\uff1f]\W*$|\n")


@dataclass(frozen=True)
class Occlusion:
    """The part of a text that the model reads, split into spans."""

    spans: list[list[str]]  # for the text, or for each text of a pair; they keep their trailing spaces
    read: float  # the share of the characters that the model reads

    @classmethod
    def of(cls, stage: Stage, text: Text, cut: bool) -> "Occlusion":
        prepared = stage.embedder.first.preparation.for_windows()[0](text)
        words = [_WORD.findall(part) for part in _parts(prepared)]
        whole = _length(words)
        if cut:  # otherwise, leaving a span out would bring unread words into view
            words = _words_read(stage, words)
        most = _most_spans(_length(words))
        shares = [max(2, most * len(part) // sum(map(len, words))) for part in words]
        return cls(list(map(_grouped, words, shares)), _length(words) / whole)

    @property
    def texts(self) -> list[Text]:
        """What to score: the text with every span, and then without each span in turn."""
        texts = [_joined(self.spans)]
        for part, spans in enumerate(self.spans):
            for index in range(len(spans)):
                rest = [*spans[:index], *spans[index + 1 :]]
                texts.append(_joined([*self.spans[:part], rest, *self.spans[part + 1 :]]))
        return texts

    def explain(self, stage: Stage, explained: Sequence[int], rescored: np.ndarray) -> dict[str, Any]:
        """The `spans` and `why` of an explanation.

        `explained` are the indices of the classes to explain, and `rescored` the probabilities of `texts`.
        """
        spans = [(part, span) for part, own in enumerate(self.spans) for span in own]
        quotes = [_quoted(span) for _, span in spans]
        if stage.head.space.kind == "regression":
            values, labels = (rescored * stage.head.space.classes).sum(axis=1, keepdims=True), [None]
            weights = values[0] - values[1:]
            floor = MIN_SHARE_OF_SCALE * abs(stage.head.space.classes[1] - stage.head.space.classes[0])
            why = _number_sentences(quotes, weights[:, 0], floor)
        else:
            values = _log_odds(rescored, explained, stage.head.space.kind)
            weights, labels = values[0] - values[1:], [stage.head.space.classes[index] for index in explained]
            why = [
                sentence
                for label, column in islice(zip(labels, weights.T, strict=True), NAMED_LABELS)
                for sentence in _class_sentences(quotes, column, label)
            ]
        strongest = np.abs(weights).argmax(axis=1).tolist()
        return {
            "why": why or ["No one part of the text decided it: leaving any out changes little."],
            "spans": [
                {"text": span, "part": part, "label": labels[column], "weight": float(row[column])}
                for (part, span), row, column in zip(spans, weights, strongest, strict=True)
            ],
        }


def copies_scored(text: Text, readable: int) -> int:
    """About how many copies of a text are scored, if the model reads `readable` characters. It is quick."""
    parts = [part[:readable] for part in _parts(text)]
    words = sum(1 for part in parts for _ in islice(_WORD.finditer(part), MAX_SPANS))
    return 1 + min(words, _most_spans(sum(map(len, parts))))


def _quoted(span: str) -> str:
    """In quotation marks, on one line, and shortened if it is long."""
    span = " ".join(span.split())
    span = span.strip(".,;:!?") or span
    if len(span) > QUOTED_CHARACTERS:
        span = span[:QUOTED_CHARACTERS].rsplit(" ", 1)[0] + "…"
    return f"“{span}”"


def _parts(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _length(parts: list[list[str]]) -> int:
    return sum(len(word) for part in parts for word in part)


def _joined(parts: list[list[str]]) -> Text:
    texts = ["".join(part).strip() or "." for part in parts]  # an empty text can't be scored
    return texts[0] if len(texts) == 1 else (texts[0], texts[1])


def _most_spans(characters: int) -> int:
    return max(MIN_SPANS, min(MAX_SPANS, CHARACTER_BUDGET // max(characters, 1)))


def _words_read(stage: Stage, words: list[list[str]]) -> list[list[str]]:
    """The most words that fit. Bisection on the stage's own cut covers pairs, windows and every model."""

    def first(count: int) -> list[list[str]]:
        return [part[:count] for part in words]

    counts = range(1, max(map(len, words)) + 1)
    fitting = bisect_left(
        counts, True, key=lambda count: stage.cut(stage.embedder.tokenize([_joined(first(count))]))[0]
    )
    return first(max(fitting, 1))


def _grouped(words: list[str], most: int) -> list[str]:
    """At most `most` spans of about equal length, which end with a sentence or clause where one is near."""
    if len(words) <= most:
        return words
    step, edges = len(words) / most, {0, len(words)}
    for even in (round(step * index) for index in range(1, most)):
        near = range(even - int(step / 2), even + int(step / 2) + 1)
        ends = [edge for edge in near if _CLAUSE_END.search(words[edge - 1])]
        edges.add(min((abs(edge - even), edge) for edge in ends or [even])[1])
    return ["".join(words[start:end]) for start, end in pairwise(sorted(edges))]


def _log_odds(probabilities: np.ndarray, classes: Sequence[int], kind: str) -> np.ndarray:
    """`[N, len(classes)]`. Unlike a probability, they still move when the answer is nearly certain."""
    own = probabilities[:, classes].astype(np.float64)
    if kind == "multi":
        rest = np.maximum(1 - own, np.finfo(np.float32).epsneg)
    else:
        rest = np.delete(probabilities, classes, axis=1).sum(axis=1, keepdims=True, dtype=np.float64)
    tiny = np.finfo(np.float32).tiny
    return np.log(np.maximum(own, tiny) / np.maximum(rest, tiny))


def _class_sentences(quotes: list[str], weights: np.ndarray, label: Any) -> list[str]:
    towards = _strongest(quotes, weights, MIN_LOG_ODDS)
    away = _strongest(quotes, -weights, max(MIN_LOG_ODDS, MIN_SHARE_OF_STRONGEST * weights.max()))
    return [
        *([f"The words that point most to “{label}”: {towards}."] if towards else []),
        *([f"The words that point away from “{label}”: {away}."] if away else []),
    ]


def _number_sentences(quotes: list[str], weights: np.ndarray, floor: float) -> list[str]:
    found = {verb: _strongest(quotes, sign * weights, floor) for verb, sign in (("raise", 1), ("lower", -1))}
    return [f"The words that {verb} the number most: {words}." for verb, words in found.items() if words]


def _strongest(quotes: list[str], weights: np.ndarray, floor: float) -> str:
    """The spans with the largest positive weights, as a list in words. Empty if none stands out."""
    least = max(floor, MIN_SHARE_OF_STRONGEST * weights.max())
    ranked = [quotes[index] for index in np.argsort(-weights, kind="stable") if weights[index] >= least]
    return ", ".join(list(dict.fromkeys(ranked))[:NAMED_SPANS])
