"""What can be checked of the real libraries' CUDA calls without a GPU."""

import ast
import collections
import contextlib
import functools
import importlib
import inspect
import operator
import os
import re
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import gradbridge as gb
from gradbridge.adapters._arrays import cuda as _cuda
from gradbridge.adapters._arrays import handover
from gradbridge.adapters._contract import registry
from gradbridge.adapters._torch import cuda
from gradbridge.autodiff._engine.declare import OPS

ROOT = Path(__file__).parents[2]
USERS = ["adapters/_cupy.py", "adapters/_torch/cuda.py", "adapters/_torch/ranks.py"]
USERS += ["examples/cupy_kernel.py", "benchmarks/gpu.py", "tests/gpu/run.py"]
USERS += [f"tests/gpu/{x}.py" for x in ("gpu_places", "test_gpu_races", "test_gpu_routes")]
MEMBERS = {
    "ndarray": "astype base copy data device flags get itemsize nbytes strides __dlpack_device__",
    "cuda.Stream": "record synchronize use wait_event __enter__",
    "cuda.Stream.null": "ptr",
    "cuda.Event": "synchronize",
    "cuda.Device": "id use __enter__",
    "cuda.MemoryPointer": "mem ptr",
    "cuda.BaseMemory": "ptr size",
    "cuda.MemoryPool": "malloc total_bytes used_bytes",
}


def find(dotted):
    package, *names = dotted.split(".")
    return functools.reduce(getattr, names, importlib.import_module(package))


def is_dotted(node):
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name) and node.id in ("cupy", "cupyx", "torch")


@pytest.mark.parametrize("path", USERS)
def test_each_name_and_keyword_exists_in_the_real_package(path):
    nodes = list(ast.walk(ast.parse((ROOT / path).read_text())))
    found = {node: find(ast.unparse(node)) for node in nodes if is_dotted(node)}
    assert found
    for call in nodes:
        if isinstance(call, ast.Call) and call.func in found and "cupy" in ast.unparse(call.func):
            function = found[call.func]
            spelled = f"{function.__doc__} {function.__init__.__doc__}"  # Cython has no signatures
            with contextlib.suppress(ValueError):
                spelled += str(inspect.signature(function))
            assert all(keyword.arg in spelled for keyword in call.keywords), ast.unparse(call)


def test_each_function_that_an_op_calls_exists_in_cupys_namespace():
    names = {op.name for op in OPS.values() if op._forward is None}
    for path in (ROOT / "autodiff/_ops").glob("*.py"):
        for function in ast.walk(ast.parse(path.read_text())):
            if isinstance(function, ast.FunctionDef) and ast.unparse(function.args)[:3] == "xp:":
                used = (ast.unparse(x) for x in ast.walk(function) if isinstance(x, ast.Attribute))
                names |= {name[3:] for name in used if re.fullmatch(r"xp(\.\w+)+", name)}
    assert len(names) > 50
    xp = importlib.import_module("array_api_compat.cupy")
    assert all(operator.attrgetter(name)(xp) is not None for name in names)


@pytest.mark.parametrize("owner", MEMBERS)
def test_each_member_of_a_cupy_object_exists(owner):
    assert set(MEMBERS[owner].split()) <= set(dir(find(f"cupy.{owner}")))


def test_the_adapter_reads_cupys_real_default_streams():
    streams = find("cupy.cuda.Stream")
    assert {_cuda.handle_of(each.ptr) for each in (streams.null, streams.ptds)} == {_cuda.LEGACY}


class TorchCuda:
    """Stands for torch.cuda. It knows only what each stream is sure to run after."""

    def __init__(self):
        self.gpu, self.handle, self.waits = 0, 0, 0
        self.after = collections.defaultdict(set)

    def work(self, name):
        """Queue work on the current stream, and return all that is sure to come before it."""
        before = set(self.after[self.gpu, self.handle])
        self.after[self.gpu, self.handle].add(name)
        return before

    def get_stream_from_external(self, handle, index):
        def wait_stream(other):
            self.waits += 1
            self.after[index, handle] |= self.after[index, other.cuda_stream]

        return types.SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream)

    def current_stream(self, index):
        return self.get_stream_from_external(self.handle, index)

    def default_stream(self, index):
        return self.get_stream_from_external(0, index)

    def device(self, index):
        return mock.patch.object(self, "gpu", index)

    def stream(self, stream):
        return mock.patch.object(self, "handle", stream.cuda_stream)


@pytest.fixture
def torch_cuda(monkeypatch):
    model = TorchCuda()
    for name in (
        "current_stream",
        "default_stream",
        "get_stream_from_external",
        "device",
        "stream",
    ):
        monkeypatch.setattr(torch.cuda, name, getattr(model, name))
    monkeypatch.setattr(_cuda, "_scopes", type(_cuda._scopes)())
    return model


@pytest.mark.parametrize(("current", "passed"), [(0, 1), (2, 1), (0xBEE0, 0xBEE0)])
def test_torch_asks_a_producer_on_its_gpu_for_a_stream_that_dlpack_allows(
    torch_cuda, current, passed
):
    class Producer:
        def __dlpack__(self, *, stream, max_version=None):
            assert (torch_cuda.gpu, stream) == (3, passed)
            return np.arange(3.0).__dlpack__()

    torch_cuda.handle = current
    view = handover.share(Producer(), None, registry.named("torch"), 3, lease=False)
    assert view.tolist() == [0, 1, 2] and torch_cuda.gpu == 0


def test_work_on_a_foreign_stream_keeps_its_place_in_the_order_even_after_an_error(torch_cuda):
    scope = cuda.TorchStreams().scope(3, _cuda.Stream(0xBEE0))
    with torch_cuda.device(3):
        torch_cuda.work("before")
    with pytest.raises(KeyError), scope():
        assert (torch_cuda.gpu, torch_cuda.handle) == (3, 0xBEE0)
        assert torch_cuda.work("inside") == {"before"}
        raise KeyError
    assert (torch_cuda.gpu, torch_cuda.handle) == (0, 0)
    with torch_cuda.device(3):
        assert torch_cuda.work("after") == {"before", "inside"}


def test_torch_waits_for_nothing_on_its_own_stream(torch_cuda):
    streams = cuda.TorchStreams()
    with streams.scope(3, streams.current(3))():
        assert (torch_cuda.gpu, torch_cuda.handle) == (3, 0)
    assert torch_cuda.waits == 0


@pytest.mark.parametrize("view", [np.s_[:], np.s_[1:], np.s_[:, :1], np.s_[::2], np.s_[0, :, None]])
def test_what_torch_calls_compact_arrives_in_jax_with_the_default_layout(view):
    adapter, whole = registry.named("torch"), torch.arange(48.0).reshape(3, 16)
    for tensor in (whole[view], whole[view].T):
        given = tensor if adapter.compact(tensor) else adapter.clone(tensor)
        assert adapter.compact(given)
        array = jax.dlpack.from_dlpack(given, copy=False)
        assert array.format.layout.major_to_minor == (0, 1)
        assert array.tolist() == tensor.tolist()


def test_a_jax_array_that_is_offloaded_to_pinned_memory_leaves():
    array = jnp.arange(3.0)
    offloaded = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    assert gb.convert(offloaded, "torch").tolist() == [0, 1, 2]


def test_the_gpu_command_fails_clearly_without_a_gpu():
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, ROOT / "tests/gpu/run.py"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 1
    assert "need a CUDA GPU" in result.stderr and "finds no CUDA GPU" in result.stderr
