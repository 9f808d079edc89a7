"""Templates, such as `{text} It was {mask}.`, and `Prompts`: texts in their templates, as token ids."""

import re
from dataclasses import dataclass

import numpy as np

MASK = "{mask}"
TEXT, PADDING = 0, -1  # values of `Prompts.owners`
HIDDEN = -10_000.0  # an attention bias that hides a token, and still fits fp16

_SLOT = re.compile(r"\{(text2?)\}")


@dataclass(frozen=True)
class Prompts:
    """An encoder's input: B rows of L tokens, padded at the end. Each row has a text and P templates.

    `owners` says what each token belongs to: 0 is the text, 1 to P are the templates, and -1 is padding.
    """

    input_ids: np.ndarray  # [B, L] int64
    position_ids: np.ndarray  # [B, L] int64, from 0
    owners: np.ndarray  # [B, L] int64
    mask_positions: np.ndarray  # [B, P] int64, the column of each template's mask

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def lengths(self) -> np.ndarray:
        return (self.owners != PADDING).sum(axis=1)

    def take(self, rows: np.ndarray | slice) -> "Prompts":
        """These rows, with no more padding than they need."""
        owners = self.owners[rows]
        width = (owners != PADDING).sum(axis=1).max(initial=0)
        arrays = self.input_ids[rows, :width], self.position_ids[rows, :width], owners[:, :width]
        return Prompts(*map(np.ascontiguousarray, (*arrays, self.mask_positions[rows])))

    def attention_bias(self) -> np.ndarray:
        """The additive attention mask, `[B, 1, L, L]`.

        A template attends to the text and to itself. The text attends to itself, and to each template with
        a weight of 1/P.
        """
        query, key = self.owners[:, None, :, None], self.owners[:, None, None, :]
        share = -np.log(np.maximum(self.owners.max(axis=1), 1)).reshape(-1, 1, 1, 1)
        others = np.where((query == TEXT) & (key > TEXT), share, HIDDEN)
        return np.where((key == TEXT) | (key == query), 0, others).astype(np.float32)


def sentence_template(pairs: bool) -> str:
    """The template for a sentence model, which has no mask."""
    return "{text} {text2}" if pairs else "{text}"


def split_template(template: str) -> tuple[list[str], tuple[int, ...]]:
    """Split a template into its literal parts, and the index (0 or 1) of the text between each two."""
    parts = _SLOT.split(template)
    return parts[::2], tuple(int(slot == "text2") for slot in parts[1::2])
