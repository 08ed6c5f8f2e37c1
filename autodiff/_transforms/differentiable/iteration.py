"""Loops, unpacking, and the builtins and functions of `itertools` that iterate in compiled code.

Each stand-in gives the original function iterables and callbacks that are followed.

An iterator such as a `zip` reads its sources at each step. If followed code made it, those reads
are followed. If other code made it, they are not, so each step is checked. To tell the two apart,
followed code makes an instance of a subclass, which adds nothing but that mark.
"""

import functools
import itertools
import math
import operator
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import boundary
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    STAND_INS,
    callee,
    stands_in_for,
)
from gradbridge.autodiff._transforms.differentiable.classes import (
    LAZY_ITERATORS,
    MISSING,
    iterated,
    proxied,
    unproxied,
)
from gradbridge.autodiff._transforms.differentiable.containers import sort_key
from gradbridge.autodiff._transforms.differentiable.operators import BINARY
from gradbridge.autodiff._transforms.differentiable.rewrite import Pattern
from gradbridge.autodiff._transforms.differentiable.session import BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import ATOMS


def _marked_subclass(kind: Value) -> type:
    """A subclass that is named, copied and pickled as the class itself."""

    def reduce(self: Iterator[Value]) -> tuple[Value, ...]:
        return kind, *kind.__reduce__(self)[1:]

    members = {"__slots__": (), "__module__": kind.__module__, "__reduce__": reduce}
    return type(kind.__name__, (kind,), members)


_BASE_TYPE = 1 << 10  # among a class's flags: it can be subclassed
_MARKED: dict[Value, Value] = {
    kind: _marked_subclass(kind) for kind in LAZY_ITERATORS if kind.__flags__ & _BASE_TYPE
}
UNMARKED: dict[type, type] = {marked: kind for kind, marked in _MARKED.items()}


def _for_unmarked_method(method: BoundMethod) -> Function | None:
    """For an iterator that unfollowed code has made, perhaps before the differentiable call."""
    if method.__name__ != "__next__":
        return method if method.__name__ == "__iter__" else None

    def step() -> Value:
        remedy = "This iterator comes from code that is not followed. Make it inside the function. "
        boundary.check_no_buffer(method, [method.__self__], remedy=remedy)
        return method()

    return step


BY_OWNER.update(dict.fromkeys(LAZY_ITERATORS, _for_unmarked_method))
BY_OWNER.update(dict.fromkeys(UNMARKED, lambda method: method))


def unpacked(value: object, pattern: Pattern) -> Value:
    """What to assign to a target such as `a, (b, c)` in the place of `value`."""
    if type(pattern) is not tuple:
        return value
    if tuple not in map(type, pattern):
        return iterated(value)
    limit = None if "*" in pattern else len(pattern) + 1  # one more shows that there are too many
    parts = list(itertools.islice(iterated(value), limit))
    star = pattern.index("*") if "*" in pattern else len(pattern)
    for index, inner in enumerate(pattern if len(parts) >= len(pattern) - (not limit) else ()):
        if type(inner) is tuple:
            at = index if index < star else index - len(pattern)
            parts[at] = unpacked(parts[at], inner)
    return parts


def looped(iterable: Iterable[Value], pattern: Pattern) -> Value:
    """What a `for` loop with this target iterates over."""
    if pattern is None:
        return iterated(iterable)
    return map(unpacked, iterated(iterable), itertools.repeat(pattern))


@stands_in_for(
    *(enumerate, zip, list, tuple, deque, itertools.chain, itertools.islice, itertools.product),
    *(
        itertools.pairwise,
        itertools.zip_longest,
        itertools.cycle,
    ),
    *(itertools.combinations, itertools.combinations_with_replacement, itertools.permutations),
    *(itertools.compress, getattr(itertools, "batched", zip)),
)
def _over_items(original: Function, /, *args: object, **kwargs: object) -> Value:
    sources = {name: iterated(each) for name, each in kwargs.items() if name != "fillvalue"}
    return _MARKED.get(original, original)(*map(iterated, args), **kwargs | sources)


