"""Calls of NumPy's and SciPy's own functions, and of ndarray's methods, as a scientist writes them.

Each must give on Tensors what it gives on plain arrays. The names are those of `op_inputs`.
"""

from op_cases import each

_UFUNCS = [
    each(
        "np.{}(a)",
        """
        negative positive square reciprocal sign floor ceil trunc rint exp exp2 expm1 sin cos tan
        sinh cosh tanh arctan arcsinh absolute fabs conjugate cbrt deg2rad radians rad2deg degrees
        isfinite isinf isnan signbit
        """,
    ),
    each("np.{}(pos)", "log log1p log2 log10 sqrt"),
    each("np.{}(unit)", "arcsin arccos arctanh"),
    each(
        "np.{}(a, pos), np.{}(2.125, pos), np.{}(a, 0.5), np.{}(plain, pos)",
        """
        add subtract multiply divide floor_divide remainder fmod divmod copysign maximum minimum
        fmax fmin logaddexp logaddexp2 hypot arctan2 equal not_equal greater greater_equal less
        less_equal
        """,
    ),
    each(
        "np.{}(a > 0, mask)",
        "logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor",
    ),
    each("np.{}(np.argsort(a), 1)", "left_shift right_shift"),
    each("special.{}(a)", "expit log_expit erf erfc ndtr log_ndtr gammaln digamma gamma expm1"),
    each("special.{}(pos / 2)", "logit erfinv ndtri entr log1p"),
    each(
        "special.{}(pos, abs(b)), special.{}(1.5, pos), special.{}(pos, 1.5)",
        "xlogy xlog1py rel_entr betaln",
    ),
    """
    np.arccosh(pos + 1), np.power(pos, a), np.power(a, 2), np.nextafter(a, 5.0)
    np.float_power(pos, a), np.float_power(a, 2), np.ldexp(a, index), np.ldexp(a, 2)
    special.erfcx(a)
    special.beta(a, pos / 3), special.beta(-0.5, a)
    np.heaviside(a, 0.5), np.logical_not(a > 0), np.invert(a > 0)
    np.matmul(a, tall), np.vecdot(a, b), np.vecdot(a, b, axis=0)
    np.matvec(cube, row), np.vecmat(row, cube)
    np.add.reduce(a), np.add.reduce(a, axis=None), np.multiply.reduce(a, 1, keepdims=True)
    np.maximum.reduce(a), np.minimum.reduce(a, axis=1), np.logaddexp.reduce(a)
    np.logical_and.reduce(a > 0), np.logical_or.reduce(a > 0)
    np.add.accumulate(a), np.multiply.accumulate(a, axis=1)
    np.maximum.accumulate(line), np.minimum.accumulate(a, 1), np.logaddexp.accumulate(tall)
    np.fmax.accumulate(pos + holed, 1), np.fmin.reduce(pos + holed), np.fmax.reduce(pos + holed, 1)
    np.add.reduceat(line, [0, 4, 1, 1, 5]), np.add.reduceat(cube, [0, 2], axis=1)
    np.modf(a), np.frexp(a * 1.1)
    np.subtract.outer(row, a), np.multiply.outer(plain, row)
    np.exp(a, dtype=np.float64), np.add(a, b, where=True, casting="same_kind")
    np.float64(2) * a, a - np.float32(2), a + [1.0, 2.0, 3.0], plain @ tall, plain > a
    special.xlogy(mask * 1.0, pos * mask), special.rel_entr(mask * 1.0, pos)
    """,
]

