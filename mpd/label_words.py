"""Label words: their spelling, expansion and calibration, folded into the head's rows."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mpd.encoders import Encoder
from mpd.errors import MPDError
from mpd.head import Words
from mpd.task import MASK, Task, label_key

NEIGHBOURS = 10
MIN_RATIO = 0.2  # below this share of the mean, dividing by an empty text's logit is unsafe

Pieces = list[list[tuple[int, ...]]]  # for each template and word


def name_as_words(label: Any) -> str | None:
    """`card_not_working` and `CardNotWorking` read as "card not working". Numbers and codes give None."""
    if not isinstance(label, str) or re.fullmatch(r"(label|class|c)?[\W\d_]*|[a-z]|true|false", label, re.I):
        return None
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])|[_/|]", " ", label).split()
    return " ".join(word if word.isupper() and len(word) < 4 else word.lower() for word in words)


def choose_words(task: Task, classes: Sequence[Any], usual: Mapping[str, str]) -> list[Sequence[str]] | None:
    """Each class's words: the task's, else its name or what is `usual` for it. None if one has none."""
    given = {label_key(label): words for label, words in task.label_words.items()}
    lacking = [label for label in classes if label_key(label) not in given]
    names = {label: name_as_words(label) for label in lacking}
    unused = set(given) - set(map(label_key, classes))
    if given and (None in names.values() or (lacking and unused)):
        raise MPDError(
            f"The task has no label words for the label {lacking[0]!r}. It has them for: "
            f"{', '.join(task.label_words)}. Rename the labels, or write a task file."
        )
    if None in names.values():
        return None
    if all(str(name).lower() in usual for name in names.values()):
        names = {label: usual[str(name).lower()] for label, name in names.items()}
    return [given.get(label_key(label)) or [str(names[label])] for label in classes]


class Verbalizer:
    """The words of each class, as an encoder's tokens. `empty[P, H]` is the transformed state of no text."""

    def __init__(
        self, encoder: Encoder, templates: Sequence[str], words: Sequence[Sequence[str]], empty: np.ndarray
    ) -> None:
        self.encoder, self.empty = encoder, empty
        self.spellings = [word for words_of_class in words for word in words_of_class]
        self.classes = np.repeat(np.arange(len(words)), list(map(len, words)))
        spaces = [" " * template.partition(MASK)[0][-1:].isspace() for template in templates]
        self.pieces = [[self._tokens(space + word) for word in self.spellings] for space in spaces]
        if clash := self._clash(self.pieces):
            raise MPDError(
                f"The model can't tell the label words {clash} apart. Give one class another word."
            )

    def in_slot(self, expand: bool) -> Words:
        """Every piece of a word as it would stand at the mask, less its score for an empty text."""
        return self._fold(self.pieces, expand, ratio=False)

    def as_in_paper(self, expand: bool) -> Words:
        """First pieces with no leading space, unless that confuses classes, calibrated by a ratio."""
        first = [[self._tokens(word)[:1] for word in self.spellings]] * len(self.pieces)
        return self._fold(self.pieces if self._clash(first) else first, expand, ratio=True)

    def _tokens(self, word: str) -> tuple[int, ...]:
        encoding = self.encoder.tokenizer.encode(word, add_special_tokens=False)
        # SentencePiece gives a lone mark for the start of a word, which says nothing about the word.
        ids = [
            id_ for id_, token in zip(encoding.ids, encoding.tokens, strict=True) if token not in ("▁", "Ġ")
        ]
        if not ids or self.encoder.spec.special.unknown in ids:
            raise MPDError(
                f"{self.encoder.spec.model} can't spell the label word {word.strip()!r}. "
                "Choose another word or model."
            )
        return tuple(ids)

    def _clash(self, pieces: Pieces) -> str | None:
        for words in pieces:
            seen: dict[tuple[int, ...], int] = {}
            for index, ids in enumerate(words):
                other = seen.setdefault(tuple(sorted(ids)), index)
                if self.classes[other] != self.classes[index]:
                    return f"{self.spellings[other]!r} and {self.spellings[index]!r}"
        return None

    def _fold(self, pieces: Pieces, expand: bool, ratio: bool) -> Words:
        mixes = {ids: (np.array(ids), np.full(len(ids), 1 / len(ids))) for words in pieces for ids in words}
        if expand and (whole := [ids for ids in mixes if len(ids) == 1]):
            nearest, cosines = self.encoder.neighbours(np.array(whole)[:, 0], NEIGHBOURS)
            weights = np.exp(cosines) / np.exp(cosines).sum(axis=1, keepdims=True)
            mixes.update(zip(whole, zip(nearest, weights, strict=True), strict=True))

        share = 1 / (len(pieces) * np.bincount(self.classes)[self.classes])
        folded = []
        for words, empty in zip(pieces, self.empty, strict=True):
            sizes = [len(mixes[ids][0]) for ids in words]
            rows, biases = self.encoder.word_rows(np.concatenate([mixes[ids][0] for ids in words]))
            weights = np.concatenate([mixes[ids][1] for ids in words]) * np.repeat(share, sizes)
            blank = rows @ empty + biases
            if ratio and blank.min() > MIN_RATIO * abs(blank.mean()):
                weights *= blank.mean() / blank
            else:
                biases = biases - blank
            terms = np.column_stack([rows, biases]) * weights[:, None]
            folded.append(np.add.reduceat(terms, np.cumsum(sizes) - sizes))
        stacked = np.array(folded, np.float32)
        return Words(stacked[..., :-1].copy(), stacked[..., -1].copy(), self.classes, self.spellings)
