"""The one field of a DLPack capsule that only we can know."""

import ctypes

_NAME = b"dltensor_versioned"
_FLAGS = 8 + 2 * ctypes.sizeof(ctypes.c_void_p)  # after the version, the context and the deleter
_IS_COPIED = 2

# Prototypes of our own: those of `ctypes.pythonapi` are shared with every other library.
_ARGUMENTS = ctypes.py_object, ctypes.c_char_p
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, *_ARGUMENTS)(("PyCapsule_IsValid", ctypes.pythonapi))
_open = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_ARGUMENTS)(("PyCapsule_GetPointer", ctypes.pythonapi))


def mark_as_copied(capsule: object) -> None:
    """Tell the consumer that the memory is its own. A capsule from before DLPack 1.0 cannot."""
    if _is_valid(capsule, _NAME):
        ctypes.c_uint64.from_address(_open(capsule, _NAME) + _FLAGS).value |= _IS_COPIED
