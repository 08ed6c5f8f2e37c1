"""Every case of the op suite: an expression over the arrays of `op_inputs`.

It is evaluated with `xp` as `gb.xp` on Tensors, and as torch's functions under torch's autograd.
After `=>` stands the reference, where torch spells it differently.
"""

import re
from typing import NamedTuple


class Case(NamedTuple):
    expression: str
    reference: str
    complex: bool  # it also runs on complex numbers
    smooth: bool  # finite differences can check it
    half: bool  # half precision keeps enough digits to compare
    standard: bool  # the array API standard can express it

    def __str__(self):
        return self.expression


CASES = []


def cases(lines, *, complex=False, smooth=True, half=True, standard=True):
    for line in filter(None, map(str.strip, re.sub(r"\s+=>", " =>", lines).splitlines())):
        expression, _, reference = map(str.strip, line.partition("=>"))
        CASES.append(Case(expression, reference or expression, complex, smooth, half, standard))


def each(template, names):
    return "\n".join(template.replace("{}", name) for name in names.split())


# Elementwise

cases(each("xp.{}(a)", "exp expm1 sin cos sinh cosh tanh tan square reciprocal"), complex=True)
cases(each("xp.{}(a)", "abs sign conj real negative positive sigmoid"), complex=True)
cases(each("xp.{}(pos + a / 8)", "sqrt log log1p log2 log10"), complex=True)
cases(each("xp.{}(a / 4)", "asin acos atan asinh atanh"), complex=True)
cases(each("xp.{}(a)", "ceil floor trunc round erf erfc relu gelu silu softplus log_sigmoid"))
cases(each("xp.{}(pos)", "gammaln digamma"))
cases(each("xp.{}(a, b)", "maximum minimum hypot atan2 logaddexp copysign"))
cases(each("xp.{}(a, 0.5), xp.{}(0.5, a)", "maximum minimum hypot atan2 logaddexp copysign"))
cases(each("xp.{}(row, col)", "maximum hypot logaddexp"))
cases(each("a {} b, row {} col, s {} a", "+ - * /"), complex=True)
cases(each("a {} 1.5, 1.5 {} a, a {} 2, s {} 2", "+ - * /"), complex=True)
cases(
    """
    xp.acosh(pos + 2 + a / 4)
    xp.imag(a * (1 + 2j))
    a * pos, pos / a, pos + a
    a * a + a
    -a, +a, abs(a)
    a**2, a**3, a**1, a**-1
    (pos + a / 8) ** b
    pos**a, 2**a, pos**0.4, pos**row
    xp.tanh(s), xp.exp(empty), empty * row
    xp.where(mask, a, b), xp.where(mask, a, 2.0), xp.where(mask, 0, row)
    """,
    complex=True,
    half=False,
)
cases(
    """
    a**2, a**3, pos**b, 2**a, pos**0.4, -a, a * a + a
    xp.where(a > b, a, row), xp.where(mask, 0, a)
    xp.gelu(a, approximate="tanh")
    xp.clip(a, -1, 0.5), xp.clip(a, None, 0.5), xp.clip(a, min=-1)
        => a.clamp(-1, 0.5), a.clamp(max=0.5), a.clamp(-1)
    xp.clip(a, row - 1, b + 0.5) => a.clamp(row - 1, b + 0.5)
    xp.clip(a, b, None), xp.clip(a, None, b) => a.clamp(min=b), a.clamp(max=b)
    a % pos, a % 0.5, 2.125 % pos => a % pos, a % 0.5, pos.new_tensor(2.125) % pos
    a // pos + a, a // 0.5 => (a / pos).floor() + a, (a / 0.5).floor()
    xp.nextafter(a, b) => a + 0 * b
    """
)
cases(
    """
    ops.erfinv(unit) => torch.erfinv(unit)
    ops.shares(a, 1) => torch.softmax(a, 1)
    ops.cbrt(a) => a.sign() * a.abs() ** (1 / 3)
    ops.logit(unit / 2 + 0.5) => torch.logit(unit / 2 + 0.5)
    ops.expit(a) => torch.sigmoid(a)
    ops.log_expit(a) => F.logsigmoid(a)
    ops.xlogy(a, pos), ops.xlog1py(a, pos) => torch.xlogy(a, pos), a * torch.log1p(pos)
    ops.entr(pos), ops.rel_entr(pos, abs(a)) => -pos * pos.log(), pos * (pos / a.abs()).log()
    ops.gamma(pos) => pos.lgamma().exp()
    ops.betaln(pos, 2.0), ops.beta(1.0, pos) => -(pos * (pos + 1)).log(), 1 / pos
    ops.erfcx(a) => torch.special.erfcx(a)
    ops.ndtri(unit / 2 + 0.5) => torch.special.ndtri(unit / 2 + 0.5)
    ops.log_ndtr(a * 4) => torch.special.log_ndtr(a * 4)
    ops.polygamma(pos, 2) => torch.polygamma(2, pos)
    xp.astype(a, xp.float32) * 2, a.astype("float32") => a * 2, a
    """,
    half=False,
    smooth=True,
)
cases("a ** xp.astype(index, a.dtype), a**0")
cases(
    """
    a * mask
    [x.astype(a.dtype) for x in (a**index, a * index, a / (index + 1))]
        => a**index, a * index, a / (index + 1)
    """,
    standard=False,
)

