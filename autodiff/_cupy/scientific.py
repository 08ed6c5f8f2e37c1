"""`cupyx.scipy`, on the rules of SciPy's functions of the same names.

A rule that only calls its own function again, or the tape's ops, runs on the GPU with CuPy's
function in SciPy's place. Any other runs in SciPy, between a download and an upload.
"""

import functools
import importlib

from gradbridge.adapters._arrays.move import Move
from gradbridge.adapters._contract.errors import BridgeImportError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of
from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import _modes, _scipy, xp
from gradbridge.autodiff._cupy import arrays, sparse
from gradbridge.autodiff._cupy.names import name_of, paths_of
from gradbridge.autodiff._engine.transfer import transfer
from gradbridge.autodiff._ops.arrays import unsupported
from gradbridge.autodiff._scipy.registry import RULES, SciPyRule
from gradbridge.autodiff._scipy.values import SciPyValue, StandIn, each_leaf, is_tracked, tensors_in
from gradbridge.autodiff._tensor import Tensor

_FOURIER = "fft ifft rfft irfft hfft ihfft fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn"
_FILTERS = """
    convolve convolve1d correlate correlate1d gaussian_filter gaussian_filter1d gaussian_laplace
    laplace prewitt sobel uniform_filter uniform_filter1d
"""
_ON_THE_GPU = frozenset(
    [
        *(f"cupyx.scipy.fft.{name}" for name in _FOURIER.split()),
        *(f"cupyx.scipy.ndimage.{name}" for name in _FILTERS.split()),
    ]
)
_AS_OPS: dict[str, Function] = {
    "cupyx.scipy.special.softmax": lambda x, axis=None: xp.softmax(x, axis),
    "cupyx.scipy.special.log_softmax": lambda x, axis=None: xp.log_softmax(x, axis),
}


def twin_of(callee: Function) -> Function | None:
    """SciPy's function of the same name. A class has none, as its objects would live on the CPU."""
    for path in () if isinstance(callee, type) else paths_of(callee):
        if path.startswith("cupyx.scipy."):
            module, _, name = path.removeprefix("cupyx.").rpartition(".")
            try:
                return getattr(importlib.import_module(module), name, None)
            except ImportError as error:
                raise BridgeImportError(
                    f"{path} gets its derivative from the rule for SciPy's, and {module} cannot be "
                    "imported. Install scipy with pip."
                ) from error
    return None


def call(
    callee: Function, twin: Function, args: tuple[SciPyValue, ...], kwargs: dict[str, SciPyValue]
) -> SciPyValue:
    """Call a function of `cupyx.scipy` that has a tracked argument."""
    for path in _AS_OPS.keys() & paths_of(callee):
        return _AS_OPS[path](*args, **kwargs)
    in_scipy = _scipy.replacement(twin)  # which also loads its rule
    others = args[1:], {key: x for key, x in kwargs.items() if key not in ("input", "x")}
    if not _ON_THE_GPU.isdisjoint(paths_of(callee)) and not is_tracked(others):
        with _modes.changed(autocast=None):
            return _rule_for(callee, twin).run(args, kwargs)
    like = tensors_in((args, kwargs))[0]
    args, kwargs = each_leaf(_downloaded, (args, kwargs))
    result = in_scipy(*args, **kwargs)

    def checked(leaf: object) -> SciPyValue:
        if isinstance(leaf, StandIn) or _scipy.belongs(leaf):
            raise unsupported(f"{name_of(callee)}, which returns an object,", "Use SciPy's own")
        return leaf

    return arrays.beside(like, each_leaf(checked, result))


@functools.cache
def _rule_for(callee: Function, twin: Function) -> SciPyRule:
    return SciPyRule(name_of(callee), callee, RULES[twin].body, False, lower=arrays.raw_values)


def _downloaded(leaf: SciPyValue) -> SciPyValue:
    if type(leaf) is Tensor:
        return leaf if leaf._adapter is NUMPY else transfer(leaf, NUMPY, None, None)
    if sparse.is_sparse(leaf):
        return leaf.get()
    return leaf if adapter_of(leaf) in (None, NUMPY) else Move(leaf, NUMPY).array
