"""Hits in a cache that would lose a gradient.

A cache finds that its key equals the new argument, and returns what it computed for the key. That
result has the key's gradient, or none. Nothing shows that a comparison belongs to a cache, so the
rule is about the comparison itself: values that are equal, but whose gradients differ, must not
choose a branch by being equal. Such a branch is taken only at this very point, and so its slope
need not be the function's.

Equality with a constant, such as the literal in `x == 0`, is left alone.
"""

import contextlib
import heapq
from collections.abc import Collection
from types import FunctionType

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.decisions import OBSERVER
from gradbridge.autodiff._engine.graph import Entry, Node
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable.refusals import HARMLESS_TIE
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.source import LITERALS
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    holds,
    is_array,
    is_scalar,
    is_tracked,
    leaves_of,
    read_all,
    stacked,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, buffer_of

_TOLERANCE = 1e-4  # a distance that is compared with no more than this is a test of equality
_FLAT = 1e-7  # a relative slope below this is rounding, or what is left of an iteration


# Comparisons


def check_match(left: Value, right: Value, outcome: Value, *, is_inverted: bool = False) -> None:
    """Raise if a test of equality holds everywhere, between values with different gradients."""
    session, outcome = SESSION.get(), _on_host(outcome)
    if session is None or not np.size(outcome):
        return
    if np.any(outcome) if is_inverted else not np.all(outcome):
        return
    left, right = (stacked(read_all(each)) for each in (left, right))
    if not is_tracked(left):
        left, right = right, left
    if OBSERVER.get() is not None and np.size(outcome) == np.size(_on_host(left)) == 1:
        return  # a solver finds such a switch itself, and adds its term to the gradient
    if type(left) is not Tensor or not is_tracked(left) or np.shape(right) != left.shape:
        check_zero(left if not np.any(_on_host(right)) else None)
        return
    if is_tracked(right):
        is_view = left._alias and right._alias and left._alias.memory is right._alias.memory
        # Two iterates that are merely close have converged, and `a == a.T` asks for a structure.
        if (is_view and left.ndim > 1) or not np.array_equal(_on_host(left), _on_host(right)):
            return
    elif _is_constant(right):
        check_zero(left)
        return
    if _slopes_differ(left, right):
        raise _hit()


def check_sequences(left: Value, right: Value) -> None:
    """For two lists or tuples that have been found equal."""
    for pair in zip(left, right, strict=True):
        if any(map(is_scalar, pair)):
            check_match(pair[0], pair[1], True)


def _on_host(value: Value) -> Value:
    return value.detach()._on_host() if type(value) is Tensor else values_of(value)


def _is_constant(value: Value) -> bool:
    """Whether a plain value cannot be a key that an earlier call has kept."""
    if type(value) is np.ndarray:
        is_new = id(NUMPY.root(value)) in SESSION.get().private  # type: ignore[union-attr]
        return value.dtype.kind in "biu" or (is_new and bool(np.isin(value, (0, 1)).all()))
    if type(value) in (list, tuple):
        return all(map(_is_constant, value))
    return isinstance(value, int | np.integer) or id(value) in LITERALS


def _slopes_differ(left: Tensor, right: Value) -> bool:
    """Whether the two have different derivatives, along one random direction."""
    tensors = [each for each in (left, right) if is_tracked(each)]
    if (sources := _sources(tensors)) is None:
        return True
    weights = np.asarray(np.random.default_rng(0).uniform(1, 2, left.shape))
    with _modes.changed(grad=False):
        seeds = [sign * weights + 0 * x.detach() for sign, x in zip((1, -1), tensors, strict=False)]
    ends = list(map(backward.placeholder_at, sources))
    slopes = backward.gradients(tensors, seeds, ends, retain_graph=True, create_graph=False)
    scale = _FLAT * (float(np.abs(_on_host(left)).max()) or 1)
    return any(each is not None and bool((abs(each) > scale).any()) for each in slopes)


def _sources(tensors: list[Value]) -> list[Node] | None:
    """The nodes that the Tensors start from, or the one in which the paths from two meet."""
    roots = [each._node for each in tensors]
    pending, seen = [(-each.order, id(each), each) for each in set(roots)], set(roots)
    heapq.heapify(pending)
    sources: list[Node] = []
    while pending:
        node = heapq.heappop(pending)[2]
        if type(node) is Entry:
            return None  # another library's graph, whose backward cannot be tried out
        if not any(node.parents) or (len(roots) > 1 and not pending and not sources):
            sources.append(node)
            continue
        for parent in set(node.parents) - seen - {None}:
            seen.add(parent)
            heapq.heappush(pending, (-parent.order, id(parent), parent))
    return sources


def _hit() -> BridgeTypeError:
    return BridgeTypeError(
        "A comparison finds a tracked value equal to one with another gradient or none, so the "
        "code may take a result that it has kept for that. If this is a cache, empty it before "
        f"each call. {HARMLESS_TIE}"
    )


# Distances, as in `abs(x - last).max() < 1e-12`


