"""What a wrapped call does on a GPU, and in a CUDA graph, by the model of streams."""

import contextlib
from unittest import mock

import jax
import numpy as np
import pytest
import torch
from simulated_cuda import like_torch, on_side_stream
from test_simulated_streams import VALUES, assert_close, elsewhere, events, pending, simulation

import gradbridge as gb
from gradbridge._wrap import dispatch
from gradbridge.adapters._arrays import cuda as streams
from gradbridge.adapters._arrays import handover
from gradbridge.adapters._calls.calls import Call, WrappedFunction
from gradbridge.adapters._calls.eager import EagerCall
from gradbridge.adapters._calls.routes import transit_for
from gradbridge.adapters._calls.skeletons import BARE
from gradbridge.adapters._calls.steps import VALUE
from gradbridge.adapters._contract import registry
from gradbridge.adapters._torch.cuda import TorchStreams
from gradbridge.autodiff._interop import kernels

SQUARE = gb.primitive(lambda x: x * x, lambda grad, out, x: x.data * grad.data * 2, reads="inputs")


@pytest.fixture
def cuda(monkeypatch):
    with simulation() as simulated:
        monkeypatch.setattr(streams, "CAPTURERS", [like_torch(simulated.one).streams])
        yield simulated


@contextlib.contextmanager
def capture(cuda):
    with on_side_stream(cuda.one):
        x = pending(cuda.one)
        cuda.log.clear()
        cuda.one.capturing = True
        try:
            yield x
        finally:
            cuda.one.capturing = False


def kernel_step(cuda, fn, x, guest="two"):
    """The calls that torch's host makes for a primitive: its result, and its pullback."""
    library = cuda.named[guest]
    kernel = kernels.as_kernel(dispatch.guest_of(library), WrappedFunction(fn, library))
    eager = EagerCall(kernel, Call(kernel.function, cuda.one, BARE, ["float32"]))
    (y,) = eager.run(VALUE, [x], [0])
    return y, lambda grad, x=x: eager.run(VALUE.derived(False, 1, [0], [0]), [x, grad])[0]


@pytest.mark.parametrize("index", [0, 1])
def test_a_kernel_on_one_stream_needs_no_copy_and_no_event(cuda, index):
    x = pending(cuda.one, f"cuda:{index}")
    cuda.log.clear()
    y, pullback = kernel_step(cuda, SQUARE, x)
    gradient = elsewhere(lambda: pullback(x))
    assert events(cuda, "kernel") == [("kernel", "two", "lent memory")] * 3
    assert not events(cuda, "stream waits", "host waits")
    assert [event[1] for event in events(cuda, "export")] == ["one"] * 2  # x, and then the gradient
    assert_close(y, VALUES**2)
    assert_close(gradient, 2 * VALUES**2)


def test_a_kernel_on_a_side_stream_is_ordered_and_its_own_buffer_is_copied(cuda):
    buffer = pending(cuda.two)

    def forward(x):
        buffer[...] = x * x
        return buffer

    fn = gb.primitive(forward, lambda grad, out, x: grad)
    with on_side_stream(cuda.one):
        x = pending(cuda.one)
        (first, pullback), (second, _) = kernel_step(cuda, fn, x), kernel_step(cuda, fn, x * 2)
        assert_close(first, VALUES**2)
        assert_close(second, 4 * VALUES**2)
        assert pullback(x).block is not x.block
        del x, first, second, pullback, _


def test_a_kernel_that_changes_its_stream_is_waited_for(cuda):
    def forward(x):
        side = cuda.two.cuda.Stream()
        side.wait_event(cuda.two.cuda.get_current_stream().record())
        side.use()
        return x * x

    x = pending(cuda.one)
    y, _ = elsewhere(lambda: kernel_step(cuda, gb.primitive(forward, lambda g, out, x: g), x))
    assert_close(y, VALUES**2)
    assert events(cuda, "stream waits")


def test_backward_reads_an_input_where_the_host_has_it_then(cuda):
    """As when its storage is freed after forward, and filled again for backward."""
    _, pullback = kernel_step(cuda, SQUARE, x := pending(cuda.one))
    assert_close(pullback(x, x * 3), 6 * VALUES**2)


def test_a_loan_to_a_hidden_stream_needs_no_lease_once_a_result_is_back(cuda, monkeypatch):
    ended, end = [], handover._end_lease
    monkeypatch.setattr(handover, "_end_lease", lambda *x: ended.append(x[1]) or end(*x))
    monkeypatch.setattr(cuda.hidden, "owns_memory", lambda array: True)
    with on_side_stream(cuda.one):
        x = pending(cuda.one)
        cuda.log.clear()
        y, pullback = kernel_step(cuda, SQUARE, x, "hidden")
        gradient = pullback(y)
        assert events(cuda, "kernel") == [("kernel", "hidden", "own memory")] * 3
        x += 1
        del x, pullback
        assert_close(y, VALUES**2)
        assert_close(gradient, 2 * VALUES**3)
        del y, gradient
    assert ended == [cuda.one] * 2


def test_trace_hears_of_each_loan(cuda):
    x = pending(cuda.one)
    with gb.trace() as report:
        kernel_step(cuda, SQUARE, x)[1](x)
    assert len(report.crossings) == 4 and not any(each.reason for each in report.crossings)


def test_under_capture_a_kernel_waits_for_nothing_and_uses_the_graphs_memory(cuda):
    with on_side_stream(cuda.one):  # a live graph of another stream, as a warm-up leaves one
        earlier = gb.xp.sin(gb.tensor(pending(cuda.one), requires_grad=True))
    with capture(cuda) as x:
        kernel_step(cuda, SQUARE, x)[1](x)
    assert events(cuda, "kernel") == [("kernel", "two", "lent memory")] * 3
    assert not events(cuda, "stream waits", "host waits") and earlier.requires_grad


