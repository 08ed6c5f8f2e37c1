"""Hits in a cache that would lose a gradient.

A cache finds that its key equals the new argument, and returns what it computed for the key. That
result has the key's gradient, or none. Nothing shows that a comparison belongs to a cache, so the
rule is about the comparison itself: two values whose gradients differ must not choose a branch by
being equal, or nearly so. Such a branch is taken only around this one point, and so its slope need
not be the function's. `keys.py` does the same for lookups in dicts and sets.

Equality with a constant, such as the literal in `x == 0`, is left alone.
"""

import heapq
import math
import sys
import traceback
from collections.abc import Iterator

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._engine import backward, slopes
from gradbridge.autodiff._engine.decisions import OBSERVER
from gradbridge.autodiff._engine.graph import Node
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import refusals
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Session, Value
from gradbridge.autodiff._transforms.differentiable.source import LITERALS
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tracked,
    is_scalar,
    read_all,
    stacked,
    values_of,
)

_TOLERANCE = 1e-4  # a distance that is compared with no more than this is a test of equality
_STEEP = 1e-2  # no iteration whose derivative has converged leaves a relative slope above this
FINE_DIGITS = 4  # a number that is rounded to this many decimals still identifies its value


# Comparisons


def check_match(left: object, right: object, outcome: object, *, is_inverted: bool = False) -> None:
    """Raise if a test of equality holds everywhere, between values with different gradients."""
    session, outcome = SESSION.get(), _on_host(outcome)
    if session is None or not np.size(outcome):
        return
    if np.any(outcome) if is_inverted else not np.all(outcome):
        return
    left, right = (stacked(read_all(each)) for each in (left, right))
    if not holds_tracked(left):
        left, right = right, left
    if OBSERVER.get() is not None and np.size(outcome) == np.size(_on_host(left)) == 1:
        return  # a solver finds such a switch itself, and adds its term to the gradient
    if type(left) is not Tensor or not holds_tracked(left) or np.shape(right) != left.shape:
        check_distance(left if not np.any(_on_host(right)) else None)
        return
    if holds_tracked(right):
        if _are_views_of_one(left, right) and left.ndim > 1:
            return
        if not np.array_equal(_on_host(left), _on_host(right)):
            note_difference(left, right, difference := left - right)
            check_distance(difference, math.inf)
            return
    elif _is_constant(right):
        check_distance(left)
        return
    elif _is_rounded(left, session):
        raise _hit()
    if _slopes_differ(left, right):
        raise _hit()


def check_sequences(left: Value, right: Value) -> None:
    """Raise if two lists or tuples that have been found equal may be a hit in a cache."""
    for pair in zip(left, right, strict=True):
        if any(map(is_scalar, pair)):
            check_match(pair[0], pair[1], True)
        else:
            check_digests(*pair)


def _are_views_of_one(left: object, right: object) -> bool:
    """As in `a - a.T` or `u[1:] - u[:-1]`. Such a comparison is about an array's structure."""
    if type(left) is not Tensor or type(right) is not Tensor or not left.ndim:
        return False
    return bool(left._alias and right._alias and left._alias.memory is right._alias.memory)


def _on_host(value: object) -> Value:
    """The plain values, in NumPy, whichever library holds them."""
    return value.detach()._on_host() if type(value) is Tensor else values_of(value)


def _is_constant(value: Value) -> bool:
    """Whether a plain value is a literal, integers, or new zeros and ones, and so no stored key."""
    if type(value) is np.ndarray:
        is_new = id(NUMPY.root(value)) in SESSION.get().private  # type: ignore[union-attr]
        return value.dtype.kind in "biu" or (is_new and bool(np.isin(value, (0, 1)).all()))
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | np.integer) or id(value) in LITERALS


def _slopes_differ(left: Tensor, right: object) -> bool:
    tensors: list[Value] = [each for each in (left, right) if holds_tracked(each)]
    return slopes.moves(tensors, float(np.abs(_on_host(left)).max()))


