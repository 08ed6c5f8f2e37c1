"""Rewritten code means what it meant, in each part of Python and of NumPy that has a hook."""

import asyncio
import cmath
import collections
import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import numbers
import operator
import statistics
import warnings
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from plain_call import X, assert_right, functions_of
from scipy import constants, signal, stats

import gradbridge as gb

M = np.array([[4.0, 1, 0], [1, 3, 1], [0, 1, 5]])


def _filled(x):
    u = np.zeros(3)
    u[:] = x * x
    return u


# Aliases of a buffer


def views_made_before_the_write(x):
    u = np.zeros((3, 4))
    row, column, flat, turned = u[1], u[::-1, 2], u.ravel(), u.T
    u[1, :3] = x
    column[0] = x[0] * x[1]
    return row.sum() + column @ x + (flat * np.arange(12)).sum() + turned[2, 2]


def write_through_a_view_of_a_fortran_array(x):
    u = np.ones((3, 2), order="F")
    u[:, 1][:] = x**2
    return u.ravel("F")[4] + u.reshape(-1)[5]


def windows_over_a_buffer(x):
    u = np.ones(5)
    windows = np.lib.stride_tricks.sliding_window_view(u, 2)
    u[1:4] = x
    return windows.prod(axis=1).sum()


def parts_of_a_complex_buffer(x):
    z = np.zeros(3, complex)
    imaginary = z.imag
    z.real = x
    imaginary[1:] = x[:2] ** 2
    return abs(z).sum() + imaginary.sum()


def aliases_in_containers(x):
    u = np.zeros(3)
    held = {"list": [u], "pair": (u, u[1:])}
    u += x**2
    (first, second), third = held["pair"], held["list"][0]
    assert first is u
    return (
        np.concatenate(held["pair"]).sum() + sum(held["list"])[0] + first[0] * second[1] + third[2]
    )


def written_while_it_is_looped_over(x):
    u = np.ones(4)
    for i, value in enumerate(u[:-1]):
        u[i + 1] = value * x[i]
    for row in (v := np.ones((2, 3))):
        row *= x
    return u.sum() + v.sum()


def filled_by_the_other_operand(x):
    def fill(u):
        u[:] = x
        return 1.0

    u = np.zeros(3)
    return (u * fill(u)).sum()


def unpacked_in_a_loop(x):
    total = 0
    for (a, _, c), weight in [(_filled(x), 1), (_filled(2 * x), 3)]:
        total += a * c * weight
    return total


def truth_of_a_buffer(x):
    u = np.ones(1)
    u[0] = x[0] * 0
    return x[0] if u else x[1] if 0 <= u < 1 and 0 in u else x[2]


def copies_of_a_buffer(x):
    u = _filled(x)
    shallow, deep, method = copy.copy(u), copy.deepcopy({"u": u}), u.copy()
    u[:] = 0
    return shallow[0] + deep["u"][1] + method[2]


def new_shape_in_place(x):
    u = np.zeros(6)
    u[::2] = x
    with warnings.catch_warnings(action="ignore"):  # NumPy 2.5 deprecates it
        u.shape = (2, 3)
    return u[1, 1] * u[0].sum()


def every_way_to_write(x):
    a, b, c, d, e, f, g = (np.ones(3) for _ in range(7))
    a.fill(x[0])
    np.copyto(b, x)
    np.put(c, [2], x[1])
    d.flat[1:] = x[:2]
    np.putmask(e, x > 1, x)
    np.cumsum(x, out=f)
    operator.imul(g, x)
    a.sort()
    return np.prod([a, b, c, d, e, f, g], axis=0).sum()


def integer_buffers_round(x):
    counts = np.zeros(3, int)
    counts[:] = 3 * x
    counts[0] = x[2]
    return counts @ x


def float32_buffer(x):
    u = np.zeros(3, np.float32)
    u[0] = x[0]
    assert (u * float(x[1])).dtype == np.float32
    return x.sum()


def array_of_objects(x):
    cells = np.empty(2, object)
    cells[0], cells[1] = x[0], _filled(x)[1]
    return np.array(cells, float).prod() + np.array([x[2], 1], dtype=object).sum()


