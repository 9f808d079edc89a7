"""Vectors that a Python program brings: from a function of texts, or in place of the texts."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np

from mpd.encoders.hosted import MAX_WIDTH, PROBE, TextEncoder, is_same
from mpd.errors import MPDError
from mpd.texts import Text

PRECOMPUTED = "precomputed"
_BATCH = 256  # texts in one call of the function
_LARGEST = float(np.finfo(np.float16).max)  # features are stored in fp16

Function = Callable[[list[str]], Any]


class FunctionEncoder(TextEncoder):
    """A folder can't hold the function, so a program gives it again, and the probe checks it."""

    architecture = "function"

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.function: Function | None = None

    @classmethod
    def of(cls, function: Function) -> Self:
        (probe,) = _called(function, [PROBE])
        encoder = cls.new(
            getattr(function, "__name__", type(function).__name__), len(probe), {"probe": probe}
        )
        encoder.function = function
        return encoder

    def connect(self, source: Any) -> None:
        if not callable(source):
            raise MPDError(f"This classifier's encoder is the function {self.spec.model}, not {source!r}.")
        if not is_same(_called(source, [PROBE])[0], np.array(self.settings["probe"], np.float32)):
            raise MPDError(
                f"This function gives other vectors than {self.spec.model} did when the classifier was "
                "trained. Give that one, or train again."
            )
        self.function = source

    def vectors(self, texts: list[Any]) -> np.ndarray:
        if self.function is None:
            raise MPDError(
                f"This classifier's vectors come from the Python function {self.spec.model}, so it runs only "
                "as MPDClassifier.load(folder, encoder=function). Its distill makes one that runs anywhere."
            )
        batches = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        return np.vstack([_called(self.function, batch, self.spec.width) for batch in batches])


class _Name(str):
    """Stands for a vector where mpd expects a text."""

    vector: np.ndarray


_named: WeakValueDictionary[str, _Name] = WeakValueDictionary()


class Precomputed(TextEncoder):
    """Its texts come from `as_names`, and it finds their vectors for as long as the caller holds them."""

    architecture = PRECOMPUTED

    @classmethod
    def of(cls, name: Text) -> Self:
        return cls.new(PRECOMPUTED, len(_vector(name)), {})

    def vectors(self, texts: list[Text]) -> np.ndarray:
        return _checked(list(map(_vector, texts)), len(texts), self.spec.width, "X must have")


def as_names(vectors: Any) -> list[Text]:
    """A text for each row of a matrix. It is a hash, so equal rows count as repeats, as equal texts do."""
    rows = vectors if hasattr(vectors, "shape") else list(vectors)
    if hasattr(rows, "toarray"):
        raise MPDError("X must be a dense matrix. Reduce a sparse one first, as with TruncatedSVD.")
    if isinstance(rows, list) and all(isinstance(row, _Name) for row in rows):
        return rows
    names: list[Text] = []
    for vector in _checked(rows, len(rows), None, "X must have") if len(rows) else ():
        name = _Name(key := f"vector {hashlib.blake2b(vector.tobytes(), digest_size=16).hexdigest()}")
        name.vector = vector
        names.append(_named.setdefault(key, name))
    return names


def _vector(name: Any) -> np.ndarray:
    if (found := _named.get(name)) is None:
        raise MPDError("This classifier was trained on precomputed vectors. It reads those, in Python only.")
    return found.vector


def _called(function: Function, texts: list[str], width: int | None = None) -> np.ndarray:
    return _checked(function(texts), len(texts), width, "The function must return")


def _checked(values: Any, rows: int, width: int | None, must: str) -> np.ndarray:
    try:
        matrix = np.array(values, np.float32)
    except (TypeError, ValueError, RuntimeError):  # torch raises the last for a tensor that needs a gradient
        raise MPDError(f"{must} a row of numbers for each text, all of one length.") from None
    if matrix.ndim != 2 or len(matrix) != rows or not 0 < matrix.shape[1] == (width or matrix.shape[1]):
        raise MPDError(f"{must} the shape ({rows}, {width or 'any'}), not {matrix.shape}.")
    if matrix.shape[1] > MAX_WIDTH or not (np.abs(matrix) <= _LARGEST).all():
        raise MPDError(f"{must} at most {MAX_WIDTH:,} numbers in a row, each within ±{_LARGEST:,.0f}.")
    return matrix
