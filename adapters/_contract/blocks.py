"""State that cannot be left behind, by a Ctrl-C at any line or by a fork.

An ordinary context manager can be interrupted after its `__enter__` has made a change, or before
its `__exit__` has undone it. But a `with` statement holds the `__exit__` that it looked up until
it ends, however it ends. So each lookup gives a new object here, whose death undoes what is left.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar, cast

T = TypeVar("T")
P = ParamSpec("P")
Undo: TypeAlias = list[Callable[[], object]]
# `get_ident`, in a form that torch.compile stops at without a warning.
_thread = iter(threading.get_ident, None).__next__


class _Nothing:
    """`contextlib.nullcontext` without Python frames, since a small call enters a dozen of them."""

    __enter__ = __exit__ = staticmethod("".format)  # takes any arguments, and returns a false value


NOTHING = cast(AbstractContextManager[None], _Nothing())


class _Visit:
    """One entry into a block."""

    __slots__ = ("undo", "watch")

    def __init__(self) -> None:
        self.undo: Undo = []
        self.watch: object = None  # a weak reference to the `__exit__` that is to end it

    def end(self, *_: object) -> None:
        while self.undo:
            self.undo[-1]()
            self.undo.pop()
        self.watch = None


class _Exit:
    def __get__(self, block: "Block[Any] | None", owner: object = None) -> Callable[..., None]:
        if block is None:  # ExitStack asks the class
            return _leave_unpaired
        visit = _Visit()
        leave = functools.partial(_leave, block, visit)
        visit.watch = weakref.ref(leave, visit.end)
        block._expected[_thread()] = visit
        return leave


class Block(Generic[T]):
    """A context manager that can be entered any number of times, and left in any order.

    `start(undo)` makes the changes. Before each, it appends to `undo` a function that takes that
    change back, and that does no harm if it is called early or twice.
    """

    __slots__ = ("_expected", "_start", "_unpaired")
    __exit__ = _Exit()

    def __init__(self, start: Callable[[Undo], T]) -> None:
        self._start = start
        self._expected: dict[int, _Visit] = {}  # by thread: its `__exit__` has just been looked up
        self._unpaired: list[tuple[int, _Visit]] = []  # entered by a call, not by `with`

    def __enter__(self) -> T:
        visit = self._expected.pop(_thread(), None)
        if visit is None or visit.watch is None:
            visit = _Visit()
            self._unpaired.append((_thread(), visit))
        try:
            return self._start(visit.undo)
        except BaseException:
            self._unpaired[:] = [each for each in self._unpaired if each[1] is not visit]
            visit.end()
            raise

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return type(self), (self._start,)


def _leave(block: Block[Any], visit: _Visit, *_: object) -> None:
    if block._expected and block._expected.get(_thread()) is visit:
        del block._expected[_thread()]  # looked up only now, to be called by hand
        _leave_unpaired(block)
    visit.end()


def _leave_unpaired(block: Block[Any], *_: object) -> None:
    own = [each for each in block._unpaired if each[0] == _thread()]
    for each in (own or block._unpaired)[-1:]:
        each[1].end()
        block._unpaired.remove(each)


def enter(block: AbstractContextManager[Any], undo: Undo) -> None:
    """Enter any context manager as a part of another block."""
    if isinstance(block, Block):
        block._start(undo)
    else:
        stack = ExitStack()
        undo.append(stack.close)
        stack.enter_context(block)


def together(*parts: AbstractContextManager[Any]) -> Block[None]:
    """One block that enters these context managers in order."""

    def start(undo: Undo) -> None:
        for part in parts:
            enter(part, undo)

    return Block(start)


def shared_lock() -> "threading.RLock":
    """A lock for a module's state. A forked child finds it free, whichever thread held it."""
    lock = threading.RLock()
    if os.name == "posix":
        os.register_at_fork(after_in_child=lock._at_fork_reinit)  # type: ignore[attr-defined]
    return lock


def holding(lock: "threading.RLock") -> Callable[[Callable[P, T]], Callable[P, T]]:
    """A decorator that runs a function under the lock."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @functools.wraps(function)
        def locked(*args: P.args, **kwargs: P.kwargs) -> T:
            # On one line, or a debugger's interrupt could fall between the body and the release.
            with lock: return function(*args, **kwargs)  # noqa: E701  # fmt: skip

        return locked

    return decorate
