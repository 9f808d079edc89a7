"""Choosing the rows that a classifier can show as demonstrations."""

from dataclasses import replace

from mpd.dataset import Dataset
from mpd.errors import MPDError
from mpd.inference.reader import Demonstrations, Reader
from mpd.prompts import MASK, sentence_template
from mpd.prompts.layout import MIN_ROOM, append_demonstrations
from mpd.tasks.task import Task
from mpd.training.rows import required_words
from mpd.training.settings import Runtime, Settings

MAX_SHOTS = 256  # rows of a class that can be drawn


def with_demonstrations(plain: Reader, task: Task, rows: Dataset, settings: Settings) -> Reader:
    """The reader, showing a row of each class after the text. Each pass shows them in its first template."""
    words, encoder = required_words(task, rows, "Showing demonstrations"), plain.encoder
    if not encoder.spec.masked:
        raise MPDError(f"Demonstrations need a prompt, and {encoder.spec.model} is read here with none.")
    layouts = []
    for layout in plain.layouts:
        filled = [task.templates[layout.templates[0]].replace(MASK, of_class[0]) for of_class in words]
        layouts.append(
            append_demonstrations(layout, filled, 1 + rows.pairs, encoder.tokenizer, encoder.spec.special)
        )
    if any(layout.span + MIN_ROOM * len(layout.texts) > plain.max_length for layout in layouts):
        raise MPDError(
            f"Demonstrations of {len(words)} classes don't fit in {plain.max_length} tokens. "
            "Leave them out, or raise --max-length."
        )

    retrieval = Runtime("cpu", settings.threads, "int8").open(settings.demonstration_source)
    sentences = Reader.of(*retrieval, [sentence_template(rows.pairs)], True, None)
    if sentences.encoder.spec.masked:
        raise MPDError(f"{settings.sentence_model} is not a sentence model, such as all-MiniLM-L6-v2 is.")
    shown = rows.first_shots(MAX_SHOTS)
    texts = plain.prepared(shown.texts)
    classes, vectors = shown.targets.argmax(axis=1), sentences.unit_vectors(texts)
    if len(set(classes)) < len(words):
        raise MPDError("Demonstrations need rows in both halves of the range. Add some, or leave them out.")
    found = Demonstrations(texts, classes, vectors, settings.demonstrations, int(settings.seed))
    return replace(plain, layouts=layouts, demonstrations=found, retriever=sentences)
