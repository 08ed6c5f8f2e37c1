"""The tape. Its public names are exported by `gradbridge`."""

import importlib


def __getattr__(name: str) -> object:
    """`gb.xp` loads on first use."""
    if name != "xp":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.xp")
