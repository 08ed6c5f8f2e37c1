"""What pickles name: public paths now, and the private modules of earlier releases."""

import sys

from gradbridge._bridge import AutodiffBridge
from gradbridge._trace import report
from gradbridge._training import scaler
from gradbridge.adapters._contract import backend, errors
from gradbridge.autodiff._tensor import Tensor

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