# Ties, zeros and kinks

cases(each("xp.{}(ties, other)", "maximum minimum copysign"), smooth=False)
cases(each("xp.{}(ties)", "abs sign relu gelu silu softplus log_sigmoid floor"), smooth=False)
cases(each("xp.{}(ties), xp.{}(ties, axis=1), xp.{}(zero, axis=0)", "max min"), smooth=False)
cases(each("xp.{}(holes), xp.{}(holes, axis=1), xp.{}(zero, axis=0)", "prod"), smooth=False)
cases(
    """
    xp.maximum(ties, 0), xp.minimum(1, ties)
    xp.maximum(gaps, other), xp.relu(gaps)
    xp.clip(ties, 0, 1) => torch.where((ties >= 0) & (ties <= 1), ties, ties.detach().clamp(0, 1))
    xp.clip(gaps, 0, 1) => torch.where(~((gaps < 0) | (gaps > 1)), gaps, gaps.detach().clamp(0, 1))
    xp.sqrt(xp.relu(ties))
    xp.sqrt(holes), xp.log(holes)
    holes**2, holes**1, holes**0, holes**0.5
    holes ** abs(other), 0.0**pos
    xp.atan2(ties, other)
    xp.hypot(ties, other) => torch.linalg.vector_norm(torch.stack([ties, other]), dim=0)
    xp.sort(ties), xp.sort(ties, descending=True)
    xp.std(zero), xp.std(ties, axis=0)
    xp.linalg.vector_norm(zero), xp.linalg.vector_norm(zero, ord=3)
    xp.linalg.vector_norm(holes, ord=0.5)
    xp.linalg.vector_norm(ties, ord=1), xp.linalg.vector_norm(ties, ord=xp.inf)
    """,
    smooth=False,
)
cases(
    "abs(a * zero), xp.sign(a * zero) => abs(a * zero), (a * zero).sgn()",
    complex=True,
    smooth=False,
)
cases(
    """
    xp.prod(holes * a, axis=1), xp.prod(holes * a)
    xp.cumulative_prod(holes * a, axis=1), xp.cumulative_prod(xp.reshape(holes, (6,)) * line)
    """,
    complex=True,
)

# Extremes

