"""The tape on which a Warp guest runs: it gives the right gradient, or raises.

Warp's own tape loses the gradient of an array without `requires_grad`, and differentiates each
launch at whatever values its arrays have by then. This one gives a gradient to every array that
needs one, and keeps a checksum of what each launch has read. It also leaves out the launches that
lead to no used output, whose zero cotangents could meet an infinite slope.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import warp as wp
from warp._src import context  # Warp has no public way to find the active tape, or to pause it

from gradbridge.adapters._contract.errors import BridgeRuntimeError
from gradbridge.adapters._warp import access, memory

_lock = threading.RLock()  # Warp has one active tape for all threads
# For each root array, the tape that last wrote it with a gradient.
_writers: "weakref.WeakKeyDictionary[wp.array, weakref.ref[GuestTape]]" = (
    weakref.WeakKeyDictionary()
)
_NO_ADJOINT = ("array_sum", "array_inner", "array_scan", "radix_sort_pairs", "segmented_sort_pairs")
_NEW_ARRAYS = "Give each step new arrays to write, or its own rows of one array, as in x[t + 1]."
_FROM_AN_EARLIER_CALL = (
    "The Warp function reads an array that an earlier call has computed from its arguments, which "
    "would not get this part of their gradient. Return that array, and pass it in again."
)


def active() -> wp.Tape | None:
    """The tape that records this thread's launches."""
    tape = context.runtime.tape
    return None if isinstance(tape, GuestTape) and not tape.is_on_this_thread() else tape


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


class _TapeEntry(NamedTuple):
    """A launch or a function on the tape. Its arrays are named by their roots."""

    recorded: Any  # as `wp.Tape.launches` has it
    sources: Sequence[wp.array] | None  # None if it may reach any array, as through a mesh's id
    targets: Sequence[wp.array] | None
    read: Sequence[tuple[str, wp.array, memory.Checksum]] = ()
    fault: str | None = None  # why it cannot be differentiated


