"""A trained classifier: the predictor, and what is kept so that it can be explained and trained again."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from mpd.encoders import EncoderSpec, Features
from mpd.encoders.opening import is_url
from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.heads.head import Head
from mpd.inference.novelty import MAX_ROWS, Familiar, Novelty
from mpd.inference.predictor import Handoff, Predictor
from mpd.inference.seen import SeenTexts
from mpd.prompts.texts import Text
from mpd.tasks.labels import targets_of
from mpd.tasks.task import Task

MAX_STAGES = 8


@dataclass(frozen=True)
class EncodedRows:
    """The training rows."""

    texts: list[Text]
    labels: list[Any] | None  # None for a zero-shot classifier's unlabelled rows
    features: Features  # fp16


@dataclass(frozen=True)
class Trained:
    predictor: Predictor
    task: Task  # with the templates that were used, in the head's order
    recipe: str
    seed: int
    examples: EncodedRows | None
    choices: dict[str, Any] = field(default_factory=dict)  # what the recipe settled, to show to the user
    checkpoints: Sequence[Path] = ()  # for each reader of a tuned model, the weights that it was built from
    matrix: bool = False  # its several labels a text came as a 0/1 matrix, and `predict` answers in kind
    pool: EncodedRows | None = None  # the unlabelled rows that taught it too
    descriptions: Mapping[Any, str] = field(default_factory=dict)  # by class; some may have none
    next_stage: "Trained | None" = None  # of a cascade: the one whose predictor is `predictor.handoff`'s
    scratch: Scratch | None = None  # holds its files, if it has not been saved
    hashes: SeenTexts = field(default_factory=SeenTexts)  # of training texts that it does not hold
    promise: Mapping[str, float] | None = None  # the `accuracy` and `confidence` that its threshold proves
    calibration: EncodedRows | None = None  # the rows that proved it, with no features; None if training rows
    text_columns: Sequence[str] = ()  # the columns that were joined into each text, if there were several
    missing_rows: str | None = None  # a sentence on why its training rows could not be loaded

    def __deepcopy__(self, memo: Any) -> "Trained":
        """It never changes, so it is its own copy. Pickling goes through `mpd.storage.pickling`."""
        return self

    @property
    def stages(self) -> list["Trained"]:
        """Itself, then the stages to which it hands texts on."""
        return [self, *(self.next_stage.stages if self.next_stage else [])]

    @property
    def kept_texts(self) -> list[Text]:
        """The distinct texts that any stage holds, labelled ones first."""
        held = [*(stage.examples for stage in self.stages), *(stage.pool for stage in self.stages)]
        return list(dict.fromkeys(text for rows in held if rows for text in rows.texts))

    @property
    def seen(self) -> SeenTexts:
        """The training texts of all stages, whether or not it still holds them."""
        seen = self.hashes
        for rows in filter(None, (self.examples, self.pool)):
            seen |= SeenTexts.of(labelled=rows.texts) if rows.labels else SeenTexts.of(unlabelled=rows.texts)
        return seen | self.next_stage.seen if self.next_stage else seen

    def handing_off(self, margin: float, following: "Trained") -> "Trained":
        """A cascade: this first stage, then `following` for the texts whose margin is below `margin`."""
        first, second = self.predictor, following.predictor
        if (first.classes, first.kind, first.pairs) != (second.classes, second.kind, second.pairs):
            raise MPDError("The stages of a cascade must have the same task, and the same classes in order.")
        if len(following.stages) >= MAX_STAGES:
            raise MPDError(f"A cascade has at most {MAX_STAGES} stages.")
        predictor = replace(first, handoff=Handoff(float(margin), second))
        return replace(self, predictor=predictor, next_stage=following)

    def map_stages(self, change: "Callable[[Trained], Trained]") -> "Trained":
        """The same cascade, with `change` applied to each stage taken by itself."""
        changed = change(replace(self, predictor=replace(self.predictor, handoff=None), next_stage=None))
        if self.next_stage and self.predictor.handoff:
            return changed.handing_off(self.predictor.handoff.margin, self.next_stage.map_stages(change))
        return changed

    def without_rows(self) -> "Trained":
        """With no training rows and no pool, in any stage. It gives the same answers."""
        return self.map_stages(
            lambda stage: replace(stage, examples=None, pool=None, calibration=None, hashes=stage.seen)
        )

    def summary(self) -> dict[str, Any]:
        """What the classifier is made of, to show to the user."""
        readers, words = self.predictor.readers, self.predictor.head.words
        models = [_model_name(reader.encoder.spec) for reader in readers]
        spellings = words.spellings if words else []
        queries = sum(reader.encoder.queries for reader in readers)  # of a remote encoder
        return {
            "models": models,
            "templates": list(self.task.templates),
            "label_words": spellings,
            **self.choices,
            **({"queries": queries} if queries else {}),
        }

    def settings(self) -> dict[str, Any]:
        """The settings that would train it again."""
        first, *others = self.predictor.readers
        separate = len(first.layouts) == len(self.task.templates) > 1
        others = [first.retriever] if first.retriever else others
        sentence_models = [other.encoder.spec.model for other in others if not other.encoder.spec.masked]
        return {
            "task": self.task,
            "model": first.location if is_url(first.location) else first.encoder.spec.model,
            "recipe": self.recipe,
            "seed": self.seed,
            "precision": first.encoder.spec.precision,
            "passes": "separate" if separate else "shared",
            "sentence_model": next(iter(sentence_models), None),
            "max_length": first.max_length,
            "windows": self.predictor.windows,
            "demonstrations": first.draws if first.demonstrations else 0,
            "strip": tuple(first.preparation.strip),
        }


def _model_name(spec: EncoderSpec) -> str:
    if spec.architecture == "static":
        return f"static vectors from {spec.model}"
    return f"{spec.model} ({spec.precision})"


def novelty_of(
    head: Head, classes: list[Any], examples: EncodedRows | None, pool: EncodedRows | None = None
) -> Novelty | None:
    """The familiar texts are the labelled rows, or else the unlabelled ones, grouped by the head."""
    usable = [rows for rows in (examples, pool) if rows and len(rows.texts) > 1]
    if not usable:
        return None
    rows = max(usable, key=lambda rows: (bool(rows.labels), len(rows.texts)))

    def fit() -> Familiar:
        if rows.labels:
            return Familiar.fit(rows.features, targets_of(rows.labels, classes, head.kind == "regression"))
        step = -(-len(rows.texts) // MAX_ROWS)
        features = {name: values[::step].astype(np.float32) for name, values in rows.features.items()}
        return Familiar.fit(features, head.probabilities(head.fused(features)))

    return Novelty(fit)
