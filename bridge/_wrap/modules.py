"""`wrap_module`: a torch module, as a pure function of any other library."""

import itertools
from collections.abc import Mapping, Set
from typing import Self

from gradbridge._convert import convert
from gradbridge._wrap import dispatch, module_dtypes
from gradbridge._wrap.functions import placed
from gradbridge.adapters._arrays import dtypes, nodes, trees
from gradbridge.adapters._calls.calls import WrappedFunction
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import Backend, as_backend
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import Models, State, StatelessModule
from gradbridge.adapters._contract.portable import stored
from gradbridge.adapters._contract.types import Array, DTypeLike, Function, Tree


def wrap_module(
    module: object,
    host: Backend | str = "jax",
    *,
    dtype: DTypeLike = None,
    trainable_only: bool = False,
) -> tuple[Function, State, State]:
    """A torch module as a pure function, with its parameters and buffers as the host's arrays.

    Returns `apply, params, buffers`; the last two are dicts keyed by torch's names.
    `apply(params, buffers, *args, key=None, **kwargs)` returns the module's output and its new
    buffers, with their gradients. Any other tensor or number that the forward changes joins the
    buffers. It works on a private copy of the module, in the train or eval mode that it has now,
    and draws any random numbers from `key`: a JAX key, or an integer.

    Args:
        module: If it freezes only some of its parameters, those get a zero gradient.
        host: Where `params` and `buffers` are put.
        dtype: The floating dtype in which the module computes. `params` and `buffers` keep theirs.
        trainable_only: Put the frozen parameters in `buffers`, where no optimizer reaches them.

    Example:
        >>> apply, params, buffers = gb.wrap_module(torch.nn.Linear(3, 1))
        >>> jax.grad(lambda p: apply(p, buffers, jax.numpy.ones(3))[0].sum())(params)["weight"]
        Array([[1., 1., 1.]], dtype=float32)
    """
    backend = as_backend(host)
    library, models = library_of_model(module)
    if models is None or (pure := models.purify(module)) is None:
        raise BridgeTypeError(
            f"wrap_module takes a torch.nn.Module, but was given a {type(module).__name__}. Use "
            "gb.wrap for a plain function, and gb.as_module for a Flax or Equinox model."
        )
    moved = pure.frozen if trainable_only else frozenset()
    params = {name: each for name, each in pure.parameters.items() if name not in moved}
    buffers = pure.buffers | {name: each for name, each in pure.parameters.items() if name in moved}
    apply = _Apply(pure, placed(library, None, dtype), backend.library, moved)
    return apply, convert(params, backend, copy=True), convert(buffers, backend, copy=True)


def library_of_model(model: object) -> tuple[str, Models | None]:
    """The name of the library that a model belongs to, and that library's `Models`."""
    for adapter in registry.in_use():
        if (models := adapter.models()) is not None and models.owns(model):
            return adapter.name, models
    return "", None


@stored
@registry.left_as_written
class _Apply:
    """`apply(params, buffers, *args, key=None, **kwargs)`: the output, and the new buffers.

    `moved` names the frozen parameters that `trainable_only=True` has moved among the buffers.
    """

    def __init__(
        self, pure: StatelessModule, guest: Backend, host: str, moved: frozenset[str]
    ) -> None:
        self._pure, self._guest, self._host, self._moved = pure, guest, host, moved
        self._params, self._buffers = pure.parameters.keys() - moved, pure.buffers.keys() | moved
        # A module is often frozen whole, just so that torch keeps no graph. Whoever asks for its
        # gradient wants one, so only a partly frozen module gets zeros.
        self._frozen = pure.frozen if pure.parameters.keys() - pure.frozen else moved
        self._without_gradient = pure.statistics | moved
        # `forward` closes over these objects, so that `wrap` includes them in its snapshots.
        pytrees, shared_objects = registry.named(host).pytrees, pure.shared_objects
        library, dtype, uncast = registry.named(guest.library), guest.dtype, pure.uncast
        is_narrowed = dtype in dtypes.NARROW

        def forward(*args: Tree, **kwargs: Tree) -> Tree:
            if is_narrowed:
                args = *(module_dtypes.recast(each, library) for each in args[:2]), *args[2:]
            out, buffers = pure(shared_objects, *args, **kwargs)
            for each in itertools.filterfalse(trees.is_array, (out, *buffers.values())):
                nodes.register_result_classes(each, pytrees)
            return out, buffers | module_dtypes.dtype_notes(
                buffers, dtype, uncast
            ) if is_narrowed else buffers

        self.__name__ = forward.__name__ = pure.__name__
        self._function = WrappedFunction(forward, library, dtype=guest.dtype, takes_key=True)

    def __call__(
        self, params: State, buffers: State, /, *args: Tree, key: Array = None, **kwargs: Tree
    ) -> tuple[Tree, State]:
        _check_names("params", params, self._params, exactly=True)
        _check_names("buffers", buffers, self._buffers, exactly=False)
        frozen_buffers = {name: buffers[name] for name in self._moved}
        weights, state = dict(params), dict(buffers)
        for name in self._frozen:
            given = state if name in frozen_buffers else weights
            given[name] = dispatch.detached(given[name])
        dtype, arrays = self._guest.dtype, (weights, state)
        if dtype in dtypes.NARROW:
            arrays = (
                module_dtypes.marked(weights, self._pure.uncast),
                module_dtypes.marked(state, self._pure.uncast),
            )
        out, updated = dispatch.outcome(self._function, (*arrays, *args), kwargs, key)
        if dtype is not None:
            uncast = (
                self._pure.uncast | module_dtypes.noted_dtypes(updated)
                if dtype in dtypes.NARROW
                else {}
            )
            updated = {
                name: x
                if name in uncast
                else module_dtypes.restore_precision(x, state.get(name), dtype)
                for name, x in updated.items()
            }
        # A tracing host would take these for differentiable, and ask the next call for a gradient
        # that torch does not have.
        for name in self._without_gradient.intersection(updated):
            updated[name] = dispatch.detached(updated[name])
        return out, frozen_buffers | updated

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._pure, self._guest, self._host, self._moved)


def _check_names(what: str, given: State, names: Set[str], *, exactly: bool) -> None:
    if not isinstance(given, Mapping):
        raise BridgeTypeError(
            f"apply takes the dict of {what} from wrap_module, but was given a "
            f"{type(given).__name__}. Call it as apply(params, buffers, *args)."
        )
    if not (given.keys() == names if exactly else given.keys() >= names):
        raise BridgeValueError(
            f"The {what} lack {sorted(names - given.keys())} and have the unknown names "
            f"{sorted(given.keys() - names)}. Pass all the names that wrap_module returned."
        )
