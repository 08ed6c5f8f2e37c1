"""`KDTree` and `cKDTree` of `scipy.spatial`. Distances have gradients, and indices need none."""

import numpy as np
from numpy.typing import ArrayLike

from gradbridge.autodiff import xp
from gradbridge.autodiff._ops.arrays import floating
from gradbridge.autodiff._scipy.mechanisms import with_value
from gradbridge.autodiff._scipy.objects import TrackedObject
from gradbridge.autodiff._scipy.registry import SciPyCall, rule
from gradbridge.autodiff._scipy.values import Dense, SciPyObject, SciPyValue, copied, plain
from gradbridge.autodiff._types import Operand


def _in_both_classes(methods: str) -> str:
    """The names of these methods in both classes, as `rule` takes them."""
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
    """The parameters repeat SciPy's defaults, since cKDTree is compiled and has no signature."""
    data = floating(data)
    original = call(data=copied(data))
    constants = "n m size leafsize indices boxsize"
    if copy_data:
        return TrackedObject(original, constants, data=copied(data))
    return TrackedObject(original, constants, data=data)._built_on(data)


@rule("spatial", _in_both_classes("query_ball_point query_ball_tree query_pairs count_neighbors"))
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


@rule("spatial", _in_both_classes("query"))
def _nearest(
    call: SciPyCall, self: SciPyObject, x: Operand, /, p: float, **_: object
) -> tuple[Dense, np.ndarray]:
    """SciPy finds the neighbours, and the distances to those are computed again with ops."""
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
