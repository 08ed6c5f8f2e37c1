"""Output sizes as formulas of input sizes, so that one compiled program serves many shapes.

The formulas are fitted to trials at several sizes. Every real run is checked against them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Sizes = Sequence[int]


class Formula(NamedTuple):
    """`slope` times the product of some of the variables, plus `offset`."""

    variables: tuple[int, ...]
    slope: int
    offset: int

    def __call__(self, values: Sequence[Any]) -> Any:
        if not self.variables:
            return self.offset
        return self.slope * math.prod(values[i] for i in self.variables) + self.offset


def fit(
    sizes_at: Callable[[Sizes], Sizes | None], now: Sizes, *, free: bool
) -> list[Formula] | None:
    """A formula for each size that `sizes_at` gives, or None if one of them is not that simple.

    `sizes_at` gives None for values that the function refuses. If it is `free`, as when it computes
    nothing, it is also asked about sizes far away.
    """

    def at(variable: int, value: int) -> tuple[list[int], Sizes | None]:
        values = [value if i == variable else each for i, each in enumerate(now)]
        return values, sizes_at(values)

    base = sizes_at(now)
    doubled = [at(i, 2 * size) for i, size in enumerate(now)]
    checks = [at(i, size + step) for i, size in enumerate(now) for step in (1, 2)]
    checks += [at(i, each) for i, size in enumerate(now) for each in (2, 4099 * size)[: 1 + free]]
    if base is None or any(sizes is None or len(sizes) != len(base) for _, sizes in doubled):
        return None
    formulas = []
    for k, size in enumerate(base):
        grown = {i: sizes[k] for i, (_, sizes) in enumerate(doubled) if sizes and sizes[k] != size}
        product = math.prod(now[i] for i in grown)
        slope = (next(iter(grown.values())) - size) // product if grown else 0
        formulas.append(Formula(tuple(grown), slope, size - slope * product))
    for values, sizes in doubled + checks:
        if sizes is not None and list(sizes) != [formula(values) for formula in formulas]:
            return None
    return formulas