def _hit() -> BridgeTypeError:
    return BridgeTypeError(
        "A comparison finds a tracked value equal or very close to one with another gradient or "
        "none, so the code may take a result that it has kept for that. If this is a cache, empty "
        "it before each call. If it is an iteration, its start was too good for the gradient to "
        f"converge: start further away, or fix the number of steps. {refusals.HARMLESS_MATCH}"
    )


# Rounded keys, as in `str(x) == last` or `np.array_equal(np.round(x, 8), last)`


def note_rounding(result: Value, decimals: int) -> None:
    """Note a finely rounded Tensor. Its slope is zero, yet it stands for the unrounded value."""
    if decimals >= FINE_DIGITS and holds_tracked(result) and (session := SESSION.get()) is not None:
        session.roundings.add(result._node)


def _is_rounded(tensor: Tensor, session: Session) -> bool:
    """Whether a Tensor is a finely rounded one, a copy of it, or one of its elements."""
    node = tensor._node
    while session.roundings and node is not None and node not in session.roundings:
        node = node.parents[0] if len(node.parents) == 1 else None
    return node in session.roundings


def check_digests(left: object, right: object) -> None:
    """For two equal plain values. Raise if one is a digest, and the other may be a stored key."""
    if (session := SESSION.get()) is None or not (digests := session.digests_by_id):
        return
    if id(left) in digests and id(right) in digests:
        first, second = (digests[id(each)][1] for each in (left, right))
        is_pair = type(first) is type(second) is Tensor and first.shape == second.shape
        if is_pair and first._node is not second._node and _slopes_differ(first, second):
            raise _hit()
    elif (id(left) in digests or id(right) in digests) and LITERALS.keys().isdisjoint(
        (id(left), id(right))
    ):
        raise _hit()


# Distances, as in `abs(x - last).max() < 1e-12`
#
# A test of convergence looks the same as a cache's. But as an iteration converges, so does its
# derivative, and the difference stays small when the arguments move. A cache's does not.


def note_difference(left: Value, right: Value, difference: Value) -> None:
    """Note a tracked difference between two values that are nearly equal."""
    if type(difference) is not Tensor or (node := difference._node) is None or node.device != "cpu":
        return  # reading a GPU's values would make each subtraction wait for it
    tracked, other = (left, right) if type(left) is Tensor else (right, left)
    gaps, values = difference._data, tracked._data
    if node.adapter is not NUMPY:
        gaps, values = (node.adapter.peek(each) for each in (gaps, values))
    if gaps is None or values is None or gaps.shape != values.shape or not gaps.size:
        return
    middle = gaps.size // 2  # one element rules out most subtractions, at little cost
    if abs(gaps.item(middle)) > _TOLERANCE * max(1, abs(values.item(middle))):
        return
    if (session := SESSION.get()) is None or np.shape(other) != gaps.shape:
        return
    if _are_views_of_one(left, right) or _is_constant(other):
        return
    gap, size = _norm(gaps), _norm(values)
    if gap <= _TOLERANCE * size:
        is_exact_copy = not gap and not (holds_tracked(left) and holds_tracked(right))
        session.ties[node] = (slopes.FLAT if is_exact_copy else _STEEP) * (size or 1)


def note_distances(left: object, right: object, distances: Value) -> None:
    """For SciPy's distance of two points, or its matrix for two sets. Note the nearest pair."""
    if (session := SESSION.get()) is None or not holds_tracked(distances) or not distances.size:
        return
    if not (gaps := _on_host(distances)).min() <= _TOLERANCE:
        return
    left, right = (stacked(read_all(each)) for each in (left, right))
    if gaps.ndim:
        row, column = np.unravel_index(np.argmin(gaps), gaps.shape)
        left, right = left[row], right[column]
    note_difference(left, right, difference := np.subtract(left, right))
    if type(difference) is Tensor and (tie := difference._node) in session.ties and tie:
        limit = session.ties.pop(tie)  # the ties stand in the order of their age
        session.ties |= {distances._node: limit, tie: limit}
        session.differences[distances._node] = tie


