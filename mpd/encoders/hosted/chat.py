"""An OpenAI-compatible chat model as an encoder: a text's vector is the logits of the classes."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders.hosted import consent, messages
from mpd.encoders.hosted.nearest import Index
from mpd.encoders.hosted.paid import HostedEncoder
from mpd.errors import MPDError, UnavailableError
from mpd.manifest import value_hash
from mpd.network.calls import Address
from mpd.network.endpoint import RefusedError
from mpd.texts import Text

MAX_CLASSES = 1000  # the most values that OpenAI allows in a schema's enums
SHOWN, SHOWN_CHARACTERS = 10, 500  # examples in a prompt, and the length of each
MAX_ANSWER_TOKENS = 4096  # it ends a model that loops, and leaves room for one that reasons
_MIN_CHARACTERS = 16  # a text is not shortened below this

# Parts of a request that some models refuse, and the words by which a refusal names each.
_OPTIONAL = {
    "logprobs": "log.?prob",
    "top_logprobs": "log.?prob",
    "temperature": "temperature",
    "max_completion_tokens": "max_(completion_|output_)?tokens",
    "response_format": "response.?format|schema|grammar",
}
_FILTERED = re.compile(r"content.?(filter|management|policy)|usage polic|flagged", re.IGNORECASE)

log = logging.getLogger("mpd")


class HostedChat(HostedEncoder):
    """A text that the model refuses, or answers with no class, gets a vector of zeros.

    The examples are users' texts, so the folder has only their hash, and `show` gives them back.
    """

    architecture = "hosted-chat"
    step = 128

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._names: list[str] = self.settings["classes"]
        self._multi: bool = self.settings["multi"]
        self._examples: list[tuple[Text, list[int]]] = []
        self._index: Index | None = None
        self._options: dict[str, Any] = {
            "temperature": 0,
            "max_completion_tokens": MAX_ANSWER_TOKENS,
            "response_format": messages.response_format(self._names, self._multi),
            **({"logprobs": True, "top_logprobs": 5} if self.settings["logprobs"] else {}),
        }

    @classmethod
    def at(cls, url: str, model: str, rows: Dataset, descriptions: Mapping[Any, str], pairs: bool) -> Self:
        """The classes are those of `rows.space`. It makes no call."""
        address, space = Address.of(url), rows.space
        if len(space.classes) > MAX_CLASSES:
            raise MPDError(f"An LLM takes at most {MAX_CLASSES:,} classes, not {len(space.classes):,}.")
        names, multi = list(map(str, space.classes)), not space.exclusive
        described = {str(label): " ".join(text.split()) for label, text in descriptions.items()}
        if space.none_index is not None:
            described.setdefault(names[space.none_index], "The text fits none of the other classes.")
        if space.grades:
            for rank, grade in enumerate(space.grades, 1):
                described.setdefault(
                    str(grade), f"Grade {rank} of {len(space.grades)}, counted from the lowest."
                )
        settings = {
            "url": address.url,
            "instructions": messages.instructions(names, described, multi, pairs),
            "classes": names,
            "multi": multi,
            # From spread probabilities, grades or a tree might decide on another class than the model did.
            "logprobs": not (multi or space.grades or space.hierarchy),
            "examples": _hash(_examples(rows)),
        }
        encoder = cls.new(model, len(names), settings)
        encoder.connect(url)
        encoder.show(rows)
        if consent.is_named(url):
            consent.remember(address, model)
        return encoder

    @property
    def needs_examples(self) -> bool:
        return self.settings["examples"] is not None

    def show(self, rows: Dataset) -> None:
        """Give it the labelled rows that it was made with."""
        if _hash(examples := _examples(rows)) != self.settings["examples"]:
            raise MPDError(f"These are not the examples that {self.spec.model} was given. Train again.")
        self._examples = examples

    def check(self) -> None:
        super().check()
        if self.needs_examples and not self._examples:
            raise MPDError(
                f"{self.spec.model} is shown labelled rows as examples, and they are missing. They were "
                "saved beside the classifier, in a folder whose name ends in .data: copy that folder too. "
                "A pickle holds no rows, so use save and load."
            )

    def size(self, question: Any) -> int:
        return sum(len(one["content"].encode()) for one in self._messages(question, self._nearest(question)))

    def ask(self, questions: list[Any]) -> Iterator[np.ndarray]:
        yield self._logits(questions[0])[None]

    def _logits(self, text: Text) -> np.ndarray:
        """Hosts state what they take only by refusing, so a refused request is sent again with less."""
        shown = self._nearest(text)
        while True:
            options = self._options
            request = {"model": self.spec.model, "messages": self._messages(text, shown), **options}
            try:
                return self._read(self.endpoint.post("/chat/completions", request))
            except RefusedError as error:
                if _FILTERED.search(error.reason):
                    if not shown:
                        return np.zeros(len(self._names))
                    shown = []  # the filter may have caught an example
                    continue
                if self._drop_options(options, error):
                    continue
                if error.too_long and shown:
                    shown = shown[len(shown) // 2 + 1 :]
                elif error.too_long and (length := max(map(len, _parts(text)))) > _MIN_CHARACTERS:
                    text = _start(text, length * 2 // 3)
                    self.warn_of_length()
                else:  # it may be about this text or about the account, so it is not kept as an answer
                    raise UnavailableError(str(error)) from None

    def _drop_options(self, sent: Mapping[str, Any], error: RefusedError) -> bool:
        """Stop sending the options that the refusal names. Returns whether it named any."""
        suspects = ["max_completion_tokens"] if error.too_long else _OPTIONAL
        named = [one for one in suspects if one in sent and re.search(_OPTIONAL[one], error.reason, re.I)]
        with self._lock:
            if "response_format" in named and "response_format" in self._options:
                log.warning(
                    "%s takes no JSON schema. An answer that is no class gets no label.", self.spec.model
                )
            self._options = {name: value for name, value in self._options.items() if name not in named}
        return bool(named)

    def _read(self, reply: Any) -> np.ndarray:
        try:
            choice = reply["choices"][0]
            rows = messages.chosen(choice["message"].get("content") or "", self._names, self._multi)
        except (LookupError, TypeError, AttributeError):
            raise MPDError(f"{self.url} did not answer with a chat message.") from None
        if rows is None:
            return np.zeros(len(self._names))
        given = choice.get("logprobs") if self.settings["logprobs"] else None
        tokens = given.get("content") if isinstance(given, dict) else None
        return messages.logits(rows, self._names, self._multi, tokens)

    def _nearest(self, text: Text) -> list[int]:
        """The examples to show, the nearest last. A few keep their order, so that hosts can cache them."""
        if len(self._examples) <= SHOWN:
            return list(range(len(self._examples)))
        with self._lock:
            self._index = self._index or Index([text for text, _ in self._examples])
        return self._index.nearest(text, SHOWN)[::-1]

    def _messages(self, text: Text, shown: Sequence[int]) -> list[messages.Message]:
        turns = [{"role": "system", "content": self.settings["instructions"]}]
        for example, classes in map(self._examples.__getitem__, shown):
            names = [self._names[index] for index in classes]
            turns += messages.question(_start(example, SHOWN_CHARACTERS)), messages.answer(names, self._multi)
        return [*turns, messages.question(text)]


def _examples(rows: Dataset) -> list[tuple[Text, list[int]]]:
    """Labels are held as indices, so that they outlast a renaming of the classes."""
    return [(text, np.flatnonzero(row).tolist()) for text, row in zip(rows.texts, rows.targets, strict=True)]


def _hash(examples: list[tuple[Text, list[int]]]) -> str | None:
    return value_hash(examples) if examples else None


def _parts(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _start(text: Text, length: int) -> Text:
    return text[:length] if isinstance(text, str) else (text[0][:length], text[1][:length])
