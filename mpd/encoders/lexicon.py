"""The LM head's output matrix, from which label words get their rows and neighbours."""

import numpy as np

_BLOCK = 8192  # rows widened to float32 at once


class Lexicon:
    def output_layer(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows `[V, H]` and biases `[V]`."""
        raise NotImplementedError

    def word_rows(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows, biases = self.output_layer()
        return rows[ids].astype(np.float32), biases[ids].astype(np.float32)

    def neighbours(self, ids: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        rows, _ = self.output_layer()
        queries = _unit(rows[ids])
        nearest, cosines = np.empty((len(ids), 0), np.int64), np.empty((len(ids), 0), np.float32)
        for start in range(0, len(rows), _BLOCK):
            block = queries @ _unit(rows[start : start + _BLOCK]).T
            cosines = np.hstack([cosines, block])
            nearest = np.hstack([nearest, np.broadcast_to(start + np.arange(block.shape[1]), block.shape)])
            best = np.argsort(-cosines, axis=1, kind="stable")[:, :count]
            nearest, cosines = np.take_along_axis(nearest, best, 1), np.take_along_axis(cosines, best, 1)
        return nearest, cosines


def _unit(rows: np.ndarray) -> np.ndarray:
    rows = rows.astype(np.float32)
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-12)
