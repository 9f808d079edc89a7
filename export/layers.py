"""A torch model's layers as arrays, with the algebra that folds scales and shifts into them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


def array(tensor: Any) -> np.ndarray:
    return tensor.detach().cpu().numpy()


@dataclass(frozen=True)
class Affine:
    """`x * scale + shift`, channel by channel."""

    scale: np.ndarray
    shift: np.ndarray


@dataclass(frozen=True)
class LinearWeights:
    weight: np.ndarray  # [out, in]
    bias: np.ndarray
    module: Any  # the torch layer that reads the same input

    @classmethod
    def of(cls, *modules: Any) -> "LinearWeights":
        """Concatenate layers that read the same input into one."""
        biases = [np.zeros(m.out_features, np.float32) if m.bias is None else array(m.bias) for m in modules]
        weights = [array(m.weight) for m in modules]
        return cls(np.concatenate(weights) if modules[1:] else weights[0], np.concatenate(biases), modules[0])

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

    @classmethod
    def of(cls, module: Any) -> "NormWeights":
        gain = array(module.weight)
        return cls(gain, np.zeros_like(gain) if module.bias is None else array(module.bias), module.eps)

    def then(self, affine: Affine) -> "NormWeights":
        return replace(self, gain=self.gain * affine.scale, bias=self.bias * affine.scale + affine.shift)
