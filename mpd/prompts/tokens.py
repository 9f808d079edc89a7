"""Tokenising texts and inserting them into a layout, to get the arrays that an encoder reads."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from tokenizers import Tokenizer

from mpd.prompts import PADDING, TEXT, Prompts
from mpd.prompts.layout import Layout
from mpd.prompts.words import token_ids

CHARACTERS_PER_TOKEN = 32  # far above any real text's mean; the rest of a text is not even tokenised

Slots = list[tuple[np.ndarray, np.ndarray]]  # for each slot, its tokens and counts, as `token_ids` gives them


def build_prompts(
    texts: Sequence[str | tuple[str, ...]],
    tokenizer: Tokenizer,
    layouts: Sequence[Layout],
    max_length: int,
    own: int = 2,
) -> tuple[list[Prompts], np.ndarray]:
    """Prompts for each layout, and for each row whether one of its first `own` texts was cut."""
    filled, cut = fit_texts(texts, tokenizer, layouts, max_length, own)
    return list(map(_padded, layouts, filled)), cut


def fit_texts(
    texts: Sequence[str | tuple[str, ...]],
    tokenizer: Tokenizer,
    layouts: Sequence[Layout],
    max_length: int,
    own: int = 2,
) -> tuple[list[Slots], np.ndarray]:
    """For each layout, the tokens that fit its slots; and which rows were cut."""
    columns = list(zip(*texts, strict=True)) if isinstance(texts[0], tuple) else [texts]
    limit, cut = max_length * CHARACTERS_PER_TOKEN, np.zeros(len(texts), bool)
    too_long = [max(map(len, column)) > limit for column in columns]
    for column in compress(columns[:own], too_long):
        cut |= [len(text) > limit for text in column]
    tokens = {}
    for index, space in {
        slot for layout in layouts for slot in zip(layout.texts, layout.spaces, strict=True)
    }:
        stripped = list(map(str.strip, columns[index]))  # type: ignore[arg-type]
        stripped = [text[:limit] for text in stripped] if too_long[index] else stripped
        spaced = [text and " " + text for text in stripped] if space else stripped
        tokens[index, space] = token_ids(spaced, tokenizer)

    filled = []
    for layout in layouts:
        slots = [tokens[slot] for slot in zip(layout.texts, layout.spaces, strict=True)]
        lengths, room = np.array([counts for _, counts in slots]).T, max_length - layout.span
        if lengths.sum(axis=1).max() > room:
            kept = share_room(lengths, room)
            cut |= (kept < lengths)[:, np.less(layout.texts, own)].any(axis=1)
            slots = [
                (ids[_places(counts) < most.repeat(counts)], most)
                for (ids, counts), most in zip(slots, kept.T, strict=True)
            ]
        filled.append(slots)
    return filled, cut


def share_room(lengths: np.ndarray, room: int) -> np.ndarray:
    """Cut each row of `lengths[B, S]` to a total of `room`, longest text first, so short ones stay whole."""
    ascending = np.sort(lengths, axis=1)
    left = room - (ascending.cumsum(axis=1) - ascending)
    level = (left // np.arange(lengths.shape[1], 0, -1)).max(axis=1, keepdims=True)
    return np.minimum(lengths, level)


def _places(counts: np.ndarray) -> np.ndarray:
    """For the tokens of texts that have these counts, each one's place in its own text."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - (ends - counts).repeat(counts)


def _before_gaps(slots: Slots) -> np.ndarray:
    """`[B, S + 1]`: how many of a row's text tokens come before each gap."""
    before = np.zeros((len(slots[0][1]), len(slots) + 1), np.int64)
    for slot, (_, counts) in enumerate(slots):
        before[:, slot + 1] = before[:, slot] + counts
    return before


def unpadded(layout: Layout, slots: Slots) -> tuple[np.ndarray, np.ndarray]:
    """The prompts' ids, one row after another with no padding, and each row's length."""
    before = _before_gaps(slots)
    lengths = len(layout.ids) + before[:, -1]
    starts = (lengths.cumsum() - lengths)[:, None] + before
    ids = np.empty(lengths.sum(), np.int64)
    ids[starts[:, layout.gaps] + np.arange(len(layout.ids))] = layout.ids
    for slot, (tokens, counts) in enumerate(slots):
        firsts = starts[:, slot] + sum(gap <= slot for gap in layout.gaps)
        ids[firsts.repeat(counts) + _places(counts)] = tokens
    return ids, lengths


def _padded(layout: Layout, slots: Slots) -> Prompts:
    before = _before_gaps(slots)
    rows = len(before)
    width = len(layout.ids) + before[:, -1].max()
    ids, positions = np.zeros((2, rows * width), np.int64)  # flat, as one index is quicker than two
    owners, row_starts = np.full_like(ids, PADDING), np.arange(rows) * width

    shift = before[:, layout.gaps]
    columns = shift + np.arange(len(layout.ids))
    at = columns + row_starts[:, None]
    ids[at], positions[at], owners[at] = layout.ids, shift + layout.positions, layout.owners

    for slot, (tokens, counts) in enumerate(slots):
        offsets = _places(counts) + before[:, slot].repeat(counts)
        at = offsets + (row_starts + sum(gap <= slot for gap in layout.gaps)).repeat(counts)
        ids[at], positions[at], owners[at] = tokens, offsets + layout.starts[slot], TEXT
    shape = rows, width
    return Prompts(
        ids.reshape(shape),
        positions.reshape(shape),
        owners.reshape(shape),
        np.ascontiguousarray(columns[:, list(layout.masks)]),
    )
