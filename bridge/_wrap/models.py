"""`as_module`: a Flax or Equinox model, as a module of torch."""

import inspect
from collections.abc import Hashable
from typing import Any, Self

from gradbridge._convert import convert
from gradbridge._wrap.functions import wrap
from gradbridge._wrap.modules import library_of_model
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.models import PureModel, State
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Function, Tree

_HOST = "torch"


def as_module(model: object, variables: Tree = None, *, vmap: bool | None = None) -> Any:
    """A Flax NNX, Flax linen or Equinox model as an ordinary `torch.nn.Module`.

    The module owns copies of the model's arrays, as parameters and buffers that are named by their
    paths. Its random numbers follow torch's seed, and both of its passes are jitted. Its `forward`
    has the model's signature, and `method=` to call another of the model's methods. Its `unwrap()`
    gives back what was passed here, with the trained weights.

    Args:
        model: The model.
        variables: What a linen model's `init` returned, or an Equinox model's `eqx.nn.State`.
        vmap: Whether an Equinox model takes one example, and so is mapped over the first axis. By
            default it is mapped if it cannot take the arguments as they are.

    Example:
        >>> from flax import nnx
        >>> module = gb.as_module(nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
        >>> module(torch.ones(4, 3)).sum().backward()
        >>> module.bias.grad
        tensor([4., 4.])
        >>> module.unwrap().kernel.shape
        (3, 2)
    """
    library, models = library_of_model(model)
    if models is None or (split := models.split(model, variables, vmap)) is None:
        raise BridgeTypeError(
            "as_module takes a Flax NNX, Flax linen or Equinox model, but was given a "
            f"{type(model).__name__}. Use gb.wrap for a plain function, and gb.wrap_module for a "
            "torch module."
        )
    params, buffers = convert((split.params, split.buffers), _HOST)
    crossing = _CrossingModel(split.pure, library)
    host = registry.named(_HOST).models()
    assert host is not None
    return host.assemble(split._replace(pure=crossing, params=params, buffers=buffers))


@stored
class _CrossingModel:
    """A `PureModel` that takes the arrays of any library. Copies share its compiled code."""

    def __init__(self, pure: PureModel, library: str) -> None:
        self._pure, self._library, self.name = pure, library, pure.name
        # In a tuple, since torch 2.11's compiler takes an attribute with `__get__` for a method.
        self._wrapped = (wrap(pure.compile(), library),)

    def __call__(self, *args: Tree) -> Tree:
        return self._wrapped[0](*args)

    def signature(self) -> inspect.Signature:
        return self._pure.signature()

    def unbound(self, method: object) -> Hashable:
        return self._pure.unbound(method)

    def statistic_names(self) -> list[str]:
        return self._pure.statistic_names()

    def compile(self) -> Function:
        return self

    def restore(self, params: State, buffers: State, training: bool) -> Tree:
        params, buffers = convert((params, buffers), self._library, copy=True)
        return self._pure.restore(params, buffers, training)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._pure, self._library)
