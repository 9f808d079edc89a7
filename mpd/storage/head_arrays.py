"""A head as flat arrays and plain values, under names such as `transport.prototypes`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpd.head import Head, LabelWords, Linear, Transport
from mpd.tasks.label_space import LabelSpace

_PARTS = {"linear": Linear, "transport": Transport, "words": LabelWords}


def flatten(head: Head) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The head's arrays, and its other values for the manifest."""
    values = {
        "biases": head.biases,
        "beta": head.beta,
        "temperature": head.temperature,
        "kind": head.space.kind,
    }
    for name, part_type in _PARTS.items():
        for part in head.layer, head.words:
            if isinstance(part, part_type):
                values |= {f"{name}.{key}": value for key, value in vars(part).items()}
    arrays = {name: np.ascontiguousarray(v) for name, v in values.items() if isinstance(v, np.ndarray)}
    return arrays, {name: value for name, value in values.items() if name not in arrays}


def unflatten(arrays: Mapping[str, np.ndarray], others: dict[str, Any], space: LabelSpace) -> Head:
    fields: dict[str, dict[str, Any]] = {}
    for name, value in {**arrays, **others}.items():
        part, _, key = name.rpartition(".")
        fields.setdefault(part, {})[key] = value
    own = fields.pop("")
    parts = {name: _PARTS[name](**values) for name, values in fields.items()}
    layer = _migrated(parts["transport"]) if "transport" in parts else parts.get("linear")
    return Head(space, layer, own["biases"], parts.get("words"), own["beta"], own["temperature"])


def _migrated(transport: Transport) -> Linear | Transport:
    """Formats 1 and 2 stored a linear layer as transport from one view to one-hot prototypes.

    The view had a large constant as its last coordinate, which made the cosine nearly linear.
    """
    count, projection = len(transport.prototypes), transport.pooled_projection
    one_hot = np.array_equal(transport.prototypes, np.eye(count, count + 1)[:, None])
    if not one_hot or transport.state_projection is not None or projection is None or projection[:, -1].any():
        return transport
    offsets = transport.offsets[0]
    return Linear(np.ascontiguousarray(projection[:, :-1]), offsets[:-1], float(offsets[-1]))
