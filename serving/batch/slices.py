"""Run the model on one chunk of rows.

A chunk is sorted by length as a whole, which wastes least on padding. On a large model that is minutes of
work, so it is run in slices of a few seconds, and a checkpoint can be saved after each.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa

from mpd.encoders import Encoder
from mpd.inference.embedder import Tokenized
from mpd.inference.hosted import LLM, NO_ANSWER
from mpd.inference.model import Model
from mpd.inference.scores import UNREADABLE, Scores
from mpd.serving.batch.calls import FallbackScorer
from mpd.serving.batch.request import Request
from mpd.serving.batch.results import added_schema, scores_table, spread
from mpd.serving.contract import is_static
from mpd.static.short_cut import BLOCK
from mpd.texts import Text

SLICE_SECONDS = 3.0
CHARACTERS = 4  # per token: an estimate for texts that have not been tokenised
FIRST_SLICE = 512  # tokens, before the model's speed is known


@dataclass(frozen=True)
class SortedChunk:
    """A chunk's distinct texts, in order of length."""

    texts: list[Text]  # the distinct ones that can be scored
    tokenized: Tokenized | None  # None if a static student's fast path tokenises them itself
    order: np.ndarray  # the indices of those texts, shortest first
    tokens: np.ndarray  # [len(order) + 1]: the cumulative number of tokens in that order, from 0
    rows: np.ndarray  # for each row of the chunk, its text's position in that order, or -1 if it failed
    errors: list[str | None]

    def rows_done(self, scored: int) -> int:
        """Estimate progress in rows after `scored` texts, by their share of the tokens."""
        return int(len(self.rows) * self.tokens[scored] // self.tokens[-1]) if self.texts else len(self.rows)


@dataclass
class ChunkScorer:
    """Scores chunks, and sizes each slice from the speed of the last."""

    model: Model
    request: Request
    schema: pa.Schema
    novelty: bool
    fallback: FallbackScorer | None
    slice_tokens: float = FIRST_SLICE

    @classmethod
    def of(cls, model: Model, request: Request) -> "ChunkScorer":
        """Build a scorer. Raises if the classifier can't apply the request's limits."""
        novelty = request.shows_novelty(model.limits.max_novelty)
        model.check_limits(request.threshold)
        model.needs_novelty(novelty)
        model.check_hosted()
        model.limit_calls(timeout=request.api_timeout)
        fallback = FallbackScorer(model, novelty) if request.fallback and model.can_fall_back else None
        schema = added_schema(model.space, request.prefix, novelty, model.is_cascade, fallback is not None)
        return cls(model, request, schema, novelty, fallback)

    @property
    def encoders(self) -> list[Encoder]:
        return [encoder for stage in self.model.stages for encoder in stage.embedder.pass_encoders]

    @property
    def is_cheap(self) -> bool:
        """Whether scoring a text costs about as little as reading and writing its row."""
        return all(map(is_static, self.encoders))

    def whole(self, texts: list[Any], errors: list[str | None]) -> pa.Table:
        """A chunk's added columns, in one step."""
        rows = np.arange(len(texts))
        if any(errors):
            valid = np.array([error is None for error in errors])
            texts, rows = list(compress(texts, valid)), np.where(valid, valid.cumsum() - 1, -1)
        if not texts:
            return self._spread(self._no_scores, rows, errors)
        step = BLOCK if self.is_cheap else len(texts)  # a static student starts threads for more
        parts = [texts[start : start + step] for start in range(0, len(texts), step)]
        scores = Scores.concat(list(map(self._score, parts)))
        return self._spread(self._table(scores), rows, errors)

    def prepare(self, texts: list[Any], errors: list[str | None]) -> SortedChunk:
        # Drop repeats here, or they would inflate the measured speed that sizes the slices.
        distinct: dict[Any, int] = {}
        pairs = zip(texts, errors, strict=True)
        rows = np.array(
            [-1 if error else distinct.setdefault(text, len(distinct)) for text, error in pairs], int
        )
        if not (texts := list(distinct)):
            return SortedChunk([], None, np.zeros(0, int), np.zeros(1, int), rows, errors)
        if not self.novelty and self.model.first.short_cut:
            joined = map("".join, texts) if self.model.pairs else texts
            tokenized, lengths = None, np.fromiter(map(len, joined), int) // CHARACTERS + 1
        else:
            tokenized = self.model.first.embedder.tokenize(texts)
            lengths = np.maximum(tokenized.lengths, 1)  # word vectors may find no token in a text
        order = np.argsort(lengths, kind="stable")
        tokens = np.concatenate([[0], np.cumsum(lengths[order])])
        return SortedChunk(
            texts, tokenized, order, tokens, np.where(rows < 0, -1, np.argsort(order)[rows]), errors
        )

    def run(self, sorted_chunk: SortedChunk, scores: pa.Table | None = None) -> Iterator[pa.Table]:
        """Yield all scores so far, shortest text first, after each slice. `scores` are known already."""
        scores = scores or self._no_scores
        if len(scores) == len(sorted_chunk.order):
            yield scores
            return
        tokens = sorted_chunk.tokens
        while (start := len(scores)) < len(sorted_chunk.order):
            end = min(
                int(np.searchsorted(tokens, tokens[start] + self.slice_tokens)), len(sorted_chunk.order)
            )
            began = time.perf_counter()
            table = self._scores_of(sorted_chunk, sorted_chunk.order[start:end])
            speed = (tokens[end] - tokens[start]) / (time.perf_counter() - began)
            self.slice_tokens = max(1.0, min(speed * SLICE_SECONDS, 8 * self.slice_tokens))
            scores = pa.concat_tables([scores, table])
            yield scores

    def _scores_of(self, chunk: SortedChunk, texts: np.ndarray) -> pa.Table:
        if chunk.tokenized is None:
            return self._table(self._score([chunk.texts[text] for text in texts.tolist()]))
        if len(texts) == len(chunk.tokenized):  # it is cheaper to sort a whole chunk's scores than its tokens
            return self._table(self._score(chunk.tokenized)).take(texts)
        return self._table(self._score(chunk.tokenized.take(texts)))

    def _score(self, texts: list[Text] | Tokenized) -> Scores:
        if self.fallback:
            return self.fallback.score(texts)
        return self.model.score(texts, novelty=self.novelty).changed(fallback=None)

    def _spread(self, scores: pa.Table, rows: np.ndarray, errors: list[str | None]) -> pa.Table:
        reason = NO_ANSWER if self.model.stages[-1].recipe == LLM else UNREADABLE
        return spread(scores, rows, errors, self.schema, reason)

    @property
    def _no_scores(self) -> pa.Table:
        return self.schema.empty_table().drop_columns(self.schema.names[-1])

    def _table(self, scores: Scores) -> pa.Table:
        return scores_table(scores, self.schema, self.request.threshold, self.request.max_novelty)

    def added(self, sorted_chunk: SortedChunk, scores: pa.Table) -> pa.Table:
        return self._spread(scores, sorted_chunk.rows, sorted_chunk.errors)
