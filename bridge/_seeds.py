"""The `key=` that a user passes, as a vector of 32-bit words that any library can hold."""

import numpy as np

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of
from gradbridge.adapters._contract.types import Array


def seed_of(key: int | Array, library: Adapter) -> Array:
    """An integer or a random key, as a vector of uint32 of this library."""
    seed: Array = key
    if isinstance(key, int | np.integer):
        seed = np.array(divmod(int(key) % 2**64, 2**32), np.uint32)
    if (owner := adapter_of(seed)) is not None:
        if owner.pytrees is not None and owner.pytrees.is_key(seed):
            seed = owner.pytrees.key_bits(seed)[0]
        if seed.ndim == 0 and "int" in owner.dtype_of(seed):  # split as a Python integer is
            xp = owner.xp
            high = xp.bitwise_right_shift(xp.bitwise_right_shift(seed, 16), 16)
            seed = xp.astype(xp.stack([high, seed]), xp.uint32)
        if seed.ndim == 1 and owner.dtype_of(seed) == "uint32":
            return seed if owner is library else Move(seed, library, quiet=True).array
    raise BridgeTypeError(
        f"key= takes one JAX random key or an integer, but was given {key!r}. Make one with "
        "jax.random.key, and map over several with jax.vmap."
    )
