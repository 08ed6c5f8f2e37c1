"""A model of CUDA's ordering rules, under stand-ins for CuPy. It finds races; it is no GPU.

Kernels run at once, in NumPy. Each stream has a vector clock, and an access to memory is a race if
no chain of waits orders it after the accesses that it conflicts with. Allocators are as hostile as
real ones may be: memory is rewritten, on the stream that made it, the moment that it is dropped.
The real CuPy adapter runs on top, once for each stand-in.
"""

import contextlib
import functools
import importlib.util
import itertools
import operator
import sys
import threading
import traceback
import types

import array_api_compat.numpy as numpy_xp
import numpy as np
import optree
import pytest

from gradbridge.adapters._arrays import host_memory

GPUS, LEGACY, HIDDEN = 2, 1, 7


class Machine(threading.local):
    """The current GPU is each thread's own. All else is shared."""

    device = 0

    def __init__(self, shared):
        self.shared = shared

    def clock(self, stream):
        return self.shared.clocks.setdefault(stream, {})

    @property
    def host(self):
        """What the host has waited for. The thread that ends leases must hide no race of others."""
        return self.clock("leases" if "leases" in threading.current_thread().name else "host")

    def snapshot(self, stream):
        merge(self.clock(stream), self.host)
        return dict(self.clock(stream))

    def launch(self, stream, reads=(), writes=()):
        with self.shared.lock:
            clock = self.clock(stream)
            clock[stream] = clock.get(stream, 0) + 1
            now = self.snapshot(stream)
            for block, writing in [*((x, False) for x in reads), *((x, True) for x in writes)]:
                for other, time in (block.used if writing else block.written).items():
                    if now.get(other, 0) < time:
                        where = "".join(
                            x for x in traceback.format_stack() if "site-packages" not in x
                        )
                        self.shared.races.append(f"{stream} overtakes {other}:\n{where}")
                block.used[stream] = now[stream]
                if writing:
                    block.written = {stream: now[stream]}

    def log(self, *event):
        self.shared.log.append(event)


def new_machine():
    return Machine(types.SimpleNamespace(clocks={}, races=[], log=[], lock=threading.RLock()))


def merge(clock, other):
    clock.update({key: max(time, clock.get(key, 0)) for key, time in list(other.items())})


class Block:
    def __init__(self, machine, stream, values, library):
        self.machine, self.stream, self.used, self.written = machine, stream, {}, {}
        self.ptr, self.size, self.library = host_memory.address(values), values.nbytes, library

    def __del__(self):
        done = self.machine.clock("leases")
        self.used = {key: time for key, time in self.used.items() if time > done.get(key, 0)}
        self.machine.launch(self.stream, writes=[self])


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


def runtime(machine, hidden):
    """The stand-in for `cupy.cuda`. A library with a `hidden` stream always runs on that one."""
    local, handles = threading.local(), itertools.count(0)

    class Device:
        def __init__(self, index=None):
            self.id = machine.device if index is None else index

        def __eq__(self, other):
            return isinstance(other, Device) and other.id == self.id

        def use(self):
            machine.device = self.id

        def __enter__(self):
            self.before, machine.device = machine.device, self.id

        def __exit__(self, *error):
            machine.device = self.before

    class Event:
        def __init__(self, block=False, disable_timing=False):
            self.device = machine.device

        def synchronize(self):
            machine.log("host waits")
            merge(machine.host, self.clock)

    class Stream:
        def __init__(self, ptr=None):
            self.ptr = id(handles) + next(handles) if ptr is None else ptr
            self.device_id = machine.device if self.ptr else None

        @classmethod
        def from_external(cls, foreign):
            return cls(foreign.__cuda_stream__()[1])

        @property
        def key(self):
            return machine.device if self.device_id is None else self.device_id, self.ptr or LEGACY

        def use(self):
            assert self.key[0] == machine.device, "the stream is another GPU's"
            state().current[machine.device] = self

        def __enter__(self):
            self.use()
            state().stacks[machine.device].append(self)
            return self

        def __exit__(self, *error):  # like CuPy's, it forgets what use() chose
            state().stacks[machine.device].pop()
            state().stacks[machine.device][-1].use()

        def record(self, event=None):
            event = event or Event()
            assert event.device == self.key[0], "the event is another GPU's"
            event.clock = machine.snapshot(self.key)
            return event

        def wait_event(self, event):
            machine.log("stream waits", self.key)
            merge(machine.clock(self.key), event.clock)

        def synchronize(self):
            self.record().synchronize()

    Stream.null = Stream(0)

    def state():
        if not hasattr(local, "current"):
            local.current, local.stacks = [Stream.null] * GPUS, [[Stream.null] for _ in range(GPUS)]
        return local

    def get_current_stream(index=None):
        index = machine.device if index is None else index
        if hidden:
            with Device(index):
                return Stream(HIDDEN)
        return state().current[index]

    class UnownedMemory:
        def __init__(self, ptr, size, owner, device_id):
            self.ptr, self.size = ptr, size

    def get_allocator():
        return getattr(local, "allocator", lambda nbytes: None)  # None is the library's own pool

    @contextlib.contextmanager
    def using_allocator(allocator):
        before, local.allocator = get_allocator(), allocator
        try:
            yield
        finally:
            local.allocator = before

    calls = types.SimpleNamespace(getDeviceCount=lambda: GPUS, getDevice=lambda: machine.device)
    names = {"Device": Device, "Event": Event, "Stream": Stream, "runtime": calls}
    names |= {"UnownedMemory": UnownedMemory, "MemoryPointer": MemoryPointer}
    names |= {"get_allocator": get_allocator, "using_allocator": using_allocator}
    return types.SimpleNamespace(**names, get_current_stream=get_current_stream)


