"""Writing a portable folder, which is first run and compared with the library."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from mpd.encoders.cpu import open_session
from mpd.encoders.stored import StoredEncoder
from mpd.errors import MPDError
from mpd.files import check_target, claimed, keep_others, staged
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty
from mpd.inference.stage import Stage
from mpd.machine import allowed_cpus
from mpd.portable.decisions import parent_names
from mpd.portable.stage import stage_graph
from mpd.portable.wiring import input_names
from mpd.texts import Text, tidied

FORMAT = "mpd-portable-1"
CONFIG, GRAPH = "config.json", "model.onnx"
_OURS = CONFIG, GRAPH, "tokenizer.json", "tokenizer-[0-9]*.json", "stage-[0-9]"
# Of the texts' largest differences in probability. In int8, a last bit can move a single text by more.
MAX_MEDIAN_ERROR = 0.02

log = logging.getLogger("mpd")


@contextmanager
def portable_folder(folder: Path, overwrite: bool) -> Iterator[None]:
    """Claim the folder before the slow part. One from the hub has a config.json too, and is not replaced."""
    with claimed(folder):
        if (folder / CONFIG).is_file() and FORMAT.encode() not in (folder / CONFIG).read_bytes():
            raise MPDError(f"{folder} is not a portable export, so it is left alone. Choose another folder.")
        check_target(folder, overwrite, CONFIG)
        yield


def save_portable(model: Model, folder: Path, overwrite: bool = False) -> float:
    """Write the folder, and return the most by which a probability differs from the library's."""
    if model.is_cascade and model.stages[-1].hosted:
        log.warning("The hosted stage is left out. The texts that it would answer come out as unsure.")
        model = replace(model, stages=model.stages[:-1])
    for stage in model.stages:
        _check_portable(stage)
    model.needs_novelty()
    with portable_folder(folder, overwrite), staged(folder) as new:
        new.mkdir()
        stages = list(map(_anonymised, model.stages))
        entries = [_write_stage(model, stage, number, new) for number, stage in enumerate(stages, 1)]
        error = max(_check(stage, entry, new) for stage, entry in zip(stages, entries, strict=True))
        config = json.dumps(_config(model, entries), indent=2, ensure_ascii=False)
        (new / CONFIG).write_text(config + "\n", encoding="utf-8")
        keep_others(folder, new, {path.name for pattern in _OURS for path in folder.glob(pattern)})
    return error


def _check_portable(stage: Stage) -> None:
    """Refuse what a graph can't do, rather than let it give other answers."""
    if stage.embedder.windows > 1:
        raise MPDError(
            "A portable graph can't read a text in windows. Train with --windows 1, and perhaps a larger "
            "--max-length."
        )
    for reader in stage.embedder.readers:
        if reader.demonstrations:
            raise MPDError(
                "Demonstrations are training texts, which a portable graph never holds. Train without "
                "--demonstrations, or export a student from mpd distill."
            )
        if reader.preparation.strip:
            raise MPDError(
                f"A portable graph can't strip {' and '.join(reader.preparation.strip)}. Clean the texts "
                "yourself, and train without --strip."
            )
        if not isinstance(reader.encoder, StoredEncoder):
            raise MPDError(
                f"A portable graph holds its model, and {reader.encoder.spec.model} runs elsewhere. Export a "
                "student from mpd distill."
            )
        if reader.encoder.spec.reads_padding:
            raise MPDError(
                f"Padding changes the answers of {reader.encoder.spec.model}, and a portable graph's batches "
                "are padded. Export a student from mpd distill."
            )
        if reader.encoder.spec.precision == "fp16":
            raise MPDError(
                "An fp16 encoder uses operators that only ONNX Runtime has. Add --precision int8 or fp32."
            )


def _anonymised(stage: Stage) -> Stage:
    """Older folders may have a centroid that is one row's vector."""
    return replace(stage, novelty=stage.novelty and Novelty(stage.novelty.profile.anonymised()))


def _write_stage(model: Model, stage: Stage, number: int, folder: Path) -> dict[str, Any]:
    """Write the stage's graph and tokenizers, and return its entry in the config."""
    prefix = f"stage-{number}/" if number > 1 else ""
    (folder / prefix).mkdir(exist_ok=True)
    graph, inputs = stage_graph(stage, model.limits)
    graph.write(folder / prefix / GRAPH)
    entries, paths = [], dict[str, str]()
    for index, one in enumerate(inputs):
        name = f"tokenizer-{len(paths) + 1}.json" if paths else "tokenizer.json"
        path = paths.setdefault(one.tokenizer, prefix + name)
        (folder / path).write_text(one.tokenizer, encoding="utf-8")
        ids, mask = input_names(index)
        entries.append(
            {
                "input_ids": ids,
                "attention_mask": mask,
                "text": one.text,
                "tokenizer": path,
                "in_tokenizer": one.steps,
                "lowercase_capitals": one.lowercase_capitals,
                "lowercase_initial": one.lowercase_initial,
            }
        )
    readers = stage.embedder.readers
    return {
        "graph": prefix + GRAPH,
        "inputs": entries,
        "max_tokens": min(one.max_length - layout.span for one in readers for layout in one.layouts),
        "min_margin": stage.min_margin,
    }


def _config(model: Model, stages: list[dict[str, Any]]) -> dict[str, Any]:
    limits = model.limits
    return {
        "format": FORMAT,
        "kind": model.space.kind,
        "classes": model.classes,
        "grades": model.space.grades,
        "hierarchy": model.space.hierarchy,
        "parents": parent_names(model.space),
        "none_label": model.space.none,
        "pairs": model.pairs,
        "text_columns": list(model.text_columns),
        "threshold": limits.threshold,
        "max_novelty": limits.max_novelty,
        "class_thresholds": limits.by_class(model.classes),
        "promise": limits.promise,
        "stages": stages,
    }


def _check(stage: Stage, entry: dict[str, Any], folder: Path) -> float:
    """Run the written files on fixed texts as a caller would, and compare them with the stage."""
    lines = (files("mpd.export") / "calibration.txt").read_text(encoding="utf-8").splitlines()
    texts: list[Text] = list(zip(lines, lines[::-1], strict=True) if stage.embedder.pairs else lines)
    feed = {}
    for one in entry["inputs"]:
        rows = map(tidied, texts) if one["lowercase_initial"] else texts
        column = [text if isinstance(text, str) else text[one["text"]] for text in rows]
        encodings = Tokenizer.from_file(str(folder / one["tokenizer"])).encode_batch(column)
        feed[one["input_ids"]] = np.array([row.ids for row in encodings], np.int64)
        feed[one["attention_mask"]] = np.array([row.attention_mask for row in encodings], np.int64)
    (found,) = open_session(folder / entry["graph"], allowed_cpus()).run(["probabilities"], feed)
    errors = np.abs(found - stage.score(texts).probabilities).max(axis=1)
    if not np.median(errors) <= MAX_MEDIAN_ERROR:
        raise MPDError(
            f"The portable graph's probabilities differ from the library's by {np.median(errors):.2g}, so "
            "nothing was saved."
        )
    return float(errors.max())
