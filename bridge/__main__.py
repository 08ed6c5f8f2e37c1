"""`python -m gradbridge`: what is installed, whether each route is right, and who holds a GPU."""

import argparse
import importlib
import platform
import sys
from collections.abc import Callable

import gradbridge as gb
from gradbridge import _role_checks, _round_trips
from gradbridge.adapters._arrays import pools
from gradbridge.adapters._contract import registry


def main() -> int:
    argparse.ArgumentParser("python -m gradbridge", description=__doc__).parse_args()
    backends, absent = _round_trips.available()
    print(f"gradbridge {gb.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for library in dict.fromkeys(backend.library for backend in backends):
        devices = ", ".join(str(each.device) for each in backends if each.library == library)
        print(f"  {library} {_version(library)} on {devices}")
    for library, reason in absent.items():
        print(f"  {library} is not available: {reason}")

    failures = _table(
        "Round trips with a gradient, from each row to each column",
        backends,
        _round_trips.round_trip,
    )
    libraries = {backend.library: backend for backend in reversed(backends)}  # on its first device
    title = "Wrapped calls, in the own autograd of each row, of a function of each column"
    failures += _table(title, [x for x in backends if libraries[x.library] is x], _wrapped_call)
    print("\nPools of GPU memory:", *pools.describe() or ["none"], sep="\n  ")
    print("", *failures or ["Every route is right."], sep="\n")
    return 1 if failures else 0


def _table(
    title: str, backends: list[gb.Backend], check: Callable[[gb.Backend, gb.Backend], str | None]
) -> list[str]:
    """Print the verdict on each pair, and return the failures."""
    labels = [f"{backend.library} {backend.device}" for backend in backends]
    width = max(map(len, labels)) + 2
    print(f"\n{title}:")
    print("".join(label.ljust(width) for label in ["", *labels]).rstrip())
    failures = []
    for source, source_label in zip(backends, labels, strict=True):
        cells = [source_label]
        for target, target_label in zip(backends, labels, strict=True):
            try:
                cells.append(check(source, target) or "ok")
            except Exception as error:  # every route is tried, and each failure is printed below
                failures.append(f"{source_label} to {target_label}: {error!r}")
                cells.append("WRONG")
        print("".join(cell.ljust(width) for cell in cells).rstrip(), flush=True)
    return failures


def _wrapped_call(host: gb.Backend, guest: gb.Backend) -> str | None:
    try:
        _role_checks.wrapped_call(host, guest)
    except gb.BridgeError:
        if _role_checks.can_host(host):
            raise
        return "refused"
    return None


def _version(library: str) -> str:
    try:
        return importlib.import_module(registry.module_of(library)).__version__
    except (ImportError, AttributeError):  # an adapter need not be named after a module
        return "(version unknown)"


if __name__ == "__main__":
    sys.exit(main())
