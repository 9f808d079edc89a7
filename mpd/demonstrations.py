"""Demonstrations: after a text stands a filled-in training row of each class, drawn from the nearer half."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd import reader
from mpd.brief import Brief
from mpd.encoders.opening import locate_encoder, open_encoder
from mpd.errors import MPDError
from mpd.layout import MIN_ROOM, with_examples
from mpd.reader import Reader
from mpd.settings import Settings
from mpd.task import MASK, sentence_template
from mpd.texts import Text, tidied

POOL = 256  # rows of a class that can be drawn


@dataclass(frozen=True)
class Demonstrations:
    sentences: Reader  # always int8 on the CPU, so that a text's draws are the same anywhere
    texts: list[Text]
    classes: np.ndarray  # [N]
    vectors: np.ndarray  # [N, H], of unit length
    draws: int
    seed: int

    def extend(self, texts: Sequence[Text]) -> list[tuple[str, ...]]:
        """`draws` rows for each text: the text, then a demonstration of each class. Pairs are flattened."""
        return [
            row
            for text, vector in zip(texts, _vectors(self.sentences, texts), strict=True)
            for row in self._rows(text, vector)
        ]

    def _rows(self, text: Text, vector: np.ndarray) -> list[tuple[str, ...]]:
        # Hashes rather than a generator: the draws then depend on nothing but the text, in any release.
        nearest = [
            row for row in np.argsort(-(self.vectors @ vector), kind="stable") if self.texts[row] != text
        ]
        key = hashlib.sha256(json.dumps([self.seed, text]).encode()).hexdigest()
        columns: list[list[Text]] = [[text] * self.draws]
        for index in range(self.classes.max() + 1):
            rows = [row for row in nearest if self.classes[row] == index]
            half = sorted(
                rows[: (len(rows) + 1) // 2], key=lambda row: hashlib.sha256(f"{key}{row}".encode()).digest()
            )
            blank: Text = "" if isinstance(text, str) else ("", "")
            columns.append(
                [self.texts[half[draw % len(half)]] if half else blank for draw in range(self.draws)]
            )
        return [
            tuple(part for shown in row for part in ([shown] if isinstance(shown, str) else shown))
            for row in zip(*columns, strict=True)
        ]


def demonstrate(plain: Reader, brief: Brief, templates: Sequence[str], settings: Settings) -> Reader:
    """The reader with demonstrations, if they are asked for. A pass shows them in its first template."""
    if not settings.demonstrations:
        return plain
    words, encoder = brief.needed_words("Showing demonstrations"), plain.encoder
    if not encoder.spec.masked:
        raise MPDError(f"Demonstrations need a prompt, and {encoder.spec.model} is read here with none.")
    layouts = []
    for layout in plain.layouts:
        filled = [templates[layout.templates[0]].replace(MASK, of_class[0]) for of_class in words]
        layouts.append(
            with_examples(layout, filled, 1 + brief.pairs, encoder.tokenizer, encoder.spec.special)
        )
    if any(layout.span + MIN_ROOM * len(layout.texts) > plain.max_length for layout in layouts):
        raise MPDError(
            f"Demonstrations of {len(words)} classes don't fit in {plain.max_length} tokens. "
            "Leave them out, or raise --max-length."
        )

    location = locate_encoder(settings.demonstration_source, "int8", "cpu")
    sentences = Reader.of(
        open_encoder(location, "cpu", settings.threads),
        location,
        [sentence_template(brief.pairs)],
        True,
        None,
    )
    if sentences.encoder.spec.masked:
        raise MPDError(f"{settings.sentence_model} is not a sentence model, such as all-MiniLM-L6-v2 is.")
    pool = brief.first_shots(POOL)
    texts = list(map(tidied, pool.texts)) if plain.tidy else pool.texts
    classes, vectors = pool.targets.argmax(axis=1), _vectors(sentences, texts)
    if len(set(classes)) < len(words):
        raise MPDError("Demonstrations need rows in both halves of the range. Add some, or leave them out.")
    found = Demonstrations(sentences, texts, classes, vectors, settings.demonstrations, int(settings.seed))
    return replace(plain, layouts=layouts, demonstrations=found)


def _vectors(sentences: Reader, texts: Sequence[Text]) -> np.ndarray:
    pooled = reader.encode([sentences], sentences.prompts(texts)[0])["pooled"]
    return pooled / np.linalg.norm(pooled, axis=1, keepdims=True)