cases(each("xp.{}(far)", "sigmoid log_sigmoid softplus silu gelu tanh erf relu"), smooth=False)
cases(each("xp.{}(far, axis=-1)", "softmax log_softmax logsumexp"), smooth=False)
cases(each("xp.{}(masked, axis=-1)", "softmax logsumexp"), smooth=False)
cases(
    """
    xp.gelu(far, approximate="tanh")
    xp.logaddexp(far, a), xp.logaddexp(masked, a)
    xp.asinh(far), xp.hypot(far, a), xp.linalg.vector_norm(far, axis=0), xp.std(far, axis=0)
    """,
    smooth=False,
)

# Results without a gradient

cases(each("xp.where(ties {} other, ties, 2), 0 {} ties", "< <= > >= == !="), smooth=False)
cases(each("xp.{}(gaps + masked)", "isnan isinf isfinite"), smooth=False)
cases(each("xp.{}(mask, a > 0)", "logical_and logical_or logical_xor"))
cases(each("xp.{}(a), xp.{}(a, axis=1, keepdims=True)", "argmax argmin"))
cases(each("xp.{}(a > 0), xp.{}(a > -1, axis=1)", "all any count_nonzero"))
cases(
    """
    xp.signbit(a), xp.logical_not(a > 0), ~(a > 0), (a > 0) & mask, (a > 0) | mask, (a > 0) ^ mask
    a, index << 1, index >> 1
    xp.argsort(a), xp.nonzero(a > 0), xp.isin(index, index[1, :])
    xp.searchsorted(knots, row), xp.searchsorted(knots, row, side="right")
    """
)

# Reductions

_REDUCE = "xp.{}(a), xp.{}(a, axis=-1), xp.{}(cube, axis=(0, 2), keepdims=True)"
cases(each(_REDUCE, "sum mean prod var std logsumexp"), complex=True)
cases(each(_REDUCE, "max min"))
cases(each("xp.{}(s), xp.{}(a, axis=())", "sum mean max prod"))
cases(each("xp.{}(empty), xp.{}(empty, axis=0), xp.{}(empty, axis=1)", "sum prod"))
cases(each("xp.{}(a, axis=0), xp.{}(empty, axis=-1)", "softmax log_softmax"))
cases(each("xp.{}(a, axis=1, correction=1)", "var std"))
cases(
    each(
        "xp.{}(a, axis=1), xp.{}(row, include_initial=True), xp.{}(empty, axis=0)",
        "cumulative_sum cumulative_prod",
    ),
    complex=True,
)
cases(
    """
    xp.softmax(a, axis=-1), xp.log_softmax(a, axis=-1)
        => a.exp() / a.exp().sum(-1, True), a - a.logsumexp(-1, True)
    xp.diff(a), xp.diff(line, n=2), xp.diff(a, axis=0, prepend=b, append=b)
    """,
    complex=True,
)
cases(
    """
    xp.mean(empty, axis=1), xp.max(empty, axis=1), xp.logsumexp(empty, axis=1)
    xp.softmax(a, axis=None) => a.flatten().softmax(0).reshape(2, 3)
    xp.sort(a), xp.sort(a, axis=0, descending=True)
    """
)

# Shapes, joining and indexing

