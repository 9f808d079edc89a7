"""`build_prompts` in a graph: truncates the texts' tokens, and puts them into their templates' slots."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mpd.export.graph import INT64, Graph
from mpd.prompts import PADDING, TEXT
from mpd.prompts.layout import Layout


@dataclass(frozen=True)
class Tokens:
    """The tensors of one tokenised text in each row. The padding may be anywhere."""

    ids: str  # [B, L], and 0 for padding
    present: str  # [B, L], bool
    index: str  # [B, L]: each token's place in its text
    count: str  # [B, 1]

    @classmethod
    def of(cls, g: Graph, ids: str, present: str) -> "Tokens":
        ones = g("Cast", present, to=INT64)
        index = g("CumSum", ones, 1, exclusive=1)
        return cls(g("Mul", ids, ones), present, index, g("ReduceSum", ones, [1]))

    @classmethod
    def read(cls, g: Graph, ids: str, mask: str) -> "Tokens":
        """Declare two inputs of the graph. A column is added, so that a batch with no tokens has one too."""
        width = ids.replace("input_ids", "tokens")
        ids, mask = (g("Pad", g.input(name, INT64, ["texts", width]), [0, 0, 0, 1]) for name in (ids, mask))
        return cls.of(g, ids, g("Greater", mask, 0))


def build_prompts(
    g: Graph, layout: Layout, slots: Sequence[Tokens], max_length: int
) -> tuple[dict[str, str], str]:
    """Return the tensors of `Prompts` by their names, and `[B]` whether each row was truncated."""
    lengths = g("Concat", *(tokens.count for tokens in slots), axis=1)
    kept = _truncated_lengths(g, lengths, len(slots), max_length - layout.span)
    before = g("Pad", g("CumSum", kept, 1), [0, 1, 0, 0])  # [B, S + 1]: the texts' tokens before each gap
    width = g("Max", g("Add", g("ReduceMax", before, keepdims=0), [len(layout.ids)]), 1)

    shift = g("Gather", before, np.array(layout.gaps, np.int64), axis=1)
    own_columns, zeros = g("Add", shift, np.arange(len(layout.ids))), g("Mul", shift, 0)
    columns = [own_columns]
    parts = {
        "input_ids": [g("Add", zeros, np.array(layout.ids, np.int64))],
        "position_ids": [g("Add", shift, np.array(layout.positions, np.int64))],
        "owners": [g("Add", zeros, np.array(layout.owners, np.int64))],
    }
    for slot, tokens in enumerate(slots):
        offsets = g("Add", tokens.index, g("Gather", before, [slot], axis=1))
        is_kept = g("And", tokens.present, g("Less", tokens.index, g("Gather", kept, [slot], axis=1)))
        column = g("Add", offsets, sum(gap <= slot for gap in layout.gaps))
        columns.append(g("Where", is_kept, column, width))  # the rest goes to a column that is cut off
        parts["input_ids"].append(tokens.ids)
        parts["position_ids"].append(g("Add", offsets, layout.starts[slot]))
        parts["owners"].append(g("Expand", TEXT, g("Shape", offsets)))

    at = g("Concat", *columns, axis=1)
    shape = g("Concat", g("Shape", at, end=1), g("Add", width, 1), axis=0)
    # A row with no token at all is read as id 0.
    unowned = g("Max", g("Neg", g("Range", 0, g("Squeeze", g("Add", width, 1)), 1)), PADDING)
    prompts = {}
    for name, values in parts.items():
        blank = g("Expand", unowned if name == "owners" else 0, shape)
        filled = g("ScatterElements", blank, at, g("Concat", *values, axis=1), axis=1)
        prompts[name] = g("Slice", filled, [0], [-1], [1])
    if layout.masks:
        prompts["mask_positions"] = g("Gather", own_columns, np.array(layout.masks, np.int64), axis=1)
    return prompts, g("Greater", g("ReduceMax", g("Sub", lengths, kept), [1], keepdims=0), 0)


def _truncated_lengths(g: Graph, lengths: str, slots: int, budget: int) -> str:
    ascending, _ = g.several(2, "TopK", lengths, [slots], largest=0)
    remaining = g("Sub", budget, g("CumSum", ascending, 1, exclusive=1))
    return g("Min", lengths, g("ReduceMax", g("Div", remaining, np.arange(slots, 0, -1)), [1]))
