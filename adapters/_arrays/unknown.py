"""Refuses an array that needs a gradient, if its library has no adapter to carry one."""

from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of

_ARRAY_MEMBERS = ("shape", "__dlpack__", "__array__", "__array_interface__")
# The attributes by which libraries say that an array needs a gradient, and the value that says it.
_FLAGS = (("requires_grad", True), ("needs_grad", True), ("stop_gradient", False))


def is_recording(value: object) -> bool:
    """Whether this is an array that no adapter owns, and whose attributes ask for a gradient."""
    cls = type(value)
    if not any(hasattr(cls, name) for name in _ARRAY_MEMBERS) and not _stores_shape(value):
        return False
    if cls.__module__.startswith("gradbridge.") or adapter_of(value) is not None:
        return False
    is_box = hasattr(cls, "_trace") and hasattr(cls, "_node")  # HIPS autograd has no flag
    return is_box or any(getattr(value, name, None) is wanted for name, wanted in _FLAGS)


def refuse_recording(value: object) -> None:
    if is_recording(value):
        library = type(value).__module__.partition(".")[0]
        raise BridgeTypeError(
            f"This {type(value).__name__} of {library} needs a gradient, which would be dropped "
            "here, because its library has no adapter. Pass one that needs none, or give the "
            "library an adapter and use gb.wrap."
        )


def _stores_shape(value: object) -> bool:
    """Whether `shape` is an instance attribute. This runs none of the object's own code."""
    try:
        return "shape" in object.__getattribute__(value, "__dict__")
    except AttributeError:
        return False
