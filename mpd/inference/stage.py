"""`Stage`: an embedder and a head. A plain classifier has one stage, and a cascade several."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from mpd.dataset import Dataset, Features
from mpd.encoders import EncoderSpec
from mpd.errors import NonFiniteError
from mpd.files import Scratch
from mpd.heads.head import Head
from mpd.inference.embedder import BLOCK, Embedder, Tokenized
from mpd.inference.novelty import Novelty, topic_vectors
from mpd.inference.scores import Scores
from mpd.prompts import Prompts
from mpd.prompts.rarity import Rarity, dampen, flattened
from mpd.static.short_cut import ShortCut
from mpd.tasks.task import Task
from mpd.texts import Text

if TYPE_CHECKING:
    from mpd.inference.gpu import GpuScorer

_MAX_FEATURE_ROWS = 512  # rows whose features are held at once
_MIN_SHORT_CUT_TEXTS = 32  # below this many texts, a static student's graph is quicker than its short cut


@dataclass(frozen=True)
class Stage:
    """Scoring is safe from several threads. Texts must have passed `mpd.texts.problem`."""

    embedder: Embedder
    head: Head
    novelty: Novelty | None = None
    min_margin: float | None = None  # in a cascade, a text with a lower margin goes to the next stage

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
        if len(texts) >= _MIN_SHORT_CUT_TEXTS and not novelty and self.short_cut:
            return self._flatten_unreadable(texts, *self.short_cut.score(texts), None)
        if 0 < len(texts) <= BLOCK and not progress:
            return self.score_tokenized(self.embedder.tokenize(texts), novelty)
        fused = np.empty((len(texts), len(self.head.biases)), np.float32)
        cut, excess, novelties = np.empty(len(texts), bool), np.empty(len(texts)), np.empty(len(texts))
        for rows, tokenized in self.embedder.in_blocks(texts, "Scoring" if progress else None):
            cut[rows], excess[rows] = tokenized.cut, self._excess_rarity(tokenized)
            fused[rows], found = self._by_text(tokenized, *self._run(tokenized, novelty))
            if novelty:
                novelties[rows] = found
        return self._to_scores(texts, fused, novelties if novelty else None, cut, excess)

    def score_tokenized(self, tokenized: Tokenized, novelty: bool = False) -> Scores:
        return self.score_outputs(tokenized, *self._run(tokenized, novelty))

    def score_features(self, tokenized: Tokenized, features: Features, novelty: bool = False) -> Scores:
        """For a caller that has already encoded the prompts."""
        return self.score_outputs(tokenized, *self._apply_head(features, novelty))

    def score_outputs(self, tokenized: Tokenized, fused: np.ndarray, vectors: np.ndarray | None) -> Scores:
        """For a caller that has each prompt's fused scores and, if novelty is wanted, `topic_vectors`."""
        by_text, excess = self._by_text(tokenized, fused, vectors), self._excess_rarity(tokenized)
        return self._to_scores(tokenized.texts, *by_text, tokenized.cut, excess)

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
            **self.choices,
            **({"queries": queries} if queries else {}),
        }

    def _run(self, tokenized: Tokenized, novelty: bool) -> tuple[np.ndarray, np.ndarray | None]:
        """Run the encoders and the head. Returns each prompt's fused scores and perhaps its topic vector."""
        if self.gpu_scorer:
            return self.gpu_scorer.run(tokenized.prompts, novelty)

        def run(prompts: Sequence[Prompts]) -> tuple[np.ndarray, Any]:
            return self._apply_head(self.embedder.encode(prompts), novelty)

        if len(tokenized.prompts[0]) <= _MAX_FEATURE_ROWS:
            return run(tokenized.prompts)
        order = np.argsort(tokenized.prompts[0].lengths, kind="stable")
        parts = np.split(order, range(_MAX_FEATURE_ROWS, len(order), _MAX_FEATURE_ROWS))
        results = [run([one_pass.take(rows) for one_pass in tokenized.prompts]) for rows in parts]
        (fused, vectors), back = zip(*results, strict=True), np.argsort(order)
        return np.vstack(fused)[back], np.vstack(vectors)[back] if novelty else None

    def _apply_head(self, features: Features, novelty: bool) -> tuple[np.ndarray, np.ndarray | None]:
        return self.head.fused(features), topic_vectors(features) if novelty else None

    def _by_text(
        self, tokenized: Tokenized, fused: np.ndarray, vectors: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Each text's fused scores and perhaps its novelty, from those of its prompts."""
        if not np.isfinite(fused).all():
            raise NonFiniteError(
                "The model gave NaN or infinite scores. Export the classifier with --precision fp32."
            )
        if not self.novelty or vectors is None:
            return tokenized.by_text(fused), None
        tokenizer = self.embedder.first.encoder.tokenizer
        return tokenized.by_text(fused), self.novelty(tokenized.by_text(vectors), tokenized.texts, tokenizer)

    @cached_property
    def _rarity(self) -> Rarity | None:
        return self.novelty.rarity if self.novelty else None

    def _excess_rarity(self, tokenized: Tokenized) -> np.ndarray:
        """`[N]`: how far the rarity of each text's tokens is above the limit; 0 if this is no student."""
        if not self._rarity:
            return np.zeros(len(tokenized))
        return tokenized.by_text(self._rarity.excess(*flattened(tokenized.prompts[0])))

    def _to_scores(
        self,
        texts: Sequence[Text],
        fused: np.ndarray,
        novelties: np.ndarray | None,
        cut: np.ndarray,
        excess: np.ndarray,
    ) -> Scores:
        if self._rarity and self.embedder.first.encoder.spec.static:
            dampen(fused, excess)
        return self._flatten_unreadable(
            texts, fused, self.head.probabilities(fused), cut, excess > 0, novelties
        )

    def _flatten_unreadable(
        self,
        texts: Sequence[Text],
        fused: np.ndarray,
        probabilities: np.ndarray,
        cut: np.ndarray,
        rare: np.ndarray,
        novelties: np.ndarray | None,
    ) -> Scores:
        """The scores, with those of unreadable texts made flat."""
        scores = Scores(self.head.space, fused, probabilities, cut, novelties, rare=rare)
        return scores.with_unreadable(self.unreadable(texts))


def _model_name(spec: EncoderSpec) -> str:
    if spec.static:
        return f"static vectors from {spec.model}"
    return f"{spec.model} ({spec.precision})"
