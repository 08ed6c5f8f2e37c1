"""Running rewritten code: its scope of writes, and what becomes of its buffers when it returns."""

import functools
import gc
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import FunctionType

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import carried, reach
from gradbridge.autodiff._transforms.differentiable.arguments import arrays_in, call_with
from gradbridge.autodiff._transforms.differentiable.buffers import (
    SESSION,
    BufferTable,
    Session,
    Value,
    is_marked,
    unfollowed_use,
)
from gradbridge.autodiff._transforms.differentiable.callers import used_later
from gradbridge.autodiff._transforms.differentiable.values import as_number, read_all
from gradbridge.autodiff._writes.calls import run_inside
from gradbridge.autodiff._writes.scope import current_scope


def run(
    follow: Callable[[Function], Function],
    fn: Function,
    args: tuple[Value, ...],
    kwargs: dict[str, Value],
    rules: Mapping[Function, Function],
    outer: Session | None,
) -> Value:
    """`follow(fn)(*args, **kwargs)`, with the rules and the buffers of `outer` too."""
    scope, arrays = current_scope(), arrays_in((args, kwargs))
    tensors = [each for each in arrays if type(each) is Tensor]
    if outer is not None:
        rules = {**outer.rules, **rules} if rules else outer.rules

    def call(session: Session, *writable: Tensor) -> Value:
        token = SESSION.set(session)
        try:
            own = dict(zip(map(id, tensors), writable, strict=True))
            return read_all(call_with(follow(fn), args, kwargs, own))
        finally:
            SESSION.reset(token)

    def call_in_new_session(*writable: Tensor) -> Value:
        raw = {id(NUMPY.root(each)) for each in arrays if type(each) is not Tensor}
        session = Session(rules, current_scope(), raw, BufferTable(outer.buffers if outer else {}))
        for number in scope.numbers if scope else ():
            as_number(number)
        token, is_guest = SESSION.set(session), scope is not None and scope.is_guest
        try:
            if is_guest:
                carried.guard((fn, args, kwargs), tensors)
            result = [call(session, *writable)]
            if session.failures:
                raise session.failures[0]
            if session.buffers.was_used:
                for buffer in session.buffers.own():
                    buffer.let_go()
                reach.replace_buffers(reach.references([result], code=False))
                _refuse_marked(result)
                _hand_over(session, [_self_of(fn), *args, *kwargs.values()], scope is not None)
            return result[0]
        except BridgeTypeError as error:
            _note_if_decorated(error)
            raise
        finally:
            SESSION.reset(token)
            for buffer in session.buffers.own():
                buffer.release()
                if is_guest:
                    carried.note(buffer)

    if scope is None:
        return run_inside(lambda: call_in_new_session(*tensors), [])
    if outer is not None and outer.scope is scope:
        return call(replace(outer, rules=rules), *tensors)
    if outer is None:
        given = (fn, *args, *kwargs.values())
        scope.holders.update({id(x): x for x in given if not isinstance(x, Tensor | np.ndarray)})
    return call_in_new_session(*tensors)


def _note_if_decorated(error: BridgeTypeError) -> None:
    """The tape's usual remedy is the decorator, which is there already."""
    if "with gb.differentiable" in str(error) and not hasattr(error, "__notes__"):
        error.add_note(
            "This code ran under gb.differentiable already, which does not follow that call. Give "
            "the function that makes it a derivative with rules=."
        )


def _self_of(fn: Function) -> Value:
    if isinstance(fn, functools.partial):
        return _self_of(fn.func), fn.args, fn.keywords
    return None if type(fn) is FunctionType else getattr(fn, "__self__", fn)


def _refuse_marked(result: list[Value]) -> None:
    for value in [result[0], *(each for each, _ in reach.references([result], code=False))]:
        data = value._data if type(value) is Tensor else value
        if isinstance(data, float | np.ndarray | np.generic) and is_marked(data):
            raise unfollowed_use("The result was computed from a plain array")


def _hand_over(session: Session, objects: list[Value], inside: bool) -> None:
    """Leave Tensors in the objects that the function worked on, if the caller may read them."""

    def at_risk() -> list[tuple[int, ...]]:
        roots = [root for each in session.buffers.own() if (root := each.root()) is not None]
        if not inside:  # and then writes to arguments are not passed on
            return [root.shape for root in roots if id(root) not in session.arguments]
        near, far = used_later() if roots else (set(), set())
        used = near | (far - session.arguments)  # a transform passes on no write to an argument
        return [root.shape for root in roots if id(root) in used]

    if not at_risk():
        return
    done = reach.replace_buffers(reach.references(objects, code=False))
    if not inside:
        done.clear()  # which would keep the arrays alive
        if at_risk():
            gc.collect()
    if shapes := at_risk():
        for put, old, _ in done:
            put(old)
        raise BridgeRuntimeError(
            f"Tracked values were written to a plain array of shape {shapes[0]} that outlives this "
            "call of a differentiable function, so its caller could read them without their "
            "gradient. Put gb.differentiable on the function that gb.grad or gb.wrap calls, or "
            "make the array inside and return it. A function under gb.checkpoint must return it."
        )
