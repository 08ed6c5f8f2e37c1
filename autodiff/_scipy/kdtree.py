"""`KDTree` and `cKDTree` of `scipy.spatial`. A query that only finds neighbours needs no slope."""

import numpy as np
from numpy.typing import ArrayLike

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import with_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, copied, plain
from gradbridge.autodiff._types import Operand


def _of_both(methods: str) -> str:
    return " ".join(f"{kind}.{name}" for kind in ("KDTree", "cKDTree") for name in methods.split())


@rule("spatial", "KDTree cKDTree")
def _tree(
    call: SciPyCall,
    data: Operand,
    /,
    leafsize: int = 16,
    compact_nodes: bool = True,
    copy_data: bool = False,
    balanced_tree: bool = True,
    boxsize: ArrayLike | None = None,
) -> TrackedObject:
    """cKDTree is compiled and has no signature, so this one stands in for it."""
    data = floating(data)
    original = call(data=copied(data))
    constants = "n m size leafsize indices boxsize"
    if copy_data:
        return TrackedObject(original, constants, data=copied(data))
    return TrackedObject(original, constants, data=data)._built_on(data)


@rule("spatial", _of_both("query_ball_point query_ball_tree query_pairs count_neighbors"))
def _neighbours(
    call: SciPyCall,
    self: SciPyObject,
    other: SciPyObject,
    x: Operand | None,
    r: Operand,
    /,
    **_: object,
) -> SciPyValue:
    return call.decision()


@rule("spatial", _of_both("query"))
def _nearest(
    call: SciPyCall, self: SciPyObject, x: Operand, /, p: float, **_: object
) -> tuple[Dense, np.ndarray]:
    distances, indices = call()
    indices, x = call.decision(indices), floating(x)
    found = np.isfinite(distances)  # a neighbour that is missing has the index n
    gaps = xp.take(floating(self.data), np.where(found, indices, 0), 0)
    gaps = gaps - (x if gaps.ndim == x.ndim else x[..., None, :])
    if self.boxsize is not None:
        sizes = np.where(self.boxsize > 0, self.boxsize, 1)
        gaps = gaps - self.boxsize * np.round(plain(gaps) / sizes)
    lengths = xp.where(found, xp.linalg.vector_norm(gaps, axis=-1, ord=p), 0.0)
    return with_value(np.asarray(distances)[()], lengths), indices
