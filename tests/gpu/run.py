"""Everything that needs a GPU: the tests marked `gpu`, and then the benchmark.

python tests/gpu/run.py [more arguments for pytest]
"""

import os
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]


def without_gpu():
    """What each library that cannot use a GPU says about it."""
    import gradbridge as gb

    problems = []
    for library in ("torch", "cupy", "jax"):
        try:
            gb.Backend(library, device="cuda:0")
        except gb.BridgeError as error:
            problems.append(f"  {error}")
    return problems


def main(arguments):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # the GPU is shared
    if problems := without_gpu():
        sys.exit(
            "\n".join(["Nothing was run: torch, CuPy and JAX all need a CUDA GPU.", *problems])
        )
    # CuPy and JAX spend most of the time compiling kernels, on the CPU.
    workers = str(min(os.cpu_count() or 1, 8))
    commands = {
        "tests": ["-m", "pytest", "-q", "-m", "gpu and not download", "-n", workers, *arguments],
        "benchmark": ["benchmarks/gpu.py"],
    }
    failed = []
    for name, command in commands.items():
        start = time.monotonic()
        if subprocess.run([sys.executable, *command], cwd=ROOT, check=False).returncode:
            failed.append(name)
        print(f"The {name} took {time.monotonic() - start:.0f} s.", flush=True)
    sys.exit(f"Failed: {' and '.join(failed)}." if failed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