class GuestTape(wp.Tape):
    """One run of a guest, on `leaves`: aliases of the primals, with gradients of their own."""

    def __init__(self, primals: Sequence[wp.array]) -> None:
        super().__init__()
        _enable_overrides()
        self._thread = threading.get_ident()
        self._entries: list[_TapeEntry] = []
        self._written: dict[wp.array, None] = {}  # whose gradients each backward starts from zero
        self._computed: set[wp.array] = set()  # the roots whose origin the tape has seen
        self._awaits_backward = False
        self._watched: list[wp.array] = []
        self.leaves = [memory.alias(memory.compact(each)) for each in primals]
        self.unused_leaves = set(self.leaves)  # those that nobody has been given yet
        for leaf in self.leaves:
            self._note_write(leaf, differentiated=True)

    def is_on_this_thread(self) -> bool:
        return self._thread == threading.get_ident()

    def run(self, fn: Callable[..., list[wp.array]]) -> list[wp.array]:
        try:
            with recording_on(self):
                return fn(*self.leaves)
        finally:
            self._awaits_backward = True
            while self._watched:
                self._watched.pop().__class__ = wp.array

    # Recording

    def record_launch(
        self,
        kernel: wp.Kernel,
        dim: Any,
        max_blocks: int,
        inputs: Any,
        outputs: Any,
        *rest: Any,
        **options: Any,
    ) -> None:
        if not self.is_on_this_thread():
            return
        values = [*inputs, *outputs]
        arrays, has_ids = _arrays_of(kernel, values)
        reads, writes, unsure = access.access_of(
            kernel, tuple((name, ndim) for name, (_, ndim) in arrays.items())
        )
        read = {name: x for name, (x, _) in arrays.items() if name in reads or name in unsure}
        written = {name: x for name, (x, _) in arrays.items() if name in writes or name in unsure}
        has_adjoint = kernel.options.get(
            "enable_backward", kernel.module.options["enable_backward"]
        )
        carries = any(list(map(self._note_read, read.values()))) or has_ids
        for array in written.values():
            self._note_write(array, differentiated=carries and has_adjoint is not False)
        super().record_launch(
            kernel, dim, max_blocks, list(map(_frozen, values)), [], *rest, **options
        )
        checked, fault = [], None
        if carries and has_adjoint is not False:
            checked = [(name, x, memory.Checksum(x)) for name, x in read.items()]
            fault = _in_place(kernel, read, written, unsure - reads - writes)
        sources = None if has_ids else list(map(memory.root_of, read.values()))
        targets = list(map(memory.root_of, written.values()))
        self._entries.append(_TapeEntry(self.launches.pop(), sources, targets, checked, fault))

    def record_func(self, backward: Callable[[], None], arrays: Sequence[wp.array]) -> None:
        if self.is_on_this_thread():
            for array in arrays:
                self._note_write(array, differentiated=True)
            self._entries.append(_TapeEntry(backward, None, None))

    def record_copy(self, backward: Callable[[], None], copy: wp.array, source: wp.array) -> None:
        carries = self._note_read(source)
        self._note_write(copy, differentiated=carries)
        if carries:
            roots = [memory.root_of(source)], [memory.root_of(copy)]
            self._entries.append(_TapeEntry(backward, *roots))

    def copy(self, dest: wp.array, src: wp.array, *args: Any, **options: Any) -> None:
        """`wp.copy`, which by itself is recorded only between two arrays that have gradients."""
        if not (isinstance(dest, wp.array) and isinstance(src, wp.array)):  # an indexed array
            self.refuse("A copy to or from an indexed array", dest)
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
        if self._has_gradient(array):
            self._entries.append(_TapeEntry(array.grad.zero_, [], [memory.root_of(array)]))

    def refuse(self, what: str, target: object) -> None:
        """Note that something without an adjoint has computed `target` from a tracked array."""
        fault = (
            f"{what} has no adjoint in Warp, so the gradient would be lost there. Compute that in "
            "a kernel, or outside the wrapped function."
        )
        if not isinstance(target := getattr(target, "data", target), wp.array):
            raise BridgeRuntimeError(fault)
        self._note_write(target, differentiated=True)
        self._entries.append(_TapeEntry(None, [], [memory.root_of(target)], fault=fault))

    def _note_read(self, array: wp.array) -> bool:
        """Whether the array has a gradient."""
        root = memory.root_of(array)
        writer = None if root in self._computed or root not in _writers else _writers[root]()
        if writer is not None and writer._awaits_backward:
            self._entries.append(_TapeEntry(None, [], [root], fault=_FROM_AN_EARLIER_CALL))
        return self._has_gradient(array)

    def _note_write(self, array: wp.array, *, differentiated: bool) -> None:
        self._computed.add(root := memory.root_of(array))
        if differentiated and root.grad is None and memory.is_floating(array):
            root.requires_grad = True
        if self._has_gradient(array):
            self._written[array] = None
            _writers[root] = weakref.ref(self)
            self.watch(array)

    def _has_gradient(self, array: wp.array) -> bool:
        """Whether the array's memory has one. A view that is older than that gets its part."""
        is_bare_view = array.grad is None and isinstance(base := array._ref, wp.array)
        if is_bare_view and self._has_gradient(base) and memory.is_floating(array):
            offset = (array.ptr or 0) - (base.ptr or 0)
            array.grad = memory.alias(array, (base.grad.ptr or 0) + offset, base.grad)
        return array.grad is not None

    def watch(self, array: object) -> None:
        """Until the run ends, hear of the copies and fills of an array, and of its bases."""
        while isinstance(array, wp.array):
            if type(array) is wp.array:
                array.__class__ = _FollowedArray
                self._watched.append(array)
            array = array._ref

    # Backward

    def pull(self, outputs: Sequence[wp.array], cotangents: Sequence[wp.array]) -> list[wp.array]:
        """The leaves' gradients, in memory that the next call reuses."""
        seeds = [(y, x) for y, x in zip(outputs, cotangents, strict=True) if x is not None]
        entries = self._leading_to({memory.root_of(output) for output, _ in seeds})
        self._awaits_backward = False
        with recording_on(None):
            _check(entries)
            for array in self._written:
                array.grad.zero_()
            for output, cotangent in seeds:
                if self._has_gradient(output):
                    memory.accumulate(output.grad, cotangent)
                elif memory.root_of(output) not in self._computed:
                    raise BridgeRuntimeError(
                        "The Warp function returned an array that no recorded launch or copy has "
                        "written, as one that is computed through numpy() is, so its gradient "
                        "would be lost. Compute it in a kernel, or give a constant requires_grad."
                    )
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


