"""`einsum`, as diagonals, sums and batched matrix products of two operands at a time."""

import math
import string
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._ops.arrays import to_dtype
from gradbridge.autodiff._ops.dtypes import result_type
from gradbridge.autodiff._ops.indexing import diagonal
from gradbridge.autodiff._ops.joining import arrays_of
from gradbridge.autodiff._ops.products import matmul
from gradbridge.autodiff._ops.reductions import sum
from gradbridge.autodiff._ops.shapes import permute_dims, reshape, squeeze
from gradbridge.autodiff._tensor import Result
from gradbridge.autodiff._types import Operand, Shaped

Term = tuple[Result, str]  # an array, and a letter for each of its axes

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # in NumPy's order


def einsum(*operands: Operand, optimize: object = True) -> Result:
    """As `np.einsum`. The order of the products is always optimised."""
    terms, output = _parse(operands)
    sizes: dict[str, int] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            known = sizes.setdefault(label, size)
            if 1 not in (size, known) and size != known:
                raise _invalid(f"subscript {label} has both length {known} and length {size}")
            sizes[label] = size if known == 1 else known
    if any(dtype_of(x) not in INEXACT for x, _ in terms):  # or masks would be summed as booleans
        dtype = result_type(*(x for x, _ in terms))
        terms = [(to_dtype(x, dtype), labels) for x, labels in terms]
    terms = [_simplified(term, sizes) for term in terms]
    for chosen in _contraction_order(terms, output):
        group = [terms.pop(index) for index in sorted(chosen, reverse=True)]
        while len(group) > 1:
            left, right = group.pop(), group.pop()
            needed = output + "".join(labels for _, labels in terms + group)
            group.append(_contracted(left, right, needed))
        terms += group
    return _arranged(_summed(terms[0], output), output)


def _invalid(reason: str) -> BridgeValueError:
    return BridgeValueError(f"einsum cannot run, because {reason}. Check its subscripts.")


def _parse(operands: tuple[Any, ...]) -> tuple[list[Term], str]:
    """The terms and the output's letters, with ellipses spelled out."""
    if isinstance(operands[0], str):
        inputs, arrow, output = operands[0].replace(" ", "").partition("->")
        written, arrays = inputs.split(","), arrays_of(operands[1:])
    else:  # each array is followed by a list of numbers
        count, arrow = len(operands) // 2, "->" * (len(operands) % 2)
        lists = [*operands[1::2], operands[-1] if arrow else ()]
        *written, output = ("".join("..." if n is ... else _LETTERS[n] for n in x) for x in lists)
        arrays = arrays_of(operands[: 2 * count : 2])
    if len(written) != len(arrays):
        raise _invalid(f"it has {len(written)} terms for {len(arrays)} operands")

    named = "".join(written).replace("...", "")
    spare = [x.ndim - len(each.replace("...", "")) for x, each in zip(arrays, written, strict=True)]
    batch = "".join(letter for letter in _LETTERS if letter not in named)[: max(0, *spare)]
    terms = []
    for x, labels, count in zip(arrays, written, spare, strict=True):
        spelled = labels.replace("...", batch[len(batch) - count :], 1)
        if len(spelled) != x.ndim or count < 0 or not set(spelled) <= set(_LETTERS):
            raise _invalid(f"{labels!r} does not describe an operand of shape {tuple(x.shape)}")
        terms.append((x, spelled))
    if not arrow:
        return terms, batch + "".join(sorted(x for x in named if named.count(x) == 1))
    if batch and "..." not in output:
        raise _invalid("the output has no ellipsis for the axes that the operands' stand for")
    if not set(output.replace("...", "", 1)) <= set(named):
        raise _invalid(f"the output {output!r} names a subscript that no operand has")
    output = output.replace("...", batch)
    if len(set(output)) != len(output):
        raise _invalid("the output repeats a subscript")
    return terms, output


def _simplified(term: Term, sizes: dict[str, int]) -> Term:
    """The term with each letter once, and without the axes that only broadcast."""
    x, labels = term
    while twice := next((label for label in labels if labels.count(label) > 1), None):
        first, last = labels.index(twice), labels.rindex(twice)
        if x.shape[first] != x.shape[last]:
            raise _invalid(f"the axes of the diagonal {twice} differ in length")
        x = diagonal(x, 0, first, last)
        labels = labels[:first] + labels[first + 1 : last] + labels[last + 1 :] + twice
    short = [axis for axis, label in enumerate(labels) if x.shape[axis] != sizes[label]]
    return squeeze(x, short), "".join(x for axis, x in enumerate(labels) if axis not in short)


def _contraction_order(terms: list[Term], output: str) -> list[tuple[int, ...]]:
    """Which terms to multiply at each step, as `np.einsum_path` gives that."""
    if len(terms) < 3:
        return [tuple(range(len(terms)))]
    subscripts = ",".join(labels for _, labels in terms) + "->" + output
    stand_ins = [np.broadcast_to(0.0, x.shape) for x, _ in terms]
    return np.einsum_path(subscripts, *stand_ins, optimize=("greedy", 2**62))[0][1:]


def _summed(term: Term, needed: str) -> Term:
    """The term, summed over each axis whose letter is not `needed`."""
    x, labels = term
    axes = tuple(axis for axis, label in enumerate(labels) if label not in needed)
    return sum(x, axes) if axes else x, "".join(label for label in labels if label in needed)


def _arranged(term: Term, order: Iterable[str]) -> Shaped:
    """The term's array, with its axes in this order of their letters."""
    return permute_dims(term[0], [term[1].index(label) for label in order])


def _contracted(left: Term, right: Term, needed: str) -> Term:
    """Two terms' product as one batched `matmul`, summed over the letters that are not `needed`."""
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    sizes = dict(zip(left[1] + right[1], (*left[0].shape, *right[0].shape), strict=True))
    shared = [label for label in left[1] if label in right[1]]
    batch, inner = [x for x in shared if x in needed], [x for x in shared if x not in needed]
    rows, columns = ([x for x in term[1] if x not in shared] for term in (left, right))

    def matrices(term: Term, down: list[str], across: list[str]) -> Result:
        groups = [*batch, down, across]
        shape = [math.prod(sizes[label] for label in group) for group in groups]
        return reshape(_arranged(term, batch + down + across), shape)

    x, y = matrices(left, rows, inner), matrices(right, inner, columns)
    labels = "".join(batch + rows + columns)
    return reshape(matmul(x, y) if inner else x * y, [sizes[label] for label in labels]), labels
