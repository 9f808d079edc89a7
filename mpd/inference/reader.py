"""`Reader`: one language model with its templates, which turns texts into prompts."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from mpd.encoders import Encoder
from mpd.inference.demonstrations import Demonstrations
from mpd.prompts import Prompts
from mpd.prompts.layout import Layout, build_layouts
from mpd.prompts.preparation import Preparation
from mpd.prompts.readability import unreadable
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN, build_prompts, fit_texts, unpadded
from mpd.prompts.words import spellings_of
from mpd.texts import Text, tidied

DEFAULT_LENGTH = 512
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
        layouts = build_layouts(
            templates, encoder.tokenizer, spec.special, shared and spec.shares_passes, length
        )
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
        pooled = self.encoder.encode(self.prompts(texts)[0][0])["pooled"]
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
