"""`python -m gradbridge`: what is installed, and whether every route gives the right gradient."""

import argparse
import importlib
import platform
import sys

import gradbridge as gb
from gradbridge import _routes


def main() -> int:
    argparse.ArgumentParser("python -m gradbridge", description=__doc__).parse_args()
    backends, absent = _routes.available()
    print(f"gradbridge {gb.__version__}, Python {platform.python_version()}, {platform.platform()}")
    for library in dict.fromkeys(backend.library for backend in backends):
        devices = ", ".join(str(each.device) for each in backends if each.library == library)
        print(f"  {library} {_version(library)} on {devices}")
    for library, reason in absent.items():
        print(f"  {library} is not available: {reason}")

    labels = [f"{backend.library} {backend.device}" for backend in backends]
    width = max(map(len, labels)) + 2
    print("\nRound trips with a gradient, from each row to each column:")
    print("".join(label.ljust(width) for label in ["", *labels]).rstrip())
    failures = []
    for source, source_label in zip(backends, labels, strict=True):
        cells = [source_label]
        for target, target_label in zip(backends, labels, strict=True):
            try:
                _routes.round_trip(source, target)
                cells.append("ok")
            except Exception as error:  # every route is tried, and each failure is printed below
                failures.append(f"{source_label} to {target_label}: {error!r}")
                cells.append("WRONG")
        print("".join(cell.ljust(width) for cell in cells).rstrip(), flush=True)
    print("", *failures or ["Every route is right."], sep="\n")
    return 1 if failures else 0


def _version(library: str) -> str:
    try:
        return importlib.import_module(library).__version__
    except (ImportError, AttributeError):  # an adapter need not be named after a module
        return "(version unknown)"


if __name__ == "__main__":
    sys.exit(main())
