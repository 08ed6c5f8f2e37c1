"""Copies of a function with something else in its closure."""

import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType

from gradbridge.adapters._contract.types import Function
from gradbridge.autodiff._transforms.differentiable import packages, source
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import map_nested
from gradbridge.autodiff._writes.buffers import read
from gradbridge.autodiff._writes.calls import kept_for_later


def frozen(value: object, copies: dict[int, Value]) -> Value:
    """A function whose closure keeps what it holds now, though the variables change later."""
    if type(value) is not FunctionType or not packages.is_user_module(
        value.__globals__.get("__name__")
    ):
        return map_nested(lambda each: kept_for_later(read(each)), value)
    if id(value) not in copies:
        cells = tuple(CellType() for _ in value.__closure__ or ())
        copy = source.copy_of(value, value.__code__, cells)
        copies[id(value)] = functools.update_wrapper(copy, value)
        fill(cells, value, lambda each: frozen(each, copies))
    return copies[id(value)]


def fill(cells: tuple[CellType, ...], function: Function, change: Callable[[Value], Value]) -> None:
    """Put in each cell `change` of what the same cell of the function's closure holds."""
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            cell.cell_contents = change(original.cell_contents)
