"""One stage of a served classifier: it estimates a request's cost, then scores and explains its texts.

A large request is scored in slices. Between them, other requests run, and it can be cancelled.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from mpd.dataset import Features
from mpd.encoders.pieces import Piece, to_features
from mpd.errors import MPDError, UnavailableError
from mpd.inference import explain
from mpd.inference.embedder import Tokenized, join_passes
from mpd.inference.lexical import MAX_CHARACTERS as LEXICAL_CHARACTERS
from mpd.inference.occlusion import Occlusion, copies_scored
from mpd.inference.scores import Limits, Scores
from mpd.inference.stage import Stage
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN
from mpd.serving.contract import characters, is_static
from mpd.serving.server.admission import CostEstimate, Reservation
from mpd.serving.server.batcher import TURN_SIZE, InlineBatcher
from mpd.serving.server.workers import INLINE_SIZE, WorkerPool
from mpd.tasks.label_space import ClassThresholds
from mpd.texts import Text

TYPICAL_CHARACTERS = 4  # per token, in English; the measured costs correct for other texts
INLINE_SCORES = 256  # texts times classes that a transport head scores in about a millisecond
BATCHED_TURN_SIZE = 4 * TURN_SIZE  # large enough to fill a GPU's batch

Passes = Sequence[Sequence[Piece]]
Explanations = list[dict[str, Any]]  # extra fields for each text's record; empty unless requested


class ServedStage:
    """Runs a `Stage` one step at a time on a worker pool. With `novelty`, it measures that of every text."""

    def __init__(
        self, stage: Stage, workers: WorkerPool, novelty: bool, thresholds: ClassThresholds = ()
    ) -> None:
        self._explained_limits = Limits(class_thresholds=thresholds)  # they decide which class is explained
        self._stage, self.workers, self._novelty = stage, workers, novelty
        self.encoders, first = stage.embedder.pass_encoders, stage.embedder.first
        static = all(map(is_static, self.encoders)) and not first.demonstrations
        self._inline_batcher = InlineBatcher(stage, novelty) if static else None
        self._classes = len(stage.head.space.classes)
        self._template_tokens = max(len(layout.ids) for layout in first.layouts) + 1  # never 0
        self._max_tokens = first.max_length * stage.embedder.windows  # that are read of a text
        self._max_characters = (
            LEXICAL_CHARACTERS if stage.lexical else self._max_tokens * CHARACTERS_PER_TOKEN
        )
        self._tokenising = CostEstimate()  # per character
        self._encoding = CostEstimate()  # per token
        self._scoring = CostEstimate()  # per text, like the next three
        self._asking = CostEstimate()
        self._occluding = CostEstimate()
        self._explaining = CostEstimate()

    def admit(self, texts: Sequence[Text], explained_classes: int, extra_seconds: float = 0) -> Reservation:
        """Reserve the time that the texts will take, plus the caller's `extra_seconds`, or raise a 429."""
        size = sum(self._costs(texts))
        if self._inline_batcher and size <= TURN_SIZE * len(texts):
            seconds, turns = self._inline_batcher.cost.seconds * size, size / TURN_SIZE
        else:
            seconds = self._seconds(texts)
            turns = max(size / BATCHED_TURN_SIZE, self._tokens(texts) / self.encoders[0].token_budget)
        if explained_classes:
            factor = sum(self._explained_costs(texts)) / size
            seconds = seconds * factor + (self._occluding.seconds + self._explaining.seconds) * len(texts)
            turns *= factor
        return self.workers.backlog.admit(seconds + extra_seconds, math.ceil(turns))

    async def score(
        self, texts: Sequence[Text], explained_classes: int, reservation: Reservation | None = None
    ) -> tuple[Scores, Explanations]:
        """Score the texts at this stage, and explain each one's likeliest `explained_classes` classes."""
        limit = TURN_SIZE if self._inline_batcher and not explained_classes else BATCHED_TURN_SIZE
        sizes_of = self._explained_costs if explained_classes else self._costs
        if (size := sum(sizes_of(texts))) <= limit:
            return await self._score_slice(texts, size, explained_classes)
        distinct = sorted(dict.fromkeys(texts), key=characters)  # so that batches need little padding
        sizes, parts, explanations = sizes_of(distinct), [], []
        for rows in _slices(sizes, limit):
            scores, found = await self._score_slice(distinct[rows], sum(sizes[rows]), explained_classes)
            parts.append(scores)
            explanations += found
            if reservation:
                reservation.release(reservation.seconds * sum(sizes[rows]) / sum(sizes[rows.start :]))
        places = {text: place for place, text in enumerate(distinct)}
        order = [places[text] for text in texts]
        return Scores.concat(parts).take(order), [explanations[place] for place in order if explanations]

    async def ask(self, texts: Sequence[Text], timeout: float) -> tuple[np.ndarray, Scores, MPDError | None]:
        """Call a hosted stage. Returns which texts it answered in time, their scores, and why not the others.

        A call that is under way goes on after the timeout, or a disconnect, and its answer is cached.
        """
        stage, workers = self._stage, self.workers
        submitted = await workers.run(lambda: stage.submit(texts, timeout), False, self._asking, len(texts))
        calls = [asyncio.wrap_future(call) for call in set(submitted)]
        try:
            await asyncio.wait(calls, timeout=timeout)
        finally:
            errors = [call.exception() for call in calls if not call.cancel()]
        failure: MPDError = UnavailableError(f"{self.encoders[0].spec.model} took over {timeout:g} s.")
        for error in filter(None, errors):
            if not isinstance(error, MPDError):
                raise error
            if isinstance(failure, UnavailableError):  # a lasting error, such as a wrong key, comes first
                failure = error

        def from_cache() -> tuple[np.ndarray, Scores]:
            answered = stage.answered(texts)
            return answered, stage.score(list(compress(texts, answered)), novelty=self._novelty)

        answered, scores = await workers.run(from_cache, False, self._scoring, len(texts))
        return answered, scores, None if answered.all() else failure

    async def _score_slice(
        self, texts: Sequence[Text], size: int, explained_classes: int
    ) -> tuple[Scores, Explanations]:
        if self._inline_batcher and not explained_classes and size <= TURN_SIZE:
            return await self._inline_batcher.submit(texts, size), []
        embedder, workers, length = self._stage.embedder, self.workers, self._characters(texts)
        inline = length <= INLINE_SIZE and not embedder.first.demonstrations  # choosing them runs a model
        tokenized = await workers.run(lambda: embedder.tokenize(texts), inline, self._tokenising, length)

        passes = await workers.encode(self.encoders, tokenized.prompts)
        self._encoding.record(sum(each.seconds for each in passes), self._tokens(texts))

        pieces = [each.pieces for each in passes]
        on_host = all(encoder.device != "cuda" for encoder in self.encoders)
        inline = on_host and max(len(tokenized), len(tokenized.prompts[0])) * self._classes <= INLINE_SCORES
        inline &= not self._stage.lexical or length <= INLINE_SIZE  # that view tokenises the texts again
        scores = await workers.run(
            lambda: self._run_head(tokenized, pieces), inline, self._scoring, len(texts)
        )
        if not explained_classes:
            return scores, []
        return scores, await self._explain(tokenized, pieces, scores, explained_classes)

    async def _explain(
        self, tokenized: Tokenized, passes: Passes, scores: Scores, top_k: int
    ) -> Explanations:
        """Explain by occlusion. The occluded copies are batched like any texts, so they starve no request."""
        scores = scores.changed(limits=self._explained_limits)

        def occlude() -> tuple[dict[int, Occlusion], list[Text]]:
            occluded = explain.occlusions(self._stage, tokenized, scores)
            return occluded, explain.texts_to_rescore(occluded)

        occluded, copies = await self.workers.run(occlude, False, self._occluding, len(tokenized))
        rescored = (await self.score(copies, 0))[0].probabilities if copies else np.empty(0)

        def describe() -> Explanations:
            features = _features(passes)
            return explain.explanations(self._stage, tokenized, features, scores, occluded, rescored, top_k)

        return await self.workers.run(describe, False, self._explaining, len(tokenized))

    def _run_head(self, tokenized: Tokenized, passes: Passes) -> Scores:
        """Run the head. On a GPU it runs there too, and only its scores are copied to the host."""
        if gpu_scorer := self._stage.gpu_scorer:
            outputs = gpu_scorer.finish(passes, self._stage.needs_topic_vectors(self._novelty))
            return self._stage.score_outputs(tokenized, *outputs, self._novelty)
        return self._stage.score_features(tokenized, _features(passes), self._novelty)

    def _seconds(self, texts: Sequence[Text]) -> float:
        """An estimate of the time to score the texts."""
        return (
            self._tokenising.seconds * self._characters(texts)
            + self._encoding.seconds * self._tokens(texts)
            + self._scoring.seconds * len(texts)
        )

    def _costs(self, texts: Sequence[Text]) -> list[int]:
        """Each text's cost, in characters. Scoring a class takes about as long as tokenising a character."""
        most, classes = self._max_characters, self._classes
        return [min(characters(text), most) + classes for text in texts]

    def _explained_costs(self, texts: Sequence[Text]) -> list[int]:
        """Like `_costs`, but including the occluded copies that an explanation scores."""
        readable, sizes = self._max_tokens * TYPICAL_CHARACTERS, self._costs(texts)
        return [size * (1 + copies_scored(text, readable)) for text, size in zip(texts, sizes, strict=True)]

    def _characters(self, texts: Sequence[Text]) -> int:
        """The number of characters that the tokenizer gets."""
        return sum(self._costs(texts)) - len(texts) * self._classes

    def _tokens(self, texts: Sequence[Text]) -> int:
        """An estimate of the number of tokens, made before tokenising."""
        read = (min(characters(text) // TYPICAL_CHARACTERS, self._max_tokens) for text in texts)
        return sum(read) + self._template_tokens * len(texts)


def _features(passes: Passes) -> Features:
    return join_passes(list(map(to_features, passes)))


def _slices(sizes: Sequence[int], limit: int) -> Iterator[slice]:
    """Slices of consecutive items whose sizes add up to at most `limit`. A larger item gets its own."""
    start = used = 0
    for index, size in enumerate(sizes):
        if index > start and used + size > limit:
            yield slice(start, index)
            start, used = index, 0
        used += size
    yield slice(start, len(sizes))
