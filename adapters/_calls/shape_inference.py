"""Learning what a call will return before it runs, for hosts that trace a program first.

The function has a *trial*: a run on arrays without values, or else on stand-ins. Whatever the trial
changes in the function's state is undone.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from gradbridge.adapters._arrays import (
    argument_copies,
    dtypes,
    objects,
    sparse,
    sparse_formats,
    trees,
)
from gradbridge.adapters._arrays.move import shape_of
from gradbridge.adapters._calls.calls import Call, Changed, Outline
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.invocations import Invocation
from gradbridge.adapters._calls.placement import home_of, promoted
from gradbridge.adapters._calls.routes import transit_for
from gradbridge.adapters._calls.skeletons import BARE, Skeleton
from gradbridge.adapters._calls.snapshots import Snapshot
from gradbridge.adapters._calls.types import PartialShape, Spec, Traits
from gradbridge.adapters._contract.backend import parse_dtype
from gradbridge.adapters._contract.errors import BridgeTypeError
from gradbridge.adapters._contract.registry import adapter_of, owner_of
from gradbridge.adapters._contract.types import Array, Tree, TreeLeaf


def outline_of(
    guest: Guest, call: Call, specs: Sequence[Spec], arrays: Sequence[Array] | None = None
) -> Outline:
    """What the call will return and do. `arrays` are its inputs, if they have values already."""
    function, snapshot = call.function, call.snapshot()
    key = None if arrays or function.out_shapes is not None else _cache_key(call, specs)
    state, cached = function.cache.get(key, (None, None))
    if cached is not None and state == (snapshot and snapshot.serial):
        return cached
    home = home_of([spec.device for spec in specs])
    if function.out_shapes is None:
        result, outputs, traits = _tried_out(guest, call, specs, arrays, snapshot)
    else:
        result, outputs = declared(call, specs)
        # Only a run can show an edit to the arguments, and raise. So the call must not be dropped.
        structure, leaves, _ = call.arguments
        may_edit = structure is not None and argument_copies.can_be_edited(structure, leaves)
        traits = Traits(has_effects=snapshot is not None and (may_edit or snapshot.could_change()))
    returned = tuple(Spec(spec.shape, call.returns_as(spec.dtype), home) for spec in outputs)
    outline = Outline(result, returned, traits)
    if key is not None and not traits.closes_over:
        function.remember(key, ((snapshot := call.snapshot()) and snapshot.serial, outline))
    return outline


def _tried_out(
    guest: Guest,
    call: Call,
    specs: Sequence[Spec],
    arrays: Sequence[Array] | None,
    snapshot: Snapshot | None,
) -> tuple[Skeleton, list[Spec], Traits]:
    call = call.outlined(None)._replace(seeded=False)
    trial = _Trial(guest, call, snapshot and snapshot.thorough(), has_values=bool(arrays))
    with guest.scope(call):
        inputs = arrays and transit_for(guest, call, "cpu", on_stream=True).enter(arrays)
        try:
            found, traits = guest.try_out(trial, call.crossed(specs), inputs)
        except Exception as error:
            if inputs is None:
                error.add_note(
                    f"gradbridge ran {call.function.name} on stand-in values, to learn the shapes "
                    "of its outputs. If it needs real ones, pass out_shapes= to gb.wrap."
                )
            raise
    if trial.has_effects:  # it may have kept its inputs, which undoing that has hidden
        traits = traits._replace(
            has_effects=True, only_appends=trial.only_appends, only_reads_inputs=False
        )
    outputs = [Spec(guest.shape_of(each), guest.dtype_of(each)) for each in found]
    return trial.result or BARE, outputs, traits


class _Trial(Invocation):
    """An invocation whose changes to the function's state are undone after each run."""

    __slots__ = ("has_effects", "has_values", "only_appends")
    is_trial = True

    def __init__(
        self, guest: Guest, call: Call, snapshot: Snapshot | None, *, has_values: bool
    ) -> None:
        super().__init__(guest, call, snapshot)
        self.has_effects, self.has_values, self.only_appends = False, has_values, True

    def __call__(self, *inputs: Array) -> list[Array]:
        self.result = None
        try:
            return super().__call__(*(inputs if self.has_values else self._with_patterns(inputs)))
        finally:
            if (snapshot := self.snapshot) is not None:
                changes = snapshot.roll_back(self.call.function.name)
                self.has_effects |= any(changes)
                self.only_appends &= snapshot.only_appends(changes)

    def _with_patterns(self, inputs: Sequence[Array]) -> list[Array]:
        """The inputs with valid indices for each sparse array, where zeros would be duplicates."""
        (structure, _, slots), found = self.call.arguments, list(inputs)
        for layout, values, indices in () if structure is None else sparse.arrays_in(structure):
            if values in slots:
                at = [slots.index(i) for i in indices]
                pattern = sparse_formats.stand_in_pattern(
                    layout, [tuple(inputs[i].shape) for i in at]
                )
                for i, each in zip(at, pattern, strict=True):
                    found[i] = self.guest.constant(each, inputs[i])
        return found


