"""The torch reference: transformers' own model, which a build is checked against."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from mpd.dataset import Features
from mpd.encoders import LMHead, encode_in_batches
from mpd.encoders.checkpoint import Checkpoint
from mpd.encoders.generic import Generic
from mpd.machine import has_bf16
from mpd.prompts import HIDDEN, PADDING, Prompts

# Not cuDNN's attention, which torch prefers from sm_90 on: it builds a plan for each new shape.
ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
SHORT = 128  # tokens; up to here, a CPU's backward pass is faster with plain attention than with flash


def fast_products(device: torch.device) -> torch.autocast:
    """Autocast matrix products to bf16 if the hardware supports it. The weights stay in fp32."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else has_bf16()
    return torch.autocast(device.type, torch.bfloat16, enabled=native)


class TorchEncoder(LMHead):
    device = "cpu"  # the features are returned on the CPU, whichever device the model is on
    url: str | None = None
    queries = 0

    def __init__(self, checkpoint: Checkpoint, token_budget: int = 512) -> None:
        self.checkpoint, self.model = checkpoint, checkpoint.model
        self.spec, self.tokenizer = checkpoint.spec, checkpoint.tokenizer
        self.token_budget = token_budget

    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        return self.checkpoint.output_layer()

    def encode(self, prompts: Prompts) -> Features:
        def run(batch: Prompts) -> Features:
            with torch.inference_mode():
                return {name: values.float().cpu().numpy() for name, values in self.forward(batch).items()}

        return encode_in_batches(prompts, run, self.token_budget, self.spec.reads_padding)

    def forward(self, batch: Prompts) -> dict[str, Tensor]:
        """One batch's features, with gradients."""
        tuning_on_cpu = torch.is_grad_enabled() and self.model.device.type == "cpu"
        plain = tuning_on_cpu and batch.input_ids.shape[1] <= SHORT
        with sdpa_kernel([SDPBackend.MATH] if plain else ATTENTION_KERNELS):
            return self._features(batch)

    def _features(self, batch: Prompts) -> dict[str, Tensor]:
        device, family = self.model.device, self.spec.family
        ids, positions, owners, masks = (torch.from_numpy(array).to(device) for array in vars(batch).values())
        present = owners != PADDING
        if family.encoder_decoder:
            return self._decode(ids, present)
        if self.spec.with_head or not family.graph:
            outputs = Generic(self.model, self.spec)(ids, present.long(), masks)
            if self.spec.masked:
                return {"states": outputs[0], "transformed": outputs[1]}
            return {"pooled": outputs[0] if self.spec.with_head else self._pool(outputs[0], present)}

        bias = torch.from_numpy(batch.attention_bias()).to(device, self.model.dtype)
        # One template needs only its padding hidden, and older versions of MPNet take no other mask.
        attention: Tensor | dict[str, Tensor] = bias if self.spec.shares_passes else present
        if family.sliding_window:
            far = (
                positions[:, None, :, None] - positions[:, None, None]
            ).abs() > self.model.config.sliding_window
            attention = {"full_attention": bias, "sliding_attention": bias.masked_fill(far, HIDDEN)}
        output = self.model.base_model(
            input_ids=ids,
            position_ids=positions + self.checkpoint.first_position,
            attention_mask=attention,
            output_hidden_states=self.spec.masked,
        )
        last = output.last_hidden_state
        if not self.spec.masked:
            return {"pooled": self._pool(last, present)}

        at = torch.arange(len(ids), device=device)[:, None], masks
        earlier = [output.hidden_states[layer][at] for layer in self.spec.layers[:-1]]
        if family.final_norm:
            earlier = list(map(self.model.base_model.get_submodule(family.final_norm), earlier))
        dense, norm = map(self.model.get_submodule, family.transform or ())
        transformed = norm(functional.gelu(dense(last[at])))
        return {"states": torch.stack([*earlier, last[at]], 2), "transformed": transformed}

    def _pool(self, last: Tensor, present: Tensor) -> Tensor:
        """`[B, L, H]` to `[B, H]`."""
        if self.spec.pooling == "first":
            pooled = last[:, 0]
        elif self.spec.pooling == "last":
            pooled = last[torch.arange(len(last)), present.sum(1) - 1]
        else:
            pooled = (last * present[..., None]).sum(1) / present.sum(1, keepdim=True)
        for layer in self.checkpoint.dense_layers:  # they stay as they are while the body is tuned
            weight, bias = (torch.tensor(one).to(pooled) for one in (layer.linear.weight, layer.linear.bias))
            pooled = functional.linear(pooled, weight, bias)
            pooled = (
                pooled if layer.activation == "identity" else getattr(functional, layer.activation)(pooled)
            )
        return functional.normalize(pooled) if self.spec.normalised else pooled

    def _decode(self, ids: Tensor, present: Tensor) -> dict[str, Tensor]:
        """For T5, the mask's state is the decoder's state at the step that predicts the masked span."""
        config, decoder = self.model.config, self.model.decoder
        opening = ids.new_tensor([config.decoder_start_token_id, self.spec.special.mask]).expand(len(ids), 2)
        read = self.model.encoder(input_ids=ids, attention_mask=present).last_hidden_state
        output = decoder(
            input_ids=opening,
            encoder_hidden_states=read,
            encoder_attention_mask=present,
            output_hidden_states=True,
            use_cache=False,
        )
        last = output.last_hidden_state[:, 1:]
        earlier = [decoder.final_layer_norm(output.hidden_states[k][:, 1:]) for k in self.spec.layers[:-1]]
        return {
            "states": torch.stack([*earlier, last], 2),
            "transformed": last * self.checkpoint.output_scale,
        }
