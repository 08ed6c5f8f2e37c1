"""JAX's pool of GPU memory, of which it takes three quarters at once unless it is told not to."""

import os
import threading

import jax

from gradbridge.adapters._contract.types import Pool
from gradbridge.adapters._jax import private

_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_USER_SETTINGS = (
    _PREALLOCATE,
    "XLA_PYTHON_CLIENT_ALLOCATOR",
    "XLA_PYTHON_CLIENT_MEM_FRACTION",
    "XLA_CLIENT_MEM_FRACTION",
)
_started_on_demand = threading.Event()


def start() -> None:
    """Start JAX, if it has not started. Unless the user has chosen, it allocates on demand."""
    if private.has_started() or any(map(os.environ.get, _USER_SETTINGS)):
        return
    os.environ[_PREALLOCATE] = "false"  # JAX's own client options, if any, override it
    try:
        jax.local_devices()
        _started_on_demand.set()
    finally:
        os.environ.pop(_PREALLOCATE, None)  # a child process is to make its own choice


def pools() -> list[Pool]:
    """The memory that JAX holds on each GPU, and how to make it hold less."""
    if not private.has_started():
        return []
    is_switched_off = os.environ.get(_PREALLOCATE) in ("false", "False", "0")
    on_demand = _started_on_demand.is_set() or is_switched_off
    remedy = "" if on_demand else f"Set {_PREALLOCATE}=false before JAX starts."
    return [
        Pool(
            f"cuda:{each.local_hardware_id}", stats.get("pool_bytes"), stats["bytes_in_use"], remedy
        )
        for each in jax.local_devices()
        if each.platform == "gpu" and (stats := each.memory_stats())
    ]
