"""What can be checked of the real libraries' CUDA calls without a GPU."""

import ast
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
USERS += ["examples/cupy_kernel.py", "benchmarks/gpu.py"]
USERS += [f"tests/gpu/{x}.py" for x in ("gpu_places", "test_gpu_races", "test_gpu_routes")]
MEMBERS = {
    "ndarray": "astype base copy data device flags get itemsize nbytes strides __dlpack_device__",
    "cuda.Stream": "record synchronize use wait_event __enter__",
    "cuda.Stream.null": "ptr",
    "cuda.Event": "synchronize",
    "cuda.Device": "id use __enter__",
    "cuda.MemoryPointer": "mem ptr",
    "cuda.BaseMemory": "ptr size",
    "cuda.MemoryPool": "malloc",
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


@pytest.fixture
def torch_cuda(monkeypatch):
    """torch.cuda with calls that are only written down. Its `current` stream can be set."""
    state = types.SimpleNamespace(calls=[], current=0)

    def stream(handle, index):
        def wait_stream(other):
            state.calls.append(("wait", index, handle, other.cuda_stream))

        return types.SimpleNamespace(cuda_stream=handle, wait_stream=wait_stream)

    @contextlib.contextmanager
    def block(*call):
        state.calls.append(call)
        yield
        state.calls.append(("leave", call[0]))

    replacements = {
        "current_stream": lambda index: stream(state.current, index),
        "default_stream": lambda index: stream(0, index),
        "get_stream_from_external": stream,
        "device": lambda index: block("device", index),
        "stream": lambda stream: block("stream", stream.cuda_stream),
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(_cuda, "_scopes", type(_cuda._scopes)())
    return state


@pytest.mark.parametrize(("current", "passed"), [(0, 1), (2, 1), (0xBEE0, 0xBEE0)])
def test_torch_asks_a_producer_on_its_gpu_for_a_stream_that_dlpack_allows(
    torch_cuda, current, passed
):
    class Recording:
        def __dlpack__(self, **options):
            torch_cuda.calls.append(("export", options["stream"], options.keys() - {"max_version"}))
            return np.arange(3.0).__dlpack__()

    torch_cuda.current = current
    view = handover.share(Recording(), None, registry.named("torch"), 3, lease=False)
    assert view.tolist() == [0, 1, 2]
    assert torch_cuda.calls == [("device", 3), ("export", passed, {"stream"}), ("leave", "device")]


def test_torch_joins_a_foreign_stream_and_rejoins_its_own_even_after_an_error(torch_cuda):
    scope = cuda.TorchStreams().scope(3, _cuda.Stream(0xBEE0))
    with pytest.raises(KeyError), scope():
        raise KeyError
    waits = [call for call in torch_cuda.calls if call[0] != "leave"]
    assert waits == [
        ("device", 3),
        ("wait", 3, 0xBEE0, 0),
        ("stream", 0xBEE0),
        ("wait", 3, 0, 0xBEE0),
    ]


def test_torch_waits_for_nothing_on_its_own_stream(torch_cuda):
    streams = cuda.TorchStreams()
    with streams.scope(3, streams.current(3))():
        assert torch_cuda.calls == [("device", 3)]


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
