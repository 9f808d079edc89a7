"""`Model`: a trained classifier, which is a list of stages with its limits. It needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError, UnavailableError
from mpd.inference.embedder import Tokenized
from mpd.inference.hosted import LLM, NO_ANSWER
from mpd.inference.scores import UNREADABLE, Limits, Scores, check_limits, needs_novelty
from mpd.inference.seen import SeenTexts
from mpd.inference.stage import Stage
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_none_label
from mpd.texts import Text

if TYPE_CHECKING:
    from mpd.encoders.hosted.paid import HostedEncoder

MAX_STAGES = 8


@dataclass(frozen=True)
class Model:
    """What a classifier folder holds. It never changes, and is safe from several threads.

    In a cascade, each stage answers the texts that it is sure of and passes on the rest. Everything that is
    said of a text, including its novelty, comes from the stage that answered it.
    """

    stages: Sequence[Stage]
    limits: Limits = field(default_factory=Limits)
    calibration: Dataset = field(default_factory=Dataset)  # the rows that were given to `calibrate`
    hashes: SeenTexts = field(default_factory=SeenTexts)  # of training texts that it does not hold
    text_columns: Sequence[str] = ()  # the columns that were joined into each text, if there were several
    matrix: bool = False  # whether Python's `predict` answers with a 0/1 matrix, as the labels came
    fingerprint: str = ""  # the hash of the folder that it was loaded from
    missing_rows: str | None = None  # a sentence on why its training rows could not be loaded

    def __post_init__(self) -> None:
        if len(self.stages) > MAX_STAGES:
            raise MPDError(f"A cascade has at most {MAX_STAGES} stages.")
        if any((stage.head.space, stage.embedder.pairs) != (self.space, self.pairs) for stage in self.stages):
            raise MPDError("The stages of a cascade must have the same task, and the same classes in order.")

    def __deepcopy__(self, memo: Any) -> "Model":
        return self

    @property
    def first(self) -> Stage:
        """The first stage, which is the only one unless this is a cascade."""
        return self.stages[0]

    @property
    def is_cascade(self) -> bool:
        return len(self.stages) > 1

    @property
    def hands_on(self) -> bool:
        """Whether even the last stage leaves some texts unanswered, as one that learnt from a log does."""
        return self.stages[-1].min_margin is not None

    @property
    def space(self) -> LabelSpace:
        return self.first.head.space

    @property
    def classes(self) -> list[Any]:
        return self.space.classes

    @property
    def pairs(self) -> bool:
        return self.first.embedder.pairs

    @property
    def has_novelty(self) -> bool:
        return all(stage.novelty for stage in self.stages)

    @property
    def hosted(self) -> list["HostedEncoder"]:
        """The encoders and LLMs whose calls are paid for."""
        return [stage.hosted for stage in self.stages if stage.hosted]

    @property
    def can_fall_back(self) -> bool:
        return any(stage.hosted for stage in self.stages[1:])

    def check_hosted(self) -> None:
        """Raise an error if a hosted stage may not be called, or lacks its examples. It makes no call."""
        for hosted in self.hosted:
            hosted.check()

    def limit_calls(self, max_calls: int | None = None, timeout: float | None = None) -> None:
        """Cap each hosted stage's calls in this process, and the seconds that one may take."""
        for hosted in self.hosted:
            hosted.limit_calls(max_calls, timeout)

    def score(
        self,
        texts: Sequence[Text] | Tokenized,
        progress: bool = False,
        novelty: bool = False,
        fallback: bool = False,
    ) -> Scores:
        """Score any number of texts, which the first stage may have tokenised already.

        Novelty is measured if it is asked for, or if there is a limit on it. `Walk` describes `fallback`.
        """
        novelty = self.needs_novelty(novelty)
        walk = Walk(self, texts.texts if isinstance(texts, Tokenized) else texts, fallback)
        for index, _ in walk:
            if index == 0 and isinstance(texts, Tokenized):
                walk.record(self.first.score_tokenized(texts, novelty))
            else:
                walk.step(progress, novelty)
        return walk.scores

    def check_limits(self, threshold: float | None = None, max_novelty: float | None = None) -> bool:
        """Refuse limits that it can't apply, before any text is read. Returns whether they need novelty."""
        check_limits(self.space, threshold, max_novelty)
        return self.needs_novelty(needs_novelty(max_novelty))

    def needs_novelty(self, asked: bool = False) -> bool:
        """Whether novelty must be measured. It is an error if it must be, and can't."""
        wanted = asked or needs_novelty(self.limits.max_novelty)
        if wanted and not self.has_novelty:
            raise MPDError(
                "This classifier can't measure novelty, as it keeps nothing of the texts that it was trained "
                "on. Train, tune or distil it again; a zero-shot classifier needs --unlabelled texts."
            )
        return wanted

    @property
    def seen(self) -> SeenTexts:
        """The hashes of all its training texts, whether or not it still holds them."""
        seen = self.hashes
        for stage in self.stages:
            seen |= SeenTexts.of(stage.examples.texts if stage.examples else (), stage.pool.texts)
        return seen

    @property
    def kept_texts(self) -> list[Text]:
        """The distinct training texts that it holds, labelled ones first."""
        held = [*(stage.examples for stage in self.stages), *(stage.pool for stage in self.stages)]
        return list(dict.fromkeys(text for rows in held if rows for text in rows.texts))

    def map_stages(self, change: Callable[[Stage], Stage]) -> "Model":
        return replace(self, stages=list(map(change, self.stages)))

    def with_none_label(self, label: Any) -> "Model":
        """The same classifier, which takes rows with this label as fitting no class. None changes nothing."""
        if label is None:
            return self
        if self.space.grades:
            raise MPDError("Grades lie on one scale, so they take no none label.")
        space = self.space.changed(none=as_none_label(label))
        if self.space.none_index not in (None, space.none_index):
            raise MPDError(f"This classifier's none label is {self.space.none!r}, not {label!r}.")
        return self.map_stages(lambda stage: stage.in_space(space))

    def without_rows(self) -> "Model":
        """The same classifier, with the same answers, but none of its users' texts."""
        bare = self.map_stages(
            lambda stage: replace(stage, examples=None, pool=Dataset(), validation=Dataset())
        )
        return replace(bare, calibration=Dataset(), hashes=self.seen)

    def without_limits(self) -> "Model":
        return replace(self, limits=Limits(), calibration=Dataset())


