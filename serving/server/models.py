"""What is served: a classifier, which may be a cascade of several stages, or an encoder alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.encoders.pieces import to_features
from mpd.encoders.stored import StoredEncoder
from mpd.errors import MPDError
from mpd.inference.reader import Reader
from mpd.inference.scores import Scores, needs_novelty
from mpd.prompts import Prompts
from mpd.serving.contract import Asked, warm_up_texts
from mpd.serving.server.admission import Pace, Ticket
from mpd.serving.server.drift import Drift
from mpd.serving.server.lane import Lanes, offload
from mpd.serving.server.stage import Reasons, Stage
from mpd.texts import Text


@dataclass(frozen=True)
class Loading:
    device: str = "auto"
    threads: int | None = None
    show_examples: bool = False  # whether explanations may quote the training rows


class Classifier:
    def __init__(self, name: str, trained: Trained, lanes: Lanes) -> None:
        predictor = trained.predictor
        self.name, self.trained, self.fingerprint = name, trained, predictor.fingerprint
        # Novelty is measured for every text, since /metrics shows it.
        self._stages = [
            Stage(
                stage,
                lanes.find(stage.predictor.readers[0].encoder, len(stage.stages) - 1),
                predictor.has_novelty,
            )
            for stage in trained.stages
        ]
        self.encoders = [encoder for stage in self._stages for encoder in stage.encoders]
        self.lane = self._stages[0].lane  # in which its replies are written
        self.drift = Drift(predictor)

    def admit(self, texts: Sequence[Text], reply_seconds: float, explained: int = 0) -> Ticket:
        """Admit texts to the first stage only, so that an overloaded later stage blocks no easy text."""
        return self._stages[0].admit(texts, explained, reply_seconds)

    async def classify(
        self, texts: Sequence[Text], asked: Asked, ticket: Ticket, explained: int = 0
    ) -> tuple[Scores, Reasons]:
        scores, reasons = await _through(self._stages, texts, explained, ticket)
        self.drift.add(scores, asked)
        if asked.novelty or needs_novelty(scores.max_novelty):
            return scores, reasons
        return replace(scores, novelty=None), reasons

    async def warm_up(self) -> None:
        """Run every stage, which also gives admission control its first timings."""
        for stage in self._stages:
            for texts in warm_up_texts(self.trained.predictor.pairs):
                await stage.score(texts, explained=0)


async def _through(
    stages: Sequence[Stage], texts: Sequence[Text], explained: int, ticket: Ticket
) -> tuple[Scores, Reasons]:
    stage, *later = stages
    scores, reasons = await stage.score(texts, explained, ticket)
    if not later:
        return scores, reasons
    rows = stage.trained.predictor.unsure(scores)
    if not len(rows):
        return replace(scores, stage=np.ones(len(texts), np.int64)), reasons
    unsure = [texts[row] for row in rows.tolist()]
    with later[0].admit(unsure, explained) as next_ticket:
        later_scores, later_reasons = await _through(later, unsure, explained, next_ticket)
    for row, reason in zip(rows.tolist(), later_reasons, strict=False):
        reasons[row] = reason
    return scores.merged(rows, later_scores), reasons


class BareEncoder:
    def __init__(self, name: str, encoder: StoredEncoder, lanes: Lanes) -> None:
        self.name, self.encoder, self.fingerprint = name, encoder, encoder.spec.hash
        self.encoders: list[Encoder] = [encoder]
        self.vocabulary = len(encoder.output_layer()[0])
        self._lane, self._pace = lanes.find(encoder), Pace()  # for each token

    async def encode(self, prompts: Prompts) -> Features:
        tokens = int(prompts.lengths.sum())
        turns = math.ceil(tokens / self.encoder.token_budget)
        with self._lane.backlog.admit(self._pace.seconds * tokens, turns):
            return await self._encode(prompts)

    async def warm_up(self) -> None:
        template = "{text} {mask}" if self.encoder.spec.masked else "{text}"
        reader = Reader.of(self.encoder, "", [template], False, None)
        for texts in warm_up_texts(pairs=False):
            await self._encode(reader.prompts(texts)[0][0])

    async def _encode(self, prompts: Prompts) -> Features:
        (encoded,) = await self._lane.encode(self.encoders, [prompts])
        self._pace.record(encoded.seconds, int(prompts.lengths.sum()))
        features = await offload(lambda: to_features(encoded.pieces), self.encoder.device == "cpu")
        if not all(np.isfinite(values).all() for values in features.values()):
            raise MPDError("The model gave NaN or infinite states. Export it with --precision fp32.")
        return features


Model = Classifier | BareEncoder