def note_difference(left: Value, right: Value, difference: Tensor) -> None:
    """Note a difference between a tracked value and a kept one, if it is zero everywhere."""
    if (type(left) is Tensor) == (type(right) is Tensor) or type(difference) is not Tensor:
        return
    data, kept = difference._data, right if type(left) is Tensor else left
    if difference._adapter is not NUMPY or not data.size or data.item(0) or data.any():
        return
    session, node = SESSION.get(), difference._node
    if session and node is not None and np.shape(kept) == data.shape and not _is_constant(kept):
        session.ties[node] = None


def check_small(left: Value, right: Value) -> None:
    """Raise if one side is a distance of zero from a kept value, and the other a tolerance."""
    if (session := SESSION.get()) is not None and session.ties:
        for distance, bound in (left, right), (right, left):
            if np.all(np.abs(_on_host(bound)) <= _TOLERANCE):
                check_zero(distance)


def check_zero(value: Value) -> None:
    """Raise if the value is zero, and was computed from a difference that has been noted."""
    session = SESSION.get()
    if session is None or not session.ties or type(value) is not Tensor or not is_tracked(value):
        return
    if not np.any(_on_host(value)):
        route = backward.walk([value._node], list(session.ties))  # type: ignore[list-item]
        reached = [value._node, *(parent for node in route.nodes for parent in node.parents)]
        if any(node in session.ties for node in reached):
            raise _hit()


# Keys of dicts and sets. Tensors hash by identity and numbers by value, and the two agree until
# keys are equal. A count would then need them to match, and a cache would need them not to.


def check_key(table: Collection[Value], key: Value, *, storing: bool = False) -> None:
    """Raise if the plain call would find this key in the table, and a Tensor would not."""
    session = SESSION.get()
    if session is None:
        return
    if session.digests or is_keyed_by_buffer(key):
        _check_digest(table, key, storing)
    tracked = type(key) in (Tensor, tuple) and _has_only_scalars(key)
    if not (tracked or session.keys):
        return
    value = values_of(key) if tracked else key
    try:
        earlier = session.keys.get((id(table), value), value)
    except TypeError:  # it has no hash, which the table will say
        return
    if key not in table and (value in table or earlier in table):
        raise _equal_keys(value)
    if tracked:
        session.keys[id(table), value] = key


def is_keyed_by_buffer(key: Value) -> bool:
    """Whether the key has an object that may hash by the values of a buffer, as a quantity does."""
    if not CLAIMS or type(key) in ATOMS:
        return False
    objects = [x for x in leaves_of(key) if type(type(x).__hash__) is FunctionType]
    parts = [x for each in objects for x in (each, *getattr(each, "__dict__", {}).values())]
    return any(is_array(x) and buffer_of(x) is not None for x in parts)


def digest(source: Value, result: Value) -> Value:
    """Note a text or a finely rounded number that stands for tracked values, as a key may."""
    if (session := SESSION.get()) is not None and is_tracked(read_all(source)):
        session.digests[result] = values_of(source) if is_scalar(source) else None
    return result


def check_parsed(text: str) -> None:
    """Raise if a tracked number comes back from a text that has all its digits."""
    if (session := SESSION.get()) is not None and text in session.digests:
        value = session.digests[text]
        with contextlib.suppress(ValueError):  # which the caller's own conversion will raise
            if value is not None and float(text) == value:
                raise BridgeTypeError(
                    f"A tracked number was turned into the text {text!r} and back, which would "
                    "drop its gradient. Use the number itself, or call detach() first."
                )


def _check_digest(table: Collection[Value], key: Value, storing: bool) -> None:
    session: Value = SESSION.get()
    parts = key if type(key) is tuple else (key,)
    is_digest = any(isinstance(x, str | float | int) and x in session.digests for x in parts)
    if is_digest or is_keyed_by_buffer(key):
        if not storing and (id(table), key) not in session.keys and key in table:
            if is_digest or not any(each is key for each in table):
                raise _equal_keys(key)
            storing = True  # the table has this very object, and so is no cache of its values
        if storing:
            session.keys[id(table), key] = key


def distinct(table: Collection[Value]) -> Collection[Value]:
    """A new dict or set, unless the plain call's would have merged some of its keys."""
    if not {Tensor, tuple}.isdisjoint(map(type, table)):
        seen, session = set(), SESSION.get()
        for key in table:
            if (value := values_of(key) if _has_only_scalars(key) else key) in seen:
                raise _equal_keys(value)
            seen.add(value)
            if session and value is not key:
                session.keys[id(table), value] = key
    return table


def _has_only_scalars(key: Value) -> bool:
    """The plain call could not have an array for a key, so such a Tensor is meant as itself."""
    return holds(is_scalar, key) and not holds(lambda each: not is_scalar(each), key)


def _equal_keys(value: Value) -> BridgeTypeError:
    return BridgeTypeError(
        f"A tracked number is a key of a dict or set that has an equal key, {value}, with another "
        "gradient or none. Empty the dict, if it is a cache. If it only counts or "
        "groups, make the keys integers."
    )
