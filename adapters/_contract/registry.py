"""Which adapters exist, and which one an array belongs to. Each library loads on first use."""

import functools
import importlib
import sys
import threading
from collections.abc import Callable
from typing import TypeVar

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.built_in import BUILT_IN
from gradbridge.adapters._contract.classes import is_lasting
from gradbridge.adapters._contract.errors import (
    BridgeImportError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.graph import Autograd
from gradbridge.adapters._contract.types import Function
from gradbridge.adapters._numpy import NumPyAdapter
from gradbridge.adapters._torch import compiler as compiler  # this module loads no library

ENTRY_POINTS = "gradbridge.adapters"
F = TypeVar("F", bound=Function)

# A program may register an adapter of its own for these, under any name, which then replaces ours.
REPLACEABLE = ("tensorflow", "mlx", "warp", "drjit")
_MODULES = {"mlx": "mlx.core"}  # where importing the package does not yet load the library

NUMPY = NumPyAdapter()
_adapters: dict[str, Adapter] = {"numpy": NUMPY}
_by_type: dict[type, Adapter | None] = {}
# The built-in libraries that `in_use` has not yet found imported, by their modules.
_awaited = {_MODULES.get(name, name): name for name in BUILT_IN}
_lock = threading.RLock()
on_load: list[Callable[[Adapter], None]] = []  # each is told of an adapter that has just loaded


def register(adapter: Adapter) -> None:
    """Make an adapter's library usable wherever a built-in one is, under `adapter.name`."""
    if not isinstance(adapter, Adapter) or not isinstance(getattr(adapter, "name", None), str):
        raise BridgeTypeError(
            f"Cannot register {type(adapter).__name__}. Pass an instance of a subclass of "
            "gradbridge.adapters.Adapter that sets `name`."
        )
    with _lock:
        present = _adapters.get(adapter.name, adapter)
        reserved = adapter.name in BUILT_IN and adapter.name not in REPLACEABLE
        if reserved or not (present is adapter or _is_replaceable(present)):
            raise BridgeValueError(
                f"An adapter named {adapter.name!r} exists already. Give yours another name."
            )
        _adapters[adapter.name] = adapter
        _by_type.clear()


def _is_replaceable(adapter: Adapter) -> bool:
    return any(type(adapter).__module__ == BUILT_IN[name][0] for name in REPLACEABLE)


@functools.cache
def _plugins() -> dict[str, tuple[str, str]]:
    from importlib import metadata  # slow to import, and rarely needed

    return {ep.name: (ep.module, ep.attr) for ep in metadata.entry_points(group=ENTRY_POINTS)}


def names() -> list[str]:
    """Every library that has an adapter, installed or not."""
    return list(dict.fromkeys(["numpy", *BUILT_IN, *_adapters, *_plugins()]))


def _load(name: str) -> Adapter:
    if name in _adapters:
        return _adapters[name]
    if name not in BUILT_IN and name not in _plugins():
        raise BridgeValueError(
            f"There is no library named {name!r}. Use one of {', '.join(names())}, or add an "
            "adapter with gradbridge.adapters.register."
        )
    plugged_in = (name in REPLACEABLE or name not in BUILT_IN) and name in _plugins()
    make = _adapter_class(name, *(_plugins() if plugged_in else BUILT_IN)[name])
    with _lock:
        if name not in _adapters:
            _adapters[name] = make()
            for notify in on_load:
                notify(_adapters[name])
    return _adapters[name]


def _adapter_class(name: str, module: str, attribute: str) -> type[Adapter]:
    try:
        return getattr(importlib.import_module(module), attribute)
    except ImportError as error:
        remedy = f"with gradbridge's [{name}] extra" if name in BUILT_IN else "and its adapter"
        raise BridgeImportError(
            f"{name} cannot be imported ({error}). Install {name} with pip, or {remedy}."
        ) from error


def left_as_written(function: F) -> F:
    """Keep TensorFlow's AutoGraph from rewriting a function of ours, and all that it calls."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def module_of(name: str) -> str:
    """The module that is the library."""
    return _MODULES.get(name, name)


def _is_imported(name: str) -> bool:
    return bool(sys.modules.get(module_of(name)))


def replaced(array: object) -> Adapter | None:
    """The built-in adapter that would own the array, had it not been replaced."""
    ours = (_adapter_class(name, *BUILT_IN[name])() for name in filter(_is_imported, REPLACEABLE))
    return next((adapter for adapter in ours if adapter.owns(array)), None)


def named(name: str) -> Adapter:
    """The adapter of a library that is to be used now."""
    adapter = _adapters.get(name) or _load(name)
    adapter.require()
    return adapter


def in_use() -> list[Adapter]:
    """The registered adapters, and those of the built-in libraries that the program imported."""
    if any(map(sys.modules.get, _awaited)):
        for module, name in list(_awaited.items()):
            if sys.modules.get(module):
                _load(name)
                _awaited.pop(module, None)
    return list(_adapters.values())


def graphs() -> list[Autograd]:
    """The autograd of each library in use that has its own."""
    return [adapter.autograd for adapter in in_use() if adapter.autograd is not None]


def adapter_of(array: object) -> Adapter | None:
    """The adapter that owns an array, or None for any other object."""
    try:
        return _by_type[type(array)]
    except KeyError:
        owner = next((x for x in sorted(in_use(), key=_is_replaceable) if x.owns(array)), None)
    if owner is None and hasattr(type(array), "__array_namespace__"):
        # A plugin is named after its library's package, and loads when that package's array shows.
        package = type(array).__module__.partition(".")[0]
        if package in _plugins() and _load(package).owns(array):
            owner = _load(package)
    if is_lasting(type(array)):
        _by_type[type(array)] = owner
    return owner


def owner_of(array: object) -> Adapter:
    """The adapter that owns what must be an array."""
    adapter = _by_type.get(type(array)) or adapter_of(array)
    if adapter is None:
        raise BridgeTypeError(
            f"Expected an array of {', '.join(names())}, but found {type(array).__name__}. "
            "Make it an array first, for example with np.asarray."
        )
    return adapter
