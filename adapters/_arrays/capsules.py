"""The fields of a DLPack capsule that we read or write ourselves. Their offsets are dlpack.h's."""

import ctypes

_VERSIONED = b"dltensor_versioned"  # the name of a capsule since DLPack 1.0
_DTYPE_OFFSET = {b"dltensor": 20, _VERSIONED: 52}
_FLAGS_OFFSET = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # after the version, context and deleter
_IS_COPIED = 2

# Prototypes of our own: those of `ctypes.pythonapi` are shared with every other library.
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def mark_as_copied(capsule: object) -> None:
    """Tell the consumer that the memory is its own. A capsule from before DLPack 1.0 cannot."""
    if _name_of(capsule) == _VERSIONED:
        flags = ctypes.c_uint64.from_address(_pointer_of(capsule, _VERSIONED) + _FLAGS_OFFSET)
        flags.value |= _IS_COPIED


def dtype_field(capsule: object) -> "ctypes.Array[ctypes.c_uint8] | None":
    """The dtype's code and its width in bits, which can be assigned to. None if it is no tensor."""
    if (name := _name_of(capsule)) not in _DTYPE_OFFSET:
        return None
    return (ctypes.c_uint8 * 2).from_address(_pointer_of(capsule, name) + _DTYPE_OFFSET[name])
