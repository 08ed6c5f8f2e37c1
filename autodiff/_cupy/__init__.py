"""Code that is written in CuPy, on Tensors.

CuPy hands a Tensor only its ufuncs, so `gb.differentiable` sends its other calls here. A function
of `cupy` runs as NumPy's of the same name does, and one of `cupyx.scipy` on SciPy's rule. Nothing
here imports CuPy: a callee is recognised in the modules that the caller has loaded.
"""

from gradbridge.autodiff._cupy.dispatch import ATTRIBUTES, replacement
from gradbridge.autodiff._cupy.names import belongs
from gradbridge.autodiff._cupy.sparse import is_sparse, operate

__all__ = ["ATTRIBUTES", "belongs", "is_sparse", "operate", "replacement"]
