"""A linear head on a small model that has not been tuned. It picks the model, and tuning starts from it."""

import logging
from dataclasses import dataclass, replace

import numpy as np

from mpd.encoders import EncoderSpec
from mpd.encoders.opening import open_encoder
from mpd.errors import MPDError
from mpd.export.cache import locate_encoder
from mpd.heads.head import Head
from mpd.inference.reader import Reader
from mpd.prompts import sentence_template
from mpd.tasks.defaults import template_sets
from mpd.training.distillation import DistillOptions
from mpd.training.distillation.linear import TEMPERATURE, cross_entropy, fit_logistic, least_loss, softened
from mpd.training.distillation.pool import Answers, Pool
from mpd.training.distillation.student import student_reader
from mpd.training.settings import SMALL_SENTENCE_MODEL, default_model

SMALL_MASKED_MODEL = "distilbert/distilroberta-base"
SMALL_MULTILINGUAL_MODEL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MULTILINGUAL_PIECES = 100_000  # English models have up to 50,000 word pieces, multilingual ones 120,000 up
LARGE_WORK = 12 * 768**2  # depth × width², of a base model; a teacher must have more for a masked student
PICKING_ROWS = 300  # that teach each candidate's head, so that picking costs less than an epoch
MIN_GAIN = 0.15  # of the divergence from the teacher, for a slower model to be picked

log = logging.getLogger("mpd")


@dataclass(frozen=True)
class FrozenStudent:
    model: str
    reader: Reader
    templates: list[str]  # one for a masked model, none for a sentence model
    kind: str
    rows: np.ndarray  # [C, H], of the pooled vector or of the transformed state at the mask
    biases: np.ndarray  # [C]
    spellings: list[str]  # [C]
    divergence: float  # from the teacher, on the choosing rows

    def head(self) -> Head:
        if not self.templates:
            return linear_head(self.rows, self.biases, self.kind)
        words = Words(self.rows[None], self.biases[None], np.arange(len(self.rows)), self.spellings)
        return Head(None, words, 1.0, np.zeros_like(self.biases), kind=self.kind)

    def divergence_with(self, reader: Reader, rows: Answers) -> float:
        """From the teacher, when the same head stands on another model."""
        logits = _vectors([reader], rows, False) @ self.rows.T + self.biases
        return _divergence(logits, rows.probabilities, self.kind)


def usual_models(teacher: Trained) -> list[str]:
    """The sentence model first. A masked one pays only where the teacher is large and uses label words."""
    encoders = [reader.encoder for reader in teacher.predictor.readers]
    if any(encoder.tokenizer.get_vocab_size() > MULTILINGUAL_PIECES for encoder in encoders):
        return [default_model(SMALL_MULTILINGUAL_MODEL)]
    prompted = teacher.predictor.head.words and token_work(encoders[0].spec) > LARGE_WORK
    names = [SMALL_SENTENCE_MODEL, SMALL_MASKED_MODEL] if prompted else [SMALL_SENTENCE_MODEL]
    return list(map(default_model, names))


def pick_model(teacher: Trained, models: list[str], pool: Pool, options: DistillOptions) -> str:
    """The fastest of the models, unless a slower one is clearly closer to the teacher before tuning."""
    if len(models) == 1:
        return models[0]
    sample = replace(pool, teaching=pool.teaching[:PICKING_ROWS])
    fits = [fit_frozen(teacher, model, sample, options) for model in models]
    best, *slower = sorted(fits, key=lambda fit: token_work(fit.reader.encoder.spec))
    for fit in slower:
        best = fit if fit.divergence < (1 - MIN_GAIN) * best.divergence else best
    compared = ", ".join(f"{fit.model} {fit.divergence:.3f}" for fit in fits)
    log.info("The student is %s. Divergence from the teacher before tuning: %s.", best.model, compared)
    return best.model


def fit_frozen(teacher: Trained, model: str, pool: Pool, options: DistillOptions) -> FrozenStudent:
    """A masked model reads one prompt, and its head starts from the teacher's label words."""
    location, kind = locate_encoder(model, options.precision, options.device), teacher.predictor.kind
    encoder = open_encoder(location, options.device, options.threads)
    templates = [_template(teacher)] if encoder.spec.masked else []
    template = templates[0] if templates else sentence_template(teacher.predictor.pairs)
    reader = student_reader(teacher, encoder, location, template)
    first_rows, first_biases, spellings = _label_words(teacher, reader, templates)

    cached = with_feature_cache([reader])
    teaching, choosing = (_vectors(cached, rows, options.progress) for rows in (pool.teaching, pool.choosing))
    centre = teaching.mean(axis=0)
    spread = max(float(np.sqrt(((teaching - centre) ** 2).sum(axis=1).mean())), 1e-6)
    block = np.column_stack([(teaching - centre) / spread, np.ones(len(teaching), np.float32)])
    offsets = (teaching @ first_rows.T + first_biases) / TEMPERATURE
    targets, expected = softened(pool.teaching.probabilities, kind), pool.choosing.probabilities

    def fit(freedom: float) -> tuple[float, FrozenStudent]:
        matrix = TEMPERATURE * freedom * fit_logistic([freedom * block], targets, kind, offsets)[0]
        change = matrix[:-1].T / spread
        rows, biases = first_rows + change, first_biases + matrix[-1] - change @ centre
        divergence = _divergence(choosing @ rows.T + biases, expected, kind)
        return divergence, FrozenStudent(model, reader, templates, kind, rows, biases, spellings, divergence)

    return least_loss(fit)


def token_work(spec: EncoderSpec) -> int:
    """What a token costs a model, up to a constant."""
    return spec.depth * spec.width**2


def _template(teacher: Trained) -> str:
    """The shortest of the teacher's, or of the built-in ones."""
    taught = teacher.predictor
    built_in = template_sets(taught.classes, taught.pairs, teacher.task.regression)[0]
    return min(teacher.task.templates or built_in, key=len)


def _label_words(
    teacher: Trained, reader: Reader, templates: list[str]
) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Rows `[C, H]`, biases and a spelling for each class. Without label words, the rows are zeros."""
    classes, words = teacher.predictor.classes, teacher.predictor.head.words
    if templates and words:
        by_class = [np.array(words.spellings)[words.classes == at].tolist() for at in range(len(classes))]
        blank = read_features([reader], [("", "") if teacher.predictor.pairs else ""], 1, False)
        try:
            verbalizer = Verbalizer(reader.encoder, templates, by_class, blank["transformed"][0])
        except MPDError as error:
            log.warning("The student starts without label words. %s", error)
        else:
            matrix, biases = verbalizer.in_slot(False).as_linear()
            return matrix.T, biases, [" / ".join(spellings) for spellings in by_class]
    zeros = np.zeros((len(classes), reader.encoder.spec.width), np.float32)
    return zeros, zeros[:, 0], list(map(str, classes))


def _vectors(readers: list[Reader], rows: Answers, progress: bool) -> np.ndarray:
    features = read_features(readers, rows.texts, 1, progress)
    return (features["pooled"] if "pooled" in features else features["transformed"][:, 0]).astype(np.float32)


def _divergence(logits: np.ndarray, probabilities: np.ndarray, kind: str) -> float:
    """Kullback and Leibler's, as a mean over the rows."""
    outcomes = np.hstack([probabilities, 1 - probabilities]) if kind == "multi" else probabilities
    entropy = -(outcomes * np.log(np.maximum(outcomes, 1e-12))).sum(axis=1)
    return float((cross_entropy(logits, probabilities, kind) - entropy).mean())
