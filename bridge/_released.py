"""The private modules that released pickles name. Importing this lets pickle find them again."""

import sys

from gradbridge._trace import report
from gradbridge._training import scaler
from gradbridge.adapters._contract import backend, errors

sys.modules.update(
    {
        "gradbridge._report": report,
        "gradbridge._scaler": scaler,
        "gradbridge.adapters._backend": backend,
        "gradbridge.adapters._errors": errors,
    }
)
