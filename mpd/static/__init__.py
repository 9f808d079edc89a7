"""The static student: an int8 vector for each token and common bigram, summed over the text, with no layers.

`fitting` makes its table, `export` writes that as an encoder folder, and `short_cut` scores many texts from
it quickly. All three find a bigram's row by the hash here.
"""

import numpy as np

SLOTS = 1 << 20  # of the hash table: with 50,000 bigrams in it, 5% of unknown ones collide with a known one
MULTIPLIER = 648_055  # odd, and SLOTS over the golden ratio, which spreads neighbouring ids over the table


def bigram_slots(ids: np.ndarray) -> np.ndarray:
    """From `ids[B, L]`, the hash slot `[B, L]` of each token with the one before it, or with 0."""
    slots = ids.astype(np.int64)
    slots[:, 1:] += ids[:, :-1] * np.int64(MULTIPLIER)
    return slots & (SLOTS - 1)
