"""A device name for a sharded array, which also remembers how the array is spread over its devices.

Every route notes the name of an argument's device, and sends results and gradients back to that
name. So a name that carries its sharding brings them back sharded, with no further code in any
route.
"""

from typing import Self

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._contract.types import Shape


class ShardedDevice(str):
    """A name such as "cpu+cpu:1".

    `shape` is that of the array that had this sharding, or None if the user passed it as `device=`.
    """

    sharding: Sharding
    shape: Shape | None

    def __new__(cls, name: str, sharding: Sharding, shape: Shape | None) -> Self:
        device = super().__new__(cls, name)
        device.sharding, device.shape = sharding, shape
        return device

    def __getnewargs__(self) -> tuple[str, Sharding, Shape | None]:  # type: ignore[override]
        return str(self), self.sharding, self.shape

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def is_split(self) -> bool:
        return not self.sharding.is_fully_replicated

    def sharding_for(self, shape: Shape) -> Sharding:
        """How an array of this shape lies on these devices."""
        sharding = self.sharding
        if self.shape is None:
            try:
                sharding.check_compatible_aval(shape)
                sharding.shard_shape(shape)
            except (ValueError, IndexError) as error:
                raise BridgeValueError(
                    f"An array of shape {shape} cannot have the sharding that was given ({error}). "
                    "Convert it by itself, with a sharding that divides its axes."
                ) from None
        if self.shape in (None, shape):
            return sharding
        if not isinstance(sharding, NamedSharding):
            mesh = jax.sharding.Mesh(sorted(sharding.device_set, key=lambda x: x.id), ("all",))
            return NamedSharding(mesh, PartitionSpec())
        # A batch stays split as it was. Anything else is on every device.
        is_batch = bool(shape) and shape[:1] == (self.shape or ())[:1]
        return sharding.update(spec=PartitionSpec(*tuple(sharding.spec)[: int(is_batch)]))
