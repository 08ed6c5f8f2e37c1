"""Libraries share one GPU under their default settings, so each test has a process of its own."""

import os
import types

import jax
import jax.numpy as jnp
import pytest
import torch
from libraries import run_python

import gradbridge as gb
from gradbridge.adapters._contract import registry
from gradbridge.adapters._jax import pool

SETTINGS = ("XLA_PYTHON_CLIENT", "XLA_CLIENT", "TF_FORCE", "JAX_PLATFORMS")


def run_with_defaults(code, **chosen):
    plain = {name: value for name, value in os.environ.items() if not name.startswith(SETTINGS)}
    return run_python(code, env=plain | chosen)


# A platform that JAX tries to start, and that prints the options which CUDA's would be given.
STARTS = """
    import os, jax, jax.extend, numpy as np, gradbridge as gb
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    def start():
        print(generate_pjrt_gpu_plugin_options().get("preallocate", "default"))
        raise RuntimeError("no such platform")

    jax.extend.backend.register_backend_factory("probe", start, priority=-1, fail_quietly=True)
    x = np.ones(4, "float32")
    {first_use}
    print(os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE"))
"""


@pytest.mark.parametrize(
    ("first_use", "chosen", "expected"),
    [
        ("gb.wrap(jax.numpy.tanh, 'jax')(x)", {}, "False None"),
        ("gb.wrap(jax.jit(jax.numpy.sin), 'jax')(x)", {}, "False None"),
        ("gb.convert(x, 'jax')", {"XLA_CLIENT_MEM_FRACTION": "0.5"}, "default None"),
        ("gb.amp.autocast()(jax.numpy.ones)(4); gb.convert(x, 'jax')", {}, "default None"),
    ],
)
def test_jax_allocates_on_demand_if_we_start_it_and_nobody_chose(first_use, chosen, expected):
    printed = run_with_defaults(STARTS.format(first_use=first_use), **chosen)
    assert printed.split() == expected.split()


@pytest.mark.tensorflow
@pytest.mark.parametrize(("chosen", "expected"), [(None, True), (False, False)])
def test_so_does_tensorflow(chosen, expected):
    printed = run_with_defaults(f"""
        import numpy as np, tensorflow as tf, gradbridge as gb
        from unittest import mock
        growth, config = {{"GPU": {chosen}}}, tf.config.experimental
        with (
            mock.patch.object(tf.config, "list_physical_devices", lambda kind: [kind]),
            mock.patch.object(tf.config, "get_logical_device_configuration", lambda _: None),
            mock.patch.object(config, "get_memory_growth", growth.get),
            mock.patch.object(config, "set_memory_growth", growth.__setitem__),
        ):
            gb.convert(np.ones(1), "tensorflow")
        print(growth["GPU"], gb.adapters._contract.registry.named("tensorflow").pools())
    """)
    assert printed.split() == [str(expected), "[]"]


@pytest.fixture
def jax_came_first(monkeypatch):
    """JAX's account of a GPU of which it has taken 60 GiB. No GPU stands behind it."""
    stats = {"pool_bytes": 60 << 30, "bytes_in_use": 1 << 30}
    gpu = types.SimpleNamespace(platform="gpu", local_hardware_id=0, memory_stats=lambda: stats)
    registry.named("jax").devices()
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")
    monkeypatch.setattr(pool, "jax", types.SimpleNamespace(local_devices=lambda: [gpu]))


class FullInBackward(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("CUDA out of memory.")


def full_in_forward(x):
    if x.sum() == 4:  # not in a trial run
        raise torch.OutOfMemoryError("CUDA out of memory.")
    return x


@pytest.mark.parametrize("guest", [full_in_forward, FullInBackward.apply])
@pytest.mark.parametrize("staged", [False, True])
def test_a_guest_that_runs_out_of_memory_says_who_holds_it(jax_came_first, guest, staged):
    step = gb.wrap(guest, "torch", out_shapes=lambda x: x)
    slope = jax.grad(lambda x: step(x).sum())
    with pytest.raises(Exception if staged else torch.OutOfMemoryError) as caught:
        (jax.jit(slope) if staged else slope)(jnp.ones(4)).block_until_ready()
    told = "jax on cuda:0: 60.00 GiB, with 1.00 GiB in use. Set XLA_PYTHON_CLIENT_PREALLOCATE=false"
    assert "CUDA out of memory." in str(caught.value) and told in str(caught.value)


@pytest.mark.gpu
def test_a_small_jax_function_leaves_the_gpu_to_torch():
    run_with_defaults("""
        import jax.numpy as jnp, torch, gradbridge as gb
        gb.wrap(jnp.tanh, "jax")(torch.ones(4, device="cuda"))
        torch.empty(torch.cuda.mem_get_info()[1] // 2, dtype=torch.uint8, device="cuda")
    """)


@pytest.mark.gpu
def test_a_torch_guest_names_the_remedy_when_jax_has_taken_the_gpu():
    printed = run_with_defaults("""
        import jax, torch, gradbridge as gb
        x, half = jax.numpy.ones(4), torch.cuda.mem_get_info()[1] // 2
        def greedy(x):
            return x * torch.ones(half, dtype=torch.uint8, device=x.device)[0]
        try:
            jax.jit(gb.wrap(greedy, "torch", out_shapes=lambda x: x))(x).block_until_ready()
        except Exception as error:
            print(error)
    """)
    assert "jax on cuda:0" in printed and "XLA_PYTHON_CLIENT_PREALLOCATE=false" in printed


@pytest.mark.gpu
def test_the_self_check_shows_each_pool():
    printed = run_with_defaults("import runpy; runpy.run_module('gradbridge', run_name='__main__')")
    pools = printed.partition("Pools of GPU memory:")[2]
    assert all(f"{library} on cuda:0: " in pools for library in ("torch", "cupy", "jax"))
