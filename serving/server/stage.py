"""One stage of a served classifier: it estimates the cost of a request, then scores and explains it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Features
from mpd.encoders.pieces import Piece, to_features
from mpd.inference import explain, reader
from mpd.inference.occlusion import Occlusion, copies_scored
from mpd.inference.scores import Scores
from mpd.prompts.tokens import CHARACTERS_PER_TOKEN
from mpd.serving.contract import characters
from mpd.serving.server.admission import Pace, Ticket
from mpd.serving.server.gatherer import Gatherer
from mpd.serving.server.lane import Lane, is_light
from mpd.serving.server.slices import QUICK, SLICE, joined, runs, take
from mpd.texts import Text

USUAL_CHARACTERS = 4  # to a token, in English; the measured pace corrects a wrong guess
QUICK_SCORES = 256  # texts times classes that a transport head scores in about a millisecond
BATCHED_SLICE = 4 * SLICE  # large enough to fill a GPU's batch

Passes = Sequence[Sequence[Piece]]
Reasons = list[dict[str, Any]]  # what an explanation adds to each text's record; empty if none was asked for


class Stage:
    def __init__(self, trained: Trained, lane: Lane, novelty: bool) -> None:
        """If `novelty` is true, every text's novelty is measured."""
        self.trained, self.lane, self._novelty = trained, lane, novelty
        self._predictor = predictor = trained.predictor
        self.encoders = reader.pass_encoders(predictor.readers)
        first = predictor.readers[0]
        light = all(map(is_light, self.encoders)) and not first.demonstrations
        self._gatherer = Gatherer(replace(predictor, handoff=None), novelty) if light else None
        self._template = max(len(layout.ids) for layout in first.layouts) + 1  # tokens; never 0
        self._readable = first.max_length * predictor.windows  # tokens of a text
        self._tokenising = Pace()  # for each character
        self._encoding = Pace()  # for each token
        self._scoring, self._splitting, self._explaining = Pace(), Pace(), Pace()  # for each text

    def admit(self, texts: Sequence[Text], explained: int, more_seconds: float = 0) -> Ticket:
        """Refuses the texts if they would wait too long. `more_seconds` is the caller's work on them."""
        size = sum(self._sizes(texts))
        if self._gatherer and size <= SLICE * len(texts):
            seconds, turns = self._gatherer.pace.seconds * size, size / SLICE
        else:
            seconds = self._seconds(texts)
            turns = max(size / BATCHED_SLICE, self._tokens(texts) / self.encoders[0].token_budget)
        if explained:
            readings = sum(self._explained_sizes(texts)) / size
            seconds = seconds * readings + (self._splitting.seconds + self._explaining.seconds) * len(texts)
            turns *= readings
        return self.lane.backlog.admit(seconds + more_seconds, math.ceil(turns))

    async def score(
        self, texts: Sequence[Text], explained: int, ticket: Ticket | None = None
    ) -> tuple[Scores, Reasons]:
        """This stage's answers, each with its likeliest `explained` classes explained."""
        limit = SLICE if self._gatherer and not explained else BATCHED_SLICE
        sizes_of = self._explained_sizes if explained else self._sizes
        if (size := sum(sizes_of(texts))) <= limit:
            return await self._score_slice(texts, size, explained)
        distinct = sorted(dict.fromkeys(texts), key=characters)  # so that batches need little padding
        sizes, parts, reasons = sizes_of(distinct), [], []
        for rows in runs(sizes, limit):
            scores, found = await self._score_slice(distinct[rows], sum(sizes[rows]), explained)
            parts.append(scores)
            reasons += found
            if ticket:
                ticket.spend(ticket.seconds * sum(sizes[rows]) / sum(sizes[rows.start :]))
        places = {text: place for place, text in enumerate(distinct)}
        order = [places[text] for text in texts]
        return take(joined(parts), order), [reasons[place] for place in order if reasons]

    async def _score_slice(self, texts: Sequence[Text], size: int, explained: int) -> tuple[Scores, Reasons]:
        if self._gatherer and not explained and size <= SLICE:
            return await self._gatherer.submit(texts, size), []
        predictor, lane, length = self._predictor, self.lane, self._characters(texts)
        quick = length <= QUICK and not predictor.readers[0].demonstrations  # choosing them runs a model
        job = await lane.run(lambda: predictor.prepare(texts), quick, self._tokenising, length)

        passes = await lane.encode(self.encoders, job.prompts)
        self._encoding.record(sum(each.seconds for each in passes), self._tokens(texts))

        pieces = [each.pieces for each in passes]
        on_host = all(encoder.device != "cuda" for encoder in self.encoders)
        quick = on_host and max(len(job), len(job.prompts[0])) * len(predictor.classes) <= QUICK_SCORES
        scores = await lane.run(lambda: self._finish(job, pieces), quick, self._scoring, len(texts))
        return scores, await self._explain(job, pieces, scores, explained) if explained else []

    async def _explain(self, job: Job, passes: Passes, scores: Scores, top_k: int) -> Reasons:
        """The copies with a span left out are scored as any request's texts are, so others get their turn."""

        def split() -> tuple[dict[int, Occlusion], list[Text]]:
            occluded = explain.occlusions(self._predictor, job, scores)
            return occluded, explain.texts_to_rescore(occluded)

        occluded, copies = await self.lane.run(split, False, self._splitting, len(job))
        rescored = (await self.score(copies, 0))[0].probabilities if copies else np.empty(0)

        def describe() -> Reasons:
            features = _features(passes)
            return explain.explanations(self.trained, job, features, scores, occluded, rescored, top_k)

        return await self.lane.run(describe, False, self._explaining, len(job))

    def _finish(self, job: Job, passes: Passes) -> Scores:
        """Run the head. On a GPU it runs there too, and only its scores are copied to the host."""
        if runner := self._predictor.runner:
            return self._predictor.finish(job, *runner.finish(passes, self._novelty))
        return self._predictor.answer(job, _features(passes), self._novelty)

    def _seconds(self, texts: Sequence[Text]) -> float:
        return (
            self._tokenising.seconds * self._characters(texts)
            + self._encoding.seconds * self._tokens(texts)
            + self._scoring.seconds * len(texts)
        )

    def _sizes(self, texts: Sequence[Text]) -> list[int]:
        """What each text adds to a slice. Scoring a class takes about as long as tokenising a character."""
        most, classes = self._readable * CHARACTERS_PER_TOKEN, len(self._predictor.classes)
        return [min(characters(text), most) + classes for text in texts]

    def _explained_sizes(self, texts: Sequence[Text]) -> list[int]:
        """As `_sizes`, with the copies of each text that its explanation scores."""
        readable, sizes = self._readable * USUAL_CHARACTERS, self._sizes(texts)
        return [size * (1 + copies_scored(text, readable)) for text, size in zip(texts, sizes, strict=True)]

    def _characters(self, texts: Sequence[Text]) -> int:
        """The number of characters that the tokenizer gets."""
        return sum(self._sizes(texts)) - len(texts) * len(self._predictor.classes)

    def _tokens(self, texts: Sequence[Text]) -> int:
        """An estimate of the number of tokens, made before tokenising."""
        read = (min(characters(text) // USUAL_CHARACTERS, self._readable) for text in texts)
        return sum(read) + self._template * len(texts)


def _features(passes: Passes) -> Features:
    return reader.join(list(map(to_features, passes)))
