"""The tape on which a Warp guest runs: it gives the right gradient, or raises.

Warp's own tape loses the gradient of an array without `requires_grad`, and differentiates each
launch at whatever values its arrays have by then. `GuestTape` gives a gradient to every array
that needs one, and keeps a checksum of what each launch has read. It also leaves out the launches
that lead to no used output, whose zero cotangents could meet an infinite slope.

A root is an array that is no view of another. A fault is the message of an error that backward
raises only if a used output depends on the operation at fault.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import warp as wp
from warp._src import context  # Warp has no public way to find the active tape, or to pause it

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._contract.types import Array
from gradbridge.adapters._warp import access, hooks, memory, stale_values

_lock = threading.RLock()  # Warp has one active tape for all threads
# For each root, the run that last wrote it with a gradient.
_writers: "weakref.WeakKeyDictionary[wp.array, _TapeStatus]" = weakref.WeakKeyDictionary()
_NEW_ARRAYS = "Give each step new arrays to write, or its own rows of one array, as in x[t + 1]."
_SHARED_MEMORY = (
    "The Warp function uses an array that was made from the address of another, which has a "
    "gradient that it does not share. Make it by slicing, reshape or view, or for a constant by "
    "wp.clone(x, requires_grad=False)."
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
_FROM_AN_EARLIER_CALL = (
    "The Warp function reads an array that an earlier call has computed from its arguments, which "
    "would not get this part of their gradient. Return that array, and pass it in again."
)


def active() -> wp.Tape | None:
    """The tape that records this thread's launches."""
    tape = context.runtime.tape
    return None if isinstance(tape, GuestTape) and not tape.is_on_this_thread() else tape


def _active_guest() -> "GuestTape | None":
    return tape if isinstance(tape := active(), GuestTape) else None


@contextlib.contextmanager
def recording_on(tape: wp.Tape | None) -> Iterator[None]:
    """A block in which this tape, or none, stands in for the active one."""
    with _lock:
        outer, context.runtime.tape = context.runtime.tape, tape
        try:
            yield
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
    """A launch or a function on the tape, with the roots that it reads and writes."""

    recorded: list[Array] | Callable[[], None] | None  # an item of `wp.Tape.launches`
    sources: Sequence[wp.array] | None  # None if it may reach any array, as through a mesh's id
    targets: Sequence[wp.array] | None
    checksums: Sequence[tuple[str, wp.array, memory.Checksum]] = ()  # of each array that it read
    fault: str | None = None
    kernel_name: str = ""


