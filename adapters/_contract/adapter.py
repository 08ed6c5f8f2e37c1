"""The interface behind which each array library stands."""

from gradbridge.adapters._contract.autograd import AutogradRole
from gradbridge.adapters._contract.edits import EditRole
from gradbridge.adapters._contract.models import ModelRole
from gradbridge.adapters._contract.precision import PrecisionRole
from gradbridge.adapters._contract.streams import StreamRole


class Adapter(EditRole, StreamRole, AutogradRole, ModelRole, PrecisionRole):
    """One array library. Subclass this, and override what the library does its own way.

    A library that follows the array API standard needs only `name`, `xp` and `owns`. The members
    stand in a file per role: `ArrayRole` for arrays and moves, `KernelRole` for the tape,
    `EditRole` for noticing writes, `StreamRole` for CUDA, `AutogradRole` for a library's own
    differentiation, `PrecisionRole` for scaling and watching that, and `ModelRole` for its pytrees
    and neural networks.
    """

    def __repr__(self) -> str:
        return f"<{self.name} adapter>"
