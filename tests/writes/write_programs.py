"""Random programs of views, writes and arithmetic, as lines that any array library can run."""

import linecache
import re

import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

VIEWS = """
    {a}.T; {a}.reshape(-1); {a}.ravel(); {a}[...]; {a}[None]; {a}.squeeze(); {a}.real; {a}.view()
    np.flip({a}); np.atleast_2d({a}); np.swapaxes({a}, 0, -1); np.moveaxis({a}, 0, -1)
    np.expand_dims({a}, -1); np.array_split({a}, 2)[0]; np.rot90({a}); {a}.diagonal(); {a}.imag * 1
    np.broadcast_to({a}, (2, *{a}.shape)); np.einsum("ij->ji", {a}); {a}.reshape(-1, order="F")
    np.lib.stride_tricks.sliding_window_view({a}, 2, axis=0); {a}.astype({a}.dtype, copy=False)
    {a}.ravel("K"); {a}.ravel("A"); {a}.ravel("F"); {a}.conj()
"""
COPIES = """
    {a}.copy(); np.copy({a}); {a}.flatten(); np.conj({a}); +{a}; {a}.astype({a}.dtype); {a}.sum()
    np.zeros_like({a}); np.take({a}, 0, axis=0); np.roll({a}, 0); np.concatenate([{a}])
    np.full_like({a}, {b}.sum()); np.sin({a}); {a} * {b}; {a} * {a}; {a}.mean(axis=0)
    np.tile({a}, 1); {a}.flat[1:]
"""
WRITES = """
    {a} += {b}; {a} -= {b}; {a} *= {b}; {a} /= 2 + {b} * {b}; {a} += 0.25; {a} *= {b}.mean()
    {a} += {a}[::-1]; {a}[...] = {b}; {a}.fill({b}.mean()); {a}.flat[::2] = {b}; {a}.flat[1:] *= 0.5
    np.multiply({a}, {b}, out={a}); np.sin({b}, {a}); np.add({a}, {b}, out={a}, where=mask({a}))
    np.copyto({a}, {b}, where=mask({a})); np.fill_diagonal({a}, {b}.mean()); {a}.shape = -1
    np.put({a}, [0, -1, 0], {b}); np.putmask({a}, mask({a}), {b}); np.place({a}, mask({a}), {b})
    np.cumsum({b}, 0, None, {a}); {a}.real = {b}.real; {a}.imag = {b}.real.mean()
"""
AT_A_KEY = """
    {a}[{key}] = {value}; {a}[{key}] += {value}; {a}[{key}] *= {value}; {new} = {a}[{key}]
    np.add.at({a}, {key}, {value}); np.multiply.at({a}, {key}, {value}); np.sin.at({a}, {key})
"""


def mask(like):
    return np.arange(like.size).reshape(like.shape) % 3 != 1


def fitting(values, target):
    """The values, repeated or cut to the target's shape."""
    return values.ravel()[np.arange(target.size).reshape(target.shape) % values.size]


_GLOBALS = {"np": np, "array": np.array, "mask": mask, "fitting": fitting}
_BINDS = re.compile(r"v\d+ = ")


def split(templates):
    return [each.strip() for each in templates.replace("\n", ";").split(";") if each.strip()]


def run(lines, x):
    """The program's arrays at its end."""
    names = {"v0": x, "v1": np.cos(x), "v2": np.ones_like(x)}
    for line in lines:
        exec(line, _GLOBALS, names)
    return list(names.values())


def as_function(lines):
    """`run`, as a function whose source can be read, as that of a notebook's cell can."""
    names = ", ".join(f"v{n}" for n in range(3 + sum(map(bool, map(_BINDS.match, lines)))))
    body = ["v0, v1, v2 = x, np.cos(x), np.ones_like(x)", *lines, f"return [{names}]"]
    text, scope = "\n    ".join(["def run(x):", *body]) + "\n", dict(_GLOBALS)
    linecache.cache["<program>"] = 0, None, text.splitlines(True), "<program>"
    exec(compile(text, "<program>", "exec"), scope)
    return scope["run"]


@st.composite
def keys(draw, shape, new_axes):
    if not shape or draw(st.booleans()):
        return repr(draw(arrays.basic_indices(shape, allow_newaxis=new_axes)))
    items = []
    for size in shape[: draw(st.integers(1, len(shape)))]:
        several = st.lists(st.integers(-size, size - 1), min_size=3, max_size=3)
        flags = st.lists(st.booleans(), min_size=size, max_size=size).map(np.array)
        items.append(draw(several | st.slices(size) | st.integers(0, size - 1) | flags))
    return repr(tuple(items))


@st.composite
def programs(draw, dtype):
    """An argument and lines that NumPy runs without an error. A line that fails is left out."""
    shape = draw(st.sampled_from([(4,), (3, 3), (2, 3), (2, 2, 3)]))
    parts = np.random.default_rng(0).uniform(-1, 1, (2, *shape))
    x = parts[0] + 1j * parts[1] if dtype == "complex128" else parts[0]
    x, lines = np.array(x, order=draw(st.sampled_from("CF"))), []
    for _ in range(draw(st.integers(3, 12))):
        now = run(lines, np.copy(x))
        a, b = (draw(st.sampled_from(range(len(now))[::-1])) for _ in range(2))
        names = {"a": f"v{a}", "b": f"v{b}", "new": f"v{len(now)}"}
        kind = draw(st.sampled_from([AT_A_KEY, VIEWS, WRITES, AT_A_KEY, COPIES, WRITES]))
        line = draw(st.sampled_from(split(kind)))
        if kind in (VIEWS, COPIES):
            line = "{new} = " + line
        elif kind is AT_A_KEY:
            # NumPy's own ufunc.at can crash on a key with None.
            names["key"] = key = draw(keys(now[a].shape, new_axes=".at(" not in line))
            values = ["0.5", f"v{b}.mean()", f"fitting(v{b}, v{a}[{key}])", f"v{b}[{key}]"]
            names["value"] = draw(st.sampled_from(values))
        elif now[a].shape != now[b].shape:
            names["b"] = f"fitting(v{b}, v{a})"
        if is_valid([*lines, line := line.format(**names)], x, now[a], now[b]):
            lines.append(line)
    return x, lines


def is_valid(lines, x, target, source):
    if ".at(" in lines[-1] and not (target.flags.writeable and target.ndim):
        return False  # NumPy's ufunc.at ignores the flag
    if not target.ndim and re.search(r"take|fill|flat|put|place|\.(shape|real|imag) =", lines[-1]):
        return False  # NumPy lets a scalar through, and does nothing
    if np.shares_memory(target, source) and re.search(r"put|place|flat|fill_", lines[-1]):
        return False  # np.put and its like read values that they have just overwritten
    try:
        return all(each.size and np.abs(each).max() < 20 for each in run(lines, np.copy(x)))
    except (ValueError, TypeError, IndexError, AttributeError, Warning):
        return False
