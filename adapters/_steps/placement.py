"""The dtype and the device of each array that enters or leaves a wrapped function.

Every route asks here: the direct one, a foreign step, its rehearsal, and `torch.compile`.
"""

from collections.abc import Iterable, Sequence

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._arrays.dtypes import INEXACT, ITEMSIZE, KIND, NARROWER, applies
from gradbridge.adapters._arrays.move import device_in
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._steps.roles import Guest, Spec

PART = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_WHOLE = {"float64": "complex128", "float128": "complex256"}


class Placement:
    """`device` and `dtype` are what `wrap` was given. `dtypes` are those of the host's arrays."""

    __slots__ = ("casts", "device", "dtype", "dtypes", "guest", "home", "host", "widens")

    def __init__(
        self,
        guest: Guest,
        host: Adapter,
        device: str | None,
        dtype: str | None,
        dtypes: Sequence[str],
    ) -> None:
        self.guest, self.host, self.dtypes = guest, host, dtypes
        self.device, self.dtype = device, dtype
        self.home = "cpu"  # the host's device, where the outputs go
        self.widens = "int32" in dtypes and not host.holds("int64")
        self.casts = dtype is not None or self.widens  # besides what a library has to narrow

    def settle(self, devices: Sequence[str]) -> None:
        """Choose `home` among the arguments' devices. Scalars are often left on the CPU."""
        for device in devices:
            if device != "cpu" and not host_memory.is_host(device):
                self.home = device
                return
        self.home = devices[0]

    def wanted(self, dtype: str) -> str:
        """The dtype in which the function is to see an argument, if its library has that."""
        if self.dtype is not None and applies(self.dtype, dtype):
            return self.dtype
        return self.guest.index_dtype if self.widens and dtype == "int32" else dtype

    def arrives_as(self, dtype: str) -> str:
        """The dtype in which the function sees an argument."""
        return held(self.wanted(dtype), self.guest.adapter)

    def crosses_as(self, dtype: str) -> str:
        """`arrives_as` for a foreign step. A real array, like its gradient, crosses as real."""
        arriving = self.arrives_as(dtype)
        return arriving if dtype in PART else PART.get(arriving, arriving)

    def device_for(self, device: str) -> str:
        """Where the function sees an argument that the host has on this device."""
        return device_in(device, self.host, self.guest.adapter, self.device)

    def crossed(self, spec: Spec) -> Spec:
        """An argument of a foreign step, once it has crossed."""
        return Spec(spec.shape, self.crosses_as(spec.dtype), self.device_for(spec.device))

    def returns_as(self, dtype: str) -> str:
        """The dtype in which an output comes back to the host."""
        return held(dtype if self.dtype is None else promoted(dtype, self.dtypes), self.host)


def asked(found: str, dtype: str) -> str | None:
    """What to ask of a `Move` to this dtype. Left to narrow integers itself, it checks them."""
    return None if dtype not in INEXACT and NARROWER.get(found) == dtype else dtype


def held(dtype: str, adapter: Adapter) -> str:
    """The dtype, or the narrower one that a library uses in its place."""
    return NARROWER[dtype] if dtype in NARROWER and not adapter.holds(dtype) else dtype


def promoted(dtype: str, inputs: Iterable[str]) -> str:
    """A floating dtype at the precision to which the floating inputs promote."""
    parts = {PART.get(each, each) for each in inputs if each in INEXACT}
    if dtype not in INEXACT or not parts:
        return dtype
    size = max(ITEMSIZE[each] for each in parts)
    widest, *tied = (each for each in parts if ITEMSIZE[each] == size)
    real = "float32" if tied else widest
    return real if KIND[dtype] == "real" else _WHOLE.get(real, "complex64")
