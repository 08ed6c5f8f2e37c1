"""Plain arrays that tracked values are written to.

An array stays NumPy's own until the first such write. Then its whole allocation becomes a `Buffer`:
the values move to a Tensor, and each later use of any alias is redirected there. The plain memory
holds a marked NaN meanwhile, so that code which is not redirected cannot read it unnoticed.
"""

import sys
import weakref
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._writes.plain import adopt
from gradbridge.autodiff._writes.scope import WriteScope, current_scope

Value: TypeAlias = Any  # whatever an expression of the user's gives

_MARK = 0x7FED_A000  # a quiet NaN of float32, whose payload survives arithmetic and casts
_MARKED_NAN = np.uint32(_MARK).view(np.float32)


class Buffer:
    """One allocation. `root` is the array that all its aliases are views of."""

    def __init__(self, root: np.ndarray, first: np.ndarray, session: "Session") -> None:
        key, table, self.table = id(root), session.buffers, session.buffers
        self.root = weakref.ref(root, lambda _: table.pop(key, None))
        self._held: np.ndarray | None = root  # until it has been checked for writes
        self._dtype = root.dtype if root.dtype.kind in "fc" else first.dtype
        self._start = (first.ctypes.data - root.ctypes.data) % first.itemsize
        elements = self._elements(root)
        self._memory = elements.flatten("K")
        self._is_argument = key in session.arguments
        compared = session.scope is not None and session.scope.is_guest
        self.initial: Value = elements.copy() if self._is_argument or compared else None
        self._whole = adopt(self._memory)
        self._layout = root.shape, root.strides
        self._tensor = adopt(_laid_out(self._memory, elements, elements))
        self._scope, self._adopted = session.scope, session.scope and session.scope.adopted
        elements[...] = _MARKED_NAN
        root.flags.writeable = not root.flags.owndata  # or it could not be unlocked again

    def _elements(self, root: np.ndarray) -> np.ndarray:
        """The root, unless that is bytes, as aligned memory is allocated."""
        if root.dtype == self._dtype:
            return root
        count = (root.size - self._start) // self._dtype.itemsize
        return np.ndarray((count,), self._dtype, root, self._start)

    def tensor(self, alias: np.ndarray, root: np.ndarray) -> Tensor:
        scope, elements = current_scope(), self._elements(root)
        if (
            scope is self._scope
            and alias is elements
            and self._layout == (root.shape, root.strides)
        ):
            return self._tensor
        if scope is not None and scope.adopted is self._adopted:
            return adopt(_laid_out(self._memory, alias, elements))
        # A callback runs in backward, or in another thread.
        if alias.dtype != self._dtype:
            raise _refusal("A view of another dtype, kept by a callback,", "Copy the view")
        values = self._whole[_laid_out(np.arange(elements.size), alias, elements)]
        return np.broadcast_to(values, alias.shape)  # type: ignore[return-value]  # read-only

    def is_in_use(self) -> bool:
        return sys.getrefcount(self._held) > 2  # this attribute, and the argument

    def let_go(self) -> None:
        """Raise if code that is not followed has written to the plain memory."""
        root, self._held = self._held, None
        if root is not None and not np.isnan(self._elements(root)).all():
            raise unfollowed_use(f"A value was written to a plain array of shape {root.shape}")

    def release(self) -> None:
        """Give the plain array its last values, or an argument of the caller's its first."""
        if (root := self.root()) is not None:
            root.flags.writeable, self._held = True, None
            last = _laid_out(self._memory, elements := self._elements(root), elements)
            elements[...] = self.initial if self._is_argument else last


class BufferTable(dict[int, Buffer]):
    """A session's buffers by the id of each root, with those of the sessions around it."""

    was_used, _limit = False, 4

    def add(self, root: np.ndarray, first: np.ndarray, session: "Session") -> None:
        if len(self) > self._limit:
            for buffer in self.own():
                if not buffer.is_in_use():
                    buffer.let_go()
            self._limit = 4 + 2 * len(self)
        self[id(root)], self.was_used = Buffer(root, first, session), True

    def own(self) -> list[Buffer]:
        return [each for each in list(self.values()) if each.table is self]


