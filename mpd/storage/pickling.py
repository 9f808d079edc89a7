"""A classifier in a pickle is its folder's files, so that joblib, Spark or MLflow can carry it anywhere.

Like the folder, it holds no training rows.
"""

import copyreg
from dataclasses import replace
from typing import Any

from mpd.errors import MPDError
from mpd.files import Scratch
from mpd.inference.hosted import LLM
from mpd.inference.model import Model
from mpd.machine import allowed_cpus
from mpd.storage.loading import load_classifier
from mpd.storage.saving import write_classifier


def pack(model: Model) -> tuple[Any, ...]:
    """What `__reduce__` would return. A number of threads is kept only if it was not the default."""
    if any(stage.recipe == LLM and stage.examples for stage in model.stages):
        raise MPDError("The LLM is shown training rows, and a pickle holds none. Use save and load.")
    scratch = Scratch()
    write_classifier(model, scratch.path)
    paths = filter(lambda path: path.is_file(), scratch.path.rglob("*"))
    files = {path.relative_to(scratch.path).as_posix(): path.read_bytes() for path in paths}
    encoders = [reader.encoder for stage in model.stages for reader in stage.embedder.readers]
    device = "auto" if any(encoder.device == "cuda" for encoder in encoders) else "cpu"
    threads = getattr(encoders[0], "threads", None)
    return unpack, (files, device, None if threads == allowed_cpus() else threads)


def unpack(files: dict[str, bytes], device: str, threads: int | None) -> Model:
    """Pickles name this function, so it must keep its place and its arguments."""
    scratch = Scratch()
    for name, content in files.items():
        (scratch.path / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch.path / name).write_bytes(content)
    model = load_classifier(scratch.path, device, threads)
    return model.map_stages(lambda stage: replace(stage, scratch=scratch))


copyreg.pickle(Model, pack)  # here, since `Model` itself knows nothing of folders
