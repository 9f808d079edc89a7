"""The sparse matrix, against scipy's."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from mpd.sparse import SparseMatrix

SIZE = st.integers(1, 40)


def pair(rng, shape, count):
    """The same matrix twice. Some entries share a place, and some rows are far longer than others."""
    rows, columns = (rng.zipf(1.5, count) - 1) % shape[0], rng.integers(shape[1], size=count)
    values = rng.standard_normal(count, np.float32)
    return SparseMatrix.summed(rows, columns, values, shape), sparse.csr_array(
        (values, (rows, columns)), shape
    )


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(SIZE, SIZE, st.integers(0, 600), st.sampled_from([(), (1,), (7,), (9000,)]))
def test_every_operation_gives_what_scipy_gives(height, width, count, classes):
    rng = np.random.default_rng(count)
    (top, their_top), (bottom, their_bottom) = pair(rng, (height, width), count), pair(rng, (2, width), 3)
    rows, columns = rng.permutation(height + 2)[1:], rng.permutation(width)[count % 3 :]
    by_row, by_column = rng.random((len(rows), 1), np.float32), rng.random(len(columns), np.float32)
    ours = SparseMatrix.stacked([top, bottom]).take_rows(rows).take_columns(columns)
    theirs = sparse.vstack([their_top, their_bottom]).tocsr()[rows][:, columns]
    ours, dense = ours.multiply(by_row).multiply(by_column).multiply(0.5), theirs.toarray()
    dense = 0.5 * by_row * by_column * dense
    np.testing.assert_allclose(ours.toarray(), dense, atol=1e-5)
    for matrix, expected in (ours, dense), (ours.T, dense.T):
        other = rng.standard_normal((matrix.shape[1], *classes), np.float32)
        assert (matrix @ other).dtype == np.float32
        np.testing.assert_allclose(matrix @ other, expected @ other, atol=1e-4)
