"""A record of the calls that SciPy made to an ODE's callback during the solve.

Backward calls the callback again. It repeats some of these calls first, to detect that the callback
has changed since.
"""

from typing import NamedTuple

import numpy as np

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._scipy.values import SciPyValue

_PROBED = 8  # one call in so many is kept, to be compared in backward
# Every call's result is kept until the states add up to this. That covers a small system, whose
# time goes into the calls.
_MEMO_BYTES = 2**18


class Probe(NamedTuple):
    """One call of an ODE's callback."""

    t: float
    y: np.ndarray
    rate: np.ndarray


class Probes(list[Probe]):
    """A sample of the calls, for backward to repeat. The last item is always the latest call."""

    def __init__(self) -> None:
        self._calls = 0
        self._memo: dict[tuple[float, bytes], np.ndarray] = {}

    def of(self, callback: Function) -> Function:
        """The callback, with its calls noted here."""

        def probed(t: float, y: np.ndarray) -> SciPyValue:
            if y.size != len(y):  # several states at once
                return callback(t, y)
            before, rate = y.flatten(), callback(t, y)
            if self._calls % _PROBED != 1 and self:
                self.pop()
            self.append(probe := Probe(t, before, np.array(rate).ravel()))
            self._calls += 1
            if probe.rate.size == y.size and self._calls * y.nbytes <= _MEMO_BYTES:
                self._memo[t, before.tobytes()] = probe.rate
            return rate

        return probed

    def memoised(self, rate: Function) -> Function:
        """`rate`, but reusing the recorded results.

        A second solve repeats the first one's steps.
        """

        def lookup(t: float, y: np.ndarray) -> np.ndarray:
            known = self._memo.get((t, y.tobytes()))
            return rate(t, y) if known is None else known.copy()

        return lookup
