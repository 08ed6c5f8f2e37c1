"""`jacobian` and `hessian`: one run of the function, and then a pass per column or per row."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ParamSpec, TypeAlias

import numpy as np

from gradbridge.adapters._arrays.dtypes import KIND
from gradbridge.adapters._arrays.host_memory import is_host
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.errors import BridgeError, BridgeMemoryError, BridgeTypeError
from gradbridge.adapters._contract.portable import portable
from gradbridge.adapters._contract.registry import NUMPY
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.adapters._saving.host_limits import host_limits
from gradbridge.autodiff._engine.fit import carry
from gradbridge.autodiff._engine.generic import dtype_of, namespace_of
from gradbridge.autodiff._engine.graph import Ghost
from gradbridge.autodiff._engine.usage import has_nan
from gradbridge.autodiff._tensor import Result, Tensor, is_tracked
from gradbridge.autodiff._transforms import diagonal
from gradbridge.autodiff._transforms.forward import Pushforward
from gradbridge.autodiff._transforms.numbers import placed_like
from gradbridge.autodiff._transforms.run import Argnums, Run, is_floating
from gradbridge.autodiff._types import Operand

P = ParamSpec("P")
Blocks: TypeAlias = dict[tuple[int, int], Operand]  # by output and input; a missing one is zero

_FORWARD_OVERHEAD = 3  # what forward mode's recorded pass costs, in plain passes
_SURELY_FITS = 64 << 20  # bytes


def jacobian(fn: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Callable[P, Tree]:
    """A function that returns every derivative of `fn(...)`, by whichever mode needs fewer passes.

    For arrays, the result has the output's axes and then the argument's. For trees, it is the
    output's tree, with the argument's tree in place of each leaf. A result that cannot fit in
    memory raises `MemoryError` before the first pass.

    `fn` runs once. Then there is one pass per column or per row, whichever are fewer, and per row
    wherever `jvp` would raise. The function fits the `jac=` of SciPy's `least_squares`, `root` and
    `minimize`.

    Args:
        fn: A function of real arrays. Its outputs may be complex.
        argnums: The position of the argument to differentiate for, or a sequence of positions.

    Example:
        >>> gb.jacobian(lambda x: x * x[0])(np.array([2.0, 3.0]))
        array([[4., 0.],
               [3., 2.]])
    """
    chosen = Argnums(argnums)

    def differentiated(*args: Any, **kwargs: Any) -> Tree:
        run = Run(*chosen.split(fn, args, kwargs))
        _refuse_if_too_large(run)
        recorded = run.is_recorded()
        blocks = _blocks(run, recorded)
        run.finish()

        def row(o: int, output: Tensor) -> Tree:
            found = (blocks.get((o, i)) for i in range(len(run.inputs)))
            filled = (
                _zeros(output, x) if each is None else each
                for each, x in zip(found, run.inputs, strict=True)
            )
            return chosen.pack(
                run.like_arguments([run.handed_out(x, output, recorded) for x in filled])
            )

        outputs = enumerate(run.outputs)
        return run.structure.unflatten(row(o, y) if is_floating(y) else None for o, y in outputs)

    return portable(differentiated, jacobian, fn, argnums)


def hessian(fn: Callable[P, Any], argnums: int | Sequence[int] = 0) -> Callable[P, Tree]:
    """A function that returns every second derivative of `fn(...)`: the Jacobian of its Jacobian.

    Example:
        >>> gb.hessian(lambda x: x[0] ** 2 * x[1])(np.array([2.0, 3.0]))
        array([[6., 4.],
               [4., 0.]])
    """
    return portable(jacobian(jacobian(fn, argnums), argnums), hessian, fn, argnums)


def _refuse_if_too_large(run: Run) -> None:
    """Raise now, and not after hours of passes, if a device cannot hold its blocks."""
    columns = sum(each.size for each in run.inputs)
    rows: dict[tuple[Adapter, str], list[Tensor]] = {}
    for y in filter(is_floating, run.outputs):
        rows.setdefault((y._adapter, y._adapter.device_of(y._data)), []).append(y)
    for (adapter, device), outputs in rows.items():
        nbytes = columns * sum(y.nbytes for y in outputs)
        if nbytes > _SURELY_FITS and not _fits(2 * nbytes, adapter, outputs[0]._data):
            raise BridgeMemoryError(
                f"The Jacobian has {sum(y.size for y in outputs):,} x {columns:,} elements, or "
                f"{nbytes / 2**30:,.1f} GiB. Joining its parts takes twice that, which {device} "
                "cannot hold. Take products with it by gb.vjp or gb.jvp, use gb.grad of a sum for "
                "an elementwise function, or differentiate fewer elements at a time."
            )


def _fits(nbytes: int, adapter: Adapter, like: Array) -> bool:
    if is_host(adapter.device_of(like)):  # where an allocation succeeds until it is written
        return all(nbytes <= limit.total for limit in host_limits())
    try:
        adapter.finish(adapter.zeros((nbytes // like.dtype.itemsize,), like))
    except (MemoryError, RuntimeError):
        return False
    return True


def _blocks(run: Run, recorded: bool) -> Blocks:
    if any(map(_is_complex, run.inputs)):
        raise BridgeTypeError(
            "A complex argument has one Jacobian only if the function is holomorphic, which cannot "
            "be seen. Pass its real and imaginary parts, or use gb.jvp or gb.vjp."
        )
    columns = sum(each.size for each in run.inputs)
    rows = sum(y.size * (1 + _is_complex(y)) for y in run.outputs if is_tracked(y))
    if columns + _FORWARD_OVERHEAD < rows:
        with contextlib.suppress(BridgeError, RuntimeError):  # a vjp that has only a first order
            return _by_columns(run, recorded)
    return _by_rows(run, recorded)


def _by_columns(run: Run, recorded: bool) -> Blocks:
    if not recorded and diagonal.is_diagonal(run):
        blocks = _from_columns(run, lambda seeds: diagonal.push(run, list(seeds)))
        # Only a pass can tell whether a NaN comes from an element that the column leaves out.
        if not any(block is not None and has_nan(block) for block in blocks.values()):
            return blocks
    push = functools.partial(Pushforward(run), recorded=recorded, one_hot=True)
    return _from_columns(run, lambda seeds: map(push, seeds))


def _from_columns(
    run: Run, push: Callable[[Iterator[list[Array]]], Iterable[list[Operand]]]
) -> Blocks:
    return {
        (o, i): _joined(parts, -1, run.outputs[o], x)
        for i, x in enumerate(run.inputs)
        for o, parts in enumerate(zip(*push(_one_hot(run.inputs, i)), strict=True))
    }


def _by_rows(run: Run, recorded: bool) -> Blocks:
    blocks: Blocks = {}
    for o, y in enumerate(run.outputs):
        # The gradient for a seed of 1j is that of the imaginary part.
        for unit in (1, 1j)[: 1 + _is_complex(y)] if is_tracked(y) else ():
            pull = functools.partial(run.pull, recorded=recorded, one_hot=y.size > 1)
            rows = map(pull, _one_hot(run.outputs, o, unit))
            for i, parts in enumerate(zip(*rows, strict=True)):
                if (block := _joined(parts, 0, y, run.inputs[i])) is not None:
                    block = carry(block, False, Ghost(y._data, y._adapter))[0]
                    blocks[o, i] = block if unit == 1 else blocks[o, i] + unit * block
    return blocks


def _one_hot(tensors: Sequence[Tensor], index: int, unit: complex = 1) -> Iterator[list[Array]]:
    """For each element of `tensors[index]`, a seed per Tensor that is zero but for that element."""
    tensor = tensors[index]
    in_numpy = tensor._adapter is NUMPY
    for position in range(tensor.size):
        seed = np.zeros(tensor.shape, tensor.dtype if in_numpy else type(unit + 0.0))
        seed.flat[position] = unit
        seeds: list[Array] = [None] * len(tensors)
        seeds[index] = seed if in_numpy else placed_like(tensor._data, seed)
        yield seeds


def _joined(parts: Sequence[Operand], axis: int, output: Tensor, x: Tensor) -> Result:
    """The rows or the columns of one block, any of which may be None, as that block."""
    some = next((each for each in parts if each is not None), None)
    if some is None:
        return None
    xp = namespace_of(some)
    filled = [xp.zeros_like(some) if each is None else each for each in parts]
    return xp.reshape(xp.stack(filled, axis=axis), (*output.shape, *x.shape))


def _zeros(output: Tensor, x: Tensor) -> Array:
    return output._adapter.zeros((*output.shape, *x.shape), output._data)


def _is_complex(tensor: Tensor) -> bool:
    return KIND[dtype_of(tensor)] == "complex"
