"""`wrap`: a function of one library, called with the arrays of any other."""

import dataclasses
import functools
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypedDict, Unpack, overload

from gradbridge._wrap import dispatch
from gradbridge._wrap.entry import EntryPoint
from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._calls.calls import WrappedFunction
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import Backend, as_backend
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.registry import compiler
from gradbridge.adapters._contract.types import DeviceLike, DTypeLike, Tree
from gradbridge.adapters._torch import compilable

P = ParamSpec("P")


class _Options(TypedDict, total=False):
    device: DeviceLike
    dtype: DTypeLike
    out_shapes: Tree
    scale_gradients: bool


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, Any], /) -> Callable[P, Tree]: ...


@overload
def wrap(
    fn: Callable[P, Any], written_in: Backend | str, **options: Unpack[_Options]
) -> Callable[P, Tree]: ...
@overload
def wrap(fn: Backend | str, /, **options: Unpack[_Options]) -> _Decorator: ...
@overload
def wrap(
    fn: None = None, *, written_in: Backend | str, **options: Unpack[_Options]
) -> _Decorator: ...
def wrap(
    fn: Any = None,
    written_in: Backend | str | None = None,
    *,
    device: DeviceLike = None,
    dtype: DTypeLike = None,
    out_shapes: Tree = None,
    scale_gradients: bool = False,
) -> Callable[..., Any]:
    """Make a function of one library a differentiable op of every library.

    The result takes trees of any one library's arrays, and returns that library's arrays, on their
    device and in their graph. As a decorator, write `@wrap("jax")` or `@wrap(written_in="jax")`.

    Args:
        fn: The function. It runs as written, and is jitted only if it already is.
        written_in: The library whose arrays `fn` takes. A NumPy or CuPy function gets Tensors.
        device: Where `fn` computes. By default that is where the arguments are, if it can be.
        dtype: The floating dtype in which `fn` computes. Its floating outputs then return to the
            promoted dtype of the floating arguments.
        out_shapes: For `jax.jit` and `torch.compile`, if stand-in values cannot show the outputs'
            shapes: a tree like the result, of shapes or of objects with `.shape` and `.dtype`, or
            a function from the arguments to such a tree.
        scale_gradients: Multiply the incoming gradient by a power of two that suits float16, and
            divide the outgoing ones by it. A float16 `fn` then needs no loss scaler.

    Example:
        >>> x = torch.zeros(2, requires_grad=True)
        >>> gb.wrap(jax.jit(jax.numpy.sin), "jax")(x).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """
    options = {"out_shapes": out_shapes, "scale_gradients": scale_gradients}
    if written_in is None and isinstance(fn, str | Backend):
        fn, written_in = None, fn
    if written_in is None:
        raise BridgeTypeError(
            "wrap cannot tell which library the function is written in. Say so, as in wrap(fn, "
            '"jax"), or as a decorator, @wrap("jax").'
        )
    backend = placed(written_in, device, dtype)
    if fn is None:
        return functools.partial(wrap, written_in=backend, **options)
    if not callable(fn):
        raise BridgeTypeError(
            f"wrap takes a function, but was given a {type(fn).__name__}. To move arrays, use "
            "gb.AutodiffBridge or gb.convert."
        )
    guest = registry.named(backend.library)
    function = WrappedFunction(
        fn, guest, backend.device, backend.dtype, out_shapes, scale_gradients
    )
    if (static := dispatch.guest_of(guest).static_arguments(fn)) is not None:
        function = dataclasses.replace(function, compiled=True, static=static)
    call = EntryPoint(function)
    key = compilable.register(call)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        if compiler.in_compiler():
            return compiler.trace(call, key, args, kwargs)
        return call(args, kwargs)

    # torch.compile limits the recompilations of each code object, so each function gets its own.
    own = types.FunctionType(wrapped.__code__.replace(), globals(), closure=wrapped.__closure__)
    return portable(registry.left_as_written(own), wrap, fn, backend, **options)


def placed(written_in: Backend | str, device: DeviceLike, dtype: DTypeLike) -> Backend:
    """Where a function computes."""
    backend = as_backend(written_in)
    backend = Backend(
        backend.library,
        device=backend.device if device is None else device,
        dtype=backend.dtype if dtype is None else dtype,
    )
    if backend.dtype is not None and backend.dtype not in dtypes.INEXACT:
        raise BridgeTypeError(
            f"A function that computes in {backend.dtype} has no gradient. Pass a floating dtype."
        )
    return backend
