"""The built distributions. These install from the package index, so they carry `download`."""

import re
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.download


def run(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A clone of the last commit, with its sdist and the wheel made from that in dist/."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", ROOT, folder, cwd=ROOT)
    run(sys.executable, "-m", "build", cwd=folder)
    return folder


def test_the_wheel_installs_one_name(built):
    names = zipfile.ZipFile(next(built.glob("dist/*.whl"))).namelist()
    assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"gradbridge"}
    assert "gradbridge/py.typed" in names


def test_the_wheel_runs_the_readmes_examples(built, tmp_path):
    """The wheel is unpacked outside the checkout, beside this environment's other packages."""
    zipfile.ZipFile(next(built.glob("dist/*.whl"))).extractall(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (built / "README.md").read_text(), re.DOTALL)
    script = "".join([*blocks, "print(gb.__file__, network.weight.grad.any().item(), *grads)"])
    printed = run(sys.executable, "-c", script, cwd=tmp_path)
    assert printed.split() == [str(tmp_path / "gradbridge/__init__.py"), "True", "bias", "weight"]


@pytest.mark.parametrize("kind", ["whl", "tar.gz", "git"])
def test_a_clean_install_runs_the_main_job(built, tmp_path, kind):
    repository = f"git+file://localhost{built}"  # an older pip wants a host
    url = repository if kind == "git" else next(built.glob(f"dist/*.{kind}")).as_uri()
    venv.create(tmp_path / "env", with_pip=True)
    python = tmp_path / "env" / "bin" / "python"
    run(python, "-m", "pip", "install", f"gradbridge @ {url}", cwd=tmp_path)
    report = run(python, "-m", "gradbridge", cwd=tmp_path)
    assert "torch is not available" in report and "Every route is right" in report

    run(python, "-m", "pip", "install", f"gradbridge[examples] @ {url}", cwd=tmp_path)
    printed = run(python, shutil.copy(built / "examples" / "digits.py", tmp_path), cwd=tmp_path)
    assert float(printed.rpartition("accuracy: ")[2].partition("%")[0]) >= 95
    shutil.rmtree(tmp_path / "env")
