"""What pickles name: public paths, this module, and the private modules of earlier releases.

A name in `_STORED` may move to another module, but it and the attributes that it pickles must last.
"""

import pkgutil
import sys

from gradbridge._bridge import AutodiffBridge
from gradbridge._trace import report
from gradbridge._training import scaler
from gradbridge.adapters._contract import backend, errors
from gradbridge.adapters._contract.portable import stored
from gradbridge.autodiff import _modes
from gradbridge.autodiff._tensor import Tensor

# Most of these modules load on first use, and so mark their own names with `stored`.
_STORED = {
    "_wrap.models": ["_CrossingModel"],
    "_wrap.modules": ["_Apply"],
    "adapters._contract.models": ["Number", "Text"],
    "adapters._contract.portable": ["_behind"],
    "adapters._jax.model_kinds": ["Equinox", "Linen", "Nnx", "Slot", "_Opaque"],
    "adapters._jax.model_methods": ["LayerPaths"],
    "adapters._jax.models": ["JaxModel"],
    "adapters._torch.foreign_module": ["ForeignModule", "Part", "_blank"],
    "adapters._torch.module": ["PureModule"],
    "adapters._torch.module_views": ["OutOfDate"],
    "autodiff._modes": ["Mode", "_start_autocast", "_start_checkpointing", "_start_no_grad"],
}


def __getattr__(name: str) -> object:
    for module, names in _STORED.items():
        if name in names:
            return pkgutil.resolve_name(f"gradbridge.{module}:{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


sys.modules.update(
    {
        "gradbridge._report": report,
        "gradbridge._scaler": scaler,
        "gradbridge.adapters._backend": backend,
        "gradbridge.adapters._errors": errors,
    }
)

Tensor.__module__ = AutodiffBridge.__module__ = backend.Backend.__module__ = "gradbridge"
scaler.LossScaler.__module__ = scaler.ScalerState.__module__ = "gradbridge.amp"
for _name in _STORED["autodiff._modes"]:
    stored(getattr(_modes, _name))
