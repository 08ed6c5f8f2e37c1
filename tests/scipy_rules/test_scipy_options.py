"""Random combinations of each rule's options: the gradient is right, or the call is refused.

Each line has an expression over the arrays `a`, `b` and `c`, their shapes, and the choices for its
options. A combination that SciPy itself rejects is passed over.
"""

import os
import warnings

import numpy as np
import optree
import pytest
from scipy import fft, fftpack, integrate, interpolate, linalg, ndimage, signal, special, stats
from scipy.spatial import distance

import gradbridge as gb

DRAWS = 60 if os.environ.get("GRADBRIDGE_ALL_CASES") else 3
SWEEPS = {}
BOTH = [False, True]
EDGES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-wrap", "grid-constant"]
PAIRED_EDGES = [*EDGES, ("wrap", "nearest"), ("constant", "mirror")]
AXES = [None, (0, 1), (1, 0), (-1, 0), (2, 0), (0,), 1]
IMAGES = [[(4, 5)], [(1, 6)], [(3, 2, 4)], [(0, 3)]]
NORMS = [None, "ortho", "forward"]


def sweep(
    module, names, shapes, form=lambda f, *arrays, **options: f(*arrays, **options), **choices
):
    for name in names.split():
        SWEEPS[f"{getattr(module, '__name__', 'normal')}.{name}"] = (
            getattr(module, name),
            shapes,
            form,
            choices,
        )


def dominant(f, a, *others, **options):
    return f(a + 4 * np.eye(*a.shape[-2:]) if a.ndim > 1 else a + 4, *others, **options)


def called(f, *arrays, nu=None, **options):
    """An interpolant of the second array, on knots from the first, at the third."""
    knots, values, points = arrays
    made = f(np.arange(len(knots)) + knots / 9, values, **options)
    return made(points * 2 + 1, *([] if nu is None else [nu]))


sweep(
    ndimage,
    "gaussian_filter",
    IMAGES,
    sigma=[0, 0.7, (0.3, 2), (1.5, 0)],
    order=[0, 1, (2, 1)],
    mode=PAIRED_EDGES,
    cval=[0, 2],
    truncate=[4, 1.3],
    radius=[None, None, 1, (3, None), (0, 7)],
    axes=AXES,
)
sweep(ndimage, "gaussian_laplace", IMAGES, sigma=[0.1, (0.3, 2)], mode=PAIRED_EDGES, axes=AXES)
sweep(ndimage, "laplace", IMAGES, mode=PAIRED_EDGES, cval=[0, 2], axes=AXES)
sweep(ndimage, "sobel prewitt", IMAGES, axis=[0, -1], mode=PAIRED_EDGES, cval=[0, 2])
sweep(
    ndimage,
    "uniform_filter",
    IMAGES,
    size=[1, 4, (2, 7)],
    origin=[0, -1, (0, 2)],
    mode=PAIRED_EDGES,
    axes=AXES,
)
sweep(ndimage, "uniform_filter1d", IMAGES, size=[1, 4, 9], origin=[0, -1], mode=EDGES, axis=[0, -1])
sweep(
    ndimage,
    "gaussian_filter1d",
    IMAGES,
    sigma=[0.2, 2],
    order=[0, 1, 3],
    radius=[None, 0, 9],
    mode=EDGES,
    axis=[0, -1],
)
sweep(
    ndimage,
    "convolve correlate",
    [[(4, 5), (2, 3)], [(2, 3), (4, 3)], [(3, 2, 4), (2, 2)], [(4, 5), (4,)]],
    origin=[0, -1, (0, 1)],
    mode=EDGES,
    cval=[0, 2],
    axes=AXES,
)
sweep(
    ndimage,
    "convolve1d correlate1d",
    [[(4, 5), (2,)], [(2, 3), (7,)]],
    origin=[0, -1],
    mode=EDGES,
    axis=[0, -1],
)
RESAMPLING = {"order": range(6), "mode": EDGES, "cval": [0, 2], "prefilter": BOTH}
LONG = [*IMAGES, [(2, 210)]]
sweep(ndimage, "zoom", LONG, zoom=[1, 0.4, (1, 2.3), (0.1, 1)], grid_mode=BOTH, **RESAMPLING)
sweep(ndimage, "shift", LONG, shift=[0, 0.5, (-1.2, 7), (0, -333.3)], **RESAMPLING)

