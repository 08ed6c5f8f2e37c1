"""The tape on which a Warp guest runs: it gives the right gradient, or raises.

Warp's own tape loses the gradient of an array without `requires_grad`, and differentiates each
launch at whatever values its arrays have by then. `GuestTape` gives a gradient to every array
that needs one, and keeps a checksum of what each launch has read. It also leaves out the launches
that lead to no used output, whose zero cotangents could meet an infinite slope.

A root is an array that is no view of another. A fault is the message of an error that backward
raises only if a used output depends on the operation at fault.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import warp as wp
from warp._src import context  # Warp has no public way to find the active tape, or to pause it

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array, Function
from gradbridge.adapters._warp import memory
from gradbridge.adapters._warp.interception import Interception
from gradbridge.adapters._warp.launches import NEW_ARRAYS, Launch, missing_adjoint, put_in_meshes

T = TypeVar("T")

_lock = threading.RLock()  # Warp has one active tape for all threads
# For each root, the run that last wrote it with a gradient.
_writers: "weakref.WeakKeyDictionary[wp.array, _TapeStatus]" = weakref.WeakKeyDictionary()
_SHARED_MEMORY = (
    "The Warp function uses an array that was made from the address of another, whose gradient "
    "would be lost on that way. Make it by slicing, reshape or view, or for a constant by "
    "wp.clone(x, requires_grad=False)."
)
_IN_STRUCTS = (
    "A kernel reads an array through an array of structs, which was filled before that array had "
    "a gradient, so the gradient would be lost. Make the array with requires_grad=True."
)
_NOT_COMPUTED = (
    "The Warp function returned an array that no recorded launch or copy has written, as one that "
    "is computed through numpy() is, so its gradient would be lost. Compute it in a kernel, or "
    "give a constant requires_grad."
)
_READ_ONLY = (
    "While a Warp function is differentiated, numpy() of an array that has a gradient is "
    "read-only, because the tape would miss the write. Use a kernel, assign, fill_ or zero_."
)
_SWITCHED_OFF = (
    "The Warp function turned off requires_grad of an array that it had used, which discards the "
    "gradient of that use. For a constant, use wp.clone(x, requires_grad=False)."
)
_FROM_AN_EARLIER_CALL = (
    "The Warp function reads an array that an earlier call has computed from its arguments, which "
    "would not get this part of their gradient. Return that array, and pass it in again."
)


def active() -> wp.Tape | None:
    """The tape that records this thread's launches."""
    tape = context.runtime.tape
    return None if isinstance(tape, GuestTape) and tape.thread != threading.get_ident() else tape


def _active_guest() -> "GuestTape | None":
    tape = context.runtime.tape
    return tape if isinstance(tape, GuestTape) and tape.thread == threading.get_ident() else None


def recorded_on(tape: wp.Tape | None, fn: Callable[..., T], *args: object) -> T:
    """`fn(*args)`, with this tape, or none, in place of the active one."""
    with _lock:
        outer, context.runtime.tape = context.runtime.tape, tape
        try:
            return fn(*args)
        finally:
            context.runtime.tape = outer


def record_copy(copy: wp.array, source: wp.array) -> None:
    """Tell the active tape that a new array with a gradient has the values of `source`."""

    def backward() -> None:
        memory.accumulate(source.grad, copy.grad)
        copy.grad.zero_()

    if isinstance(tape := active(), GuestTape):
        tape.record_copy(backward, copy, source)
    elif tape is not None and source.grad is not None:
        tape.record_func(backward, [copy, source])


class _TapeStatus:
    """What is remembered of a guest's run, even after its results have been dropped."""

    awaits_backward = False


class _TapeEntry(NamedTuple):
    """A launch, a function or a fault on the tape, with the roots that it reads and writes."""

    recorded: list[Array] | Callable[[], None] | str  # an item of `wp.Tape.launches`, or a fault
    sources: Sequence[wp.array] | None  # None if they may be any
    targets: Sequence[wp.array] | None
    launch: Launch | None = None
    checksums: Sequence[memory.Checksum] = ()  # of each array that the launch has read


