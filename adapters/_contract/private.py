"""A library's private names, each bound when the feature that needs it is first used."""

import contextlib
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from gradbridge.adapters._contract.errors import BridgeRuntimeError


class PrivateNames:
    """The lazy attributes of an adapter's `private.py`, whose `__getattr__` is `bind`.

    Args:
        module: The name of that module.
        library: The library's name, for errors.
        tested: Its tested versions, for errors.
        features: For each feature of ours, the names that it needs, with their dotted paths.
    """

    def __init__(
        self, module: str, library: str, tested: str, features: dict[str, dict[str, str]]
    ) -> None:
        self._module, self._library, self._tested = sys.modules[module], library, tested
        self.paths = {
            x: (path, use) for use, names in features.items() for x, path in names.items()
        }

    def bind(self, name: str) -> Any:
        if name not in self.paths:
            raise AttributeError(f"module {self._module.__name__!r} has no attribute {name!r}")
        path, feature = self.paths[name]
        with self.needed_by(feature):
            return vars(self._module).setdefault(name, pkgutil.resolve_name(path))

    @contextlib.contextmanager
    def needed_by(self, feature: str) -> Iterator[None]:
        """For a block or function that reads private attributes of the library's objects."""
        try:
            yield
        except (AttributeError, ImportError) as error:
            raise BridgeRuntimeError(
                f"{self._library} {sys.modules[self._library].__version__} lacks a private name "
                f"that gradbridge needs for {feature} ({error}). Install a tested version of "
                f"{self._library}, {self._tested}, or upgrade gradbridge."
            ) from error
