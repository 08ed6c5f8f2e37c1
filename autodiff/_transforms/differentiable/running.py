"""One call of a differentiable function, or of a callback that it has given to a library."""

import functools
from collections.abc import Iterator, Mapping
from contextvars import copy_context
from dataclasses import replace
from types import FunctionType

from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import (
    caches,
    carried,
    closures,
    refusals,
    stores,
    subclasses,
)
from gradbridge.autodiff._transforms.differentiable.calls import callee
from gradbridge.autodiff._transforms.differentiable.handover import hand_over
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Session, Value
from gradbridge.autodiff._transforms.differentiable.values import is_array, mark_as_number
from gradbridge.autodiff._writes.buffers import CLAIMS
from gradbridge.autodiff._writes.calls import run_inside
from gradbridge.autodiff._writes.scope import current_scope


def run(
    fn: Function,
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    rules: Mapping[Function, Function],
    outer: Session | None,
) -> Value:
    """`fn(*args, **kwargs)`, followed, with the rules and the buffers of `outer` too."""
    if outer is not None:
        rules = {**outer.rules, **rules} if rules else outer.rules
    if (scope := current_scope()) is None:
        return run_inside(lambda: _in_new_session(fn, args, kwargs, rules, outer, False), [])
    if outer is None or outer.scope is not scope or not outer.buffers.is_open:
        return copy_context().run(_in_new_session, fn, args, kwargs, rules, outer, True)
    token = SESSION.set(outer if rules is outer.rules else replace(outer, rules=rules))
    try:
        return callee(fn)(*args, **kwargs)
    finally:
        SESSION.reset(token)


def callback(function: Function) -> Function:
    """A wrapper that follows the function whenever a library calls it, even during backward.

    The wrapper's `frozen()` gives a copy whose closure keeps its present values, for a solver that
    will call it again after those variables have changed.
    """

    def bound(function: Function) -> Function:
        @functools.wraps(function)
        def following(*args: object, **kwargs: object) -> Value:
            return _without_buffers(run(function, args, kwargs, {}, outer))

        following.frozen = lambda: bound(closures.frozen(function, {}))  # type: ignore[attr-defined]
        return following

    outer = SESSION.get()
    return bound(function)


def _without_buffers(result: object) -> Value:
    return subclasses.as_tensors(result) if CLAIMS else result


def _in_new_session(
    fn: Function,
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    rules: Mapping[Function, Function],
    outer: Session | None,
    has_transform: bool,
) -> Value:
    """Call `fn` in a new session, and then settle what becomes of its buffers.

    The caller gives this a context of its own, so that no interrupt can leave the session set.
    """
    scope: Value = current_scope()
    session, given = Session(rules, scope, outer), [*args, *kwargs.values()]
    session.arguments.update((id(NUMPY.root(x)), None) for x in given if is_array(x))
    session.inputs += given
    for number in scope.numbers:
        mark_as_number(number)
    ended = [each for each in _sessions(outer) if not each.buffers.is_open]
    SESSION.set(session)
    try:
        for each in ended:  # this is a solver's callback, and backward is calling it again
            each.buffers.reopen()
        result = [callee(fn)(*args, **kwargs)]  # boxed, so that `hand_over` can free the old one
        if session.thread_errors:
            raise session.thread_errors[0]
        caches.check_matched()
        if session.buffers:
            hand_over(session, result, [_self_of(fn), *given], has_transform)
        elif CLAIMS:
            result[0] = _without_buffers(result[0])
        carried.check_result(session, result)
    except Exception as error:
        if isinstance(refusal := refusals.as_refusal(error), BridgeError):
            refusals.explain(refusal)
            if refusal is not error:
                raise refusal from None
        raise
    finally:
        session.buffers.is_open = False
        for each in ended:
            each.buffers.is_open = False
        for each in (session, *ended):
            each.buffers.withdraw()
        _restore(session)
        session.inputs.clear()
        stores.give_to_transform(session.stores, scope)
    return carried.watch_outliving(session, result[0]) if scope.is_guest else result[0]


def _sessions(session: Session | None) -> Iterator[Session]:
    while session is not None:
        yield session
        session = session.outer


def _restore(session: Session) -> None:
    """Reset each buffer that was an argument. Give the others the values of the plain call."""
    for key, buffer in list(session.buffers.items()):
        if (initial := session.arguments.get(key)) is None:
            buffer.refresh()
        elif (root := buffer.root()) is not None:
            if buffer.storage is None:
                buffer.move_to(NUMPY)
            root[...] = initial


def _self_of(fn: Function) -> Value:
    """The object that a method or a callable instance keeps its state in, or else None."""
    if isinstance(fn, functools.partial):
        return _self_of(fn.func)
    return None if type(fn) is FunctionType else getattr(fn, "__self__", fn)
