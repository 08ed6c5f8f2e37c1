"""The entry points for code that may be running under `torch.compile`.

Every wrapped call asks `in_compiler` first, so this file must not import torch. The compiler reads
these functions too, so they do nothing that it cannot trace.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from gradbridge.adapters._torch.compilable import Compilable


def in_compiler(_array: object = np.empty(0)) -> bool:
    """Whether `torch.compile` is reading the caller.

    The compiler skips a frame in which it sees no array, and would then start on our own code,
    further in. The unused argument keeps it from skipping this frame.
    """
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def trace(call: Compilable, key: str, args: object, kwargs: object) -> Any:
    """Put a wrapped call into the graph that the compiler is building."""
    from gradbridge.adapters._torch import dynamo

    return dynamo.trace(call, key, args, kwargs)


def eagerly(function: Callable[..., Any], *args: object, **kwargs: object) -> Any:
    """End the compiler's graph, and make a call that it must not read."""
    from gradbridge.adapters._torch import dynamo

    return dynamo.eagerly(function, *args, **kwargs)
