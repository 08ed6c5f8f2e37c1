"""The array that the caller's item or field gets, when a wrapped function has assigned to it."""

import numpy as np

from gradbridge._wrap.direct import library_of
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.types import Array
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._tensor import Result, Tensor


def to_store(new: Tensor | Array, old: Tensor | Array, keeps_dtype: bool) -> Result:
    """What replaces `old`, given the function's new value as an array of the host.

    An array that is tracked must stay in the host's graph. Any other goes to the library and the
    device of `old`. With `keeps_dtype`, the function left the dtype alone, so a difference from
    that of `old` came from the crossing and is undone.
    """
    host, library = library_of(new), library_of(old)
    if host is None or library is None:
        return new
    dtype = dtype_of(old if keeps_dtype else new)
    if trees.is_tracked(new):
        if dtype == dtype_of(new) or not host.holds(dtype):
            return new
        if type(new) is Tensor:
            return cast(new, dtype)
        moved = host.move_natively(new, host.device_of(new), dtype)
        return new if moved is None else moved
    array, before = (each._checked() if type(each) is Tensor else each for each in (new, old))
    device = None if library.traced(before) else library.device_of(before)
    if (host, dtype_of(new), host.device_of(array)) != (library, dtype, device):
        wanted = dtype if library.holds(dtype) else None
        array = Move(array, library, device, wanted, copy=True).array
    elif type(new) is type(old):
        return new
    elif type(new) is Tensor and not host.immutable:
        array = host.clone(array)
    if type(old) is Tensor:
        return Tensor(array, library)
    return array[()] if isinstance(old, np.generic) else array
