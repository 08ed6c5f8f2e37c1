"""Rules for the dtypes and the device of the arrays that enter or leave a wrapped function."""

from collections.abc import Iterable, Sequence

from gradbridge.adapters._arrays import host_memory
from gradbridge.adapters._arrays.dtypes import INEXACT, ITEMSIZE, KIND, NARROWER
from gradbridge.adapters._contract.adapter import Adapter

REAL_PART = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_COMPLEX = {"float64": "complex128", "float128": "complex256"}


def home_of(devices: Sequence[str]) -> str:
    """Which of the arguments' devices the outputs go to. Scalars are often left on the CPU.

    A sharded batch comes before weights that every device has, and those before a single device.
    """
    if len(devices) == 1 or (len(set(devices)) == 1 and "+" not in devices[0]):
        return devices[0]
    return max(devices, key=_precedence)


def _precedence(device: str) -> tuple[bool, bool, bool]:
    return not host_memory.is_host(device), getattr(device, "is_split", False), "+" in device


def asked(found: str, dtype: str) -> str | None:
    """What to ask of a `Move` to this dtype. Left to narrow integers itself, it checks them."""
    return None if dtype not in INEXACT and NARROWER.get(found) == dtype else dtype


def held(dtype: str, adapter: Adapter) -> str:
    """The dtype, or the narrower one that a library uses in its place."""
    return NARROWER[dtype] if dtype in NARROWER and not adapter.holds(dtype) else dtype


def promoted(dtype: str, inputs: Iterable[str]) -> str:
    """A floating dtype at the precision to which the floating inputs promote."""
    parts = {REAL_PART.get(each, each) for each in inputs if each in INEXACT}
    if dtype not in INEXACT or not parts:
        return dtype
    size = max(ITEMSIZE[each] for each in parts)
    widest, *tied = (each for each in parts if ITEMSIZE[each] == size)
    real = "float32" if tied else widest
    return real if KIND[dtype] == "real" else _COMPLEX.get(real, "complex64")