PAIRS = [[(5,), (2,)], [(2,), (5,)], [(4, 3), (2, 2)], [(1, 3), (4, 2)], [(), ()], [(0,), (2,)]]
WINDOWS = ["full", "same", "valid"]
sweep(signal, "convolve correlate", PAIRS, mode=WINDOWS, method=["auto", "direct", "fft"])
sweep(signal, "fftconvolve oaconvolve", [*PAIRS, [(4, 3), (4, 2)]], mode=WINDOWS, axes=AXES)
sweep(
    signal,
    "convolve2d correlate2d",
    [[(4, 3), (2, 2)], [(2, 2), (4, 3)], [(1, 3), (1, 2)]],
    mode=WINDOWS,
    boundary=["fill", "wrap", "symm"],
    fillvalue=[0, 2],
)
FILTERS = [[(3,), (2,), (12, 11)], [(1,), (3,), (14,)], [(2,), (1,), (1, 13)], [(), (), (9,)]]


def stable(f, b, a, *others, **options):
    return f(b, a / 9 + (np.arange(a.size) == 0).reshape(a.shape), *others, **options)


sweep(signal, "lfilter", FILTERS, stable, axis=[0, -1])
sweep(signal, "lfilter_zi tf2ss normalize", [each[:2] for each in FILTERS], stable)
PADS = {"axis": [0, -1], "padtype": ["odd", "even", "constant", None], "padlen": [None, 0, 4]}
sweep(signal, "filtfilt", FILTERS, stable, **PADS)


def sections(f, sos, x, **options):
    return f(sos * [1, 1, 1, 0, 0.1, 0.1] + [0, 0, 0, 1, 0, 0], x, **options)


SECTIONS = [[(2, 6), (17, 2)], [(6,), (12,)], [(1, 6), (0,)]]
sweep(signal, "sosfilt", SECTIONS, sections, axis=[0, -1])
sweep(signal, "sosfiltfilt", SECTIONS, sections, **PADS)

ONE_AXIS = {"n": [None, 1, 3, 8], "axis": [0, -1]}
SIZES = [None, (3, 6), (-1, 2), 4, (2,)]
sweep(fft, "fft ifft rfft irfft hfft ihfft", IMAGES, norm=NORMS, **ONE_AXIS)
sweep(fft, "fftn ifft2 rfftn irfftn irfft2 hfftn ihfft2", IMAGES, s=SIZES, axes=AXES, norm=NORMS)
sweep(fft, "fftshift ifftshift", IMAGES, axes=AXES)
COSINES = {"type": [1, 2, 3, 4], "norm": NORMS}
sweep(fft, "dct idct dst idst", IMAGES, orthogonalize=[None, *BOTH], **ONE_AXIS, **COSINES)
sweep(fft, "dctn idstn", IMAGES, s=SIZES, axes=AXES, orthogonalize=[None, *BOTH], **COSINES)
sweep(fftpack, "fft ifft rfft irfft", IMAGES, **ONE_AXIS)
sweep(fftpack, "fftn ifft2", IMAGES, shape=SIZES, axes=AXES)
sweep(fftpack, "dct idst", IMAGES, **ONE_AXIS, **COSINES)
sweep(fftpack, "idctn dstn", IMAGES, shape=SIZES, axes=AXES, **COSINES)

