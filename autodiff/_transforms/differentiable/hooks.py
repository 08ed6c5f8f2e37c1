"""Every function that rewritten code calls. Importing this fills the tables of `calls`."""

import re

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import attributes, boundary, items
from gradbridge.autodiff._transforms.differentiable import library_calls as library_calls
from gradbridge.autodiff._transforms.differentiable import pandas_calls as pandas_calls
from gradbridge.autodiff._transforms.differentiable import scipy_calls as scipy_calls
from gradbridge.autodiff._transforms.differentiable.attributes import attribute
from gradbridge.autodiff._transforms.differentiable.builtin_calls import shown
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.classes import (
    followed,
    is_followed,
    iterated,
    target_of,
)
from gradbridge.autodiff._transforms.differentiable.containers import spread
from gradbridge.autodiff._transforms.differentiable.iteration import looped, unpacked
from gradbridge.autodiff._transforms.differentiable.keys import distinct
from gradbridge.autodiff._transforms.differentiable.operators import (
    BINARY,
    Compared,
    compare,
    in_place,
    unary,
)
from gradbridge.autodiff._transforms.differentiable.refusals import caught
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.stores import note_variables
from gradbridge.autodiff._transforms.differentiable.values import (
    ELSEWHERE,
    PYTHON_NUMBERS,
    holds_tensor,
    plain,
    synchronized,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, read

__all__ = [
    "Compared", "assigned", "attribute", "callee", "caught", "compare", "distinct", "followed",
    "in_place", "indexed", "iterated", "looped", "matched", "note_variables", "shown", "spread",
    "synchronized", "target_of", "unary", "unpacked",
]  # fmt: skip

globals().update(BINARY)  # `Add`, `Sub` and the other operators

_KINDS_OF_VALUE = re.compile(r"\b(ndarray|generic|[Nn]umber|Real|inexact|(float|[Cc]omplex)\w*)\b")


def indexed(container: Value, by_name: bool = False) -> Value:
    """What to index in order to read. A Python number raises, as in the plain call."""
    kind = type(container)
    if kind is Tensor and container._adapter is NUMPY:
        return plain(container) if id(container) in PYTHON_NUMBERS else container
    if ELSEWHERE:
        return assigned(container)
    if kind is np.ndarray:
        return read(container)
    return (
        container if kind in items.SEQUENCES or (by_name and kind is dict) else assigned(container)
    )


class assigned:
    """Takes one access to an item or an attribute in an object's place.

    With an `operation`, the access is the target of an augmented assignment.
    """

    __slots__ = ("_access",)

    def __init__(self, owner: Value, operation: str = "") -> None:
        _set_access(self, (owner, operation))

    def __getitem__(self, key: Value) -> Value:
        owner, operation = _access(self)
        value = items.get_item(owner, key)
        return _Update(value, operation) if operation else value

    def __getattribute__(self, name: str) -> Value:
        owner, operation = _access(self)
        return _Update(attribute(owner, name), operation)

    def __setitem__(self, key: Value, value: Value) -> None:
        items.set_item(_access(self)[0], key, value)

    def __setattr__(self, name: str, value: Value) -> None:
        attributes.set_attribute(_access(self)[0], name, value)

    def __delitem__(self, key: Value) -> None:
        items.delete_item(_access(self)[0], key)

    def __delattr__(self, name: str) -> None:
        attributes.delete_attribute(_access(self)[0], name)


_access, _set_access = vars(assigned)["_access"].__get__, vars(assigned)["_access"].__set__


class _Update:
    """The old value of an augmented assignment's target. The rewrite spells each of them `+=`."""

    __slots__ = ("_old", "_operation")

    def __init__(self, old: Value, operation: str) -> None:
        self._old, self._operation = old, operation

    def __iadd__(self, value: Value) -> Value:
        return in_place(self._operation, self._old, value)


def matched(subject: Value, classes: str) -> Value:
    """The subject of a `match`, whose patterns Python tests itself."""
    if (asked := _KINDS_OF_VALUE.search(classes)) and holds_tensor(subject):
        raise BridgeTypeError(
            f"A match statement asks whether a Tensor is a {asked[0]}, which gb.differentiable "
            "cannot answer for it. Ask with isinstance."
        )
    if CLAIMS and _computes_its_parts(type(subject)):
        boundary.check(type(subject), [subject])
    return subject


def _computes_its_parts(kind: type) -> bool:
    members = [(name, x) for each in kind.__mro__ for name, x in vars(each).items()]
    readers = "__getattr__", "__getattribute__", "__getitem__", "__iter__"
    return any(
        isinstance(x, property) or (name in readers and is_followed(x)) for name, x in members
    )
