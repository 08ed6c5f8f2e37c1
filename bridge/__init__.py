"""Move arrays and their gradients between array libraries, dtypes and devices."""

import importlib as _importlib
import typing as _typing

from gradbridge import _released as _released
from gradbridge import amp
from gradbridge._bridge import AutodiffBridge
from gradbridge._convert import convert
from gradbridge._trace.listener import trace
from gradbridge._training.averaging import average_gradients
from gradbridge.adapters._contract.backend import Backend
from gradbridge.adapters._contract.errors import BridgeError
from gradbridge.autodiff._interop import sparse as _sparse  # noqa: F401 (registers its kind)
from gradbridge.autodiff._modes import checkpointing, no_grad
from gradbridge.autodiff._tensor import Tensor, tensor
from gradbridge.autodiff._transforms.check import check_grads
from gradbridge.autodiff._transforms.checkpoint import checkpoint
from gradbridge.autodiff._transforms.forward import jvp
from gradbridge.autodiff._transforms.grad import grad, value_and_grad, vjp
from gradbridge.autodiff._transforms.jacobian import hessian, jacobian
from gradbridge.autodiff._transforms.primitive import primitive

if _typing.TYPE_CHECKING:
    from gradbridge._budget import memory_budget
    from gradbridge._wrap.functions import wrap
    from gradbridge._wrap.models import as_module
    from gradbridge._wrap.modules import wrap_module
    from gradbridge.autodiff import xp
    from gradbridge.autodiff._transforms.differentiable.transform import differentiable
else:
    # These load on first use, which halves the time of `import gradbridge`.
    _LATER = {
        "as_module": "._wrap.models",
        "differentiable": ".autodiff._transforms.differentiable.transform",
        "memory_budget": "._budget",
        "wrap": "._wrap.functions",
        "wrap_module": "._wrap.modules",
        "xp": ".autodiff",
    }

    def __getattr__(name: str) -> object:
        if name not in _LATER:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        module = _importlib.import_module(_LATER[name], __name__)
        return globals().setdefault(name, getattr(module, name))

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATER})


__version__ = "0.3.0"

__all__ = [
    "AutodiffBridge",
    "Backend",
    "BridgeError",
    "Tensor",
    "amp",
    "as_module",
    "average_gradients",
    "check_grads",
    "checkpoint",
    "checkpointing",
    "convert",
    "differentiable",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "memory_budget",
    "no_grad",
    "primitive",
    "tensor",
    "trace",
    "value_and_grad",
    "vjp",
    "wrap",
    "wrap_module",
    "xp",
]