class GuestTape(wp.Tape):
    """One run of a guest, on `leaves`: aliases of the primals, with gradients of their own."""

    def __init__(self, primals: Sequence[wp.array]) -> None:
        super().__init__()
        hooks.install(_active_guest)
        self._thread = threading.get_ident()
        self._entries: list[_TapeEntry] = []
        self._written: dict[wp.array, None] = {}  # whose gradients each backward starts from zero
        self._tracked: set[wp.array] = set()  # the roots of those
        self._computed: set[wp.array] = set()  # the roots that a recorded operation has written
        self._exported: set[wp.array] = set()  # the roots that NumPy could have written
        self._status = _TapeStatus()
        self.leaves = [memory.alias(memory.compact(each)) for each in primals]
        self.unused_leaves = set(self.leaves)  # `snapshot` hands each out once, uncopied
        for leaf in self.leaves:
            self._note_write(leaf, differentiated=True)

    def is_on_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def run(self, fn: Callable[..., list[wp.array]]) -> list[wp.array]:
        try:
            with recording_on(self):
                outputs = fn(*self.leaves)
        except ValueError as error:
            if "read-only" in str(error):
                error.add_note(_READ_ONLY)
            raise
        self._status.awaits_backward = True
        return outputs

    # Recording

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
        if not self.is_on_this_thread():
            return
        values = [*inputs, *outputs]
        given, has_ids = _arrays_of(kernel, values)
        arrays = {name: memory.storage_of(x) for name, x in given.items()}
        reads, writes, unsure = access.access_of(
            kernel, tuple((name, x.ndim) for name, x in given.items())
        )
        read = {name: x for name, x in arrays.items() if name in reads or name in unsure}
        written = {name: x for name, x in arrays.items() if name in writes or name in unsure}
        has_adjoint = kernel.options.get(
            "enable_backward", kernel.module.options["enable_backward"]
        )
        reads_gradient = any(list(map(self._note_read, read.values()))) or has_ids
        differentiated = reads_gradient and has_adjoint is not False
        for array in written.values():
            self._note_write(array, differentiated=differentiated)
        super().record_launch(
            kernel, dim, max_blocks, list(map(_snapshot, values)), [], *rest, **options
        )
        checksums, fault = [], None
        if differentiated:
            checksums = [(name, x, memory.Checksum(x)) for name, x in read.items()]
            fault = _in_place_fault(kernel, read, written, unsure - reads - writes)
            self._check_adjoint(kernel, given, written)
        sources = None if has_ids else list(map(memory.root_of, read.values()))
        targets = list(map(memory.root_of, written.values()))
        recorded = self.launches.pop()
        self._entries.append(_TapeEntry(recorded, sources, targets, checksums, fault, kernel.key))

    def _check_adjoint(
        self, kernel: wp.Kernel, given: dict[str, Array], written: dict[str, wp.array]
    ) -> None:
        """Record a fault for each output of a launch whose adjoint Warp gets wrong."""
        with_gradient = tuple(name for name, x in given.items() if self.has_gradient(x))
        if any(isinstance(given[name], wp.indexedarray) for name in with_gradient):
            for array in written.values():
                self.record_missing_adjoint("A kernel's access to an indexed array", array)
        for name, source in stale_values.wrong_outputs(kernel, tuple(given), with_gradient).items():
            if name in written:
                self._record_fault(
                    f"Warp's gradient of {name} in the kernel {kernel.key} would be wrong: "
                    f"`{source}` needs a value from a dynamic loop or an atomic operation, which "
                    "Warp does not repeat in backward. Store that value in an array and go on in a "
                    "second kernel, or loop over a constant range of at most max_unroll steps.",
                    written[name],
                )

    def record_func(self, backward: Callable[[], None], arrays: Sequence[wp.array]) -> None:
        if self.is_on_this_thread():
            for array in arrays:
                self._note_write(array, differentiated=True)
            self._entries.append(_TapeEntry(backward, None, None))

    def record_copy(self, backward: Callable[[], None], copy: wp.array, source: wp.array) -> None:
        has_gradient = self._note_read(source)
        self._note_write(copy, differentiated=has_gradient)
        if has_gradient:
            roots = [memory.root_of(source)], [memory.root_of(copy)]
            self._entries.append(_TapeEntry(backward, *roots))

    def copy(self, dest: wp.array, src: wp.array, *args: object, **options: object) -> None:
        """`wp.copy`, which by itself is recorded only between two arrays that have gradients."""
        if not (isinstance(dest, wp.array) and isinstance(src, wp.array)):  # an indexed array
            self.record_missing_adjoint("A copy to or from an indexed array", dest)
            return wp.copy(dest, src, *args, **options)
        self._note_write(dest, differentiated=self._note_read(src))
        if dest.grad is not None and src.grad is None:  # the old values must lose their gradient
            src = memory.alias(src)
            src.requires_grad = True
        count = len(self._entries)
        wp.copy(dest, src, *args, **options)
        if len(self._entries) == count + 1:
            roots = [memory.root_of(src)], [memory.root_of(dest)]
            self._entries[-1] = _TapeEntry(self._entries[-1].recorded, *roots)

    def record_fill(self, array: wp.array) -> None:
        if (root := memory.root_of(array)) in self._tracked and self.has_gradient(array):
            self._entries.append(_TapeEntry(array.grad.zero_, [], [root]))
        elif array.size == root.size:  # nothing is left of what an earlier call wrote
            _writers.pop(root, None)

    def record_export(self, array: wp.array) -> bool:
        """Note that NumPy gets a view of the array, and return whether that may be writeable."""
        if (root := memory.root_of(array)).grad is not None:
            self._exported.add(root)
        return root not in self._tracked

    def record_missing_adjoint(self, what: str, target: object) -> None:
        """Note that an operation without an adjoint has written `target`. With none, raise now."""
        fault = (
            f"{what} has no adjoint in Warp, so the gradient would be lost there. Compute that in "
            "a kernel on plain arrays, or outside the wrapped function."
        )
        if not isinstance(target := memory.storage_of(target), wp.array):
            raise BridgeRuntimeError(fault)
        self._note_write(target, differentiated=True)
        self._record_fault(fault, target)

    def has_gradient(self, array: object) -> bool:
        """Whether this is an array whose memory has a gradient.

        A view that was made before its base had a gradient gets its part of that gradient here.
        """
        if not isinstance(array := memory.storage_of(array), wp.array):
            return False
        base = array._ref
        if array.grad is None and self.has_gradient(base) and memory.is_floating(array):
            offset = (array.ptr or 0) - (base.ptr or 0)
            array.grad = memory.alias(array, (base.grad.ptr or 0) + offset, base.grad)
        return array.grad is not None

    def _record_fault(self, fault: str, *targets: wp.array) -> None:
        self._entries.append(_TapeEntry(None, [], list(map(memory.root_of, targets)), fault=fault))

    def _note_read(self, array: wp.array) -> bool:
        """Record the faults of reading this array, and return whether it has a gradient."""
        root = memory.root_of(array)
        if self._shared_with(root):
            self._record_fault(_SHARED_MEMORY, root)
        writer = None if root in self._computed else _writers.get(root)
        if writer is not None and writer.awaits_backward:
            self._record_fault(_FROM_AN_EARLIER_CALL, root)
        return self.has_gradient(array)

    def _note_write(self, array: wp.array, *, differentiated: bool) -> None:
        self._computed.add(root := memory.root_of(array))
        if shared := self._shared_with(root):
            self._record_fault(_SHARED_MEMORY, *shared)
        if differentiated and root.grad is None and memory.is_floating(array):
            root.requires_grad = True
        if self.has_gradient(array):
            self._written[array] = None
            self._tracked.add(root)
            _writers[root] = self._status

    def _shared_with(self, root: wp.array) -> list[wp.array]:
        """The tracked roots whose memory this root uses, without being a view of them."""
        if root.grad is not None or not memory.is_made_from_address(root):
            return []
        return [each for each in self._tracked if memory.starts_in(root, each)]

    # Backward

    def pull(self, outputs: Sequence[wp.array], cotangents: Sequence[wp.array]) -> list[wp.array]:
        """The leaves' gradients, in memory that the next `pull` of this tape reuses."""
        seeds = [(y, x) for y, x in zip(outputs, cotangents, strict=True) if x is not None]
        entries = self._leading_to({memory.root_of(output) for output, _ in seeds})
        self._status.awaits_backward = False
        with recording_on(None):
            _check(entries)
            for array in self._written:
                array.grad.zero_()
            for output, cotangent in seeds:
                root, has_gradient = memory.root_of(output), self.has_gradient(output)
                if root not in self._computed and (root in self._exported or not has_gradient):
                    raise BridgeRuntimeError(_NOT_COMPUTED)
                if has_gradient:
                    memory.accumulate(output.grad, cotangent)
            plain = wp.Tape()
            plain.launches = [each.recorded for each in entries]
            plain.backward()
        return list(map(memory.gradient_of, self.leaves))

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


