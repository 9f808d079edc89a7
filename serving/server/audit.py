"""The live audit: a random sample of a cascade's texts goes to its teacher too, off the request's path.

A promise covers all texts, so all are sampled alike. One that the teacher answered anyway agrees, and costs
no call. It still waits in the same queue, so that a full queue or a failure drops both kinds equally.
"""

import json
import logging
import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpd.errors import MPDError
from mpd.inference.model import Model
from mpd.inference.scores import Scores
from mpd.serving.server.agreement import Agreement
from mpd.texts import Text

SHARE = 0.02  # of the texts, unless another is asked for
CPU_SHARE = 0.05  # of the time, at most, for an audit that was not asked for
QUEUE, SHORT_QUEUE = 1024, 64  # waiting texts; the second keeps the sample fresh under that limit on the CPU
BATCH = 8  # texts that a teacher reads at once: few, since requests compete for its cores
DRAIN_SECONDS = 5  # for the queue, when the server stops

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class AuditOptions:
    """The values of `--audit` and `--log-answers`."""

    share: float | None = None  # None audits only a promise whose teacher is free, within `CPU_SHARE`
    answers: Path | None = None

    def __post_init__(self) -> None:
        if self.share is not None and not 0 <= self.share <= 1:
            raise MPDError(f"--audit is a share of the texts, from 0 to 1, not {self.share}.")

    def share_for(self, model: Model) -> float:
        if not model.is_cascade or model.hands_on:
            return 0
        if self.share is not None:
            return self.share
        is_free = all(encoder.url is None for encoder in model.stages[-1].embedder.pass_encoders)
        return SHARE if is_free and promise_of(model) else 0

    def warn_if_idle(self, name: str, model: Model) -> None:
        """Say where these options can't do what they were given for."""
        if self.share and not self.share_for(model):
            log.warning("%s is not audited, as it is not a cascade that ends in its teacher.", name)
        if self.answers and model.hands_on:
            log.warning("%s has no teacher whose answers could be logged.", name)
        elif self.answers and model.is_cascade and not self.share_for(model):
            log.warning("Without --audit, %s gets only hard texts, which can prove no promise.", self.answers)


def promise_of(model: Model) -> float | None:
    return model.first.choices.get("promised_agreement")


