"""`convert`: values only."""

from typing import Literal

from gradbridge.adapters._arrays import dtypes, sparse, trees, unknown
from gradbridge.adapters._arrays.batches import Batch
from gradbridge.adapters._arrays.move import Move, adopt
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.backend import Backend, as_backend, parse_device, parse_dtype
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import compiler
from gradbridge.adapters._contract.types import Array, DeviceLike, DTypeLike, Tree, TreeLeaf
from gradbridge.autodiff._modes import MODES
from gradbridge.autodiff._tensor import Tensor, refuse_recording


@registry.left_as_written
def convert(
    tree: Tree,
    backend: Backend | str,
    *,
    device: DeviceLike = None,
    dtype: DTypeLike = None,
    copy: bool | None = None,
    rounding: Literal["nearest", "stochastic"] = "nearest",
    key: int | Array | None = None,
) -> Tree:
    """The tree, with each array in the backend's library, on its device and in its dtype.

    It moves values only, and so refuses an array that is recording gradients: use
    `AutodiffBridge` or `wrap` for those. Any object with `__dlpack__` can be a source. Under
    `torch.compile`, the call is a graph break.

    Args:
        tree: An array, dense or sparse, or any nesting of tuples, lists, mappings, dataclasses and
            registered pytrees. Other leaves pass through, and so do typed random keys.
        backend: A `Backend`, or a library's name.
        device: Overrides the backend's.
        dtype: Overrides the backend's. A lone array is cast as asked. In a tree, labels and masks
            keep their dtypes.
        copy: None shares memory wherever that breaks no library's promise. False shares or raises
            `BufferError`, and the caller answers for aliasing. True gives independent arrays.
        rounding: "stochastic" rounds to bfloat16, float16 or float8 up or down at random, so that
            the mean is exact.
        key: For that, an integer or a JAX key, which gives the same result again.

    Example:
        >>> gb.convert({"w": np.ones(2), "ids": np.arange(2)}, "torch", dtype="bfloat16")
        {'w': tensor([1., 1.], dtype=torch.bfloat16), 'ids': tensor([0, 1])}
    """
    if compiler.in_compiler():
        options = {"device": device, "dtype": dtype, "copy": copy, "rounding": rounding, "key": key}
        return compiler.eagerly(convert, tree, backend, **options)
    if type(backend) is str:
        target, on, to = registry.named(backend), None, None
    else:
        backend = as_backend(backend)
        target, on, to = registry.named(backend.library), backend.device, backend.dtype
    on, to = on if device is None else parse_device(device), parse_dtype(dtype) or to
    if copy is not None and type(copy) is not bool:
        raise BridgeTypeError(f"copy={copy!r} is not understood. Pass None, True or False.")
    stochastic = None
    if rounding != "nearest" or key is not None:
        from gradbridge._rounding import StochasticRounding  # which loads ml_dtypes

        stochastic = StochasticRounding(rounding, key, to)

    leaves, structure = trees.flatten(tree, opens_sparse=True)
    # A lone array is cast as asked, and so are the values of a lone sparse one.
    as_asked = dtype is not None and (structure.is_leaf() or trees.is_sparse(tree))
    lone_array = leaves[0] if as_asked else None
    batch = None if structure.is_leaf() else Batch(target, on, copy)

    def convert_leaf(leaf: TreeLeaf) -> TreeLeaf:
        array, source = leaf, registry.adapter_of(leaf)
        if source is not None:
            if batch and trees.is_key(leaf):
                return leaf
            if stochastic and source is target and stochastic.can_trace(leaf, on):
                return stochastic.traced(leaf)
            refuse_recording(leaf, source)
            source.refuse_unmarked(leaf)
        elif type(leaf) is Tensor:
            if leaf.requires_grad and MODES.get().grad:
                raise BridgeTypeError(
                    "This Tensor is recording gradients, which convert would drop. Move it with "
                    "gb.AutodiffBridge to keep them, or call detach() to let them go."
                )
            array = leaf.data
        elif hasattr(type(leaf), "__dlpack__"):
            array = adopt(leaf, target, copy)
        else:
            unknown.refuse_recording(leaf)
            return leaf
        wanted = to
        if to is not None and leaf is not lone_array:
            wanted = to if dtypes.applies(to, registry.owner_of(array).dtype_of(array)) else None
        if stochastic and wanted:
            return stochastic.moved(array, target, on, copy)
        if batch and source is not None:
            return batch.add(array, source, wanted)
        return Move(array, target, on, wanted, copy=copy, frozen=type(leaf) is Tensor).array

    if batch is None:
        return convert_leaf(leaves[0])
    moved = batch.finished(trees.mapped(convert_leaf, leaves, structure))
    moved = sparse.with_own_indices(structure, leaves, moved)
    return structure.unflatten(moved, sparse.build_without_copying if copy is False else None)
