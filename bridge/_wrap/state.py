"""What a slot of the caller's holds, once a wrapped function has assigned a new array to it."""

import numpy as np

from gradbridge._wrap.direct import library_of
from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.move import Move
from gradbridge.autodiff._engine.generic import cast, dtype_of
from gradbridge.autodiff._tensor import Operand, Tensor


def settled(new: Operand, old: Operand, keeps_dtype: bool) -> Operand:
    """The host's array `new`, in the library and on the device of `old` unless it is tracked.

    With `keeps_dtype`, the function did not change the dtype, so any change came from the crossing.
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
        array = Move(
            array, library, device, dtype if library.holds(dtype) else None, copy=True
        ).array
    elif type(new) is type(old):
        return new
    elif type(new) is Tensor and not host.immutable:
        array = host.clone(array)
    if type(old) is Tensor:
        return Tensor(array, library)
    return array[()] if isinstance(old, np.generic) else array
