"""The BERT family in torch, on an fp16 encoder folder's own weights. Tokens are packed: `[T, H]`.

This is the forward pass of the torch engine, for GPUs that ONNX Runtime's wheel doesn't support. It can't use
the ONNX graph, which needs padded rows and can't call Triton kernels, nor transformers' model, which pads and
needs the checkpoint. It reads the graph's weights by name, and the probes check that the two agree.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from mpd.encoders import EncoderSpec
from mpd.encoders.cuda import operators
from mpd.encoders.cuda.stream import GpuFeatures
from mpd.encoders.stored import WEIGHTS


@dataclass(frozen=True)
class TorchBert:
    """Split after the last attention: up to there all tokens count, and from there on only the masks."""

    spec: EncoderSpec
    weights: GpuFeatures
    epsilon: float

    @classmethod
    def load(cls, folder: Path, spec: EncoderSpec, device: str) -> "TorchBert":
        with safe_open(folder / WEIGHTS, "pt", device) as file:
            names = [name for name in file.keys() if not name.startswith("output.")]  # noqa: SIM118
            weights = {name: file.get_tensor(name) for name in names}
        return cls(spec, weights, weights["epsilon"].item())

    def trunk(self, tokens: Tensor) -> list[Tensor]:
        """The states of each kept layer before the last, then the last layer's input and its attention."""
        words = self.weights["words"].index_select(0, tokens[:, operators.ID])
        x = self._norm(
            "embedding", words, self.weights["positions"].index_select(0, tokens[:, operators.POSITION])
        )
        kept = []
        for number in range(1, self.spec.depth):
            x = self._feed_forward(number, x, self._attend(number, x, tokens))
            if number in self.spec.layers:
                kept.append(x)
        return [*kept, x, self._attend(self.spec.depth, x, tokens)]

    def at_masks(self, trunk: Tensor, masks: Tensor) -> GpuFeatures:
        """From the stacked `trunk[K + 1, T, H]`, the features of the tokens `masks[B, P]`."""
        *earlier, x, context = trunk.index_select(1, masks.flatten())
        last = self._feed_forward(self.spec.depth, x, context)
        states = torch.stack([*earlier, last], 1).float()
        wide = functional.gelu(torch.addmm(*self._dense("transform", states[:, -1])))
        gain, bias = self.weights["transform.norm.gain"], self.weights["transform.norm.bias"]
        features = {
            "states": states,
            "transformed": torch.layer_norm(wide, gain.shape, gain, bias, self.epsilon),
        }
        return {name: values.unflatten(0, masks.shape) for name, values in features.items()}

    def pooled(self, trunk: Tensor, firsts: Tensor) -> GpuFeatures:
        """From `trunk[2, T, H]` with no padding, a vector for each text that starts at `firsts[B]`."""
        last = self._feed_forward(self.spec.depth, *trunk).float()
        if self.spec.pooling == "first":
            pooled = last[firsts]
        elif self.spec.pooling == "last":
            pooled = last[firsts.roll(-1) - 1]
        else:
            everything = torch.arange(len(last), device=last.device)
            pooled = functional.embedding_bag(everything, last, firsts, mode="mean")
        for number, activation in enumerate(self.spec.dense, 1):
            pooled = torch.addmm(*self._dense(f"dense{number}", pooled))
            pooled = pooled if activation == "identity" else getattr(functional, activation)(pooled)
        return {"pooled": functional.normalize(pooled) if self.spec.normalised else pooled}

    def _attend(self, number: int, x: Tensor, tokens: Tensor) -> Tensor:
        qkv = torch.addmm(*self._dense(f"layer{number}.qkv", x))
        return operators.attend(qkv, tokens, self.spec.heads, self.weights.get("relative_bias"))

    def _feed_forward(self, number: int, x: Tensor, context: Tensor) -> Tensor:
        name = f"layer{number}"
        x = self._norm(f"{name}.attention_norm", torch.addmm(*self._dense(f"{name}.out", context)), x)
        wide = functional.gelu(torch.addmm(*self._dense(f"{name}.up", x)))
        return self._norm(f"{name}.norm", torch.addmm(*self._dense(f"{name}.down", wide)), x)

    def _dense(self, name: str, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return self.weights[f"{name}.bias"], x, self.weights[f"{name}.weight"]

    def _norm(self, name: str, x: Tensor, residual: Tensor) -> Tensor:
        gain, bias = self.weights[f"{name}.gain"], self.weights[f"{name}.bias"]
        return operators.add_and_norm(x, residual, gain, bias, self.epsilon)
