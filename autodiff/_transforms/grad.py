"""`grad`, `value_and_grad` and `vjp`. They take and return trees, and they nest."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

import numpy as np

from gradbridge.adapters._arrays import trees
from gradbridge.adapters._arrays.dtypes import INEXACT
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.registry import NUMPY, adapter_of, owner_of
from gradbridge.adapters._contract.types import Function, Tree, TreeLeaf
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward, replay
from gradbridge.autodiff._engine.fit import dtype_of
from gradbridge.autodiff._interop import join
from gradbridge.autodiff._tensor import BORROWED, Operand, Tensor, borrow, refuse_recording

P = ParamSpec("P")


def vjp(fn: Function, *args: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """`fn(*args)`, and a function from a gradient of that result to a gradient per argument.

    The second may be called any number of times. None stands for the gradient of an unused output.

    Example:
        >>> squares, pull = gb.vjp(lambda x: x**2, np.array([1.0, 2.0]))
        >>> pull(np.array([1.0, 10.0]))
        (array([ 2., 40.]),)
    """
    run = _Run(fn, args)

    def pullback(grad: Operand) -> tuple[Any, ...]:
        try:
            grads = run.structure.flatten_up_to(grad)
        except ValueError as error:
            raise BridgeValueError(
                f"The gradient is not the same tree as the function's result ({error}). "
                "Pass an array, or None, for each of its leaves."
            ) from None
        return run.gradients(grads, retain_graph=True)

    return run.value(), pullback


def value_and_grad(
    fn: Callable[P, Any], argnums: int | Sequence[int] = 0
) -> Callable[P, tuple[Operand, Tree]]:
    """A function that returns the real scalar `fn(...)`, and its gradient, as `grad` does.

    Example:
        >>> value, slope = gb.value_and_grad(lambda x: x**3)(2.0)
        >>> float(value), float(slope)
        (8.0, 12.0)
    """
    single = not isinstance(argnums, Sequence)
    numbers: list[int] = [operator.index(n) for n in ([argnums] if single else argnums)]  # type: ignore[arg-type,union-attr]

    @functools.wraps(fn)
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = [n % len(args) for n in numbers if -len(args) <= n < len(args)]
        if len(set(positions)) != len(numbers):
            raise BridgeValueError(
                f"argnums={argnums} does not pick distinct arguments among the {len(args)} given "
                "by position. Pass each differentiated argument by position, and name it once."
            )

        def partial(*chosen: Any) -> Any:
            replaced = dict(zip(positions, chosen, strict=True))
            return fn(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)

        run = _Run(partial, [args[position] for position in positions])
        remedy = "Return a real scalar, or use gb.vjp."
        if not run.structure.is_leaf() or type(run.outputs[0]) is not Tensor:
            raise BridgeTypeError(f"The function returned no single array. {remedy}")
        grads = run.gradients([backward.unit_seed(run.outputs[0], remedy)], retain_graph=False)
        return run.value(), grads[0] if single else grads

    return differentiated


def grad(fn: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Callable[P, Tree]:
    """A function that returns the gradient of the real scalar `fn(...)`.

    Args:
        fn: It gets a Tensor in place of each floating array or float that is differentiated.
        argnums: The position of the argument, any tree, to differentiate for. With a sequence of
            positions, the result is a tuple of gradients.

    Example:
        >>> gb.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
        array([2., 4.])
    """
    both = value_and_grad(fn, argnums)
    return functools.wraps(fn)(lambda *args, **kwargs: both(*args, **kwargs)[1])


class _Run:
    """A recorded call of `fn`.

    Its results are raw arrays, unless that would drop a gradient that someone else is recording:
    an outer `grad`, or a leaf that `fn` was given or closes over. Then they are tracked Tensors.
    """

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        leaves, self._arguments = trees.flatten(tuple(args))
        self._given_tensors = any(type(leaf) is Tensor for leaf in leaves)
        self._leaves = [_track(leaf) for leaf in leaves]
        self._inputs = [leaf for leaf in self._leaves if _is_tracked(leaf)]
        if not self._inputs:
            raise BridgeTypeError(
                "Nothing here can be differentiated: integers, and objects other than tuples, "
                "lists and dicts, pass through. Pass a floating array, or a number such as 2.0."
            )
        _recorded(self._call, fn)

        roots: list[Any] = [output._node for output in self.outputs if _is_tracked(output)]
        ends: list[Any] = [each._node for each in self._inputs]
        route = self._route = backward.walk(roots, ends)
        self._nested = (
            route.reaches_others
            or any(end.parents for end in ends)
            or (route.entry is not None and join.reaches_leaves(route.entry, roots, ends))
        )

    def _call(self, fn: Callable[..., Any]) -> None:
        outputs, self.structure = trees.flatten(fn(*self._arguments.unflatten(self._leaves)))
        self.outputs = list(map(_as_tensor, outputs))

    def value(self) -> Tree:
        recorded = self._nested and _modes.MODES.get().grad

        def result(output: Operand) -> Any:
            if type(output) is not Tensor or recorded:
                return output
            if self._given_tensors:
                return output.detach()
            data = output._checked()
            if output._adapter is NUMPY and not data.shape:
                return data[()]
            return data if output._adapter.immutable else output._adapter.clone(data)

        return self.structure.unflatten(map(result, self.outputs))

    def gradients(self, grads: Sequence[Any], *, retain_graph: bool) -> tuple[Any, ...]:
        recorded = _modes.MODES.get().grad and (self._nested or any(map(_is_recording, grads)))
        pairs = [pair for pair in zip(self.outputs, grads, strict=True) if _is_tracked(pair[0])]
        found = backward.gradients(
            [output for output, _ in pairs],
            [grad for _, grad in pairs],
            self._inputs,
            retain_graph=retain_graph,
            create_graph=recorded,
            route=self._route,
        )
        as_tensors = recorded or self._given_tensors

        def result(leaf: Tensor, grad: Operand) -> Any:
            if type(grad) is Tensor:
                return grad
            adapter = leaf._adapter
            grad = adapter.xp.zeros_like(leaf._data) if grad is None else adapter.values(grad)
            return Tensor(grad, adapter) if as_tensors else grad

        results = map(result, self._inputs, found)
        return self._arguments.unflatten(
            next(results) if _is_tracked(leaf) else None for leaf in self._leaves
        )


def _recorded(fn: Callable[..., Any], *args: Any) -> Any:
    """An outer no_grad, ours or a library's, is about other gradients than the one being taken."""
    for graph in registry.graphs():
        if not graph.enabled():  # as it also is in a reentrant checkpoint
            with _modes.changed(functional_depth=_modes.rerun_depth(opaque=True)), graph.enable():
                return _recorded(fn, *args)
    depth = _modes.MODES.get().functional_depth or 0
    with _modes.changed(grad=True, no_grad_depth=None, functional_depth=depth):
        return fn(*args)


def _is_tracked(leaf: TreeLeaf) -> bool:
    return type(leaf) is Tensor and leaf._node is not None


def _is_recording(leaf: TreeLeaf) -> bool:
    return _is_tracked(leaf) or ((owner := adapter_of(leaf)) is not None and owner.recording(leaf))


def _track(leaf: TreeLeaf) -> TreeLeaf:
    """A floating array or number as an argument to differentiate. Any other leaf passes through."""
    if type(leaf) in (float, complex):
        leaf = np.asarray(leaf)
    if type(leaf) is not Tensor and adapter_of(leaf) is None:
        return leaf
    if dtype_of(leaf) not in INEXACT:
        return leaf
    if type(leaf) is not Tensor:
        refuse_recording(leaf, owner := owner_of(leaf))
        leaf = borrow(leaf, owner)
        if leaf._guards is BORROWED:
            leaf = Tensor(owner.clone(leaf._data), owner)
        leaf._source = replay.Stored(leaf, free=True)  # the call holds its arguments
    return backward.argument(leaf)


def _as_tensor(output: Operand) -> Operand:
    if type(output) in (bool, int, float, complex):
        output = np.asarray(output)
    return output if type(output) is Tensor or adapter_of(output) is None else join.enter(output)
