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
from mpd.heads.head import Head, LabelWords
from mpd.inference.reader import Reader
from mpd.prompts import TEXT, Prompts
from mpd.prompts.layout import Layout
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.training.settings import Settings
from mpd.training.trainer import Trainer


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
        """Those that are tuned."""
        every = {**dict(self.encoder.model.named_parameters()), "rows": self.rows, "biases": self.biases}
        return {name: values for name, values in every.items() if values.requires_grad}

    def head(self) -> Head:
        """The same map, as a head that a folder can hold. Templates' logits are averaged."""
        if self.words:
            return Head.of_words(self.space, self.words)
        rows, biases = (tensor[0].detach().cpu().numpy() for tensor in (self.rows, self.biases))
        return Head.linear(self.space, rows, biases)


def prompted(checkpoint: Checkpoint, task: Task, train: Dataset, settings: Settings) -> TunableModel:
    """Logits come from the label words, so nothing new has to be learnt."""
    if not checkpoint.spec.masked:
        raise MPDError(f"{checkpoint.spec.model} has no LM head. Tune it with --method standard.")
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


def standard(checkpoint: Checkpoint, task: Task, train: Dataset, settings: Settings) -> TunableModel:
    """A new linear layer on the first token's state. A pair is framed as the model's tokenizer frames it."""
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
    """Leave gradients on for what is tuned. With a `rank`, gives the peft model that holds the adapters."""
    output = model.get_output_embeddings()
    if not rank:
        # The tables are a large part of a model, few of their rows are seen, and the head copies some.
        for table in filter(None, (model.get_input_embeddings(), output)):
            table.requires_grad_(False)
        return None
    from peft import LoraConfig, get_peft_model

    dense = [
        n for n, m in model.base_model.named_modules() if isinstance(m, torch.nn.Linear) and m is not output
    ]
    model.requires_grad_(False)
    return get_peft_model(model.base_model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=dense))