def buffer_that_compiled_code_fills(x):
    u = np.empty(3)
    np.random.default_rng(0).random(out=u)
    u *= x
    return u.sum()


# Constructors and numbers


def asarray_is_an_alias_and_array_a_copy(x):
    u = x * 1
    same, other = np.asarray(u), np.array(u)
    same[0] = x[1] ** 2
    other[1] = 0
    return u.sum() + other.sum()


def constructors(x):
    parts = [
        np.array(x[0], ndmin=2).ravel(),
        np.ascontiguousarray(np.outer(x, x).T)[0],
        np.asfortranarray([[x[0], 1], [2, x[1]]]).T.ravel()[:2],
        np.full((2,), x[1]),
        np.full_like(X, x[2]),
        np.fromiter((each**2 for each in x), float),
        np.arange(x[0], 3.0, x[1]),
        np.float64([x[0], x[1]]),
        np.require(x, requirements="C"),
        np.asarray_chkfinite(x),
        np.r_[x[0], 0, x[1:]],
        np.c_[x, X].ravel(),
        np.fromfunction(lambda i: i * x[0], (3,)),
        np.vectorize(lambda a: math.sin(a) if a > 1 else a * x[0])(x),
        np.vectorize(lambda a: a * math.cos(x[1]))(X),
        np.apply_along_axis(lambda row: float(row @ x), 1, M),
        np.piecewise(X, [X < 1], [lambda a: a * x[0], 2.0]),
    ]
    return np.sum(np.hstack(parts) ** 2)


def lists_as_operands(x):
    items = [x[0], 2.0, x[1] * x[2]]
    return np.exp(items).sum() + np.dot(items, items) + (X * items).sum() + np.linalg.norm(items)


def methods_of_plain_arrays(x):
    return M.dot(x).sum() + X.clip(x[0] + 0.1, 2).sum() + X.searchsorted(x[1] + 0.1) * x[0]


def polynomials(x):
    family = np.polynomial
    return family.polynomial.polyval(x[0], x) + family.legendre.legval(X, x).sum()


def numbers_rebind(x):
    a = float(x[0])
    b = a
    b += x[1]
    c = np.asarray(x[2])
    d = c
    d *= 2
    return a * b * c


def python_numbers_keep_their_ways(x):
    a = float(x[0])
    assert type(a) is float and type(-a * 2) is float and type(a * x[0]) is np.float64
    assert type((-a) ** 0.5) is complex and type(round(a)) is int and math.floor(x[2]) == 2
    with pytest.raises(ZeroDivisionError):
        a / 0
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        math.sqrt(-a)
    return abs((-a) ** 0.5) + round(x[1], 3) * 0 + sum(divmod(x[1], a)) + pow(a, 2)


def all_of_math(x):
    a, b = x[0], x[1]
    unary = (
        "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh"
    )
    more = "asinh atanh erf erfc gamma lgamma fabs degrees radians"
    total = sum(getattr(math, name)(a) for name in f"{unary} {more}".split())
    total += sum(getattr(math, name)(b, a) for name in ("pow", "log", "fmod", "remainder"))
    total += math.acosh(b) + math.ldexp(a, 2) + math.modf(b)[0] + math.prod(x) + math.gamma(-a)
    total += math.frexp(x[2])[0]
    z = cmath.sqrt(-a) + cmath.exp(complex(a, b)) + cmath.rect(a, b)
    return total + z.real * z.imag + sum(cmath.polar(z))


def random_draws(x):
    rng, old = np.random.default_rng(1), np.random.RandomState(1)
    drawn = rng.uniform(x[0], x[2], size=2).sum() + rng.exponential(x).sum() + rng.lognormal(x[0])
    drawn += sum(each.multivariate_normal(x, M + np.diag(x), 2).prod() for each in (rng, old))
    return drawn + old.normal(scale=x[1]) + rng.gumbel(x[0], x[1]) + rng.random()


def random_selections(x):
    rng, u = np.random.default_rng(2), _filled(x)
    rng.shuffle(u)
    np.random.seed(3)
    picked = rng.choice(x, 4, p=x / x.sum()).sum() + rng.permutation([x[0], x[1]])[0]
    return u @ X + picked * rng.poisson(5 * x[2]) + np.random.normal(x[0], x[1])


