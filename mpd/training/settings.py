"""What a user may choose about training."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

from mpd.encoders import Encoder
from mpd.encoders.hosted import TextEncoder
from mpd.encoders.hosted.function import PRECOMPUTED
from mpd.encoders.opening import DEVICES, PRECISIONS, is_url, open_encoder
from mpd.errors import MPDError, check_choice
from mpd.export.cache import locate_encoder
from mpd.inference.hosted import LLM
from mpd.inference.stage import Stage
from mpd.prompts.preparation import STRIPS
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.labels import as_labels, find_classes
from mpd.tasks.task import Task


class _Unnamed(str):
    """A default model's name. mpd may choose another model in its place, but never for one that was named."""


DEFAULT_MODEL = _Unnamed("FacebookAI/roberta-large")
MULTILINGUAL_MODEL = "FacebookAI/xlm-roberta-base"
MULTILINGUAL_SENTENCE_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SENTENCE_MODEL = "sentence-transformers/all-mpnet-base-v2"
SMALL_SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MAX_DRAWS = 64
RECIPES, PASSES = ("auto", "paper"), ("shared", "separate")
_LEAST = {
    "shots": 1,
    "max_length": 1,
    "windows": 1,
    "threads": 1,
    "seed": 0,
    "demonstrations": 0,
    "max_calls": 0,
}


def default_model(name: str) -> str:
    """Where to load a default model from: the folder of its name under `$MPD_MODELS`, or else the hub."""
    if not (root := os.environ.get("MPD_MODELS")):
        return name
    if not Path(root).is_dir():
        raise MPDError(f"MPD_MODELS is {root}, which is not a folder. Fix it, or unset it to use the hub.")
    folder = Path(root, Path(name).name)
    return str(folder) if folder.is_dir() else name


@dataclass(frozen=True)
class Runtime:
    """Where and how the language models run."""

    device: str = "auto"
    threads: int | None = None
    precision: str = "auto"

    def locate(self, model: str) -> str:
        """The folder or URL of the model's encoder, which is downloaded and built if need be."""
        return locate_encoder(model, self.precision, self.device)

    def open(self, model: str) -> tuple[Encoder, str]:
        """The model's encoder, and its folder or URL."""
        location = self.locate(model)
        return open_encoder(location, self.device, self.threads), location


