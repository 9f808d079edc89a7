"""The static student: a score for each word piece and common pair of pieces, added up over the text.

A piece's scores are the sum of two parts. One is linear in the sentence model's vector for that piece, so it
carries over to pieces that the pool lacks. The other is the piece's own.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import sparse

from mpd.encoders.opening import open_encoder
from mpd.encoders.static import SLOTS, pair_slots
from mpd.export.static import StaticTable, export_static, piece_vectors
from mpd.inference.embedder import BLOCK
from mpd.inference.reader import Reader
from mpd.prompts import PADDING, sentence_template
from mpd.texts import Text
from mpd.training.distillation.linear import TEMPERATURE, cross_entropy, fit_logistic, least_loss, softened
from mpd.training.distillation.pool import Answers, Pool
from mpd.training.distillation.student import as_student, student_reader

OWN_SCORES, PAIR_SCORES = 0.6, 0.4  # prior standard deviations, relative to that of the shared part
MAX_SCORES = 500_000  # fitted for pieces, and again for pairs, the commonest first; it bounds time and memory
MAX_PAIRS = 50_000
TOPIC_WIDTH = 64  # principal components of the vectors, kept beside the scores for novelty
SCORE_SCALE = 0.01  # the scores are stored this small, so that novelty hardly sees them


@dataclass(frozen=True)
class Bags:
    """Counts of each text's pieces and pairs, over the square root of its length."""

    pieces: sparse.csr_array  # [N, V]
    pairs: sparse.csr_array  # [N, SLOTS]


def static_student(
    teacher: Trained, source: Reader, pool: Pool, further: Answers, threads: int | None, folder: Path
) -> Trained:
    """Train on the pool and `further` rows, from the sentence model `source`. Writes into `folder`."""
    kind, rows = teacher.predictor.kind, pool.teaching + further
    table, biases = _fit(source, rows, pool.choosing, kind)
    export_static(table, source.encoder, folder)
    encoder = open_encoder(str(folder), "cpu", threads)
    reader = student_reader(teacher, encoder, str(folder), sentence_template(teacher.predictor.pairs))
    head = linear_head(np.eye(len(biases), encoder.spec.width) / SCORE_SCALE, biases, kind)
    return as_student(teacher, reader, head, [], pool)


def _fit(source: Reader, rows: Answers, choosing: Answers, kind: str) -> tuple[StaticTable, np.ndarray]:
    """The table, whose first C columns are the scores, and the classes' biases."""
    bags, held_out = _bags(source, rows.texts), _bags(source, choosing.texts)
    most = MAX_SCORES // rows.probabilities.shape[1]
    pieces, pairs = _commonest(bags.pieces, 1, most), _commonest(bags.pairs, 2, min(most, MAX_PAIRS))
    vectors = _weighted(piece_vectors(source.encoder), bags.pieces)
    texts = bags.pieces @ vectors
    blocks = [texts, OWN_SCORES * bags.pieces[:, pieces], PAIR_SCORES * bags.pairs[:, pairs]]
    blocks.append(np.ones((len(rows), 1), np.float32))
    targets = softened(rows.probabilities, kind)

    def fit(prior_std: float) -> tuple[float, tuple[np.ndarray, np.ndarray, np.ndarray]]:
        matrices = fit_logistic([prior_std * block for block in blocks], targets, kind)
        shared, own, paired, biases = (TEMPERATURE * prior_std * matrix for matrix in matrices)
        scores, pair_scores = vectors @ shared, PAIR_SCORES * paired
        scores[pieces] += OWN_SCORES * own
        logits = held_out.pieces @ scores + held_out.pairs[:, pairs] @ pair_scores + biases
        return cross_entropy(logits, choosing.probabilities, kind).mean(), (scores, pair_scores, biases[0])

    scores, pair_scores, biases = least_loss(fit)
    axes = np.linalg.eigh(texts.T @ texts).eigenvectors[:, -TOPIC_WIDTH:]
    table = np.hstack([SCORE_SCALE * scores, vectors @ axes])
    return StaticTable(table, SCORE_SCALE * pair_scores, pairs), biases


def _bags(reader: Reader, texts: list[Text]) -> Bags:
    pieces, pairs, count = [], [], reader.encoder.tokenizer.get_vocab_size()
    for start in range(0, len(texts), BLOCK):
        (prompts,), _ = reader.prompts(texts[start : start + BLOCK])
        present, weights = prompts.owners != PADDING, prompts.lengths.astype(np.float32) ** -0.5
        pieces.append(_counts(prompts.input_ids, present, weights, count))
        pairs.append(_counts(pair_slots(prompts.input_ids), present, weights, SLOTS))
    return Bags(sparse.vstack(pieces), sparse.vstack(pairs))


def _counts(columns: np.ndarray, present: np.ndarray, weights: np.ndarray, width: int) -> sparse.csr_array:
    rows = np.nonzero(present)[0]
    return sparse.csr_array((weights[rows], (rows, columns[present])), shape=(len(columns), width))


def _commonest(bag: sparse.csr_array, fewest: int, most: int) -> np.ndarray:
    """Up to `most` columns that are in at least `fewest` texts."""
    counts = np.bincount(bag.indices, minlength=bag.shape[1])
    return np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts >= fewest))]


def _weighted(vectors: np.ndarray, bag: sparse.csr_array) -> np.ndarray:
    """Centred, with common pieces weighted down, and scaled so that the texts' sums have length 1."""
    counts = np.bincount(bag.indices, minlength=bag.shape[1])
    rarity = np.log((2 + bag.shape[0]) / (1 + counts)).astype(np.float32)
    vectors = (vectors - vectors[counts > 0].mean(axis=0)) * np.sqrt(rarity)[:, None]
    return vectors / max(np.sqrt(((bag @ vectors) ** 2).sum(axis=1).mean()), 1e-6)
