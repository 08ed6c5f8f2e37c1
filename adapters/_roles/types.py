"""Names for what passes between an adapter and the default roles."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradbridge.adapters._contract.types import Array

LinearMap: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]  # None stands for zeros
PartialShape: TypeAlias = tuple[int | None, ...]  # None for a size that varies from run to run
