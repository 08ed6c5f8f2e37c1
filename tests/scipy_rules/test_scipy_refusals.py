"""What has no derivative is refused by name, and what needs none runs as SciPy's own."""

import types
import warnings

import numpy as np
import pytest
import torch
from libraries import run_python
from scipy import (
    fft,
    integrate,
    interpolate,
    linalg,
    ndimage,
    optimize,
    signal,
    sparse,
    special,
    stats,
)
from scipy.sparse import linalg as sparse_linalg
from scipy.spatial import distance
from scipy.spatial.transform import Rotation

import gradbridge as gb

X = np.array([1.0, 2.0, 3.0])
RANK_ONE = np.ones((3, 3))
TURN = np.array([[1.0, 2.0], [-3.0, 1.0]])
SHARED = sparse.lil_array((3, 3))


def path_laplacian(x):
    """Singular, though rounding may leave its last pivot at 1e-16."""
    steps = sparse.diags_array([1.0, -1.0], offsets=[0, 1], shape=(3, 4))
    return (steps.T @ sparse.diags_array(x * 0.137) @ steps).tocsc()


def into_shared(x):
    SHARED[0, 0] = x[0]


def into_transposed(x):
    matrix = sparse.csr_array(RANK_ONE * x)
    flipped = matrix.T
    matrix[0, 1] = x[0]
    return flipped.sum()


def into_plain_twin(x):
    matrix = sparse.csr_array(RANK_ONE)
    flipped = matrix.T
    matrix *= x[0]
    return flipped.sum()


def grid_after_a_write(x):
    values = 2 * x
    grid = interpolate.RegularGridInterpolator([X], values)
    values[0] = 0
    return grid([1.5])[0]


def bands_after_a_write(x):
    bands = x[None] * 2
    matrix = sparse.dia_array((bands, [0]), shape=(3, 3))
    bands[0] *= x
    return matrix @ X


def stored_by_a_rate(x):
    tank = types.SimpleNamespace()

    def rate(t, y):
        tank.flux = x[0] - y
        return tank.flux

    return switched(rate) + tank.flux[0]


def switched(rate):
    return integrate.solve_ivp(rate, (0, 2), [0.0]).y[0, -1]


def decay(x):
    return integrate.solve_ivp(lambda t, y: -x * y, (0, 1), np.ones(3)).y


