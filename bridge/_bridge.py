"""`AutodiffBridge`: values and their gradients, between two backends."""

from collections.abc import Callable
from dataclasses import dataclass

from gradbridge.adapters._arrays import dtypes, nodes, sparse, trees, unknown
from gradbridge.adapters._arrays.leaf_kinds import NEVER_KEYS
from gradbridge.adapters._arrays.move import may_stay_tied
from gradbridge.adapters._contract import registry
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.backend import Backend, as_backend, parse_device
from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError
from gradbridge.adapters._contract.models import NodeParts
from gradbridge.adapters._contract.registry import compiler
from gradbridge.adapters._contract.types import DeviceLike, Tree, TreeLeaf
from gradbridge.autodiff._interop.crossing import cross
from gradbridge.autodiff._tensor import Result, Tensor
from gradbridge.autodiff._types import Operand


@dataclass(frozen=True, init=False)
class AutodiffBridge:
    """Differentiable moves between a source backend and a target backend.

    A crossing returns the destination's differentiable array: a `torch.Tensor` in torch's own
    graph, and a `gb.Tensor` for other libraries. `backward()` on either kind reaches the leaves of
    both, and each gradient has its input's library, device, dtype and shape. A native JAX array or
    tracer that stays in JAX stays native, so a cast works under `jax.jit` and `jax.grad`.

    A bridge keeps no state. It records only if `gb.no_grad` is off and, where torch is one of its
    ends, torch's grad mode is on.

    A JAX tracer cannot leave its library over a bridge, and nor can a tensor inside `torch.func`,
    forward mode, `torch.jit.trace` or `make_fx`: use `gb.wrap`. Under `torch.compile`, a crossing
    is a graph break.

    Args:
        source: Where the arrays start: a `Backend`, or a library's name.
        target: Where they go.

    Example:
        >>> bridge, x = gb.AutodiffBridge("torch", "numpy"), torch.zeros(2, requires_grad=True)
        >>> bridge.from_target(np.sin(bridge.into_target(x))).sum().backward()
        >>> x.grad
        tensor([1., 1.])
    """

    source: Backend
    target: Backend

    def __init__(self, source: Backend | str, target: Backend | str) -> None:
        for side, backend in (("source", as_backend(source)), ("target", as_backend(target))):
            if backend.dtype is not None and backend.dtype not in dtypes.INEXACT:
                raise BridgeTypeError(
                    f"The {side} has dtype {backend.dtype}, which can carry no gradient. "
                    "Use a floating dtype, or gb.convert for values alone."
                )
            object.__setattr__(self, side, backend)

    @registry.left_as_written
    def into_target(self, tree: Tree, *, device: DeviceLike = None) -> Tree:
        """Move the source library's arrays to the target.

        Args:
            tree: The arrays, plain or as Tensors.
            device: Overrides the target's device.
        """
        if compiler.in_compiler():
            return compiler.eagerly(self.into_target, tree, device=device)
        target, on = registry.named(self.target.library), parse_device(device)

        def move(leaf: TreeLeaf) -> TreeLeaf:
            if (found := _dtype_if_array(leaf, self.source, "into_target")) is None:
                return leaf
            dtype = _cast_for(self.target.dtype, found)
            return cross(leaf, target, on or self.target.device, dtype)

        return _map_crossing(move, tree, target)

    @registry.left_as_written
    def from_target(self, tree: Tree, *, device: DeviceLike = None, like: Tree = None) -> Tree:
        """Move the target library's arrays to the source.

        Args:
            tree: The arrays, plain or as Tensors.
            device: Overrides the device of `like` and of the source.
            like: Gives the dtype and the device: one array for all, or a tree like this one.
                Without it they come from the source backend.

        Raises:
            BridgeError: If the target has a dtype, and neither `like` nor the source says which
                dtype to return to.
        """
        if compiler.in_compiler():
            return compiler.eagerly(self.from_target, tree, device=device, like=like)
        source, on = registry.named(self.source.library), parse_device(device)
        references = iter(per_leaf := _like_per_leaf(tree, like))

        def move(leaf: TreeLeaf) -> TreeLeaf:
            reference = next(references, like)
            if (found := _dtype_if_array(leaf, self.target, "from_target")) is None:
                return leaf
            place, dtype = self.source.device, self.source.dtype
            if reference is not None:
                place, dtype = _device_and_dtype(reference)
            if dtype is None and _cast_for(self.target.dtype, found):
                raise BridgeValueError(
                    f"The target casts to {self.target.dtype}, and nothing says which dtype to "
                    "return to. Pass like=, or give the source Backend a dtype."
                )
            return cross(leaf, source, on or place, _cast_for(dtype, found))

        return _map_crossing(move, tree, source, is_uniform=not per_leaf)


