"""Tells a guest's tape of the operations on arrays that Warp reports to no tape.

The hooks are set on `wp.array` itself, since a view or a buffer may be older than the call. They
stay for the life of the process, and do nothing outside a guest that is being differentiated.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import warp as wp

from gradbridge.adapters._contract.types import Function

# The functions of `wp.utils` that have no adjoint, and the position of each one's output.
_OUTPUT_POSITIONS = {"array_sum": 1, "array_inner": 2, "array_scan": 1}
_SORTS = ("radix_sort_pairs", "segmented_sort_pairs")


class HookedTape(Protocol):
    """The part of `GuestTape` that the hooks call."""

    def has_gradient(self, array: object) -> bool: ...
    def copy(self, dest: wp.array, src: wp.array, *args: object, **options: object) -> None: ...
    def record_fill(self, array: wp.array) -> None: ...
    def record_export(self, array: wp.array) -> bool: ...
    def record_missing_adjoint(self, what: str, target: object) -> None: ...


@functools.cache
def install(find_tape: Callable[[], HookedTape | None]) -> None:
    """Set the hooks. `find_tape` gives the tape of the guest that runs on this thread, if any."""
    wp.config.enable_array_function_overrides = True  # or Warp never calls `__warp_function__`
    construct, interface = wp.array.__init__, wp.array.__array_interface__.fget

    def on_function(
        cls: type, function: Function, types: object, args: Sequence[object], kwargs: dict
    ) -> object:
        tape = find_tape()
        return NotImplemented if tape is None else _intercept(tape, function, args, kwargs)

    @functools.wraps(construct)
    def on_construct(
        array: wp.array, data: object = None, *args: object, **options: object
    ) -> None:
        construct(array, data, *args, **options)
        is_copy = isinstance(data, wp.array) and options.get("requires_grad") is not False
        if is_copy and (tape := find_tape()) and tape.has_gradient(data):
            tape.record_missing_adjoint("wp.array(x), unlike wp.clone(x),", array)

    def on_export(array: wp.array) -> dict[str, object]:
        described = interface(array)
        if (tape := find_tape()) and not tape.record_export(array):
            return {**described, "data": (described["data"][0], True)}  # True is read-only
        return described

    def reporting(fill: Function) -> Function:
        @functools.wraps(fill)
        def on_fill(array: wp.array, *args: object, **options: object) -> None:
            fill(array, *args, **options)
            if tape := find_tape():
                tape.record_fill(array)

        return on_fill

    wp.array.__warp_function__ = classmethod(on_function)
    wp.array.__init__, wp.array.__array_interface__ = on_construct, property(on_export)
    wp.array.zero_, wp.array.fill_ = reporting(wp.array.zero_), reporting(wp.array.fill_)


def _intercept(tape: HookedTape, function: Function, args: Sequence, kwargs: dict) -> object:
    """Run one of Warp's functions for the tape, or return NotImplemented to let Warp run it."""
    name = function.__name__
    if name not in ("copy", "clone", *_OUTPUT_POSITIONS, *_SORTS):
        return NotImplemented
    # Asking gives each old view its part of its base's gradient, which is all that `clone` needs.
    if not any(list(map(tape.has_gradient, (*args, *kwargs.values())))) or name == "clone":
        return NotImplemented
    if name == "copy":
        tape.copy(*args, **kwargs)
        return None
    if name in _SORTS:
        tape.record_missing_adjoint(f"wp.utils.{name}", None)  # raises, as they sort in place
    result, position = function(*args, **kwargs), _OUTPUT_POSITIONS[name]
    out = args[position] if args[position:] else kwargs.get("out", kwargs.get("out_array"))
    if isinstance(target := result if out is None else out, wp.array):  # and not a Python number
        tape.record_missing_adjoint(f"wp.utils.{name}", target)
    return result
