"""`Teacher`: whatever a student can learn to imitate. A trained `Model` is one, through `ModelTeacher`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders import EncoderSpec
from mpd.evaluation.timing import seconds_per_text
from mpd.inference.model import Model
from mpd.prompts.preparation import Preparation
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text

MULTILINGUAL_TOKENS = 100_000  # English models have up to 50,000 tokens, multilingual ones 120,000 or more
LARGE_WORK = 12 * 768**2  # the `token_work` of a base-size model
TIMED_SECONDS = 0.25  # a stage is timed on more and more texts, until they take this long


@dataclass(frozen=True)
class TeacherHints:
    """What a teacher may know beyond its answers. Distillation works with every field at its default."""

    name: str = "unnamed"

    # How a student should read texts.
    preparation: Preparation = field(default_factory=lambda: Preparation(normalise=True))
    max_length: int | None = None
    windows: int = 1
    tidy: bool = False
    scripts: Sequence[int] = ()  # that the teacher learnt to read, although its vocabulary lacks them

    # Which model a student starts from, and with which prompt.
    multilingual: bool = False
    large: bool = False  # larger than a base-size model
    templates: Sequence[str] = ()
    label_words: Sequence[Sequence[str]] = ()  # for each class

    # The teacher as a classifier of one stage. It can end a cascade, and it knows its own training texts.
    model: Model | None = None


class TeacherInfo(Protocol):
    """What a student must know of its teacher, apart from its answers."""

    @property
    def space(self) -> LabelSpace: ...
    @property
    def pairs(self) -> bool: ...
    @property
    def hints(self) -> TeacherHints: ...


class Teacher(Protocol):
    """A subclass inherits empty `hints`."""

    space: LabelSpace
    pairs: bool  # whether each text is a pair
    hints: TeacherHints = TeacherHints()

    def answer(self, texts: Sequence[Text]) -> np.ndarray:
        """Probabilities `[N, C]`. A teacher that gives only labels returns `space.targets(labels)`."""
        ...

    def cost(self, texts: Sequence[Text]) -> float:
        """The seconds that it takes to answer a text like these."""
        ...


class ModelTeacher(Teacher):
    """A classifier, or a cascade's last stage. It teaches with no limits, and no discount for novelty."""

    def __init__(self, model: Model, progress: bool = False) -> None:
        self._stage, self._progress = replace(model.stages[-1], min_margin=None), progress
        self.space, self.pairs = model.space, model.pairs
        self.hints = _hints(replace(model.without_limits(), stages=[self._stage]))

    def answer(self, texts: Sequence[Text]) -> np.ndarray:
        cached = replace(self._stage, embedder=self._stage.embedder.cached(), discounts_novel=False)
        return cached.score(texts, self._progress).probabilities

    def cost(self, texts: Sequence[Text]) -> float:
        return seconds_per_text(self._stage, texts, TIMED_SECONDS)


def labelled_rows(teacher: Teacher) -> Dataset:
    """The teacher's labelled training texts, with its probabilities, which teach more than the labels do."""
    model = teacher.hints.model
    if not (model and (rows := model.first.examples)):
        return Dataset()
    return Dataset(list(rows.texts), probabilities=model.first.head.predict_proba(rows.features))


def token_work(spec: EncoderSpec) -> int:
    """The arithmetic that a model does for each token, up to a constant."""
    return spec.depth * spec.width**2


def _hints(model: Model) -> TeacherHints:
    stage, words = model.first, model.first.head.words
    first, encoders = stage.embedder.first, [reader.encoder for reader in stage.embedder.readers]
    return TeacherHints(
        name=first.encoder.spec.model,
        preparation=first.preparation,
        max_length=first.max_length,
        windows=stage.embedder.windows,
        tidy=first.tidy,
        scripts=stage.learned_scripts.tolist(),
        multilingual=any(encoder.tokenizer.get_vocab_size() > MULTILINGUAL_TOKENS for encoder in encoders),
        large=token_work(first.encoder.spec) > LARGE_WORK,
        templates=list(stage.task.templates),
        label_words=[np.array(words.spellings)[words.classes == c].tolist() for c in np.unique(words.classes)]
        if words
        else (),
        model=model,
    )
