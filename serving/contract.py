"""What `mpd serve` and NVIDIA Triton share: model names, request checks, warm-up texts and KServe tensors."""

import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mpd.encoders import Encoder
from mpd.errors import MPDError
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.inference.scores import Limits, Scores
from mpd.network.tensors import Tensors
from mpd.storage.hub import find_folder
from mpd.tasks.label_space import LabelSpace
from mpd.texts import Text, as_texts

MAX_CHARACTERS = 100_000  # of one text
MARKS = "handed_on", "fallback"  # the fields of `Scores` that mark a text, for some classifiers

Signature = dict[str, tuple[str, list[int]]]  # each tensor's datatype, and its shape after the batch's axis


def model_names(folders: Sequence[str]) -> dict[str, Path]:
    """Name each model after its folder, or its repository on the hub.

    A link keeps its own name, so it can be pointed at a new version.
    """
    named: dict[str, Path] = {}
    for folder in folders:
        found = find_folder(folder)
        path = Path(os.path.abspath(found))
        name = path.name if found == Path(folder) else folder.partition("@")[0].partition("/")[2]
        if named.setdefault(name, path) != path:
            raise MPDError(
                f"{named[name]} and {path} would both be named {name!r}. Rename one, or link to it."
            )
    return named


def is_static(encoder: Encoder) -> bool:
    """Whether it is a local table of token vectors, which reads a text in microseconds."""
    return encoder.spec.static and encoder.url is None


def inputs(pairs: bool) -> Signature:
    return {name: ("BYTES", [1]) for name in ("text", "text2")[: 1 + pairs]}


def outputs(
    classes: Sequence[Any], novelty: bool = False, cascade: bool = False, marks: Collection[str] = ()
) -> Signature:
    """The output tensors. `novelty` is whether it can be measured, and `marks` are those that may be set."""
    signature = {
        "label": ("BYTES", [1]),
        "probabilities": ("FP32", [len(classes)]),
        "cut": ("BOOL", [1]),
        "fingerprint": ("BYTES", [1]),  # lets a client notice a reload, which may change the classes
    }
    if novelty:
        signature["novelty"] = "FP32", [1]
    if cascade:
        signature["stage"] = "INT64", [1]
    return signature | {name: ("BOOL", [1]) for name in marks}


def marks_of(model: Model) -> list[str]:
    return ["handed_on"] * model.hands_on + ["fallback"] * model.can_fall_back


def parameters(
    space: LabelSpace, fingerprint: str, limits: Limits, text_columns: Sequence[str], last_recipe: str
) -> dict[str, str]:
    """The parameters of the model's configuration, which a client needs to interpret the outputs."""
    stored: dict[str, Any] = {"threshold": limits.threshold, "max_novelty": limits.max_novelty}
    stored |= {"class_thresholds": limits.class_thresholds or None, "grades": space.grades or None}
    stored |= {"text_columns": list(text_columns) or None, "hierarchy": space.hierarchy or None}
    stored |= {"llm": last_recipe == LLM or None}
    values = {
        "classes": json.dumps(space.classes),
        "kind": space.kind,
        "fingerprint": short_fingerprint(fingerprint),
    }
    return values | {name: json.dumps(limit) for name, limit in stored.items() if limit is not None}


@dataclass(frozen=True)
class HostedOptions:
    """How much a hosted stage may be called, and what to do when it is down or slow."""

    timeout: float = 10  # seconds that a request waits for it
    fallback: bool = True  # whether the stage before then answers
    max_calls: int | None = None  # to all hosts, by all workers, until the server stops

    def __post_init__(self) -> None:
        if not 0 < self.timeout <= 3600:
            raise MPDError(f"--api-timeout is above 0 and at most 3600 seconds, not {self.timeout}.")


@dataclass(frozen=True)
class RequestOptions:
    """A request's limits, where None means the stored one, and whether its response includes novelty."""

    threshold: float | None = None
    max_novelty: float | None = None
    novelty: bool = False

    @classmethod
    def of(cls, model: Model, threshold: Any, max_novelty: Any, novelty: bool) -> "RequestOptions":
        """Raises an error for options that the classifier can't apply, before any text is read."""
        return cls(
            threshold, max_novelty, model.check_limits(threshold, max_novelty) or model.needs_novelty(novelty)
        )


