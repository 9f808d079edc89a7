"""transformers in fp16 with a pass per template, written plainly and then as fast as we could make it."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from benchmarks.gpu.model import TEMPLATES
from mpd.encoders import token_batches
from mpd.encoders.reference import ATTENTION_KERNELS

LABEL_WORDS = slice(10, 12)


def _prompts(texts: list[str], template: str) -> list[str]:
    return [template.replace(" {mask}", "<mask>").replace("{text}", text) for text in texts]


@torch.inference_mode()
@sdpa_kernel(ATTENTION_KERNELS)  # cuDNN's would build a plan for each new shape, and slow the peer unfairly
def plain(model: Any, tokenizer: Any, texts: list[str], batch: int = 16) -> Tensor:
    """What research code does: the masked LM on batches in file order."""
    outputs = []
    for template in TEMPLATES:
        for start in range(0, len(texts), batch):
            prompts = _prompts(texts[start : start + batch], template)
            inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(model.device)
            outputs.append(
                model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id][:, LABEL_WORDS]
            )
    return torch.cat(outputs).cpu()


def tuned(model: Any, tokenizer: Any, texts: list[str], budget: int) -> Callable[[], Tensor]:
    """Tokenise now. The call runs sorted batches of `budget` tokens, with logits only at the masks."""
    batches = []
    for template in TEMPLATES:
        encoded = tokenizer(_prompts(texts, template))["input_ids"]
        for rows in token_batches(np.array(list(map(len, encoded))), budget):
            inputs = tokenizer.pad({"input_ids": [encoded[row] for row in rows]}, return_tensors="pt").to(
                model.device
            )
            batches.append((inputs, (inputs["input_ids"] == tokenizer.mask_token_id).nonzero(as_tuple=True)))

    @torch.inference_mode()
    @sdpa_kernel(ATTENTION_KERNELS)
    def run() -> Tensor:
        states = (model.base_model(**inputs).last_hidden_state[masks] for inputs, masks in batches)
        return torch.cat([model.lm_head(each)[:, LABEL_WORDS].clone() for each in states]).cpu()

    return run
