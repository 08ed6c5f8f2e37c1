"""The table: each case is ordinary SciPy code, and the arrays to differentiate it at."""

import copy
import functools
from typing import NamedTuple

import numpy as np
from scipy import (
    fft,
    fftpack,
    integrate,
    interpolate,
    linalg,
    ndimage,
    optimize,
    signal,
    sparse,
    spatial,
    special,
    stats,
)
from scipy.sparse import linalg as sparse_linalg
from scipy.spatial import distance
from scipy.spatial.transform import Rotation


class Case(NamedTuple):
    function: object
    args: tuple
    order: int


CASES = {}
rng = np.random.default_rng(0)


def case(name, function, *args, order=2):
    assert name not in CASES, name
    CASES[name] = Case(function, args, order)


def each(name, function, *args, order=2, **choices):
    """A case for each column of the choices, which `function` takes as keywords."""
    count = max(map(len, choices.values()))
    for index in range(count):
        options = {key: values[index % len(values)] for key, values in choices.items()}
        label = ",".join(f"{key}={getattr(x, '__name__', x)}" for key, x in options.items())
        case(f"{name}[{label}]", functools.partial(function, **options), *args, order=order)


def real(*shape):
    return rng.standard_normal(shape)


def cplx(*shape):
    return real(*shape) + 1j * real(*shape)


def unit(*shape):
    return rng.uniform(0.15, 0.85, shape)


def named(module, names):
    return [getattr(module, name) for name in names.split()]


V, W, POS, M, RECT = real(4), real(4), unit(4) * 3, real(4, 4), real(5, 3)
A, C = M + 5 * np.eye(4), cplx(4, 4) + 7 * np.eye(4)  # either triangle is positive definite
B, CB, STACK = real(4, 2), cplx(4, 2), real(2, 4, 4) + 6 * np.eye(4)

# special

ONE = "j0 j1 y0 y1 i0 i1 k0 k1 i0e i1e k0e k1e rgamma gammasgn loggamma erfi dawsn exp1 expi"
each("special", lambda x, f: f(x), POS, f=named(special, ONE + " expm1 log1p wofz softplus"))
each("special negative", lambda x, f: f(x), -POS, f=named(special, "j0 j1 i0 i1 i0e i1e rgamma"))
each("special on the tape", lambda x, f: f(x), unit(3), f=named(special, "expit gammaln erfcinv"))
ORDERS = named(special, "jv yv iv kv ive kve hankel1 hankel2")
each("bessel", lambda x, f: f([[0], [1.5]], x), POS, f=ORDERS)
each("bessel complex", lambda z, f: f(2, z), cplx(3), f=named(special, "jv kv kve hankel1"))
each("integer order", lambda x, f: f(2, x), POS, f=named(special, "yn kn polygamma"))
GAMMAS = named(special, "gammainc gammaincc gammaincinv gammainccinv stdtr")
each("incomplete gamma", lambda x, f: f(POS, x), unit(4), f=GAMMAS)
each(
    "incomplete beta",
    lambda x, f: f(POS, 2.5, x),
    unit(4),
    f=named(special, "betainc betaincc betaincinv"),
)
SPHERICAL = named(special, "spherical_jn spherical_yn spherical_in spherical_kn")
each("spherical", lambda x, f: (f([[0], [2]], x), f(1, x, derivative=True)), POS, f=SPHERICAL)
each("bessel slope", lambda x, f: (f(1.5, x), f(0, x, 2)), POS, f=named(special, "jvp yvp ivp kvp"))
case("ufunc of a list", lambda x: special.expit([x[0], 2 * x[1], 1.0]), V)
case("multigammaln", lambda a: special.multigammaln(a, 3), POS + 2)
each(
    "logsumexp",
    lambda x, **k: special.logsumexp(x, **k),
    RECT,
    axis=[None, 0, (0, 1)],
    keepdims=[False, True],
)
case("logsumexp b", lambda x, b: special.logsumexp(x, 1, b), M, POS)
case("logsumexp b=0", lambda x: special.logsumexp(x + np.array([0, 900, 0, 0]), b=[1, 0, 2, 3]), V)
case("logsumexp sign", lambda x, b: special.logsumexp(x, 1, b, return_sign=True), M, V)
case("logsumexp list", lambda x: special.logsumexp([x[0], 2 * x[1], 1.0]), V)
each(
    "softmax",
    lambda x, f, axis: f(x, axis),
    RECT,
    f=named(special, "softmax log_softmax"),
    axis=[None, None, 0, -1],
)

# stats

SHAPES = {
    "t": [4.5],
    "gamma": [2.5],
    "beta": [2.5, 1.5],
    "chi2": [3.5],
    "lognorm": [0.7],
    "invgamma": [2.5],
    "weibull_min": [1.5],
}
SHAPES |= {
    name: [] for name in ["norm", "expon", "uniform", "laplace", "logistic", "cauchy", "halfnorm"]
}
POINTS, LOC, SCALE = unit(3) + 0.3, np.array(0.1), np.array([[1.3], [2.0]])
for name, shapes in SHAPES.items():
    dist = getattr(stats, name)

    def densities(x, loc, scale, *shapes, dist=dist):
        frozen = dist(*shapes, loc=loc, scale=scale)
        return dist.pdf(x, *shapes, loc, scale), frozen.logpdf(x)

    def tails(x, loc, scale, dist=dist, shapes=shapes):
        frozen, q = dist(*shapes, loc, scale), x / 1.3
        plain = dist.cdf(x, *shapes, loc=loc, scale=scale), dist(*shapes).logsf(q)
        return *plain, frozen.sf(x), frozen.logcdf(x), frozen.ppf(q), frozen.isf(q)

    case(f"stats.{name} density", densities, POINTS, LOC, SCALE, *map(np.array, shapes))
    case(f"stats.{name} tails", tails, POINTS, LOC, SCALE, order=1 + (name in ("norm", "gamma")))