def stand_in(name, machine, hidden):
    """A module that passes for `cupy`, and its array API namespace."""
    cuda = runtime(machine, hidden)

    def launch(function, *args, written=None, peer=False, **kwargs):
        leaves, tree = optree.tree_flatten((args, kwargs), none_is_leaf=True)
        arrays = [each for each in leaves if isinstance(each, ndarray)]
        args, kwargs = tree.unflatten(x.values if isinstance(x, ndarray) else x for x in leaves)
        device = kwargs.pop("device", None)
        if hidden:  # like JAX, it computes where the operands are
            device = device or (arrays[0].device if arrays and not peer else None)
        elif function is not numpy_xp.asarray:  # array-api-compat drops it for all others
            device = None
        arrays = [] if function.__name__.endswith("_like") else arrays  # they read only the shape
        with cuda.Device(device and device.id):
            stream = cuda.get_current_stream().key

            def wrapped(values):
                if not isinstance(values, np.ndarray | np.generic):
                    return values
                for array in arrays:
                    if values is array.values or np.may_share_memory(values, array.values):
                        return ndarray(
                            values, array.block, array if array.base is None else array.base
                        )
                assert peer or all(x.device.id == stream[0] for x in arrays), "on another GPU"
                values = host_memory.aligned_copy(np.asarray(values))
                block = Block(machine, stream, values, name)
                machine.launch(stream, [each.block for each in arrays], [block])
                array, pointer = ndarray(values, block), cuda.get_allocator()(values.nbytes)
                machine.log("kernel", name, "own memory" if pointer is None else "lent memory")
                if pointer is not None:
                    pointer.ptr = pointer.mem.ptr = block.ptr
                    array.data, pointer.mem.block.contents = pointer, (values, block)
                return array

            if written is not None:
                assert written.device.id == stream[0], "on another GPU"
                machine.launch(stream, [each.block for each in arrays], [written.block])
            return optree.tree_map(wrapped, function(*args, **kwargs))

    class ndarray:
        __array_ufunc__ = None

        def __init__(self, values, block, base=None):
            self.values, self.block, self.base = values, block, base
            self.device = cuda.Device(block.stream[0])
            self.data = types.SimpleNamespace(ptr=host_memory.address(values), mem=block)

        def __getattr__(self, name):
            if name.startswith("_"):
                raise AttributeError(name)
            if callable(getattr(self.values, name)):
                return functools.partial(launch, getattr(np.ndarray, name), self)
            return launch(getattr, self, name)

        def copy(self):
            return launch(np.copy, self, peer=True)

        def get(self, out=None, blocking=True):
            machine.log("download", self.nbytes)
            machine.launch(cuda.get_current_stream().key, [self.block])
            if blocking:
                cuda.get_current_stream().synchronize()
            out = np.empty(self.shape, self.dtype) if out is None else out
            out[...] = self.values
            return out

        def __bool__(self):
            return bool(self.get())

        def __dlpack_device__(self):
            return 2, self.device.id

        def __dlpack__(self, *, stream=-1):
            """As strict as torch's."""
            machine.log("export", name, machine.device, stream)
            assert self.device.id == machine.device and stream not in (0, 2)
            assert min(self.strides, default=0) >= 0
            if stream not in (-1, cuda.get_current_stream().key[1]):
                cuda.Stream(stream).wait_event(cuda.get_current_stream().record())
            return self if stream != -1 else types.SimpleNamespace(capsule=self)

    def method(function, reflected=False, in_place=False):
        def call(*args):
            if not all(isinstance(x, ndarray | int | float | complex) for x in args):
                return NotImplemented
            return launch(
                function, *args[:: -1 if reflected else 1], written=args[0] if in_place else None
            )

        return call

    for op in "add sub mul truediv floordiv mod pow matmul and or xor".split():  # noqa: SIM905
        setattr(ndarray, f"__{op}__", method(getattr(operator, f"__{op}__")))
        setattr(ndarray, f"__r{op}__", method(getattr(operator, f"__{op}__"), reflected=True))
        setattr(ndarray, f"__i{op}__", method(getattr(operator, f"i{op}"), in_place=True))
    for op in "neg abs invert lt le gt ge eq ne".split():  # noqa: SIM905
        setattr(ndarray, f"__{op}__", method(getattr(operator, op)))
    ndarray.__getitem__ = lambda self, key: launch(operator.getitem, self, key)
    ndarray.__setitem__ = lambda self, *args: launch(operator.setitem, self, *args, written=self)

    def asarray(host, blocking=False):
        machine.log("upload", host.nbytes)
        array = launch(np.array, host)
        if blocking:
            cuda.get_current_stream().synchronize()
        return array

    def from_dlpack(producer):
        """Like torch's, it leaves the current GPU alone. It passes on even a stream of 0."""
        if hasattr(producer, "capsule"):
            return ndarray(producer.capsule.values, producer.capsule.block)
        source = producer.__dlpack__(
            stream=cuda.get_current_stream(producer.__dlpack_device__()[1]).ptr
        )
        assert not hidden or source.flags.c_contiguous
        return ndarray(source.values, source.block)

    class Namespace:
        def __getattr__(self, name):
            found = getattr(numpy_xp, name)
            plain = isinstance(found, type) or not callable(found)
            return found if plain else functools.partial(launch, found)

    module = types.SimpleNamespace(cuda=cuda, ndarray=ndarray, asarray=asarray)
    module.from_dlpack = from_dlpack

    def add_at(array, *args):
        if array.dtype.char not in "iILefd":
            raise TypeError(f"cupy.add.at does not support {array.dtype}")
        launch(np.add.at, array, *args, written=array)

    module.add = types.SimpleNamespace(at=add_at)
    tricks = types.SimpleNamespace(
        as_strided=functools.partial(launch, np.lib.stride_tricks.as_strided)
    )
    module.lib = types.SimpleNamespace(stride_tricks=tricks)
    return module, Namespace()


