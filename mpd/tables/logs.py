"""Reading a log of an LLM's answers: a table with a column of answers, or rows of chat messages."""

import heapq
import logging
import os
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from mpd.errors import MPDError
from mpd.records import join_records, refuse_label_field, with_fields
from mpd.tables.chunks import Chunk, cell_text
from mpd.tables.nested import follow, parsed
from mpd.tables.options import TableOptions, plain
from mpd.tables.reading import read_chunks
from mpd.tables.rows import LeftOut
from mpd.tables.sources import find_sources
from mpd.texts import Text, as_python, as_texts, problem

RANDOM_SAMPLE = "random_sample"  # the column in which `mpd serve` marks a fair sample of its traffic
USER, ASSISTANT = ("user", "human"), ("assistant", "gpt", "model", "ai")
_MARKS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
_MIN_MESSAGES = 20  # distinct ones, before what they all share is taken for a prompt
_PROMPT_SHARE = 0.9  # of the messages, which must have the prompt
# A prompt meets the text at a line break, colon, quote, tag or sentence. A merely common word does not.
_BEFORE_TEXT = re.compile(r""".*(?:[\n:">`']|[.?!]\s)|""", re.DOTALL)
_AFTER_TEXT = re.compile(r"""(?:[\n"<`']|\s(?=\S+\s\S+\s\S)).*|$""", re.DOTALL)

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Log:
    """`labels` and `random_sample` have an entry for each text, or else are empty."""

    texts: list[Text]
    answers: list[Any]  # as the LLM gave them
    labels: Sequence[Any] = ()  # the true ones, or None. They only measure, and teach nothing.
    random_sample: Sequence[bool] = ()  # if only some rows are a fair sample of the traffic: which
    text_columns: Sequence[str] = ()  # that were joined into each text, if there were several

    @classmethod
    def of(cls, texts: Iterable[Any], answers: Iterable[Any], labels: Iterable[Any] | None = None) -> "Log":
        """From a program's texts, records or conversations, and the answer to each."""
        rows, fields = with_fields(texts)
        if in_chat := isinstance(rows, list | tuple) and all(map(chat_messages, rows)):
            rows, fields = [last_message(row, USER) for row in rows], ()
        checked = as_texts(join_records(rows, fields))
        answers = _column("answers", answers, len(checked))
        if fields:
            refuse_label_field(rows, answers)
        truth = [] if labels is None else _column("labels", labels, len(checked))
        return cls(without_prompt(checked) if in_chat else checked, answers, truth, text_columns=fields)


class _Row(NamedTuple):
    text: Any
    answer: Any
    label: Any
    in_sample: bool | None
    in_chat: bool


def read_log(
    source: str | os.PathLike[str], answers: str, options: TableOptions, most: int, seed: int
) -> Log:
    """Read a random sample of `most` rows. Rows that are malformed or have no text are left out and counted.

    `answers` is a column or a dotted path. If it holds chat messages, they may give the texts too.
    """
    left_out, name = LeftOut(), os.fspath(source)
    joined = options.text_columns if len(options.text_columns) > 1 else ()
    options = replace(options, accept_joined_text=bool(joined))  # as `mpd serve` logs them

    def good_rows() -> Iterator[_Row]:
        pairs = None
        for file in find_sources(source, options):
            for number, chunk in enumerate(filter(len, read_chunks(file, options))):
                if pairs is None:
                    pairs = bool(options.text2_column) or any(chunk.values("text2", "--text2-column"))
                for index, row in enumerate(_rows(chunk, answers, options, pairs, is_first=number == 0)):
                    if index in chunk.problems or problem(row.text):
                        why = "malformed" if index in chunk.problems else "with no text to read"
                        left_out.add(why, chunk.place(index))
                    else:
                        yield row

    rows = _sampled(good_rows(), most, random.Random(seed))
    cause = f" Left out: {left_out}." if left_out.counts else ""
    if not rows:
        raise MPDError(f"{name} has no rows to use. It needs one for each text that the LLM answered.{cause}")
    log.info("%s", f"Read {len(rows):,} rows of {name}, with the answers in {answers!r}.{cause}")
    texts, given, labels, in_sample, in_chat = map(list, zip(*rows, strict=True))
    # Beside a server's log, an older one that has no marks shows the traffic as it was, and so only teaches.
    in_sample = [] if set(in_sample) == {None} else list(map(bool, in_sample))
    bare = iter(without_prompt(list(compress(texts, in_chat))))
    texts = [next(bare) if is_chat else text for text, is_chat in zip(texts, in_chat, strict=True)]
    return Log(texts, given, labels, in_sample, joined)


def last_message(cell: Any, roles: Sequence[str]) -> Any:
    """Of a list of chat messages, what one of `roles` said last. Returns None if there is no such message."""
    for message in reversed(chat_messages(cell)):
        if str(message.get("role") or message.get("from")).lower() in roles:
            return message_content(message)
    return None


