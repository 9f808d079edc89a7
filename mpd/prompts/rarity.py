"""An out-of-distribution check that needs no model: how rare a text's tokens were in the training texts.

A cascade's student passes texts with rare tokens, such as another language or gibberish, to the next stage.
A static student also lowers its confidence on them, as its scores for unseen tokens are only guesses.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from tokenizers import Tokenizer

from mpd.prompts import PADDING, Prompts

FALSE_ALARMS = 0.02  # the share of held-out texts whose rarity is above the limit
MIN_HEADROOM = 1.0  # nats between their median and the limit, for texts that are all much alike
FRAGMENT_COST = 3.0  # nats added for a piece inside a word, since foreign words break into many such pieces
PRIOR_TOKENS = 4  # of average cost, added to each text so that one rare word does not make a short text rare
HALVING = 0.15  # nats above the limit that halve a static student's logits
MAX_HALVINGS = 8
STEPS = 16  # in a nat. Costs are integers, so that their sums are exact in any batch.


@dataclass(frozen=True)
class Rarity:
    costs: np.ndarray  # [V] int32: each token's surprisal, less the mean over the training tokens
    limit: float  # of a text's mean cost

    @classmethod
    def fit(
        cls, training: Iterable[Prompts], held_out: Prompts, tokenizer: Tokenizer, unknown: int | None
    ) -> "Rarity":
        """From blocks of the training texts' prompts, and those of texts from the same source."""
        size, rows = tokenizer.get_vocab_size(), 0
        tokens, texts = np.zeros(size), np.zeros(size)  # each token's count, and the texts that have it
        for prompts in training:
            ids, lengths = flattened(prompts)
            rows += len(lengths)
            tokens += np.bincount(ids, minlength=size)
            once_a_text = np.unique(np.arange(len(lengths)).repeat(lengths) * size + ids) % size
            texts += np.bincount(once_a_text, minlength=size)
        templates = texts == rows  # tokens that every prompt has say nothing of a text
        if unknown is not None:
            texts[unknown] = 0
        surprisal = FRAGMENT_COST * fragments(tokenizer) - np.log(texts + 0.5)
        tokens[templates] = 0
        mean = tokens @ surprisal / max(tokens.sum(), 1)
        costs = np.rint(STEPS * np.where(templates, 0, surprisal - mean)).astype(np.int32)
        usual = cls(costs, 0).excess(*flattened(held_out))
        limit = max(np.quantile(usual, 1 - FALSE_ALARMS, method="higher"), np.median(usual) + MIN_HEADROOM)
        return cls(costs, float(limit))

    def excess(self, ids: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """`[B]`: the nats by which each text's mean cost is above the limit, from `flattened` prompts."""
        sums = np.add.reduceat(self.costs.take(ids), lengths.cumsum() - lengths, dtype=np.int32)
        return sums / (STEPS * (lengths + PRIOR_TOKENS)) - self.limit


def flattened(prompts: Prompts) -> tuple[np.ndarray, np.ndarray]:
    """The prompts' ids, one row after another with no padding, and each row's length."""
    present = prompts.owners != PADDING
    return prompts.input_ids[present], present.sum(axis=1)


def dampen(fused: np.ndarray, excess: np.ndarray) -> None:
    """Scale the scores `[B, C]` of texts above the limit towards 0, in place. No label changes."""
    rows = np.flatnonzero(excess > 0)
    fused[rows] *= np.exp2(-np.minimum(excess[rows, None] / HALVING, MAX_HALVINGS)).astype(np.float32)


def fragments(tokenizer: Tokenizer) -> np.ndarray:
    """`[V]`: whether each token is a run of letters that continues a word."""
    prefix = getattr(tokenizer.model, "continuing_subword_prefix", None)
    found = np.zeros(tokenizer.get_vocab_size(), bool)
    for piece, token in tokenizer.get_vocab().items():
        found[token] = piece.startswith(prefix) if prefix else piece.isalpha() and piece[0] != "Ġ"
    return found