class GuestTape(wp.Tape):
    """One run of a guest, on `leaves`: aliases of the primals, with gradients of their own."""

    def __init__(self, primals: Sequence[wp.array]) -> None:
        super().__init__()
        self.thread = threading.get_ident()
        self.leaves = [memory.alias(memory.compact(each)) for each in primals]
        self.unused_leaves = set(self.leaves)  # `snapshot` hands each out once, uncopied
        self._entries: list[_TapeEntry] = []
        self._written: set[wp.array] = set()  # a backward must first clear their gradients
        self._read: set[wp.array] = set()  # the arrays that were read while they had a gradient
        self._tracked = set(self.leaves)  # the roots that this run gives a gradient
        self._computed = set(self.leaves)  # the roots that a recorded operation has written
        self._inherited: set[wp.array] = set()  # the roots that were read before any such write
        self._exported: set[wp.array] = set()  # the roots that NumPy could have written
        self._new: set[int] = set()  # the id of each array that was made during the run
        self._copy: _TapeEntry | None = None  # for the `wp.copy` that is running
        self._status = _TapeStatus()
        for leaf in self.leaves:
            memory.give_gradient(leaf)
            _writers[leaf] = self._status

    def run(self, fn: Callable[..., list[wp.array]]) -> list[wp.array]:
        try:
            with _lock, _interception():
                outputs = recorded_on(self, fn, *self.leaves)
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note(_READ_ONLY)
            raise
        self._status.awaits_backward = bool(self.leaves)
        return outputs

    def uses_gradients_of(self, outer: wp.Tape, outputs: Iterable[wp.array]) -> bool:
        """Whether the run has used the values of an older array that the outer tape can reach."""
        if any(each.launch and each.launch.hidden for each in self._entries):
            return True
        roots = self._inherited | set(map(memory.root_of, outputs)).difference(self._computed)
        if older := {each for each in self._tracked if id(each) not in self._new}:
            roots |= older & _roots_on(outer)  # the run may have only added to those
        return any(each.grad is not None and id(each) not in self._new for each in roots)

    # What Warp tells its tape

    def record_launch(
        self,
        kernel: wp.Kernel,
        dim: Sequence[int],
        max_blocks: int,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        *rest: object,
        **options: object,
    ) -> None:
        if self.thread != threading.get_ident():
            return
        launch = Launch(kernel, [*inputs, *outputs])
        with_gradient = [name for name, array in launch.read if self._note_read(array)]
        differentiated = bool(with_gradient or launch.hidden) and launch.has_adjoint()
        targets = [self._note_write(array, differentiated) for _, array in launch.written]
        checksums = []
        if differentiated:
            checksums = [memory.Checksum(array) for _, array in launch.read]
            for fault, output in launch.faults(with_gradient):
                self._record_fault(fault, None if output is None else [memory.root_of(output)])
            if launch.meshes or launch.hidden:
                self._join_hidden(launch, targets)
        arguments = launch.frozen_arguments()
        super().record_launch(kernel, dim, max_blocks, arguments, [], *rest, **options)
        sources = None if launch.hidden else [memory.root_of(array) for _, array in launch.read]
        self._entries.append(_TapeEntry(self.launches.pop(), sources, targets, launch, checksums))

    def _join_hidden(self, launch: Launch, targets: list[wp.array]) -> None:
        """A mesh or a struct has the address of an array's gradient only if that came first."""
        launch.update_meshes()
        if any(memory.holds(x, at) for at in launch.hidden_addresses() for x in self._tracked):
            self._record_fault(_IN_STRUCTS, targets)

    def record_func(self, backward: Callable[[], None], arrays: Sequence[wp.array]) -> None:
        if self.thread != threading.get_ident():
            return
        if self._copy is not None:
            self._entries.append(self._copy._replace(recorded=backward))
            return
        self._inherited |= set(map(memory.root_of, arrays)) - self._computed
        for array in arrays:
            self._note_write(array, True)
        self._entries.append(_TapeEntry(backward, None, None))

    def record_copy(self, backward: Callable[[], None], copy: wp.array, source: wp.array) -> None:
        has_gradient = self._note_read(source)
        target = self._note_write(copy, has_gradient)
        if has_gradient:
            self._entries.append(_TapeEntry(backward, [memory.root_of(source)], [target]))

    # What it does not tell. `native` is Warp's own function, which each of these stands in for.

    def on_copy(
        self, native: Function, dest: wp.array, src: wp.array, *args: object, **options: object
    ) -> None:
        if not (self.has_gradient(src) or self.has_gradient(dest)):
            return native(dest, src, *args, **options)
        if not (isinstance(dest, wp.array) and isinstance(src, wp.array)):
            self._record_missing_adjoint("A copy to or from an indexed array", dest)
            return native(dest, src, *args, **options)
        target = self._note_write(dest, self._note_read(src))
        if dest.grad is not None and src.grad is None:  # the old values must lose their gradient
            src = memory.alias(src)
            memory.give_gradient(src)
        entry = _TapeEntry("", [memory.root_of(src)], [target])
        if dest.grad is not None and not _has_copy_adjoint(dest, src):
            recorded_on(None, functools.partial(native, dest, src, *args, **options))
            adjoint: Function = _copy_adjoint  # which takes the arguments of `wp.copy`
            adjoint = functools.partial(adjoint, dest.grad, src.grad, *args, **options)
            return self._entries.append(entry._replace(recorded=adjoint))
        outer, self._copy = self._copy, entry
        try:
            native(dest, src, *args, **options)
        finally:
            self._copy = outer

    def on_clone(
        self,
        native: Function,
        src: wp.array,
        device: object = None,
        requires_grad: bool | None = None,
        *args: object,
        **options: object,
    ) -> wp.array:
        clone = functools.partial(native, src, device, requires_grad, *args, **options)
        return recorded_on(None, clone) if requires_grad is False else clone()

    def on_new(
        self,
        native: Function,
        array: wp.array,
        data: object = None,
        *args: object,
        **options: object,
    ) -> None:
        native(array, data, *args, **options)
        self._new.add(id(array))
        is_copy = isinstance(data, wp.array) and options.get("requires_grad") is not False
        if is_copy and self.has_gradient(data):
            self._record_missing_adjoint("wp.array(x), unlike wp.clone(x),", array)

    def on_fill(self, native: Function, array: wp.array, *args: object, **options: object) -> None:
        native(array, *args, **options)
        if (root := memory.root_of(array)) in self._tracked and self.has_gradient(array):
            self._entries.append(_TapeEntry(array.grad.zero_, [], [root]))
        elif root.grad is not None and array.size == root.size:
            _writers.pop(root, None)  # nothing is left of what an earlier call wrote

    def on_export(self, native: Function, array: wp.array) -> dict[str, object]:
        described, root = native(array), memory.root_of(array)
        if root.grad is not None:
            self._exported.add(root)
        if self.leaves and root in self._tracked:
            return {**described, "data": (described["data"][0], True)}  # True is read-only
        return described

    def on_utility(self, native: Function, *args: object, **options: object) -> object:
        """A sum, a scan or a sort of `wp.utils`, none of which has an adjoint."""
        if not any(map(self.has_gradient, (*args, *options.values()))):
            return native(*args, **options)
        what, position = f"wp.utils.{native.__name__}", _OUTPUT_POSITIONS.get(native.__name__)
        if position is None:  # it sorts in place
            raise BridgeRuntimeError(missing_adjoint(what))
        result = recorded_on(None, functools.partial(native, *args, **options))
        out = args[position] if args[position:] else options.get("out", options.get("out_array"))
        if isinstance(target := result if out is None else out, wp.array):  # and no Python number
            self._record_missing_adjoint(what, target)
        return result

    # Bookkeeping

    def has_gradient(self, array: object) -> bool:
        """Whether this is an array whose memory has a gradient.

        A view that was made before its base had a gradient gets its part of that gradient here.
        """
        if not isinstance(array, wp.array):
            return isinstance(array, wp.indexedarray) and self.has_gradient(array.data)
        if array.grad is not None:
            return True
        if self.has_gradient(base := array._ref) and memory.can_have_gradient(array):
            offset = (array.ptr or 0) - (base.ptr or 0)
            array.grad = memory.alias_at((base.grad.ptr or 0) + offset, array, base.grad)
            return True
        return False

    def _record_fault(self, fault: str, roots: Sequence[wp.array] | None) -> None:
        self._entries.append(_TapeEntry(fault, [], roots))

    def _record_missing_adjoint(self, what: str, target: wp.array | wp.indexedarray) -> None:
        root = self._note_write(memory.storage_of(target), True)
        self._record_fault(missing_adjoint(what), [root])

    def _note_read(self, array: wp.array) -> bool:
        """Record the faults of reading this array, and return whether it has a gradient."""
        if (root := memory.root_of(array)) not in self._computed:
            self._inherited.add(root)
            if root.grad is not None and (writer := _writers.get(root)) and writer.awaits_backward:
                self._record_fault(_FROM_AN_EARLIER_CALL, [root])
        if self._shared_with(root):
            self._record_fault(_SHARED_MEMORY, [root])
        if has_gradient := self.has_gradient(array):
            self._read.add(array)
        return has_gradient

    def _note_write(self, array: wp.array, differentiated: bool) -> wp.array:
        """Give the array a gradient if its new values have one, and return its root."""
        self._computed.add(root := memory.root_of(array))
        if shared := self._shared_with(root):
            self._record_fault(_SHARED_MEMORY, shared)
        if root.grad is None and differentiated and memory.can_have_gradient(array):
            memory.give_gradient(root)
        if self.has_gradient(array):
            self._written.add(array)
            self._tracked.add(root)
            _writers[root] = self._status
        return root

    def _shared_with(self, root: wp.array) -> list[wp.array]:
        """The tracked roots whose memory this root uses, without being a view of them."""
        if not (root.size and memory.is_made_from_address(root)):
            return []
        return [each for each in self._tracked if each is not root and memory.holds(each, root.ptr)]

    # Backward

    def pull(self, outputs: Sequence[wp.array], cotangents: Sequence[wp.array]) -> list[wp.array]:
        """The leaves' gradients, in memory that the next `pull` of this tape reuses."""
        seeds = [(y, x) for y, x in zip(outputs, cotangents, strict=True) if x is not None]
        self._status.awaits_backward = False
        recorded_on(None, self._backward_from, seeds)
        return list(map(memory.gradient_of, self.leaves))

    def _backward_from(self, seeds: list[tuple[wp.array, wp.array]]) -> None:
        entries = self._leading_to({memory.root_of(output) for output, _ in seeds})
        _check(entries)
        if any(each.grad is None for each in (*self._read, *self._written)):
            raise BridgeRuntimeError(_SWITCHED_OFF)
        first_seeds, other_seeds = {}, []  # the first of a whole array replaces its gradient
        for output, cotangent in seeds:
            root, has_gradient = memory.root_of(output), self.has_gradient(output)
            if root not in self._computed:
                if root in self._exported or not has_gradient:
                    raise BridgeRuntimeError(_NOT_COMPUTED)
                if self._shared_with(root):
                    raise BridgeRuntimeError(_SHARED_MEMORY)
            if output is root and root in self._tracked and root not in first_seeds:
                first_seeds[root] = cotangent
            elif has_gradient:
                other_seeds.append((output, cotangent))
        for array in self._written.difference(first_seeds):
            array.grad.zero_()
        for output, cotangent in first_seeds.items():
            memory.assign(output.grad, cotangent)
        for output, cotangent in other_seeds:
            memory.accumulate(output.grad, cotangent)
        # The leaves' gradients were new for the first backward.
        self._written.update(filter(self.has_gradient, self.leaves))
        self._run_adjoints(entries)

    def _run_adjoints(self, entries: Sequence[_TapeEntry]) -> None:
        """Before each adjoint, give a mesh the arrays that it had at that launch."""
        self.launches, present = [], []
        for entry in entries:
            self.launches.append(entry.recorded)
            if entry.launch and (earlier := entry.launch.mesh_arrays):
                self.launches.append(functools.partial(put_in_meshes, earlier))
                present += [(mesh, field, getattr(mesh, field)) for mesh, field, _ in earlier]
        try:
            self.backward()
        finally:
            put_in_meshes(present)

    def _leading_to(self, roots: set[wp.array]) -> list[_TapeEntry]:
        """The entries on which these arrays depend."""
        found: list[_TapeEntry] = []
        for index in reversed(range(len(self._entries))):
            entry = self._entries[index]
            if entry.targets is None or not roots.isdisjoint(entry.targets):
                if entry.sources is None:
                    return [*self._entries[: index + 1], *reversed(found)]
                roots.update(entry.sources)
                found.append(entry)
        return found[::-1]


