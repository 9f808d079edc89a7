"""A trained classifier at work: prepare texts, encode them, score them. It needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from mpd.encoders import Features
from mpd.encoders.static import ARCHITECTURE
from mpd.errors import MPDError
from mpd.heads.head import Head
from mpd.inference import reader
from mpd.inference.novelty import Novelty, topic_vectors
from mpd.inference.rarity import Rarity, dampen, flattened
from mpd.inference.reader import Job, Reader
from mpd.inference.scores import Scores, check_refusal, needs_novelty
from mpd.inference.static import ShortCut
from mpd.prompts import Prompts
from mpd.prompts.texts import Text

if TYPE_CHECKING:
    from mpd.inference.device import Runner

BLOCK = 4096  # texts tokenised, and sorted by length, at once
_ROWS = 512  # rows whose features are held at once
_FEW = 32  # below so many texts, a static student's graph is quicker than its short cut


@dataclass(frozen=True)
class Handoff:
    """A cascade's link: a text whose margin is below `margin` is answered by `predictor` instead."""

    margin: float
    predictor: "Predictor"


@dataclass(frozen=True)
class Predictor:
    """Safe from several threads. Texts must have passed `mpd.prompts.texts.problem`.

    With a `handoff` it is the first stage of a cascade. All that is said of a text, its novelty too, then
    comes from the stage that answered it, and only the first stage's `threshold` and `max_novelty` count.
    """

    readers: Sequence[Reader]
    head: Head
    classes: list[Any]
    pairs: bool
    windows: int = 1
    fingerprint: str = ""  # of the folder that it came from
    novelty: Novelty | None = None
    threshold: float | None = None
    max_novelty: float | None = None
    handoff: Handoff | None = None

    @property
    def kind(self) -> str:
        return self.head.kind

    @property
    def stages(self) -> list["Predictor"]:
        """Itself, then the stages to which it hands texts on."""
        return [self, *(self.handoff.predictor.stages if self.handoff else [])]

    @property
    def has_novelty(self) -> bool:
        return all(stage.novelty for stage in self.stages)

    @property
    def learned_scripts(self) -> np.ndarray:
        """The scripts of its training texts, which it reads even if its vocabulary only spells them out."""
        return self.novelty.familiar.scripts if self.novelty else np.zeros(0, np.int64)

    def check(self, threshold: float | None = None, max_novelty: float | None = None) -> bool:
        """Refuse limits that it can't apply, before any text is read. Returns whether they need novelty."""
        check_refusal(self.kind, threshold, max_novelty)
        return self._measures_novelty(needs_novelty(max_novelty))

    def prepare(self, texts: Sequence[Text]) -> Job:
        return reader.prepare(self.readers, texts, self.windows)

    def score(self, texts: Sequence[Text], progress: bool = False, novelty: bool = False) -> Scores:
        """Any number of texts, in their order. Novelty is measured if it is asked for, or has a limit."""
        if len(texts) >= _FEW and (short_cut := self.short_cut(novelty)):
            return self._hand_on(self._as_scores(texts, *short_cut.score(texts), None), texts, progress)
        if 0 < len(texts) <= BLOCK and not progress:
            return self.run(self.prepare(texts), novelty)
        fused, cut = np.empty((len(texts), len(self.classes)), np.float32), np.empty(len(texts), bool)
        novelties = np.empty(len(texts)) if self._measures_novelty(novelty) else None
        excess = np.empty(len(texts))
        for rows, job in in_slices(self.prepare, texts, "Scoring" if progress else None):
            excess[rows] = self._excess_rarity(job)
            (fused[rows], found), cut[rows] = self._read(job, novelties is not None), job.cut
            if novelties is not None:
                novelties[rows] = found
        return self._hand_on(self._scores(texts, fused, novelties, cut, excess), texts, progress)

    def run(self, job: Job, novelty: bool = False) -> Scores:
        """As `score`, for texts that have been prepared."""
        read = self._read(job, self._measures_novelty(novelty))
        scores = self._scores(job.texts, *read, job.cut, self._excess_rarity(job))
        return self._hand_on(scores, job.texts, False)

    def answer(self, job: Job, features: Features, novelty: bool = False) -> Scores:
        """This stage's scores alone, from the features of the job's prompts. See `unsure` for the rest."""
        vectors = topic_vectors(features) if self._measures_novelty(novelty) else None
        return self.finish(job, self.head.fused(features), vectors)

    def margins(self, scores: Scores) -> np.ndarray:
        """`[N]`: what a cascade compares with its threshold for this stage, from this stage's scores.

        It is -1 for a text that is unreadable or has rare tokens, so that every threshold hands it on.
        """
        margins = scores.margin
        for strange in (scores.unreadable, scores.rare):
            if strange is not None:
                margins[strange] = -1
        return margins

    def unsure(self, scores: Scores) -> np.ndarray:
        """The rows of this stage's scores that the next must answer. `Scores.merged` takes its answers in."""
        return np.flatnonzero(self.margins(scores) < self.handoff.margin if self.handoff else [])

    def finish(self, job: Job, fused: np.ndarray, vectors: np.ndarray | None = None) -> Scores:
        """As `answer`, from each row's fused scores and, if novelty is wanted, its `topic_vectors`."""
        return self._scores(job.texts, *self._by_text(job, fused, vectors), job.cut, self._excess_rarity(job))

    def short_cut(self, novelty: bool = False) -> ShortCut | None:
        """A static student's, if it can do all that is asked."""
        return None if self.windows > 1 or self._measures_novelty(novelty) else self._short_cut

    @cached_property
    def _short_cut(self) -> ShortCut | None:
        return ShortCut.of(self.readers, self.head, self._rarity)

    @cached_property
    def _rarity(self) -> Rarity | None:
        return self.novelty.rarity if self.novelty else None

    def _excess_rarity(self, job: Job) -> np.ndarray:
        """`[N]`: as `Rarity.excess`, or 0 for a classifier that is no student."""
        if not self._rarity:
            return np.zeros(len(job))
        return job.by_text(self._rarity.excess(*flattened(job.prompts[0])))

    def _unreadable(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N]`: whether none of its models can read the text."""
        found = self.readers[0].unreadable(texts)
        if len(rows := np.flatnonzero(found)):  # only now, as finding the scripts may fit the novelty
            doubtful, learned = [texts[row] for row in rows.tolist()], self.learned_scripts.tolist()
            found[rows] = np.all([one.unreadable(doubtful, learned) for one in self.readers], axis=0)
        return found

    def _measures_novelty(self, asked: bool) -> bool:
        wanted = asked or needs_novelty(self.max_novelty)
        if wanted and not self.has_novelty:
            raise MPDError(
                "This classifier can't measure novelty, as it keeps nothing of the texts that it was taught "
                "on. Train, tune or distil it again; a zero-shot classifier needs --unlabelled texts."
            )
        return wanted

    def _read(self, job: Job, novelty: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Each text's fused scores and, if asked for, its novelty."""
        if self.runner:
            return self._by_text(job, *self.runner.run(job.prompts, novelty))

        def read(prompts: Sequence[Prompts]) -> tuple[np.ndarray, Any]:
            features = reader.encode(self.readers, prompts)
            return self.head.fused(features), topic_vectors(features) if novelty else None

        if len(job.prompts[0]) <= _ROWS:
            return self._by_text(job, *read(job.prompts))
        order = np.argsort(job.prompts[0].lengths, kind="stable")
        parts = np.split(order, range(_ROWS, len(order), _ROWS))
        results = [read([one_pass.take(rows) for one_pass in job.prompts]) for rows in parts]
        fused, vectors = zip(*results, strict=True)
        back = np.argsort(order)
        return self._by_text(job, np.vstack(fused)[back], np.vstack(vectors)[back] if novelty else None)

    def _by_text(
        self, job: Job, fused: np.ndarray, vectors: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        if not np.isfinite(fused).all():
            raise MPDError(
                "The model gave NaN or infinite scores. Export the classifier with --precision fp32."
            )
        if not self.novelty or vectors is None:
            return job.by_text(fused), None
        tokenizer = self.readers[0].encoder.tokenizer
        return job.by_text(fused), self.novelty(job.by_text(vectors), job.texts, tokenizer)

    def _scores(
        self,
        texts: Sequence[Text],
        fused: np.ndarray,
        novelties: np.ndarray | None,
        cut: np.ndarray,
        excess: np.ndarray,
    ) -> Scores:
        if self._rarity and self.readers[0].encoder.spec.architecture == ARCHITECTURE:
            dampen(fused, excess)
        return self._as_scores(texts, fused, self.head.probabilities(fused), cut, excess > 0, novelties)

    def _as_scores(
        self,
        texts: Sequence[Text],
        fused: np.ndarray,
        probabilities: np.ndarray,
        cut: np.ndarray,
        rare: np.ndarray,
        novelties: np.ndarray | None,
    ) -> Scores:
        stage = np.ones(len(fused), np.int64) if self.handoff else None
        arrays = fused, probabilities, cut, novelties, stage
        scores = Scores(self.classes, self.kind, *arrays, self.threshold, self.max_novelty, rare=rare)
        return scores.without_evidence(self._unreadable(texts))

    def _hand_on(self, scores: Scores, texts: Sequence[Text], progress: bool) -> Scores:
        if not self.handoff or not len(rows := self.unsure(scores)):
            return scores
        unsure = [texts[row] for row in rows.tolist()]
        return scores.merged(rows, self.handoff.predictor.score(unsure, progress, scores.novelty is not None))

    @cached_property
    def runner(self) -> "Runner | None":
        """The head on the GPU, if all this stage's encoders are there."""
        encoders = reader.pass_encoders(self.readers)
        if any(encoder.device != "cuda" for encoder in encoders):
            return None
        from mpd.inference.device import Runner

        return Runner(encoders, self.head)


def in_slices(
    prepare: Callable[[Sequence[Text]], Job], texts: Sequence[Text], title: str | None
) -> Iterator[tuple[np.ndarray, Job]]:
    """Jobs, with the indices of their texts. With a `title`, they are small and drive a progress bar."""
    if title is None:
        yield from _blocks(prepare, texts)
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=len(texts), unit="text", delay=2, leave=False, disable=None) as bar:
        for rows, job in _blocks(prepare, texts):
            for part in np.array_split(np.argsort(-job.lengths, kind="stable"), min(32, -(-len(job) // 32))):
                yield rows[part], job.take(part)
                bar.update(len(part))


def _blocks(
    prepare: Callable[[Sequence[Text]], Job], texts: Sequence[Text]
) -> Iterator[tuple[np.ndarray, Job]]:
    """While the caller runs the model on one block, a thread tokenises the next."""
    with ThreadPoolExecutor(1) as pool:
        ahead = None
        for start in range(0, len(texts), BLOCK):
            job = ahead.result() if ahead else prepare(texts[:BLOCK])
            if following := texts[start + BLOCK : start + 2 * BLOCK]:
                ahead = pool.submit(prepare, following)
            yield start + np.arange(len(job)), job
