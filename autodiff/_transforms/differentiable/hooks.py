"""Every function that rewritten code calls. Importing this fills the tables of `calls`."""

import re

import numpy as np

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import attributes, boundary, items
from gradbridge.autodiff._transforms.differentiable import library_calls as library_calls
from gradbridge.autodiff._transforms.differentiable import memoized as memoized
from gradbridge.autodiff._transforms.differentiable import numba_calls as numba_calls
from gradbridge.autodiff._transforms.differentiable import numpy_callbacks as numpy_callbacks
from gradbridge.autodiff._transforms.differentiable import pandas_calls as pandas_calls
from gradbridge.autodiff._transforms.differentiable import polynomials as polynomials
from gradbridge.autodiff._transforms.differentiable import scipy_calls as scipy_calls
from gradbridge.autodiff._transforms.differentiable.attributes import attribute
from gradbridge.autodiff._transforms.differentiable.builtin_calls import printable
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.classes import (
    is_followed,
    iterated,
    proxied,
    unproxied,
)
from gradbridge.autodiff._transforms.differentiable.containers import unpacked_mapping
from gradbridge.autodiff._transforms.differentiable.destinations import MOVED_BUFFERS, after_refresh
from gradbridge.autodiff._transforms.differentiable.iteration import looped, unpacked
from gradbridge.autodiff._transforms.differentiable.keys import with_checked_keys
from gradbridge.autodiff._transforms.differentiable.operators import (
    BINARY,
    Compared,
    compare,
    in_place,
    unary,
)
from gradbridge.autodiff._transforms.differentiable.refusals import reraise_refusal
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.stores import note_variables
from gradbridge.autodiff._transforms.differentiable.values import (
    PYTHON_NUMBERS,
    holds_tensor,
    plain,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, read

__all__ = [
    "Compared", "FollowedAccess", "after_refresh", "attribute", "callee", "compare", "in_place",
    "indexed", "iterated", "looped", "match_subject", "note_variables", "printable", "proxied",
    "reraise_refusal", "unary", "unpacked", "unpacked_mapping", "unproxied", "with_checked_keys",
]  # fmt: skip

globals().update(BINARY)  # `Add`, `Sub` and the other operators

_KINDS_OF_VALUE = re.compile(r"\b(ndarray|generic|[Nn]umber|Real|inexact|(float|[Cc]omplex)\w*)\b")


def indexed(container: Value, by_name: bool = False) -> Value:
    """What to subscript in the place of `container`, in order to read an item.

    `by_name` says that the key is a literal string, which needs no check in a dict.
    """
    kind = type(container)
    if kind is Tensor and container._adapter is NUMPY:
        # A Python number has no items, so its plain value raises the plain call's error.
        return plain(container) if id(container) in PYTHON_NUMBERS else container
    if MOVED_BUFFERS:
        return FollowedAccess(container)
    if kind is np.ndarray:
        return read(container)
    return (
        container
        if kind in items.SEQUENCES or (by_name and kind is dict)
        else FollowedAccess(container)
    )


class FollowedAccess:
    """Stands for an object in one access to an item or an attribute, and follows that access.

    With an `operation`, the access is the target of an augmented assignment.
    """

    __slots__ = ("_access",)

    def __init__(self, owner: object, operation: str = "") -> None:
        _set_access(self, (owner, operation))

    def __getitem__(self, key: object) -> Value:
        owner, operation = _access(self)
        value = items.get_item(owner, key)
        return _Update(value, operation) if operation else value

    def __getattribute__(self, name: str) -> Value:
        owner, operation = _access(self)
        return _Update(attribute(owner, name), operation)

    def __setitem__(self, key: object, value: object) -> None:
        items.set_item(_access(self)[0], key, value)

    def __setattr__(self, name: str, value: object) -> None:
        attributes.set_attribute(_access(self)[0], name, value)

    def __delitem__(self, key: object) -> None:
        items.delete_item(_access(self)[0], key)

    def __delattr__(self, name: str) -> None:
        attributes.delete_attribute(_access(self)[0], name)


# The class intercepts every attribute, so its own slot is reached through the descriptor.
_access, _set_access = (
    vars(FollowedAccess)["_access"].__get__,
    vars(FollowedAccess)["_access"].__set__,
)


class _Update:
    """The old value of an augmented assignment's target. The rewrite spells each of them `+=`."""

    __slots__ = ("_old", "_operation")

    def __init__(self, old: object, operation: str) -> None:
        self._old, self._operation = old, operation

    def __iadd__(self, value: object) -> Value:
        return in_place(self._operation, self._old, value)


def match_subject(subject: object, classes: str) -> Value:
    """The subject of a `match`, whose patterns Python tests itself."""
    if (asked := _KINDS_OF_VALUE.search(classes)) and holds_tensor(subject):
        raise BridgeTypeError(
            f"A match statement asks whether a Tensor is a {asked[0]}, which gb.differentiable "
            "cannot answer for it. Ask with isinstance."
        )
    if CLAIMS and _computes_its_parts(type(subject)):
        boundary.check_no_buffer(type(subject), [subject])
    return subject


def _computes_its_parts(kind: type) -> bool:
    """Whether a pattern that reads an instance would run Python code, which is then unfollowed."""
    members = [(name, x) for each in kind.__mro__ for name, x in vars(each).items()]
    readers = "__getattr__", "__getattribute__", "__getitem__", "__iter__"
    return any(
        isinstance(x, property) or (name in readers and is_followed(x)) for name, x in members
    )
