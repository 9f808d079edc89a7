"""The folder's README.md: a model card, as the Hugging Face hub shows it. It quotes no training text."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpd.inference.model import Model
from mpd.inference.stage import Stage

SHOWN_CLASSES = 200
_SEAL = "<!-- Written by mpd. Once you edit this file, mpd leaves it alone. {} -->\n"
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+", re.ASCII)


def model_card(model: Model, name: str) -> str:
    """`name` is the folder's."""
    stages = model.stages
    sections = [
        _metadata(model),
        f"# {_code(name)}",
        _task(model),
        "## How to call it",
        _usage(model, name),
        *(["## Classes", _classes(model)] if model.space.kind != "regression" else []),
        "## How it was trained",
        *(_training(stage, number if len(stages) > 1 else None) for number, stage in enumerate(stages, 1)),
    ]
    return _sealed("\n\n".join(sections) + "\n\n")


def is_unedited(path: Path) -> bool:
    """Whether this is a card as mpd wrote it, which may be replaced without losing anybody's work."""
    text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
    return text == _sealed(text[: text.rfind("<!--")])


def _sealed(text: str) -> str:
    return text + _SEAL.format(hashlib.sha256(text.encode()).hexdigest()[:16])


def _metadata(model: Model) -> str:
    specs = [reader.encoder.spec for stage in model.stages[::-1] for reader in stage.embedder.readers]
    # The hub refuses a base model that is a local folder. Its own models' revisions have 40 digits.
    models = [spec.model for spec in specs if len(spec.revision) == 40 and _HUB_NAME.fullmatch(spec.model)]
    lines = ["library_name: multi-prompt-decoder", "pipeline_tag: text-classification", "tags: [mpd, onnx]"]
    if models:
        lines.append(f"base_model: {json.dumps(models[0])}")  # the hub takes several for a merge
    return "\n".join(["---", *lines, "---"])


def _task(model: Model) -> str:
    classes, each = model.classes, "pair of texts" if model.pairs else "text"
    if model.space.kind == "regression":
        gives = f"a number from {classes[0]:g} to {classes[1]:g}"
    else:
        labels = "ordered grades" if model.space.grades else "labels"
        gives = f"{'any number' if model.space.kind == 'multi' else 'one'} of {len(classes):,} {labels}"
    sentences = [f"This classifier was made with mpd. It gives each {each} {gives}."]
    if model.is_cascade:
        sentences.append(
            f"It is a cascade of {len(model.stages)} stages: each answers the texts that it is sure of, "
            "and hands the rest on to the next."
        )
    if model.hands_on:
        sentences.append("It gives no label to a text of which it is unsure. Send that text to your LLM.")
    for hosted in model.hosted:
        sentences.append(f"It sends texts to {_code(hosted.url)}, once `MPD_API_URL` is set to that.")
    if model.limits.threshold:
        sentences.append(f"It gives no answer where its confidence is below {model.limits.threshold:.3g}.")
    if thresholds := len(model.limits.class_thresholds):
        sentences.append(f"For {thresholds:,} of its labels, a stored threshold decides whether it is given.")
    if model.limits.max_novelty is not None:
        sentences.append(
            f"It gives no answer where a text's novelty is above {model.limits.max_novelty:.3g}."
        )
    return " ".join(sentences)


def _usage(model: Model, name: str) -> str:
    name = re.sub(r"[`\x00-\x1f]", "_", name)
    flags, text = (' --text2 "Another."', '("A text.", "Another.")') if model.pairs else ("", '"A text."')
    return f"""Give the path of this folder or, if it is on the Hugging Face hub, the name of its repository.

```sh
mpd predict {shlex.quote(name)} "A text."{flags}
mpd score {shlex.quote(name)} texts.csv --out scored.csv
```

```python
from mpd import MPDClassifier

MPDClassifier.load({name!r}).predict([{text}])
```"""


def _classes(model: Model) -> str:
    classes = model.classes
    described = {label: text for stage in model.stages for label, text in stage.descriptions.items()}
    lines = [
        f"- {_code(label)}: {_code(described[label])}" if label in described else f"- {_code(label)}"
        for label in classes[:SHOWN_CLASSES]
    ]
    if len(classes) > SHOWN_CLASSES:
        lines.append(f"- {len(classes) - SHOWN_CLASSES:,} more, which `classifier.json` lists")
    return "\n".join(lines)


def _training(stage: Stage, number: int | None) -> str:
    facts = {"recipe": stage.recipe, "seed": stage.seed, **stage.summary()}
    facts = {name: value for name, value in facts.items() if name not in ("queries", "frontier")}
    if stage.min_margin is not None:
        facts["hands on below a margin of"] = f"{stage.min_margin:.3g}"
    lines = [
        f"- {name.replace('_', ' ').capitalize()}: {_codes(value if isinstance(value, list) else [value])}"
        for name, value in facts.items()
        if value != []
    ]
    shown = stage.embedder.first.demonstrations
    lines.append(
        f"- Training texts in this folder: {f'{len(shown.texts):,} demonstrations' if shown else 'none'}"
    )
    return "\n".join([f"### Stage {number}\n", *lines] if number else lines)


def _codes(values: Iterable[Any]) -> str:
    return ", ".join(map(_code, list(values)[:SHOWN_CLASSES]))


def _code(value: Any) -> str:
    """A code span on one line, inside which nothing is Markdown or HTML."""
    text = " ".join(str(value).encode(errors="replace").decode().split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
