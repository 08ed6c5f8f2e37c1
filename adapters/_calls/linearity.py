"""The check that forward mode by the double-backward trick has given the derivative.

The trick transposes a backward pass by differentiating it. That is right only if the pass is linear
in its gradient, which one that clips is not, and if its library can follow it, which fails for one
that detaches or computes in NumPy. Either fault would give a wrong tangent without an error.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.linalg import norm

from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._calls.types import Spec
from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY

# A linear pass scales by the first exactly. What it makes of the second shows how much it rounds.
FACTORS = EXACT, ROUNDED = -0.5, 0.7

Group = Sequence[np.ndarray]


def probe(output: Spec) -> np.ndarray:
    """A cotangent without any pattern, which could hide a fault by cancelling."""
    real, imaginary = np.random.default_rng(0).uniform(0.5, 1, (2, *output.shape)).astype("float32")
    return np.asarray(real + 1j * imaginary if KIND[output.dtype] == "complex" else real)


class Trick(NamedTuple):
    """The arrays of one use of the trick. Each field is a list."""

    inputs: Group  # those that are differentiated
    outputs: Group  # the floating ones
    tangents: Group  # of the inputs
    pushed: Group  # what the trick made of those
    probes: Group  # cotangents of the outputs
    grads: Group  # what the backward pass made of those
    exact: Group  # and of their multiples by `FACTORS`
    rounded: Group


def check(*groups: Group) -> None:
    """Raise unless the tangents are those of the transposed backward pass. Takes a `Trick`."""
    found = Trick(*groups)
    dtypes = {NUMPY.dtype_of(each) for each in (*found.probes, *found.grads)}
    eps = max((float(np.finfo("f" if x in NARROW else x).eps) for x in dtypes), default=0.0)
    tolerance = eps**0.5 if dtypes.isdisjoint(NARROW) else 0.05
    x, y, tangent, push, probe, grad, half, other = map(_joined, found)
    with np.errstate(all="ignore"):  # a comparison with NaN is false, and such a result shows
        if (abs(half - EXACT * grad) > 0.02 * abs(grad[np.isfinite(grad)]).max(initial=0)).any():
            raise BridgeRuntimeError(
                "The wrapped function has a hook or a custom backward that is not linear in its "
                "gradient, as one that clips it is not, so it has no forward mode. Take this "
                "derivative in reverse mode."
            )
        # A map and its transpose give the same inner product.
        ahead, back = (probe.conj() * push).real, (grad.conj() * tangent).real
        finite = np.isfinite(ahead).all() and np.isfinite(back).all()
        # A derivative that cancels is nothing but rounding. Here are two estimates of its size.
        unresolved = eps * norm(y) * abs(tangent).max(initial=0) / abs(x).max(initial=1)
        noise = 100 * norm((other / ROUNDED - grad) * tangent) + 8 * np.nan_to_num(
            unresolved, posinf=0
        )
        allowed = tolerance * (norm(ahead) + norm(back)) + noise
        if finite and abs(ahead.sum() - back.sum()) > allowed:
            raise BridgeRuntimeError(
                "The wrapped function has a custom backward that cannot itself be differentiated, "
                "as one that detaches its gradient or computes in NumPy cannot, so it has no "
                "forward mode. Write that backward in its library's ops, or use reverse mode."
            )


def _joined(arrays: Group) -> np.ndarray:
    """All the elements in one vector, in double precision."""
    wide = np.complex128 if any(map(np.iscomplexobj, arrays)) else np.float64
    return np.concatenate([np.zeros(0, wide), *(np.ravel(x).astype(wide) for x in arrays)])