for name, fixed in {"poisson": (), "binom": (7,), "bernoulli": (), "nbinom": (3,)}.items():

    def discrete(p, name=name, fixed=fixed):
        dist = getattr(stats, name)
        k, frozen = np.array([[0], [1], [3], [-1], [1.5], [9]]), dist(*fixed, p)
        return dist.pmf(k, *fixed, p), frozen.logpmf(k[:2]), frozen.cdf(k), dist.sf(k, *fixed, p)

    case(f"stats.{name}", discrete, unit(2))
case("stats by keyword", lambda x, a: stats.gamma.logpdf(x=x, a=a, scale=2), POS, POS + 1)
case(
    "stats outside", lambda x, s: (stats.gamma.pdf(x, 2, scale=s), stats.lognorm.cdf(x, s)), V, POS
)
case("stats open bins", lambda m, s: stats.norm.cdf([-np.inf, 0, np.inf], m, s), LOC, SCALE)
case("stats missing", lambda p: np.nansum(stats.norm.logpdf([np.nan, 1], p[0], p[1])), POS)
case("stats endless density", lambda p: stats.weibull_min.sf([0, 1], p[0] / 4, scale=p[1]), POS)
case("stats endless quantile", lambda p: stats.norm.ppf([0, 0.3, 1], p[0], p[1])[1], POS)
case("stats shifted steps", lambda mu: stats.poisson.cdf(2.7, mu, loc=0.5), POS)
case("stats far tail", lambda x: stats.norm.logcdf(x - 60), V, order=1)
case("stats shapes", lambda s: (stats.lognorm.ppf(0.3, s), stats.weibull_min.logsf(2, s)), POS)
NORMAL = stats.multivariate_normal
case("normal", lambda x, m, c: (NORMAL.logpdf(x, m, c), NORMAL.entropy(m, c)), real(2, 3, 4), V, A)
case("normal frozen", lambda x, m, c: (NORMAL(m, c).pdf(x), NORMAL(m, c).entropy()), W, V, A)
case("normal constant", lambda x: NORMAL(V, A).logpdf(x), M)
case("normal diagonal", lambda x, c: (NORMAL.pdf(x, W, c), NORMAL(V, c[0]).logpdf(x)), M, POS)
case("normal 1-D", lambda x, m: NORMAL.logpdf(x, m[0], 2.0), V, W)
case("dirichlet", lambda x, a: stats.dirichlet.logpdf(x, a), unit(3, 2) / 3, POS)
case("dirichlet constant", lambda x: stats.dirichlet(POS).logpdf(x), unit(3) / 3)
case("dirichlet pdf", lambda a: stats.dirichlet.pdf([0.1, 0.2, 0.3, 0.4], a), POS)
case("dirichlet frozen", lambda x, a: stats.dirichlet(a).pdf(x / x.sum()), unit(4), POS)

# linalg

STRUCTURES = [
    None,
    "gen",
    "sym",
    "her",
    "pos",
    "diagonal",
    "tridiagonal",
    "lower triangular",
    "upper triangular",
]
each(
    "solve",
    lambda a, b, **k: linalg.solve(a, b, **k),
    A,
    B,
    assume_a=STRUCTURES,
    lower=[False, True],
    transposed=[False, False, True],
)
each(
    "solve complex",
    lambda a, b, **k: linalg.solve(a, b, **k),
    C,
    V,
    assume_a=[None, "sym", "pos"],
    lower=[True, False],
)
case("solve stack", lambda a, b: linalg.solve(a, b, overwrite_a=True), STACK, V)
case("solve one", lambda a, b: linalg.solve(a[:1, :1], b[:1]), A, V)
each("inv", lambda a, **k: linalg.inv(a, **k), A, assume_a=[None, "pos", "lower triangular"])
case("det and norm", lambda a: (linalg.det(a), linalg.norm(a), linalg.norm(a, 1, axis=0)), M)
each(
    "solve_triangular",
    lambda a, b, **k: linalg.solve_triangular(a, b, **k),
    C,
    CB,
    trans=[0, "T", "C", 1, 2, "N"],
    lower=[False, True],
    unit_diagonal=[False, False, True, True],
)
case("solve_triangular stack", lambda a, b: linalg.solve_triangular(a, b), STACK, V)
for label, a, b in ("real", A, V), ("complex", C, CB), ("stack", STACK, B):
    each(f"cholesky {label}", lambda a, lower: linalg.cholesky(a, lower), a, lower=[False, True])
    each(
        f"cho_solve {label}",
        lambda a, b, lower: linalg.cho_solve(linalg.cho_factor(a, lower), b),
        a,
        b,
        lower=[False, True],
    )
    each(
        f"cho_solve of any factor {label}",
        lambda a, b, lower: linalg.cho_solve((a, lower), b),
        a,
        b,
        lower=[False, True],
    )
