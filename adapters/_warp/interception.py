"""Lets a guest's tape hear of the operations on arrays that Warp reports to no tape.

Warp tells a tape of launches, and of copies between two arrays that have gradients. Any other copy,
a fill or a reduction loses a gradient without a trace. Warp's own `__warp_function__` protocol does
not help: it sees only subclasses, which a view never is, it leaves out fills, and its switch slows
every launch of the process for good.

So those few functions are redirected while a guest is being differentiated, and restored as it
returns. Their code is swapped, and not their names, which also reaches `from warp import copy`.
"""

import inspect
import types
from collections.abc import Callable, Mapping

from gradbridge.adapters._contract.types import Function


class Interception:
    """A block in which a call of each function becomes `handler(tape, function, *arguments)`.

    `find_tape` gives the tape of the calling thread. If that is None, the function runs as usual.
    Blocks may nest, but only one thread at a time may be inside.
    """

    def __init__(
        self, find_tape: Callable[[], object], handlers: Mapping[Function, Function]
    ) -> None:
        self._depth = 0
        self._swaps = []
        for function, handler in handlers.items():
            function = inspect.unwrap(function)  # if the user has turned on Warp's own protocol
            code, defaults = function.__code__, function.__kwdefaults__
            original = types.FunctionType(code, function.__globals__, None, function.__defaults__)
            original.__kwdefaults__ = defaults
            added = {"_find_tape": find_tape, "_handler": handler, "_original": original}
            self._swaps.append((function, code, defaults, (defaults or {}) | added))

    def __enter__(self) -> None:
        self._depth += 1
        for function, _, _, defaults in self._swaps:
            function.__kwdefaults__ = defaults  # first, since another thread may call it right now
            function.__code__ = _redirected.__code__

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if not self._depth:
            for function, code, defaults, _added in self._swaps:
                function.__code__ = code
                function.__kwdefaults__ = defaults


def _redirected(
    *args: object, _find_tape: Function, _handler: Function, _original: Function, **kwargs: object
) -> object:
    """This code runs with the globals of Warp's modules, so all that it uses is a parameter."""
    if (tape := _find_tape()) is None:
        return _original(*args, **kwargs)
    return _handler(tape, _original, *args, **kwargs)