_OPERATORS = """
    a + b, a - b, a * b, a / b, a // pos, a % pos, pos**a, a @ tall, -a, +a, abs(a)
    2 + a, 2 - a, 2 * a, 2 / a, 2.125 // pos, 2.125 % pos, 2**a, divmod(a, pos), divmod(2.125, pos)
    a < b, a <= b, a > b, a >= b, a == b, a != b, 0 < a, sum(a), max(row), [x for x in a]
    (a > 0) & mask, mask | (a > 0), True ^ (a > 0), ~(a > 0), a * (a > 0), (a > 0).mean()
    a.T, cube.T, cube.mT, a.real, a.imag, a.conj(), a.conjugate(), a.copy(), a.astype(float)
    a.sum(), a.sum(1), a.sum(axis=0, keepdims=True), a.sum(1, None, None, True), a.prod(0)
    a.mean(1), a.max(), a.min(1), a.std(0, ddof=1), a.var(), a.cumsum(), a.cumprod(1)
    a.argmax(), a.argmin(1), a.argsort(), (a > 0).all(), (a > 0).any(0), (a > 0).nonzero()
    a.reshape(3, 2), a.reshape((-1,)), a.reshape(6), a.reshape(3, 2, order="F"), a.ravel()
    a.flat[1:], a.mean(axis=np.int64(0)), a[np.int64(1)]
    a.flatten("F"), a.transpose(), cube.transpose(1, 0, 2), cube.transpose((2, 0, 1))
    a.swapaxes(0, 1), col.squeeze(), a.repeat(2, 0), a.take([0, 4]), a.dot(row), m.trace()
    m.diagonal(1), a.clip(-1, 1), a.clip(max=0), a.round(1), knots.searchsorted(0.0)
"""

_SHAPES = """
    np.reshape(a, (3, 2)), np.reshape(a, -1, order="F"), np.ravel(a), np.copy(a), np.transpose(a)
    np.swapaxes(cube, 0, 2), np.moveaxis(cube, [0, 1], [-1, 0]), np.matrix_transpose(cube)
    np.squeeze(col), np.expand_dims(a, (0, 3)), np.astype(a, np.float64)
    np.atleast_1d(s), np.atleast_2d(row, s), np.atleast_3d(row, a, s)
    np.broadcast_to(row, (2, 3)), np.broadcast_arrays(row, col)
    np.meshgrid(row, line), np.meshgrid(row, line, vec, indexing="ij", sparse=True)
    np.concatenate([a, plain], 1), np.concatenate(([0.0], row, [s]))
    np.concatenate([a, b], axis=None)
    np.stack([s, 1.0, row[0]]), np.stack([a, b], axis=1), np.unstack(a, axis=1)
    np.vstack([a, row]), np.hstack([s, row, 1.0]), np.hstack([a, col]), np.dstack([a, b])
    np.column_stack([row, tall]), np.append(a, 1.0), np.append(a, b, axis=0)
    np.block([[a, col], [row, 1.0]]), np.insert(row, 1, s), np.insert(a, [0, 2], col, axis=1)
    np.delete(line, [0, 3]), np.delete(a, slice(1, 2), 1), np.resize(row, (2, 4))
    np.split(line, 3), np.split(a, [1, 5], axis=1), np.array_split(line, 4)
    np.hsplit(a, 3), np.vsplit(a, 2), np.dsplit(cube, [1])
    np.tile(a, 2), np.tile(row, (2, 1, 2)), np.repeat(a, 2), np.repeat(a, [2, 0], axis=0)
    np.roll(a, 1), np.roll(a, (1, 2), (0, 1)), np.flip(a), np.fliplr(a), np.flipud(a), np.rot90(a)
    np.pad(a, 1), np.pad(a, ((1, 0), (0, 2)), constant_values=(1, 2))
    np.pad(row, 1, constant_values=s)
    [np.pad(a, (1, 4), mode) for mode in ("edge", "reflect", "symmetric", "wrap")]
    np.diag(row), np.diag(row, -2), np.diag(a, 1), np.diagflat(a, 1), np.diagonal(cube, -1, 2, 1)
    np.diag(a, 4), np.diag(tall, -1), np.trace(a), np.trace(cube, 1, axis1=1, axis2=2)
    np.tril(m, -1), np.triu(a, k=1)
    np.take(a, index), np.take(a, 1, axis=1), np.take_along_axis(a, np.argsort(a), 1)
    np.take(a, [-1, 7], mode="wrap"), np.take(a, index * 3 - 1, 1, mode="clip")
    np.compress([True, False, True], a, 1), np.extract(a > 0, a)
    np.choose(index[0], [row, vec, 2.0])
    np.where(a > 0, a, 0), np.where(mask, 1.0, a), np.where(a > 0, 1.0, -1.0), np.where(a > 0)
    np.select([a < -1, a > 1], [b, a], 3.0), np.nonzero(a > 0)
    np.lib.stride_tricks.sliding_window_view(line, 3)
    np.apply_along_axis(np.cumsum, 0, a), np.apply_along_axis(np.sum, 1, cube)
    np.zeros_like(a), np.ones_like(a, dtype=bool), np.full_like(a, 2.5), np.empty_like(a).shape
    np.zeros_like(a, shape=(4,)), np.linspace(s, 2, 4), np.linspace(row, vec, 2, endpoint=False)
    np.shape(a), np.ndim(a), np.size(a), np.iscomplexobj(a), np.isrealobj(a)
    np.result_type(a, 1.0) == a.dtype, np.isin(np.argsort(a), [0, 2])
"""