each(
    "cho_factor",
    lambda a, lower: linalg.cho_factor(a, lower, overwrite_a=False)[0],
    A,
    lower=[False, True],
)
case("cho_solve constant", lambda b: linalg.cho_solve(linalg.cho_factor(A), b), CB)
case(
    "cho_solve of cholesky",
    lambda a, b: linalg.cho_solve((linalg.cholesky(a, True), True), b),
    A,
    V,
)
case("cho_solve other triangle", lambda a: linalg.cho_solve((linalg.cho_factor(a)[0], True), V), A)
each(
    "lu_solve",
    lambda a, b, trans: linalg.lu_solve(linalg.lu_factor(a), b, trans),
    cplx(4, 4),
    CB,
    trans=[0, 1, 2],
)
each(
    "lu_solve of any factor",
    lambda a, b, trans: linalg.lu_solve((a, np.array([2, 3, 2, 3])), b, trans),
    C,
    V,
    trans=[0, 1, 2],
)
case("lu_factor", lambda a: linalg.lu_factor(a)[0], cplx(4, 4))
each("lu", lambda a, **k: linalg.lu(a, **k), M, permute_l=[False, True])
BANDS = real(4, 5) + np.array([[0], [6], [0], [0]])
case(
    "solve_banded", lambda ab, b: linalg.solve_banded((2, 1), ab, b), BANDS + 1j * real(4, 5), RECT
)
case(
    "solve_banded tridiagonal", lambda ab, b: linalg.solve_banded((1, 1), ab, b), BANDS[:3], real(5)
)
case(
    "solveh_banded upper",
    lambda ab, b: linalg.solveh_banded(ab, b),
    BANDS[[2, 0, 1]] + 1j * unit(3, 5),
    RECT,
)
case(
    "solveh_banded lower", lambda ab, b: linalg.solveh_banded(ab, b, lower=True), BANDS[1:], real(5)
)
each(
    "matrix function",
    lambda a, f: f(a),
    A / 4,
    f=named(linalg, "expm sqrtm logm sinm cosm sinhm coshm"),
)
each("matrix function complex", lambda a, f: f(a), C / 4, f=named(linalg, "expm sqrtm"))
each("matrix function at the identity", lambda a, f: f(a), np.eye(3), f=named(linalg, "expm sqrtm"))
case("expm stack", lambda a: linalg.expm(a / 5), STACK)
case("sylvester", lambda a, b, q: linalg.solve_sylvester(a, b, q), A, A[:2, :2], B)
case("sylvester complex", lambda a, b, q: linalg.solve_sylvester(a, b, q), C, C[:2, :2], CB)
each(
    "lyapunov",
    lambda a, q, f: f(a, q),
    C / 20,
    cplx(4, 4),
    f=named(linalg, "solve_continuous_lyapunov solve_discrete_lyapunov"),
)
case("block_diag", lambda a, v: linalg.block_diag(a, [[1, 2]], v, v[0]), B, V)
case(
    "toeplitz",
    lambda c, r: (
        linalg.toeplitz(c),
        linalg.toeplitz(c, r),
        linalg.circulant(r),
        linalg.hankel(r, c),
    ),
    cplx(3),
    V,
)
each(
    "eigh",
    lambda a, **k: [abs(x) for x in linalg.eigh(a, **k)],
    A,
    lower=[True, False, True],
    subset_by_index=[None, None, (1, 2)],
)
each("eigh generalised", lambda a, b, type: linalg.eigh(a, b, type=type), M, A, type=[1, 2, 3])
case("eigvalsh", lambda a: linalg.eigvalsh(a, subset_by_value=(0, 99)), cplx(4, 4))
case("eig", lambda a: (linalg.eig(a)[0], abs(linalg.eig(a)[1])), M)
case("eig real", lambda a: linalg.eig(a)[1], np.diag(POS) + M / 50)
case("eigvals generalised", lambda a, b: linalg.eigvals(a, b), np.diag(POS) + M / 50, A)
case(
    "svd",
    lambda a: (*linalg.svd(a, False), linalg.svdvals(a), linalg.svd(a, compute_uv=False)),
    RECT,
)
each(
    "qr",
    lambda a, **k: linalg.qr(a, **k),
    RECT,
    mode=["economic", "r", "economic"],
    pivoting=[False, False, True],
)
case("pinv", lambda a, s: (linalg.pinv(a), linalg.pinv(a, rtol=0.6), linalg.pinvh(s)), RECT, A)
case("lstsq", lambda a, b: linalg.lstsq(a, b), RECT, real(5))

# sparse

ROWS, COLUMNS = [0, 1, 2, 3, 0, 2, 3, 0], [0, 1, 2, 3, 2, 1, 0, 2]
DATA = np.array([5, 6, 7, 5, 1, 0, -1, 0.5])  # with a stored zero, and a place that repeats
S = sparse.csr_array(np.triu(A, -1))


def built(data, kind=sparse.csr_array):
    return kind((data, (ROWS, COLUMNS)), shape=(4, 4))