REFUSED = [
    (lambda x: special.struve(0, x), "scipy.special.struve has no derivative"),
    (lambda x: special.jv(x, 1.0), "jv with a tracked v"),
    (lambda x: special.gammainc(x, 1.0), "gammainc with a tracked a"),
    (lambda x: special.j0(x, out=np.zeros(3)), "j0.*out"),  # NumPy 2.3 words it otherwise
    (lambda x: special.ive(0, x * 1j), "ive of a complex number"),
    (lambda x: stats.gamma.cdf(1.0, x), "gamma.cdf with a tracked a"),
    (lambda x: stats.rice.pdf(x, 1.0), "scipy.stats.rice.pdf"),
    (lambda x: stats.norm(x).var(), "var has no derivative"),
    (lambda x: stats.poisson.ppf(0.5, x), "ppf with a tracked mu"),
    (lambda x: stats.multivariate_normal.pdf(X, x, RANK_ONE, True), "singular covariance"),
    (lambda x: linalg.schur(np.diag(x)), "scipy.linalg.schur"),
    (lambda x: linalg.blas.ddot(x, x), "ddot"),
    (lambda x: linalg.qr(np.diag(x), mode="raw"), 'mode="raw"'),
    (lambda x: linalg.eig(np.diag(x), left=True), "eig with left="),
    (lambda x: linalg.lu_solve(linalg.lu_factor(RANK_ONE * x), X), "lu_solve .* singular"),
    (lambda x: linalg.sqrtm(np.diag(x - 1)), "sqrtm .* singular"),
    (lambda x: linalg.logm(np.diag(x - 1.5)), "logm with an eigenvalue on the negative"),
    (lambda x: linalg.solve_sylvester(np.diag(x), -np.diag(x), RANK_ONE), "singular"),
    (lambda x: linalg.solve_discrete_lyapunov(np.diag(x), RANK_ONE, "bilinear"), "singular"),
    (lambda x: sparse_linalg.spsolve(sparse.diags_array(x - 1).tocsr(), X), "spsolve .* singular"),
    (lambda x: sparse_linalg.spsolve(path_laplacian(x), np.ones(4)), "spsolve .* singular"),
    (lambda x: sparse_linalg.splu(sparse.csc_array(RANK_ONE * x)), "splu .* singular"),
    (lambda x: sparse_linalg.splu(sparse.diags_array(x).tocsc()).U, "attribute U"),
    (lambda x: sparse_linalg.cg(sparse.diags_array(x), X, maxiter=1), "cg did not converge"),
    (lambda x: sparse_linalg.eigsh(sparse.diags_array(x), 1), "eigsh"),
    (lambda x: sparse.diags_array(x).tocsr().max(), "csr_array.max"),
    (lambda x: sparse.csr_array(np.diag(x)).data, "tracked zeros"),
    (lambda x: sparse.diags_array(x) + 1, "Adding a number"),
    (lambda x: sparse.diags_array(x) @ np.ones(4), "shapes that match"),
    (into_transposed, "shares its values"),
    (into_plain_twin, "shares its values, with"),
    (lambda x: sparse_linalg.spilu(sparse.diags_array(x).tocsc()).solve(X).sum(), "preconditioner"),
    (
        lambda x: sparse_linalg.gmres(sparse_linalg.LinearOperator((3, 3), lambda v: 2.0 * v), x),
        "no rmatvec",
    ),
    (lambda x: -sparse_linalg.LinearOperator((3, 3), lambda v: x * v), "Arithmetic with a"),
    (lambda x: linalg.solve_sylvester(TURN * x[0], TURN, TURN * 1j), "SciPy solves wrongly"),
    (lambda x: distance.pdist(np.eye(3), "minkowski", p=x[1]), "with a tracked p"),
    (lambda x: distance.pdist(RANK_ONE, lambda u, v: u @ x), "pdist has no derivative"),
    (stored_by_a_rate, "solve_ivp stored"),
    (into_shared, "others may still use"),
    (lambda x: fft.dct(x + 1j, orthogonalize=True), "orthogonalize="),
    (lambda x: signal.filtfilt([1, 2], [1, 0.1], x, method="gust"), "filtfilt with method="),
    (lambda x: ndimage.gaussian_filter(x, 1.0, output=np.zeros(3)), "with output="),
    (lambda x: ndimage.gaussian_filter(X, x[0]), "with a tracked sigma"),
    (lambda x: ndimage.median_filter(x, 2), "scipy.ndimage.median_filter"),
    (grid_after_a_write, "after a write"),
    (bands_after_a_write, "dia_array made of tracked values was used after a write"),
    (lambda x: Rotation.from_euler("z", x[0]).as_euler("zxz"), "gimbal lock"),
    (lambda x: Rotation.from_rotvec(x).reduce(), "reduce has no derivative"),
    (lambda x: ndimage.zoom(X, x[1]), "with a tracked zoom"),
    (lambda x: linalg.solve_continuous_are(0 * x[0], 1, 0, 1), "singular"),
    (lambda x: interpolate.interp1d(X, x, "quadratic")(1.5), "kind=2"),
    (lambda x: interpolate.interp1d(X[::-1], x, assume_sorted=True), "not sorted"),
    (lambda x: interpolate.CubicSpline(X, x).roots(), "CubicSpline.roots"),
    (lambda x: interpolate.interpn([X], x, [1.5], "slinear"), "method='slinear'"),
    (lambda x: distance.euclidean(x * 1j, X), "euclidean of complex"),
    (lambda x: distance.cdist(x[None], RANK_ONE, "canberra"), "metric='canberra'"),
    (lambda x: integrate.solve_ivp(lambda t, y: y * y, (0, 2), x), "solve_ivp failed"),
    (lambda x: integrate.odeint(lambda y, t: -x * y, X, [0, 50], mxstep=3), "odeint failed"),
    (lambda x: optimize.root(lambda y: y * y + x, X).x, "root did not converge"),
    (lambda x: optimize.fsolve(lambda y: np.exp(y) + x, X), "fsolve did not converge"),
    (
        lambda x: optimize.fsolve(lambda y: [y[0] - 1e6, y[1] ** 2 + x[0] / 1e3], [1e6, 1]),
        "not conv",
    ),
    (lambda x: optimize.root(lambda y: RANK_ONE @ (y - x), X).x, "is singular"),
    (lambda x: optimize.root(lambda y: y - x, [0.0], method="lm").x, "more equations"),
    (lambda x: optimize.root(lambda y: x * y**3 - 1, X).fjac.sum(), "fjac"),
    (lambda x: optimize.brentq(lambda y: np.sign(y - x[0]) + y / 9, 0, 3), "did not converge"),
    (lambda x: optimize.brentq(lambda y: y**5 - x[1], 0, 9, maxiter=2, disp=False), "not converge"),
    (lambda x: optimize.brentq(lambda y: np.mean(x < y) - 0.5, 0, 9), "jumps past zero"),
    (lambda x: optimize.minimize(lambda y: np.sum((y - x) ** 2), X).x, "scipy.optimize.minimize"),
]


