"""The frozen models that a speed budget chooses among, each timed before any row is embedded with it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from mpd.dataset import Dataset
from mpd.encoders.config import read_config
from mpd.encoders.source import find_model
from mpd.errors import MPDError
from mpd.inference.embedder import Embedder
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.label_words import is_opinion
from mpd.tasks.task import Task, load_task
from mpd.tasks.templates import task_in, template_sets
from mpd.texts import Text
from mpd.training.budget import Budget, Timing, measure
from mpd.training.distillation.frozen import SMALL_MASKED_MODEL
from mpd.training.readability import language_of
from mpd.training.selection import SENTENCE_FIRST_CLASSES
from mpd.training.settings import (
    MULTILINGUAL_MODEL,
    MULTILINGUAL_SENTENCE_MODEL,
    SENTENCE_MODEL,
    SMALL_SENTENCE_MODEL,
    Settings,
    default_model,
)
from mpd.training.trainer import Trainer

BASE_MODEL = "FacebookAI/roberta-base"
LENGTHS = 128, 64  # tokens to which long texts may be cut, with a template's
MIN_CUT = 1.3  # a length is tried only if the mean text is so many times as long
HOPELESS = 2.0  # a model is not even fetched if its size says that it needs this many times the budget

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class Rung:
    name: str
    settings: Settings  # that train it
    timing: Timing
    estimated: bool = False  # from its size
    plain: bool = False  # whether it is what training gives with no budget, which may add a second model


class Ladder:
    """`settings` have no budget. `texts` are distinct, and like those to come."""

    def __init__(self, space: LabelSpace, task: Task, settings: Settings, budget: Budget, texts: list[Text]):
        self._space, self._task, self._settings = space, task, settings
        self.budget, self.texts, self._pairs = budget, texts, isinstance(texts[0], tuple)
        detects = settings.language == "auto" and settings.chooses_model
        language = language_of(texts) if detects else settings.language.replace("auto", "en")
        self._english = language == "en"
        prompted = task if self._english else task_in(language, task, space.classes, self._pairs)
        self._prompted = replace(prompted, templates=template_sets(prompted, space.classes, self._pairs)[0])
        usual = [SENTENCE_MODEL, SMALL_SENTENCE_MODEL] if self._english else [MULTILINGUAL_SENTENCE_MODEL]
        self._sentence = list(map(default_model, usual))
        self.smallest = self._sentence[-1]
        self.embedder = self._open(self._alone(self.smallest, Task()))
        self._timings: dict[object, Timing] = {}
        self._tokens = float(self.embedder.tokenize(texts).lengths.mean())
        self._lengths = [one for one in LENGTHS if MIN_CUT * one < self._tokens and not settings.max_length]

    def rungs(self) -> list[Rung]:
        """The plain classifier, and then the models that suit the task, in their usual order of accuracy.

        Each of the others has as many templates and tokens as the budget allows.
        """
        settings, classes, bare = self._settings, self._space.classes, replace(self._task, templates=())
        masked = [
            default_model(MULTILINGUAL_MODEL)
            if settings.chooses_model and not self._english
            else str(settings.model)
        ]
        if settings.chooses_sentence_model and not self._pairs and len(classes) >= SENTENCE_FIRST_CLASSES:
            masked = []
        elif settings.model_is_default and self._english:
            masked += map(default_model, (BASE_MODEL, SMALL_MASKED_MODEL))
        main = replace(settings, model=[*masked, *self._sentence][0])
        plain = replace(self._timed(main), settings=settings, plain=True)
        prompted: list[Rung] = []
        for model in masked:
            whole = self._alone(model, self._task if self._english else self._prompted)
            one = replace(whole, task=replace(self._prompted, templates=self._prompted.templates[:1]))
            try:
                prompted.append(self._first_that_fits([whole, one]))
            except MPDError as error:
                log.warning("Going on without %s. %s", model, error)
            if prompted and self.budget.allows(prompted[-1].timing):
                break
        # Beside a model that the user named, only the smallest is tried, as it is needed anyway.
        sentence = self._sentence if settings.model_is_default else [self.smallest]
        pooled = [self._first_that_fits([self._alone(model, bare)]) for model in sentence]
        opinions = self._pairs or self._task.regression or is_opinion(classes)
        ordered = [*prompted, *pooled] if opinions or not settings.chooses_model else [*pooled, *prompted]
        return [plain, *sorted(ordered, key=lambda one: one.settings.max_length != settings.max_length)]

    def smallest_rung(self) -> Rung:
        return self._timed(self._alone(self.smallest, replace(self._task, templates=())))

    def _first_that_fits(self, variants: Sequence[Settings]) -> Rung:
        """Of the variants, and then of the last one with long texts cut. If none fits, it is the first."""
        found = []
        for settings in *variants, *(replace(variants[-1], max_length=one) for one in self._lengths):
            found.append(self._timed(settings))
            if self.budget.allows(found[-1].timing):
                return found[-1]
        return found[0]

    def _timed(self, settings: Settings) -> Rung:
        model, length = str(settings.model), settings.max_length
        cut = length if length != self._settings.max_length else None
        name, details = Path(model).name, f", {cut} tokens" * bool(cut)
        is_named = not self._settings.model_is_default and model == str(self._settings.model)
        if not is_named and model != self.smallest:  # a model that the user named may have no config.json
            factor = (
                min(cut or self._tokens, self._tokens) / self._tokens * _work(model) / _work(self.smallest)
            )
            if self.budget.load(estimate := self.smallest_rung().timing.times(factor)) > HOPELESS:
                return Rung(name + details, settings, estimate, estimated=True)
        embedder = self._open(settings)
        templates = sum(len(layout.templates) for layout in embedder.first.layouts)
        if embedder.first.encoder.spec.masked:
            name += f", {templates} template{'s' * (templates > 1)}"
        if (key := (model, templates, length)) not in self._timings:
            self._timings[key] = measure(embedder.embed, self.texts)
        return Rung(name + details, settings, self._timings[key])

    def _alone(self, model: str, task: Task) -> Settings:
        """The settings for that model with no other beside it."""
        return replace(self._settings, model=model, task=task, sentence_model=None)

    def _open(self, settings: Settings) -> Embedder:
        task = load_task(settings.task)
        encoder, location = settings.runtime.open(str(settings.model))
        rows = Dataset(space=self._space)
        return Trainer.new(
            encoder, location, task if task.templates else self._prompted, rows, settings
        ).embedder


def _work(model: str) -> int:
    """As `token_work`, from the model's settings alone, with no weights fetched."""
    config = read_config(find_model(model).read_json("config.json"))
    return config.num_hidden_layers * config.hidden_size**2
