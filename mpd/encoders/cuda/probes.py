"""Probes: a few texts and their features on a CPU, against which a GPU engine is checked at load.

They are stored in an encoder's folder but not in its manifest, so they don't affect its hash.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from mpd.dataset import Features
from mpd.encoders import Encoder
from mpd.encoders.stored import PROBES
from mpd.prompts import Prompts
from mpd.prompts.layout import build_layouts
from mpd.prompts.tokens import build_prompts

# With fp16's rounding imitated on a CPU, distilroberta, MiniLM and MPNet deviate by 0.002 to 0.006. With
# positions that are off by one, or templates that see each other, they deviate by 0.5 or more.
MAX_DEVIATION = 0.1

_TEXTS = [
    "No",
    "Yes",
    "The 7:15 to Leeds was cancelled again, and nobody could say why.",
    "A warm, funny film that runs twenty minutes too long. " * 7,  # crosses a block of the attention kernel
]
_TEMPLATES = ["{text} It was {mask}.", "{mask} : {text}"]


@dataclass(frozen=True)
class Probes:
    prompts: Prompts
    features: Features

    @classmethod
    def of(cls, encoder: Encoder) -> "Probes":
        """Compute the probes with a trusted encoder."""
        spec = encoder.spec
        templates = _TEMPLATES[: None if spec.shares_passes else 1] if spec.masked else ["{text}"]
        layouts = build_layouts(templates, encoder.tokenizer, spec.special, True, spec.max_length)
        (prompts,), _ = build_prompts(_TEXTS, encoder.tokenizer, layouts, min(spec.max_length, 96))
        return cls(prompts, encoder.encode(prompts))

    @classmethod
    def read(cls, content: bytes, encoder_hash: str) -> "Probes | None":
        """Parse the file's content. Returns None if it is damaged, or belongs to another encoder."""
        try:
            arrays = load(content)
        except SafetensorError:
            return None
        if not np.array_equal(arrays.pop("seal", ()), _checksum(arrays, encoder_hash)):
            return None
        return cls(Prompts(*(arrays.pop(field.name) for field in fields(Prompts))), arrays)

    def write(self, folder: Path, encoder_hash: str) -> None:
        arrays = {**vars(self.prompts), **self.features}
        arrays = {name: np.ascontiguousarray(values) for name, values in arrays.items()}
        (folder / PROBES).write_bytes(save(arrays | {"seal": _checksum(arrays, encoder_hash)}))

    def deviation(self, encode: Callable[[Prompts], Features]) -> float:
        """The largest error of a vector, relative to the expected vectors' mean distance from their centroid.

        All texts run together, and then the first two alone. Those have one shape, so the second replays
        the graph that was captured for the first. NaN among the features gives NaN.
        """
        errors = []
        for rows in (slice(None), slice(0, 1), slice(1, 2)):
            found = encode(self.prompts.take(rows))
            for name, expected in self.features.items():
                spread = np.linalg.norm(expected - expected.mean(axis=0), axis=-1).mean(axis=0)
                errors.append((np.linalg.norm(found[name] - expected[rows], axis=-1) / spread).max())
        return float(np.max(errors))


def _checksum(arrays: dict[str, np.ndarray], encoder_hash: str) -> np.ndarray:
    content = b"".join([encoder_hash.encode(), *(arrays[name].tobytes() for name in sorted(arrays))])
    return np.frombuffer(hashlib.sha256(content).digest(), np.uint8)