@pytest.mark.parametrize(("function", "words"), REFUSED, ids=[words for _, words in REFUSED])
def test_refused_by_name(function, words):
    with warnings.catch_warnings(), pytest.raises(gb.BridgeError, match=words):
        warnings.simplefilter("ignore")  # SciPy's own, of the same faults
        gb.grad(gb.differentiable(function))(X)
    assert type(SHARED) is sparse.lil_array and not SHARED.nnz


def test_bad_arguments_get_scipys_own_errors():
    with pytest.raises(linalg.LinAlgError):
        gb.vjp(gb.differentiable(lambda x: linalg.cho_factor(-np.diag(x))), X)
    with pytest.raises(ValueError, match="above the interpolation range"):
        gb.vjp(gb.differentiable(lambda x: interpolate.interp1d(X, x)(4.0)), X)


@pytest.mark.parametrize(
    "solver", [lambda x: decay(x).sum(), lambda x: optimize.fsolve(lambda y: y**3 - x, X)[0]]
)
def test_a_solvers_second_derivative_is_refused(solver):
    with pytest.raises(gb.BridgeError, match="no second derivative"):
        gb.hessian(gb.differentiable(solver))(X)


def test_what_is_not_tracked_is_scipys_own():
    @gb.differentiable
    def scaled(x):
        with gb.no_grad():
            smoothed = ndimage.median_filter(x, 2)
        buffer = np.zeros_like(x)
        ndimage.uniform_filter(X, 3, output=buffer)
        falls = integrate.solve_ivp(lambda t, y: -y, (0, 1), [1.0], events=lambda t, y: y[0] - 0.5)
        best = optimize.minimize_scalar(lambda y: (y - 2) ** 2).x
        assert type(sparse.eye_array(2) @ sparse.csr_array(np.eye(2))) is sparse.csr_array
        return np.sum(x * smoothed * buffer) * falls.t_events[0][0] * best

    expected = ndimage.median_filter(X, 2) * ndimage.uniform_filter(X, 3) * np.log(2) * 2
    np.testing.assert_allclose(gb.grad(scaled)(X), expected, rtol=1e-2)


def test_a_tensor_over_torch_moves_to_the_host():
    grad = gb.grad(gb.differentiable(lambda x: special.j0(x).sum()))(torch.tensor(X))
    np.testing.assert_allclose(grad.numpy(), -special.j1(X))


def test_a_tensor_on_a_gpu_is_told_so(monkeypatch):
    x = gb.tensor(torch.tensor(X), requires_grad=True)
    monkeypatch.setattr(type(x._adapter), "device_of", lambda self, array: "cuda:0")
    with pytest.raises(gb.BridgeError, match=r"expm runs only on the host.* on cuda:0"):
        gb.differentiable(lambda x: linalg.expm(x))(x)


def test_only_the_parts_of_scipy_in_use_are_loaded():
    printed = run_python("""
        import sys, numpy as np, gradbridge as gb
        gb.grad(gb.differentiable(lambda x: gb.xp.special.softmax(x)[0]))(np.ones(2))
        print("scipy" in sys.modules)
        from gradbridge.autodiff._scipy import replacement
        from scipy.linalg import expm
        gb.grad(lambda x: replacement(expm)(x).sum())(np.eye(2))
        print([part for part in ("stats", "signal", "optimize") if f"scipy.{part}" in sys.modules])
    """)
    assert printed == "False\n[]\n"


def test_issparse_answers_before_any_other_sparse_call():
    printed = run_python("""
        import numpy as np, gradbridge as gb
        from gradbridge.autodiff._scipy import replacement
        from scipy.sparse import issparse
        print(replacement(issparse)(gb.tensor(np.ones(2), requires_grad=True)))
    """)
    assert printed == "False\n"


def test_a_special_function_without_the_decorator_names_it():
    with pytest.raises(gb.BridgeError, match=r"j0 has no derivative here.*gb\.differentiable"):
        gb.grad(special.j0)(1.0)
    np.testing.assert_allclose(gb.grad(gb.differentiable(special.j0))(1.0), -special.j1(1.0))