def test_under_capture_the_tape_does_the_same(cuda):
    with capture(cuda) as x:
        cuda.one.capturing = False
        x = gb.tensor(x, requires_grad=True)
        cuda.log.clear()
        cuda.one.capturing = True
        gb.xp.sum(gb.wrap(lambda x: gb.xp.sin(x) * x, "two")(x)).backward()
        cuda.one.capturing = False
        assert ("kernel", "two", "own memory") not in cuda.log
        assert not events(cuda, "stream waits", "host waits")
        assert_close(x.grad, np.cos(VALUES) * VALUES + np.sin(VALUES))


@pytest.mark.parametrize(
    "attempt",
    [
        pytest.param(lambda x: gb.wrap(gb.xp.sin, "hidden")(x), id="a guest on its own stream"),
        pytest.param(lambda x: gb.wrap(gb.xp.sin, "numpy")(x), id="a guest on the host"),
        pytest.param(lambda x: gb.wrap(gb.xp.add, "two")(x, VALUES), id="an upload"),
        pytest.param(lambda x: gb.AutodiffBridge("one", "two").into_target(x), id="a bridge"),
        pytest.param(lambda x: gb.convert(x, "one", copy=True), id="a finished copy"),
        pytest.param(lambda x: gb.convert(x, "one", device="cuda:1"), id="another GPU"),
    ],
)
def test_under_capture_anything_else_raises_before_it_waits(cuda, attempt):
    with capture(cuda) as x:
        with pytest.raises(gb.BridgeError, match="CUDA graph is being captured"):
            attempt(x)
        assert gb.convert(x, "one", dtype="float16").dtype == np.float16
        assert gb.convert(VALUES, "torch").shape == VALUES.shape
    assert not events(cuda, "stream waits", "host waits", "download", "upload")


def test_under_capture_a_fixed_program_on_its_own_stream_raises(cuda):
    with capture(cuda) as x, pytest.raises(gb.BridgeError, match="CUDA graph is being captured"):
        kernel_step(cuda, SQUARE, x, "hidden")
    assert not events(cuda, "stream waits", "export")


def test_jax_takes_and_gives_a_loan_as_its_own_dlpack_would():
    """On the CPU, which has no stream to offer."""
    adapter, tensor, device = registry.named("jax"), torch.tensor(VALUES), jax.devices()[0]
    with mock.patch.object(type(device), "get_stream_for_external_ready_events", lambda _: None):
        view = adapter.borrow(tensor, "cpu")
    expected = jax.dlpack.from_dlpack(tensor)
    assert (view.aval, view.sharding, view.committed) == (expected.aval, expected.sharding, True)
    assert view.unsafe_buffer_pointer() == tensor.data_ptr()
    result = jax.jit(lambda x: x * 2)(view)
    assert adapter.exportable(result, "cpu") is result
    offloaded = jax.device_put(result, result.sharding.with_memory_kind("pinned_host"))
    assert adapter.exportable(offloaded, "cpu") is adapter.exportable(result, "cpu:1") is None


def test_a_block_of_torchs_becomes_a_tensor_that_can_be_written():
    block = torch.tensor(VALUES).view(-1).view(torch.uint8)
    tensor = TorchStreams().array_in(block, "float32", VALUES.shape)
    assert tensor.tolist() == VALUES.tolist() and tensor.data_ptr() == block.data_ptr()
    assert tensor._base is None and tensor.is_contiguous()


def test_cupys_real_arrays_show_whether_their_memory_is_shared():
    """Their pointers are never followed, so this needs no GPU."""
    import cupy

    from gradbridge.adapters._cupy import CuPyAdapter, _Borrowed

    adapter, lender, memory = (
        CuPyAdapter(),
        registry.named("torch").streams,
        _Borrowed(512, 24, None, 0),
    )
    memory.lender, memory.block = lender, "the block"
    array = cupy.ndarray((6,), "float32", cupy.cuda.MemoryPointer(memory, 0))
    del memory
    assert adapter.owns_memory(array) and adapter.streams.block_of(array, lender) == "the block"
    for pointer in (lambda: array.data), (lambda: array.data + 4):
        other = cupy.ndarray((2,), "float32", pointer())
        assert not adapter.owns_memory(array) and adapter.streams.block_of(other, lender) is None
        del other
    assert adapter.owns_memory(array)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("host", "guest"), [("one", "hidden"), ("hidden", "one"), ("one", "numpy")], ids=str
)
def test_many_small_arrays_share_one_crossing_wherever_each_would_wait(cuda, host, guest, compiled):
    host, guest = registry.named(host), registry.named(guest)
    function = WrappedFunction(abs, guest, compiled=compiled)
    call = Call(function, host, BARE, ["float32"] * 10)
    with on_side_stream(cuda.one):
        arrays = [pending(host) * i for i in range(10)]
        cuda.log.clear()
        transit = transit_for(dispatch.guest_of(guest), call, "cuda:0")
        with transit.block:
            entered = transit.enter(arrays)
            results = transit.leave([*(each * 2 for each in entered), None])
        assert len(events(cuda, "stream waits", "host waits")) <= 4 and results.pop() is None
        assert all(map(guest.owns, entered)) and all(map(host.owns, results))
        for i, each in enumerate(results):
            assert_close(each, VALUES * i * 2)
        assert not transit.loan or transit.loan.views(arrays).arrays[3] is entered[3]
