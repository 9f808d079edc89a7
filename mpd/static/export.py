"""Writing a static table as an encoder folder, with its ONNX graph.

It is an ordinary encoder folder whose graph has no transformer, so whatever runs an encoder runs this one.
"""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import TensorProto

from mpd.encoders import Encoder, stored
from mpd.encoders.static import ARCHITECTURE, MULTIPLIER, SLOTS
from mpd.export.graph import FLOAT, INT64, Graph
from mpd.files import staged
from mpd.prompts import PADDING


@dataclass(frozen=True)
class StaticTable:
    """A text's vector is the sum of its pieces' and pairs' rows, over the square root of its length."""

    pieces: np.ndarray  # [V, H]
    pairs: np.ndarray  # [P, up to H], for the first coordinates
    pair_slots: np.ndarray  # [P], distinct, as `pair_slots` gives them


def export_static(table: StaticTable, source: Encoder, folder: Path) -> None:
    """Write the encoder folder, with the tokenizer of `source`, whose word pieces these are."""
    width = table.pieces.shape[1]
    shape = replace(source.spec, width=width, heads=0, depth=0, pooling="mean", normalised=False)
    spec = replace(shape, architecture=ARCHITECTURE, precision="int8")
    with staged(folder) as new:
        new.mkdir()
        _graph(table).save(new / stored.GRAPH, stored.WEIGHTS)
        source.tokenizer.save(str(new / stored.TOKENIZER), pretty=False)
        stored.write_spec(new, spec)


def _graph(table: StaticTable) -> Graph:
    g, width = Graph(), table.pieces.shape[1]
    ids, owners = (g.input(name, INT64, ["texts", "tokens"]) for name in ("input_ids", "owners"))
    present = g("Unsqueeze", g("Cast", g("Greater", owners, PADDING), to=TensorProto.UINT8), [1])
    sums = _sums(g, "words", table.pieces, ids, present)
    if len(table.pairs):
        # Each piece is paired with the one before it. An unknown pair gets a row of zeros.
        lookup = np.full(SLOTS, len(table.pairs), np.int64)
        lookup[table.pair_slots] = np.arange(len(table.pairs))
        before = g("Slice", g("Pad", ids, [0, 1, 0, 0]), [0], [-1], [1])
        slots = g("BitwiseAnd", g("Add", g("Mul", before, MULTIPLIER), ids), SLOTS - 1)
        rows = g("Gather", g.weight("pair_rows", lookup), slots)
        pairs = _sums(g, "pairs", np.pad(table.pairs, ((0, 1), (0, 0))), rows, present)
        sums = g("Add", sums, g("Pad", pairs, [0, 0, 0, 0, 0, width - table.pairs.shape[1]]))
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
