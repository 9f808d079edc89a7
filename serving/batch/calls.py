"""Scoring with a hosted stage: what it will cost, and what happens while it is down or slow."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

from mpd.inference.embedder import Tokenized
from mpd.inference.hosted import sent
from mpd.inference.model import Model, Walk
from mpd.inference.scores import Scores
from mpd.texts import Text

SAMPLE = 1000  # texts, from which the calls of a whole run are estimated
PATIENCE = 0.1  # the share of a run that may be spent waiting for a host that answers nothing

log = logging.getLogger("mpd")


def expected_calls(model: Model, texts: Sequence[Text | None], rows: int | None) -> str | None:
    """A sentence on the calls for `rows` rows, which start with `texts`. A row that has failed is None."""
    sample = texts[:SAMPLE]
    walk = Walk(model, list(filter(None, sample)))
    for index, waiting in walk if any(sample) else ():
        if hosted := (stage := model.stages[index]).hosted:
            # An earlier run caches the first rows, which then say nothing of the others.
            scale, is_whole = (rows or len(sample)) / len(sample), rows == len(sample)
            estimate = hosted.estimate(sent(stage.embedder, waiting), use_cache=is_whole)
            return (
                f"{f'These {rows:,}' if rows else f'The first {len(sample):,}'} rows will take about "
                f"{estimate.calls * scale:,.0f} calls to {hosted.spec.model}, and "
                f"{estimate.tokens * scale:,.0f} tokens{'' if is_whole else ', less what is cached'}."
            )
        walk.step()
    return None


@dataclass
class FallbackScorer:
    """Scores texts, and marks those that a hosted stage leaves to the stage before it."""

    model: Model
    novelty: bool
    ask_at: float = 0  # until then, only cached answers are used
    failing: bool = False

    def score(self, texts: Sequence[Text] | Tokenized) -> Scores:
        walk = Walk(self.model, texts.texts if isinstance(texts, Tokenized) else texts, fallback=True)
        for index, waiting in walk:
            if index == 0 and isinstance(texts, Tokenized):
                walk.record(self.model.first.score_tokenized(texts, self.novelty))
            elif not self.model.stages[index].hosted:
                walk.step(novelty=self.novelty)
            else:
                self._ask(walk, index, waiting)
        return walk.scores

    def _ask(self, walk: Walk, index: int, texts: Sequence[Text]) -> None:
        stage, began = self.model.stages[index], time.monotonic()
        if began < self.ask_at:
            return walk.step(novelty=self.novelty, ask=False)
        known = stage.answered(texts).sum()
        walk.step(novelty=self.novelty)
        if walk.failure and not self.failing:
            self.failing = True
            log.warning("%s Until it answers, its rows are marked as fallback.", walk.failure)
        if walk.failure and stage.answered(texts).sum() == known:
            self.ask_at = began + (time.monotonic() - began) / PATIENCE
