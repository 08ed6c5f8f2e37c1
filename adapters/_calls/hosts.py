"""The host's role in `wrap`: how a foreign step joins one library's autograd."""

import abc
from collections.abc import Sequence

from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.skeletons import Skeleton
from gradbridge.adapters._calls.types import Flat
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.types import Array


class Host(abc.ABC):
    """A host hands each step to an `EagerCall` or a `StagedCall`, which does the rest."""

    scales_stages = False  # it has `scale_stage`; else each scaled call is a foreign step

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter

    @abc.abstractmethod
    def apply(
        self, guest: Guest, call: Call, arrays: Sequence[Array]
    ) -> tuple[Sequence[Array], Skeleton]:
        """The outputs, as if an op had computed them from `arrays`, and the rest of the result."""

    def is_eager(self, arrays: Sequence[Array]) -> bool:
        """Whether the arrays are plain values, outside any transformation."""
        return not any(map(self.adapter.traced, arrays))

    def scale_stage(self, call: Call, stage: Flat, arrays: Sequence[Array]) -> list[Array]:
        """`stage(*arrays)`, which makes the call, with `scaling.rescaled` around its backward."""
        raise NotImplementedError("only a host that scales stages is asked")


class AutogradAdapter(Adapter):
    """The adapter of a library with an autograd of its own. The tape serves any other."""

    @abc.abstractmethod
    def guest(self) -> Guest:
        """How a function of the library is differentiated."""

    def host(self) -> Host | None:
        """How a foreign step joins the library's autograd, or None if it joins the tape."""
        return None