each(
    "sparse triplets",
    lambda d, kind: built(d, kind).toarray(),
    DATA,
    kind=named(sparse, "coo_array csr_array csc_array coo_matrix csr_matrix csc_matrix"),
)
each(
    "sparse of dense",
    lambda a, kind: kind(a) @ V,
    np.triu(M),
    kind=named(sparse, "csr_array lil_matrix dok_array dia_array bsr_array")
    + named(sparse, "lil_array dok_matrix bsr_matrix"),
)
case("sparse compressed", lambda d: sparse.csc_array((d, [1, 0, 1, 1], [0, 2, 4])).toarray(), V)
case(
    "sparse storage",
    lambda d: [
        (a.data, a.indices, a.indptr, a.nnz) for a in (built(d), built(d).tocsc(), built(d).T)
    ],
    DATA,
)
case(
    "sparse dia",
    lambda d: (
        sparse.dia_matrix((d, [0, -1]), (4, 4)).toarray(),
        sparse.spdiags(d, [1, 0], 4, 4).toarray(),
    ),
    B.T,
)
case(
    "sparse diags",
    lambda v: sparse.diags([v[1:], v, [1.0, 2, 3]], [-1, 0, 1], format="csc").toarray(),
    V,
)
case(
    "sparse diags of numbers",
    lambda v: (
        sparse.diags_array([v[0], -2.0], offsets=[0, 1], shape=(3, 4)) @ v,
        sparse.diags(v) * v,
    ),
    V,
)
case(
    "sparse sums",
    lambda d: (
        (S + built(d) - 2 * built(d).T).toarray(),
        built(d) + M,
        M - built(d),
        sum([built(d), S]).toarray(),
    ),
    DATA,
)
case(
    "sparse reductions",
    lambda d: (
        built(d).sum(),
        built(d).sum(0),
        built(d).mean(-1),
        built(d).diagonal(2),
        built(d).trace(),
        sparse_linalg.norm(built(d)),
    ),
    DATA,
)
case(
    "sparse products",
    lambda d, b: (
        built(d) @ b,
        b.T @ built(d),
        built(d).dot(b[:, 0]),
        (built(d) @ S @ built(d).conj().T).toarray(),
    ),
    DATA + 1j * real(8),
    CB,
)
case(
    "sparse constant",
    lambda v, b: (
        S @ v,
        v @ S,
        S.dot(b),
        (1j * S).T @ b,
        sparse.csr_matrix(S) * b,
        (v[0] * S / v[1]).toarray(),
        S.multiply(v).toarray(),
    ),
    V,
    B,
)
case(
    "sparse elementwise",
    lambda d, v: (
        (built(d) * S).toarray(),
        (v * built(d)).toarray(),
        (-(abs(built(d + 2)) ** 2)).toarray(),
    ),
    DATA,
    V,
)
case(
    "sparse legacy",
    lambda d, v: (
        built(d, sparse.csr_matrix) * v,
        v * built(d, sparse.csc_matrix),
        (built(d, sparse.csr_matrix) ** 2 * S).toarray(),
    ),
    DATA,
    V,
)
case(
    "sparse slices",
    lambda d: (
        built(d)[1:, ::2].toarray(),
        built(d)[[3, 0]][:, [0, 2]].toarray(),
        built(d)[0, 2],
        built(d)[0] @ V,
        built(d)[[0, 1], [2, 0]],
        built(d).reshape(2, 8).toarray(),
    ),
    DATA,
)
case(
    "sparse blocks",
    lambda d: [
        x.toarray()
        for x in (
            sparse.block_array([[built(d), None], [S, built(d)]]),
            sparse.bmat([[built(d), S]], format="csc"),
            sparse.hstack([S, built(d)], "csr"),
            sparse.vstack((built(d), S)),
            sparse.block_diag([built(d), S]),
            sparse.triu(built(d), 1),
            sparse.tril(built(d)),
        )
    ],
    DATA,
)
case(
    "sparse kron",
    lambda d: (
        sparse.kron(built(d), S[:2]).toarray(),
        sparse.kronsum(S[:2, :2], built(d)).toarray(),
    ),
    DATA,
)


def assembled(k):
    matrix = alias = sparse.lil_matrix((5, 5))
    for i in range(4):
        for a, b in (0, 0), (0, 1), (1, 0), (1, 1):
            matrix[i + a, i + b] += k[i] if a == b else -k[i]
    matrix[0, :] = 0
    matrix[0, 0] = 1
    matrix[3:, :2] = k.reshape(2, 2) / 9
    assert sparse.issparse(alias) and isinstance(alias, sparse.lil_matrix)
    return sparse_linalg.spsolve(alias.tocsr(), np.ones(5))


def shifted(v):
    matrix = S.tolil()
    matrix.setdiag(v)
    matrix = matrix.tocsc()
    matrix *= v[0]
    matrix += S
    return matrix @ v


def elements(k):
    matrix = sparse.lil_matrix((3, 3))
    for pair in [0, 1], [1, 2]:
        matrix[np.ix_(pair, pair)] += k.reshape(2, 2)
    return matrix @ k[:3]


def with_new_data(d):
    assigned, filled, scaled = S.copy(), S.tocsc(), S.tocoo(copy=True)
    assigned.data = S.data * d[0]
    filled.data[:] = S.data + d[1]
    scaled.data *= d[2]
    return assigned @ V, sparse_linalg.spsolve(filled, V), scaled.toarray()


def shared(d):
    d = d * 1
    matrix = built(d, sparse.coo_array)
    flipped, apart = matrix.T, copy.deepcopy(matrix)
    d[0] = d[1] ** 2
    matrix *= d[2] * 1
    return flipped @ V, apart @ V, d


def as_np_matrix(d):
    matrix = built(d, sparse.csr_matrix)
    assert sparse.isspmatrix(matrix) and sparse.isspmatrix_csr(matrix)
    assert not sparse.isspmatrix_csc(matrix) and not sparse.isspmatrix_coo(matrix)
    sums = np.asarray(matrix.sum(axis=1)).ravel(), matrix.mean(0).A1, np.sum(matrix)
    return *sums, np.array(M + matrix.todense().T), matrix.multiply(1 / matrix.sum(1)).toarray()


case("sparse elements", elements, V)
case("sparse with new data", with_new_data, POS)
case("sparse shared values", shared, DATA)
case("sparse np.matrix", as_np_matrix, DATA)
case("sparse find", lambda d: (sparse.find(built(d)), (built(d) > 2).toarray()), DATA + 0.1)
case("sparse assembly", assembled, POS)
case("sparse edits", shifted, V)
each(
    "spsolve",
    lambda d, b, kind: sparse_linalg.spsolve(built(d, kind), b),
    DATA + 1j * real(8),
    B,
    kind=named(sparse, "csr_array csc_matrix"),
)
case(
    "spsolve constant",
    lambda b: (sparse_linalg.spsolve(S, b), sparse_linalg.spsolve(S, b[:, :1])),
    CB,
)
each(
    "splu",
    lambda d, b, trans: sparse_linalg.splu(built(d).tocsc()).solve(b, trans),
    DATA + 1j * real(8),
    V,
    trans="NTH",
)
case(
    "splu constant",
    lambda b: (
        sparse_linalg.splu(S.tocsc()).solve(b, trans="T"),
        sparse_linalg.factorized(S.tocsc())(b),
    ),
    V,
)
case("factorized", lambda d, b: sparse_linalg.factorized(built(d).tocsc())(b), DATA, V)
each(
    "spsolve_triangular",
    lambda d, b, unit: sparse_linalg.spsolve_triangular(
        sparse.tril(built(d), format="csr"), b, unit_diagonal=unit
    ),
    DATA,
    V,
    unit=[False, True],
)
each(
    "symmetric",
    lambda d, b, f: f(built(d) + built(d).T, b, x0=b, rtol=1e-13),
    DATA,
    V,
    f=named(sparse_linalg, "cg minres"),
)
each(
    "krylov",
    lambda d, b, f: f(built(d), b, rtol=1e-13, M=sparse.diags_array(1 / built(d).diagonal())),
    DATA,
    V,
    f=named(sparse_linalg, "bicgstab gmres lgmres"),
)
case("cg dense", lambda a, b: sparse_linalg.cg(a @ a.T, b, rtol=0, atol=1e-12), A, V)
case(
    "cg operator",
    lambda b: sparse_linalg.cg(
        sparse_linalg.LinearOperator((4, 4), lambda v: S @ (S.T @ v)), b, rtol=1e-13
    ),
    V,
)

