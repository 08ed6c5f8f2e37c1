"""Learning what a call will return before it runs, for hosts that trace a program first."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gradbridge.adapters._arrays import dtypes, trees
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, Tree
from gradbridge.adapters._steps.bindings import PLAIN
from gradbridge.adapters._steps.calls import LONE, Call, Changed, Skeleton
from gradbridge.adapters._steps.entry import enter
from gradbridge.adapters._steps.placement import promoted
from gradbridge.adapters._steps.roles import Spec, TraceInfo


class Outline(NamedTuple):
    result: Skeleton
    outputs: tuple[Spec, ...]  # as the host gets them
    trace_info: TraceInfo


def prepare(
    call: Call,
    specs: Sequence[Spec],
    arrays: Sequence[Array] | None = None,
    *,
    afresh: bool = False,
) -> None:
    """Fill in what the call will return and do. `arrays` are its inputs, if they exist yet."""
    if afresh:
        call.function.memory.pop(_key(call, specs), None)
    call.result, call.outputs, call.trace_info = recall(call, specs, arrays)
    call.staged = True


def recall(call: Call, specs: Sequence[Spec], arrays: Sequence[Array] | None = None) -> Outline:
    key = _key(call, specs)
    found = call.function.memory.get(key) or outline(call, specs, arrays)
    if key is not None and not found.trace_info.closes_over:
        call.function.remember(key, found)
    return found


def outline(call: Call, specs: Sequence[Spec], arrays: Sequence[Array] | None = None) -> Outline:
    function, guest = call.function, call.guest
    if function.out_shapes is not None:
        result, outputs = declared(call, specs)
        trace_info = TraceInfo()
    else:
        trial = call.trial()
        with guest.scope(trial):
            arriving = list(map(trial.crossed, specs))
            inputs = arrays and enter(trial, arrays)
            try:
                found, trace_info = guest.rehearse(trial, arriving, inputs)
            except Exception as error:
                if inputs is None:
                    error.add_note(
                        f"gradbridge ran {function.name} on stand-in values, to learn the shapes "
                        "of its outputs. If it needs real ones, pass out_shapes= to gb.wrap."
                    )
                raise
        result = trial.result or LONE
        outputs = [Spec(tuple(each.shape), guest.dtype_of(each)) for each in found]
    call.settle([spec.device for spec in specs])
    outputs = [Spec(spec.shape, call.returns_as(spec.dtype), call.home) for spec in outputs]
    return Outline(result, tuple(outputs), trace_info)


def declared(call: Call, specs: Sequence[Spec]) -> tuple[Skeleton, list[Spec]]:
    """What `out_shapes` says: a tree of shapes or of things with a shape and a dtype."""
    shapes = call.function.out_shapes
    if callable(shapes) and not hasattr(shapes, "shape"):
        args, kwargs = call.unflatten([_Placeholder(spec.shape, spec.dtype) for spec in specs])
        shapes = shapes(*args, **kwargs)
    floating = promoted("float32", call.dtypes)

    def opened(tree: Tree) -> Tree:
        if hasattr(tree, "shape") and hasattr(tree, "dtype"):
            return _Placeholder(tuple(tree.shape), str(parse_dtype(tree.dtype)))
        if isinstance(tree, tuple) and all(
            hasattr(type(n), "__index__") and _is_size(n) for n in tree
        ):
            return _Placeholder(tuple(tree), floating)
        if isinstance(tree, dict):
            return type(tree)({key: opened(each) for key, each in tree.items()})
        if isinstance(tree, tuple | list):
            return getattr(tree, "_make", type(tree))(map(opened, tree))
        if tree is not None:
            raise BridgeTypeError(
                f"out_shapes holds {tree!r}, which describes no array. For each output give a "
                "tuple of sizes, or an object with a shape and a dtype."
            )
        return None

    leaves, structure = trees.flatten(opened(shapes))
    slots = [i for i, leaf in enumerate(leaves) if leaf is not None]
    skeleton = LONE if structure.is_leaf() and slots else Skeleton.of(structure, leaves, slots)
    return skeleton, [Spec(leaves[i].shape, leaves[i].dtype) for i in slots]


def check(call: Call, output: Array, shape: Sequence[int], dtype: str) -> str:
    """The output's dtype, if it can fill the place that the host has made for it."""
    found = tuple(output.shape), owner_of(output).dtype_of(output)
    if found[0] != tuple(shape) or dtypes.KIND[found[1]] != dtypes.KIND[dtype]:
        call.function.memory.clear()
        raise Changed(
            f"{call.function.name} returned an array of shape {found[0]} and dtype {found[1]}, "
            f"but {call.host.name} was told to expect {tuple(shape)} and {dtype}. Pass gb.wrap the "
            "right out_shapes=, and pad an output whose shape depends on the values."
        )
    return found[1]


class _Placeholder:
    """An array as `out_shapes` sees it."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.dtype, self.ndim = shape, dtype, len(shape)


def _is_size(item: Any) -> bool:
    return not hasattr(item, "shape") or (item.shape == () and adapter_of(item) is not None)


def _key(call: Call, specs: Sequence[Spec]) -> Any:
    """All that the outline depends on, or None if an argument could change unseen."""
    structure, leaves, slots = call.arguments
    others = []
    for leaf in leaves:
        if type(leaf) in PLAIN:
            others.append((type(leaf), leaf))
        elif adapter_of(leaf) is not None:
            others.append((type(leaf), (tuple(leaf.shape), leaf.dtype)))
        else:
            return None
    return call.host, call.host.holds("float64"), structure, slots, tuple(others), tuple(specs)
