"""A model's weights as arrays, with the algebra that folds scales and shifts into its layers."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from mpd.encoders.families import Family
from mpd.encoders.stored import map_weights
from mpd.errors import MPDError

_OLD_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, channel by channel."""

    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class LinearWeights:
    weight: np.ndarray  # [out, in]
    bias: np.ndarray
    path: str  # in the checkpoint

    def then(self, affine: Affine, start: int = 0) -> "LinearWeights":
        """This layer, with `affine` applied to its outputs from `start` on."""
        rest = start, len(self.bias) - start - len(affine.scale)
        scale, shift = np.pad(affine.scale, rest, constant_values=1), np.pad(affine.shift, rest)
        return replace(self, weight=self.weight * scale[:, None], bias=self.bias * scale + shift)


@dataclass(frozen=True)
class NormWeights:
    gain: np.ndarray
    bias: np.ndarray
    epsilon: float

    def then(self, affine: Affine) -> "NormWeights":
        return replace(self, gain=self.gain * affine.scale, bias=self.bias * affine.scale + affine.shift)


class Weights:
    """A checkpoint's tensors, by their paths without the body's prefix. Each is read as float32 when used."""

    def __init__(self, model: str, tensors: Mapping[str, Any], family: Family) -> None:
        self._model, self._needs_biases, self._tensors = model, family.has_biases, {}
        for path, tensor in tensors.items():
            for old, new in _OLD_NAMES.items():
                path = path.replace(old, new)
            self._tensors[path.removeprefix(f"{family.body}.")] = tensor
        self.paths = self._tensors.keys()

    def __getitem__(self, path: str) -> np.ndarray:
        if path not in self.paths:
            raise MPDError(f"{self._model} has no weights for {path}. Choose a complete checkpoint.")
        return as_float32(self._tensors[path])

    def first(self, *paths: str) -> np.ndarray:
        """The first that is there. Of tensors that are tied, a file keeps any one."""
        return self[next((path for path in paths if path in self.paths), paths[0])]

    def linear(self, *paths: str) -> LinearWeights:
        """A dense layer, or several that read the same input, concatenated into one."""
        weights = [self[f"{path}.weight"] for path in paths]
        bias = np.concatenate([self._bias(*pair) for pair in zip(paths, map(len, weights), strict=True)])
        return LinearWeights(np.concatenate(weights) if paths[1:] else weights[0], bias, paths[0])

    def norm(self, path: str, epsilon: float) -> NormWeights:
        gain = self[f"{path}.weight"]
        return NormWeights(gain, self._bias(path, len(gain)), epsilon)

    def _bias(self, path: str, size: int) -> np.ndarray:
        has_bias = self._needs_biases or f"{path}.bias" in self.paths
        return self[f"{path}.bias"] if has_bias else np.zeros(size, np.float32)


def read_tensors(path: Path) -> Mapping[str, np.ndarray]:
    """Memory-map a safetensors file, once the library has checked its header against its size."""
    with safe_open(path, "numpy"):
        return map_weights(path)


def as_float32(tensor: Any) -> np.ndarray:
    """From a torch tensor, or from an array of `read_tensors`, in which uint16 stands for bfloat16."""
    if not isinstance(tensor, np.ndarray):
        return tensor.detach().cpu().float().numpy()
    if tensor.dtype == np.uint16:
        return (np.asarray(tensor, np.uint32) << 16).view(np.float32)
    return np.asarray(tensor, np.float32)