def chat_messages(cell: Any) -> list[dict[str, Any]]:
    """The messages of a conversation or a request, in OpenAI's or ShareGPT's form. Other cells have none."""
    cell = cell.tolist() if isinstance(cell, np.ndarray) else parsed(cell)  # pandas' form of Parquet's lists
    cell = cell.get("messages") if isinstance(cell, dict) else cell
    is_chat = isinstance(cell, list) and all(
        isinstance(m, dict) and m.keys() & {"role", "from"} for m in cell
    )
    return cell if is_chat else []


def message_content(message: dict[str, Any]) -> Any:
    """A message's text, or the arguments of the tool that it calls."""
    content = follow(message, ["tool_calls", "0", "function", "arguments"]) or message.get("content")
    content = message.get("value") if content is None else content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        inputs = [part["input"] for part in content if part.get("input") is not None]  # Parquet adds nulls
        return inputs[0] if inputs else "\n".join(cell_text(part.get("text")) for part in content).strip()
    return message.get("refusal") or content


def without_prompt(messages: list[Any]) -> list[Any]:
    """The user's messages, less the instructions that nearly all of them have before and after the text."""
    distinct = list(dict.fromkeys(messages))
    if len(distinct) < _MIN_MESSAGES:
        return messages
    before = _BEFORE_TEXT.match(_common_start(distinct))
    after = _AFTER_TEXT.search(_common_start([text[::-1] for text in distinct])[::-1])
    assert before and after
    if not (before[0] or after[0]):
        return messages
    log.info(
        "The messages share a prompt, which is left out: %.200r TEXT %.200r. Give the classifier bare texts.",
        *(before[0], after[0]),
    )
    return [text.removeprefix(before[0]).removesuffix(after[0]).strip() or text for text in messages]


def _column(name: str, values: Any, count: int) -> list[Any]:
    if isinstance(values := as_python(values), str | dict) or not isinstance(values, Iterable):
        raise MPDError(f"{name} is a list with an entry for each text, not {values!r:.50}.")
    if len(values := list(map(as_python, values))) != count:
        raise MPDError(f"There are {count:,} texts and {len(values):,} {name}. Give one for each text.")
    return values


def _sampled(rows: Iterable[_Row], most: int, rng: random.Random) -> list[_Row]:
    """Up to `most` random rows of the fair sample and as many others, so that both kinds are kept."""
    heaps: tuple[list[tuple[float, int, _Row]], ...] = [], []
    for index, row in enumerate(rows):
        heap = heaps[bool(row.in_sample)]
        (heapq.heappush if len(heap) < most else heapq.heappushpop)(heap, (rng.random(), index, row))
    return [row for _, _, row in sorted(heaps[0] + heaps[1], key=lambda entry: entry[1])]


def _common_start(texts: list[str]) -> str:
    """The longest start that `_PROMPT_SHARE` of the texts have. In sorted order, those are neighbours."""
    ordered, span = sorted(texts), int(_PROMPT_SHARE * len(texts))
    ends = zip(ordered, ordered[span:], strict=False)
    return max(map(os.path.commonprefix, ends), key=len)


def _rows(chunk: Chunk, column: str, options: TableOptions, pairs: bool, is_first: bool) -> Iterator[_Row]:
    if is_first:
        chunk.require(column, "--answers")
    answers = chunk.values(column, "--answers")
    chats = _conversations(chunk, answers, options, pairs)
    if is_first and not any(chats):
        chunk.require_texts(options, pairs)
    texts = chunk.texts(options, pairs)
    label = options.label_columns[0]
    if is_first and label != "label":
        chunk.require(label, "--label-column")
    labels = [None] * len(chunk) if plain(label) == plain(column) else chunk.values(label, "--label-column")
    marked = RANDOM_SAMPLE if chunk.find(RANDOM_SAMPLE) else RANDOM_SAMPLE.replace("_", " ")
    for index, mark in enumerate(chunk.values(marked, "--answers")):
        in_sample = _MARKS.get(spelt := plain(cell_text(mark)))
        if in_sample is None and spelt and index not in chunk.problems:
            raise MPDError(f"{chunk.place(index)}: {RANDOM_SAMPLE} is true or false, not {mark!r:.50}.")
        text = last_message(chats[index], USER) if chats[index] else texts[index]
        yield _Row(text, answers[index], labels[index], in_sample, bool(chats[index]))


def _conversations(chunk: Chunk, answers: list[Any], options: TableOptions, pairs: bool) -> list[list[Any]]:
    """The chat messages that hold each row's text. A row with a plain text has none."""
    name, *joined = options.text_columns
    if pairs or joined:
        return [[]] * len(chunk)
    cells = chunk.values(name, "--text-column")
    if name != "text":
        return list(map(chat_messages, cells))
    return [
        chat_messages(answer) or chat_messages(messages) if cell is None else chat_messages(cell)
        for cell, answer, messages in zip(
            cells, answers, chunk.values("messages", "--text-column"), strict=True
        )
    ]