case(
    "cg not quite symmetric",
    lambda d: sparse_linalg.cg(built(d) + 9 * sparse.eye_array(4), V, rtol=1e-12, maxiter=999),
    DATA * [1, 2, 3, 4, 0.1, 0.1, 0.1, 0.1],
)


def matrix_free(d, b, f):
    operator = sparse_linalg.LinearOperator((4, 4), lambda v: S @ v.ravel() + d * v.ravel())
    return f(operator, b, rtol=1e-13)[0], operator @ B


def preconditioned(d):
    factors = sparse_linalg.spilu(built(d).tocsc())
    inverse = sparse_linalg.LinearOperator((4, 4), factors.solve)
    return sparse_linalg.gmres(built(d), V, M=inverse, rtol=1e-13)


each("matrix-free", matrix_free, POS, V, order=1, f=named(sparse_linalg, "gmres bicgstab"))
case("preconditioned", preconditioned, DATA)

# fft and fftpack

X = real(5, 6)
NORMS = [None, "ortho", "forward"]
each(
    "fft",
    lambda x, f, **k: f(x, **k),
    X,
    f=named(fft, "fft ifft rfft irfft hfft ihfft"),
    n=[None, 4, 9, 7],
    axis=[-1, 0],
    norm=NORMS,
)
each(
    "fftn",
    lambda x, f, **k: f(x, **k),
    X,
    f=named(fft, "fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn hfft2 hfftn ihfft2 ihfftn"),
    s=[None, (4, 7), (7, 3)],
    norm=[*NORMS, None],
)
case(
    "fftshift", lambda x: (fft.fftshift(x), fft.ifftshift(x, 0), fft.fftn(x, axes=0, workers=1)), X
)
for type in 1, 2, 3, 4:

    def cosines(x, type=type, **options):
        return [f(x, type, **options) for f in named(fft, "dct idct dst idst")]

    def many(x, type=type):
        new = [f(x, type, (4, 7)) for f in named(fft, "dctn idctn dstn idstn")]
        old = [f(x, type, 4, 0) for f in named(fftpack, "dct idct dst idst")]
        return new, old, [f(x, type, norm="ortho") for f in named(fftpack, "dctn idctn dstn idstn")]

    each(
        f"dct {type}",
        cosines,
        X,
        order=1,
        norm=[*NORMS, "ortho", None],
        orthogonalize=[None] * 3 + [False, True],
        n=[None, 4, 8],
        axis=[-1, 0],
    )
    case(f"dctn {type}", many, X, order=1)
case("dct complex", lambda x: fft.dct(x), CB)
each(
    "fftpack",
    lambda x, f, **k: f(x, **k),
    X,
    f=named(fftpack, "fft ifft") + 3 * named(fftpack, "rfft irfft"),
    n=[None, 4, 9],
    axis=[-1, -1, 0, 0],
)
each("fftpack n", lambda x, f: f(x, (4, 7)), X, f=named(fftpack, "fft2 ifft2 fftn ifftn"))

# signal and ndimage

MODES = ["full", "same", "valid"]
for f in named(signal, "convolve correlate fftconvolve oaconvolve"):
    each(
        f.__name__,
        lambda x, y, mode, f=f: (f(x, y, mode), f(y, x, mode)),
        cplx(7),
        cplx(4),
        mode=MODES,
        order=1,
    )
for f in named(signal, "convolve correlate convolve2d correlate2d"):
    each(
        f"{f.__name__} 2-D",
        lambda x, y, mode, f=f: (f(x, y, mode), f(y.real, x, mode)),
        X,
        cplx(2, 3),
        mode=MODES,
        order=1,
    )
each(
    "fftconvolve axes",
    lambda x, y, mode: (signal.fftconvolve(x, y, mode, 1), signal.fftconvolve(x, y[:1], mode, -1)),
    X,
    RECT,
    mode=MODES,
)
each(
    "convolve2d",
    lambda x, y, c, **k: signal.convolve2d(x, y, fillvalue=c, **k),
    X,
    B,
    LOC,
    boundary=["wrap", "symm", "fill"],
    mode=["same", "same", "full", "full"],
)
NUM, DEN = real(4), np.array([2.0, -0.8, 0.3])
each("lfilter", lambda b, a, x, axis: signal.lfilter(b, a, x, axis), NUM, DEN, X, axis=[-1, 0])
case("lfilter complex", lambda b, a, x: signal.lfilter(b, a, x), cplx(2), DEN + 0.2j, cplx(6))
case("lfilter constant", lambda x: (signal.lfilter(NUM, DEN, x), signal.lfilter(NUM, 2, x)), X)
case("lfilter state", lambda b, a, x, zi: signal.lfilter(b, a, x, 0, zi), NUM, DEN, X, real(3, 6))
case(
    "lfilter short", lambda b, a, x, zi: signal.lfilter(b, a, x, zi=zi), NUM, DEN, real(2), real(3)
)
SOS = signal.butter(3, 0.3, output="sos")


def sections(sos):
    return sos / sos[:, 3:4]