@dataclass(slots=True)
class Session:
    """One call of a differentiable function, with all that it calls in the same scope of writes."""

    rules: Mapping[Function, Function]
    scope: WriteScope | None
    arguments: set[int]  # the allocations of the plain arguments
    buffers: BufferTable
    caches: dict[Function, Function] = field(default_factory=dict)  # by `functools.cache`'s own
    keys: dict[tuple[int, Value], Value] = field(default_factory=dict)  # by table and plain value
    failures: list[Exception] = field(default_factory=list)  # our errors in its other threads


SESSION: ContextVar[Session | None] = ContextVar("gradbridge differentiable", default=None)


def read(value: Value) -> Value:
    """The Tensor that stands for an alias of a buffer. Any other value is returned itself."""
    if type(value) is np.ndarray and (session := SESSION.get()) and session.buffers:
        root = value if value.base is None else NUMPY.root(value)
        if buffer := session.buffers.get(id(root)):
            return buffer.tensor(value, root)
    return value


def any_buffers() -> bool:
    session = SESSION.get()
    return session is not None and bool(session.buffers)


def make_buffer(array: np.ndarray) -> Tensor:
    """The Tensor for a floating array that a tracked value is about to be written to."""
    root, session = NUMPY.root(array), SESSION.get()
    if session is None or session.scope is None or not session.scope.open:
        raise BridgeTypeError(
            "A tracked value was written to a plain array in another thread, or after the "
            "differentiable function that made this code had returned. Let a thread return its "
            "values, and call other code through gb.differentiable."
        )
    if not (array.flags.writeable and root.flags.writeable):
        raise ValueError("assignment destination is read-only")
    if type(array) is not np.ndarray or type(root) is not np.ndarray:
        kind = type(root if type(array) is np.ndarray else array).__name__
        raise _refusal(f"A {kind}", "Write to an np.ndarray")
    if type(root.base) is np.nditer:
        raise _refusal("An element from np.nditer", "Loop over np.ndindex, and assign by index")
    dense = np.empty_like(root).strides
    steps = zip(root.shape, root.strides, dense, strict=True)
    typed = root.dtype.kind in "fc" or (root.dtype == np.uint8 and root.ndim == 1)
    if not typed or any(n > 1 and root.size and a != b for n, a, b in steps):
        raise _refusal(f"This view of an array of {root.dtype}", "Write to an array of its own")
    session.buffers.add(root, array, session)
    return read(array)


def is_marked(values: np.ndarray | np.generic | float) -> bool:
    """Whether any of these was computed from the plain memory of a buffer."""
    real = np.asarray(values).real
    if real.dtype.kind != "f":
        return False
    bits = real[np.isnan(real)].astype(np.float32).view(np.uint32)
    return bool(np.any(bits & 0x7FFF_FFFF == _MARK))


def _laid_out(memory: np.ndarray, alias: np.ndarray, root: np.ndarray) -> np.ndarray:
    """The view of `memory` that has the places of `alias` in `root`. The two have one size."""
    offset = alias.ctypes.data - root.ctypes.data if alias.size and alias is not root else 0
    offset, *strides = (n * memory.itemsize // root.itemsize for n in (offset, *alias.strides))
    dtype = alias.dtype if memory.dtype == root.dtype else memory.dtype
    return np.ndarray(alias.shape, dtype, memory, offset, strides)


def unfollowed_use(what: str) -> BridgeRuntimeError:
    return BridgeRuntimeError(
        f"{what} while that held tracked values, by code that gb.differentiable cannot follow: an "
        "object that shares its memory, a thread or a special method. Pass that code the array as "
        "an argument, build such an object after the writes, or give it a derivative with rules=."
    )


def _refusal(what: str, remedy: str) -> BridgeTypeError:
    return BridgeTypeError(f"{what} cannot hold tracked values. {remedy}.")
