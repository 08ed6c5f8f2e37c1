"""Everything that needs a GPU: the tests marked `gpu`, the benchmarks, and the manual's figures.

python tests/gpu/run.py [more arguments for pytest]
"""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs/performance.md"
FIGURES = re.compile(r"(?<=<!-- GPU figures -->\n).*(?=<!-- end of GPU figures -->)", re.DOTALL)
BENCHMARKS = [[each] for each in sorted(ROOT.glob("benchmarks/gpu*.py"))]
BENCHMARKS += [[ROOT / "benchmarks/budget.py", "--gpu"], [ROOT / "benchmarks/jax_autocast.py"]]
ALONE = "tests/gpu/test_sharing.py"  # its tests fill the GPU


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


def machine():
    import cupy
    import torch

    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("torch", "jax"))
    return (
        f"one {torch.cuda.get_device_name()}, with {', '.join(versions)}, CuPy {cupy.__version__}"
    )


def passes(name, *command, **environment):
    start = time.monotonic()
    command, environment = [sys.executable, *command], os.environ | environment
    result = subprocess.run(command, cwd=ROOT, env=environment, check=False)
    print(f"{name} took {time.monotonic() - start:.0f} s.", flush=True)
    return result.returncode == 0


def run_tests(arguments):
    """The names of the parts that failed."""
    pytest = ["-m", "pytest", "-q", "-m", "gpu and not download"]
    # CuPy and JAX spend most of the time compiling kernels, on the CPU.
    workers = ["-n", str(min(os.cpu_count() or 1, 8))]
    commands = {
        "the tests": [*pytest, *workers, f"--ignore={ALONE}", *arguments],
        ALONE: [*pytest, ALONE],
    }
    return [name for name, command in commands.items() if not passes(name, *command)]


def run_benchmarks(commands):
    """The names of those that failed or missed a target, and the figures of each."""
    failed, figures = [], {}
    with tempfile.TemporaryDirectory() as folder:
        for script, *options in commands:
            (path := Path(folder, script.stem)).touch()
            if not passes(script.name, script, *options, GRADBRIDGE_FIGURES=str(path)):
                failed.append(script.name)
            figures[script.stem] = list(map(json.loads, path.read_text().splitlines()))
    return failed, figures


def write_figures(page, figures, measured_on):
    lines = [f"Measured on {measured_on}. A figure in bold misses its target.", ""]
    for name, rows in figures.items():
        if not rows:
            lines += [f"`{name}` failed before its first figure.", ""]
            continue
        lines += [f"`{name}`.", "", "| case | figure | target | note |", "|---|---|---|---|"]
        for label, figure, target, note in rows:
            shown = (
                f"**{figure:.3g}**" if target is not None and figure > target else f"{figure:.3g}"
            )
            lines.append(
                f"| {label} | {shown} | {'' if target is None else f'{target:.3g}'} | {note} |"
            )
        lines.append("")
    page.write_text(FIGURES.sub(lambda _: "\n".join(lines), page.read_text()))


def main(arguments):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # many processes share the GPU
    if problems := without_gpu():
        sys.exit(
            "\n".join(["Nothing was run: torch, CuPy and JAX all need a CUDA GPU.", *problems])
        )
    failed = run_tests(arguments)
    missed, figures = run_benchmarks(BENCHMARKS)
    write_figures(PAGE, figures, machine())
    print(f"The figures are in {PAGE.relative_to(ROOT)}.")
    sys.exit(f"Failed: {', '.join(failed + missed)}." if failed or missed else 0)


if __name__ == "__main__":
    main(sys.argv[1:])
