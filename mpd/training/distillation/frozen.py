"""A linear head on a small frozen model. It is how the model is picked, and where tuning starts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.head import Head, LabelWords
from mpd.inference.embedder import Embedder
from mpd.inference.reader import Reader
from mpd.tasks.label_space import LabelSpace
from mpd.tasks.task import Task
from mpd.tasks.templates import template_sets
from mpd.texts import Text
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.pool import Splits
from mpd.training.distillation.student import divergence, fit_to_teacher, student_reader
from mpd.training.distillation.teacher import Teacher, TeacherHints, TeacherInfo, token_work
from mpd.training.settings import MULTILINGUAL_SENTENCE_MODEL, SMALL_SENTENCE_MODEL, default_model
from mpd.training.verbalizer import verbalize

SMALL_MASKED_MODEL = "distilbert/distilroberta-base"
PICKING_ROWS = 300  # on which each candidate's head is fitted, so that picking costs less than an epoch
MIN_GAIN = 0.15  # the share by which a slower model must lower the divergence, to be picked

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class FrozenStudent:
    model: str
    reader: Reader
    templates: list[str]  # one for a masked model, none for a sentence model
    space: LabelSpace
    weights: np.ndarray  # [C, H], on the sentence vector or on the transformed state at the mask
    biases: np.ndarray  # [C]
    spellings: list[str]  # [C], the label words

    @property
    def head(self) -> Head:
        if not self.templates:
            return Head.linear(self.space, self.weights, self.biases)
        classes = np.arange(len(self.weights))
        words = LabelWords(self.weights[None], self.biases[None], classes, self.spellings)
        return Head.of_words(self.space, words)

    def probabilities(self, texts: Sequence[Text]) -> np.ndarray:
        return self.space.probabilities(frozen_vectors(self, texts) @ self.weights.T + self.biases)

    def disagreement(self, texts: Sequence[Text], expected: np.ndarray) -> float:
        """The share of texts whose label differs from that of the teacher's `expected` probabilities."""
        return float(self.space.disagree(self.probabilities(texts), expected).mean())

    def divergence(self, rows: Dataset, tuned: Reader | None = None) -> float:
        """The mean KL divergence from the teacher, on this model or with the same head on a `tuned` one."""
        embedder = Embedder([tuned]) if tuned else Embedder([self.reader]).cached()
        return divergence(_vectors(embedder, rows.texts) @ self.weights.T + self.biases, rows)


def candidate_models(hints: TeacherHints) -> list[str]:
    """A sentence model, and also a masked one if the teacher is large and uses label words."""
    if hints.multilingual:
        return [default_model(MULTILINGUAL_SENTENCE_MODEL)]
    masked = [SMALL_MASKED_MODEL] if hints.large and hints.label_words else []
    return list(map(default_model, [SMALL_SENTENCE_MODEL, *masked]))


def pick_model(teacher: Teacher, models: list[str], splits: Splits, options: DistillOptions) -> str:
    """The fastest of the models, unless a slower one is clearly closer to the teacher before tuning."""
    if len(models) == 1:
        return models[0]
    sample = replace(splits, train=splits.train.take(slice(PICKING_ROWS)))
    students = [fit_frozen(teacher, model, sample, options) for model in models]
    students.sort(key=lambda student: token_work(student.reader.encoder.spec))
    divergences = {student.model: student.divergence(splits.validation) for student in students}
    best = students[0].model
    for model, found in divergences.items():
        best = model if found < (1 - MIN_GAIN) * divergences[best] else best
    compared = ", ".join(f"{model} {found:.3f}" for model, found in divergences.items())
    log.debug("The student is %s. KL divergence from the teacher before tuning: %s.", best, compared)
    return best


def open_frozen(teacher: TeacherInfo, model: str, options: DistillOptions) -> FrozenStudent:
    """An unfitted student. A masked model reads one prompt, and starts from the teacher's label words."""
    encoder, location = options.runtime.open(model)
    templates = [_shortest_template(teacher)] if encoder.spec.masked else []
    reader = student_reader(teacher, encoder, location, templates)
    return FrozenStudent(model, reader, templates, teacher.space, *_initial_head(teacher, reader, templates))


def fit_frozen(teacher: Teacher, model: str, splits: Splits, options: DistillOptions) -> FrozenStudent:
    return fit_head(open_frozen(teacher, model, options), splits, options)


def fit_head(student: FrozenStudent, splits: Splits, options: DistillOptions) -> FrozenStudent:
    """The student's own weights are the prior's mean."""
    weights, biases = student.weights, student.biases
    train, validation = (
        frozen_vectors(student, rows.texts, options.progress) for rows in (splits.train, splits.validation)
    )
    mean = train.mean(axis=0)
    scale = max(float(np.sqrt(((train - mean) ** 2).sum(axis=1).mean())), 1e-6)

    def blocks(vectors: np.ndarray) -> list[np.ndarray]:
        return [np.column_stack([(vectors - mean) / scale, np.ones(len(vectors), np.float32)])]

    offsets = train @ weights.T + biases, validation @ weights.T + biases
    fitted = fit_to_teacher(splits.train, splits.validation, (blocks(train), blocks(validation)), offsets)
    change = fitted[:-1].T / scale
    return replace(student, weights=weights + change, biases=biases + fitted[-1] - change @ mean)


def frozen_vectors(student: FrozenStudent, texts: Sequence[Text], progress: bool = False) -> np.ndarray:
    """`[N, H]`, through the feature cache."""
    return _vectors(Embedder([student.reader]).cached(), texts, progress)


def _shortest_template(teacher: TeacherInfo) -> str:
    """Of the teacher's templates or, if it has none, of the built-in ones."""
    task = Task(teacher.hints.templates, regression=teacher.space.kind == "regression")
    return min(template_sets(task, teacher.space.classes, teacher.pairs)[0], key=len)


def _initial_head(
    teacher: TeacherInfo, reader: Reader, templates: list[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Weights `[C, H]`, biases and spellings from the label words. Without any, the weights are zeros."""
    classes, words = teacher.space.classes, teacher.hints.label_words
    if templates and words:
        empty = Embedder([reader], teacher.pairs).embed([("", "") if teacher.pairs else ""])["transformed"][0]
        try:
            matrix, biases = verbalize(reader.encoder, templates, words, empty, expand=False).as_linear()
        except MPDError as error:
            log.warning("The student starts without label words. %s", error)
        else:
            return matrix.T, biases, [" / ".join(of_class) for of_class in words]
    zeros = np.zeros((len(classes), reader.encoder.spec.width), np.float32)
    return zeros, zeros[:, 0], list(map(str, classes))


def _vectors(embedder: Embedder, texts: Sequence[Text], progress: bool = False) -> np.ndarray:
    features = embedder.embed(texts, progress)
    return (features["pooled"] if "pooled" in features else features["transformed"][:, 0]).astype(np.float32)
