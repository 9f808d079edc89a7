"""What a user could do instead, on the same rows."""

import tempfile
import time
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression

from benchmarks.accuracy.cell import Cell
from benchmarks.accuracy.methods import Method
from mpd.tasks.task import Task, load_task
from mpd.training.recipes import paper
from mpd.training.settings import SENTENCE_MODEL

IN_CONTEXT_ROWS, SETFIT_ROWS = 200, 1000


def prompting(cell: Cell, task: Task | None = None, limit: int | None = None) -> dict[str, Any]:
    """Plain zero-shot prompting: the likeliest label word in the first template, with no calibration."""
    task = replace(task or load_task(cell.task), expand=False)
    stage = replace(cell, shots=0).train(task=task, sentence_model=None)[0]
    encoder, words = stage.embedder.first.encoder, stage.head.words
    space = " " * task.templates[0].partition("{mask}")[0].endswith(" ")
    rows, biases = encoder.word_rows(
        np.array([encoder.tokenizer.encode(space + word).ids[0] for word in words.spellings])
    )
    states = stage.embedder.embed(cell.test_rows(limit).texts)["transformed"][:, 0]
    return cell.share_right(
        np.array(stage.head.space.classes)[words.classes[(states @ rows.T + biases).argmax(axis=1)]], limit
    )


def in_context(cell: Cell) -> dict[str, Any]:
    """The training rows, filled into the first template, stand before the text."""
    task, rows = load_task(cell.task), cell.train_rows
    shown = []
    for text, label in zip(rows.texts, rows.labels, strict=True):
        first, second = (text, "") if isinstance(text, str) else text
        shown.append(task.templates[0].format(text=first, text2=second, mask=task.label_words[label][0]))
    return prompting(cell, replace(task, templates=[" ".join([*shown, task.templates[0]])]), IN_CONTEXT_ROWS)


def dect(cell: Cell) -> dict[str, Any]:
    """DecT (Cui et al. 2023) on the first template: a prototype and radius a class, and word scores."""
    stage = cell.train(task=replace(load_task(cell.task), expand=False), recipe="paper")[0]
    words = stage.head.words
    train, test = (stage.examples.features, stage.embedder.embed(cell.test_rows().texts))
    labels = torch.from_numpy(stage.examples.targets.argmax(axis=1))
    torch.manual_seed(0)
    projection = torch.nn.Linear(train["states"].shape[-1], paper.WIDTH, bias=False)
    prototypes = torch.nn.init.xavier_uniform_(torch.empty(len(stage.head.space.classes), paper.WIDTH))

    def distances(features: dict[str, np.ndarray]) -> torch.Tensor:
        return torch.cdist(projection(torch.from_numpy(features["states"][:, 0, -1]).float()), prototypes)

    def fused(features: dict[str, np.ndarray]) -> torch.Tensor:
        calibrated = words.parts(features)[:, 0] * len(words.rows)
        return radii - distances(features) + stage.head.beta * torch.from_numpy(calibrated)

    with torch.no_grad():
        radii = torch.stack(
            [column[labels == index].mean() for index, column in enumerate(distances(train).T)]
        )
    optimiser = torch.optim.Adam([projection.weight, radii.requires_grad_()], lr=0.01)
    for _ in range(paper.EPOCHS):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(fused(train), labels).backward()
        optimiser.step()
    return cell.share_right(np.array(stage.head.space.classes)[fused(test).argmax(1).numpy()])


def logistic(cell: Cell) -> dict[str, Any]:
    """scikit-learn's logistic regression on unit sentence vectors."""
    stage = cell.train(model=SENTENCE_MODEL)[0]
    test = stage.embedder.embed(cell.test_rows().texts)
    vectors = [features["pooled"].astype(np.float32) for features in (stage.examples.features, test)]
    known, new = (x / np.linalg.norm(x, axis=1, keepdims=True) for x in vectors)
    return cell.share_right(
        LogisticRegression(C=10, max_iter=1000).fit(known, stage.examples.labels).predict(new)
    )


def setfit(cell: Cell) -> dict[str, Any]:
    """SetFit with its default arguments. It needs `pip install setfit`."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    rows, model, start = cell.train_rows, SetFitModel.from_pretrained(SENTENCE_MODEL), time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            output_dir=folder, save_strategy="no", report_to="none", show_progress_bar=False
        )
        Trainer(model, arguments, Dataset.from_dict({"text": rows.texts, "label": rows.labels})).train()
    seconds = round(time.process_time() - start)
    return cell.share_right(model.predict(cell.test_rows(SETFIT_ROWS).texts), SETFIT_ROWS) | {
        "train_seconds": seconds
    }


BASELINES: dict[str, Method] = {
    "prompting": prompting,
    "in-context": in_context,
    "DecT": dect,
    "logistic regression": logistic,
    "SetFit": setfit,
}
