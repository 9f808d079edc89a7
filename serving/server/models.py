"""The two kinds of served model: a classifier, which may be a cascade, and an encoder without a head."""

import logging
import math
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.encoders.pieces import to_features
from mpd.encoders.stored import StoredEncoder
from mpd.errors import NonFiniteError, UnavailableError
from mpd.inference.model import Model, Walk
from mpd.inference.reader import Reader
from mpd.inference.scores import Scores
from mpd.prompts import Prompts
from mpd.serving.contract import HostedOptions, RequestOptions, warm_up_texts
from mpd.serving.server.admission import CostEstimate, HttpError, Reservation
from mpd.serving.server.audit import Audit
from mpd.serving.server.metrics import DriftMetrics
from mpd.serving.server.stage import Explanations, ServedStage
from mpd.serving.server.workers import WorkerPools, run_step
from mpd.texts import Text

WARNING_SECONDS = 60  # between two lines in the log on a hosted stage that fails

log = logging.getLogger("mpd")


class ServedClassifier:
    """Wraps a `Model`, to score concurrent requests in shared batches."""

    def __init__(
        self, name: str, model: Model, pools: WorkerPools, audit: Audit, hosted: HostedOptions
    ) -> None:
        self.name, self.model, self.fingerprint, self.audit = name, model, model.fingerprint, audit
        self._hosted, self._warned_at = hosted, -math.inf
        self._walks = model.is_cascade or bool(model.hosted)
        # While its promise is broken, the first stages still read each text, for the audit, but answer none.
        self._distrusted = model.map_stages(
            lambda stage: stage if stage.min_margin is None else replace(stage, min_margin=math.inf)
        )
        last = len(model.stages) - 1
        # Novelty is measured for every text, since /metrics shows it.
        shared = model.has_novelty, model.limits.class_thresholds
        self._stages = [
            ServedStage(stage, pools.get_or_start(stage.embedder.first.encoder, last - index), *shared)
            for index, stage in enumerate(model.stages)
        ]
        self.encoders = [encoder for stage in self._stages for encoder in stage.encoders]
        self.workers = self._stages[0].workers  # these also write its responses
        self.drift = DriftMetrics(model)

    def admit(
        self, texts: Sequence[Text], response_seconds: float, explained_classes: int = 0
    ) -> Reservation:
        """Admit texts to the first stage only, so that an overloaded later stage blocks no easy text."""
        return self._stages[0].admit(texts, 0 if self._walks else explained_classes, response_seconds)

    async def classify(
        self,
        texts: Sequence[Text],
        options: RequestOptions,
        reservation: Reservation,
        explained_classes: int = 0,
    ) -> tuple[Scores, Explanations]:
        """Score admitted texts, and explain each one's likeliest `explained_classes` classes."""
        if self._walks:
            local, scores = await self._walk(texts, reservation)
            explanations = await self._explain(texts, scores, explained_classes) if explained_classes else []
        else:
            scores, explanations = await self._stages[0].score(texts, explained_classes, reservation)
            (walk := Walk(self.model, texts)).record(scores)
            local = scores = walk.scores
        self.drift.add(scores, options)
        self.audit.observe(texts, local, scores)
        return scores if options.novelty else scores.changed(novelty=None), explanations

    async def _walk(self, texts: Sequence[Text], reservation: Reservation) -> tuple[Scores, Scores]:
        """The cascade's own answers, and those to serve, which differ only while its promise is broken."""
        own = Walk(self.model, texts)
        walk = Walk(self._distrusted, texts) if self.audit.broken else own
        for index, waiting in walk:
            stage, answered = self._stages[index], None
            if self.model.stages[index].hosted:
                answered, scores = await self._ask(index, waiting)
            else:
                # The caller has admitted the texts to the first stage. A later one may still answer 429.
                with stage.admit(waiting, 0) if index else nullcontext(reservation) as admitted:
                    scores, _ = await stage.score(waiting, 0, admitted)
            if answered is not None:
                if own is not walk:
                    own.fall_back(np.isin(own.rows, walk.rows[~answered]))
                walk.fall_back(~answered)
            if own is not walk and len(own.rows):
                own.record(scores.take(np.searchsorted(walk.rows, own.rows)))
            if len(walk.rows):
                walk.record(scores)
        return own.scores, walk.scores

    async def _ask(self, index: int, texts: Sequence[Text]) -> tuple[np.ndarray | None, Scores]:
        """A hosted stage's scores and, unless that is all of them, the texts that it answered."""
        answered, scores, failure = await self._stages[index].ask(texts, self._hosted.timeout)
        if not failure:
            return None, scores
        if time.monotonic() > self._warned_at + WARNING_SECONDS:
            self._warned_at = time.monotonic()
            log.warning("Stage %d of %s is failing. %s", index + 1, self.name, failure)
        # A host's own words may quote the prompt, which has training rows. So callers don't get them.
        message = f"The hosted model of {self.name} gave no answer. The server's log says why."
        if not isinstance(failure, UnavailableError):  # no waiting will fix it
            raise HttpError(502, message)
        if not (index and self._hosted.fallback):
            raise UnavailableError(message)
        return answered, scores

    async def _explain(self, texts: Sequence[Text], scores: Scores, classes: int) -> Explanations:
        """Have each text explained by the stage that answered it."""
        numbers = np.ones(len(texts)) if scores.stage is None else scores.stage
        by_row: dict[int, dict[str, Any]] = {}
        for number, stage in enumerate(self._stages, 1):
            if rows := np.flatnonzero(numbers == number).tolist():
                with stage.admit(answered := [texts[row] for row in rows], classes) as admitted:
                    by_row.update(zip(rows, (await stage.score(answered, classes, admitted))[1], strict=True))
        return [by_row[row] for row in range(len(texts))]

    async def warm_up(self) -> None:
        """Run every stage that is free, which also gives admission control its first timings."""
        for stage, served in zip(self.model.stages, self._stages, strict=True):
            for texts in [] if stage.hosted else warm_up_texts(self.model.pairs):
                await served.score(texts, explained_classes=0)


class ServedEncoder:
    """An encoder that is served without a head: prompts in, features out."""

    def __init__(self, name: str, encoder: StoredEncoder, pools: WorkerPools) -> None:
        self.name, self.encoder, self.fingerprint = name, encoder, encoder.spec.hash
        self.encoders: list[Encoder] = [encoder]
        self.vocabulary = len(encoder.output_layer()[0])
        self._workers, self._cost = pools.get_or_start(encoder), CostEstimate()  # per token

    async def encode(self, prompts: Prompts) -> Features:
        tokens = int(prompts.lengths.sum())
        turns = math.ceil(tokens / self.encoder.token_budget)
        with self._workers.backlog.admit(self._cost.seconds * tokens, turns):
            return await self._encode(prompts)

    async def warm_up(self) -> None:
        template = "{text} {mask}" if self.encoder.spec.masked else "{text}"
        reader = Reader.of(self.encoder, "", [template], False, None)
        for texts in warm_up_texts(pairs=False):
            await self._encode(reader.prompts(texts)[0][0])

    async def _encode(self, prompts: Prompts) -> Features:
        (encoded,) = await self._workers.encode(self.encoders, [prompts])
        self._cost.record(encoded.seconds, int(prompts.lengths.sum()))
        features = await run_step(lambda: to_features(encoded.pieces), self.encoder.device == "cpu")
        if not all(np.isfinite(values).all() for values in features.values()):
            raise NonFiniteError("The model gave NaN or infinite states. Export it with --precision fp32.")
        return features


ServedModel = ServedClassifier | ServedEncoder