SQUARES = [[(3, 3)], [(1, 1)], [(2, 3, 3)], [(0, 0)], [()]]
MATRICES = [*SQUARES, [(4, 2)], [(2, 4)], [(3,)]]
SIDES = [(3,), (3, 2), (2, 3, 1), (3, 3), (3, 0), ()]
SYSTEMS = [[a, b] for (a,) in SQUARES[:3] for b in SIDES]
STRUCTURES = [None, "gen", "sym", "her", "pos", "diagonal", "tridiagonal", "upper triangular"]
sweep(linalg, "solve", SYSTEMS, dominant, lower=BOTH, assume_a=STRUCTURES, transposed=BOTH)
sweep(linalg, "inv", SQUARES, dominant)
sweep(
    linalg, "solve_triangular", SYSTEMS, dominant, trans=[0, "T", 2], lower=BOTH, unit_diagonal=BOTH
)
sweep(linalg, "cholesky cho_factor", SQUARES, dominant, lower=BOTH)
sweep(
    linalg,
    "cho_solve",
    SYSTEMS,
    lambda f, a, b, lower: f(dominant(linalg.cho_factor, a, lower=lower), b),
    lower=BOTH,
)
sweep(
    linalg,
    "lu_solve",
    SYSTEMS,
    lambda f, a, b, trans: f(dominant(linalg.lu_factor, a), b, trans),
    trans=[0, 1, 2],
)
sweep(linalg, "lu", MATRICES, permute_l=BOTH, p_indices=BOTH)
BANDS = [[a, b] for a in [(3, 3), (2, 3), (1, 3), (2, 2, 3), (3, 1)] for b in [*SIDES, (1,)]]
sweep(
    linalg,
    "solve_banded",
    BANDS,
    lambda f, ab, b, lu: f(lu, ab + 4 * (np.arange(ab.shape[-2]) == lu[1])[:, None], b),
    lu=[(1, 1), (0, 1), (2, 0), (0, 0)],
)
sweep(
    linalg,
    "solveh_banded",
    BANDS,
    lambda f, ab, b, lower: f(ab + 9 * np.eye(ab.shape[-2])[lower - 1][:, None], b, lower=lower),
    lower=BOTH,
)
sweep(linalg, "det expm logm sqrtm sinm coshm svdvals", MATRICES, dominant)
sweep(
    linalg,
    "norm",
    MATRICES,
    ord=[None, 1, 2, -2, 3, 0, np.inf, "fro", "nuc"],
    axis=[None, 0, (1, 0)],
    keepdims=BOTH,
)
sweep(linalg, "pinv", MATRICES, rtol=[None, 0.5], return_rank=BOTH)
sweep(linalg, "pinvh", SQUARES, rtol=[None, 0.5], lower=BOTH)
sweep(
    linalg,
    "lstsq",
    [[(4, 2), (4,)], [(2, 4), (2, 3)], [(3, 3), (3, 1)], [(0, 2), (0,)]],
    cond=[None, 0.6],
    lapack_driver=[None, "gelss"],
)
sweep(linalg, "svd", MATRICES, full_matrices=[False], compute_uv=BOTH)
sweep(linalg, "qr", MATRICES, mode=["full", "r", "economic"], pivoting=BOTH)
sweep(
    linalg,
    "eigvalsh",
    [*SQUARES, [(3, 3), (3, 3)], [(2, 3, 3), (3, 3)]],
    lambda f, a, b=None, **k: f(a, None if b is None else b + 4 * np.eye(3), **k),
    lower=BOTH,
    type=[1, 2, 3],
    subset_by_index=[None, None, (1, 2)],
    subset_by_value=[None, None, (0, np.inf), (50, 60)],
)
sweep(
    linalg, "eigvals", [*SQUARES, [(3, 3), (3, 3)], [(2, 3, 3), (3, 3)]], homogeneous_eigvals=BOTH
)
sweep(linalg, "solve_sylvester", [[(3, 3), (2, 2), (3, 2)], [(2, 3, 3), (1, 1), (3, 1)]], dominant)
EQUATIONS = [[(3, 3), (3, 3)], [(2, 3, 3), (3, 3)], [(), ()], [(1, 1), (1, 1)]]
sweep(linalg, "solve_continuous_lyapunov", EQUATIONS, dominant)
sweep(linalg, "solve_discrete_lyapunov", EQUATIONS, dominant, method=[None, "direct", "bilinear"])
sweep(
    linalg,
    "solve_continuous_are solve_discrete_are",
    [[(3, 3), (3, 1), ()], [(2, 3, 3), (3, 1), (1, 1)], [(3, 3), (3, 1), (1,)]],
    lambda f, a, b, r, **k: f(a, b, np.eye(3), abs(r) + 1, **k),
    e=[None, np.tri(3)],
    s=[None, np.full((3, 1), 0.1)],
    balanced=BOTH,
)
sweep(linalg, "toeplitz hankel block_diag", [[(3,)], [(3,), (2,)], [(2, 3), (2,)], [()], [(0,)]])
sweep(linalg, "circulant", [[(3,)], [(2, 3)], [()]])

SAMPLES = [[(4, 5)], [(5,), (5,)], [(4, 5), (4, 5)], [(2, 5), (5,)], [(1, 2)], [(4, 5), (1, 5)]]
STEPS = [1.0, 0.3, np.full((4, 1), 0.5), np.linspace(1, 2, 4)]
sweep(integrate, "trapezoid simpson", SAMPLES, dx=STEPS, axis=[0, -1])
sweep(integrate, "cumulative_trapezoid", SAMPLES, dx=STEPS, axis=[0, -1], initial=[None, 0])

