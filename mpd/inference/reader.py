"""From texts to features: an encoder with its layouts, and the job of tokenised texts that it reads."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from mpd.encoders import Encoder, Features
from mpd.errors import MPDError
from mpd.inference.demonstrations import Demonstrations
from mpd.prompts import Prompts
from mpd.prompts.layout import Layout, lay_out
from mpd.prompts.preparation import Preparation
from mpd.prompts.readability import unreadable
from mpd.prompts.texts import Text, tidied
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN, build_prompts, fit_texts, unpadded
from mpd.prompts.words import spellings_of

DEFAULT_LENGTH = 512
MAX_WINDOWS = 256
_MISREAD = "\v\f\x1b\x1c\x1d\x1e"  # all of ASCII that an uncased BERT reads otherwise once it is prepared
_SLACK = 4  # a window, tokenised by itself, may come out a little longer


@dataclass(frozen=True)
class Reader:
    encoder: Encoder
    location: str  # the encoder's folder or URL
    layouts: Sequence[Layout]
    max_length: int
    tidy: bool = False
    preparation: Preparation = field(default_factory=Preparation)
    demonstrations: Demonstrations | None = None
    retriever: "Reader | None" = None  # finds the nearest demonstrations; int8 on the CPU, so alike anywhere

    @classmethod
    def of(
        cls, encoder: Encoder, location: str, templates: Sequence[str], shared: bool, max_length: int | None
    ) -> "Reader":
        spec = encoder.spec
        length = min(max_length or DEFAULT_LENGTH, spec.max_length)
        layouts = lay_out(templates, encoder.tokenizer, spec.special, shared and spec.shares_passes, length)
        return cls(encoder, location, layouts, length, preparation=Preparation.for_templates(templates))

    @property
    def draws(self) -> int:
        return self.demonstrations.draws if self.demonstrations else 1

    @property
    def _prepares_only_odd_texts(self) -> bool:
        """Whether most ASCII texts have the same tokens unprepared. That saves a static student time."""
        spellings, steps = spellings_of(self.encoder.tokenizer), self.preparation
        lowers = spellings is not None and spellings.lowers
        return lowers and not (steps.strip or steps.full_stops[0] or self.retriever)

    def prepared(self, texts: Sequence[Text]) -> list[Text]:
        """The texts as the tokenizer gets them."""
        prepared = map(self.preparation, texts)
        return list(map(tidied, prepared) if self.tidy else prepared)

    def prompts(self, texts: Sequence[Text]) -> tuple[list[Prompts], np.ndarray]:
        """For each pass, `draws` rows for each text; and for each row, whether its text was cut."""
        texts = self._ready(texts)
        rows: Sequence[str | tuple[str, ...]] = texts
        if self.demonstrations and self.retriever:
            rows = self.demonstrations.extend(texts, self.retriever.unit_vectors(texts))
        own = 1 if isinstance(texts[0], str) else 2
        return build_prompts(rows, self.encoder.tokenizer, self.layouts, self.max_length, own)

    def unpadded(self, texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a reader of one pass: its ids, one row after another; the rows' lengths; and which were cut."""
        (slots,), cut = fit_texts(self._ready(texts), self.encoder.tokenizer, self.layouts, self.max_length)
        return *unpadded(self.layouts[0], slots), cut

    def unreadable(self, texts: Sequence[Text], learned: Collection[int] = ()) -> np.ndarray:
        """`[N]`: whether the model can't read each text, once markup and quotes are stripped."""
        if self.preparation.strip:
            texts = [
                text if isinstance(text, str) and text.isascii() else self.preparation(text) for text in texts
            ]
        return unreadable(self.encoder.tokenizer, texts, learned)

    def _ready(self, texts: Sequence[Text]) -> list[Text]:
        """As `prepared`, but for what makes no difference to the tokens."""
        plain = cast(Sequence[str], texts)
        quick = isinstance(texts[0], str) and self._prepares_only_odd_texts
        if not quick or any(map((joined := "".join(plain)).__contains__, _MISREAD)):
            return self.prepared(texts)
        if joined.isascii():
            return list(texts)
        return [text if text.isascii() else self.preparation(text) for text in plain]

    def unit_vectors(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N, H]`, from a sentence model."""
        pooled = encode([self], self.prompts(texts)[0])["pooled"]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def windows(self, text: Text, most: int) -> list[Text]:
        """The text in up to `most` even stretches that fit. Of a pair, the longer text is split."""
        parts = [text] if isinstance(text, str) else list(text)
        room = (
            min((self.max_length - layout.span) // layout.texts.count(0) for layout in self.layouts) - _SLACK
        )
        limit = most * room * CHARACTERS_PER_TOKEN
        offsets = [
            self.encoder.tokenizer.encode(part[:limit], add_special_tokens=False).offsets for part in parts
        ]
        longer = max(range(len(parts)), key=lambda index: len(offsets[index]))
        tokens = offsets.pop(longer)
        room = max(1, room - min(sum(map(len, offsets)), room // 2))
        count = max(1, min(most, math.ceil(len(tokens) / room)))
        size = min(room, len(tokens) / count)
        starts = [0, *(tokens[round(size * index)][0] for index in range(1, count))]
        stretches = [parts[longer][start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        if isinstance(text, str):
            return list(stretches)
        return [(text[0], stretch) if longer else (stretch, text[1]) for stretch in stretches]


@dataclass(frozen=True)
class Job:
    """Tokenised texts. The prompts have one row for each distinct text, window or draw."""

    prompts: list[Prompts]  # for each pass of each reader
    rows: np.ndarray  # [N, windows or draws]: each text's rows of the prompts, then -1
    cut: np.ndarray  # [N]
    texts: Sequence[Text]  # as they were given, for the next stage of a cascade

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def lengths(self) -> np.ndarray:
        """Each text's tokens, over all its passes and windows."""
        return np.append(sum(prompts.lengths for prompts in self.prompts), 0)[self.rows].sum(axis=1)

    def take(self, texts: np.ndarray) -> "Job":
        rows = self.rows[texts]
        used = np.unique(rows[rows >= 0])
        renumbered = np.where(rows < 0, -1, np.searchsorted(used, rows))
        taken = [prompts.take(used) for prompts in self.prompts]
        return Job(taken, renumbered, self.cut[texts], [self.texts[index] for index in texts.tolist()])

    def by_text(self, values: np.ndarray) -> np.ndarray:
        """From a value for each row of the prompts to one for each text: the mean over its rows."""
        total = values[self.rows[:, 0]]
        if self.rows.shape[1] == 1:
            return total
        for rows in self.rows.T[1:]:
            total[rows >= 0] += values[rows[rows >= 0]]
        return (total.T / (self.rows >= 0).sum(axis=1).astype(np.float32)).T


def prepare(readers: Sequence[Reader], texts: Sequence[Text], windows: int = 1) -> Job:
    """Tokenise one or more texts. Repeats are tokenised, and later encoded, once."""
    if not 1 <= windows <= MAX_WINDOWS:
        raise MPDError(f"windows is a number from 1 to {MAX_WINDOWS}, not {windows}.")
    distinct: dict[Text, int] = {}
    rows = np.full((len(texts), windows), -1, np.int64)
    if windows == 1:
        rows[:, 0] = [distinct.setdefault(text, len(distinct)) for text in texts]
    else:
        before = readers[0].preparation.for_windows()[0]  # so that HTML and quotes go before the split
        readers = [replace(one, preparation=one.preparation.for_windows()[1]) for one in readers]
        for index, text in enumerate(map(before, texts)):
            found = [
                distinct.setdefault(window, len(distinct)) for window in readers[0].windows(text, windows)
            ]
            rows[index, : len(found)] = found
    if (draws := readers[0].draws) > 1:
        rows = rows * draws + np.arange(draws)
    built = [reader.prompts(list(distinct)) for reader in readers]
    cut = np.zeros(len(distinct) * draws + 1, bool)  # the last is for the rows' -1
    for _, by_reader in built:
        cut[:-1] |= by_reader
    every_pass = [prompts for passes, _ in built for prompts in passes]
    return Job(every_pass, rows, np.logical_or.reduce(cut[rows], axis=1), texts)


def pass_encoders(readers: Sequence[Reader]) -> list[Encoder]:
    """The encoder for each of a job's prompts."""
    return [reader.encoder for reader in readers for _ in reader.layouts]


def join(outputs: Sequence[Features]) -> Features:
    """The features of several passes as one, their templates side by side."""
    if len(outputs) == 1:
        return outputs[0]
    names = dict.fromkeys(name for output in outputs for name in output)
    return {name: np.concatenate([o[name] for o in outputs if name in o], axis=1) for name in names}


def encode(readers: Sequence[Reader], prompts: Sequence[Prompts]) -> Features:
    return join([encoder.encode(rows) for encoder, rows in zip(pass_encoders(readers), prompts, strict=True)])