_OUTPUT_POSITIONS = {"array_sum": 1, "array_inner": 2, "array_scan": 1}


@functools.cache
def _interception() -> Interception:
    utilities = (*_OUTPUT_POSITIONS, "radix_sort_pairs", "segmented_sort_pairs")
    handlers: dict[Function, Function] = {
        wp.copy: GuestTape.on_copy,
        wp.clone: GuestTape.on_clone,
        wp.array.__init__: GuestTape.on_new,
        wp.array.zero_: GuestTape.on_fill,
        wp.array.fill_: GuestTape.on_fill,
        wp.array.__array_interface__.fget: GuestTape.on_export,
        **{getattr(wp.utils, name): GuestTape.on_utility for name in utilities},
    }
    return Interception(_active_guest, handlers)


def _has_copy_adjoint(dest: wp.array, src: wp.array) -> bool:
    """For any other copy, Warp overwrites the source's gradient, where it should add to it."""
    is_addable = memory.is_floating(src) and wp.types.types_equal(dest.dtype, src.dtype)
    return is_addable and memory.root_of(dest) is not memory.root_of(src)


def _copy_adjoint(
    dest: wp.array,
    src: wp.array,
    dest_offset: int = 0,
    src_offset: int = 0,
    count: int = 0,
    stream: wp.Stream | None = None,
) -> None:
    """Move the gradient of what `wp.copy` wrote to its source. `dest` and `src` are gradients."""
    share, zeros = (wp.zeros(src.shape, src.dtype, src.device) for _ in range(2))
    wp.copy(share, dest, src_offset, dest_offset, count or src.size)
    wp.copy(dest, zeros, dest_offset, src_offset, count)
    memory.accumulate(src, share)


def _roots_on(tape: wp.Tape) -> set[wp.array]:
    """The roots of the arrays to which a tape's backward may give a gradient."""
    if isinstance(tape, GuestTape):
        return tape._tracked
    launches = (Launch(x[0], [*x[3], *x[4]]) for x in tape.launches if not callable(x))
    arrays = [*tape.gradients, *(x for launch in launches for x in launch.arrays.values())]
    return {memory.root_of(each) for each in arrays if isinstance(each, wp.array)}


def _check(entries: Sequence[_TapeEntry]) -> None:
    """Raise unless every launch can be differentiated, on the values that it has read."""
    now = {then.array: None for entry in entries for then in entry.checksums}
    checksums = {array: memory.Checksum(array) for array in now}  # all, before any is waited for
    for recorded, _, _, launch, earlier in entries:
        if isinstance(recorded, str):
            raise BridgeRuntimeError(recorded)
        for index, then in enumerate(earlier):
            if launch and then.value != checksums[then.array].value:
                kernel, name = launch.kernel.key, launch.read[index][0]
                raise BridgeRuntimeError(
                    f"The array that the kernel {kernel} read as {name} has been overwritten "
                    f"since, so its gradient would be wrong. {NEW_ARRAYS}"
                )