def read_parameters(
    model: Model, values: Mapping[str, Any], requested: Collection[str] = ()
) -> RequestOptions:
    """A request's options, from its KServe parameters and the names of its `requested` outputs."""
    if not isinstance(novelty := values.get("novelty", False), bool):
        raise MPDError('The parameter "novelty" is true or false.')
    threshold, max_novelty = (_number(name, values.get(name)) for name in ("threshold", "max_novelty"))
    return RequestOptions.of(model, threshold, max_novelty, novelty or "novelty" in requested)


def _number(name: str, value: Any) -> float | None:
    """Parse a numeric parameter. Older Triton clients can't send a float, so it may be a string."""
    try:
        return None if value is None else float(str(value))
    except ValueError:
        raise MPDError(f'The parameter "{name}" is a number from 0 to 1.') from None


def short_fingerprint(fingerprint: str) -> str:
    return fingerprint[:12]


def config_type(datatype: str) -> str:
    return "TYPE_STRING" if datatype == "BYTES" else f"TYPE_{datatype}"


def read_texts(tensors: Tensors, pairs: bool) -> list[Any]:
    """Decode the input tensors into texts or pairs, which `check_texts` then validates."""
    wanted = list(inputs(pairs))
    if sorted(tensors) != wanted:
        raise MPDError(f"This model takes the inputs {wanted}, and was given {sorted(tensors)}.")
    columns = []
    for name in wanted:
        values = tensors[name]
        if (
            values.dtype != object
            or values.shape[1:] not in ((), (1,))
            or len(values) != len(tensors["text"])
        ):
            raise MPDError(f"{name} must be BYTES of shape [N, 1], with a row for each text.")
        # Bad bytes become lone surrogates, which `check_texts` refuses by their index.
        columns.append([value.decode(errors="surrogateescape") for value in values.ravel()])
    return list(zip(*columns, strict=True)) if pairs else columns[0]


def check_texts(rows: Sequence[Any], pairs: bool, max_characters: int) -> list[Text]:
    if not rows:
        raise MPDError("The request has no texts.")
    texts = as_texts(rows, pairs)
    for index, text in enumerate(texts):
        if (size := len(text) if isinstance(text, str) else max(map(len, text))) > max_characters:
            raise MPDError(
                f"At index {index}, a text has {size:,} characters, over the limit of {max_characters:,}. "
                "Shorten it, or raise the server's --max-characters."
            )
    return texts


def characters(text: Text) -> int:
    return len(text) if isinstance(text, str) else len(text[0]) + len(text[1])


def write_scores(scores: Scores, fingerprint: str, options: RequestOptions) -> Tensors:
    """The output tensors. A refused text has an empty label, and a label that is not a string is JSON."""
    found = scores.labels(options.threshold, options.max_novelty)
    labels = ["" if x is None else x if isinstance(x, str) else json.dumps(x) for x in found]
    tensors = {
        "label": strings(labels),
        "probabilities": scores.probabilities,
        "cut": scores.cut[:, None],
        "fingerprint": strings([short_fingerprint(fingerprint)] * len(labels)),
    }
    if scores.novelty is not None:
        tensors["novelty"] = scores.novelty.astype(np.float32)[:, None]
    if scores.stage is not None:
        tensors["stage"] = scores.stage[:, None]
    for name in MARKS:
        if (marked := getattr(scores, name)) is not None:
            tensors[name] = marked[:, None]
    return tensors


def strings(values: Sequence[str]) -> np.ndarray:
    """BYTES of shape `[N, 1]`. An array of numpy's own strings would drop a final NUL."""
    return np.array([value.encode() for value in values], object).reshape(-1, 1)


def warm_up_texts(pairs: bool) -> list[list[Text]]:
    """Requests that run every part of a model once: a short text, then a batch of several lengths."""
    requests = [["Warm up."], ["Warm up again."], [" ".join(["warm"] * words) for words in range(8, 32, 4)]]
    return [[(text, text) if pairs else text for text in texts] for texts in requests]