def append_answers(path: Path, rows: Sequence[tuple[Text, Any, bool]]) -> None:
    """Add texts, each with its answer and whether it was sampled, in one write that no other splits."""
    lines = []
    for text, answer, sampled in rows:
        texts = {"text": text} if isinstance(text, str) else {"text": text[0], "text2": text[1]}
        lines.append(json.dumps(texts | {"answer": answer, "random_sample": sampled}) + "\n")
    with open(path, "ab", buffering=0, opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write("".join(lines).encode())


@dataclass(frozen=True)
class _Sample:
    texts: list[Text]
    local: Scores  # the cascade's answers, or those that it would have given if it were trusted
    served: Scores


class Audit:
    """Samples one classifier's texts, and logs its teacher's answers. `state` is the file of its findings."""

    def __init__(
        self, name: str, model: Model, options: AuditOptions, auditor: "Auditor", state: Path
    ) -> None:
        self._name, self._model, self._auditor = name, model, auditor
        self._share, self._answers = options.share_for(model), None if model.hands_on else options.answers
        self.agreement = Agreement(state, promise_of(model)) if self._share else None
        self.limits_cpu = options.share is None
        self.waiting: deque[_Sample] = deque()
        self._random, self._failing = np.random.default_rng(), set[str]()
        self._skip = self._gap()

    @property
    def broken(self) -> bool:
        return self.agreement is not None and self.agreement.broken

    def observe(self, texts: Sequence[Text], local: Scores, served: Scores) -> None:
        """Take in a request's answers, on the event loop. The `local` ones are served unless `broken`."""
        rows = self._sampled(len(texts)) if self.agreement else []
        if self._answers:
            # A classifier of one stage is its own teacher, and so answers a fair sample: everything.
            others = np.setdiff1d(np.flatnonzero(self._by_teacher(served)), rows).astype(int).tolist()
            self._log([texts[row] for row in others], served.take(others), not self._model.is_cascade)
        for start in range(0, len(rows), BATCH):
            part = rows[start : start + BATCH]
            self.waiting.append(_Sample([texts[row] for row in part], local.take(part), served.take(part)))
            self._auditor.wake(self)

    def check_next(self) -> None:
        """Compare the oldest waiting texts with the teacher, on the auditor's thread."""
        parts = [self.waiting.popleft()]
        while self.waiting and sum(len(part.texts) for part in parts) < BATCH:
            parts.append(self.waiting.popleft())
        texts = [text for part in parts for text in part.texts]
        local = Scores.concat([part.local for part in parts])
        answers = Scores.concat([part.served.changed(novelty=None) for part in parts])
        by_teacher = self._by_teacher(answers)
        try:
            if len(asked := np.flatnonzero(~by_teacher)):
                found = self._model.stages[-1].score([texts[row] for row in asked.tolist()])
                answers = answers.updated(asked, found)
        except MPDError as error:
            self._warn("audit", f"The audit of {self._name} is leaving texts out. {error}")
            rows = np.flatnonzero(by_teacher).tolist()
            return self._log([texts[row] for row in rows], answers.take(rows), False)
        self._failing.discard("audit")
        self._log(texts, answers, True)
        agreed = ~self._model.space.disagree(local.probabilities, answers.probabilities)
        if local.fallback is not None:  # the cascade handed these on, as its promise assumes
            agreed |= local.fallback
        self._count(agreed[answers.readable])

    def _count(self, agreed: np.ndarray) -> None:
        assert self.agreement
        if not self.agreement.add(agreed):
            return
        if self.broken:
            outcome = "is broken on recent texts, so its teacher now answers every text. Distil it again"
        else:
            outcome = "holds again, so its first stages answer again"
        log.warning("The promise of %s, an agreement of %g, %s.", self._name, self.agreement.promise, outcome)

    def _sampled(self, count: int) -> list[int]:
        """Choose among the next texts, and never more than the queue has room for."""
        rows = []
        while self._skip < count:
            rows.append(self._skip)
            self._skip += 1 + self._gap()
        self._skip -= count
        if self.broken:  # the teacher answers them all, so each is free evidence of a recovery
            rows = list(range(count))
        if not rows:
            return rows
        waiting = sum(len(sample.texts) for sample in list(self.waiting))
        room = max(0, (SHORT_QUEUE if self.limits_cpu else QUEUE) - waiting)
        return self._random.permutation(rows)[:room].tolist()

    def _gap(self) -> int:
        """The number of texts before the next sampled one. Drawing that is quicker than a draw for each."""
        return int(self._random.geometric(self._share)) - 1 if self._share else 0

    def _by_teacher(self, scores: Scores) -> np.ndarray:
        stages = np.ones(len(scores.cut)) if scores.stage is None else scores.stage
        return stages == len(self._model.stages)

    def _log(self, texts: Sequence[Text], scores: Scores, sampled: bool) -> None:
        if not (self._answers and texts):
            return
        labels = zip(scores.space.labels(scores.probabilities), scores.readable.tolist(), strict=True)
        answers = [label if readable else None for label, readable in labels]
        try:
            append_answers(self._answers, [(*row, sampled) for row in zip(texts, answers, strict=True)])
            self._failing.discard("log")
        except OSError as error:  # a full disk must not stop the answers
            self._warn("log", f"Answers are missing from {self._answers}: {error.strerror}.")

    def _warn(self, task: str, message: str) -> None:
        """Log only the first of a run of failures."""
        if task not in self._failing:
            self._failing.add(task)
            log.warning("%s", message)


class Auditor:
    """The one thread on which a process checks all its samples. It starts with the first."""

    def __init__(self) -> None:
        self._due: dict[Audit, None] = {}  # an ordered set
        self._changed, self._closing = threading.Condition(), threading.Event()
        self._thread: threading.Thread | None = None
        self._deadline = np.inf

    def wake(self, audit: Audit) -> None:
        with self._changed:
            self._due[audit] = None
            self._changed.notify()
            if not self._thread:
                self._thread = threading.Thread(target=self._serve, name="auditor", daemon=True)
                self._thread.start()

    def close(self) -> None:
        """Stop between batches, as exiting during one would crash ONNX Runtime."""
        with self._changed:
            self._deadline = time.monotonic() + DRAIN_SECONDS
            self._closing.set()
            self._changed.notify()
        if self._thread:
            self._thread.join()

    def _serve(self) -> None:
        while audit := self._next():
            began = time.perf_counter()
            audit.check_next()
            if audit.waiting:
                self.wake(audit)
            if audit.limits_cpu:
                self._closing.wait((time.perf_counter() - began) * (1 / CPU_SHARE - 1))

    def _next(self) -> Audit | None:
        with self._changed:
            while self._changed.wait_for(lambda: self._due or self._closing.is_set()) and self._due:
                del self._due[audit := next(iter(self._due))]
                if audit.waiting and time.monotonic() < self._deadline:
                    return audit
            return None
