"""Functions without source, or whose file has changed since it was imported.

Their own bytecode runs unfollowed. Where it is safe, it runs over copies of its globals and its
closure, in which each function is replaced by a wrapper that follows it.
"""

import collections
import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import CellType, CodeType, ModuleType
from typing import NamedTuple

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import boundary, refusals, source
from gradbridge.autodiff._transforms.differentiable.closures import fill
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import read_all
from gradbridge.autodiff._writes.buffers import read

Follow = Callable[[Function], Function]

# The instructions that pass values on without looking at them.
_PASSING_ON = (
    *("RESUME", "COPY_FREE_VARS", "LOAD_FAST", "LOAD_CONST", "PUSH_NULL", "KW_NAMES", "PRECALL"),
    *("BUILD_", "DICT_MERGE", "LIST_", "CALL_INTRINSIC", "RETURN_VALUE", "LOAD_SMALL_INT", "NOP"),
)
_OUTER_NAMES = "LOAD_GLOBAL", "LOAD_DEREF"


def call_following(follow: Follow, function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Call a function that cannot be rewritten, and `follow` the functions that it names."""
    facts, runnable = _facts_of(code := function.__code__), function
    known = collections.ChainMap(function.__globals__, function.__builtins__)
    named = {name: known[name] for name in facts.names if name in known}

    def call(callee: Function, args: tuple[Value, ...], kwargs: dict[str, Value]) -> Value:
        if facts.only_forwards:
            return follow(callee)(*args, **kwargs)
        result = read_all(follow(callee)(*args, **kwargs))
        # The callee may have made a buffer of an array that the function goes on to read.
        boundary.check_no_buffer(
            function, [result, named, dict(sys._getframe(2).f_locals)], trusted=True
        )
        return result

    def substitute(value: Value, is_only_called: bool = False) -> Value:
        """What the function finds in the place of a global or of a variable of its closure."""
        is_function = callable(value) and not isinstance(value, type) and hasattr(value, "__name__")
        is_followed = (is_function or is_only_called) and follow(value) is not value
        return (
            _FollowedGlobal(value, substitute, call)
            if is_followed or type(value) is ModuleType
            else read(value)
        )

    if facts.allows_copies:
        fill(cells := tuple(CellType() for _ in code.co_freevars), function, substitute)
        named = {name: substitute(each, name in facts.callees) for name, each in named.items()}
        namespace = {"__name__": function.__module__, "__builtins__": function.__builtins__}
        runnable = source.copy_of(function, code, cells, namespace | named)
    if facts.only_forwards:
        return runnable(*args, **kwargs)
    args, kwargs = read_all((args, kwargs))
    held = [runnable.__closure__, runnable.__defaults__, runnable.__kwdefaults__]
    try:
        boundary.check_no_buffer(function, [args, kwargs, named, held])
        return runnable(*args, **kwargs)
    except Exception as error:
        if (refusal := refusals.refusal_in(error)) is None or "rules={" in str(refusal):
            raise
        why = "whose source is missing or has changed, and which needs plain numbers"
        raise refusals.cannot_follow(function, why, "Import it from a file. ") from error


class _BytecodeFacts(NamedTuple):
    """What the bytecode of a function shows."""

    names: frozenset[str]  # the globals and builtins that it reads
    callees: frozenset[str]  # the globals that it does nothing with but call
    allows_copies: bool  # it assigns no outer variable, and asks for no object's identity
    only_forwards: bool  # it is `return callee(...)`, with its own arguments in the brackets


@functools.lru_cache(maxsize=256)
def _facts_of(code: CodeType) -> _BytecodeFacts:
    every = [x for each in source.nested(code) for x in dis.get_instructions(each)]
    needs_originals = any(
        x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL")
        or (x.opname == "STORE_DEREF" and x.argval in code.co_freevars)
        or (x.opname == "IS_OP" and before.opname != "LOAD_CONST")
        or (x.opname == "LOAD_GLOBAL" and x.argval in ("globals", "eval", "exec"))
        for before, x in itertools.pairwise(every)
    )
    # The low bit of this instruction's argument says that a call will follow.
    uses = [
        (x.argval, bool(x.arg) and x.arg % 2 == 1 and not after.opname.endswith(("ATTR", "METHOD")))  # type: ignore[operator]
        for x, after in itertools.pairwise(every)
        if x.opname == "LOAD_GLOBAL"
    ]
    names = frozenset(name for name, _ in uses)
    loads = [x.opname for x in every if x.opname.startswith("LOAD_")]
    others = [x.opname for x in every if not x.opname.startswith(_PASSING_ON + _OUTER_NAMES)]
    is_one_call = len(others) == 1 and others[0].startswith("CALL") and loads[0] in _OUTER_NAMES
    callees = names - {name for name, is_called in uses if not is_called}
    return _BytecodeFacts(names, callees, not needs_originals, is_one_call and not needs_originals)


class _FollowedGlobal:
    """Stands for a function or a module in the globals or the closure of one without source."""

    __slots__ = ("__call", "__substitute", "__value")

    def __init__(self, value: object, substitute: Function, call: Function) -> None:
        self.__value, self.__substitute, self.__call = value, substitute, call

    def __getattr__(self, name: str) -> Value:
        return self.__substitute(getattr(self.__value, name))

    def __call__(self, *args: object, **kwargs: object) -> Value:
        originals = [each.__value if type(each) is _FollowedGlobal else each for each in args]
        return self.__call(self.__value, originals, kwargs)
