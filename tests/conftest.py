import contextlib
import functools
import gc
import os
import sys

# Two CPU devices make JAX's device moves real. These must be set before the libraries load.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """The default tests mean the CPU, also on a machine where JAX would choose a GPU."""
    if "not gpu" in config.option.markexpr:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    if "not tensorflow" in config.option.markexpr:
        sys.modules["tensorflow"] = None  # as if it were not installed: it takes long to load
    if "not simulators" in config.option.markexpr or config.option.markexpr == "tensorflow":
        sys.modules.update(warp=None, drjit=None)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    """No GPU test uses MLX, which machines with CUDA often lack. The default tests do need it."""
    report = yield
    for_gpu = "not gpu" not in collector.config.option.markexpr
    if for_gpu and report.failed and "No module named 'mlx" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, "Skipped: needs MLX")
    return report


@pytest.fixture
def quick_compiles(monkeypatch):
    """Make XLA compile several times sooner, for tests that run many tiny programs once each.

    Only `jit` takes compiler options, so they are added below it, where eager ops get them too.
    """
    from jax._src import compiler

    def with_quick_options(*args, env_options_overrides=None, **kwargs):
        overrides = options | dict(env_options_overrides or {})
        return original(*args, env_options_overrides=overrides, **kwargs)

    options, original = quick_compiler_options(), compiler.get_compile_options
    monkeypatch.setattr(compiler, "get_compile_options", with_quick_options)


@functools.cache
def quick_compiler_options():
    import jax

    options = {"xla_backend_optimization_level": 0}
    for option in (
        {"xla_cpu_use_fusion_emitters": False},
        {"xla_cpu_parallel_codegen_split_count": 1},
    ):
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # not every XLA has these
            jax.jit(lambda x: -x, compiler_options=option)(1.0)
            options |= option
    return options


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """With every library loaded, a full collection takes a second. Let it skip what is old."""
    gc.collect()
    gc.freeze()
