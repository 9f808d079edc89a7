"""The folder's README.md: a model card, as the Hugging Face hub shows it. It quotes no training text."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mpd.inference.predictor import Predictor
from mpd.inference.trained import Trained

SHOWN_CLASSES = 200
_SEAL = "<!-- Written by mpd. Once you edit this file, mpd leaves it alone. {} -->\n"
_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+", re.ASCII)


def model_card(trained: Trained, name: str) -> str:
    """`name` is the folder's."""
    stages = trained.stages
    sections = [
        _metadata(trained),
        f"# {_code(name)}",
        _task(trained.predictor),
        "## How to call it",
        _usage(trained.predictor, name),
        *(["## Classes", _classes(trained)] if trained.predictor.kind != "regression" else []),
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


def _metadata(trained: Trained) -> str:
    specs = [reader.encoder.spec for stage in trained.predictor.stages[::-1] for reader in stage.readers]
    # The hub refuses a base model that is a local folder. Its own models' revisions have 40 digits.
    models = [spec.model for spec in specs if len(spec.revision) == 40 and _HUB_NAME.fullmatch(spec.model)]
    lines = ["library_name: multi-prompt-decoder", "pipeline_tag: text-classification", "tags: [mpd, onnx]"]
    if models:
        lines.append(f"base_model: {json.dumps(models[0])}")  # the hub takes several for a merge
    return "\n".join(["---", *lines, "---"])


def _task(predictor: Predictor) -> str:
    classes, each = predictor.classes, "pair of texts" if predictor.pairs else "text"
    if predictor.kind == "regression":
        gives = f"a number from {classes[0]:g} to {classes[1]:g}"
    else:
        gives = f"{'any number' if predictor.kind == 'multi' else 'one'} of {len(classes):,} labels"
    sentences = [f"This classifier was made with mpd. It gives each {each} {gives}."]
    if predictor.handoff:
        sentences.append(
            f"It is a cascade of {len(predictor.stages)} stages: each answers the texts that it is sure of, "
            "and hands the rest on to the next."
        )
    if predictor.threshold:
        sentences.append(f"It gives no answer where its confidence is below {predictor.threshold:.3g}.")
    if predictor.max_novelty is not None:
        sentences.append(f"It gives no answer where a text's novelty is above {predictor.max_novelty:.3g}.")
    return " ".join(sentences)


def _usage(predictor: Predictor, name: str) -> str:
    name = re.sub(r"[`\x00-\x1f]", "_", name)
    flags, text = (' --text2 "Another."', '("A text.", "Another.")') if predictor.pairs else ("", '"A text."')
    return f"""Give the path of this folder or, if it is on the Hugging Face hub, the name of its repository.

```sh
mpd predict {shlex.quote(name)} "A text."{flags}
mpd score {shlex.quote(name)} texts.csv --out scored.csv
```

```python
from mpd import MPDClassifier

MPDClassifier.load({name!r}).predict([{text}])
```"""


def _classes(trained: Trained) -> str:
    classes, described = trained.predictor.classes, trained.descriptions
    lines = [
        f"- {_code(label)}: {_code(described[label])}" if label in described else f"- {_code(label)}"
        for label in classes[:SHOWN_CLASSES]
    ]
    if len(classes) > SHOWN_CLASSES:
        lines.append(f"- {len(classes) - SHOWN_CLASSES:,} more, which `classifier.json` lists")
    return "\n".join(lines)


def _training(trained: Trained, number: int | None) -> str:
    facts = {"recipe": trained.recipe, "seed": trained.seed, **trained.summary()}
    facts.pop("queries", None)
    if handoff := trained.predictor.handoff:
        facts["hands on below a margin of"] = f"{handoff.margin:.3g}"
    lines = [
        f"- {name.replace('_', ' ').capitalize()}: {_codes(value if isinstance(value, list) else [value])}"
        for name, value in facts.items()
        if value != []
    ]
    shown = trained.predictor.readers[0].demonstrations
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
