"""The head on a GPU, where the Triton kernel solves the transport."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mpd.encoders.cuda.device import Tensors
from mpd.heads.head import Head, Linear, Transport
from mpd.kernels.sinkhorn_triton import transport_scores


@dataclass(frozen=True)
class DeviceHead:
    """`Head.fused` on the device."""

    layer: Linear | Transport | None
    arrays: Tensors  # the layer's, by the names of its fields
    words: Tensor | None  # [P * H, C]: each class's label words, summed and multiplied by beta
    biases: Tensor  # [C], including the label words'

    @classmethod
    def of(cls, head: Head, device: str) -> "DeviceHead":
        def tensor(values: np.ndarray) -> Tensor:
            return torch.tensor(np.ascontiguousarray(values), dtype=torch.float32, device=device)

        fields = vars(head.layer) if head.layer else {}
        arrays = {name: tensor(values) for name, values in fields.items() if isinstance(values, np.ndarray)}
        if not head.words:
            return cls(head.layer, arrays, None, tensor(head.biases))
        matrix, biases = head.words.as_linear()
        return cls(head.layer, arrays, tensor(head.beta * matrix), tensor(head.biases + head.beta * biases))

    def fused(self, features: Tensors) -> Tensor:
        if self.words is None:
            base = self.biases.expand(len(next(iter(features.values()))), -1)
        else:
            base = torch.addmm(self.biases, features["transformed"].flatten(1), self.words)
        if isinstance(self.layer, Transport):
            views, prototypes = self._views(features), self.arrays["prototypes"]
            return transport_scores(views, prototypes, self.layer.reg, self.layer.rounds, base)
        if self.layer is None:
            return base
        scores = torch.addmm(self.arrays["offsets"], features["pooled"], self.arrays["weights"])
        if offset := self.layer.norm_offset:
            scores = scores * (offset**2 + scores.square().sum(1, keepdim=True)).rsqrt()
        return base + scores

    def _views(self, features: Tensors) -> Tensor:
        views = []
        if (projection := self.arrays.get("state_projection")) is not None:
            states = features["states"].flatten(2)[..., -projection.shape[1] :]
            views.append((states.transpose(0, 1) @ projection).transpose(0, 1))
        if (projection := self.arrays.get("pooled_projection")) is not None:
            views.append((features["pooled"] @ projection)[:, None])
        return torch.cat(views, 1) + self.arrays["offsets"]
