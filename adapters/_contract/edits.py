"""The adapter's role in detecting and undoing in-place edits. Every member has a default.

`wrap` needs this for the arrays that a function closes over, if it runs the function again.
"""

import zlib
from collections.abc import Hashable

import numpy as np

from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.adapters._contract.kernels import KernelRole
from gradbridge.adapters._contract.types import Array

SMALL = 2**16  # bytes, up to which an array is always worth a backup


class EditRole(KernelRole):
    opaque_objects = False  # its objects, other than arrays, are graphs and caches of its own

    def edit_mark(self, array: Array, *, thorough: bool) -> Hashable:
        """Something that differs once the array has been edited, or None if it cannot be.

        Unless it is to be `thorough`, a library that counts writes may just give that count.
        """
        return None if self.constant(array) else checksum(self.to_host(self.values(array)))

    def backup(self, array: Array, *, thorough: bool) -> Array:
        """A copy that no edit reaches, or None if that would take too much memory."""
        try:
            return self.clone(self.values(array)) if self.nbytes(array) <= SMALL else None
        except BridgeError:  # it has no dense values
            return None

    def overwrite(self, array: Array, backup: Array) -> None:
        """Give the array the contents of its backup."""
        if self.computes_in_numpy:
            self.to_host(array)[...] = self.to_host(backup)
        else:
            array[...] = backup


def checksum(host: np.ndarray) -> int:
    """A checksum of a NumPy array's bytes. What broadcasting repeats is read once."""
    once = host[(*(slice(None) if stride else slice(1) for stride in host.strides), ...)]
    if once.nbytes <= SMALL or once.dtype.hasobject:
        return zlib.crc32(once.tobytes())
    return zlib.crc32(once.ravel("K").view(np.uint8).data)
