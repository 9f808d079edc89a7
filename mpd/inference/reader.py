"""`Reader`: one language model with its templates, which turns texts into prompts."""

import hashlib
import json
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import cast

import numpy as np

from mpd.encoders import Encoder
from mpd.encoders.hosted import TextEncoder
from mpd.prompts import Prompts
from mpd.prompts.layout import Layout, build_layouts, sentence_layouts
from mpd.prompts.preparation import Preparation
from mpd.prompts.readability import unreadable
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN, build_prompts, tokenize_slots, unpadded
from mpd.prompts.words import word_cache
from mpd.texts import Text, tidied

DEFAULT_LENGTH = 512
_CONTROL_CHARACTERS = "\v\f\x1b\x1c\x1d\x1e"  # preparing these changes an uncased BERT's tokens
_WINDOW_MARGIN = 4  # tokens; a window may have a few more when it is tokenised by itself


@dataclass(frozen=True)
class Demonstrations:
    """Labelled examples, of which one from each class is appended to a text's prompt.

    Each is sampled from the half of its class's examples that are most similar to the text.
    """

    texts: list[Text]
    classes: np.ndarray  # [N], each text's class index
    vectors: np.ndarray  # [N, H], sentence embeddings of unit length
    draws: int  # samples for each text, whose scores are averaged
    seed: int

    def extend(self, texts: Sequence[Text], vectors: np.ndarray) -> list[tuple[str, ...]]:
        """Return `draws` rows for each text: the text, then an example of each class."""
        return [row for text, vector in zip(texts, vectors, strict=True) for row in self._rows(text, vector)]

    def _rows(self, text: Text, vector: np.ndarray) -> list[tuple[str, ...]]:
        # Shuffled by hash, not by numpy, so that a text gets the same samples in any batch and version.
        nearest = [
            row for row in np.argsort(-(self.vectors @ vector), kind="stable") if self.texts[row] != text
        ]
        key = hashlib.sha256(json.dumps([self.seed, text]).encode()).hexdigest()
        columns: list[list[Text]] = [[text] * self.draws]
        for index in range(self.classes.max() + 1):
            rows = [row for row in nearest if self.classes[row] == index]
            candidates = sorted(
                rows[: (len(rows) + 1) // 2], key=lambda row: hashlib.sha256(f"{key}{row}".encode()).digest()
            )
            blank: Text = "" if isinstance(text, str) else ("", "")
            columns.append(
                [
                    self.texts[candidates[draw % len(candidates)]] if candidates else blank
                    for draw in range(self.draws)
                ]
            )
        return [
            tuple(part for example in row for part in ([example] if isinstance(example, str) else example))
            for row in zip(*columns, strict=True)
        ]


@dataclass(frozen=True)
class Reader:
    """An encoder, with the templates and the preprocessing that turn a text into its input."""

    encoder: Encoder
    location: str  # the encoder's folder or URL
    layouts: Sequence[Layout]
    max_length: int
    tidy: bool = False  # whether `mpd.texts.tidied` is applied
    preparation: Preparation = field(default_factory=Preparation)
    demonstrations: Demonstrations | None = None
    retriever: "Reader | None" = None  # finds similar demonstrations; int8 on the CPU, to be reproducible
    text_prefix: str = ""  # goes before every text; its tokens are in the layout

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        location: str,
        templates: Sequence[str],
        shared: bool,
        max_length: int | None,
        text_prefix: str | None = None,
    ) -> "Reader":
        """`text_prefix` is for a sentence model: a text, one of its prompts by name, or None for its own."""
        spec, tokenizer, prefix = encoder.spec, encoder.tokenizer, ""
        length = min(max_length or DEFAULT_LENGTH, spec.max_length)
        if spec.masked or spec.static:
            layouts = build_layouts(templates, tokenizer, spec.special, shared and spec.shares_passes, length)
        else:
            prefix = spec.text_prefix if text_prefix is None else spec.prompts.get(text_prefix, text_prefix)
            layouts = sentence_layouts(templates[0], prefix, tokenizer, spec.special, length)
        preparation = Preparation.for_templates(templates)
        return cls(encoder, location, layouts, length, preparation=preparation, text_prefix=prefix)

    @property
    def draws(self) -> int:
        """The number of prompts for each text, each with its own sample of demonstrations."""
        return self.demonstrations.draws if self.demonstrations else 1

    @property
    def _can_skip_ascii(self) -> bool:
        """Whether preparing plain ASCII leaves its tokens unchanged. Skipping it speeds up a static model."""
        cache, steps = word_cache(self.encoder.tokenizer), self.preparation
        lowercase = cache is not None and cache.lowercase
        return lowercase and not (steps.strip or steps.full_stops[0] or self.retriever)

    def prepared(self, texts: Sequence[Text]) -> list[Text]:
        """The texts as the tokenizer gets them."""
        prepared = map(self.preparation, texts)
        return list(map(tidied, prepared) if self.tidy else prepared)

    def prompts(self, texts: Sequence[Text]) -> tuple[list[Prompts], np.ndarray]:
        """Return each pass's prompts, with `draws` rows for a text, and whether each row was truncated."""
        texts = self._prepared_where_needed(texts)
        rows: Sequence[str | tuple[str, ...]] = texts
        if self.demonstrations and self.retriever:
            rows = self.demonstrations.extend(texts, self.retriever.unit_vectors(texts))
        own_texts = 1 if isinstance(texts[0], str) else 2
        return build_prompts(rows, self.encoder.tokenizer, self.layouts, self.max_length, own_texts)

    def unpadded(self, texts: Sequence[Text]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For a single pass, return the prompts' concatenated ids, their lengths, and which were cut."""
        (slots,), cut = tokenize_slots(
            self._prepared_where_needed(texts), self.encoder.tokenizer, self.layouts, self.max_length
        )
        return *unpadded(self.layouts[0], slots), cut

    def unreadable(self, texts: Sequence[Text], learned: Collection[int] = ()) -> np.ndarray:
        """`[N]`: whether the model can't read each text, once markup and quotes are stripped."""
        if isinstance(self.encoder, TextEncoder):  # its vocabulary is unknown
            return np.zeros(len(texts), bool)
        if self.preparation.strip:
            texts = [
                text if isinstance(text, str) and text.isascii() else self.preparation(text) for text in texts
            ]
        return unreadable(self.encoder.tokenizer, texts, learned)

    def _prepared_where_needed(self, texts: Sequence[Text]) -> list[Text]:
        """Like `prepared`, but skips the texts whose tokens would not change."""
        plain = cast(Sequence[str], texts)
        skip_ascii = isinstance(texts[0], str) and self._can_skip_ascii
        if not skip_ascii or any(map((joined := "".join(plain)).__contains__, _CONTROL_CHARACTERS)):
            return self.prepared(texts)
        if joined.isascii():
            return list(texts)
        return [text if text.isascii() else self.preparation(text) for text in plain]

    def unit_vectors(self, texts: Sequence[Text]) -> np.ndarray:
        """A sentence model's embeddings `[N, H]`, scaled to unit length."""
        pooled = self.encoder.encode(self.prompts(texts)[0][0])["pooled"]
        return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)

    def windows(self, text: Text, max_windows: int) -> list[Text]:
        """Split a long text into windows of equal length. In a pair, only the longer text is split."""
        parts = [text] if isinstance(text, str) else list(text)
        budget = (
            min((self.max_length - layout.span) // layout.texts.count(0) for layout in self.layouts)
            - _WINDOW_MARGIN
        )
        limit = max_windows * budget * CHARACTERS_PER_TOKEN
        offsets = [
            self.encoder.tokenizer.encode(part[:limit], add_special_tokens=False).offsets for part in parts
        ]
        longer = max(range(len(parts)), key=lambda index: len(offsets[index]))
        tokens = offsets.pop(longer)
        budget = max(1, budget - min(sum(map(len, offsets)), budget // 2))
        count = max(1, min(max_windows, math.ceil(len(tokens) / budget)))
        size = min(budget, len(tokens) / count)
        starts = [0, *(tokens[round(size * index)][0] for index in range(1, count))]
        windows = [parts[longer][start:end] for start, end in zip(starts, [*starts[1:], None], strict=True)]
        if isinstance(text, str):
            return list(windows)
        return [(text[0], window) if longer else (window, text[1]) for window in windows]