class _FollowedArray(wp.array):
    """The class of an array while a `GuestTape` follows it, for what Warp tells no tape."""

    @classmethod
    def __warp_function__(
        cls, function: Callable[..., Any], types: object, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        name = function.__name__
        if (name == "copy" or name in _NO_ADJOINT) and isinstance(tape := active(), GuestTape):
            if name == "copy":
                return tape.copy(*args, **kwargs)
            position = 2 if name == "array_inner" else 1
            out = args[position] if args[position:] else kwargs.get("out", kwargs.get("out_array"))
            if name.endswith("sort_pairs") or out is not None:
                tape.refuse(f"wp.utils.{name}", out if "array" in name else None)
            else:  # a number, or a new array
                result = function(*args, **kwargs)
                if isinstance(result, wp.array):
                    tape.refuse(f"wp.utils.{name}", result)
                return result
        return NotImplemented


def _filling(method: Callable[..., None]) -> Callable[..., None]:
    def fill(array: wp.array, *args: Any, **options: Any) -> None:
        method(array, *args, **options)
        if isinstance(tape := active(), GuestTape):
            tape.record_fill(array)

    return fill


def _viewing(method: Callable[..., wp.array]) -> Callable[..., wp.array]:
    def view(array: wp.array, *args: Any, **options: Any) -> wp.array:
        result = method(array, *args, **options)
        if isinstance(tape := active(), GuestTape):
            tape.watch(result)
        return result

    return view


for _name in ("zero_", "fill_"):
    setattr(_FollowedArray, _name, _filling(getattr(wp.array, _name)))
for _name in ("__getitem__", "flatten", "reshape", "transpose", "view"):
    setattr(_FollowedArray, _name, _viewing(getattr(wp.array, _name)))


@functools.cache
def _enable_overrides() -> None:
    """Warp calls `__warp_function__` only if this option is on, and switching it is slow."""
    wp.config.enable_array_function_overrides = True


def _arrays_of(
    kernel: wp.Kernel, values: list[Any]
) -> tuple[dict[str, tuple[wp.array, int]], bool]:
    """A launch's arrays by name, each with its axes, and whether it also takes an object's id."""
    arrays, has_ids = {}, False
    for name, declared, value in access.flattened(kernel.adj.args, values):
        has_ids = has_ids or getattr(declared, "dtype", declared) is wp.uint64
        array = value.data if isinstance(value, wp.indexedarray) else value
        if isinstance(array, wp.array):
            arrays[name] = array, value.ndim
    return arrays, has_ids


def _frozen(value: Any) -> Any:
    """An argument as it is now. The caller may go on to reuse a struct or a vector."""
    if not access.is_struct(value):
        return type(value).from_buffer_copy(value) if hasattr(value, "_wp_scalar_type_") else value
    copy = value._cls()
    for name in value._cls.vars:
        setattr(copy, name, _frozen(getattr(value, name)))
    return copy


def _in_place(
    kernel: wp.Kernel, read: dict[str, wp.array], written: dict[str, wp.array], vague: set[str]
) -> str | None:
    """The complaint about a kernel that writes what it reads. A `vague` array may do either."""
    for target, new in written.items():
        for source, old in read.items():
            if not (target in vague and source in vague) and memory.overlap(new, old):
                return (
                    f"The kernel {kernel.key} reads {source} and writes {target}, which are the "
                    f"same memory, so the values that its gradient needs are gone. {_NEW_ARRAYS}"
                )
    return None


def _check(entries: Sequence[_TapeEntry]) -> None:
    """Raise unless every launch can be differentiated, on the values that it has read."""
    arrays = dict.fromkeys(array for entry in entries for _, array, _ in entry.read)
    now = {array: memory.Checksum(array) for array in arrays}
    for entry in entries:
        if entry.fault is not None:
            raise BridgeRuntimeError(entry.fault)
        for name, array, then in entry.read:
            if then.value != now[array].value:
                raise BridgeRuntimeError(
                    f"The array that the kernel {entry.recorded[0].key} read as {name} has been "
                    f"overwritten since, so its gradient would be wrong. {_NEW_ARRAYS}"
                )
