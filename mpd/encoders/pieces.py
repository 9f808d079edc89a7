"""Features of a request that the server split across batches. They stay on the CPU or GPU until needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.prompts import Prompts

# Row numbers within a request's prompts, and those rows' features, as numpy arrays or GPU tensors.
# Any thread may slice the tensors, which moves no data. All else is done on the device's thread.
Piece = tuple[np.ndarray, dict[str, Any]]


def encode_on_device(encoder: Encoder, prompts: Prompts) -> dict[str, Any]:
    """Like `encoder.encode`, but features that a GPU computes stay on it. Returns once they are computed."""
    return dict(getattr(encoder, "encode_on_device", encoder.encode)(prompts))


def to_features(pieces: Sequence[Piece]) -> Features:
    """Join the pieces into numpy arrays in row order, copying them from the GPU if need be."""
    first = pieces[0][1]
    if not all(isinstance(values, np.ndarray) for values in first.values()):
        from mpd.encoders.cuda.stream import assemble, download, on_device_thread

        return on_device_thread(lambda: download(assemble(pieces)))
    order = np.concatenate([rows for rows, _ in pieces]).argsort()
    return {name: np.concatenate([features[name] for _, features in pieces])[order] for name in first}
