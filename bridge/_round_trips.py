"""The self-check of `python -m gradbridge`: a round trip between two backends, with a gradient."""

import numpy as np

import gradbridge as gb
from gradbridge.adapters._contract import registry
from gradbridge.autodiff._types import Operand


def available() -> tuple[list[gb.Backend], dict[str, str]]:
    """A backend for each device of each library that runs here, and why the others do not."""
    backends, absent = [], {}
    for name in registry.names():
        try:
            backends += [gb.Backend(name, device=x) for x in registry.named(name).devices()]
        except Exception as error:  # a broken installation can raise anything
            absent[name] = str(error)
    return backends, absent


def round_trip(source: gb.Backend, target: gb.Backend) -> None:
    """Square an array in the target and weight it in the source. Raises if anything is wrong."""
    start = np.array([[1.0, -2.0, 3.0], [0.5, 0.25, -4.0]], "float32")
    weights = np.array([[2.0, 3.0, -1.0], [4.0, -8.0, 0.5]], "float32")
    bridge = gb.AutodiffBridge(source, target)
    leaf = gb.tensor(gb.convert(start, source), requires_grad=True)

    there = bridge.into_target(leaf)
    _expect_in(there, target, "the array")
    back = bridge.from_target(there * there)
    _expect_in(back, source, "the result")
    _expect_values(back, start * start, "the result")

    back.backward(gb.convert(weights, source))
    _expect_in(leaf.grad, source, "the gradient")
    _expect_values(leaf.grad, 2 * start * weights, "the gradient")


def _expect_in(array: Operand, backend: gb.Backend, what: str) -> None:
    data = array.data if isinstance(array, gb.Tensor) else array
    adapter = registry.owner_of(data)
    found = adapter.name, adapter.device_of(data), adapter.dtype_of(data)
    if found != (expected := (backend.library, backend.device, "float32")):
        raise AssertionError(f"{what} is in {found}, and should be in {expected}")


def _expect_values(array: Operand, expected: np.ndarray, what: str) -> None:
    found = gb.convert(array.detach() if hasattr(array, "detach") else array, "numpy")
    if not np.array_equal(found, expected):
        raise AssertionError(f"{what} is {found.tolist()}, and should be {expected.tolist()}")