_STATISTICS = """
    np.sum(a), np.sum(a=a, axis=0)
    np.sum(cube, (0, 1), keepdims=True), np.sum(a, out=None, where=True)
    np.sum(a, dtype=np.float64), np.sum(a > 0), np.prod(a, 1), np.mean(a, axis=-1)
    np.max(a), np.amax(a, 0), np.min(a, axis=1, keepdims=True), np.amin(a), np.ptp(a, 1)
    np.var(a), np.var(a, 1, ddof=1), np.std(a, axis=0), np.std(a, correction=1, keepdims=True)
    np.all(a > 0), np.any(a > 0, 1), np.argmax(a, 1), np.argmin(a), np.count_nonzero(a > 0)
    np.cumsum(a), np.cumsum(a, 1), np.cumprod(a), np.cumprod(a, axis=0)
    np.cumulative_sum(row, include_initial=True), np.cumulative_prod(a, axis=1)
    np.average(a), np.average(a, weights=pos)
    np.average(a, 0, [1.0, 3.0]), np.average(plain, 1, row)
    np.sort(a), np.sort(a, axis=None), np.sort(a, 0, kind="stable"), np.argsort(a, axis=0)
    np.median(a), np.median(a, 1), np.median(cube, (0, 2), keepdims=True)
    np.quantile(a, 0.3), np.quantile(a, [0.1, 1.0], axis=1)
    np.percentile(a, [25, 75], 0, keepdims=True)
    np.cov(a), np.cov(row), np.cov(row, vec, bias=True), np.cov(tall, rowvar=False, ddof=0)
    np.corrcoef(a), np.corrcoef(row, vec), np.searchsorted(knots, row, side="right")
    np.bincount(index[0], row), np.bincount([1, 1, 0], weights=row, minlength=4)
    [f(a + holed, axis) for f in (np.nansum, np.nanprod, np.nanmean) for axis in (None, 1)]
    np.sum(a, 1, where=mask), np.sum(a, initial=s), np.prod(a, 0, where=mask[0], initial=2.0)
    np.mean(a, 1, where=mask), np.var(a, where=mask, ddof=1), np.std(a, where=mask[0])
    np.max(a, 0, where=mask, initial=s), np.min(a, initial=-1.0), np.max(empty, 0, initial=s)
    np.all(a > 0, 1, where=mask), np.any(a > 0, where=mask), np.nancumprod(a + holed, 1)
    np.average(a, 1, row, returned=True), np.average(a, 0, returned=True)
    np.cov(a, aweights=abs(row)), np.cov(a, fweights=[1, 3, 2], aweights=abs(row), ddof=2)
    np.partition(line, 2), np.partition(cube, [0, -2], axis=None), np.partition(a, 0, 0)
    np.nanmedian(a + holed), np.nanmedian(a + holed, 0), np.nanmedian(a + holed, 1, keepdims=True)
    np.nanquantile(a + holed, [0.2, 1], 1), np.nanpercentile(a + holed, 30, 0, method="hazen")
    [np.quantile(line, [0, 0.3, 0.5], method=x) for x in ("lower", "nearest", "weibull")]
    np.quantile(line, pos[0] / 2.1), np.nanpercentile(a + holed, pos[0, 0] * 40, axis=0)
    np.histogram(plain, 3, weights=a), np.histogram(line), np.histogram(line, "auto", density=True)
    np.histogram(a, knots, weights=pos, density=True), np.histogram(a, 2, (-3, s + 3))
    np.histogram(a, 4, (-1, 1), weights=b), np.histogram_bin_edges(line, 3)
    np.histogram2d(row, vec, 2, weights=pos[0]), np.histogram2d(row, vec, knots, weights=pos[0])
    np.histogramdd(tall, (2, knots), [(-3, 3), None], density=True, weights=pos[0])
    np.nanmax(a + holed), np.nanmin(a + holed, 1)
    np.nanvar(a + holed, 1), np.nanstd(a + holed, ddof=1)
"""

