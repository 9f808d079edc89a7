"""Builds `Prompts`: tokenises texts, truncates them, and inserts them into their templates' slots."""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from tokenizers import Tokenizer

from mpd.prompts import PADDING, TEXT, Prompts
from mpd.prompts.layout import Layout
from mpd.prompts.words import token_ids

CHARACTERS_PER_TOKEN = 32  # an upper bound, so that the part of a text that can't fit is not tokenised

Slots = list[tuple[np.ndarray, np.ndarray]]  # for each slot of a layout, the result of `token_ids`


def build_prompts(
    texts: Sequence[str | tuple[str, ...]],
    tokenizer: Tokenizer,
    layouts: Sequence[Layout],
    max_length: int,
    own_texts: int = 2,
) -> tuple[list[Prompts], np.ndarray]:
    """Return padded prompts for each layout, and whether each row was truncated.

    Only a row's first `own_texts` texts count as truncated. Any after them are demonstrations.
    """
    by_layout, cut = tokenize_slots(texts, tokenizer, layouts, max_length, own_texts)
    return list(map(_padded, layouts, by_layout)), cut


def tokenize_slots(
    texts: Sequence[str | tuple[str, ...]],
    tokenizer: Tokenizer,
    layouts: Sequence[Layout],
    max_length: int,
    own_texts: int = 2,
) -> tuple[list[Slots], np.ndarray]:
    """Like `build_prompts`, but returns only the texts' tokens, truncated to fit each layout."""
    columns = list(zip(*texts, strict=True)) if isinstance(texts[0], tuple) else [texts]
    limit, cut = max_length * CHARACTERS_PER_TOKEN, np.zeros(len(texts), bool)
    too_long = [max(map(len, column)) > limit for column in columns]
    for column in compress(columns[:own_texts], too_long):
        cut |= [len(text) > limit for text in column]
    tokens = {}
    for index, space in {
        slot for layout in layouts for slot in zip(layout.texts, layout.spaces, strict=True)
    }:
        stripped = list(map(str.strip, columns[index]))  # type: ignore[arg-type]
        stripped = [text[:limit] for text in stripped] if too_long[index] else stripped
        spaced = [text and " " + text for text in stripped] if space else stripped
        tokens[index, space] = token_ids(spaced, tokenizer)

    by_layout = []
    for layout in layouts:
        slots = [tokens[slot] for slot in zip(layout.texts, layout.spaces, strict=True)]
        lengths, budget = np.array([counts for _, counts in slots]).T, max_length - layout.span
        if lengths.sum(axis=1).max() > budget:
            kept = truncated_lengths(lengths, budget)
            cut |= (kept < lengths)[:, np.less(layout.texts, own_texts)].any(axis=1)
            slots = [
                (ids[_token_indices(counts) < kept_counts.repeat(counts)], kept_counts)
                for (ids, counts), kept_counts in zip(slots, kept.T, strict=True)
            ]
        by_layout.append(slots)
    return by_layout, cut


def truncated_lengths(lengths: np.ndarray, budget: int) -> np.ndarray:
    """Reduce each row of `lengths[B, S]` to a sum within `budget`, truncating the longest texts first."""
    ascending = np.sort(lengths, axis=1)
    remaining = budget - (ascending.cumsum(axis=1) - ascending)
    cap = (remaining // np.arange(lengths.shape[1], 0, -1)).max(axis=1, keepdims=True)
    return np.minimum(lengths, cap)


def _token_indices(counts: np.ndarray) -> np.ndarray:
    """Each token's index within its text. For counts of `[2, 3]`, it is `[0, 1, 0, 1, 2]`."""
    ends = counts.cumsum()
    return np.arange(ends[-1]) - (ends - counts).repeat(counts)


def _tokens_before_gaps(slots: Slots) -> np.ndarray:
    """`[B, S + 1]`: the number of text tokens before each gap of the layout."""
    before = np.zeros((len(slots[0][1]), len(slots) + 1), np.int64)
    for slot, (_, counts) in enumerate(slots):
        before[:, slot + 1] = before[:, slot] + counts
    return before


def unpadded(layout: Layout, slots: Slots) -> tuple[np.ndarray, np.ndarray]:
    """Return the concatenated ids of all the prompts, with no padding, and each prompt's length."""
    before = _tokens_before_gaps(slots)
    lengths = len(layout.ids) + before[:, -1]
    starts = (lengths.cumsum() - lengths)[:, None] + before
    ids = np.empty(lengths.sum(), np.int64)
    ids[starts[:, layout.gaps] + np.arange(len(layout.ids))] = layout.ids
    for slot, (tokens, counts) in enumerate(slots):
        firsts = starts[:, slot] + sum(gap <= slot for gap in layout.gaps)
        ids[firsts.repeat(counts) + _token_indices(counts)] = tokens
    return ids, lengths


def _padded(layout: Layout, slots: Slots) -> Prompts:
    before = _tokens_before_gaps(slots)
    rows = len(before)
    width = max(1, len(layout.ids) + before[:, -1].max())
    ids, positions = np.zeros((2, rows * width), np.int64)  # flat, because 1-D indexing is faster
    owners, row_starts = np.full_like(ids, PADDING), np.arange(rows) * width

    shift = before[:, layout.gaps]
    columns = shift + np.arange(len(layout.ids))
    at = columns + row_starts[:, None]
    ids[at], positions[at], owners[at] = layout.ids, shift + layout.positions, layout.owners

    for slot, (tokens, counts) in enumerate(slots):
        offsets = _token_indices(counts) + before[:, slot].repeat(counts)
        at = offsets + (row_starts + sum(gap <= slot for gap in layout.gaps)).repeat(counts)
        ids[at], positions[at], owners[at] = tokens, offsets + layout.starts[slot], TEXT
    owners[row_starts] = np.maximum(owners[row_starts], TEXT)  # a row with no token at all is read as id 0
    shape = rows, width
    return Prompts(
        ids.reshape(shape),
        positions.reshape(shape),
        owners.reshape(shape),
        np.ascontiguousarray(columns[:, list(layout.masks)]),
    )