class Walk:
    """Takes texts through a model's stages. The caller scores each stage, in whatever way suits it:

    walk = Walk(model, texts)
    for index, waiting in walk:
        walk.record(model.stages[index].score(waiting))
    walk.scores

    Or `step` does so. With `fallback`, a text that a hosted stage fails to answer then keeps the answer of
    the stage before, and is marked.
    """

    scores: Scores  # of all the texts, each from the latest stage that has read it

    def __init__(self, model: Model, texts: Sequence[Text], fallback: bool = False) -> None:
        self._model, self._texts, self._index, self._fallback = model, texts, 0, fallback
        self.failure: UnavailableError | None = None  # why texts fell back
        self.rows = np.arange(len(texts))  # the indices of the texts that have no final answer yet

    def __iter__(self) -> Iterator[tuple[int, Sequence[Text]]]:
        """Yield each stage's index, with the texts that reach it. Call `record` once for each."""
        yield 0, self._texts
        while len(self.rows):
            yield self._index, self._waiting()

    def step(self, progress: bool = False, novelty: bool = False, ask: bool = True) -> None:
        """Score and record the current stage. Without `ask`, a hosted one gives only its cached answers."""
        stage, texts = self._model.stages[self._index], self._waiting()
        try:
            if not (ask or stage.answered(texts).all()):
                raise UnavailableError(f"{stage.embedder.first.encoder.spec.model} did not answer in time.")
            return self.record(stage.score(texts, progress, novelty))
        except UnavailableError as error:
            if not (self._fallback and self._index):
                raise
            self.failure = error
        self.fall_back(~stage.answered(texts))
        if len(self.rows):
            self.record(stage.score(self._waiting(), novelty=novelty))

    def fall_back(self, which: np.ndarray | slice = slice(None)) -> None:
        """Make the present answers of these waiting texts, or of all, final, and mark them."""
        assert self.scores.fallback is not None
        self.scores.fallback[self.rows[which]] = True
        self.rows = np.delete(self.rows, which)

    def _waiting(self) -> Sequence[Text]:
        return [self._texts[row] for row in self.rows.tolist()] if self._index else self._texts

    def record(self, scores: Scores) -> None:
        """Take in the current stage's scores, and move on to the next stage."""
        model, index = self._model, self._index
        if index == 0:
            stage = np.ones(len(self.rows), np.int64) if model.is_cascade else None
            handed_on = np.zeros(len(self.rows), bool) if model.hands_on else None
            self.scores = scores.changed(limits=model.limits, stage=stage, handed_on=handed_on)
            if model.hosted:
                self.scores = self.scores.changed(
                    fallback=np.zeros(len(self.rows), bool) if model.can_fall_back else None,
                    reason=NO_ANSWER if model.stages[-1].recipe == LLM else UNREADABLE,
                )
        else:
            self.scores = self.scores.updated(
                self.rows, replace(scores, stage=np.full(len(self.rows), index + 1))
            )
        self._index += 1
        is_last = self._index == len(model.stages)
        if is_last and self.scores.handed_on is not None:
            self.scores.handed_on[self.rows[model.stages[index].unsure(scores)]] = True
        self.rows = self.rows[:0] if is_last else self.rows[model.stages[index].unsure(scores)]
