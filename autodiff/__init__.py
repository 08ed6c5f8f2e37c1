"""The tape. Its public names are exported by `gradbridge`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradbridge.autodiff import _engine as _engine
    from gradbridge.autodiff import _numpy as _numpy
    from gradbridge.autodiff import _ops as _ops
    from gradbridge.autodiff import xp as xp
else:

    def __getattr__(name: str) -> Any:
        """The ops load on first use. They are half of the package, and `convert` needs none."""
        if name not in ("xp", "_ops", "_numpy"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        importlib.import_module(f"{__name__}.xp")
        return importlib.import_module(f"{__name__}.{name}")
