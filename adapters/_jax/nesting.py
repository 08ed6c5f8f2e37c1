"""JAX code that runs inside a wrapped function, which itself runs inside a compiled JAX program.

XLA runs a device's programs in turn, on a fixed number of threads. A program that starts in a
callback would wait for the program that called back, which is waiting for it. So inside a callback,
JAX computes on a *spare* CPU device: that of another client, with its own queue and threads. There
is one spare for each level of nesting.
"""

from collections.abc import Callable

import jax

from gradbridge.adapters._contract.blocks import shared_lock
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import NativeDevice
from gradbridge.adapters._jax import private

SPARES: list[NativeDevice] = []
_lock = shared_lock()


def current() -> NativeDevice | None:
    """The spare device, if this thread is inside a callback."""
    if not SPARES:
        return None
    device = jax.config.jax_default_device
    return device if device in SPARES else None


def spare_device() -> NativeDevice:
    """The device for the callbacks of a program that this thread compiles."""
    level = 0 if (device := current()) is None else SPARES.index(device) + 1
    with _lock:
        if level == len(SPARES):
            SPARES.append(private.new_cpu_device())
    return SPARES[level]


def refuse(device: str) -> BridgeRuntimeError:
    """The error for nested JAX code on a device that has no spare, where it could deadlock."""
    return BridgeRuntimeError(
        f"A wrapped function that runs inside a compiled JAX program uses JAX on {device}, where "
        "that could wait forever for the program around it. Call the JAX part outside the wrapped "
        'function, or wrap it with device="cpu".'
    )


def run_apart(device: NativeDevice, function: Callable[..., None], *args: object) -> None:
    """Call the function, with JAX computing on a spare device."""
    setting = private.default_device
    before = setting.swap_local(device)
    try:
        function(*args)
    except ValueError as error:
        if "incompatible devices" not in str(error):
            raise
        raise refuse("the device of an array that it closes over") from error
    finally:
        setting.set_local(before)