def _arrays_of(kernel: wp.Kernel, values: list[Array]) -> tuple[dict[str, Array], bool]:
    """A launch's arrays by name, and whether it also takes the id of an object, such as a mesh."""
    arrays, has_ids = {}, False
    for name, declared, value in access.flattened(kernel.adj.args, values):
        has_ids = has_ids or getattr(declared, "dtype", declared) is wp.uint64
        if isinstance(memory.storage_of(value), wp.array):
            arrays[name] = value
    return arrays, has_ids


def _snapshot(value: Array) -> Array:
    """An argument as it is now. The caller may go on to reuse a struct or a vector."""
    if not access.is_struct(value):
        return type(value).from_buffer_copy(value) if hasattr(value, "_wp_scalar_type_") else value
    copy = value._cls()
    for name in value._cls.vars:
        setattr(copy, name, _snapshot(getattr(value, name)))
    return copy


def _in_place_fault(
    kernel: wp.Kernel, read: dict[str, wp.array], written: dict[str, wp.array], unsure: set[str]
) -> str | None:
    """The fault of a kernel that writes what it reads. Two `unsure` arrays are no evidence."""
    for target, new in written.items():
        for source, old in read.items():
            if not (target in unsure and source in unsure) and memory.overlap(new, old):
                return (
                    f"The kernel {kernel.key} reads {source} and writes {target}, which are the "
                    f"same memory, so the values that its gradient needs are gone. {_NEW_ARRAYS}"
                )
    return None


def _check(entries: Sequence[_TapeEntry]) -> None:
    """Raise unless every launch can be differentiated, on the values that it has read."""
    arrays = dict.fromkeys(array for entry in entries for _, array, _ in entry.checksums)
    now = {array: memory.Checksum(array) for array in arrays}
    for entry in entries:
        if entry.fault is not None:
            raise BridgeRuntimeError(entry.fault)
        for name, array, then in entry.checksums:
            if then.value != now[array].value:
                raise BridgeRuntimeError(
                    f"The array that the kernel {entry.kernel_name} read as {name} has been "
                    f"overwritten since, so its gradient would be wrong. {_NEW_ARRAYS}"
                )
