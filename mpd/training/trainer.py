"""`Trainer`: an embedder with its task and embedded rows, from which a stage is fitted."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders import Encoder
from mpd.encoders.hosted import TextEncoder
from mpd.encoders.hosted.function import Precomputed
from mpd.errors import MPDError, require
from mpd.evaluation.strays import pool_strays
from mpd.head import LabelWords
from mpd.inference.embedder import Embedder
from mpd.inference.hosted import LLM
from mpd.inference.lexical import ngrams
from mpd.inference.model import Model
from mpd.inference.novelty import lazy_novelty
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import sentence_template
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.label_words import choose_words, names_as_texts
from mpd.tasks.task import Task
from mpd.texts import Text
from mpd.training.demonstrations import with_demonstrations
from mpd.training.recipes import Fit, FitOptions, auto, lexical
from mpd.training.settings import Settings
from mpd.training.verbalizer import verbalize

POOL_ROWS = 2000  # of a larger pool, a sample of this size is read
MAX_STRAY_FACTOR = 3  # by which a pool raises the odds of the none class
LONG_CHARACTERS, LONG_SHARE = 600, 0.1  # texts are long if this share of them have so many characters

log = logging.getLogger("mpd")


def refuse_llm(stage: Stage) -> None:
    """For work that needs a stage's features of many texts, or fits its head again."""
    if stage.recipe == LLM:
        raise MPDError(
            "This classifier asks an LLM, and has no features or head of its own. To change its rows, run "
            "mpd train again, which takes one call. mpd eval measures it, and mpd distill makes a local one."
        )