def declared(call: Call, specs: Sequence[Spec]) -> tuple[Skeleton, list[Spec]]:
    """What `out_shapes` says: a tree of shapes or of things with a shape and a dtype."""
    shapes = call.function.out_shapes
    if callable(shapes) and not hasattr(shapes, "shape"):
        given = [_Placeholder(spec.shape, spec.dtype) for spec in specs]
        args, kwargs = (given, {}) if call.arguments is BARE else call.arguments.fill(given)
        shapes = shapes(*args, **kwargs)
    floating = promoted("float32", call.dtypes)

    def is_output(tree: Tree) -> bool:
        is_shape = isinstance(tree, tuple) and all(map(_is_size, tree))
        return is_shape or (hasattr(tree, "shape") and hasattr(tree, "dtype"))

    def described(leaf: TreeLeaf) -> _Placeholder | None:
        if leaf is None:
            return None
        if not is_output(leaf):
            raise BridgeTypeError(
                f"out_shapes holds {leaf!r}, which describes no array. For each output give a "
                "tuple of sizes, or an object with a shape and a dtype."
            )
        if not hasattr(leaf, "dtype"):
            return _Placeholder(tuple(leaf), floating)
        return _Placeholder(tuple(leaf.shape), str(parse_dtype(leaf.dtype)))

    # One container may describe several outputs, but in the result they are separate containers.
    found, untied = trees.flatten(shapes, refused=None, is_leaf=is_output, ties=False)
    structure = trees.flatten(untied.unflatten(found), refused=None, is_leaf=is_output)[1]
    leaves = list(map(described, found))
    slots = [i for i, leaf in enumerate(leaves) if leaf is not None]
    skeleton = BARE if structure.is_leaf() and slots else Skeleton.of(structure, leaves, slots)
    return skeleton, [Spec(each.shape, each.dtype) for each in leaves if each is not None]


def check(call: Call, output: Array, shape: PartialShape, dtype: str) -> str:
    """The output's dtype, if it can fill the place that the host has made for it."""
    found = shape_of(output), owner_of(output).dtype_of(output)
    fits = found[0] == tuple(shape) or (
        len(found[0]) == len(shape)
        and all(n in (m, None) for m, n in zip(found[0], shape, strict=True))
    )
    if not fits or dtypes.KIND[found[1]] != dtypes.KIND[dtype]:
        call.function.cache.clear()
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
    is_scalar = not hasattr(item, "shape") or (item.shape == () and adapter_of(item) is not None)
    return is_scalar and hasattr(type(item), "__index__")


def _cache_key(call: Call, specs: Sequence[Spec]) -> Hashable:
    """All that the outline depends on but the function's state, or None if that has no key."""
    structure, leaves, slots = call.arguments
    others = []
    for leaf in leaves:
        if type(leaf) in objects.SCALARS:
            others.append((type(leaf), leaf))
        elif (owner := adapter_of(leaf)) is not None:
            others.append((type(leaf), (shape_of(leaf), owner.native_dtype_of(leaf))))
        else:
            return None
    settings = call.host, call.host.holds("float64"), call.autocast
    key: Any = settings, structure, slots, tuple(others), tuple(specs)
    return key
