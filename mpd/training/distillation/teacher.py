"""`Teacher`: whatever a student can learn to imitate. A trained `Model` is one, through `ModelTeacher`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Protocol

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders import EncoderSpec
from mpd.evaluation.timing import seconds_per_text
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.inference.stage import Stage
from mpd.prompts.preparation import Preparation
from mpd.prompts.readability import training_scripts
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text
from mpd.training.readability import language_of

MULTILINGUAL_TOKENS = 100_000  # English models have up to 50,000 tokens, multilingual ones 120,000 or more
LARGE_WORK = 12 * 768**2  # the `token_work` of a base-size model
TIMED_SECONDS = 0.25  # a stage is timed on more and more texts, until they take this long
SCALE_ROWS, NARROW = 1000, 0.05  # texts that show how much of its scale a regression uses; what is too little
PAID_SECONDS = 1.0  # stands for the cost of a call to a hosted model, which is never timed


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
    """A classifier, or a cascade's last stage. It teaches with no limits."""

    def __init__(self, model: Model, progress: bool = False, texts: Sequence[Text] = ()) -> None:
        """`texts` are like those that its students will read."""
        self._stage, self._progress = replace(model.stages[-1], min_margin=None), progress
        self.space, self.pairs = model.space, model.pairs
        self.hints = _hints(replace(model.without_limits(), stages=[self._stage]))
        if self._stage.hosted and texts:
            multilingual, scripts = language_of(texts) != "en", training_scripts(texts).tolist()
            self.hints = replace(self.hints, multilingual=multilingual, scripts=scripts)

    def answer(self, texts: Sequence[Text]) -> np.ndarray:
        """The features of its own unlabelled rows are at hand, and others may be in the cache."""
        stage, found = self._stage, np.zeros((len(texts), len(self.space.classes)), np.float32)
        discounts = stage.discounts_novel and self.space.none_index is not None  # which is what finds strays
        kept = {} if discounts else {text: row for row, text in enumerate(stage.pool.texts)}
        rows = np.array([kept.get(text, -1) for text in texts], int)
        if (rows >= 0).any():
            found[rows >= 0] = stage.predict_proba(stage.pool.take(rows[rows >= 0]))
        cached = replace(stage, embedder=stage.embedder.cached(), discounts_novel=discounts)
        others = [text for text in texts if text not in kept]
        found[rows < 0] = cached.score(others, self._progress).probabilities
        return found

    def cost(self, texts: Sequence[Text]) -> float:
        return PAID_SECONDS if self._stage.hosted else seconds_per_text(self._stage, texts, TIMED_SECONDS)


class NarrowedTeacher(Teacher):
    """A regression on a narrower scale. Its answers are the same numbers, clipped to the new ends."""

    def __init__(self, teacher: Teacher, low: float, high: float) -> None:
        self._teacher, self.space = teacher, LabelSpace.of("regression", [low, high])
        self.pairs, self.hints = teacher.pairs, teacher.hints

    def answer(self, texts: Sequence[Text]) -> np.ndarray:
        numbers = self._teacher.space.labels(self._teacher.answer(texts))
        return self.space.targets(np.clip(numbers, *self.space.classes).tolist()).clip(0, 1)

    def cost(self, texts: Sequence[Text]) -> float:
        return self._teacher.cost(texts)


def narrowed(teacher: Teacher, texts: Sequence[Text]) -> Teacher:
    """An imported regression uses a sliver of its scale, and a student's errors would grow with the scale."""
    model = teacher.hints.model
    if teacher.space.kind != "regression" or not (texts and model and model.first.examples is None):
        return teacher
    numbers = teacher.space.labels(teacher.answer(texts[:: -(-len(texts) // SCALE_ROWS)]))
    low, high = min(numbers), max(numbers)
    if not 0 < high - low < NARROW * np.ptp(teacher.space.classes):
        return teacher
    return NarrowedTeacher(teacher, low - (high - low) / 2, high + (high - low) / 2)


def paid_stage(teacher: Teacher) -> Stage | None:
    model = teacher.hints.model
    return model.first if model and model.first.hosted else None


def already_answered(teacher: Teacher, texts: list[Text]) -> list[Text]:
    """The texts that a paid teacher can answer with no further call."""
    stage = paid_stage(teacher)
    return list(compress(texts, stage.answered(texts))) if stage else []


def labelled_rows(teacher: Teacher) -> Dataset:
    """The teacher's labelled training texts, with its probabilities, which teach more than the labels do."""
    model = teacher.hints.model
    if not (model and (rows := model.first.examples)):
        return Dataset()
    stage = model.first  # an LLM is shown its rows, and has no features of them
    probabilities = rows.targets.astype(np.float32) if stage.recipe == LLM else stage.predict_proba(rows)
    return Dataset(list(rows.texts), probabilities=probabilities)


def token_work(spec: EncoderSpec) -> int:
    """The arithmetic that a model does for each token, up to a constant."""
    return spec.depth * spec.width**2


def _hints(model: Model) -> TeacherHints:
    stage, words = model.first, model.first.head.words
    first, encoders = stage.embedder.first, [reader.encoder for reader in stage.embedder.readers]
    if stage.hosted:  # it reads bytes, and says nothing of the texts' language or length
        preparation = Preparation(normalise=True, strip=first.preparation.strip)
        return TeacherHints(first.encoder.spec.model, preparation, model=model)
    return TeacherHints(
        name=first.encoder.spec.model,
        preparation=first.preparation,
        max_length=None if stage.lexical else first.max_length,  # a lexical view reads the whole text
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
