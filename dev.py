"""Run something in the project's own virtual environment, which is set up on first use.

python3 dev.py example [NAME [ARG...]]   examples/NAME.py; digits by default
python3 dev.py test [PYTEST-ARG...]      the tests
python3 dev.py test-tensorflow [ARG...]  those that need TensorFlow, which takes 1.3 GB
python3 dev.py test-simulators [ARG...]  those that need Warp, and Dr.Jit with LLVM
python3 dev.py test-oldest [ARG...]      the tests, on the oldest supported versions
python3 dev.py test-newest [ARG...]      and on the newest; each takes about 8 GB
python3 dev.py docs                      the manual, as a site in build/docs
python3 dev.py lint                      ruff and mypy
python3 dev.py benchmark NAME [ARG...]   benchmarks/NAME.py
"""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
OLDEST_PYTHON, NEWEST_PYTHON = "3.11", "3.13"
PYTEST = "-m", "pytest", "-q"
# With worksteal, a worker runs long stretches of neighbouring tests, which share compiled programs.
IN_PARALLEL = "-n", "auto", "--maxprocesses", 4, "--dist", "worksteal"


def interpreter(environment: Path) -> Path:
    return environment / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


PYTHON = interpreter(VENV)


def python(*args: object, executable: Path = PYTHON) -> None:
    if code := subprocess.call([executable, *map(str, args)], cwd=ROOT):
        sys.exit(code)


def install(extra: str) -> None:
    """Install the project with an extra, unless that was done for these very files."""
    sources = [
        path for part in ("adapters", "autodiff", "bridge") for path in ROOT.glob(f"{part}/**/*.py")
    ]
    state = f"{sorted(sources)}{(ROOT / 'pyproject.toml').read_text()}"
    digest, stamp = hashlib.sha256(state.encode()).hexdigest(), VENV / f"installed-{extra}"
    if stamp.exists() and stamp.read_text() == digest and any(ROOT.glob("build/__editable__*")):
        return
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing gradbridge[{extra}] into {VENV.name}. This can take minutes.", flush=True)
    # The strict mode links the three folders into one package tree, which mypy can then read.
    python(
        "-m", "pip", "install", "-q", "-e", f".[{extra}]", "--config-settings=editable_mode=strict"
    )
    stamp.write_text(digest)


def other_versions(which: str) -> Path:
    """The interpreter of an environment with the "oldest" or the "newest" of every library."""
    import tomllib  # an older Python gets as far as the message in `main`

    install("dev")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    optional = project["optional-dependencies"]
    floors = [*project["dependencies"], *optional["torch"], *optional["jax"]]
    if which == "oldest":
        floors = [floor.replace(">=", "==") + ".*" for floor in floors]
    environment, overrides = ROOT / "build" / which, ROOT / "build" / f"{which}.txt"
    overrides.write_text("\n".join(floors))  # they also lift the pin of torch for development
    version = OLDEST_PYTHON if which == "oldest" else NEWEST_PYTHON
    python("-m", "uv", "venv", "-q", "--allow-existing", "--python", version, environment)
    options = "--upgrade", "--reinstall-package", "gradbridge", "--overrides", overrides
    python("-m", "uv", "pip", "install", "-q", "--python", environment, *options, ".[dev]")
    return interpreter(environment)


def extras(path: Path, usual: str) -> str:
    """These libraries are large, so only a script that imports one gets it."""
    large = {"tensorflow": "tensorflow-cpu", "warp": "simulators", "drjit": "simulators"}
    wanted = {extra for name, extra in large.items() if f"import {name}" in path.read_text()}
    return ",".join([usual, *sorted(wanted)])


def script(folder: str, name: str) -> Path:
    path = ROOT / folder / f"{name.removesuffix('.py')}.py"
    if not path.exists():
        names = sorted(each.stem for each in path.parent.glob("*.py") if each.stem != "harness")
        sys.exit(f"There is no {folder}/{path.name}. Choose from: {', '.join(names)}.")
    return path


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("gradbridge needs Python 3.11 or later.")
    command, *args = sys.argv[1:] or [""]
    if command == "example":
        path = script("examples", args[0] if args else "digits")
        install("examples" if path.stem == "digits" else extras(path, "dev"))
        python(path, *args[1:])
    elif command == "test":
        install("dev")
        # A hundred tests start an interpreter, which may be told not to cache its own bytecode.
        python("-m", "compileall", "-q", *ROOT.glob("build/__editable__*"))
        python(*PYTEST, *IN_PARALLEL, *args)
    elif command in ("test-oldest", "test-newest"):
        other = other_versions(command.removeprefix("test-"))
        python(*PYTEST, *IN_PARALLEL, *args, executable=other)
    elif command == "docs":
        install("dev,docs")
        python("-m", "sphinx", "-q", "--fail-on-warning", "--fresh-env", "docs", "build/docs")
        print(f"The manual is at {ROOT / 'build/docs/index.html'}.")
    elif command == "test-tensorflow":
        install("dev,tensorflow-cpu")
        python(*PYTEST, "-m", "tensorflow", *args)
    elif command == "test-simulators":
        install("dev,simulators")
        python(*PYTEST, "-m", "simulators", "tests/simulators", *args)
    elif command == "lint":
        install("dev")
        python("-m", "ruff", "check")
        python("-m", "ruff", "format", "--check")
        python("-m", "mypy", "-p", "gradbridge")
    elif command == "benchmark":
        path = script("benchmarks", args[0] if args else "NAME")
        install(extras(path, "benchmarks"))
        python(path, *args[1:])
    else:
        sys.exit(__doc__)


if __name__ == "__main__":
    main()
