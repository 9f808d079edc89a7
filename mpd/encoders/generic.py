"""Any text model of transformers, called in the way that all of them share: with token ids and a mask."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mpd.encoders import EncoderSpec


class Generic(torch.nn.Module):
    """Gives what `spec` asks for, short of pooling. The reference runs it, and the exporter traces it."""

    def __init__(self, model: Any, spec: EncoderSpec) -> None:
        super().__init__()
        self.model, self.spec, self.training = model, spec, model.training

    def forward(self, ids: Tensor, present: Tensor, masks: Tensor) -> tuple[Tensor, ...]:
        """From `ids[B, L]`, `present[B, L]` of ones and zeros, and `masks[B, P]`, one of these:

        A classifier's last layer's input `[B, H]`; a sentence model's last states `[B, L, H]`; or a masked
        model's states `[B, P, K, H]` and the input `[B, P, H]` of its output matrix.
        """
        if self.spec.with_head:
            return (classify(self.model, ids, present)[0],)
        if not self.spec.masked:
            return (last_states(self.model, ids, present),)
        transformed, output = fill_masks(self.model, ids, present, masks)
        states = torch.stack([_at(output.hidden_states[layer], masks) for layer in self.spec.layers], 2)
        narrower = self.spec.width - self.model.get_output_embeddings().in_features  # as ALBERT's is
        return states, functional.pad(transformed, (0, narrower))


def last_states(model: Any, ids: Tensor, present: Tensor) -> Tensor:
    body = model.get_encoder() if hasattr(model, "decoder") and model.config.is_encoder_decoder else model
    return body(input_ids=ids, attention_mask=present).last_hidden_state


def reads_padding(model: Any, ids: Tensor) -> bool:
    """Whether padding changes the states of `ids[1, L]` despite the mask, as it does in a convolution."""
    present = torch.ones_like(ids)
    with torch.no_grad():
        alone = last_states(model, ids, present)
        padded = last_states(model, functional.pad(ids, (0, 5)), functional.pad(present, (0, 5)))
    return bool((padded[:, : ids.shape[1]] - alone).abs().max() > 2e-5 * alone.abs().max())


def last_layer(model: Any) -> Any:
    """A classifier's last dense layer."""
    return [module for module in model.modules() if isinstance(module, torch.nn.Linear)][-1]


def classify(model: Any, ids: Tensor, present: Tensor) -> tuple[Tensor, Tensor]:
    """The input of a classifier's last layer, and its logits."""
    caught: list[Tensor] = []
    with last_layer(model).register_forward_pre_hook(lambda _, inputs: caught.append(inputs[0])):
        logits = model(input_ids=ids, attention_mask=present).logits
    if caught[0].ndim == 3:  # a decoder scores every token, and answers with the last
        return _at(caught[0], present.sum(1, keepdim=True) - 1)[:, 0], logits
    return caught[0], logits


def fill_masks(model: Any, ids: Tensor, present: Tensor, masks: Tensor) -> tuple[Tensor, Any]:
    """The input of a masked model's output matrix, and its output. Only the masks get logits."""
    caught: list[Tensor] = []

    def keep_masks(_: Any, inputs: tuple[Tensor]) -> Tensor:
        caught.append(_at(inputs[0], masks))
        return caught[0]

    with model.get_output_embeddings().register_forward_pre_hook(keep_masks):
        output = model(input_ids=ids, attention_mask=present, output_hidden_states=True)
    return caught[0], output


def has_plain_lm_head(model: Any, ids: Tensor) -> bool:
    """Whether its logits come straight from one dense layer, which label words can then be scored with."""
    layer = model.get_output_embeddings()
    if not isinstance(layer, torch.nn.Linear) or layer.in_features > model.config.hidden_size:
        return False
    caught: list[Tensor] = []
    with torch.no_grad(), layer.register_forward_hook(lambda _, inputs, output: caught.append(output)):
        logits = model(input_ids=ids).logits
    return bool(caught) and torch.equal(caught[0], logits)


def _at(states: Tensor, columns: Tensor) -> Tensor:
    """`[B, L, H]` at `columns[B, P]`."""
    return states.gather(1, columns[..., None].expand(-1, -1, states.shape[2]))
