"""Moving one array's values to another library, device or dtype."""

import numpy as np

from gradbridge.adapters._arrays import cuda, dlpack, dtypes, handover, host_memory, unknown, views
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeBufferError, BridgeTypeError
from gradbridge.adapters._contract.events import announce_crossing, listeners
from gradbridge.adapters._contract.registry import NUMPY, owner_of
from gradbridge.adapters._contract.types import Array, Shape


def device_in(here: str, source: Adapter, target: Adapter, device: str | None) -> str:
    """The device that an array of `source` will have in `target`, if `device` is asked for."""
    if device is not None and not (device == here and target is source):
        return target.resolve(device)
    if target is source or here in target.devices():
        return here
    if host_memory.is_host(here) and "cpu" in target.devices():
        return "cpu"
    return target.default_device() or "cpu"


def destination(
    array: Array, source: Adapter, target: Adapter, device: str | None, dtype: str | None
) -> tuple[str, str]:
    """The device and the dtype that `array` will have in `target`; None stands for unset."""
    there, found = (
        device_in(source.device_of(array), source, target, device),
        source.dtype_of(array),
    )
    if dtype is not None and dtypes.KIND[found] == "complex" != dtypes.KIND[dtype]:
        raise BridgeTypeError(
            f"Casting {found} to {dtype} would drop the imaginary part. "
            "Take .real or abs() first, or pass a complex dtype."
        )
    if target is source and dtype in (None, found):
        return there, found
    return there, target.admit(dtype or found, array, asked=dtype is not None)


def may_stay_tied(source: Adapter | None, target: Adapter) -> bool:
    """Whether an array that occurs twice in a tree may arrive as one array.

    A program can use one immutable array for two things, such as zeros for both of Adam's moments.
    In a library that writes in place, each of them needs memory of its own.
    """
    return source is None or not source.immutable or target.immutable


class Move:
    """One array on its way. `array` is the result, and `copied` says why it is a copy, if it is.

    `copy` is three-valued: None shares whatever breaks no library's promise, False shares or
    raises, and True gives a finished, independent array. The caller may know more than the source's
    library does: `frozen` says that the source must never be written, `constant` that it never will
    be, and `unshared` is a reason for the result to have memory of its own. A `lent` array is one
    that the caller knows to be safe to share, so it is copied only where it has to be. A `quiet`
    move is housekeeping, and no crossing for `gb.trace`. That hears of a move `between` two named
    libraries, if the arrays only stand for theirs.
    """

    __slots__ = (
        "_constant",
        "_copy",
        "_frozen",
        "_holder",
        "_lent",
        "_unshared",
        "array",
        "copied",
    )

    def __init__(
        self,
        array: Array,
        target: Adapter,
        device: str | None = None,
        dtype: str | None = None,
        *,
        copy: bool | None = None,
        frozen: bool = False,
        constant: bool = False,
        unshared: str | None = None,
        lent: bool = False,
        quiet: bool = False,
        between: tuple[str, str] | None = None,
    ) -> None:
        source = self._holder = owner_of(array)
        self.copied: str | None = None
        if lent:
            done = dtype and self._lend(array, target, device, dtype)
        else:
            done = copy is None and dtype and self._copy_of(array, target, device, dtype, unshared)
        if not done:
            array = self.array = source.values(array)
            self._copy, self._frozen, self._constant = copy, frozen, constant
            self._unshared = "copy=True" if copy else unshared
            self._lent = lent or copy is False
            self._go(target, device, dtype)
        if listeners and not quiet:
            announce_crossing(array, self.array, self.copied, between)

    def _lend(self, array: Array, target: Adapter, device: str | None, dtype: str) -> bool:
        """The usual loan, of an ordinary array that stays in place, in a fraction of the time."""
        source = self._holder
        if source is target and source.streams is not None and source.dtype_of(array) == dtype:
            self.array = source.values(array)
            return device in (None, source.device_of(array))
        to_cpu = device == "cpu" or (device is None and views.has_cpu(target))
        view = source.peek(array) if to_cpu else None
        if view is None or view.dtype is not dtypes.numpy_dtype(dtype):
            return False
        self.array = views.lent(view, target)
        self.copied = None if self.array is None else views.why_copied(view, target)
        return self.array is not None

    def _copy_of(
        self, array: Array, target: Adapter, device: str | None, dtype: str, unshared: str | None
    ) -> bool:
        """The usual copy, of an ordinary array on "cpu" that may not be shared, likewise."""
        source = self._holder
        if unshared is None and source.immutable and not target.honours_read_only:
            unshared = "read-only memory"
        if unshared is None or source is target or not target.holds(dtype):
            return False
        to_cpu = device == "cpu" or (device is None and views.has_cpu(target))
        view = source.peek(array) if to_cpu and source.device_of(array) == "cpu" else None
        if view is None or view.dtype is not dtypes.numpy_dtype(dtype):
            return False
        self.array, self.copied = views.copied(view, target), unshared
        return True

    def _go(self, target: Adapter, device: str | None, dtype: str | None) -> None:
        array, source = self.array, self._holder
        here, found = source.device_of(array), source.dtype_of(array)
        there, wanted = destination(array, source, target, device, dtype)
        if cuda.CAPTURERS:
            handover.refuse_under_capture(source, target, here, there, waits=bool(self._copy))

        cast_after = wanted != found and casts_after(source, target, here, there, found, wanted)
        if wanted != found:
            self._allow(f"a cast from {found} to {wanted}")
            if not cast_after:
                self._cast(wanted)
        if target is source:
            self._stay(here, there)
        else:
            self._cross(target, here, there, protect=not cast_after)
        if cast_after:
            self._cast(wanted)
        if self._copy:
            target.finish(self.array)

    def _allow(self, reason: str) -> str:
        if self._copy is False:
            raise BridgeBufferError(
                f"The array's memory cannot be shared, because of {reason}. "
                "Leave copy= unset to allow a copy."
            )
        return reason

    def _copying(self, reason: str) -> None:
        self.copied = self.copied or self._allow(reason)

    def _cast(self, dtype: str) -> None:
        self._copying(f"a cast to {dtype}")
        self.array = self._holder.cast(self.array, dtype)

    def _clone(self, reason: str | None) -> None:
        if reason:
            self._copying(reason)
            self.array = self._holder.clone(self.array)

    def _promise(self, target: Adapter) -> str | None:
        """Why the memory, as it is now, may not be shared with `target`."""
        if self._copy and self._holder.immutable and target is NUMPY:
            return self._unshared  # a view of even our own copy would be read-only
        if self.copied or self._lent:
            return None  # it is ours alone, or the caller answers for it
        if self._unshared:
            return self._unshared
        if target.immutable and not (self._constant or self._holder.immutable):
            return f"memory that could change under {target.name}"
        if not target.honours_read_only and (self._frozen or self._holder.read_only(self.array)):
            return "read-only memory"
        return None

    def _stay(self, here: str, there: str) -> None:
        """Finish a move within one library."""
        if here == there:
            self._clone(self._promise(self._holder))
        else:
            self._copying(f"a move from {here} to {there}")
            self.array = self._holder.to_device(self.array, there)

    def _cross(self, target: Adapter, here: str, there: str, *, protect: bool) -> None:
        source = self._holder
        if obstacle := source.export_obstacle(self.array):
            self._copying(obstacle)
            self.array = source.for_export(self.array)
            here = source.device_of(self.array)  # a sharded array has been gathered
        promise = self._promise(target) if protect else None
        if (
            not host_memory.is_host(here)
            and not host_memory.is_host(there)
            and here in target.devices()
        ):
            self._through_dlpack(target, here, there, protect=protect and here == there)
        else:
            self._through_host(target, here, there, promise)
        self._holder = target

    def _through_dlpack(self, target: Adapter, here: str, there: str, *, protect: bool) -> None:
        """Without `protect`, a cast or a move follows, which makes the copy."""
        source, index = self._holder, cuda.index_of(here)
        if not (target.imports_strides or source.compact(self.array)):
            self._clone("a layout that is not compact, aligned and row-major")
        # The target makes the last copy, so that its allocator knows the memory that it gets.
        reason = (self.copied or self._promise(target)) if protect else None
        if index is None:
            self._clone(None if self.copied else reason)
            self.array = target.from_dlpack(source.to_dlpack(self.array))
        else:
            apart = not handover.together(source, target, index)
            if reason or (apart and not self._lent):
                self._copying(reason or "another CUDA stream")
                self.array = handover.copy(self.array, source, target, index)
            else:
                self.array = handover.share(self.array, source, target, index, lease=apart)
        self._holder = target
        if here != there:
            self._stay(here, there)

    def _through_host(self, target: Adapter, here: str, there: str, promise: str | None) -> None:
        if not (host_memory.is_host(here) and host_memory.is_host(there)):
            self._copying(f"a move from {here} to {there}")
            promise = None
        elif target.imports_by_copy:
            self._copying(f"{target.name}, which keeps every array in memory of its own")
            promise = None
        self.array, self._holder = self._holder.to_host(self.array), NUMPY
        self._clone(target.import_obstacle(self.array) or promise)
        self.array = target.from_host(dtypes.in_usual_dtype(self.array), there)


