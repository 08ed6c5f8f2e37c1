"""Reverse mode: `grad`, `value_and_grad` and `vjp`. They take and return trees, and they nest."""

from collections.abc import Callable, Sequence
from typing import Any, ParamSpec

from gradbridge.adapters._arrays import sparse, trees
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.types import Array, Function, Tree
from gradbridge.autodiff._engine.backward import unit_seed
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._transforms.run import Argnums, Run

P = ParamSpec("P")


def vjp(fn: Function, *args: Tree) -> tuple[Tree, Callable[[Tree], tuple[Tree, ...]]]:
    """`fn(*args)`, and its pullback.

    The pullback takes a gradient of the result, as a tree like it, and returns a tuple with a
    gradient for each argument. None stands for the gradient of an unused output. The pullback may
    be called any number of times.

    Example:
        >>> squares, pull = gb.vjp(lambda x: x**2, np.array([1.0, 2.0]))
        >>> pull(np.array([1.0, 10.0]))
        (array([ 2., 40.]),)
    """
    run = Run(fn, args)

    def pullback(grad: Tree) -> tuple[Tree, ...]:
        try:
            grads = trees.flatten_up_to(run.structure, grad, _total)
            grads = sparse.without_patterns(run.structure, grads, run.outputs)
        except ValueError as error:
            raise BridgeValueError(
                f"The gradient is not the same tree as the function's result ({error}). "
                "Pass an array, or None, for each of its leaves."
            ) from None
        return run.gradients(grads, retain_graph=True)

    return run.value(), pullback


def _total(first: Tensor | Array, second: Tensor | Array) -> Result:
    """The gradient of a leaf that has two places in the result."""
    return second if first is None else first if second is None else first + second


def value_and_grad(
    fn: Callable[P, Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[P, tuple[Result, Tree]]:
    """A function that returns the real scalar `fn(...)`, and its gradient, as `grad` does.

    With `has_aux`, it returns `(value, aux), gradient`. Without, it fits
    `scipy.optimize.minimize(..., jac=True)`.

    Example:
        >>> value, slope = gb.value_and_grad(lambda x: x**3)(2.0)
        >>> float(value), float(slope)
        (8.0, 12.0)
    """
    chosen = Argnums(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Result, Tree]:
        run = Run(*chosen.split(fn, args, kwargs), has_aux=has_aux)
        gradient = chosen.pack(_of_a_scalar(run))
        return (run.value(), run.aux()) if has_aux else run.value(), gradient

    return portable(differentiated, value_and_grad, fn, argnums, has_aux=has_aux)


def grad(
    fn: Callable[P, Any], argnums: int | Sequence[int] = 0, *, has_aux: bool = False
) -> Callable[P, Tree]:
    """A function that returns the gradient of the real scalar `fn(...)`.

    Floating arrays and Python floats are differentiated, and the gradient of any other leaf is
    None. No `.grad` is written. Given plain arrays, the function returns plain arrays, unless that
    would drop a gradient: inside another `grad`, or if `fn` depends on another tracked leaf, it
    returns tracked Tensors. Call it under `gb.no_grad()` to get plain arrays regardless.

    Args:
        fn: It gets a Tensor in place of each floating array or float that is differentiated.
        argnums: The position of the argument, any tree, to differentiate for. With a sequence of
            positions, the result is a tuple of gradients.
        has_aux: `fn` returns `value, aux`, and the result is `gradient, aux`.

    Example:
        >>> gb.grad(lambda x: np.sum(x**2))(np.array([1.0, 2.0]))
        array([2., 4.])
    """
    chosen = Argnums(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Tree:
        run = Run(*chosen.split(fn, args, kwargs), has_aux=has_aux)
        gradient = chosen.pack(_of_a_scalar(run))
        return (gradient, run.aux()) if has_aux else gradient

    return portable(differentiated, grad, fn, argnums, has_aux=has_aux)


def _of_a_scalar(run: Run) -> tuple[Tree, ...]:
    remedy = "Return a real scalar, or use has_aux=True, gb.jacobian or gb.vjp."
    if not run.structure.is_leaf() or type(run.outputs[0]) is not Tensor:
        raise BridgeTypeError(f"The function returned no single array. {remedy}")
    gradients = run.gradients([unit_seed(run.outputs[0], remedy)], retain_graph=False)
    run.finish()
    return gradients
