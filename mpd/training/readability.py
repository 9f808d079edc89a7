"""Asking a model's tokenizer whether it can read the training texts, before any of them is encoded."""

import json
import logging
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from mpd.dataset import Dataset
from mpd.encoders.source import find_model
from mpd.errors import MPDError
from mpd.inference.embedder import Embedder
from mpd.prompts.readability import training_scripts, unreadable
from mpd.tasks.languages import UNKNOWN_LANGUAGE, detect_language
from mpd.texts import Text
from mpd.training.settings import (
    DEFAULT_MODEL,
    MULTILINGUAL_MODEL,
    MULTILINGUAL_SENTENCE_MODEL,
    default_model,
)

MAX_UNREADABLE_SHARE = 0.2  # of all rows; up to here they are left out, and past it the model is refused

log = logging.getLogger("mpd")


class UnreadableError(MPDError):
    """A model can't read enough of the training texts to learn the task."""


def load_tokenizer(model: str) -> Tokenizer:
    """A model's tokenizer, without downloading its weights."""
    if (content := find_model(model).read_json("tokenizer.json")) is None:
        raise MPDError(f"{model} has no tokenizer.json.")
    return Tokenizer.from_str(json.dumps(content | {"padding": None, "truncation": None}))


def language_of(texts: Sequence[Text]) -> str:
    """The texts' language. Emoji are in no language, but only the multilingual models have words for them."""
    if not texts:
        return "en"
    try:
        english = load_tokenizer(default_model(DEFAULT_MODEL))
        found = detect_language(texts, english, lambda: load_tokenizer(default_model(MULTILINGUAL_MODEL)))
    except MPDError as error:
        log.warning("Can't detect the language, so English is assumed. --language names another. %s", error)
        return "en"
    if found == "en" and unreadable(english, texts).sum() > MAX_UNREADABLE_SHARE * len(texts):
        return UNKNOWN_LANGUAGE
    return found


def readable_rows(embedder: Embedder, rows: Dataset) -> Dataset:
    """The rows that the embedder can read. The rest have near-identical features, which mislead."""
    unread = _unreadable(embedder, rows)
    if not unread.any():
        return rows
    what, example = "Rows" if rows.labels else "Unlabelled texts", rows.texts[unread.argmax()]
    log.warning("%s left out, as the model can't read them: %d, such as %.80r.", what, unread.sum(), example)
    return rows.take(np.flatnonzero(~unread))


def check_readable(embedder: Embedder, rows: Dataset) -> None:
    """Refuse a model that can't read many of the rows, or most of those of any one class."""
    if cause := _too_many(_unreadable(embedder, rows), rows):
        raise UnreadableError(f"{embedder.first.encoder.spec.model} can't read {cause}.")


def remedy(rows: Dataset) -> str:
    """A sentence that names a default model whose tokenizer does read the rows."""
    learned = training_scripts(rows.texts).tolist()
    for name in MULTILINGUAL_SENTENCE_MODEL, MULTILINGUAL_MODEL, DEFAULT_MODEL:
        try:
            tokenizer = load_tokenizer(model := default_model(name))
        except MPDError:
            continue
        if not _too_many(unreadable(tokenizer, rows.texts, learned), rows):
            return f"Use --model {model}, which can read such texts."
    return "Remove those rows, or use a --model that was trained on such texts."


def _unreadable(embedder: Embedder, rows: Dataset) -> np.ndarray:
    """`[N]`: the texts that none of the models can read, even when trained on these rows."""
    if not rows:
        return np.zeros(0, bool)
    return embedder.unreadable(rows.texts, training_scripts(rows.texts).tolist())


def _too_many(unread: np.ndarray, rows: Dataset) -> str | None:
    """Which rows are unreadable, in words, if they are too many to leave out."""
    if not unread.any():
        return None
    if unread.mean() > MAX_UNREADABLE_SHARE:
        return f"{unread.sum():,} of the {len(unread):,} texts, such as {rows.texts[unread.argmax()]!r:.80}"
    if rows.labels and rows.space.kind != "regression":
        for label, members in zip(rows.space.classes, rows.targets.T, strict=True):
            if 2 * (lost := members & unread).sum() > members.sum():
                example = rows.texts[lost.argmax()]
                return f"{lost.sum():,} of the {members.sum():,} texts of {label!r}, such as {example!r:.80}"
    return None