def on_host(array: Array) -> np.ndarray:
    """The values of any library's array, to be read at once. `gb.trace` does not hear of this."""
    if type(array) is np.ndarray:
        return array
    return Move(array, NUMPY, "cpu", owner_of(array).dtype_of(array), lent=True, quiet=True).array


def all_zeros(array: Array) -> bool:
    return not on_host(array).any()


def shape_of(array: Array) -> Shape:
    """The shape of any library's array."""
    return tuple(owner_of(array).shape_of(array))


def casts_after(
    source: Adapter, target: Adapter, here: str, there: str, found: str, wanted: str
) -> bool:
    """Whether to cast on arrival: to keep a transfer small, or else to use the faster library."""
    if not source.holds(wanted):
        return True
    if not target.holds(found):
        return False
    if here != there and dtypes.ITEMSIZE[found] != dtypes.ITEMSIZE[wanted]:
        return dtypes.ITEMSIZE[found] < dtypes.ITEMSIZE[wanted]
    if not host_memory.is_host(there):
        return target is not source or here != there
    return host_memory.is_host(here) and target.fast_casts and not source.fast_casts


def adopt(foreign: Array, target: Adapter, copy: bool | None = None) -> Array:
    """A known library's view of any other object that has `__dlpack__`."""
    unknown.refuse_recording(foreign)
    kind, index = foreign.__dlpack_device__()
    producer = dlpack.Producer(foreign, copy)
    try:
        if kind in (1, 3):  # kDLCPU, kDLCUDAHost
            return dlpack.HostProducer(foreign, copy).view()
        if kind != handover.CUDA or f"cuda:{index}" not in target.devices():
            return target.from_dlpack(producer)
        if target.immutable and copy is not False:
            target.finish(owned := handover.copy(producer, None, target, index))
            return owned
        return handover.share(producer, None, target, index, lease=True)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise BridgeBufferError(
            f"{type(foreign).__name__} did not hand over its memory through DLPack ({error}). "
            "Convert it to a library that can use its device and dtype, or register an adapter."
        ) from error
