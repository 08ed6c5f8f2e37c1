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


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """With every library loaded, a full collection takes a second. Let it skip what is old."""
    gc.collect()
    gc.freeze()
