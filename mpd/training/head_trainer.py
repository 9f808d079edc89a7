"""Everything that a head is made from, and the recipe that makes it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mpd.errors import MPDError, require
from mpd.inference import reader
from mpd.inference.predictor import Predictor
from mpd.inference.reader import Reader
from mpd.inference.trained import EncodedRows, Trained, novelty_of
from mpd.prompts.texts import Text
from mpd.tasks.defaults import usual_words
from mpd.tasks.label_words import choose_words, names_as_texts
from mpd.tasks.labels import label_kind, targets_of
from mpd.tasks.task import Task
from mpd.training.features import read_features, with_feature_cache
from mpd.training.recipes import Fit, FitData, NameRows, auto, stack, take
from mpd.training.verbalizer import Verbalizer

POOL_ROWS = 2000  # of a larger pool, a sample of this size is read
NO_ROWS = EncodedRows([], None, {})

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class HeadTrainer:
    readers: Sequence[Reader]
    task: Task
    examples: EncodedRows
    classes: list[Any]
    pairs: bool
    windows: int
    recipe: str
    seed: int
    pool: EncodedRows | None = None
    descriptions: Mapping[Any, str] = field(default_factory=dict)

    @classmethod
    def of(cls, trained: Trained) -> "HeadTrainer":
        if trained.examples is None:
            cause = trained.missing_rows or "It is a student, is fine-tuned, or was saved without them."
            raise MPDError(f"This classifier has no training rows to fit its head on again. {cause}")
        p, examples, pool = trained.predictor, trained.examples, trained.pool
        if examples.texts and examples.labels is None:  # where format 1 kept a zero-shot classifier's pool
            examples, pool = NO_ROWS, examples
        settings = p.pairs, p.windows, trained.recipe, trained.seed
        return cls(p.readers, trained.task, examples, p.classes, *settings, pool, trained.descriptions)

    def fit(self) -> Fit:
        labels = self.examples.labels or []
        data = FitData(
            self.examples.features if labels else {},
            targets_of(labels, self.classes, self.task.regression),
            "regression" if self.task.regression else label_kind(labels),
            self.verbalizer(),
            self.task,
            self.seed,
            pool=take(self.pool.features, slice(POOL_ROWS)) if self.pool else {},
        )
        if self.recipe == "auto":
            return auto.fit(replace(data, names=self._name_rows()))
        if not labels:
            return auto.fit(data)
        require("train", "torch")
        from mpd.training.recipes import paper

        return paper.fit(data)

    def verbalizer(self) -> Verbalizer | None:
        first = self.readers[0]
        words = first.encoder.spec.masked and choose_words(self.task, self.classes, usual_words(self.pairs))
        if not words:
            return None
        blank = reader.prepare([first], [("", "") if self.pairs else ""])
        empty = reader.encode([first], blank.prompts)["transformed"][0]
        try:
            return Verbalizer(first.encoder, self.task.templates, words, empty)
        except MPDError as error:
            if self.task.label_words or self.examples.labels is None:
                raise
            log.warning("The class names give no label-word scores. %s", error)
            return None

    def with_rows(self, texts: list[Text], labels: list[Any], progress: bool) -> "HeadTrainer":
        """The same trainer with more labelled rows. Only these are encoded."""
        if not texts:
            return self
        old, new = self.examples, read_features(self.readers, texts, self.windows, progress)
        rows = EncodedRows([*old.texts, *texts], [*(old.labels or []), *labels], stack([old.features, new]))
        return replace(self, examples=rows)

    def joined(self, other: "HeadTrainer") -> "HeadTrainer":
        """With a sentence model's view of the same rows as well."""
        examples = replace(self.examples, features={**self.examples.features, **other.examples.features})
        return replace(self, readers=[*self.readers, *other.readers], examples=examples)

    def trained(self, fit: Fit) -> Trained:
        novelty = novelty_of(fit.head, self.classes, self.examples, self.pool)
        predictor = Predictor(self.readers, fit.head, self.classes, self.pairs, self.windows, novelty=novelty)
        made = self.task, self.recipe, self.seed, self.examples, fit.choices
        return Trained(predictor, *made, pool=self.pool, descriptions=self.descriptions)

    def refit(self, old: Trained) -> Trained:
        """`old` with a new head."""
        new = self.trained(self.fit())
        return replace(new, checkpoints=old.checkpoints, matrix=old.matrix, scratch=old.scratch)

    def _name_rows(self) -> list[NameRows]:
        """Names, then descriptions. Neither is a pair, nor an example of a number."""
        if self.pairs or self.task.regression:
            return []
        found = []
        for texts in names_as_texts(self.task, self.classes), list(map(self.descriptions.get, self.classes)):
            if known := [text for text in texts if text]:
                features = read_features(with_feature_cache(self.readers), known, self.windows, False)
                found.append(NameRows(features, np.flatnonzero(list(map(bool, texts)))))
        return found
