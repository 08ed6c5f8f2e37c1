"""Calling code that cannot be followed, without losing a gradient in it.

A Tensor raises before it becomes plain numbers. A buffer cannot, since it is a plain array with the
true values. So unfollowed code gets a Tensor for each buffer among its arguments, and is refused if
it could reach a buffer in any other way.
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
    holds_tracked,
    is_array,
    leaves_of,
    read_all,
    referent,
    values_of,
)
from gradbridge.autodiff._writes.buffers import CLAIMS, Buffer, buffer_of

# NumPy's iterators hide their arrays from the garbage collector, but have them in an attribute.
_ARRAYS_OF = {np.flatiter: "base", np.nditer: "operands", np.broadcast: "iters"}
_LOWEST_ADDRESS = 1 << 20  # no array lies below this, so a smaller int is no pointer
_WITHOUT_PARTS = (Tensor, type, ModuleType, CodeType, FrameType, np.generic, np.dtype)


def call_unfollowed(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Call compiled code, or a library's that is not rewritten."""
    args, kwargs = read_all((args, kwargs))
    check_no_buffer(function, [function, args, kwargs])
    if packages.is_user_module(packages.module_of(function)):
        _note_shared([*args, *kwargs.values()])
    try:
        return function(*args, **kwargs)
    except Exception as error:
        if not holds_tensor((args, kwargs)):
            raise
        failure = error
    return _retry_on_values(function, args, kwargs, failure)


def _retry_on_values(
    function: Function, args: tuple[Value, ...], kwargs: dict[str, Value], failure: Exception
) -> Value:
    """Repeat with plain values a call that has failed on Tensors, if no gradient can be lost.

    That holds if nothing is tracked, or if the call gives only integers and stores nothing.
    """
    tracked = holds_tracked((args, kwargs))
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


def _is_discrete(result: object) -> bool:
    if isinstance(result, np.ndarray | np.generic):
        return result.dtype.kind in "biu"
    return isinstance(result, int)


def call_pure(function: Function, /, *args: object, **kwargs: object) -> Value:
    """Call code without side effects. Only a floating result could have lost a gradient."""
    result = function(*args, **kwargs)
    holds_objects = is_array(result) and result.dtype.kind not in "fc"
    if (
        CLAIMS
        and not holds_objects
        and isinstance(result, float | complex | np.ndarray | np.inexact)
    ):
        check_no_buffer(function, [args, kwargs])
    return result


def check_no_buffer(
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
        elif not issubclass(kind, _WITHOUT_PARTS) and not _holds_no_buffer(value):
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


def _holds_no_buffer(value: object) -> bool:
    """Whether this is gradbridge's object or another library's array, which hold no buffer."""
    is_ours = packages.treatment(type(value).__module__) is packages.Treatment.GRADBRIDGE
    return is_ours or (not is_array(value) and registry.adapter_of(value) is not None)


def _has_own_code(value: object) -> bool:
    """Whether this is a function or an object whose code could read a global array."""
    module = value.__module__ if type(value) is FunctionType else type(value).__module__
    is_compiled_function = callable(value) and hasattr(type(value), "__get__")
    if isinstance(value, type) or (is_compiled_function and type(value) is not FunctionType):
        return False
    # pandas keeps its arrays only in its objects, where `_parts` finds them.
    return packages.is_user_module(module) and not str(module).startswith("pandas.")


def _shared_buffer() -> tuple[int, ...] | None:
    """The shape of a buffer that existed before the call, or that other code has been given."""
    session = SESSION.get()
    while session is not None:
        for key, buffer in list(session.buffers.items()):
            is_tensor_memory = buffer.storage is not None and not buffer.is_stale
            if key not in session.private and not is_tensor_memory:
                return buffer.memory.ghost.shape
        session = session.outer
    return None


def _note_shared(arguments: list[Value]) -> None:
    """Note that unfollowed code may keep a reference to these arrays."""
    if (session := SESSION.get()) is not None:
        for array in filter(is_array, leaves_of(arguments)):
            session.private.discard(id(registry.NUMPY.root(array)))
