"""Checks of a library's own autograd at the boundary, against closed forms.

They use only sums and products, so that one function serves every library. The docstring of each
function in `CHECKS` is a part of the failure message of `check_adapter`.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gradbridge as gb
from gradbridge._wrap.dispatch import guest_of
from gradbridge.adapters import GuestAdapter
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.hosts import AutogradAdapter
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand

X = np.array([1.0, 2.0], "float32")
WEIGHTS = np.array([3.0, -0.5], "float32")


class Arithmetic(NamedTuple):
    """Adds and multiplies: one library's arrays by its own functions, and all else by operators."""

    library: str = ""
    own_add: Callable[[Array, Array], Array] = operator.add
    own_multiply: Callable[[Array, Array], Array] = operator.mul

    def add(self, x: Tensor | Array, y: Tensor | Array) -> Result:
        return self.own_add(x, y) if self._is_own(x) else x + y

    def times(self, x: Tensor | Array, *others: Operand) -> Result:
        for each in others:
            x = self.own_multiply(x, each) if self._is_own(x) else x * each
        return x

    def _is_own(self, x: Operand) -> bool:
        return (owner := registry.adapter_of(x)) is not None and owner.name == self.library


OPERATORS = Arithmetic()


def own_autograd(backend: gb.Backend) -> Guest | None:
    """The library's own autograd, or None if only the tape differentiates its arrays.

    An adapter without one may have replaced a built-in adapter that has one, which is then used.
    """
    adapter = registry.named(backend.library)
    if not isinstance(adapter, AutogradAdapter):
        adapter = registry.replaced(gb.convert(X, backend)) or adapter
    return adapter.guest() if isinstance(adapter, AutogradAdapter) else None


def gradient(host: gb.Backend, fn: Callable[[Operand], Operand], order: int = 1) -> np.ndarray:
    """An elementwise function's derivative at `X`, times `WEIGHTS`, as the host itself takes it."""
    x, weights, ones = gb.convert((X, WEIGHTS, np.ones_like(X)), host)
    own = own_autograd(host)

    def derivative(fn: Callable[[Operand], Operand], seed: Array) -> Callable[[Result], Result]:
        if own is None:
            return lambda x: gb.vjp(fn, x)[1](seed)[0]
        return lambda x: own.fit(own.vjp(lambda x: [fn(x)], [x], [0])[1]([seed])[0], x)

    for _ in range(order - 1):
        fn = derivative(fn, ones)
    return gb.convert(derivative(fn, weights)(x), "numpy")


def expect(found: Array, expected: np.ndarray, what: str) -> None:
    found = gb.convert(found, "numpy")
    if found.shape != expected.shape or not np.allclose(found, expected):
        raise AssertionError(f"{what} is {found.tolist()}, and should be {expected.tolist()}")


def wrapped_call(
    host: gb.Backend, guest: gb.Backend, order: int = 1, ops: Arithmetic = OPERATORS
) -> None:
    """The host differentiates `x**3 + x`, whose cube the guest computes. Raises if it is wrong."""
    cube = gb.wrap(lambda x: ops.times(x, x, x), guest)
    exact = 3 * X**2 + 1 if order == 1 else 6 * X
    found = gradient(host, lambda x: ops.add(cube(x), x), order)
    expect(found, exact * WEIGHTS, f"derivative {order} of {guest.library} in {host.library}")


def can_host(backend: gb.Backend) -> bool:
    """Whether a wrapped call joins whichever autograd `gradient` uses for the library."""
    adapter = registry.named(backend.library)
    hosts = isinstance(adapter, AutogradAdapter) and adapter.host() is not None
    return hosts or own_autograd(backend) is None


def has_higher_orders(backend: gb.Backend) -> bool:
    return getattr(registry.named(backend.library), "higher_order", True)


def as_guest(backend: gb.Backend, ops: Arithmetic) -> None:
    """a function of the library must give its gradient to every host:"""
    tape = gb.Backend("numpy")
    wrapped_call(tape, backend, 1, ops)
    several = gb.wrap(lambda x, y, n: (ops.times(x, y, y), ops.add(n, n), ops.times(x, x)), backend)
    labels = np.arange(2, dtype="int32")
    _, pullback = gb.vjp(lambda x: several(x, x, labels)[0], X)
    for _ in range(2):
        expect(pullback(WEIGHTS)[0], 3 * X**2 * WEIGHTS, "the gradient of one of three outputs")
    if has_higher_orders(backend):
        wrapped_call(tape, backend, 2, ops)
    if registry.named(backend.library).holds("complex64"):
        z, square = (X + 1j).astype("complex64"), gb.wrap(lambda z: ops.times(z, z), backend)
        expect(gb.vjp(square, z)[1](np.ones_like(z))[0], 2 * z.conj(), "the gradient of z * z")


def as_host(backend: gb.Backend, ops: Arithmetic) -> None:
    """its own autograd must get the gradient of a wrapped function, or an error:"""
    for order in (1, 2) if has_higher_orders(backend) else (1,):
        try:
            wrapped_call(backend, gb.Backend("numpy"), order, ops)
        except gb.BridgeError:
            if can_host(backend):
                raise


def refuses_to_drop(backend: gb.Backend, ops: Arithmetic) -> None:
    """an array that it is differentiating must not leave without its gradient:"""
    if own_autograd(backend) is None:
        return
    adapter = registry.named(backend.library)
    ways = {"convert": lambda x: gb.convert(x, "numpy")}
    if adapter.autograd is None:  # otherwise a bridge carries the gradient
        ways["a bridge"] = gb.AutodiffBridge(backend, "numpy").into_target

    def leaking(way: Callable[[Array], object], x: Array) -> Array:
        way(ops.times(x, x))
        return ops.times(x, x)

    for name, way in ways.items():
        with contextlib.suppress(gb.BridgeError):  # in forward, or in a pullback that runs it again
            gradient(backend, functools.partial(leaking, way))
            raise AssertionError(f"{name} lost the gradient. Subclass GuestAdapter, with traced")
    if isinstance(adapter, GuestAdapter):
        found = gradient(backend, lambda x: ops.times(adapter.detach(x), x))
        expect(found, X * WEIGHTS, "the gradient past a detached array")


def batches_and_casts(backend: gb.Backend, ops: Arithmetic) -> None:
    """it must differentiate snapshot, stack, unstack and move_natively:"""
    adapter = registry.named(backend.library)
    if isinstance(adapter, GuestAdapter):
        guest = guest_of(adapter)
        other = next(filter(adapter.holds, ("float64", "float16")), "float32")

        def square(x: Array) -> list[Array]:
            return [ops.times(guest.cast(guest.cast(guest.shield(x), other), "float32"), x)]

        rows, weights = gb.convert((np.stack([X, X + 1]), np.stack([WEIGHTS, WEIGHTS])), backend)
        _, pullback = guest.vjp(lambda x: guest.vmap(square, [x], [True]), [rows], [0])
        found = guest.fit(pullback([weights])[0], rows)
        expect(found, 2 * np.stack([X, X + 1]) * WEIGHTS, "the gradient of a batch")


CHECKS = (as_guest, as_host, refuses_to_drop, batches_and_casts)