@dataclass(frozen=True)
class Trainer:
    embedder: Embedder
    task: Task
    examples: Dataset  # labelled and embedded, with the label space; empty for a zero-shot classifier
    recipe: str = "auto"
    seed: int = 0
    pool: Dataset = field(default_factory=Dataset)  # unlabelled and embedded
    descriptions: Mapping[Any, str] = field(default_factory=dict)

    @classmethod
    def new(cls, encoder: Encoder, location: str, task: Task, rows: Dataset, settings: Settings) -> "Trainer":
        """A trainer for the classes of `rows`, with no rows embedded yet.

        Its task has the templates in the order in which their features will come.
        """
        masked, pairs = encoder.spec.masked, task.pairs
        templates = task.templates if masked else [sentence_template(pairs)]
        reader = Reader.of(
            encoder,
            location,
            templates,
            settings.passes == "shared",
            settings.max_length,
            settings.text_prefix,
        )
        preparation = replace(reader.preparation, strip=tuple(settings.strip))
        reader = replace(reader, preparation=preparation, tidy=task.tidy and masked)
        if settings.demonstrations:
            reader = with_demonstrations(reader, task, rows, settings)
        order = [templates[index] for layout in reader.layouts for index in layout.templates]
        embedder, task = (
            Embedder([reader], pairs, settings.windows),
            replace(task, templates=order if masked else []),
        )
        return cls(embedder, task, Dataset(space=rows.space), settings.recipe, settings.seed)

    @classmethod
    def of(cls, model: Model, stage: Stage | None = None) -> "Trainer":
        """The trainer that made `stage`, by default the model's first."""
        stage = stage or model.first
        refuse_llm(stage)
        if stage.examples is None:
            raise MPDError(
                model.missing_rows
                or "This classifier has no training rows to fit its head on again: it is a student, is "
                "fine-tuned, or was saved without them."
            )
        return cls(
            stage.embedder,
            stage.task,
            stage.examples,
            stage.recipe,
            stage.seed,
            stage.pool,
            stage.descriptions,
        )

    @property
    def space(self) -> LabelSpace:
        return self.examples.space

    def with_rows(self, rows: Dataset, progress: bool = False) -> "Trainer":
        """The same trainer with more labelled rows. Only these are embedded."""
        return replace(self, examples=self.examples.concat(self.embedder.embedded(rows, progress)))

    def joined(self, other: "Trainer") -> "Trainer":
        """The same trainer, with another model's features of the same rows as well."""
        embedder = replace(self.embedder, readers=[*self.embedder.readers, *other.embedder.readers])
        examples = replace(self.examples, features={**self.examples.features, **other.examples.features})
        return replace(self, embedder=embedder, examples=examples)

    @cached_property
    def fitted(self) -> Fit:
        """The recipe's head for these rows."""
        if self.recipe == "auto" or not self.examples:
            return auto.fit(self.examples, self.options())
        require("train", "torch")
        from mpd.training.recipes import paper

        return paper.fit(self.examples, self.options())

    @property
    def can_read_words(self) -> bool:
        """Whether it can have a lexical view."""
        first, pairs = self.embedder.first, self.embedder.pairs
        outside = first.encoder.url or isinstance(first.encoder, TextEncoder)
        return self.recipe == "auto" and not (pairs or first.demonstrations or outside)

    @cached_property
    def stacked(self) -> Fit:
        """`fitted`, with a lexical view if the texts are long and it helps."""
        if not (self.can_read_words and are_long(self.examples.texts) and self.fitted.validation):
            return self.fitted
        return lexical.stack(self.fitted, self.lexical_fit(self.examples), self.examples)

    def lexical_fit(self, rows: Dataset) -> lexical.LexicalFit:
        """The lexical view of these labelled rows, which need no features."""
        first, classes = self.embedder.first, self.space.classes
        names = [None] * len(classes) if self.task.regression else names_as_texts(self.task, classes)
        spelt = [f"{name} {name} {name.title()}" if name else "" for name in names]  # for cased tokenizers
        return lexical.LexicalFit.of(
            rows, list(ngrams(first, rows.texts)), list(ngrams(first, spelt)), self.seed
        )

    def stage(self) -> Stage:
        fit = self.stacked
        stage = Stage(
            self.embedder,
            fit.head,
            lazy_novelty(fit.head, self.examples, self.pool, self.embedder.first),
            discounts_novel=self.recipe == "auto" and self.space.kind == "single" and not self.space.grades,
            lexical=fit.lexical,
            task=self.task,
            recipe=self.recipe,
            seed=self.seed,
            choices=fit.choices,
            descriptions=self.descriptions,
            examples=self.examples,
            pool=self.pool,
            validation=fit.validation,
        )
        return _with_stray_prior(stage)

    def refitted(self, old: Stage) -> Stage:
        """`old`, with this trainer's rows and head."""
        new = self.stage()
        discounts = old.discounts_novel and new.discounts_novel
        return replace(
            new,
            min_margin=old.min_margin,
            discounts_novel=discounts,
            checkpoints=old.checkpoints,
            scratch=old.scratch,
        )

    def options(self) -> FitOptions:
        """Embed the label words, names and descriptions, so that the recipe needs only arrays."""
        task, is_auto = self.task, self.recipe == "auto"
        expand = not task.pairs if task.expand is None else task.expand  # for pairs, "yes" is too near "no"
        if is_auto:
            words = self.label_words([False] if task.expand is False else [False, True])
        else:
            words = self.label_words([expand], as_in_paper=bool(self.examples))
        pool = self.pool.take(slice(POOL_ROWS))
        names = self._embedded_names() if is_auto else []
        return FitOptions(self.seed, words, expand, task.expand is None, task.beta, names, pool)

    def label_words(self, expansions: Sequence[bool], as_in_paper: bool = False) -> dict[bool, LabelWords]:
        """The label words with or without expansion, or nothing if the model or the classes have none."""
        first, pairs = self.embedder.first, self.embedder.pairs
        words = first.encoder.spec.masked and choose_words(self.task, self.space.classes, pairs)
        if not words:
            return {}
        alone = Embedder([first], pairs)
        empty = alone.encode(alone.tokenize([("", "") if pairs else ""]).prompts)["transformed"][0]
        try:
            return {
                expand: verbalize(first.encoder, self.task.templates, words, empty, expand, as_in_paper)
                for expand in expansions
            }
        except MPDError as error:
            if self.task.label_words or not self.examples:
                raise
            log.warning("The class names give no label-word scores. %s", error)
            return {}

    def _embedded_names(self) -> list[Dataset]:
        """The class names, then the descriptions. Neither can stand for a pair, or for a number."""
        if (
            self.embedder.pairs
            or self.task.regression
            or isinstance(self.embedder.first.encoder, Precomputed)
        ):
            return []
        classes, found = self.space.classes, []
        for texts in names_as_texts(self.task, classes), list(map(self.descriptions.get, classes)):
            if known := {label: text for label, text in zip(classes, texts, strict=True) if text}:
                names = Dataset(list(known.values()), list(known), space=self.space)
                found.append(self.embedder.cached().embedded(names))
        return found


def _with_stray_prior(stage: Stage) -> Stage:
    """Raise the none class's prior half-way to the pool's share of strays, as rows seldom have as many."""
    head, none = stage.head, stage.head.space.none_index
    if none is None or not stage.examples or not (strays := pool_strays(stage)):
        return stage
    labelled = np.clip(
        np.average(stage.examples.targets[:, none], weights=stage.examples.row_weights), 0.01, 0.99
    )
    factor = np.sqrt(strays * (1 - labelled) / (labelled * max(1 - strays, 0.01)))
    shift = np.log(np.clip(factor, 1, MAX_STRAY_FACTOR)) * (np.arange(len(head.biases)) == none)
    head, validation = (
        replace(head, biases=(head.biases + head.temperature * shift).astype(np.float32)),
        stage.validation,
    )
    if validation:
        odds = validation.probabilities * np.exp(shift)
        validation = replace(validation, probabilities=odds / odds.sum(axis=1, keepdims=True))
    return replace(stage, head=head, validation=validation)


def are_long(texts: Sequence[Text]) -> bool:
    return sum(len(text) > LONG_CHARACTERS for text in texts) > LONG_SHARE * len(texts)
