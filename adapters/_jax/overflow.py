"""Casts that tell `gb.trace` which values overflow or underflow, also inside a compiled program."""

import functools
import sys
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import Primitive

from gradbridge.adapters._arrays import dtypes
from gradbridge.adapters._contract import events
from gradbridge.adapters._contract.events import Site
from gradbridge.adapters._jax import private

# A frame in one of these packages is never reported as the user's line.
_LIBRARIES = ["jax", "flax", "equinox", "optax"]
_LIBRARIES += ["gradbridge", "gradbridge.adapters", "gradbridge.autodiff"]

# An identity op that reports what a cast to `dtype` would lose. It checks its operand if `site` is
# given, and its cotangent if `cotangent_site` is. Its transpose is therefore another probe.
_probe = Primitive("gradbridge_probe")


def line_of_current_op() -> str:
    """The user's line that made the op. For an op of backward, JAX gives the forward op's line."""
    packages = filter(None, map(sys.modules.get, _LIBRARIES))
    folders = tuple(f"{folder}/" for package in packages for folder in package.__path__)
    lines = private.lines_of(source_info_util.current())
    return next((line for line in lines if not line.startswith(folders)), "")


def site_of(op: str, line: str) -> Site:
    """The current op's pass and layer, from scopes such as "transpose(jvp(Model))/Dense_0".

    Flax and Equinox name a scope after each layer.
    """
    scopes = str(source_info_util.current_name_stack())
    direction = "backward" if "transpose(" in scopes else "forward"
    names = (each.rpartition("(")[2].rstrip(")") for each in scopes.split("/"))
    return Site(direction, op, line, "/".join(x for x in names if x and not x.startswith("gb_")))


def watched_cast(array: jax.Array, dtype: np.dtype, site: Site) -> jax.Array:
    """A cast that reports what it loses.

    A cast that widens does so in backward, where it narrows.
    """
    source = jax.typeof(array).dtype
    if dtype.name in events.SHORT_RANGE and source.itemsize > dtype.itemsize:
        report(array, dtype, site)
    result = jax.lax.convert_element_type(array, dtype)
    if source.name in events.SHORT_RANGE and dtype.itemsize > source.itemsize:
        backward = site._replace(direction="backward")
        return _probe.bind(result, dtype=source.name, site=None, cotangent_site=backward)
    return result


def report(array: jax.Array, dtype: np.dtype, site: Site) -> None:
    """Report what a cast of the array to `dtype` loses."""
    if dtype.name in events.SHORT_RANGE:
        _probe.bind(array, dtype=dtype.name, site=site, cotangent_site=None)


def _announce(site: Site, dtype: str, array: jax.Array) -> None:
    """Round the values on the host, and give the listeners both versions to compare."""
    exact = np.asarray(array)
    with np.errstate(all="ignore"):
        rounded = exact.astype(dtypes.numpy_dtype(dtype))
    for listener in events.listeners:
        listener.narrowed(site, exact, rounded)


@_probe.def_impl
def _run(
    array: jax.Array, *, dtype: str, site: Site | None, cotangent_site: Site | None
) -> jax.Array:
    if site is not None:
        jax.debug.callback(functools.partial(_announce, site, dtype), array)
    return array


@_probe.def_effectful_abstract_eval
def _abstract_eval(
    array: jax.core.ShapedArray, *, site: Site | None, **_: object
) -> tuple[jax.core.ShapedArray, set[object]]:
    return array, set() if site is None else {private.mild_effect}


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[jax.Array], **params: object
) -> tuple[jax.Array, jax.Array]:
    return _probe.bind(*primals, **params), _probe.bind(*tangents, **params | {"site": None})


def _transpose(
    cotangent: jax.Array, _: object, *, dtype: str, site: Site | None, cotangent_site: Site | None
) -> list[jax.Array]:
    if type(cotangent) is private.Zero:
        return [cotangent]
    return [_probe.bind(cotangent, dtype=dtype, site=cotangent_site, cotangent_site=None)]


def _batch(
    arrays: Sequence[jax.Array], axes: Sequence[int], **params: object
) -> tuple[jax.Array, int]:
    return _probe.bind(*arrays, **params), axes[0]


private.define_rules(_probe, jvp=_jvp, transpose=_transpose, batch=_batch, lower={None: _run})