_NUMERICS = """
    np.clip(a, -1, 1), np.clip(a, None, b), np.clip(a, a_min=0, a_max=None), np.clip(a, max=0.5)
    np.clip(plain, s, 5), np.round(a), np.around(a, 1), np.nan_to_num(a + holed, nan=2.0)
    np.real(a + 1j * b), np.imag(a + 1j * b), np.angle(a + 1j * b), np.angle(a, deg=True)
    np.sinc(a), np.sinc(a / 60), np.sinc(a - plain_a)
    np.polyval(row, a), np.polyval([1.0, 0, 2], a), np.polyval(row, 2.0), np.vander(row, 4)
    np.polyfit(knots, line, 2), np.polyfit([0, 1, 3], tall, 1), np.fix(a)
    np.logspace(s, 1, 3), np.logspace(0, s, 3, base=2.0), np.nancumsum(a + holed, 1)
    np.polyfit(knots, line, 2, w=pos.ravel()), np.polyder(line, 2), np.polyint(row, 2, [s, 1.0])
    np.polyadd(row, line), np.polysub(line, [1.0, 2.0]), np.polymul(row, [0.0, 1.0, 2.0])
    np.poly(row), np.poly(m), np.roots(line), np.roots(np.poly(knots[:3]) + 0.001)
    np.geomspace(pos[0], 7.0, 4), np.geomspace(-1, -pos[0, 0], 3, endpoint=False)
    np.linspace(row, s, 4, axis=1, retstep=True), np.round(a * 1000, -2)
    np.unwrap(line * 3), np.unwrap(cube, axis=1, period=pos[0, 0]), np.unwrap(a * 4, 5, 0)
    np.real_if_close(a + 1e-17j), np.real_if_close(a + 1j * b), np.real_if_close(a)
    [np.rollaxis(cube[..., :1], axis, start) for axis in (0, 1, -1) for start in (0, 2, 3, -1)]
    np.trim_zeros(np.pad(row, 2)), np.trim_zeros(np.pad(row, 2), "b"), np.trim_zeros(np.pad(a, 1))
    np.lib.scimath.arcsin(9 * a), np.lib.scimath.arccos(9 * a), np.lib.scimath.arctanh(9 * a)
    np.lib.scimath.arcsin(a / 9), np.lib.scimath.logn(pos + 1, a), np.lib.scimath.power(a, 1.5)
    np.lib.scimath.sqrt(a), np.lib.scimath.log(a), np.lib.scimath.log2(pos), np.lib.scimath.log10(a)
    np.piecewise(a, [a < 0, a > 1], [np.negative, np.sqrt, s]), np.piecewise(s, [s < 9], [np.sin])
    np.piecewise(row, row > 0, [np.power], 2), np.apply_over_axes(np.sum, cube, [0, -1])
    np.interp(a * 3, knots, line, period=2.1), np.ediff1d(a, s, row)
    np.dot(a, row), np.dot(row, vec), np.dot(2.0, a)
    np.dot(plain, cube), np.inner(a, b), np.inner(s, a)
    np.outer(a, row), np.vdot(a * 1j, b), np.kron(a, row)
    np.cross(a, row), np.cross(tall, tall**2, axis=0)
    np.tensordot(a, b), np.tensordot(a, cube, (1, 2)), np.tensordot(row, vec, 0)
    np.einsum("ij,kj->ik", a, b), np.einsum("ii", m), np.einsum("ba", a), np.einsum(",i->i", s, row)
    np.einsum("...j,j", cube, row, optimize=True), np.einsum(a, [0, 1], row, [1], [0])
    np.einsum("ij,ij,j->", plain > -9, plain > -9, row)
    np.einsum("ij,ij,j->i", np.full((2, 3), 200, "u1"), np.full((2, 3), 200, "u1"), row)
    np.gradient(row, np.array([9, 5, 1], "u1")), np.interp(a, [-np.inf, 0.1, np.inf], row)
    np.einsum("bii,bi,i->b", cube, a, row), np.einsum("...,...", col, cube[:, 0])
    np.diff(a, 1, 0), np.diff(line, 2, prepend=0.0), np.diff(row, append=s), np.ediff1d(a)
    np.trapezoid(a), np.trapezoid(line, knots), np.trapezoid(a, dx=s, axis=0), np.trapezoid(a, b)
    np.gradient(line), np.gradient(line, knots), np.gradient(line, knots, edge_order=2)
    np.gradient(a), np.gradient(m, 0.5, 2.0, edge_order=2), np.gradient(a, s, axis=1)
    np.interp(a, knots, line), np.interp(0.1, knots, line)
    np.interp(a, [0, 1], [3, 5], left=s, right=0)
    [(np.convolve(line, line[:n], mode), np.convolve(line[:n], line, mode)) for n, mode in MODES]
    [(np.correlate(line, line[:n] * 1j, x), np.correlate(line[:n], line, x)) for n, x in MODES]
    np.convolve(line, np.ones(3) / 3), np.correlate(row, line)
"""

