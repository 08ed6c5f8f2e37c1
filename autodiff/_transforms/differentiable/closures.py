"""Copies of a function with something else in its closure."""

import contextlib
import functools
from types import CellType, FunctionType

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import reach, source
from gradbridge.autodiff._transforms.differentiable.buffers import Value, read
from gradbridge.autodiff._transforms.differentiable.values import each_item
from gradbridge.autodiff._writes.calls import as_value


def frozen(value: Value, copies: dict[int, Value]) -> Value:
    """A function whose closure keeps what it holds now, though the variables change later."""
    if not reach.is_users(value):
        return each_item(lambda each: as_value(read(each)), value)
    if id(value) not in copies:
        old = value.__closure__ or ()
        new = tuple(CellType() for _ in old)
        copies[id(value)] = _over(value, new)
        for cell, original in zip(new, old, strict=True):
            with contextlib.suppress(ValueError):  # it is empty
                cell.cell_contents = frozen(original.cell_contents, copies)
    return copies[id(value)]


def around(wrapper: FunctionType, inner: Function) -> Function:
    """A decorator's wrapper, around another function than the one that it was made for."""

    def replaced(cell: CellType) -> CellType:
        with contextlib.suppress(ValueError):  # it is empty
            if cell.cell_contents is wrapper.__wrapped__:  # type: ignore[attr-defined]
                return CellType(inner)
        return cell

    return _over(wrapper, tuple(map(replaced, wrapper.__closure__ or ())))


def _over(function: FunctionType, cells: tuple[CellType, ...]) -> Function:
    return functools.update_wrapper(source.copy_of(function, function.__code__, cells), function)
