"""The conformance suite, for the author of an adapter. It needs no test framework.

The docstring of each check, here and in `_role_checks`, is a part of its failure message.
"""

import functools
import gc
import operator
from collections.abc import Callable, Iterator

import numpy as np

import gradbridge as gb
from gradbridge import _role_checks, _round_trips
from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand

__all__ = ["check_adapter"]

_Operation = Callable[[Array, Array], Array]


def check_adapter(
    name: str, *, add: _Operation = operator.add, multiply: _Operation = operator.mul
) -> None:
    """Check a registered adapter on each of its devices, its guest and host roles included.

    Args:
        name: The adapter's name.
        add: The library's differentiable sum of two arrays of one shape, if `+` is not that.
        multiply: Its elementwise product, likewise.

    Raises:
        AssertionError: It lists every check that failed.

    Example:
        >>> from gradbridge.testing import check_adapter
        >>> check_adapter("numpy")
    """
    failures, ops = [], _role_checks.Arithmetic(name, add, multiply)
    for device in registry.named(name).devices():
        backend = gb.Backend(name, device=device)
        checks = [functools.partial(each, backend) for each in _CHECKS]
        checks += [functools.partial(each, backend, ops) for each in _role_checks.CHECKS]
        for check in checks:
            try:
                check()
            except Exception as error:  # the author wants every failure, whatever its type
                failures.append(f"On {device}, {check.func.__doc__} {error!r}")
    if failures:
        raise AssertionError("\n".join([f"The adapter {name} does not conform.", *failures]))


_CHECKS: list[Callable[[gb.Backend], None]] = []


def _check(function: Callable[[gb.Backend], None]) -> Callable[[gb.Backend], None]:
    _CHECKS.append(function)
    return function


def _require(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def _require_equal(array: Operand, expected: np.ndarray, what: str) -> None:
    found = gb.convert(array, "numpy")
    equal = found.shape == expected.shape and np.array_equal(found, expected)
    _require(equal, f"{what}: {found!r} should be {expected!r}")


@_check
def _identity(backend: gb.Backend) -> None:
    """it must know its own arrays, dtypes and devices, and no others:"""
    adapter = registry.named(backend.library)
    array = gb.convert(np.ones(3, "float32"), backend)
    _require(registry.adapter_of(array) is adapter, "another adapter claims its array")
    others = [None, 1.0, "text", [1.0], *([] if adapter is registry.NUMPY else [np.ones(1)])]
    _require(not any(map(adapter.owns, others)), "it claims an object that is not its array")
    _require(adapter.device_of(array) == backend.device, "the array is on another device")
    _require(adapter.dtype_of(array) == "float32", "it misnames float32")
    _require(adapter.dtype_name("text") is adapter.device_name("text") is None, "it names a string")


@_check
def _dtypes_survive(backend: gb.Backend) -> None:
    """every dtype that it has must cross unchanged:"""
    adapter = registry.named(backend.library)
    for dtype in filter(adapter.holds, dtypes.KIND):
        if dtypes.numpy_dtype(dtype) is not None:
            host = np.ones((2, 3), dtypes.numpy_dtype(dtype))
            array = gb.convert(host, backend)
            _require(
                adapter.dtype_of(array) == dtype, f"{dtype} arrives as {adapter.dtype_of(array)}"
            )
            _require_equal(array, host, dtype)


def _layouts() -> Iterator[tuple[str, np.ndarray]]:
    grid = np.arange(12, dtype="float32").reshape(3, 4)
    yield from {"0-d": grid[1, 1, ...], "empty": grid[:0], "transposed": grid.T}.items()
    yield from {"stepped": grid[::2, ::2], "reversed": grid[::-1, ::-1]}.items()
    yield "broadcast", np.broadcast_to(grid[0], (3, 4))
    yield "big-endian", grid.astype(">f4")


@_check
def _layouts_survive(backend: gb.Backend) -> None:
    """every memory layout must keep its values:"""
    for layout, host in _layouts():
        array = gb.convert(host, backend)
        _require_equal(array, host, layout)
        shape = tuple(registry.named(backend.library).shape_of(array))
        _require(shape == host.shape, f"{layout}: shape_of gives {shape} for {host.shape}")
    array = gb.convert(np.arange(6, dtype="float32"), backend)
    if hasattr(type(array), "__getitem__"):
        _require_equal(array[1::2], np.arange(1, 6, 2), "its own stepped view")


@_check
def _copies_are_independent(backend: gb.Backend) -> None:
    """a copy must be independent, and a shared array must outlive its source:"""
    adapter = registry.named(backend.library)
    host = np.arange(4096, dtype="float32")
    copy, shared = gb.convert(host, backend, copy=True), gb.convert(host + 0, backend)
    clone = adapter.clone(gb.convert(host, backend))
    host[:] = -1
    gc.collect()
    for what, array in {"copy=True": copy, "clone": clone, "a dead source": shared}.items():
        _require_equal(array, np.arange(4096), what)


@_check
def _casts_round(backend: gb.Backend) -> None:
    """a cast must give the dtype that was asked for:"""
    array = gb.convert(gb.convert(np.array([1, 2], "int32"), backend), backend, dtype="float32")
    found = gb.convert(array, "numpy").dtype
    _require(found == "float32", f"it gave {found}")
    _require_equal(array, np.array([1.0, 2.0]), "int32 to float32")


@_check
def _routes_are_right(backend: gb.Backend) -> None:
    """gradients must come back from every other backend, and go back to it:"""
    for other in _round_trips.available()[0]:
        _round_trips.round_trip(backend, other)
        _round_trips.round_trip(other, backend)


@_check
def _the_tape_works(backend: gb.Backend) -> None:
    """the tape must give NumPy's gradient on it, under both strategies:"""

    def loss(x: Tensor | Array, w: Tensor | Array) -> Result:
        hidden = gb.xp.tanh(x @ w + w[0, :]) * 2.0
        return gb.xp.mean(hidden * hidden) + gb.xp.sum(gb.xp.exp(gb.xp.reshape(x, (-1,))[1:]))

    args = np.linspace(-1, 1, 12, dtype="float32").reshape(2, 2, 3)
    x, w = args[0], args[1].T
    expected = gb.grad(loss, (0, 1))(x, w)
    for strategy in ("none", "balanced"):
        with gb.checkpointing(strategy):
            found = gb.grad(loss, (0, 1))(*gb.convert((x, w), backend))
        np.testing.assert_allclose(gb.convert(found[0], "numpy"), expected[0], rtol=1e-2)
        np.testing.assert_allclose(gb.convert(found[1], "numpy"), expected[1], rtol=1e-2)
