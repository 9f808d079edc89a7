"""Building a student's reader and its finished classifier, for every kind of student."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpd.encoders import Encoder
from mpd.heads.head import Head
from mpd.inference.embedder import BLOCK
from mpd.inference.novelty import Novelty
from mpd.inference.rarity import Rarity
from mpd.inference.reader import Reader
from mpd.tasks.task import Task
from mpd.training.distillation.pool import Answers, Pool, differing


def student_reader(teacher: Trained, encoder: Encoder, location: str, template: str) -> Reader:
    """A reader that prepares texts as the teacher does, except for the template's final full stop."""
    first = teacher.predictor.readers[0]
    reader = Reader.of(encoder, location, [template], True, first.max_length)
    preparation = replace(first.preparation, full_stops=reader.preparation.full_stops)
    return replace(reader, preparation=preparation, tidy=first.tidy and encoder.spec.masked)


def as_student(
    teacher: Trained,
    reader: Reader,
    head: Head,
    templates: Sequence[str],
    pool: Pool,
    checkpoints: Sequence[Path] = (),
) -> Trained:
    """The finished student, with its novelty. Its `choices` give its agreement on the checking rows."""
    taught = teacher.predictor
    predictor = Predictor([reader], head, taught.classes, taught.pairs, taught.windows)
    predictor = with_novelty(predictor, pool.teaching.texts, pool.teaching.probabilities)
    predictor = _with_rarity(predictor, taught, pool)
    choices = {
        "teacher": taught.readers[0].encoder.spec.model,
        "taught_rows": len(pool.teaching),
        "held_out_rows": len(pool.checking),
        **closeness(predictor, pool.checking),
    }
    task = Task(templates, regression=teacher.task.regression)
    return Trained(predictor, task, "auto", teacher.seed, None, choices, checkpoints, teacher.matrix)


def _with_rarity(student: Predictor, teacher: Predictor, pool: Pool) -> Predictor:
    """Add the pool's token frequencies, and the teacher's scripts: it can't teach what it can't read."""
    reader, texts = student.readers[0], [*pool.teaching.texts, *pool.unread]
    blocks = (reader.prompts(texts[start : start + BLOCK])[0][0] for start in range(0, len(texts), BLOCK))
    held_out, encoder = reader.prompts(pool.choosing.texts)[0][0], reader.encoder
    rarity = Rarity.fit(blocks, held_out, encoder.tokenizer, encoder.spec.special.unknown)
    assert student.novelty
    familiar = replace(
        student.novelty.profile,
        scripts=teacher.learned_scripts,
        token_costs=rarity.costs,
        rarity_limit=np.array([rarity.limit]),
    )
    return replace(student, novelty=Novelty(familiar))


def closeness(student: Predictor, rows: Answers) -> dict[str, float]:
    """A dict with the `agreement` with the teacher or, for a regression, the `mean_difference`."""
    found, expected = student.score(rows.texts).probabilities, rows.probabilities
    if student.kind == "regression":
        return {"mean_difference": round(float(np.abs((found - expected) @ student.classes).mean()), 4)}
    return {"agreement": round(1 - float(differing(found, expected, student.kind).mean()), 4)}
