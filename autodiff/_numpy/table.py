"""The table of our versions of NumPy's functions, by path, such as "linalg.norm".

`dispatch.py` passes our version the arguments that NumPy requires by position, and the others by
NumPy's names. Our version need not take them all: any other that is not at its default is refused.
"""

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.operands import array_of
from gradbridge.autodiff._ops import fourier, indexing, products, shapes
from gradbridge.autodiff._ops.arrays import is_complex
from gradbridge.autodiff._ops.reductions import count_of

_AS_IN_XP = """
    argmax argmin astype broadcast_arrays broadcast_to count_nonzero cumulative_prod cumulative_sum
    diff dot einsum expand_dims flip imag isin matrix_transpose meshgrid moveaxis nonzero pad real
    repeat result_type roll searchsorted squeeze take_along_axis tensordot tile tril triu
    unstack
"""
_AS_IN_XP_LINALG = """
    cholesky cross det diagonal eigh eigvalsh inv matmul matrix_norm matrix_power
    matrix_transpose norm outer qr slogdet solve svdvals tensordot trace vecdot vector_norm
"""
_AS_IN_FOURIER = """
    fft fft2 fftn fftshift hfft ifft ifft2 ifftn ifftshift ihfft irfft irfft2 irfftn rfft rfft2
    rfftn
"""

FUNCTIONS: dict[str, Function] = {
    **{name: getattr(xp, name) for name in _AS_IN_XP.split()},
    **{f"linalg.{name}": getattr(xp.linalg, name) for name in _AS_IN_XP_LINALG.split()},
    **{f"fft.{name}": getattr(fourier, name) for name in _AS_IN_FOURIER.split()},
    "cumprod": xp.cumulative_prod,
    "cumsum": xp.cumulative_sum,
    "diagonal": indexing.diagonal,
    "outer": products.outer,
    "swapaxes": shapes.swapaxes,
    "transpose": xp.permute_dims,
    "shape": lambda a: array_of(a).shape,
    "ndim": lambda a: array_of(a).ndim,
    "size": lambda a, axis=None: count_of(array_of(a).shape, axis),
    "iscomplexobj": lambda x: is_complex(array_of(x)),
    "isrealobj": lambda x: not is_complex(array_of(x)),
}

# These give masks, counts, indices or text, so NumPy may run them on a tracked Tensor's values.
WITHOUT_GRADIENT = frozenset(
    """
    allclose argpartition argwhere array_equal array_equiv array2string digitize flatnonzero isclose
    iscomplex isneginf isposinf isreal lexsort linalg.matrix_rank nanargmax nanargmin
    diag_indices_from tril_indices_from triu_indices_from array_repr array_str common_type
    einsum_path min_scalar_type
    """.split()  # noqa: SIM905
)


def numpy(function: Function) -> Function:
    """A decorator that registers a function as our version of NumPy's function of the same name."""
    FUNCTIONS[function.__name__] = function
    return function