def frames_by_strides(x):
    u = np.concatenate([x, x**2])
    frames = np.lib.stride_tricks.as_strided(u, (2, 4), (2 * u.itemsize, u.strides[0]))
    before = frames.prod()
    u[2] *= x[0]
    return before + frames.prod(axis=1).sum()


@functools.cache
def _paths(p, n):
    return math.exp(p) if n < 2 else p * _paths(p, n - 1) + _paths(p, n - 2) / 4


def caches(x):
    memo, key = {}, float(x[1])
    for _ in range(2):
        if key not in memo:
            memo[key] = math.sin(key)
    return _paths(float(x[0]), 40) + memo[key] * len(memo)


def array_likes(x):
    class Series:
        def __array__(self, dtype=None, copy=None):
            return _filled(x)

    return np.array(Series()).sum() + np.mean(collections.deque([_filled(x), x]))


def indices_are_plain(x):
    names = {0: 1.0, 1: 2.0, 2: 3.0}
    assert np.argmax(x) in {2} and type(x > 1) is np.ndarray
    return names[x.argmin()] * x[0] + np.bincount(np.argsort(x)) @ x


# Type checks


def type_checks(x):
    assert isinstance(x, np.ndarray) and type(x) is np.ndarray and x.__class__ is np.ndarray
    assert isinstance(x[0], float) and isinstance(x[0], numbers.Real) and np.isscalar(x[0])
    assert not isinstance(x[0], np.ndarray | Iterable) and not hasattr(x[0], "__len__")
    assert isinstance(np.asarray(x[0]), np.ndarray) and not np.iterable(x[0])
    assert x.flags.c_contiguous and not hasattr(x, "requires_grad")
    return x.prod()


def duck_typing(x):
    def total(value):
        try:
            return sum(total(each) for each in value) * len(value)
        except TypeError:
            return value**2

    return total(x)


@functools.singledispatch
def _size(value):
    return 0.0


@_size.register
def _(value: np.ndarray):
    return math.hypot(*value)


def single_dispatch(x):
    return _size(x)


# What is followed


def _logged(function):
    @functools.wraps(function)
    def wrapper(*args):
        return float(function(*args))

    return wrapper


@_logged
@np.errstate(all="ignore")
def _decorated(x):
    return math.exp(x[0])


@contextlib.contextmanager
def _doubled(x):
    yield np.array([x[1], x[1]])


def decorators(x):
    with _doubled(x) as pair:
        return _decorated(x) + pair.prod()


def _scaled(a, *, by=1.0):
    return math.sin(a) * by


def functions_as_values(x):
    total = sum(map(math.exp, x)) + functools.reduce(_logged(operator.mul), x)
    total += functools.partial(_scaled, by=x[0])(x[1]) + max(x, key=_scaled) + sorted(_filled(x))[1]
    return total + sum(itertools.starmap(math.atan2, itertools.pairwise(_filled(x))))


def standard_library_statistics(x):
    return statistics.fmean(x) + statistics.median(_filled(x))


# fmt: off
_FIRST, _SECOND = (lambda x: math.sin(x[0])), (lambda x: math.cos(x[1]))
# fmt: on


def lambdas_on_one_line(x):
    return _FIRST(x) + 2 * _SECOND(x)


def generators_and_coroutines(x):
    def powers():
        u = np.ones(3)
        while True:
            u *= x
            yield u

    async def later():
        return math.log(x[0])

    with contextlib.suppress(StopIteration), pytest.raises(StopIteration) as stopped:
        later().send(None)
    return sum(u.sum() for u in itertools.islice(powers(), 3)) + stopped.value.value


def event_loop(x):
    async def later():
        await asyncio.sleep(0)
        return _filled(x).sum()

    return asyncio.run(later())


def worker_threads(x):
    u = _filled(x)
    with ThreadPoolExecutor(2) as pool:
        return sum(pool.map(lambda i: _filled(x)[i] * math.sqrt(u[i]), range(3)))


