"""`Backend`, and the reading of dtypes and devices in any library's spelling."""

from dataclasses import dataclass

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.types import DeviceLike, DTypeLike


def parse_dtype(dtype: DTypeLike) -> str | None:
    """The name of a dtype given as a string or as any library's object. None stays None."""
    if dtype is None:
        return None
    if isinstance(dtype, str):
        if dtype == "float":
            raise BridgeTypeError(
                'The dtype "float" has 32 bits in torch and 64 in NumPy. '
                'Say "float32" or "float64".'
            )
        name = dtype if dtype in dtypes.KIND else dtypes.ALIASES.get(dtype)
        if name is not None:
            return name
    for adapter in registry.in_use():
        if name := adapter.dtype_name(dtype):
            return name
    raise BridgeTypeError(
        f'{dtype!r} is not a numeric dtype. Pass a name such as "float32" or "bfloat16", '
        "or a library's own dtype."
    )


def parse_device(device: DeviceLike) -> str | None:
    """The name of a device given as a string or as any library's object. None stays None."""
    if device is None:
        return None
    if isinstance(device, str) and "+" in device:  # an adapter's own name for several devices
        return device
    if isinstance(device, str):
        kind, colon, index = device.partition(":")
        return "cpu" if device == "cpu:0" else ("cuda" if kind == "gpu" else kind) + colon + index
    for adapter in registry.in_use():
        if name := adapter.device_name(device):
            return name
    raise BridgeTypeError(
        f'{device!r} is not a device. Pass a name such as "cpu" or "cuda:0", '
        "or a library's own device."
    )


@dataclass(frozen=True, init=False)
class Backend:
    """Where arrays live: a library, and optionally a device and a dtype.

    A library's name alone serves wherever a `Backend` is asked for.

    Args:
        library: "numpy", "torch", "jax", "cupy", "tensorflow", "mlx", "warp", "drjit", or the name
            of a registered adapter.
        device: A name such as "cpu" or "cuda:0", or any library's device object. If it is unset,
            an array keeps its device where the library can use that, and otherwise goes to the
            library's default.
        dtype: A name such as "float16", or any library's dtype object. If it is unset, an array
            keeps its dtype.
    """

    library: str
    device: str | None
    dtype: str | None

    def __init__(self, library: str, *, device: DeviceLike = None, dtype: DTypeLike = None) -> None:
        if not isinstance(library, str):
            raise BridgeTypeError(
                f'Expected a library\'s name such as "torch", or a Backend, but found {library!r}.'
            )
        adapter = registry.named(library)
        device, dtype = parse_device(device), parse_dtype(dtype)
        if device is not None:
            adapter.resolve(device)  # refuse it now, but let "cuda" mean whichever is then current
        if dtype is not None and adapter.native_dtype(dtype) is None:
            raise BridgeTypeError(f"{library} has no {dtype}. Pass a dtype= that it has.")
        object.__setattr__(self, "library", library)
        object.__setattr__(self, "device", device)
        object.__setattr__(self, "dtype", dtype)


def as_backend(backend: Backend | str) -> Backend:
    return backend if isinstance(backend, Backend) else Backend(backend)
