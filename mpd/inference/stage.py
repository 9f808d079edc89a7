"""`Stage`: an embedder and a head. A plain classifier has one stage, and a cascade several."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders import EncoderSpec
from mpd.errors import NonFiniteError
from mpd.files import Scratch
from mpd.head import Head
from mpd.inference.embedder import BLOCK, Embedder, Tokenized
from mpd.inference.hosted import LLM, answered, as_hosted, sent
from mpd.inference.lexical import MAX_CHARACTERS, Lexical, ngrams
from mpd.inference.novelty import Novelty, topic_vectors
from mpd.inference.scores import Scores
from mpd.prompts import Prompts
from mpd.prompts.rarity import Rarity, dampen, flattened
from mpd.static.short_cut import ShortCut
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.texts import Text

if TYPE_CHECKING:
    from mpd.encoders.hosted.paid import Answer, Estimate, HostedEncoder
    from mpd.inference.gpu import GpuScorer

_MAX_FEATURE_ROWS = 512  # rows whose features are held at once
_MIN_SHORT_CUT_TEXTS = 32  # below this many texts, a static student's graph is quicker than its short cut

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Stage:
    """Scoring is safe from several threads. Texts must have passed `mpd.texts.problem`."""

    embedder: Embedder
    head: Head
    novelty: Novelty | None = None
    min_margin: float | None = None  # in a cascade, a text with a lower margin goes to the next stage
    discounts_novel: bool = False  # whether confidence falls for texts that are unlike the training texts
    lexical: Lexical | None = None  # it reads the whole of a long text

    # How it was trained. Scoring needs none of this.
    task: Task = field(default_factory=Task)  # with the templates that were used, in the head's order
    recipe: str = "auto"
    seed: int = 0
    choices: dict[str, Any] = field(default_factory=dict)  # hyperparameters and measurements, to show
    descriptions: Mapping[Any, str] = field(default_factory=dict)  # of some or all classes
    examples: Dataset | None = (
        None  # labelled rows; empty if zero-shot, and None if the head can't be refitted
    )
    pool: Dataset = field(default_factory=Dataset)  # unlabelled rows
    validation: Dataset = field(default_factory=Dataset)  # with out-of-fold probabilities; never stored
    checkpoints: Sequence[Path] = ()  # for each reader of a tuned model, the weights that it was built from
    scratch: Scratch | None = None  # keeps its files alive until it is saved

    def score(self, texts: Sequence[Text], progress: bool = False, novelty: bool = False) -> Scores:
        """Score any number of texts, and with `novelty` measure that too."""
        if progress:
            self.announce_calls(texts)
        if len(texts) >= _MIN_SHORT_CUT_TEXTS and not self.needs_topic_vectors(novelty) and self.short_cut:
            fused, probabilities, cut, rare = self.short_cut.score(texts)
            scores = Scores(self.head.space, fused, probabilities, cut, rare=rare)
            return scores.with_unreadable(self.unreadable(texts))
        if 0 < len(texts) <= BLOCK and not progress:
            return self.score_tokenized(self.embedder.tokenize(texts), novelty)
        if not texts:
            empty = np.empty((0, len(self.head.biases)), np.float32)
            none = np.empty(0, bool)
            return Scores(
                self.head.space,
                empty,
                empty,
                none,
                np.empty(0) if novelty else None,
                unreadable=none,
                rare=none,
            )
        blocks = self.embedder.in_blocks(texts, "Scoring" if progress else None)
        rows, parts = zip(
            *((rows, self.score_tokenized(block, novelty)) for rows, block in blocks), strict=True
        )
        return Scores.concat(parts).take(np.argsort(np.concatenate(rows)))

    def score_tokenized(self, tokenized: Tokenized, novelty: bool = False) -> Scores:
        return self.score_outputs(
            tokenized, *self._run(tokenized, self.needs_topic_vectors(novelty)), novelty
        )

    def score_features(self, tokenized: Tokenized, features: Features, novelty: bool = False) -> Scores:
        """For a caller that has already encoded the prompts."""
        return self.score_outputs(
            tokenized, *self._apply_head(features, self.needs_topic_vectors(novelty)), novelty
        )

    def score_outputs(
        self, tokenized: Tokenized, fused: np.ndarray, vectors: np.ndarray | None, novelty: bool
    ) -> Scores:
        """For a caller that has each prompt's fused scores and, if they are needed, its `topic_vectors`."""
        if not np.isfinite(fused).all():
            raise NonFiniteError(
                "The model gave NaN or infinite scores. Export the classifier with --precision fp32."
            )
        encoder, texts = self.embedder.first.encoder, tokenized.texts
        fused, excess = self._with_lexical(tokenized.by_text(fused), texts), self._excess_rarity(tokenized)
        if self._rarity and encoder.spec.static:
            dampen(fused, excess)
        probabilities, percentiles = self.head.probabilities(fused), None
        if self.novelty and vectors is not None:
            profile = self.novelty.profile
            distances = profile.distances(tokenized.by_text(vectors), texts, self.embedder.first)
            percentiles = profile.percentiles(distances) if novelty else None
            if self.discounts_novel:
                probabilities = profile.discounted(
                    probabilities, distances, self.head.space.stray_probabilities
                )
        scores = Scores(
            self.head.space, fused, probabilities, self.cut(tokenized), percentiles, rare=excess > 0
        )
        return scores.with_unreadable(
            np.abs(fused).sum(axis=1) == 0 if self.recipe == LLM else self.unreadable(texts)
        )

    def predict_proba(self, rows: Dataset) -> np.ndarray:
        """`[N, C]`, for rows that are embedded already. It applies no discount for novelty."""
        fused = self.head.logits(rows.features) * self.head.temperature
        return self.head.probabilities(self._with_lexical(fused, rows.texts))

    def cut(self, tokenized: Tokenized) -> np.ndarray:
        """`[N]`: whether the end of each text goes unread."""
        if not self.lexical:
            return tokenized.cut
        return np.array([len(text) > MAX_CHARACTERS for text in tokenized.texts], bool)

    def lexical_scores(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N, C]`: what the lexical view adds to the fused scores."""
        assert self.lexical
        return self.lexical.scores(ngrams(self.embedder.first, texts))

    def needs_topic_vectors(self, novelty: bool) -> bool:
        """Whether scoring needs the texts' `topic_vectors`, with or without `novelty` in its results."""
        return novelty or (self.discounts_novel and self.novelty is not None)

    def in_space(self, space: LabelSpace) -> "Stage":
        """The same stage, with another label space that has the same classes."""
        examples = None if self.examples is None else replace(self.examples, space=space)
        return replace(
            self, head=replace(self.head, space=space), examples=examples, task=self.task.of(space)
        )

    def unsure(self, scores: Scores) -> np.ndarray:
        """The rows of this stage's scores that the next stage must answer."""
        return np.flatnonzero([] if self.min_margin is None else scores.cascade_margin < self.min_margin)

    def unreadable(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N]`: whether none of its models can read the text."""
        found = self.embedder.first.unreadable(texts)
        if len(rows := np.flatnonzero(found)):  # `learned_scripts` may fit the novelty, which is slow
            doubtful = [texts[row] for row in rows.tolist()]
            found[rows] = self.embedder.unreadable(doubtful, self.learned_scripts.tolist())
        return found

    @property
    def learned_scripts(self) -> np.ndarray:
        """The scripts of its training texts, which it reads even if its vocabulary only spells them out."""
        return self.novelty.profile.scripts if self.novelty else np.zeros(0, np.int64)

    @cached_property
    def hosted(self) -> "HostedEncoder | None":
        """Its encoder, if calls to that are paid for. Such a stage is never run to time it or warm it up."""
        return as_hosted(self.embedder.first.encoder)

    def estimate(self, texts: Sequence[Text]) -> "Estimate":
        """The calls and tokens that a hosted stage needs for these texts. It makes no call."""
        assert self.hosted
        return self.hosted.estimate(sent(self.embedder, texts))

    def announce_calls(self, texts: Sequence[Text]) -> None:
        """Log what these texts will cost, if anything."""
        if self.hosted and (estimate := self.estimate(texts)).calls:
            log.info("Asking %s at %s takes %s.", self.hosted.spec.model, self.hosted.url, estimate)

    def submit(self, texts: Sequence[Text], within: float = math.inf) -> list["Answer"]:
        """Have a hosted stage start on the texts. Calls that don't start `within` seconds are dropped."""
        assert self.hosted
        return self.hosted.submit(sent(self.embedder, texts), within)

    def answered(self, texts: Sequence[Text]) -> np.ndarray:
        """`[N]`: whether each text can be scored with no call."""
        return answered(self.embedder, texts)

    @cached_property
    def short_cut(self) -> ShortCut | None:
        """A static student's faster way to score many texts. It measures no novelty."""
        if self.embedder.windows > 1:
            return None
        reader = self.embedder.first
        return ShortCut.of(reader.unpadded, reader.encoder, self.head, self._rarity)

    @cached_property
    def gpu_scorer(self) -> "GpuScorer | None":
        """Runs the head on the GPU, if all the encoders are there."""
        encoders = self.embedder.pass_encoders
        if any(encoder.device != "cuda" for encoder in encoders):
            return None
        from mpd.inference.gpu import GpuScorer

        return GpuScorer(encoders, self.head)

    def summary(self) -> dict[str, Any]:
        """Its models, prompts and hyperparameters, as `choices_` shows them."""
        encoders = [reader.encoder for reader in self.embedder.readers]
        queries = sum(encoder.queries for encoder in encoders)  # of a remote encoder
        return {
            "models": [_model_name(encoder.spec) for encoder in encoders],
            "templates": list(self.task.templates),
            "label_words": self.head.words.spellings if self.head.words else [],
            **(self.hosted.summary() if self.hosted else {}),
            **self.choices,
            **({"queries": queries} if queries else {}),
        }

    def _run(self, tokenized: Tokenized, with_vectors: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Run the encoders and the head. Returns each prompt's fused scores and perhaps its topic vector."""
        if self.gpu_scorer:
            return self.gpu_scorer.run(tokenized.prompts, with_vectors)

        def run(prompts: Sequence[Prompts]) -> tuple[np.ndarray, Any]:
            return self._apply_head(self.embedder.encode(prompts), with_vectors)

        if len(tokenized.prompts[0]) <= _MAX_FEATURE_ROWS:
            return run(tokenized.prompts)
        order = np.argsort(tokenized.prompts[0].lengths, kind="stable")
        parts = np.split(order, range(_MAX_FEATURE_ROWS, len(order), _MAX_FEATURE_ROWS))
        results = [run([one_pass.take(rows) for one_pass in tokenized.prompts]) for rows in parts]
        (fused, vectors), back = zip(*results, strict=True), np.argsort(order)
        return np.vstack(fused)[back], np.vstack(vectors)[back] if with_vectors else None

    def _with_lexical(self, fused: np.ndarray, texts: Sequence[Text]) -> np.ndarray:
        return fused + self.lexical_scores(texts) if self.lexical else fused

    def _apply_head(self, features: Features, with_vectors: bool) -> tuple[np.ndarray, np.ndarray | None]:
        return self.head.fused(features), topic_vectors(features) if with_vectors else None

    @cached_property
    def _rarity(self) -> Rarity | None:
        return self.novelty.rarity if self.novelty else None

    def _excess_rarity(self, tokenized: Tokenized) -> np.ndarray:
        """`[N]`: how far the rarity of each text's tokens is above the limit; 0 if this is no student."""
        if not self._rarity:
            return np.zeros(len(tokenized))
        return tokenized.by_text(self._rarity.excess(*flattened(tokenized.prompts[0])))


def _model_name(spec: EncoderSpec) -> str:
    if spec.static:
        return f"static vectors from {spec.model}"
    return f"{spec.model} ({spec.precision})"
