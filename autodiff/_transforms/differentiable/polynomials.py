"""`numpy.polynomial`, whose arithmetic drops each highest coefficient that is zero."""

from numpy.polynomial import polyutils

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._engine.slopes import check_dropped
from gradbridge.autodiff._transforms.differentiable.calls import follow_python, stands_in_for
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import read_all, stacked, values_of


@stands_in_for(polyutils.trimseq)
def _trimseq(original: Function, seq: Value) -> Value:
    trimmed = follow_python(original)(seq)
    if len(trimmed) < len(seq):
        whole = stacked(read_all(seq))
        check_dropped(whole[len(trimmed) :], values_of(whole), "numpy.polynomial")
    return trimmed
