import gc
import importlib.metadata
import os
import sys

# Two CPU devices make JAX's device moves real. These must be set before the libraries load.
os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

# The libraries make millions of lasting objects, which frequent collections would visit in vain.
gc.set_threshold(50_000)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests run thousands of tiny programs once each, and these options make XLA generate their
# machine code several times sooner. Each has its quick value, and then XLA's default.
CODE_GENERATION = {
    "xla_backend_optimization_level": (0, 3),
    "xla_cpu_parallel_codegen_split_count": (1, 32),
}
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts at an unknown flag
    CODE_GENERATION["xla_cpu_use_fusion_emitters"] = (False, True)
QUICK_FLAGS = "".join(f" --{name}={quick}".lower() for name, (quick, _) in CODE_GENERATION.items())


def pytest_configure(config):
    """The default tests mean the CPU, also on a machine where JAX would choose a GPU."""
    if "not gpu" in config.option.markexpr:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
        os.environ["XLA_FLAGS"] += QUICK_FLAGS
    if "not tensorflow" in config.option.markexpr:
        sys.modules["tensorflow"] = None  # as if it were not installed: it takes long to load
    if "not simulators" in config.option.markexpr or config.option.markexpr == "tensorflow":
        sys.modules.update(warp=None, drjit=None)


def skipped_if_unavailable(report, node):
    """Turn a failure into a skip if all that it shows is that a library cannot be had here."""
    reasons = {"'_registry' from 'jax._src.tree_util'": "Flax 0.12.12 cannot load under JAX 0.12.2"}
    if "not gpu" not in node.config.option.markexpr:  # the default tests do need it
        reasons["No module named 'mlx"] = "needs MLX, which machines with CUDA often lack"
    for symptom, reason in reasons.items():
        if report.failed and symptom in report.longreprtext + report.capstdout:
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"Skipped: {reason}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_unavailable((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_unavailable((yield), item)


@pytest.fixture
def optimized_xla(monkeypatch):
    """Make XLA compile as it does for users, in this process and in those that the test starts.

    Only `jit` takes compiler options, so they are added below it, where eager ops get them too.
    """
    import jax
    from jax._src import compiler

    jax.devices()  # XLA reads its flags once, as it starts

    def with_defaults(*args, env_options_overrides=None, **kwargs):
        overrides = defaults | dict(env_options_overrides or {})
        return original(*args, env_options_overrides=overrides, **kwargs)

    defaults = {name: default for name, (_, default) in CODE_GENERATION.items()}
    original = compiler.get_compile_options
    monkeypatch.setattr(compiler, "get_compile_options", with_defaults)
    monkeypatch.setenv("XLA_FLAGS", os.environ["XLA_FLAGS"].removesuffix(QUICK_FLAGS))


@pytest.fixture
def one_direction(monkeypatch):
    """For sweeps over hundreds of cases: `check_grads` draws one random direction for each input.

    A wrong derivative shows along almost every direction. GRADBRIDGE_ALL_CASES=1 keeps all three.
    """
    if not os.environ.get("GRADBRIDGE_ALL_CASES"):
        monkeypatch.setattr("gradbridge.autodiff._transforms.check._DIRECTIONS", 1)


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """With every library loaded, a full collection takes a second. Let it skip what is old."""
    gc.collect()
    gc.freeze()