cases(
    """
    xp.reshape(a, (3, -1)), xp.reshape(s, (1,)), xp.reshape(empty, (3, 0))
    xp.permute_dims(cube, (1, 2, 0)), xp.matrix_transpose(cube), xp.moveaxis(cube, 0, -1)
    xp.broadcast_to(row, (2, 3)), xp.broadcast_to(s, (2, 3)), xp.broadcast_arrays(row, col)
    xp.flip(a), xp.flip(a, axis=1), xp.roll(a, 2), xp.roll(a, (1, -1), axis=(0, 1))
    xp.concat([a, b], axis=1), xp.concat([a, empty, pos]), xp.concat([row, s], axis=None)
    xp.stack([a, b, a], axis=-1), xp.unstack(a, axis=1)
    a[1], a[-1, 2], a[:, 1:], a[..., None, ::2], s[()], s[None], a[0:0]
    a[::-1], a[:, 2:0:-1], line[-2::-3] => a.flip(0), a[:, 1:].flip(1), line[[4, 1]]
    row[index], a[[1, 1, 0]], a[:, [-1, 2, 0]], a[[0, 0], [2, 2]]
    a[mask], cube[mask], cube[:, mask[0, :]]
    a.at[0, 1:].set(s), a.at[:, ::-1].add(row) => put(a, (0, slice(1, 3)), s), a + row.flip(0)
    row.at[index].add(a), a.at[mask].set(row) => row.index_put((index,), a, True), put(a, mask, row)
    """,
    complex=True,
)
cases(
    """
    a.copy(), ops.masked(a, mask) => a, a * mask
    xp.expand_dims(a, axis=1), xp.squeeze(col, axis=1), xp.meshgrid(row, vec)
    xp.tril(a), xp.triu(cube, k=1), xp.linalg.diagonal(cube, offset=1), xp.linalg.trace(cube)
    xp.tile(row, (2, 1)), xp.tile(a, (2,)), xp.repeat(a, 2, axis=1), xp.repeat(row, index[0, :])
    xp.pad(a, ((0, 1), (2, 0)), constant_values=1.5) => F.pad(a, (2, 0, 0, 1), value=1.5)
    xp.pad(row, 2, "reflect"), xp.pad(row, (1, 2), "wrap")
        => row[[2, 1, 0, 1, 2, 1, 0]], row[[2, 0, 1, 2, 0, 1]]
    xp.take(a, index[0, :], axis=1), xp.take_along_axis(a, index, axis=1)
    xp.asarray([[s, 1.0, row[0]], vec]) => torch.stack([torch.stack([s, s * 0 + 1, row[0]]), vec])
    xp.full((2, 3), s), xp.full_like(a, s), xp.zeros_like(a) + xp.ones_like(a)
        => s.expand(2, 3), s.expand(2, 3), a * 0 + 1
    xp.linspace(s, 2.0, 3) => s + (2 - s) * torch.tensor([0, 0.5, 1], dtype=s.dtype)
    a[0, :] + a[1, :] * a[0, :], a[a > 0]
    cube[0, :, [1, 1]] => cube[0][:, [1, 1]].T
    row.at[[0, 2, 0]].set(vec) => torch.stack([vec[2], row[1], vec[1]])
    a.at[a > 0].set(0), a.at[1].add(2.0) => a.clamp(max=0), a + torch.tensor([[0], [2]])
    """
)

# Products

cases(
    """
    a @ tall, a @ row, row @ tall, row @ vec
    cube @ tall, a @ cube, cube @ cube, cube @ row, row @ cube
    pos @ tall => pos.to(tall.dtype) @ tall
    empty @ tall, empty.mT @ empty
    xp.vecdot(a, b), xp.vecdot(a, col, axis=0)
    xp.tensordot(cube, m), xp.tensordot(a, cube, axes=([1, 0], [2, 0]))
    xp.einsum("ij,jk,kl", a, m, tall), xp.einsum("...ii->...i", cube)
    xp.linalg.outer(row, vec), xp.linalg.cross(a, b)
    ops.convolve_valid(line, row) => line.unfold(0, 3, 1) @ row.flip(0)
    """,
    complex=True,
)
cases(
    """
    xp.dot(a, tall), xp.dot(a, cube) => a @ tall, torch.einsum("ij,bjk->ibk", a, cube)
    xp.einsum("bij,bj->bi", cube, a), xp.einsum("ij,ij->", a, col), xp.einsum("i,j", row, vec)
    """
)

# Linear algebra. `hermitian` and `definite` build such a matrix from any square one.