case("sosfilt constant", lambda x: signal.sosfilt(SOS, x, 0), X)
case("sosfilt", lambda sos, x: signal.sosfilt(sections(sos), x), SOS, X)
case(
    "sosfilt state",
    lambda sos, x, zi: signal.sosfilt(sections(sos), x, 0, zi),
    SOS,
    X,
    real(2, 2, 6),
)
case("lfilter_zi", lambda b, a: signal.lfilter_zi(b, a), NUM, DEN)
each(
    "filtfilt",
    lambda b, a, x, **k: signal.filtfilt(b, a, x, 0, **k),
    NUM,
    DEN,
    real(14, 2),
    order=1,
    padtype=["odd", "even", "constant", None],
    padlen=[None, 3],
)
case("sosfiltfilt", lambda x: signal.sosfiltfilt(SOS, x), real(16))

EDGES = ["reflect", "constant", "nearest", "mirror", "wrap", ("wrap", "nearest")]
each(
    "gaussian_filter",
    lambda x, **k: ndimage.gaussian_filter(x, cval=0.5, **k),
    X,
    mode=EDGES,
    sigma=[0.6, (0, 2.0), 1.0],
    order=2,
)
case(
    "gaussian_filter options",
    lambda x: ndimage.gaussian_filter(
        x, (1, 2), (1, 2), mode="mirror", radius=(None, 2), axes=(2, 0)
    ),
    real(3, 2, 4),
)
case(
    "gaussian_filter1d",
    lambda x: ndimage.gaussian_filter1d(x, 1.0, 0, order=1, truncate=2),
    cplx(5, 2),
)
each(
    "uniform_filter",
    lambda x, **k: ndimage.uniform_filter(x, **k),
    X,
    mode=EDGES,
    size=[3, (4, 7)],
    origin=[0, 1, -1],
)
case("uniform_filter1d", lambda x: ndimage.uniform_filter1d(x, 4, 0, origin=-2), X)
each(
    "stencils",
    lambda x, mode: (
        ndimage.laplace(x, mode=mode),
        ndimage.sobel(x, 0, mode=mode),
        ndimage.prewitt(x, mode=mode),
    ),
    X,
    mode=EDGES[2:],
)
case("gaussian_laplace", lambda x: ndimage.gaussian_laplace(x, 0.7), X)
for f, line in (ndimage.convolve, ndimage.convolve1d), (ndimage.correlate, ndimage.correlate1d):

    def weighted(x, w, f=f, line=line, **options):
        options["cval"], fixed = 0.5, B.T * 1j
        return (
            f(x, w, **options),
            f(x, fixed, **options),
            line(x, w[0], 0, **options),
            line(x, V, **options),
        )

    each(f"ndimage.{f.__name__}", weighted, X, cplx(3, 4), order=1, mode=EDGES[:5], origin=[0, -1])

# interpolate and spatial.distance

KNOTS, AT = np.array([0.0, 0.7, 1.5, 2.1, 3.0]), np.array([[-0.3, 0.4], [1.9, 3.4]])
ENDS = ["not-a-knot", "natural", "clamped", ("natural", "not-a-knot")]
for count in 2, 3, 5:
    each(
        f"CubicSpline {count}",
        lambda x, y, at, bc: interpolate.CubicSpline(x, y, bc_type=bc)(at),
        KNOTS[:count],
        real(count),
        AT,
        order=1 + (count == 5),
        bc=ENDS,
    )
    case(
        f"CubicSpline periodic {count}",
        lambda x, y, at: interpolate.CubicSpline(x, np.append(y, y[0]), bc_type="periodic")(at),
        KNOTS[:count],
        real(count - 1),
        AT,
        order=1,
    )
case(
    "CubicSpline ends",
    lambda y, e: interpolate.CubicSpline(KNOTS, y, 1, ((2, e), (1, 2 * e)))(AT, 1),
    RECT.T,
    real(3),
)


def calculus(x, y, at):
    spline = interpolate.CubicSpline(x, y)
    return spline.c, spline.derivative(2)(at), spline.antiderivative()(at), spline.integrate(*at[1])


case("CubicSpline calculus", calculus, KNOTS, RECT, AT)
case(
    "CubicSpline periodic integral",
    lambda y, a: interpolate.CubicSpline(KNOTS, np.append(y, y[0]), bc_type="periodic").integrate(
        a, 7.7
    ),
    V,
    LOC,
)
each(
    "constant spline",
    lambda at, f: f(KNOTS, RECT)(at),
    AT,
    f=named(interpolate, "CubicSpline PchipInterpolator"),
)
KINDS = ["linear", "cubic", "slinear", "nearest", "previous", "next", "zero"]
each(
    "interp1d",
    lambda x, y, at, kind: interpolate.interp1d(x, y, kind, fill_value="extrapolate")(at),
    KNOTS[[1, 0, 4, 2, 3]],
    RECT.T,
    AT[:, :1] + 0.5,
    kind=KINDS,
)
case(
    "interp1d beyond",
    lambda y, at: interpolate.interp1d(KNOTS, y, axis=0, fill_value="extrapolate")(at),
    RECT,
    AT,
)
case(
    "interp1d filled",
    lambda y, at: interpolate.interp1d(KNOTS, y, bounds_error=False, fill_value=(y[0], 2.0))(at),
    real(5),
    AT,
)
case("interp1d step", lambda y: interpolate.interp1d([0, 1, 1, 2], y)([0.5, 1.5]), V)
case("interp1d constant", lambda at: interpolate.interp1d(KNOTS, RECT[:, 0], "cubic")(at), unit(3))
each(
    "grid",
    lambda x, v, at, **k: interpolate.RegularGridInterpolator(
        (x, -KNOTS[:3]), v, bounds_error=False, **k
    )(at),
    KNOTS,
    real(5, 3, 2),
    AT * [1, -0.3],
    method=["linear", "nearest", "linear"],
    fill_value=[None, 1.0, 0.0],
)
case(
    "grid constant",
    lambda x, y: interpolate.RegularGridInterpolator((KNOTS, KNOTS[:3]), RECT)((x, y)),
    unit(3, 1),
    unit(2),
)
case("interpn", lambda v, at: interpolate.interpn((KNOTS,), v, at), real(5), unit(3))
METRICS = "euclidean sqeuclidean cityblock chebyshev minkowski cosine correlation"
each(
    "cdist",
    lambda x, y, metric: (distance.cdist(x, y, metric), distance.pdist(x, metric)),
    RECT,
    real(2, 3),
    metric=METRICS.split(),
)
case(
    "cdist options",
    lambda x, w: (
        distance.pdist(x, "minkowski", p=3, w=w),
        distance.pdist(x, "seuclidean", V=w),
        distance.pdist(x, "mahalanobis", VI=np.diag(w)),
        distance.cdist(x, x),
    ),
    RECT,
    unit(3),
)
each(
    "one distance",
    lambda u, v, w, f: (f(u, v), f(u, v, w=w)),
    V,
    W,
    POS,
    order=1,
    f=named(distance, METRICS),
)
case(
    "squareform",
    lambda v, m: (distance.squareform(v), distance.squareform(m, checks=False)),
    real(6),
    M,
)

