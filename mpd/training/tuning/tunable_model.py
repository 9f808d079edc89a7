"""A model being tuned, with the linear map from its features to logits."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mpd.dataset import Dataset
from mpd.encoders.checkpoint import Checkpoint
from mpd.encoders.reference import TorchEncoder, fast_products
from mpd.errors import MPDError
from mpd.head import Head, LabelWords
from mpd.inference.reader import Reader
from mpd.prompts import TEXT, Prompts
from mpd.prompts.layout import Layout
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.training.logistic import fit_logistic
from mpd.training.settings import Settings
from mpd.training.trainer import Trainer

PENALTY = 0.01  # on the linear layer that imitates a frozen head


@dataclass(frozen=True)
class TunableModel:
    encoder: TorchEncoder
    reader: Reader
    task: Task
    space: LabelSpace
    words: LabelWords | None  # None if the logits come from a pooled vector
    rows: Tensor  # [P, C, H]
    biases: Tensor  # [P, C]

    def logits(self, prompts: Prompts, first_template: int) -> Tensor:
        """`[B, templates of this pass, C]`."""
        with fast_products(self.encoder.model.device):
            features = self.encoder.forward(prompts)
        states = features["transformed"] if self.words else features["pooled"][:, None]
        used = slice(first_template, first_template + states.shape[1])
        return torch.einsum("bph,pch->bpc", states.float(), self.rows[used]) + self.biases[used]

    def parameters(self) -> dict[str, Tensor]:
        """The parameters that are trained, by name."""
        every = {**dict(self.encoder.model.named_parameters()), "rows": self.rows, "biases": self.biases}
        return {name: values for name, values in every.items() if values.requires_grad}

    def softened(self, temperature: float) -> "TunableModel":
        """The same model, with its linear layer divided by `temperature`."""
        return replace(self, rows=self.rows / temperature, biases=self.biases / temperature)

    def head(self) -> Head:
        """A head that gives the mean of these logits over the templates."""
        if self.words:
            return Head.of_words(self.space, self.words)
        rows, biases = (tensor[0].detach().cpu().numpy() for tensor in (self.rows, self.biases))
        return Head.linear(self.space, rows, biases)


def prompted(checkpoint: Checkpoint, task: Task, train: Dataset, settings: Settings) -> TunableModel:
    """A masked model whose logits are those of the label words, so it has no new parameters."""
    encoder = TorchEncoder(checkpoint)
    trainer = Trainer.new(encoder, "", task, train, settings)
    expand = bool(task.expand)
    if (words := trainer.label_words([expand]).get(expand)) is None:
        raise MPDError("Prompt-based fine-tuning needs label words. Pass a --task that has them.")
    device = encoder.model.device
    firsts = np.flatnonzero(np.diff(words.classes, prepend=-1))
    rows, biases = (
        torch.tensor(len(values) * np.add.reduceat(values, firsts, axis=1), device=device)
        for values in (words.rows, words.biases)
    )
    return TunableModel(encoder, trainer.embedder.first, trainer.task, train.space, words, rows, biases)


def from_frozen_head(checkpoint: Checkpoint, frozen: Trainer) -> TunableModel:
    """A sentence model under a linear layer that starts by giving the frozen head's probabilities.

    A random layer would learn slowly at the encoder's rate, and its gradients would damage the encoder.
    """
    encoder, train = TorchEncoder(checkpoint), frozen.examples
    vectors = train.features["pooled"].astype(np.float32)
    mean = vectors.mean(axis=0)
    scale = max(float(np.sqrt(((vectors - mean) ** 2).sum(axis=1).mean())), 1e-6)
    inputs = [(vectors - mean) / scale, np.ones((len(train), 1), np.float32)]
    weights = fit_logistic(
        inputs, frozen.fitted.head.predict_proba(train.features), train.space, penalty=PENALTY
    )
    rows = weights[:-1].T / np.float32(scale)
    layer = (
        torch.tensor(one[None], device=encoder.model.device) for one in (rows, weights[-1] - rows @ mean)
    )
    reader = replace(frozen.embedder.first, encoder=encoder)
    return TunableModel(encoder, reader, frozen.task, train.space, None, *layer)


def standard(checkpoint: Checkpoint, task: Task, train: Dataset, settings: Settings) -> TunableModel:
    """The usual baseline: a random linear layer on the first token's state, with no prompt."""
    encoder = TorchEncoder(replace(checkpoint, spec=replace(checkpoint.spec, pooling="first")))
    reader = Trainer.new(encoder, "", task, train, settings).embedder.first
    if train.pairs:
        reader = replace(reader, layouts=[_pair_layout(checkpoint)])
    rows = 0.02 * torch.randn(1, len(train.space.classes), checkpoint.spec.width)
    tensors = (
        values.to(encoder.model.device).requires_grad_() for values in (rows, torch.zeros(rows.shape[:2]))
    )
    return TunableModel(
        encoder,
        reader,
        Task(regression=task.regression, exact_labels=task.exact_labels),
        train.space,
        None,
        *tensors,
    )


def _pair_layout(checkpoint: Checkpoint) -> Layout:
    """Two texts with the special tokens that the model's tokenizer puts round a pair."""
    framed = checkpoint.original_tokenizer.backend_tokenizer.encode("a", "a")
    ids, gaps, gap = [], [], 0
    for token, text in zip(framed.ids, framed.sequence_ids, strict=True):
        if text is None:
            ids.append(token)
            gaps.append(gap)
        else:
            gap = text + 1
    starts = [gaps.count(0), gaps.count(0) + gaps.count(1)]
    return Layout(
        [0], [0, 1], [False, False], starts, ids, gaps, list(range(len(ids))), [TEXT] * len(ids), []
    )


def choose_parameters(model: Any, rank: int) -> Any:
    """Freeze what is not tuned. With a `rank`, add LoRA adapters and return the peft model that has them."""
    output = model.get_output_embeddings()
    if not rank:
        # The embeddings are a large part of a model, few of them are seen, and the head copies some.
        for table in filter(None, (model.get_input_embeddings(), output)):
            table.requires_grad_(False)
        return None
    from peft import LoraConfig, get_peft_model

    dense = [
        n for n, m in model.base_model.named_modules() if isinstance(m, torch.nn.Linear) and m is not output
    ]
    model.requires_grad_(False)
    return get_peft_model(model.base_model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=dense))