def adapter(name, machine, *, like_jax=False):
    """The real CuPy adapter over a stand-in. One `like_jax` is immutable, and hides its stream."""
    cupy, xp = stand_in(name, machine, like_jax)

    def empty_pinned(shape, dtype):
        machine.log("pin")
        return np.empty(shape, dtype)

    spec = importlib.util.find_spec("gradbridge.adapters._cupy")
    module = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupyx", types.SimpleNamespace(empty_pinned=empty_pinned))
        spec.loader.exec_module(module)
    made = module.CuPyAdapter()
    module.importlib = types.SimpleNamespace(import_module=lambda name: xp)
    made.ndarray = cupy.ndarray
    made.name, made.cuda, made.kernel = name, cupy.cuda, lambda name: None
    if like_jax:
        made.streams, made.immutable, made.honours_read_only = None, True, True
        made.imports_strides = made.writes_in_place = made.has_views = False
        made.packs_transfers = False
    return made


def like_torch(library):
    """Let a library lend its allocator, and capture a CUDA graph while its `capturing` is set."""
    streams, library.capturing = library.streams, False
    streams.is_capturing = lambda: library.capturing
    streams.allocate = lambda index, nbytes: (0, types.SimpleNamespace())
    streams.array_in = lambda block, dtype, shape: library.ndarray(*block.contents)
    return library


@contextlib.contextmanager
def on_side_stream(library, index=0):
    """A new stream, current on its GPU, which is not made current itself."""
    with library.cuda.Device(index):
        before, stream = library.cuda.get_current_stream(), library.cuda.Stream()
        stream.use()
    try:
        yield stream
    finally:
        with library.cuda.Device(index):
            before.use()
