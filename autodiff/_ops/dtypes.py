"""Dtypes that serve every library, and the standard's questions about them."""

from typing import Any

import numpy as np

from gradbridge.adapters._arrays.dtypes import EXTENDED, KIND, numpy_dtype
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import DTypeLike, NativeDType
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._ops.arrays import is_array, library, raw
from gradbridge.autodiff._tensor import SCALARS
from gradbridge.autodiff._types import Operand


class DType(str):
    """A dtype's name, which equals that dtype in every library."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, str):
            return str.__eq__(self, other)
        try:
            return str.__eq__(self, parse_dtype(other) or "")
        except BridgeTypeError:
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other


def name_of(thing: object) -> str:
    """The name of a dtype, or of an array's."""
    return dtype_of(thing) if is_array(thing) else str(parse_dtype(thing))


def _limits(function: str, thing: object) -> Any:
    """NumPy's `finfo` or `iinfo`, by that name. ml_dtypes has those of bfloat16 and float8."""
    name = name_of(thing)
    if name in EXTENDED:
        import ml_dtypes

        return getattr(ml_dtypes, function)(numpy_dtype(name))
    return getattr(np, function)(name)


def finfo(type: DTypeLike | Operand, /) -> np.finfo:
    """The limits of a floating dtype of any library, or of an array's."""
    return _limits("finfo", type)


def iinfo(type: DTypeLike | Operand, /) -> np.iinfo:
    """The limits of an integer dtype of any library, or of an array's."""
    return _limits("iinfo", type)


# `np.isdtype` does not know bfloat16 or float8, so it is asked about another dtype of their kind.
_EXAMPLE_OF_KIND = {"bool": "bool", "real": "float32", "complex": "complex64"}


def isdtype(dtype: DTypeLike, kind: DTypeLike | tuple[DTypeLike, ...]) -> bool:
    """Whether `dtype` is `kind`: a dtype, a family such as "real floating", or any of a tuple."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    name = name_of(dtype)
    if type(kind) is not str or kind in KIND:
        return name == name_of(kind)
    return np.isdtype(np.dtype(_EXAMPLE_OF_KIND.get(KIND[name], name)), kind)


def result_type(*arrays_and_dtypes: object) -> NativeDType:
    """The promoted dtype, by the rules of the first array's library, or else NumPy's."""
    adapter = next((library(each) for each in arrays_and_dtypes if is_array(each)), NUMPY)

    def native(each: Any) -> Any:
        if type(each) in SCALARS:
            return each
        owned = is_array(each) and library(each) is adapter
        return raw(each) if owned else adapter.native_dtype(name_of(each))

    return adapter.xp.result_type(*map(native, arrays_and_dtypes))


def can_cast(from_: DTypeLike | Operand, to: DTypeLike, /) -> bool:
    """Whether NumPy counts the cast from this dtype, or this array's, to the other as safe."""
    return np.can_cast(numpy_dtype(name_of(from_)), numpy_dtype(name_of(to)))
