"""A tracked array that a wrapped function uses without being given it."""

import inspect
from collections.abc import Callable
from typing import Any

from gradbridge.adapters._arrays import unknown
from gradbridge.adapters._arrays.objects import Reach
from gradbridge.adapters._contract.errors import BridgeError, BridgeRuntimeError, BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Function, TreeLeaf


def error(what: str) -> BridgeTypeError:
    return BridgeTypeError(
        f"The wrapped function closes over {what} that needs a gradient, and it cannot get one "
        "from here. Pass it in as an argument (gb.wrap_module does so for a module's parameters), "
        "or freeze or detach it."
    )


def tracked(leaf: TreeLeaf) -> str | None:
    """What to call the object, if any autograd is following it."""
    if (owner := adapter_of(leaf)) is not None:
        return f"a {owner.name} array" if owner.recording(leaf) or owner.traced(leaf) else None
    if unknown.is_recording(leaf):
        return f"a {type(leaf).__name__}, of a library without an adapter,"
    on_tape = hasattr(type(leaf), "__dlpack__") and getattr(leaf, "requires_grad", False)
    return "a gb.Tensor" if on_tape else None


def blame(failure: Exception, fn: Function, is_own: Callable[[TreeLeaf], bool]) -> None:
    """Raise a clearer error, if this one may have come of another library's tracked array.

    Every library refuses to read such an array, but its advice is to detach it.
    """
    if isinstance(failure, BridgeError):
        return
    for leaf in (*Reach([inspect.unwrap(fn)]).leaves.values(), *_looked_at(failure)):
        if not is_own(leaf) and (what := tracked(leaf)):
            kind = BridgeTypeError if isinstance(failure, TypeError) else BridgeRuntimeError
            raise kind(f"{failure}\nThe likely cause: {error(what)}") from failure


def _looked_at(failure: Exception) -> list[Any]:
    """The local variables of the code that raised the error, unless that is our own."""
    trace: Any = failure.__traceback__
    while trace.tb_next is not None:
        trace = trace.tb_next
    ours = trace.tb_frame.f_globals.get("__name__", "").startswith("gradbridge")
    return [] if ours else list(trace.tb_frame.f_locals.values())