cases(
    """
    xp.linalg.solve(m, tall), xp.linalg.solve(m, row), xp.linalg.solve(cube, tall)
    xp.linalg.inv(m), xp.linalg.inv(cube)
    xp.linalg.det(m), xp.linalg.det(cube)
    ops.cofactors(m) => torch.linalg.det(m) * torch.linalg.inv(m).mT
    xp.linalg.slogdet(m)
    xp.linalg.cholesky(definite(m)), xp.linalg.cholesky(definite(cube), upper=True)
    xp.linalg.eigvalsh(hermitian(m))
    [(w, abs(v)) for w, v in [xp.linalg.eigh(hermitian(cube))]]
    [v[:, :1] @ xp.conj(v[:, :1]).mT for _, v in [xp.linalg.eigh(hermitian(m))]]
    xp.linalg.svdvals(a), xp.linalg.svd(tall)[1]
    [(u @ vh, abs(u), w) for u, w, vh in [xp.linalg.svd(tall, full_matrices=False)]]
    [(u @ vh[:2, :], abs(vh[:2, :])) for u, _, vh in [xp.linalg.svd(a)]]
    abs(xp.linalg.svd(m)[0]), abs(xp.linalg.svd(m)[2])
    xp.linalg.qr(m), xp.linalg.qr(tall)
    xp.linalg.qr(a)
    xp.linalg.qr(tall, mode="complete")[1] => F.pad(xp.linalg.qr(tall)[1], (0, 0, 0, 1))
    xp.linalg.pinv(a), xp.linalg.pinv(tall)
    xp.linalg.vector_norm(a), xp.linalg.vector_norm(a, axis=1, ord=3, keepdims=True)
    """,
    complex=True,
    half=False,
)
cases(
    """
    xp.linalg.matrix_power(m, 3), xp.linalg.matrix_power(m, -2), xp.linalg.matrix_power(m, 0) + m
    xp.linalg.matrix_rank(m), xp.linalg.matrix_rank(singular)
    xp.linalg.det(m[:0, :0]), xp.linalg.inv(m[:0, :0])
    [xp.linalg.matrix_norm(a, ord=ord) for ord in ("fro", "nuc", 1, -1, 2, -2, xp.inf)]
    [xp.linalg.vector_norm(a, axis=0, ord=ord) for ord in (1, -1, xp.inf, -xp.inf)]
    xp.linalg.vector_norm(holes * a, ord=0) => (holes * a).sign().abs().sum()
    xp.linalg.det(singular) => (singular[0] * torch.linalg.cross(singular[1], singular[2])).sum()
    """,
    half=False,
)
cases("xp.linalg.solve(definite(m), tall), xp.linalg.det(definite(m)), xp.linalg.svdvals(a)")
cases(
    """
    xp.sum(abs(xp.linalg.eigvals(m)) ** 3)
    xp.sum(abs(xp.prod(ops.roots(row)))) => abs(row[2] / row[0])
    [xp.sum(abs(v * w), axis=1) for w, v in [xp.linalg.eig(m)]]
    """,
    complex=True,
    half=False,
    standard=False,
)

# Fourier transforms

cases(
    each("xp.fft.{}(a), xp.fft.{}(a, n=4, axis=0, norm='ortho')", "fft ifft irfft hfft"),
    complex=True,
)
cases(each("xp.fft.{}(a, n=2, norm='forward'), xp.fft.{}(a, n=5)", "fft irfft"), complex=True)
cases(
    each("xp.fft.{}(a), xp.fft.{}(cube, s=(3, 2), axes=(0, 2))", "fftn ifftn irfftn"), complex=True
)
cases(each("xp.fft.{}(a), xp.fft.{}(a, n=4, norm='ortho'), xp.fft.{}(a, n=2)", "rfft ihfft"))
cases("xp.fft.rfftn(a), xp.fft.rfftn(cube, s=(2, 4), axes=(2, 0))")
cases("xp.fft.fftshift(a), xp.fft.ifftshift(a, axes=1)")

SMOOTH = [case for case in CASES if case.smooth and "float32" not in case.expression]
