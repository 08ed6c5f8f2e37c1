"""A sparse matrix shares the arrays that it was built on as SciPy's does, or refuses."""

import numpy as np
import pytest
from scipy import sparse

import gradbridge as gb

ROWS, STARTS = np.array([0, 0, 1, 2], np.int32), np.array([0, 2, 3, 4], np.int32)
BUILDERS = {
    "csr": lambda data, columns: sparse.csr_array((data, columns, STARTS)),
    "spare": lambda data, columns: sparse.csc_matrix((data, columns, [0, 2, 2, 3]), shape=(3, 3)),
    "coo": lambda data, columns: sparse.coo_array((data, (ROWS, columns))),
    "triplets": lambda data, columns: sparse.csr_array((data, (ROWS, columns))),
    "bsr": lambda data, columns: sparse.bsr_array((data.reshape(4, 1, 1), columns, STARTS)),
    "dia": lambda data, columns: sparse.spdiags(data[:3], 0, 3, 3),
}
STEPS = [
    lambda A: A,
    lambda A: A.reshape(1, -1),
    lambda A: A.reshape(A.shape),
    lambda A: A.transpose((1, 0)),
    lambda A: A.conj(copy=False),
    lambda A: A.real,
    lambda A: sparse.coo_array(A),
    lambda A: A.tocoo(copy=False).sum_duplicates() or A,
    lambda A: A.sort_indices() or A,
    lambda A: A.eliminate_zeros() or A,
    lambda A: A.__setitem__((0, 0), 5.0) or A,
    lambda A: A.__setitem__((2, 0), 5.0) or A,
]


def loss(x, build, step, written):
    data, columns = x * 1, np.array([0, 1, 1, 2], np.int32)
    matrix = step(build(data, columns))
    if written == "data":
        data *= x
    elif written == "indices":
        columns[1] = 2
    else:
        matrix *= 3
    return matrix.toarray().ravel() @ np.arange(1, 10) + data @ data


@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.parametrize("written", ["data", "indices", "matrix"])
@pytest.mark.parametrize("name", BUILDERS)
def test_a_later_write(name, written):
    x, direction = np.arange(1.0, 5), np.array([1e-6, -2e-6, 3e-6, 5e-7])
    may_refuse = name != "triplets" and (
        written == "indices" or (written == "data" and name in ("bsr", "dia"))
    )
    for step in STEPS:
        args = BUILDERS[name], step, written
        try:
            expected = loss(x + direction, *args) - loss(x - direction, *args)
        except (AttributeError, NotImplementedError, TypeError):  # this format lacks the step
            continue
        try:
            found = gb.grad(gb.differentiable(loss))(x, *args)
        except gb.BridgeError as error:
            assert may_refuse and "Build it again" in str(error)
        else:
            assert 2 * found @ direction == pytest.approx(expected, rel=1e-6)


def test_a_nan_in_an_unused_row_sends_no_gradient():
    matrix = sparse.csr_array([[1.0, 2.0], [np.nan, 1.0]])
    gradient = gb.grad(gb.differentiable(lambda x: np.nansum(matrix @ x)))(np.ones(2))
    assert gradient.tolist() == [1, 2]
