"""Histograms and `bincount`. NumPy picks the bins, on the host.

A count is a step function of the samples. So a sample gets a gradient only if it sets the range of
the bins, as the smallest and the largest do by default. Weights get theirs as usual.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.decisions import decided
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._numpy.table import numpy
from gradbridge.autodiff._ops.arrays import constant, floating, is_array, on_host
from gradbridge.autodiff._ops.indexing import scatter_add
from gradbridge.autodiff._ops.shapes import along, ravel
from gradbridge.autodiff._tensor import Tensor, is_tracked
from gradbridge.autodiff._types import Operand, Shaped


def _on_host(*arguments: Tree) -> Tree:
    return trees.map_leaves(lambda x: on_host(x) if is_array(x) else x, arguments)


def _is_tracked(arguments: Tree) -> bool:
    return any(map(is_tracked, trees.flatten(arguments)[0]))


@numpy
def bincount(x: Operand, weights: Operand | None = None, minlength: int = 0) -> Shaped:
    counts = np.bincount(on_host(x), minlength=minlength)
    if weights is None:
        return counts
    weights = floating(weights)
    return scatter_add(weights, (constant(on_host(x).astype(int), weights),), counts.shape)


def _tracked_edges(found: np.ndarray, samples: Shaped, bins: Operand | str, limits: Tree) -> Shaped:
    """The edges that NumPy `found`, with the gradient of whichever arguments set them."""
    if np.ndim(_on_host(bins)[0]):
        return array_of(bins) if _is_tracked(bins) else found
    if not _is_tracked(samples if limits is None else limits) or 0 in samples.shape:
        return found
    low, high = (xp.min(samples), xp.max(samples)) if limits is None else limits
    margin = 0.5 if low == high else 0.0
    return xp.linspace(low - margin, high + margin, len(found), dtype=found.dtype)


def _tracked_counts(
    counts: np.ndarray,
    columns: Sequence[Operand],
    edges: Sequence[Operand],
    weights: Operand | None,
    density: bool | None,
) -> Shaped:
    """NumPy's `counts`, with the gradient of the weights, and as a density if that is wanted.

    `columns` and `edges` have the samples and the edges along each axis.
    """
    totals: Shaped = decided("np.histogram", (*columns, *edges), {}, counts)
    if weights is not None and _is_tracked(weights):
        cells = np.zeros(1, int)
        for column, ends in zip(map(on_host, columns), map(on_host, edges), strict=True):
            at = np.searchsorted(ends[:-1], column, "right") - 1  # the last bin has both its edges
            inside = (column >= ends[0]) & (column <= ends[-1]) & (cells < counts.size)
            cells = np.where(inside, cells * (len(ends) - 1) + at, counts.size)
        weights = ravel(weights)
        totals = scatter_add(weights, (constant(cells, weights),), (counts.size + 1,))
        totals = xp.reshape(totals[:-1], counts.shape)
    if not density:
        return totals
    widths = (along(xp.diff(ends), axis, counts.ndim) for axis, ends in enumerate(edges))
    return totals / xp.sum(totals) / math.prod(widths)


@numpy
def histogram_bin_edges(
    a: Operand, bins: Operand | str = 10, range: Tree = None, weights: Operand | None = None
) -> Shaped:
    found = np.histogram_bin_edges(*_on_host(a, bins, range, weights))
    return _tracked_edges(found, array_of(a), bins, range)


@numpy
def histogram(
    a: Operand,
    bins: Operand | str = 10,
    range: Tree = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Shaped, Shaped]:
    counts, found = np.histogram(*_on_host(a, bins, range, False, weights))
    edges = _tracked_edges(found, ravel(a), bins, range)
    return _tracked_counts(counts, [ravel(a)], [edges], weights, density), edges


@numpy
def histogramdd(
    sample: Tensor | Array,
    bins: Tree = 10,
    range: Tree = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Shaped, list[Shaped]]:
    counts, found = np.histogramdd(*_on_host(sample, bins, range, False, weights))
    rows = sample.T if is_array(sample) else xp.stack(sample)  # a list has one array for each axis
    columns = xp.unstack(xp.reshape(rows, (len(found), -1)))
    bins = bins if np.iterable(bins) else [bins] * len(found)
    limits = [None] * len(found) if range is None else range
    edges = list(map(_tracked_edges, found, columns, bins, limits))
    return _tracked_counts(counts, columns, edges, weights, density), edges


@numpy
def histogram2d(
    x: Operand,
    y: Operand,
    bins: Tree = 10,
    range: Tree = None,
    density: bool | None = None,
    weights: Operand | None = None,
) -> tuple[Shaped, ...]:
    shared = np.iterable(bins) and len(list(bins)) > 2  # edges that serve both axes
    totals, edges = histogramdd([x, y], [bins, bins] if shared else bins, range, density, weights)
    return totals, *edges