CURVES = [[(5,), (5,), (3,)], [(4,), (4, 4), ()], [(2,), (3, 2), (2, 2)], [(3,), (3, 2), (0,)]]
sweep(
    interpolate,
    "interp1d",
    CURVES,
    called,
    kind=["linear", "nearest", "nearest-up", "zero", "slinear", "cubic", "previous", "next", 1],
    axis=[0, -1],
    bounds_error=[False],
    fill_value=["extrapolate", 2.0, (1.0, 2.0), np.arange(4.0)],
    assume_sorted=BOTH,
)
sweep(
    interpolate,
    "CubicSpline",
    CURVES,
    called,
    axis=[0, -1],
    bc_type=["not-a-knot", "natural", ("clamped", "not-a-knot"), ((1, 2.0), (2, 1.0))],
    extrapolate=[None, False, "periodic"],
    nu=[0, 1, 3, 4],
)
sweep(
    interpolate,
    "interpn",
    [[(3, 4), (5, 2)], [(3, 4, 2), (2,)], [(1, 4), (2, 1, 2)]],
    lambda f, y, x, sign, **k: f([sign * np.linspace(-1, 1, n) for n in y.shape[:2]], y, x, **k),
    sign=[1, -1],
    method=["linear", "nearest"],
    bounds_error=[False],
    fill_value=[None, 2.0],
)

METRICS = [
    "euclidean",
    "sqeuclidean",
    "cityblock",
    "chebyshev",
    "minkowski",
    "cosine",
    "correlation",
]
WEIGHTS = [None, [1.0, 2, 0.5], [1.0, 0, 2]]
sweep(distance, "cdist", [[(2, 3), (4, 3)], [(0, 3), (1, 3)]], metric=METRICS, w=WEIGHTS)
sweep(
    distance, "pdist", [[(4, 3)], [(1, 3)]], metric=["minkowski"], p=[0.5, 1, 3, np.inf], w=WEIGHTS
)
sweep(distance, " ".join(METRICS), [[(3,), (3,)], [(3,), (1,)], [(2, 3), (2, 3)]], w=WEIGHTS)
sweep(distance, "squareform", [[(6,)], [(3, 3)], [(0,)]], checks=[False], force=["no", "tovector"])

sweep(
    special,
    "logsumexp",
    [[(3, 4)], [()], [(0, 2)]],
    axis=[None, 0, (1, 0), ()],
    b=[None, -2.0, np.arange(4.0)],
    keepdims=BOTH,
    return_sign=BOTH,
)
sweep(special, "softmax log_softmax", [[(3, 4)], [()]], axis=[None, 0, (1, 0)])
sweep(
    stats.multivariate_normal,
    "pdf logpdf",
    [[(3,), (3,)], [(2, 1, 3), (3,)], [(4,), ()], [(4, 1), (1,)], [(), (3,)]],
    cov=[1, 2.5, [1.0, 2, 3], np.eye(3) + 0.2],
    allow_singular=BOTH,
)


def vector(result):
    leaves = [np.ravel(each) for each in optree.tree_leaves(result)]
    return np.concatenate([[], *leaves])


def verdict(function, arrays, rng):
    """Either "right" or "refused", or None where there is nothing to compare with."""
    steps = [1e-6 * rng.standard_normal(each.shape) for each in arrays]
    try:
        value, low, high = (
            vector(function(*(x + sign * step for x, step in zip(arrays, steps, strict=True))))
            for sign in (0, -1, 1)
        )
    except Exception:
        return None
    change = (high - low) / 2
    used = np.isfinite(change) & np.isfinite(value)
    if np.abs((high - value - change)[used]).max(initial=0) > 1e-9:  # it is not smooth here
        return None
    weights = rng.standard_normal(used.sum()) * (1 + 0.5j)

    def total(*arrays):
        return np.real(vector(function(*arrays))[used] @ weights)

    try:
        found = gb.grad(gb.differentiable(total), tuple(range(len(arrays))))(*arrays)
    except gb.BridgeError:
        return "refused"
    ours = sum(np.vdot(grad, step).real for grad, step in zip(found, steps, strict=True))
    np.testing.assert_allclose(ours, np.real(change[used] @ weights), 1e-4, 1e-11)
    return "right"


def draw(name, rng):
    target, shapes, form, choices = SWEEPS[name]
    options = {key: values[rng.integers(len(values))] for key, values in choices.items()}
    arrays = [np.array(rng.standard_normal(x)) for x in shapes[rng.integers(len(shapes))]]
    if rng.random() < 0.2:
        arrays[0] = np.array(arrays[0] + 1j * rng.standard_normal(arrays[0].shape))
    return lambda *arrays: form(target, *arrays, **options), arrays, options


@pytest.mark.parametrize("name", SWEEPS)
def test_an_option_is_right_or_refused(name):
    rng, right = np.random.default_rng(0), 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(30 * DRAWS):
            function, arrays, options = draw(name, rng)
            print(options, [(each.shape, each.dtype) for each in arrays])
            right += verdict(function, arrays, rng) == "right"
            if right == DRAWS:
                break
    assert right
