"""Functions under `functools.cache` or `lru_cache`, whose stored results have no gradient."""

import functools
from types import FunctionType

from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import (
    boundary,
    keys,
)
from gradbridge.autodiff._transforms.differentiable.calls import (
    BY_OWNER,
    BY_TYPE,
    STAND_INS,
    callee,
    resolving_to,
)
from gradbridge.autodiff._transforms.differentiable.session import SESSION, BoundMethod, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    holds_tensor,
)
from gradbridge.autodiff._writes.buffers import CLAIMS

_CACHED = type(functools.cache(id))


def _cached(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """The user's cache keeps no Tensor. Calls that are given one have a cache of the session's."""
    if (session := SESSION.get()) is not None and holds_tensor((args, kwargs)):
        if function not in session.function_caches:
            session.function_caches[function] = functools.cache(callee(function.__wrapped__))
        return session.function_caches[function](*args, **kwargs)
    if keys.is_keyed_by_buffer((args, kwargs)):
        return callee(function.__wrapped__)(*args, **kwargs)
    misses = function.cache_info().misses
    result = function(*args, **kwargs)
    if CLAIMS and function.cache_info().misses != misses and _has_numbers(result):
        try:
            boundary.check_no_buffer(function, [function.__wrapped__, args, kwargs])
        except BridgeError:
            function.cache_clear()  # the result has no gradient
            return callee(function.__wrapped__)(*args, **kwargs)
    return result


def _has_numbers(result: object) -> bool:
    return not isinstance(result, int | str | type | FunctionType | None)


def _for_cache_method(method: BoundMethod) -> Function | None:
    if method.__name__ == "cache_clear" and (session := SESSION.get()) is not None:
        session.function_caches.pop(method.__self__, None)
    return method if method.__name__.startswith("cache_") else None


STAND_INS[_CACHED] = _CACHED
BY_TYPE[_CACHED] = resolving_to(_cached)
BY_OWNER[_CACHED] = _for_cache_method