@dataclass(frozen=True)
class Settings:
    """The flags of `mpd train`, which are also the parameters of `MPDClassifier`."""

    task: Task | str | PathLike[str] | None = None
    model: str | PathLike[str] | Callable[[list[str]], Any] = DEFAULT_MODEL
    recipe: str = "auto"
    shots: int | None = None
    seed: int = 0
    precision: str = "auto"
    passes: str = "shared"
    sentence_model: str | None = "auto"
    max_length: int | None = None
    windows: int = 1
    demonstrations: int = 0
    device: str = "auto"
    threads: int | None = None
    progress: bool = False
    strip: Sequence[str] = ()
    language: str = "auto"
    valid_labels: Sequence[Any] | None = None
    text_prefix: str | None = None
    api: str | None = None
    llm: str | None = None
    max_calls: int | None = None
    speed: float | None = None  # texts a second
    latency: float | None = None  # milliseconds for one text

    def __post_init__(self) -> None:
        for name, choices in (
            ("recipe", RECIPES),
            ("precision", PRECISIONS),
            ("passes", PASSES),
            ("device", DEVICES),
        ):
            check_choice(name, getattr(self, name), choices)
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is None and getattr(Settings, name) is None:
                continue
            if not (isinstance(value, Integral) and least <= int(value) < 2**63):
                raise MPDError(f"{name} is a whole number from {least} up, not {value!r}.")
            object.__setattr__(self, name, int(value))  # numpy's integers can't be saved as JSON
        for name in "speed", "latency":
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, Real) and 0 < float(value) < 1e18
            ):
                raise MPDError(f"{name} is a number above 0, not {value!r}.")
        if self.demonstrations > MAX_DRAWS:
            raise MPDError(
                f"demonstrations is a count of draws from 0 to {MAX_DRAWS}, not {self.demonstrations}."
            )
        self._check_hosted()
        if not (isinstance(self.model, str | PathLike) or callable(self.model)):
            raise MPDError(f"model is a name, a folder, a URL or a function, not {self.model!r}.")
        if not isinstance(self.text_prefix, str | None):
            raise MPDError(f'text_prefix is a text such as "query: ", not {self.text_prefix!r}.')
        if not isinstance(self.strip, list | tuple):
            raise MPDError(f'strip is a list such as ["html", "quotes"], not {self.strip!r}.')
        for part in self.strip:
            check_choice("strip", part, STRIPS)
        if self.valid_labels is not None:
            object.__setattr__(self, "valid_labels", _valid_labels(self.valid_labels))
        if self.demonstrations and self.windows > 1:
            raise MPDError("Demonstrations and windows can't be combined. Leave one of them out.")
        if self.language != "auto":
            object.__setattr__(self, "language", _language_code(self.language))
        if self.model_is_default:
            name = DEFAULT_MODEL if self.language in ("auto", "en") else MULTILINGUAL_MODEL
            object.__setattr__(self, "model", _Unnamed(default_model(name)))

    def _check_hosted(self) -> None:
        if not all(isinstance(one, str | None) and one != "" for one in (self.api, self.llm)):
            raise MPDError("api is a URL, and llm is the name of a chat model there.")
        if self.llm and not self.api:
            raise MPDError("llm needs api, the URL of its host, such as https://api.openai.com/v1.")
        if self.llm and not self.model_is_default:
            raise MPDError("Name a chat model with --llm or an embedding model with --model, not both.")
        if self.api and not self.llm and (self.model_is_default or not isinstance(self.model, str)):
            raise MPDError("Name the model at that URL: --model for embeddings, or --llm for a chat model.")
        unused = {
            "demonstrations": self.demonstrations,
            "sentence_model": self.sentence_model not in ("auto", "none", None),
            "recipe": self.llm and self.recipe != "auto",
            "windows": self.llm and self.windows > 1,
        }
        if self.has_outside_model and (name := next(filter(unused.get, unused), None)):
            raise MPDError(f"{name} does not apply to a model that mpd does not run itself. Leave it out.")

    @property
    def has_outside_model(self) -> bool:
        """Whether a host or the user's program makes the features."""
        return bool(self.api) or callable(self.model) or self.model == PRECOMPUTED

    @property
    def runtime(self) -> Runtime:
        return Runtime(self.device, self.threads, self.precision)

    @property
    def model_is_default(self) -> bool:
        """Whether the user named no model."""
        return isinstance(self.model, _Unnamed)

    @property
    def demonstration_source(self) -> str:
        """The sentence model that finds the nearest rows."""
        return (
            default_model(SMALL_SENTENCE_MODEL)
            if self.sentence_model in ("auto", "none", None)
            else str(self.sentence_model)
        )

    @property
    def allows_sentence_model(self) -> bool:
        return self.recipe == "auto" and not self.demonstrations and self.sentence_model not in (None, "none")

    @property
    def chooses_model(self) -> bool:
        """Whether training may choose the masked model, as the user has named neither it nor prompts."""
        no_prompts = self.task is None or (
            isinstance(self.task, Task) and replace(self.task.of(LabelSpace([])), regression=False) == Task()
        )
        return self.model_is_default and no_prompts and self.recipe == "auto" and not self.demonstrations

    @property
    def chooses_sentence_model(self) -> bool:
        """Whether training may choose the sentence model as well, or instead."""
        return self.chooses_model and self.allows_sentence_model


def _valid_labels(given: Any) -> list[Any]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise MPDError(f'valid_labels is a list such as ["billing", "bug"], not {given!r}.')
    return find_classes(as_labels(list(given)))


def _language_code(language: object) -> str:
    """The ISO 639-1 code, in lower case and without a region such as that of "pt-BR"."""
    found = isinstance(language, str) and re.fullmatch(r"([a-z]{2})([-_]\w{2,4})?", language.lower())
    if not found:
        raise MPDError(f"language is auto or a two-letter code such as en or de, not {language!r}.")
    return found[1]


def parameters_of(stage: Stage) -> dict[str, Any]:
    """The settings that would train this stage again."""
    first, *others = stage.embedder.readers
    if isinstance(encoder := first.encoder, TextEncoder):
        return {
            "task": stage.task,
            "api": encoder.url,
            "llm" if stage.recipe == LLM else "model": getattr(encoder, "function", None)
            or encoder.spec.model,
            "seed": stage.seed,
            "max_length": first.max_length,
            "windows": stage.embedder.windows,
            "strip": tuple(first.preparation.strip),
            "text_prefix": first.text_prefix or None,
        }
    others = [first.retriever] if first.retriever else others
    sentence_models = [other.encoder.spec.model for other in others if not other.encoder.spec.masked]
    prefixes = (
        one.text_prefix for one in stage.embedder.readers if one.text_prefix or one.encoder.spec.text_prefix
    )
    return {
        "task": stage.task,
        "model": first.location if is_url(first.location) else first.encoder.spec.model,
        "recipe": stage.recipe,
        "seed": stage.seed,
        "precision": first.encoder.spec.precision,
        "passes": "separate" if len(first.layouts) == len(stage.task.templates) > 1 else "shared",
        "sentence_model": next(iter(sentence_models), None),
        "max_length": first.max_length,
        "windows": stage.embedder.windows,
        "demonstrations": first.draws if first.demonstrations else 0,
        "strip": tuple(first.preparation.strip),
        "text_prefix": next(prefixes, None),
    }
