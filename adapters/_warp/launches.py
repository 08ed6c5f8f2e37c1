"""The arrays that one launch has read and written, and what its adjoint would get wrong."""

import functools
import gc
import itertools
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np
import warp as wp
from warp._src.types import is_struct

from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._warp import kernels, memory
from gradbridge.adapters._warp.kernels import MESH, UNKNOWN

NEW_ARRAYS = "Give each step new arrays to write, or its own rows of one array, as in x[t + 1]."

MeshArray = tuple[wp.Mesh, str, wp.array]  # a mesh, "points" or "velocities", and that array

_WITH_IDS = (wp.Mesh, wp.Bvh, wp.HashGrid, wp.Volume)
_by_id: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
# For each mesh, the gradients whose addresses it is known to have.
_gradients: "weakref.WeakKeyDictionary[wp.Mesh, dict[str, wp.array]]" = weakref.WeakKeyDictionary()


class Launch:
    """One launch that has just run. Its arrays go by the names that the kernel has for them.

    An array is *hidden* if the kernel reaches it through an array of structs or an unknown id.
    """

    def __init__(self, kernel: wp.Kernel, values: Sequence[Array]) -> None:
        self.kernel, self._values = kernel, values
        self.arrays: dict[str, wp.array] = {}
        self.indexed: list[str] = []  # those of the arrays that it has as indexed arrays
        self.meshes: list[wp.Mesh] = []  # held, since the launch itself has only their ids
        self.mesh_arrays: list[MeshArray] = []  # what those held at the launch
        for name, (position, fields) in _places_in(kernel).items():
            value = _field_of(values[position], fields) if fields else values[position]
            if isinstance(value, wp.array):
                self.arrays[name] = value
            elif isinstance(value, wp.indexedarray):
                self.arrays[name] = value.data
                self.indexed.append(name)
        usage = kernels.usage_of(kernel, ())
        self.read = [item for item in self.arrays.items() if item[0] in usage.reads]
        self.written = [item for item in self.arrays.items() if item[0] in usage.writes]
        for item in self.arrays.items() if usage.unsure else ():
            if item[0] in usage.unsure:
                self.read += [item] * (item not in self.read)
                self.written += [item] * (item not in self.written)
        self.hidden = (usage.reads | usage.unsure).difference(self.arrays)
        if self.hidden:
            self._find_hidden(usage)

    def has_adjoint(self) -> bool:
        default = self.kernel.module.options["enable_backward"]
        return self.kernel.options.get("enable_backward", default) is not False

    def frozen_arguments(self) -> list[Array]:
        """The arguments as they are now. The caller may go on to reuse a struct or a vector."""
        return [x if isinstance(x, wp.array) else _frozen(x) for x in self._values]

    def update_meshes(self) -> None:
        """Give each mesh its arrays again, if they may have got their gradients since."""
        for mesh, field, array in self.mesh_arrays:
            known = _gradients.setdefault(mesh, {})
            if array.grad is not known.get(field):
                setattr(mesh, field, array)
                known[field] = array.grad

    def hidden_addresses(self) -> Iterator[int]:
        """Of the arrays that it reads from an array of structs, and finds no gradient of there."""
        for name in self.hidden - {MESH, UNKNOWN}:
            descriptors = self._numbers_in(name)
            yield from descriptors["data"][descriptors["grad"] == 0].tolist()

    def faults(self, with_gradient: Collection[str]) -> Iterator[tuple[str, wp.array | None]]:
        """Each reason why an output's gradient would be wrong, with that output if it is known.

        `with_gradient` names the arrays that had a gradient when the launch read them.
        """
        key = self.kernel.key
        usage = kernels.usage_of(self.kernel, (*with_gradient, *self.hidden - {MESH}))
        for target, new in self.written:
            for source, old in self.read:
                is_certain = source in usage.reads or target in usage.writes
                if is_certain and memory.overlap(new, old):
                    message = (
                        f"The kernel {key} reads {source} and writes {target}, which are the same "
                        f"memory, so the values that its gradient needs are gone. {NEW_ARRAYS}"
                    )
                    yield from ((message, each) for _, each in self.written)
            if any(name in with_gradient or name == target for name in self.indexed):
                yield missing_adjoint("A kernel's access to an indexed array"), new
            if reason := usage.wrong_because.get(target):
                yield (
                    f"Warp's gradient of {target} in the kernel {key} would be wrong: {reason}",
                    new,
                )
        for target in usage.gradient_writes.difference(self.arrays):
            if target in (MESH, UNKNOWN) or isinstance(self._argument(target), np.ndarray):
                message = (
                    f"The kernel {key} writes a value that has a gradient to {target}, where that "
                    "gradient would be lost. Give the kernel a Warp array to write, as an argument "
                    "or in a struct."
                )
                yield message, None

    def _find_hidden(self, usage: kernels.Usage) -> None:
        """Read the meshes' arrays in place of their ids, and drop what is no array of Warp's."""
        if usage.mesh_ids:
            names = usage.mesh_ids - {UNKNOWN}
            ids = {int(x) for name in names for x in self._numbers_in(name).flat} - {0}
            self.meshes = _meshes_with(None if UNKNOWN in usage.mesh_ids else ids)
            if self.meshes:
                self.hidden.discard(MESH)
        for mesh, field in itertools.product(self.meshes, ("points", "velocities")):
            if (array := getattr(mesh, field)) is not None:
                self.mesh_arrays.append((mesh, field, array))
                self.read.append((MESH, array))
        self.hidden = {x for x in self.hidden if x in (MESH, UNKNOWN) or self._is_in_structs(x)}

    def _argument(self, name: str) -> Array:
        position, fields = _places_in(self.kernel)[name]
        return _field_of(self._values[position], fields)

    def _is_in_structs(self, name: str) -> bool:
        return isinstance(value := self._argument(name), np.ndarray) and value.dtype.kind == "V"

    def _numbers_in(self, name: str) -> np.ndarray:
        if isinstance(value := memory.storage_of(self._argument(name)), wp.array):
            return memory.on_host(value)
        return np.asarray(0 if value is None else getattr(value, "value", value))


