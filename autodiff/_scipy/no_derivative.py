"""Tracked values whose derivative is unknown. Backward raises if it reaches one."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.autodiff import xp
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._scipy.mechanisms import linear
from gradbridge.autodiff._scipy.values import Dense
from gradbridge.autodiff._tensor import Tensor


def without_derivative(value: np.ndarray, inputs: Sequence[Tensor], message: str) -> Tensor:
    """A tracked value that depends on the inputs. A backward that reaches it raises `message`."""

    def refuse(grads: Sequence[Dense], ghosts: Sequence[Ghost | None]) -> NoReturn:
        raise BridgeRuntimeError(message)

    return attach("no derivative", inputs, [np.asarray(value)], NUMPY, refuse)[0]


def refused_if_used(value: np.ndarray, inputs: Sequence[Tensor], message: str) -> Tensor:
    """As `without_derivative`, but a gradient of zeros passes, as from an overwritten buffer."""

    def only_zeros(vector: np.ndarray) -> np.ndarray:
        if np.any(vector):
            raise BridgeRuntimeError(message)
        return vector

    def pull(grads: Sequence[Dense], ghosts: Sequence[Ghost | None]) -> list[Dense]:
        zero = xp.sum(xp.real(linear(grads[0], forward=only_zeros, adjoint=only_zeros)))
        return [xp.broadcast_to(zero, each.shape) for each in inputs]

    return attach("no derivative", inputs, [value], NUMPY, pull)[0]


def first_order(name: str, grad: Dense, inputs: Sequence[Tensor]) -> Dense:
    """A rule's result `grad`, changed so that its derivative with respect to `inputs` raises.

    It can still be differentiated with respect to the incoming gradient, as forward mode needs.
    """
    if type(grad) is not Tensor:
        return grad
    message = f"{name} has no second derivative here. Take differences of its gradient."
    return grad + without_derivative(np.zeros((), grad.dtype), inputs, message)