class _Shape:
    __slots__ = ("_sides",)

    def __new__(cls, *sides):
        return super().__new__(cls)

    def __init__(self, *sides):
        self.sides = sides

    @property
    def sides(self):
        return self._sides

    @sides.setter
    def sides(self, values):
        self._sides = np.zeros(len(values))
        self._sides[:] = values

    @classmethod
    def square(cls, side):
        return cls(float(side), side)

    @staticmethod
    def root(value):
        return math.sqrt(value)

    def __lt__(self, other):
        return self._sides.sum() < other._sides.sum()

    def __abs__(self):
        return self._sides.prod()

    def __float__(self):
        return float(self._sides[0])


@dataclasses.dataclass(frozen=True)
class _Settings:
    rate: float
    decay: float = dataclasses.field(init=False)

    def __post_init__(self):
        object.__setattr__(self, "decay", math.exp(-self.rate))

    @functools.cached_property
    def table(self):
        return np.array([self.rate, self.decay])


def classes(x):
    small, large = _Shape.square(x[0]), _Shape(*x)
    large.sides *= 2
    assert small < large and min(large, small) is small
    settings = _Settings(x[1])
    assert settings.table is settings.table
    return _Shape.root(abs(large)) + float(small) + settings.table.prod()


def texts_are_source(x):
    shape, scope = _Shape(*x), {"u": _filled(x)}
    exec("def read(shape, pair): return shape._sides.max() * pair[0][1] + (u > 1) @ u", scope)
    return scope["read"](shape, [_filled(2 * x)]) + eval("u.sum()", scope)


def transforms_inside(x):
    u = _filled(x)
    return (
        gb.grad(lambda y: math.sin(y[0]) * _filled(y) @ u)(x).sum()
        if _is_tensor(x)
        else _by_hand(x)
    )


def _is_tensor(x):
    return isinstance(x, gb.Tensor)


def _by_hand(x):
    return math.cos(x[0]) * np.sum(x**4) + math.sin(x[0]) * np.sum(2 * x**3)


# The rest of the language


def frames_are_the_users(x):
    y = x[0]
    assert set(locals()) - {"@py_assert0"} >= {"x", "y"}
    return eval("y * y")


def scopes(x):
    count = 0.0

    def add(value: "not a name") -> float:  # noqa: F722
        nonlocal count
        count += math.exp(value)

    class Local:
        factor = float(x[0])
        factor *= 2

    [add(each) for each in x if each]
    table = {k: float(v) for k, v in enumerate(x)}
    del table[0]
    table[1] **= 2
    match table:
        case {1: first, **rest} if first > 0:
            return count * Local.factor + first + rest[2]


def order_of_evaluation(x):
    order = []

    def noted(name, value):
        order.append(name)
        return value

    u = np.zeros(3)
    noted("target", u)[noted("key", 1)] += noted("value", x[0])
    noted("target", u)[noted("key", 2)] = noted("value", x[1])
    assert order == ["target", "key", "value", "value", "target", "key"]
    return u.sum()


def lists_grow_in_place(x):
    items = alias = [1.0]
    items += [x[0]]
    items.extend(_filled(x))
    items[:1] = _filled(x)
    return math.fsum(alias * 2)


def text(x):
    u = _filled(x)
    assert f"{x[0]:.1f} {float(x[1]):.0f} {u.round(1)}" == "0.7 1 [0.5 1.7 4.4]"
    assert "%.1f %d" % (u[0], x[2]) == "{:.1f} {}".format(u[0], 2)  # noqa: UP031, UP032
    assert str(x.round(1)) == "[0.7 1.3 2.1]"
    return u.sum()


def scalars_raise_what_a_handler_expects(x):
    number, scalar, raised = float(x[0]), x[1] * 2, 0
    with pytest.raises(TypeError, match="not subscriptable"):
        number[()]
    try:
        scalar[scalar > 9] = 0
    except TypeError:
        raised += 1
    return number * scalar * (raised + len(getattr(number, "shape", "ab")))


def out_by_position(x):
    product, sums, nothing = np.empty(3), np.empty(3), M[:0, [1, 2]]
    np.dot(M, x, product)
    np.cumsum(product, 0, None, sums)
    nothing += x[:2]
    np.concatenate([x[1:], x[:1] ** 2], 0, product)
    return (sums + product) @ x


def dicts_with_tracked_keys(x):
    first, memo = x[0], {}
    for each in (first, x[1], first):
        if (each, 2) not in memo:
            memo[each, 2] = each**2
    return sum(memo.values()) * len({first, x[2]}) + {first: x[1]}.get(first)