def _norm(values: np.ndarray) -> float:
    return math.sqrt(abs(np.vdot(values, values)))


def check_small(left: object, right: object) -> None:
    """For a comparison. Raise if one side is a tolerance, and the other a hit within it."""
    if (session := SESSION.get()) is not None and session.ties:
        for distance, bound in (left, right), (right, left):
            if np.all((tolerance := np.abs(_on_host(bound))) <= _TOLERANCE):
                check_distance(distance, tolerance)


def check_distance(distance: object, tolerance: float | np.ndarray = 0) -> None:
    """Raise if the distance is within the tolerance only because two values happen to tie."""
    session = SESSION.get()
    if session is None or not session.ties or type(distance) is not Tensor:
        return
    if not holds_tracked(distance) or (node := distance._node) is None:
        return
    if np.all(np.abs(_on_host(distance)) <= tolerance):
        function = refusals.followed_function(traceback.walk_stack(sys._getframe()))
        session.matched.update(dict.fromkeys(_last_ties(node, session), function))


def check_matched() -> None:
    """As a call ends, raise if a distance has passed a test only because two values tie.

    One backward serves all the ties, since one for each step of a time loop would take quadratic
    time. They are taken apart only if they move too far together.
    """
    if (session := SESSION.get()) is None or not session.matched:
        return
    groups = [list(session.matched)]
    while groups:
        if _sensitivity(ties := groups.pop(), session) <= 1:
            continue
        if len(ties) == 1:
            raise refusals.located(_hit(), session.matched[ties[0]])
        groups += ties[len(ties) // 2 :], ties[: len(ties) // 2]
    session.matched.clear()


def _last_ties(root: Node, session: Session) -> Iterator[Node]:
    """The noted differences that lead to a node, except those that lead to another of them.

    The earlier ones belong to earlier steps of an iteration, whose derivative had not converged.
    """
    oldest = next(iter(session.ties)).order
    pending, is_earlier, undecided = [(-root.order, root)], {root: False}, 1
    while undecided and (node := heapq.heappop(pending)[1]).order >= oldest:
        undecided -= not is_earlier[node]
        if node in session.ties and not is_earlier[node]:
            yield session.differences.get(node, node)
        hides = is_earlier[node] or node in session.ties
        for parent in (x for x in node.parents if x is not None and x.order >= oldest):
            if parent not in is_earlier:
                heapq.heappush(pending, (-parent.order, parent))
                is_earlier[parent], undecided = False, undecided + 1
            if hides and not is_earlier[parent]:
                is_earlier[parent], undecided = True, undecided - 1


def _sensitivity(ties: list[Node], session: Session) -> float:
    """About how far the differences move if each argument of the call changes by its own size.

    Each counts in units of its largest harmless slope.
    """
    random, sources = np.random.default_rng(0), slopes.sources_of(ties, meet=False)
    seeds = [
        random.uniform(1, 2, x.shape) * random.choice((-1, 1), x.shape) / session.ties[x]
        for x in ties
    ]
    outputs, ends = (list(map(backward.placeholder_at, each)) for each in (ties, sources))
    found = backward.gradients(outputs, seeds, ends, retain_graph=True, create_graph=False)
    leaves = trees.flatten(session.inputs, refused=None)[0]
    sizes = {each._node: np.abs(_on_host(each)) for each in leaves if type(each) is Tensor}
    moves = (
        Move(slope, NUMPY, quiet=True).array * np.where(size := sizes.get(node, 1), size, 1)
        for node, slope in zip(sources, found, strict=True)
        if slope is not None
    )
    return math.hypot(*map(_norm, moves))