# integrate and optimize

for count in 2, 4, 5:
    case(
        f"simpson {count}",
        lambda y, x: (integrate.simpson(y, x, axis=0), integrate.simpson(y.T, dx=x[1])),
        RECT[:count],
        KNOTS[:count],
    )
case(
    "trapezoid",
    lambda y, x: (
        integrate.trapezoid(y, x, axis=0),
        integrate.cumulative_trapezoid(y, x, axis=0),
        integrate.cumulative_trapezoid(y, dx=0.3, initial=0),
    ),
    RECT,
    unit(5, 3).cumsum(0),
)
TIGHT = {"rtol": 1e-9, "atol": 1e-11}
Y0, RATES, TIMES = np.array([1.0, 0.5]), np.array([1.2, 0.7]), np.array([0.1, 0.3, 0.5])


def predators(t, y, p):
    return [y[0] * (p[0] - y[1]), p[1] * y[1] * (y[0] - 1) + np.sin(t)]


def ivp(y0, p, **options):
    return integrate.solve_ivp(
        predators, (0, 0.5), y0, t_eval=TIMES, args=(p,), **TIGHT, **options
    ).y


def in_a_loop(y, rates):
    for rate in rates:
        y = integrate.solve_ivp(lambda t, y: -rate * y * y, (0, 0.2), y, **TIGHT).y[:, -1]  # noqa: B023
    return y


def with_a_buffer(y0, p):
    def rate(t, y):
        out = np.zeros(2)
        out[0], out[1] = y[1], -p[0] * y[0]
        return out

    return integrate.solve_ivp(rate, (0.4, 0), y0, "DOP853", **TIGHT).y[:, -1]


def over_times(y0, span):
    result = integrate.solve_ivp(
        predators, span, y0, "DOP853", args=(RATES,), dense_output=True, **TIGHT
    )
    return result.y[:, -1], result.t[-1], result.sol(span.mean()), result.sol([0.4, 0.2])


each("solve_ivp", ivp, Y0, RATES, order=1, method=["RK45", "DOP853", "LSODA"])
case("solve_ivp in a loop", in_a_loop, Y0, RATES, order=1)
case("solve_ivp with a buffer", with_a_buffer, Y0, RATES, order=1)
case("solve_ivp over times", over_times, Y0, TIMES[::2], order=1)
case(
    "solve_ivp complex",
    lambda y, w: integrate.solve_ivp(
        lambda t, y: 1j * w * abs(y) * y, (0, 0.3), y, "DOP853", vectorized=True, **TIGHT
    ).y[:, -1],
    cplx(1),
    LOC,
    order=1,
)
case(
    "odeint",
    lambda y0, p, t: integrate.odeint(
        lambda y, t, p: predators(t, y, p), y0, t, (p,), rtol=1e-12, atol=1e-12
    ),
    Y0,
    RATES,
    TIMES,
    order=1,
)


def cubic(x, p):
    return x**3 + A @ x - p


each(
    "root",
    lambda p, method: optimize.root(cubic, np.ones(4), (p,), method, tol=1e-13).x,
    V,
    order=1,
    method=["hybr", "lm"],
)
case(
    "root with its jacobian",
    lambda p: (
        optimize.root(lambda x: (cubic(x, p), A + np.diag(3 * x**2)), p, jac=True, tol=1e-13).x
    ),
    V,
    order=1,
)
case(
    "fsolve",
    lambda p: optimize.fsolve(lambda x: [x[0] ** 2 - p[0], x[0] * x[1] - p[1]], [1, 1], xtol=1e-12),
    RATES,
    order=1,
)
each(
    "bracket",
    lambda p, f: f(lambda x, a: x**3 + a * x - p[1], 0, 2 * p[0], args=(p[0],), xtol=1e-15),
    RATES,
    order=1,
    f=named(optimize, "brentq brenth bisect ridder toms748"),
)
case(
    "root of a spline",
    lambda y: optimize.brentq(interpolate.CubicSpline(KNOTS[:4], y), 0, 2, xtol=1e-15),
    KNOTS[:4] ** 2 - 1,
    order=1,
)
case(
    "newton",
    lambda p: (
        optimize.newton(lambda x: np.exp(x) - p[0], 1.0, tol=1e-14),
        optimize.newton(lambda x: x * x - p, np.ones(2), lambda x: 2 * x),
    ),
    RATES,
    order=1,
)
case(
    "root_scalar",
    lambda p: optimize.root_scalar(lambda x: np.exp(x) - p[0], bracket=(0, 1), xtol=1e-15).root,
    RATES,
    order=1,
)

# Riccati equations, transfer functions and resampling