def masked_arrays_without_a_mask(x):
    seen = np.ma.array(M, mask=False)
    assert not np.ma.is_masked(x)
    return np.dot(seen[0] - x, np.ma.getdata(x)) + np.dot(seen[1], np.ma.filled(x, 0))


def methods_that_a_tensor_lacks(x):
    u = (x * x).view(np.ndarray).astype(float, order="F", casting="safe")
    np.array(u, copy=np._CopyMode.IF_NEEDED)[0] = x[1]  # as array-api-compat says it
    u.setflags(write=False)
    chosen = np.array([0, 1, 0]).choose([x, u])
    return u.compress(x > 1).sum() + chosen[x.argpartition(1)[2]] + x[0].is_integer()


def grids_and_enumerations(x):
    rows, columns = np.mgrid[0 : x[0] : 3j, -1 : 2 : x[1]]
    tall, wide = np.ogrid[x[2] : 4, 0 : x[0] : 2j]
    table = rows * columns + np.mgrid[: x[1] : 3j]
    return sum((i + 2 * j) * each for (i, j), each in np.ndenumerate(table)) + np.sum(tall * wide)


def along_an_axis(x):
    scaled = np.apply_along_axis(lambda row, by: [by * row[0], math.exp(by)], 0, M, by=x[0])
    peaks = np.apply_along_axis(np.argmax, 1, M * x)
    return np.sum(scaled[0] * np.apply_along_axis(np.sort, 0, M * x)[peaks]) + scaled[1, 2]


def polynomial_objects(x):
    slope = np.polyder(np.polymul(np.poly1d(x), [1, x[0]]))
    return slope(0.5) + np.polydiv(x, [1, x[1]])[1][0]


def methods_of_a_buffer_as_keys(x):
    u, order = _filled(x[::-1]), [0, 1, 2]
    order.sort(key=u.item)
    least = heapq.nsmallest(2, range(3), key=u.__getitem__)
    return x[order[0]] ** 2 + x[min(range(3), key=u.__getitem__)] ** 3 + x[least[0]] ** 4


def special_methods_of_a_plain_array(x):
    u = np.zeros(3)
    list(map(u.__setitem__, range(3), x * x))
    return u.__iadd__(x).__rsub__(x).prod()


def iterators_made_before_the_write(x):
    u = np.zeros(3)
    pairs, chained = itertools.pairwise(u), itertools.chain.from_iterable([u, u])
    u += x
    return x[0] * (sum(a < b for a, b in pairs) + sum(each > 1 for each in chained))


def a_cache_that_is_cleared(x):
    scale = [x[1]]
    scaled = functools.cache(lambda t: t * scale[0])
    before, scale[0] = scaled(t := x[0]), x[2]
    scaled.cache_clear()
    return before * scaled(t)


@dataclasses.dataclass(frozen=True)
class _Decay:
    rate: float
    time: float = 1.0

    def __post_init__(self):
        object.__setattr__(self, "left", math.exp(-self.rate * self.time))


def a_replaced_dataclass(x):
    return dataclasses.replace(_Decay(x[0]), time=x[1]).left


def roundabout_ways_to_a_buffer(x):
    u = _filled(x)
    total = (weakref.proxy(u) * 2).sum() + u[1:].base.sum() + (x * 2)[1:].base.sum()
    total += np.array([u, None], dtype=object)[0].sum() + np.ones(3).max(initial=u[2])
    total += np.frompyfunc(lambda a: a * u.sum(), 1, 1)(X).sum() + (2.0).__mul__(u[0])
    return total + sum(u.flat) + operator.methodcaller("sum")(u) + sum(collections.deque(u))


def scipys_own_python(x):
    poles = signal.tf2zpk([1.0], [1, 3 * x[1], x[0]])[1]
    return (
        stats.gmean(x) + stats.skew(x) + constants.convert_temperature(x[0], "C", "F") + max(poles)
    )


def objects_cast_to_floats(x):
    table = np.empty(2, object)
    table[0], table[1] = x[0] * x[1], 2.0
    return np.sin(table.astype(float)).sum()


@pytest.mark.parametrize("program", functions_of(globals()))
def test_gradient(program):
    assert_right(program)