@stands_in_for(itertools.tee)
def _tee(
    original: Function, iterable: Iterable[Value], /, *count: int
) -> tuple[Iterator[Value], ...]:
    return tuple(map(_MARKED[itertools.chain], original(iterated(iterable), *count)))


@stands_in_for(tuple.__new__, frozenset.__new__)
def _new_from_items(original: Function, kind: type, /, *args: object) -> Value:
    return original(kind, *map(iterated, args))


@stands_in_for(iter)
def _iter(original: Function, value: Value, /, *sentinel: object) -> Value:
    if sentinel:
        return _MARKED[itertools.chain](original(callee(value), *sentinel))
    return unproxied(original(iterated(value)))


@stands_in_for(reversed)
def _reversed(original: Function, sequence: object) -> Iterator[Value]:
    if type(sequence) is np.ndarray and sequence.ndim:
        return iter(iterated(sequence[::-1]))
    return unproxied(_MARKED[original](proxied(sequence)))


@stands_in_for(any, all)
def _of_truths(original: Function, values: Iterable[Value]) -> bool:
    return original(map(proxied, iterated(values)))


@stands_in_for(map)
def _map(original: Function, function: Function, /, *iterables: object, **options: bool) -> Value:
    return _MARKED[original](callee(function), *map(iterated, iterables), **options)


@stands_in_for(itertools.starmap)
def _starmap(original: Function, function: Function, rows: Iterable[Iterable[Value]], /) -> Value:
    return _MARKED[original](callee(function), map(iterated, iterated(rows)))


@stands_in_for(itertools.accumulate)
def _accumulate(
    original: Function, iterable: Iterable[Value], func: Function | None = None, **start: object
) -> Value:
    return _MARKED[original](iterated(iterable), callee(func or operator.add), **start)


@stands_in_for(functools.reduce)
def _reduce(
    original: Function,
    function: Function,
    values: Iterable[Value],
    /,
    *args: object,
    **kwargs: object,
) -> Value:
    return original(callee(function), iterated(values), *args, **kwargs)


@stands_in_for(filter, itertools.filterfalse, itertools.takewhile, itertools.dropwhile)
def _selecting(original: Function, test: Function | None, values: Iterable[Value]) -> Value:
    ask = callee(test or bool)
    return _MARKED[original](lambda each: proxied(ask(each)), iterated(values))


@stands_in_for(itertools.groupby)
def _groupby(original: Function, iterable: Iterable[Value], key: Value = None) -> Value:
    return _MARKED[original](iterated(iterable), key and callee(key))


@stands_in_for(sum, math.prod)
def _fold(original: Function, values: Iterable[Value], /, start: object = MISSING) -> Value:
    values = list(iter(iterated(values)))  # without `iter`, `list` would ask for a length
    if start is MISSING:
        start = 0 if original is sum else 1
    if type(start) in ATOMS and ATOMS.issuperset(map(type, values)):
        return original(values, start=start)
    return functools.reduce(BINARY["Add" if original is sum else "Mult"], values, start)


@stands_in_for(min, max, sorted)
def _ordering(original: Function, /, *args: object, key: object = None, **kwargs: object) -> Value:
    values = iterated(args[0]) if len(args) == 1 else args
    values = list(values if original is sorted else iter(values))  # only `sorted` calls `len`
    if key is None and ATOMS.issuperset(map(type, values)):
        return original(values, **kwargs)
    return original(values, key=sort_key(key), **kwargs)


def _chained(iterables: Iterable[Iterable[Value]], /) -> Value:
    return _MARKED[itertools.chain].from_iterable(map(iterated, iterated(iterables)))


STAND_INS[itertools.chain.from_iterable] = _chained
