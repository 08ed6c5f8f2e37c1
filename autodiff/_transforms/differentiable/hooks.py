"""Every function that rewritten code calls. Those for loops, `match` and `except` are here."""

import functools
import re
import sys
from collections.abc import Iterator

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.autodiff._transforms.differentiable import object_calls as object_calls
from gradbridge.autodiff._transforms.differentiable.access import (
    BUILT_IN,
    assigned,
    attribute,
    indexed,
    updated,
)
from gradbridge.autodiff._transforms.differentiable.buffers import Value, any_buffers, read
from gradbridge.autodiff._transforms.differentiable.builtin_calls import rows
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.classes import special_method
from gradbridge.autodiff._transforms.differentiable.keys import distinct
from gradbridge.autodiff._transforms.differentiable.operators import (
    binary,
    compare,
    compared,
    in_place,
    unary,
)
from gradbridge.autodiff._transforms.differentiable.reach import is_users
from gradbridge.autodiff._transforms.differentiable.values import holds_tensor, values_of

__all__ = [
    "assigned", "attribute", "binary", "callee", "caught", "compare", "compared", "distinct",
    "in_place", "indexed", "iterated", "matched", "read", "unary", "unpacked", "updated",
    "values_of",
]  # fmt: skip

_KINDS_OF_VALUE = re.compile(r"\b(ndarray|generic|[Nn]umber|Real|inexact|(float|[Cc]omplex)\w*)\b")


def iterated(iterable: Value, depth: int = 0) -> Value:
    """What to loop over. Each item is unpacked to this depth."""
    if type(iterable) not in BUILT_IN:
        iterable = _Followed(iterable) if _has_own_loop(iterable) else rows(iterable)
    return map(functools.partial(unpacked, depth=depth), iterable) if depth else iterable


def _has_own_loop(iterable: Value) -> bool:
    return is_users(special_method(iterable, "__iter__"))


class _Followed:
    def __init__(self, iterable: Value) -> None:
        self._iterable = iterable

    def __iter__(self) -> Iterator[Value]:
        return callee(special_method(self._iterable, "__iter__"))(self._iterable)


def unpacked(value: Value, depth: int) -> Value:
    if depth > 1 and type(value) in (tuple, list) and any_buffers():
        return [unpacked(each, depth - 1) for each in value]
    return _Followed(value) if type(value) not in BUILT_IN and _has_own_loop(value) else read(value)


def matched(subject: Value, classes: str) -> Value:
    """The subject of a `match`, whose class patterns would see a Tensor where the call has none."""
    if (asked := _KINDS_OF_VALUE.search(classes)) and holds_tensor(subject):
        raise BridgeTypeError(
            f"A match statement asks whether a Tensor is a {asked[0]}, which gb.differentiable "
            "cannot answer for it. Ask with isinstance."
        )
    return subject


def caught() -> None:
    """The plain call raises none of our refusals, so no handler may take another path for one."""
    error = sys.exception()
    for each in (error, error and error.__cause__):
        if isinstance(each, BridgeTypeError):
            raise each