_LINALG = """
    np.linalg.solve(m, row), np.linalg.solve(np.eye(3) * 2, tall)
    np.linalg.inv(m), np.linalg.det(m)
    np.linalg.slogdet(cube), np.linalg.slogdet(m).logabsdet, np.linalg.matrix_power(m, 5)
    np.linalg.cholesky(m @ m.T), np.linalg.cholesky(m @ m.T, upper=True)
    np.linalg.cholesky(m + 6 * np.eye(3)), np.linalg.cholesky(m + 6 * np.eye(3), upper=True)
    np.linalg.eigvalsh(m), np.linalg.eigvalsh(m, "U"), abs(np.linalg.eigh(m, UPLO="U").eigenvectors)
    np.sort(abs(np.linalg.eigvals(m + m.T))), np.sum(abs(np.linalg.eig(m).eigenvectors), 1)
    np.linalg.svd(a, compute_uv=False), abs(np.linalg.svd(a, False).Vh), np.linalg.svdvals(a)
    np.linalg.qr(tall), np.linalg.qr(a, "r"), np.linalg.pinv(a), np.linalg.pinv(a, rcond=0.9)
    np.linalg.lstsq(tall, row), np.linalg.lstsq(a, col, rcond=None)
    np.linalg.cond(m), np.linalg.cond(m, 1), np.linalg.multi_dot([row, m, tall, a, vec])
    np.linalg.multi_dot([a, m, tall]), np.linalg.matmul(a, tall), np.linalg.outer(row, vec)
    np.linalg.norm(cube), np.linalg.norm(a, axis=1), np.linalg.norm(row, 1), np.linalg.norm(a, 2)
    np.linalg.norm(cube, np.inf, (2, 0), True), np.linalg.norm(a, "fro")
    np.linalg.norm(a, keepdims=True)
    np.linalg.vector_norm(a, ord=3), np.linalg.matrix_norm(cube, ord="nuc", keepdims=True)
    np.linalg.eigvals(m + m.T).sum(), np.linalg.pinv(m, hermitian=True)
    np.linalg.tensorsolve(m.reshape(3, 1, 3), row), np.linalg.tensorinv(m.reshape(3, 1, 3), 1)
    np.linalg.cross(a, b), np.linalg.diagonal(cube), np.linalg.trace(cube, offset=1)
    np.linalg.matrix_transpose(a), np.linalg.tensordot(a, b), np.linalg.vecdot(a, b)
"""

_FOURIER = [
    each("np.fft.{}(a), np.fft.{}(a, 4, 0, 'ortho')", "fft ifft rfft irfft hfft ihfft"),
    each("np.fft.{}(cube), np.fft.{}(cube, (2, 4), norm='forward')", "fft2 ifft2 rfft2 irfft2"),
    each("np.fft.{}(cube), np.fft.{}(cube, s=(4, 2), axes=(2, 0))", "fftn ifftn rfftn irfftn"),
    "np.fft.fftshift(a), np.fft.ifftshift(a, 1)",
]

_ALL = [*_UFUNCS, _OPERATORS, _SHAPES, _STATISTICS, _NUMERICS, _LINALG, *_FOURIER]
CALLS = [line.strip() for block in _ALL for line in block.splitlines() if line.strip()]
