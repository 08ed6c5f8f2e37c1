"""NumPy's, SciPy's and CuPy's own functions, on Tensors."""

from gradbridge.autodiff._numpy import dispatch as dispatch
from gradbridge.autodiff._numpy import shapes as shapes
