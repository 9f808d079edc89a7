"""What every student shares: how it reads texts, how its linear layer is fitted, and its finished stage."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mpd.dataset import Dataset
from mpd.encoders import Encoder
from mpd.head import Head
from mpd.inference.embedder import BLOCK, Embedder
from mpd.inference.model import Model
from mpd.inference.novelty import Novelty, fit_novelty
from mpd.inference.reader import Reader
from mpd.inference.stage import Stage
from mpd.prompts import sentence_template
from mpd.prompts.rarity import Rarity
from mpd.tasks.task import Task
from mpd.texts import Text
from mpd.training.distillation.pool import Splits
from mpd.training.distillation.teacher import TeacherInfo
from mpd.training.logistic import fit_logistic

PRIOR_STDS = 1.0, 2.5, 6.0, 15.0, 40.0  # of the weights, for features of length 1
TEMPERATURE = 3.0  # softens the targets, so that a student also learns how the unlikely classes rank


def student_reader(
    teacher: TeacherInfo, encoder: Encoder, location: str, templates: Sequence[str] = ()
) -> Reader:
    """A reader that prepares texts as the teacher does, except for the full stop that a template may need."""
    hints, templates = teacher.hints, templates or [sentence_template(teacher.pairs)]
    reader = Reader.of(encoder, location, templates, True, hints.max_length)
    preparation = replace(hints.preparation, full_stops=reader.preparation.full_stops)
    return replace(reader, preparation=preparation, tidy=hints.tidy and encoder.spec.masked)


def fit_to_teacher(
    train: Dataset,
    validation: Dataset,
    blocks: tuple[Sequence[Any], Sequence[Any]],
    offsets: tuple[np.ndarray | float, np.ndarray | float] = (0.0, 0.0),
) -> np.ndarray:
    """Logistic regression on the teacher's probabilities. Returns weights `[D, C]` that give its logits.

    `blocks` and `offsets` are as in `fit_logistic`, for the train rows and then the validation rows. The
    prior is widened for as long as the validation loss falls.
    """
    space, edges = train.space, np.cumsum([block.shape[1] for block in blocks[0]])[:-1]
    temperature = temperature_for(train)
    targets, prior = space.softened(train.probabilities, temperature), offsets[0] / temperature
    least, best = math.inf, None
    for std in PRIOR_STDS:
        weights = fit_logistic(blocks[0], targets, space, penalty=std**-2, offsets=prior, start=best)
        parts = zip(blocks[1], np.split(temperature * weights, edges), strict=True)
        loss = divergence(offsets[1] + sum(block @ part for block, part in parts), validation)
        if best is not None and loss >= least:
            break
        least, best = loss, weights
    assert best is not None
    return temperature * best


def temperature_for(rows: Dataset) -> float:
    """1 for hard labels, which can't be softened. A student that took them for softened would be too sure."""
    top = rows.probabilities.max(axis=1)
    return 1.0 if np.mean(top == top.max()) > 0.5 else TEMPERATURE


def divergence(logits: Any, rows: Dataset) -> float:
    """The mean KL divergence of `logits[N, C]` from the teacher's probabilities for the rows."""
    targets = rows.probabilities
    outcomes = targets if rows.space.exclusive else np.hstack([targets, 1 - targets])
    entropy = -(outcomes * np.log(np.maximum(outcomes, 1e-12))).sum(axis=1)
    return float((rows.space.cross_entropy(logits, targets)[0] - entropy).mean())


def student_stage(
    teacher: TeacherInfo, reader: Reader, head: Head, splits: Splits, templates: Sequence[str] = ()
) -> Stage:
    """The finished student."""
    rarity = fit_rarity(reader, splits.train_texts, splits.validation.texts)
    stage = with_novelty(teacher, reader, head, splits.train.take(slice(splits.typical)), rarity, templates)
    return replace(stage, choices={"teacher": teacher.hints.name, "taught_rows": len(splits.train)})


def with_novelty(
    teacher: TeacherInfo,
    reader: Reader,
    head: Head,
    train: Dataset,
    rarity: Rarity,
    templates: Sequence[str],
    cached: bool = False,
) -> Stage:
    """A student's stage, from typical `train` rows. With `cached`, the feature cache has those."""
    embedder = Embedder([reader], teacher.pairs, teacher.hints.windows)
    profile = replace(
        fit_novelty(embedder.cached() if cached else embedder, train.texts, train.probabilities).profile,
        scripts=np.array(teacher.hints.scripts, np.int64),  # a teacher can't teach what it can't read
        token_costs=rarity.costs,
        rarity_limit=np.array([rarity.limit]),
    )
    task = Task(templates, regression=teacher.space.kind == "regression")
    return Stage(embedder, head, Novelty(profile), task=task)


def stage_name(reader: Reader) -> str:
    spec = reader.encoder.spec
    return "static" if spec.static else spec.model.rpartition("/")[2]


def fidelity(student: Stage | Model, rows: Dataset) -> dict[str, float]:
    """A dict with the `agreement` with the teacher or, for a regression, the `mean_difference`."""
    space = rows.space
    found, expected = student.score(rows.texts).probabilities, rows.probabilities
    if space.kind == "regression":
        return {"mean_difference": round(float(np.abs((found - expected) @ space.classes).mean()), 4)}
    return {"agreement": round(1 - float(space.disagree(found, expected).mean()), 4)}


def fit_rarity(reader: Reader, texts: Sequence[Text], held_out: Sequence[Text]) -> Rarity:
    encoder = reader.encoder
    blocks = (reader.prompts(texts[start : start + BLOCK])[0][0] for start in range(0, len(texts), BLOCK))
    return Rarity.fit(blocks, reader.prompts(held_out)[0][0], encoder.tokenizer, encoder.spec.special.unknown)