def _map_crossing(
    move: Callable[[TreeLeaf], TreeLeaf], tree: Tree, target: Adapter, *, is_uniform: bool = True
) -> Tree:
    """The tree with `move` applied to each leaf. A model's library decides about its state.

    `is_uniform` says that `move` treats all leaves alike, so an array that occurs twice can cross
    once.
    """
    opened: list[tuple[Tree, NodeParts]] = []
    leaves, structure = trees.flatten(tree, opens_sparse=True, opened=opened)
    if not opened:
        return move(tree)
    moved: dict[int, TreeLeaf] = {}

    def once(leaf: TreeLeaf) -> TreeLeaf:
        if id(leaf) not in moved or not may_stay_tied(_array_and_adapter(leaf)[1], target):
            moved[id(leaf)] = move(leaf)
        return moved[id(leaf)]

    originals = (node for node, _ in opened)
    libraries = [adapter.pytrees for adapter in registry.in_use() if adapter.pytrees is not None]

    def build(part: trees.Structure, children: list[Tree]) -> Tree:
        node, original = part.rebuilt(children), next(originals)
        for pytrees in libraries:
            if pytrees.is_state(original):
                stays = _locations(node) == _locations(original)
                return pytrees.bridged(original, node, stays=stays)
        return node

    results = trees.mapped(once if is_uniform else move, leaves, structure)
    return structure.unflatten(sparse.with_own_indices(structure, leaves, results), build)


def _locations(tree: Tree) -> list[tuple[bool, str, str] | None]:
    """For each array in the tree: whether it is a Tensor, its library and its device."""
    leaves = trees.flatten(tree, refused=None)[0]
    return [
        None if adapter is None else (data is not leaf, adapter.name, adapter.device_of(data))
        for leaf, (data, adapter) in zip(leaves, map(_array_and_adapter, leaves), strict=True)
    ]


def _cast_for(dtype: str | None, found: str) -> str | None:
    """The backend's dtype if it applies to an array of dtype `found`, and else None."""
    return dtype if dtype is not None and dtypes.applies(dtype, found) else None


def _array_and_adapter(leaf: TreeLeaf) -> tuple[TreeLeaf, Adapter | None]:
    return (
        (leaf._data, leaf._adapter) if type(leaf) is Tensor else (leaf, registry.adapter_of(leaf))
    )


def _dtype_if_array(leaf: TreeLeaf, side: Backend, direction: str) -> str | None:
    """The dtype of an array of the side's library, or None for a leaf that passes through."""
    data, adapter = _array_and_adapter(leaf)
    if type(data) not in NEVER_KEYS and trees.is_key(data):
        return None
    if adapter is not None and adapter.name == side.library:
        return adapter.dtype_of(data)
    if adapter is None and not hasattr(type(leaf), "__dlpack__"):
        unknown.refuse_recording(leaf)
        return None
    raise BridgeTypeError(
        f"{direction} of this bridge takes {side.library} arrays, but was given one of "
        f"{adapter.name if adapter else type(leaf).__name__}. Check the direction, or use a bridge "
        "for that library."
    )


def _like_per_leaf(tree: Tree, like: Tree) -> list[Result]:
    """What `like` has for each leaf of the tree, or no items if `like` is one array or None."""
    if like is None or trees.is_array(like) or trees.is_sparse(like) or not nodes.is_node(like):
        return []
    try:
        return trees.flatten_up_to(trees.flatten(tree, opens_sparse=True)[1], like)
    except ValueError as error:
        raise BridgeValueError(
            f"like= is not the same tree as the arrays ({error}). Pass one array, or one for each."
        ) from None


def _device_and_dtype(reference: Operand) -> tuple[str | None, str]:
    if trees.is_sparse(reference):
        reference = trees.flatten(reference, opens_sparse=True)[0][0]  # its values
    data, adapter = _array_and_adapter(reference)
    if adapter is None:
        raise BridgeTypeError(
            f"like= takes an array, but was given a {type(reference).__name__}. Pass the array "
            "that went into the target, or name the dtype in the source Backend."
        )
    device = adapter.device_of(data)
    return None if adapter.traced(data) else device, adapter.dtype_of(data)