RICCATI = named(linalg, "solve_continuous_are solve_discrete_are")


def weight(root):
    return root @ root.conj().mT + np.eye(root.shape[-1])


def riccati(a, b, q, r, e=None, s=None, *, f):
    return f(a / 3, b, weight(q), weight(r), e, None if s is None else s / 9)


each("riccati", riccati, M, B, M.T, real(2, 2), f=RICCATI)
each(
    "riccati general",
    riccati,
    C - 7 * np.eye(4),
    CB,
    C / 9,
    cplx(2, 2),
    C.T / 7,
    cplx(4, 2),
    f=RICCATI,
)
each("riccati of numbers", lambda x, f: f(x[0], x[1], x[2], x[3]), POS, f=RICCATI)
case("tf2ss", lambda num, den: signal.tf2ss(num, den), V[:2], POS)
case("tf2ss several", lambda x: signal.tf2ss([x[:2], x[2:]], [0, 2, x[0], 1]), POS)
case("tf2ss of a gain", lambda x: signal.tf2ss(x[0], x[1]), POS)
case("normalize", lambda b, a: signal.normalize(b, a), B.T, POS)
EDGES = ["constant", "nearest", "mirror", "reflect", "wrap", "grid-constant", "grid-wrap"]
each(
    "zoom",
    lambda x, mode, degree: ndimage.zoom(x, (1.7, 0.7), None, degree, mode, 2),
    RECT,
    mode=EDGES,
    degree=[3, 2, 1, 0, 5, 4],
)
each(
    "zoom of a long signal",
    lambda x, mode, degree: ndimage.zoom(x, 0.8, None, degree, mode, grid_mode=True),
    real(290),
    mode=["grid-wrap", "grid-constant", "reflect"],
    degree=[3, 1, 5],
)
each("shift", lambda x, mode: ndimage.shift(x, (1.3, -80.6), mode=mode), cplx(3, 150), mode=EDGES)

# rotations and trees

TURNS, FIXED = real(4, 3), Rotation.from_rotvec(real(4, 3))


def views(r):
    shapes = r.as_quat(), r.as_quat(True, scalar_first=True), r.as_matrix(), r.as_mrp()
    return *shapes, r.as_rotvec(degrees=True), r.apply(RECT[:4]), r.inv().apply(V[:3], inverse=True)


case("Rotation of vectors", lambda v: views(Rotation.from_rotvec(v * 2)), TURNS)
case("Rotation of zero", lambda v: views(Rotation.from_rotvec(v, degrees=True)), np.zeros(3))
case("Rotation of a small angle", lambda v: views(Rotation.from_rotvec(v)), TURNS / 200)
case("Rotation of quaternions", lambda q: views(Rotation.from_quat(q, scalar_first=True)), M)
case("Rotation itself", lambda q: (Rotation(q).magnitude(), Rotation(q).single * q), V)
case("Rotation of mrp", lambda v: views(Rotation.from_mrp(v)), TURNS)
each(
    "Rotation of matrices",
    lambda m, noise: Rotation.from_matrix(m + noise * A[:3, :3]).as_quat(),
    FIXED.as_matrix(),
    noise=[0, 0.3],
)
each(
    "Rotation in Euler angles",
    lambda x, seq: Rotation.from_euler(seq[:2], x[:, :2] * 50, True).as_euler(seq, True),
    TURNS,
    seq=["xyz", "ZYX", "yxz", "XZY"],
)
each(
    "Rotation in proper Euler angles",
    lambda x, seq: Rotation.from_euler("xyz", x).as_euler(seq),
    TURNS,
    seq=["zxz", "ZYZ", "xzx"],
)


def composed(v, n):
    r = Rotation.from_rotvec(v)
    first, *_ = r
    joined = Rotation.concatenate([FIXED * r, r[1:] * first, r**n, FIXED[0] ** n, r**-1])
    return joined.as_quat() * len(r) * r.approx_equal(r).all(), r.mean(abs(v[:, 0])).as_matrix()


def aligned(a, b, weights):
    rotation, miss = Rotation.align_vectors(a, b, weights)
    return rotation.as_rotvec(), miss


case("Rotation composed", composed, TURNS, np.array(0.7))
case("Rotation applied", lambda v: FIXED.apply(v), TURNS)
case("Rotation aligned", aligned, TURNS, real(4, 3), POS)


def neighbours(points, kind):
    tree, other = kind(points, boxsize=1), kind(data=points[:2] / 2, boxsize=1)
    pairs = tree.query_pairs(0.5, output_type="ndarray")
    near = tree.query_ball_point(points[0], 0.5) + other.query_ball_tree(tree, 0.6)[0]
    count = tree.count_neighbors(other, 0.5) + tree.n
    return points[pairs] * count, tree.data[near], tree.query(other.data, 3, p=3)[0]


def nearest(x, points, k):
    distances, indices = spatial.KDTree(points).query(x, k, distance_upper_bound=0.4)
    return np.where(indices < len(points), distances, 0)


each("tree", neighbours, unit(6, 2), kind=[spatial.KDTree, spatial.cKDTree])
each("tree query", nearest, unit(2), unit(6, 2), k=[1, 6, [2]])
case("tree of constants", lambda x: spatial.cKDTree(RECT).query(x)[0], TURNS)

# unusual options


def finite(values):
    return values[np.isfinite(values)]


case(
    "gaussian_laplace axes",
    lambda x: ndimage.gaussian_laplace(x, (0.3, 2), mode="nearest", axes=(1, 0)),
    RECT,
)
case("trapezoid dx", lambda y, dx: integrate.trapezoid(y, dx=dx, axis=0), RECT, unit(1, 3))
case("solve 1 by 1", lambda x: linalg.solve(x[:1, None], x), POS)
case("eigvals singular b", lambda a: finite(linalg.eigvals(a, np.diag([1.0, 2, 0, 1]))), M)
