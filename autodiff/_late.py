"""Late imports, which keep `Tensor` and the ops from importing each other.

The ops are built on `Tensor`, and `Tensor`'s methods call the ops. So the methods name their ops by
a path, which is resolved at the first call. That also spares a program that only converts arrays
the time to import the ops, which are half of the package.
"""

import functools
import pkgutil
from typing import Any


@functools.cache
def late(path: str) -> Any:
    """The module or function at a dotted path below `gradbridge.autodiff`, such as "xp.add"."""
    return pkgutil.resolve_name(f"gradbridge.autodiff.{path}")
