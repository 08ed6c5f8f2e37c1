"""Forward mode, by the double-backward trick.

A pullback is linear in its gradient, so the pullback of a pullback is the derivative itself.
"""

import math
from collections.abc import Sequence

import numpy as np

from gradbridge.adapters._arrays import sparse, trees
from gradbridge.adapters._arrays.dtypes import KIND, NARROW
from gradbridge.adapters._contract.errors import (
    BridgeRuntimeError,
    BridgeTypeError,
    BridgeValueError,
)
from gradbridge.adapters._contract.types import Function, Tree
from gradbridge.autodiff import _modes
from gradbridge.autodiff._engine import backward
from gradbridge.autodiff._engine.generic import dtype_of
from gradbridge.autodiff._engine.graph import OpNode
from gradbridge.autodiff._engine.record import attach
from gradbridge.autodiff._engine.transfer import TRANSFER
from gradbridge.autodiff._tensor import Result, Tensor, is_tracked
from gradbridge.autodiff._transforms.numbers import in_double, placed_like, real_products
from gradbridge.autodiff._transforms.run import Run, is_floating
from gradbridge.autodiff._types import Operand
from gradbridge.autodiff._writes.calls import as_value


def jvp(fn: Function, primals: Sequence[Tree], tangents: Sequence[Tree]) -> tuple[Tree, Tree]:
    """`fn(*primals)`, and its derivative in the direction of `tangents`.

    It differentiates each op's `vjp` with respect to the incoming gradient. So it raises at a
    `gb.primitive` whose `vjp` has no such derivative, or is not linear.

    Args:
        fn: A function of trees, which may return any tree.
        primals: Its arguments, in a tuple or a list.
        tangents: The same trees. None stands for zeros, and for a leaf that is not floating.

    Example:
        >>> gb.jvp(lambda x: x**2, (np.array([1.0, 2.0]),), (np.array([1.0, 10.0]),))
        (array([1., 4.]), array([ 2., 40.]))
    """
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise BridgeTypeError(
            "primals and tangents must each hold the function's arguments. For one, pass (x,)."
        )
    run = Run(fn, primals)
    given = _per_input(run, tangents)
    recorded = run.is_recorded(given)
    found = Pushforward(run)(given, recorded=recorded)
    run.finish(given)
    pushed = (
        run.handed_out(tangent, output, recorded) if is_floating(output) else None
        for tangent, output in zip(found, run.outputs, strict=True)
    )
    return run.value(), run.structure.unflatten(
        sparse.with_patterns(run.structure, pushed, run.outputs)
    )


def _per_input(run: Run, tangents: Sequence[Tree]) -> list[Result]:
    try:
        given = trees.flatten_up_to(run.arguments, tuple(tangents), _same)
        given = sparse.without_patterns(run.arguments, given, run.leaves)
    except ValueError as error:
        raise BridgeValueError(
            f"The tangents are not the same trees as the primals ({error}). Pass an array, or "
            "None, for each of their leaves."
        ) from None
    found = []
    for index, (leaf, tangent) in enumerate(zip(run.leaves, given, strict=True)):
        if not is_tracked(leaf):
            continue
        if index in run.derived:  # its tangent follows from those of the fields
            tangent = None
        if tangent is not None:
            tangent = as_value(tangent) if hasattr(tangent, "shape") else np.asarray(tangent)
            real = KIND[dtype_of(tangent)] == "complex" != KIND[dtype_of(leaf)]
            if real or tuple(tangent.shape) != leaf.shape:
                place = trees.format_path(run.arguments.paths()[index])
                raise BridgeValueError(
                    f"primals{place} has shape {leaf.shape} and dtype {dtype_of(leaf)}, but its "
                    f"tangent has {tuple(tangent.shape)} and {dtype_of(tangent)}. Pass one of that "
                    "shape, and real for a real primal."
                )
        found.append(tangent)
    return found


def _same(first: Operand, second: Operand) -> Result:
    """The tangent of a leaf that has two places in the primals."""
    if first is not second:
        raise ValueError("an object that occurs twice in the primals has two different tangents")
    return first


class Pushforward:
    """A run's derivative, as a function from a tangent per input to a tangent per output."""

    def __init__(self, run: Run) -> None:
        self._checked = not _is_all_ours(run.route)
        self._probes = [self._probe(each) if is_tracked(each) else None for each in run.outputs]
        self._ends = [each for each in self._probes if each is not None]
        self._grads = run.pull(self._probes, recorded=True)
        roots = backward.nodes_of(self._grads)
        ends = backward.nodes_of(self._ends)
        self._route = backward.walk(roots, ends)

    def _probe(self, output: Tensor) -> Tensor:
        """An arbitrary gradient for the output, to differentiate the pullback for."""
        if self._checked:  # uneven, so that no error cancels in the check
            waves = 1 + np.exp(1j * np.arange(1, math.prod(output.shape) + 1)) / 2
            values = waves if KIND[dtype_of(output)] == "complex" else waves.real
            data = placed_like(output._data, values.reshape(output.shape))
        else:
            data = output._adapter.xp.ones_like(output._data)
        # It gets the output as a parent. An outer gb.grad would take a node without one for a leaf.
        with _modes.changed(grad=True):
            return attach("jvp", [output], [data], output._adapter, lambda *_: [None])[0]

    def __call__(
        self, tangents: Sequence[Operand], *, recorded: bool, one_hot: bool = False
    ) -> list[Result]:
        """Raw arrays or, if `recorded`, Tensors. None stands for zeros, on both sides."""
        pairs = [(g, t) for g, t in zip(self._grads, tangents, strict=True) if g is not None]
        found = backward.gradients(
            [grad for grad, _ in pairs],
            [tangent for _, tangent in pairs],
            self._ends,
            retain_graph=True,
            create_graph=recorded,
            route=self._route,
            one_hot=one_hot,
        )
        if self._checked:
            _check_adjoint(pairs, list(zip(self._ends, found, strict=True)))
        rest = iter(found)
        return [None if probe is None else next(rest) for probe in self._probes]


def _is_all_ours(route: backward.Walk) -> bool:
    """Whether every op is built in. A user's rule, or another library's, may not be linear."""
    ops = {node.plan.op for node in route.nodes if isinstance(node, OpNode)}
    return route.entry is None and all(op is TRANSFER or op.is_built_in for op in ops)


def _check_adjoint(*sides: list[tuple[Operand, Operand]]) -> None:
    """For a derivative J, <J'v, t> and <v, Jt> are equal."""
    pairs = [[(a, b) for a, b in side if b is not None] for side in sides]
    left, right = (
        np.concatenate([[], *(real_products(in_double(a), in_double(b)) for a, b in side)])
        for side in pairs
    )
    tolerance = 5e-2 if any(dtype_of(a) in NARROW for side in pairs for a, _ in side) else 1e-3
    with np.errstate(all="ignore"):
        if abs(left.sum() - right.sum()) > tolerance * (abs(left).sum() + abs(right).sum()):
            raise BridgeRuntimeError(
                "Forward mode differentiates each vjp for its gradient, and one here is not a "
                "recorded, linear function of that: it detaches or clips it, say. Write that vjp "
                "with ops and primitives, or use gb.vjp."
            )
