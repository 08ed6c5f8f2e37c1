"""Calling code that cannot be followed, without losing a gradient in it.

Tensors defend themselves: they raise before they become plain numbers. A buffer cannot, since it is
a plain array with the true values. So such code gets a Tensor for each buffer among its arguments,
and is refused if it could get at one in any other way.
"""

import ctypes
import gc
import weakref
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType

import numpy as np

from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.portable import Portable
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor
from gradbridge.autodiff._transforms.differentiable import packages, refusals
from gradbridge.autodiff._transforms.differentiable.session import SESSION, Value
from gradbridge.autodiff._transforms.differentiable.values import (
    ATOMS,
    holds_tensor,
    is_array,
    is_tracked,
    leaves_of,
    read_all,
    referent,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, Buffer, buffer_of

_ARRAYS_OF = {np.flatiter: "base", np.nditer: "operands", np.broadcast: "iters"}
_LOWEST_ADDRESS = 1 << 20  # no array lies below this, so a smaller int is no pointer
_WITHOUT_PARTS = (Tensor, type, ModuleType, CodeType, FrameType, np.generic, np.dtype)


def unfollowed(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """Call compiled code, or a library's that is not rewritten."""
    args, kwargs = read_all((args, kwargs))
    check(function, [function, args, kwargs])
    if packages.is_users(packages.module_of(function)):
        _give_away([*args, *kwargs.values()])
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if not holds_tensor((args, kwargs)):
            raise
        failure = error
    return _on_values(function, args, kwargs, failure)


def _on_values(function: Function, args: Value, kwargs: Value, failure: Exception) -> Value:
    """Code that has turned Tensors down may take their values, if it makes no number of them."""
    tracked = is_tracked((args, kwargs))
    if isinstance(failure, BridgeError) and not refusals.refusal_in(failure):
        raise failure
    if not tracked or not any(map(_could_keep_numbers, leaves_of((function, args, kwargs)))):
        result = function(*values_of(args), **values_of(kwargs))  # or the plain call's own error
        if not tracked or all(map(_is_discrete, leaves_of(result))):
            return result
    elif isinstance(failure, LookupError | ArithmeticError | StopIteration | OSError):
        raise failure  # no Tensor causes one of these
    raise refusals.cannot_follow(function, "which does not take tracked values") from failure


def _could_keep_numbers(value: Value) -> bool:
    """Whether a call could leave results in this argument."""
    if is_array(value):
        return value.dtype.kind not in "biu"
    if callable(value):
        return not isinstance(getattr(value, "__self__", None), ModuleType | None)
    return type(value) not in ATOMS and type(value) is not Tensor


def _is_discrete(result: Value) -> bool:
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind in "biu"
    return isinstance(result, int)


def pure(function: Function, /, *args: Value, **kwargs: Value) -> Value:
    """Call code that only returns a result. No gradient is lost if that holds no new numbers."""
    result = function(*args, **kwargs)
    holds_objects = is_array(result) and result.dtype.kind not in "fc"
    if (
        CLAIMS
        and not holds_objects
        and isinstance(result, float | complex | np.ndarray | np.inexact)
    ):
        check(function, [args, kwargs])
    return result


def check(
    function: Function, given: Iterable[Value], *, trusted: bool = False, remedy: str = ""
) -> None:
    """Raise if `function` could read or write a buffer through what it is given.

    This costs nothing unless a buffer exists, and then as much as the objects that are given.

    Args:
        trusted: The code is known to use only what it is given.
        remedy: What the error advises, in the place of the usual advice.
    """
    if not CLAIMS or not MODES.get().grad:
        return
    for value in _parts(given):
        buffer = buffer_of(value) if is_array(value) else _buffer_at(value)
        if buffer is not None and buffer.memory.node is not None:
            shape = value.shape if is_array(value) else buffer.memory.ghost.shape
            raise refusals.cannot_follow(
                function,
                f"and it could use a plain array of shape {shape} that holds tracked values",
                remedy
                or "Pass it that array as an argument, or build its object after the writes. ",
            )
        # A method may read a global array, and a compiled object may hide its reference to one.
        if not trusted and _has_own_code(value) and (shared := _shared_buffer()) is not None:
            raise refusals.cannot_follow(
                function,
                f"and the {type(value).__name__} that it is given could use an array of shape "
                f"{shared}, which holds tracked values and is known to other code",
                remedy or "Make that array inside the differentiable function. ",
            )


def _parts(given: Iterable[Value]) -> Iterator[Value]:
    """The objects, and all that they hold. Classes, modules and globals are not entered."""
    pending, seen = list(given), {}
    while pending:
        if (kind := type(value := pending.pop())) is int and value >= _LOWEST_ADDRESS:
            yield value
        if kind in ATOMS or id(value) in seen:
            continue
        seen[id(value)] = value
        yield value
        if kind is FunctionType:
            pending += [value.__closure__, value.__defaults__, value.__kwdefaults__]
        elif is_array(value) and value.dtype.kind == "O":
            pending += np.ndarray.view(value, np.ndarray).ravel().tolist()
        elif kind in _ARRAYS_OF:
            pending.append(getattr(value, _ARRAYS_OF[kind], None))
        elif kind in weakref.ProxyTypes or kind is weakref.ref:
            pending.append(value() if kind is weakref.ref else referent(value))
        elif kind is Portable:
            pending.append(value._recipe)
        elif not issubclass(kind, _WITHOUT_PARTS) and not _is_closed(value):
            pending += gc.get_referents(value)


def _buffer_at(value: Value) -> Buffer | None:
    """The buffer that a raw address points into, whether it is an int or an object of ctypes."""
    if issubclass(kind := type(value), (ctypes._Pointer, ctypes.c_void_p)):
        address = ctypes.cast(value, ctypes.c_void_p).value or 0
    elif issubclass(kind, (ctypes.Array, ctypes._SimpleCData)):
        address = ctypes.addressof(value)
    elif kind is int:
        address = value
    else:
        return None
    for claim in list(CLAIMS.values()):
        root = claim.root() if isinstance(claim, Buffer) else None
        if root is not None and 0 <= address - registry.NUMPY.address(root) < root.nbytes:
            return claim.buffer()
    return None


def _is_closed(value: Value) -> bool:
    """Our own objects, and other libraries' arrays, hold no array of the user's."""
    ours = packages.treatment(type(value).__module__) is packages.Treatment.OURS
    return ours or (not is_array(value) and registry.adapter_of(value) is not None)


def _has_own_code(value: Value) -> bool:
    module = value.__module__ if type(value) is FunctionType else type(value).__module__
    is_compiled_function = callable(value) and hasattr(type(value), "__get__")
    if isinstance(value, type) or (is_compiled_function and type(value) is not FunctionType):
        return False
    return packages.is_users(module) and not str(module).startswith("pandas.")  # it hides no array


def _shared_buffer() -> tuple[int, ...] | None:
    """The shape of a buffer that existed before the call, or that other code has been given."""
    session = SESSION.get()
    while session is not None:
        for key, buffer in list(session.buffers.items()):
            is_a_tensors = buffer.storage is not None and not buffer.is_stale
            if key not in session.private and not is_a_tensors:
                return buffer.memory.ghost.shape
        session = session.outer
    return None


def _give_away(arguments: list[Value]) -> None:
    if (session := SESSION.get()) is not None:
        for array in filter(is_array, leaves_of(arguments)):
            session.private.discard(id(registry.NUMPY.root(array)))
