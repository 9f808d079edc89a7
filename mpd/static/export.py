"""Writing a static table as an encoder folder, with its ONNX graph.

It is an ordinary encoder folder whose graph has no transformer, so whatever runs an encoder runs this one.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from mpd.encoders import Encoder, stored
from mpd.export.graph import FLOAT, INT64, Graph
from mpd.files import staged
from mpd.prompts import PADDING
from mpd.static import MULTIPLIER, SLOTS


@dataclass(frozen=True)
class StaticTable:
    """A text's vector is the sum of its tokens' and bigrams' rows, divided by √(its length)."""

    tokens: np.ndarray  # [V, H]
    bigrams: np.ndarray  # [P, up to H], for the first columns
    slots: np.ndarray  # [P], distinct, as `bigram_slots` gives them


def export_static(table: StaticTable, source: Encoder, folder: Path) -> None:
    """Write the encoder folder, with the tokenizer of `source`, whose tokens these are."""
    width = table.tokens.shape[1]
    shape = replace(source.spec, width=width, heads=0, depth=0, pooling="mean", normalised=False)
    spec = replace(shape, architecture="static", precision="int8")
    with staged(folder) as new:
        new.mkdir()
        _graph(table).save(new / stored.GRAPH, stored.WEIGHTS)
        source.tokenizer.save(str(new / stored.TOKENIZER), pretty=False)
        stored.write_spec(new, spec)


def _graph(table: StaticTable) -> Graph:
    g, width = Graph(), table.tokens.shape[1]
    ids, owners = (g.input(name, INT64, ["texts", "tokens"]) for name in ("input_ids", "owners"))
    present = g("Unsqueeze", g("Cast", g("Greater", owners, PADDING), to=TensorProto.UINT8), [1])
    sums = _sums(g, "words", table.tokens, ids, present)
    if len(table.bigrams):
        # An unknown bigram gets a row of zeros.
        lookup = np.full(SLOTS, len(table.bigrams), np.int64)
        lookup[table.slots] = np.arange(len(table.bigrams))
        before = g("Slice", g("Pad", ids, [0, 1, 0, 0]), [0], [-1], [1])
        slots = g("BitwiseAnd", g("Add", g("Mul", before, MULTIPLIER), ids), SLOTS - 1)
        rows = g("Gather", g.weight("pair_rows", lookup), slots)
        bigrams = _sums(g, "pairs", np.pad(table.bigrams, ((0, 1), (0, 0))), rows, present)
        sums = g("Add", sums, g("Pad", bigrams, [0, 0, 0, 0, 0, width - table.bigrams.shape[1]]))
    lengths = g("ReduceSum", g("Cast", present, to=FLOAT), [2])
    g.output("pooled", g("Flatten", g("Div", sums, g("Sqrt", lengths))), ["texts", width])
    return g


def _sums(g: Graph, name: str, table: np.ndarray, rows: str, present: str) -> str:
    """`[B, 1, H]`: the sum of each text's `rows[B, L]` of the table, where `present[B, 1, L]` is 1.

    The table is stored as int8. Integer sums are exact in any order, so no batch changes a vector.
    """
    scales = np.maximum(np.abs(table).max(axis=0), 1e-12).astype(np.float32) / 127
    found = g("Gather", g.weight(name, np.rint(table / scales).astype(np.int8)), rows)
    return g(
        "Mul", g("Cast", g("MatMulInteger", present, found), to=FLOAT), g.weight(f"{name}.scales", scales)
    )
