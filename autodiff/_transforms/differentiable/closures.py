"""Copies of a function with something else in its closure."""

import contextlib
import functools
from collections.abc import Callable
from types import CellType, FunctionType

from gradbridge.autodiff._transforms.differentiable import packages, source
from gradbridge.autodiff._transforms.differentiable.session import Value
from gradbridge.autodiff._transforms.differentiable.values import each_item
from gradbridge.autodiff._writes.buffers import read
from gradbridge.autodiff._writes.calls import as_value


def frozen(value: Value, copies: dict[int, Value]) -> Value:
    """A function whose closure keeps what it holds now, though the variables change later."""
    if type(value) is not FunctionType or not packages.is_users(value.__globals__.get("__name__")):
        return each_item(lambda each: as_value(read(each)), value)
    if id(value) not in copies:
        cells = tuple(CellType() for _ in value.__closure__ or ())
        copy = source.copy_of(value, value.__code__, cells)
        copies[id(value)] = functools.update_wrapper(copy, value)
        fill(cells, value, lambda each: frozen(each, copies))
    return copies[id(value)]


def fill(cells: tuple[CellType, ...], like: Value, change: Callable[[Value], Value]) -> None:
    for cell, original in zip(cells, like.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is empty
            cell.cell_contents = change(original.cell_contents)
