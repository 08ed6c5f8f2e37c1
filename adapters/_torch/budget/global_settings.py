"""The libraries' settings that a forward depends on: the default generators, and autocast.

A module that backward runs again must see them as they were at its first call.
"""

import ctypes
import functools
import operator
import random
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from gradbridge.adapters._contract import autocast
from gradbridge.adapters._contract.blocks import Undo
from gradbridge.adapters._torch import private

T = TypeVar("T")


class _Accessor(NamedTuple, Generic[T]):
    """How to read, write and compare one setting, or one generator's state."""

    get: Callable[[], T]
    set: Callable[[T], object]
    same: Callable[[T, T], bool] = operator.eq


class GlobalSettings:
    """The generators' states and torch's settings at the start of a call."""

    def __init__(self, device: torch.device) -> None:
        self._autocast = autocast.current()
        self._settings = [(each, each.get()) for each in _settings(device.type)]
        self._generators = [(each, each.get()) for each in _generators(device)]

    def forget_unused_generators(self) -> None:
        """Call this when the call ends. A needless rewind would disturb other threads' draws."""
        self._generators = [(x, was) for x, was in self._generators if not x.same(was, x.get())]

    def restore(self, undo: Undo) -> None:
        """Go back to the start of the call, until `undo` is run."""
        if not private.any_autocast():
            undo.append(torch.clear_autocast_cache)  # as the end of the outermost block does
        autocast.start(self._autocast, undo)
        changed = [(each, was) for each, was in self._settings if each.get() != was]
        for variable, was in changed + self._generators:
            undo.append(functools.partial(variable.set, variable.get()))
            variable.set(was)


@functools.cache
def _settings(device_type: str) -> list[_Accessor[Any]]:
    cuda = torch.backends.cuda
    found: list[_Accessor[Any]] = [
        _Accessor(torch.is_grad_enabled, torch.set_grad_enabled),
        _Accessor(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
        # `sdpa_kernel` sets these, also for the CPU. Each kernel saves other tensors.
        _Accessor(cuda.flash_sdp_enabled, cuda.enable_flash_sdp),
        _Accessor(cuda.mem_efficient_sdp_enabled, cuda.enable_mem_efficient_sdp),
        _Accessor(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp),
        _Accessor(cuda.math_sdp_enabled, cuda.enable_math_sdp),
    ]
    for kind in filter(torch.amp.is_autocast_available, {"cpu", device_type}):
        for accessors in (
            (torch.is_autocast_enabled, torch.set_autocast_enabled),
            (torch.get_autocast_dtype, torch.set_autocast_dtype),
        ):
            get, put = (functools.partial(each, kind) for each in accessors)
            found.append(_Accessor(get, put))
    return found


@functools.cache
def _generators(device: torch.device) -> list[_Accessor[Any]]:
    found: list[_Accessor[Any]] = [
        _as_bytes(torch.get_rng_state, torch.set_rng_state),
        _Accessor(random.getstate, random.setstate),
        _Accessor(_NumPyState().get, np.random.set_state, operator.is_),
    ]
    if device.type not in ("cpu", "meta"):
        module = torch.get_device_module(device)
        get = functools.partial(module.get_rng_state, device)
        put = functools.partial(module.set_rng_state, device=device)
        found.append(_as_bytes(get, put))
    return found


def _as_bytes(
    get: Callable[[], torch.Tensor], put: Callable[[torch.Tensor], object]
) -> _Accessor[bytes]:
    """A generator's state as bytes, which are quicker to compare, and no part of torch's memory."""
    return _Accessor(
        lambda: get().numpy().tobytes(),
        lambda state: put(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


class _NumPyState:
    """Caches the state of NumPy's global generator, as `get_state` takes as long as five ops."""

    _SIZE = 625 * 4  # of the Mersenne Twister's words, and its position among them

    def __init__(self) -> None:
        self._known: tuple[bytes | None, Any] = None, None

    def get(self) -> dict[str, Any]:
        source = np.random.get_bit_generator()  # type: ignore[attr-defined]
        (known, state), words = self._known, None
        if type(source) is np.random.MT19937:
            words = ctypes.string_at(source.ctypes.state_address, self._SIZE)
        # Normal draws come in pairs, and using the second does not change the words.
        if words is None or words != known or state["has_gauss"]:
            self._known = words, (state := np.random.get_state(legacy=False))
        return state
