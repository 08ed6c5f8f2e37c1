"""The shapes of a wrapped call's outputs when its arguments have symbolic sizes, as in Keras.

No guest can run on such arrays. So the function gets a trial at three concrete sizes, and each
length of its outputs is fitted as a linear function of a symbolic size, or of a product of two.
That is a guess, so every real run is checked against the shapes that it gives.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Protocol

from jax.export import is_symbolic_dim

from gradbridge.adapters._calls import shape_inference
from gradbridge.adapters._calls.calls import Call, Outline
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.types import Spec
from gradbridge.adapters._contract.errors import BridgeValueError
from gradbridge.adapters._jax import private


class Size(Protocol):
    """The length of an axis: an integer, or one of JAX's symbolic expressions."""

    def __add__(self, other: int, /) -> "Size": ...
    def __mul__(self, other: int, /) -> "Size": ...
    def __floordiv__(self, other: int, /) -> "Size": ...


def is_symbolic(specs: Sequence[Spec]) -> bool:
    return any(is_symbolic_dim(size) for spec in specs for size in spec.shape)


def outline_of(guest: Guest, call: Call, specs: Sequence[Spec]) -> Outline:
    """`shape_inference.outline_of`, for arguments with symbolic sizes."""
    sizes = list(dict.fromkeys(n for spec in specs for n in spec.shape if is_symbolic_dim(n)))
    names = sorted({name for size in sizes for name in private.variables_of(size)})
    # Multiples of 8 suit most strides, and no variable is a linear function of another.
    trials = [{x: 8 * (i + 1 + j * (i * i + j)) for j, x in enumerate(names)} for i in range(3)]
    outlines = [
        shape_inference.outline_of(guest, call, [_concrete(spec, values) for spec in specs])
        for values in trials
    ]
    products = list(map(math.prod, itertools.combinations_with_replacement(sizes, 2)))
    candidates: dict[Size, list[int]] = {
        x: [private.evaluated(x, each) for each in trials] for x in [*sizes, *products]
    }
    outputs = []
    for found in zip(*(each.outputs for each in outlines), strict=True):
        axes = zip(*(each.shape for each in found), strict=True)
        outputs.append(found[0]._replace(shape=tuple(_fitted(x, candidates, call) for x in axes)))
    return outlines[0]._replace(outputs=tuple(outputs))


def _concrete(spec: Spec, values: Mapping[str, int]) -> Spec:
    shape = (private.evaluated(n, values) if is_symbolic_dim(n) else n for n in spec.shape)
    return spec._replace(shape=tuple(shape))


def _fitted(found: Sequence[int], candidates: Mapping[Size, list[int]], call: Call) -> Size:
    """The constant, or the linear function of a candidate, that has these values in the trials."""
    if len(set(found)) == 1:
        return found[0]
    for size, values in candidates.items():
        slope = Fraction(found[1] - found[0], values[1] - values[0] or 1)
        offsets = {y - x * slope for x, y in zip(values, found, strict=True)}
        if len(offsets) == 1:
            return size * slope.numerator // slope.denominator + math.ceil(offsets.pop())
    raise BridgeValueError(
        f"An output of {call.function.name} has a size that is no simple function of its "
        "arguments' symbolic sizes. Give the arguments fixed sizes, or give a Keras layer a "
        "compute_output_shape method."
    )
