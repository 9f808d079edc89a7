"""mpd's recipes, and the paper's ablations of its own."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.accuracy.cell import Cell
from mpd.kernels.sinkhorn_torch import cosines
from mpd.tasks.task import load_task
from mpd.training.recipes import paper

Method = Callable[[Cell], dict[str, Any]]

TEMPLATE_ROWS = 300  # of the test file, as every set of templates costs an encoding
_MORE = ["{text} This is about {mask}.", "A {mask} news : {text}"]
TEMPLATES = {
    "instruction": [
        "Which section of a newspaper is this article from? {text} Answer : {mask}.",
        "Read the article and name its topic. {text} Topic : {mask}.",
        "{text} Is this politics, sports, business or technology? It is {mask}.",
    ],
    "example": [
        "The senate passed the treaty. Topic : politics. {text} Topic : {mask}.",
        "Rovers won the final 2-0. Topic : sports. {text} Topic : {mask}.",
        "Profits at the bank rose 8%. Topic : business. {text} Topic : {mask}.",
    ],
}


def recipe(cell: Cell, preset: bool = True, limit: int | None = None, **settings: Any) -> dict[str, Any]:
    """With a preset, the masked model works alone, so that recipes are compared on the same model."""
    given = {"task": cell.task, "sentence_model": None} if preset else {}
    stage, seconds = cell.train(**given | settings)
    made = stage.summary()
    chosen = {"models": len(made["models"]), "template": (made["templates"] or [None])[0]}
    return {**cell.measure(stage, limit), "train_seconds": round(seconds, 2), **chosen}


def changed_task(cell: Cell, limit: int | None = None, **changes: Any) -> dict[str, Any]:
    return recipe(cell, limit=limit, recipe="paper", task=replace(load_task(cell.task), **changes))


def some_templates(cell: Cell, count: int) -> dict[str, Any]:
    return changed_task(cell, TEMPLATE_ROWS, templates=[*load_task(cell.task).templates, *_MORE][:count])


def changed_head(cell: Cell, **changes: Any) -> dict[str, Any]:
    stage = cell.train(task=cell.task, recipe="paper")[0]
    return cell.measure(replace(stage, head=replace(stage.head, **changes)))


def changed_transport(
    cell: Cell, count: int = paper.PROTOTYPES, score: paper.Scorer = paper.transport_scores
) -> dict[str, Any]:
    """The paper's head with `count` prototypes a class, trained and run with another `score`."""
    stage = cell.train(task=cell.task, recipe="paper")[0]
    head, examples = stage.head, stage.examples
    transport = paper.fit_transport(examples.features["states"][:, :, -1], examples.targets, 0, count, score)
    features = stage.embedder.embed(cell.test_rows().texts)
    views, prototypes = torch.from_numpy(transport.views(features)), torch.from_numpy(transport.prototypes)
    fused = score(views, prototypes, transport.reg, transport.rounds).numpy() + head.beta * head.words.scores(
        features
    )
    return cell.share_right(np.array(head.space.classes)[fused.argmax(axis=1)])


def uniform_plan(views: torch.Tensor, prototypes: torch.Tensor, *_: Any) -> torch.Tensor:
    return cosines(views, prototypes).mean((-2, -1))


def cosine_plan(views: torch.Tensor, prototypes: torch.Tensor, *_: Any) -> torch.Tensor:
    """Each pair weighs by the softmax of the cosines, with no marginals to meet."""
    similarity = cosines(views, prototypes).flatten(-2)
    return (similarity.detach().softmax(-1) * similarity).sum(-1)


RECIPES: dict[str, Method] = {
    "paper": partial(recipe, recipe="paper"),
    "auto": recipe,
    "auto, no task": partial(recipe, preset=False),
    "paper, separate fp32": partial(recipe, recipe="paper", passes="separate", precision="fp32"),
}
ABLATIONS: dict[str, Method] = {
    "no class scores": partial(changed_head, words=None),
    "no transport": partial(changed_head, layer=None),
    "no expansion": partial(changed_task, expand=False),
    "uniform plan": partial(changed_transport, score=uniform_plan),
    "cosine plan": partial(changed_transport, score=cosine_plan),
    **{f"Q = {count}": partial(changed_transport, count=count) for count in (1, 5)},
    **{f"beta = {beta}": partial(changed_head, beta=beta) for beta in (0.01, 0.25, 1.0)},
}
TEMPLATE_ABLATIONS: dict[str, Method] = {
    **{f"P = {count}": partial(some_templates, count=count) for count in (3, 1, 5)},
    **{name: partial(changed_task, limit=TEMPLATE_ROWS, templates=t) for name, t in TEMPLATES.items()},
}