def put_in_meshes(mesh_arrays: Iterable[MeshArray]) -> None:
    """Assign each array that its mesh no longer holds. Warp then refits the mesh."""
    for mesh, field, array in mesh_arrays:
        if getattr(mesh, field) is not array:
            setattr(mesh, field, array)


def missing_adjoint(what: str) -> str:
    return (
        f"{what} has no adjoint in Warp, so the gradient would be lost there. Compute that in a "
        "kernel on plain arrays, or outside the wrapped function."
    )


@functools.lru_cache(1024)
def _places_in(kernel: wp.Kernel) -> dict[str, tuple[int, tuple[str, ...]]]:
    """For each array and id, its argument's position and the fields that lead to it from there."""
    parameters = enumerate(kernels.views_of(kernel))
    return {view.name: (position, view.fields) for position, views in parameters for view in views}


def _field_of(value: Array, fields: Sequence[str]) -> Array:
    """A field of nested structs. That of an array of structs is a NumPy array."""
    for field in fields:
        if isinstance(value := memory.storage_of(value), wp.array):
            value = memory.on_host(value)
        value = value[field] if isinstance(value, np.ndarray) else getattr(value, field, None)
    return value


def _frozen(value: Array) -> Array:
    if isinstance(value, np.ndarray):  # which a kernel on the CPU takes for an array
        return value.copy()
    if not is_struct(value):
        return type(value).from_buffer_copy(value) if hasattr(value, "_wp_scalar_type_") else value
    copy = value._cls()
    for name in value._cls.vars:
        setattr(copy, name, _frozen(getattr(value, name)))
    return copy


def _meshes_with(ids: set[int] | None) -> list[wp.Mesh]:
    """The meshes that have these ids, or else all meshes.

    Warp keeps no list of them, so each is looked for once among Python's objects, youngest first.
    """
    for generation in range(len(gc.get_count())):
        if ids is None or not ids.issubset(_by_id):
            objects = gc.get_objects(generation)
            _by_id.update((x.id, x) for x in objects if issubclass(type(x), _WITH_IDS))
    found = _by_id.values() if ids is None else map(_by_id.get, ids)
    return [each for each in found if isinstance(each, wp.Mesh)]
