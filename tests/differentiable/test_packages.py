"""Typical calls of real packages get their gradient. The packages go into a folder of their own."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import package_calls
import pytest
from plain_call import functions_of

pytestmark = pytest.mark.download

PACKAGES = """
    ase astropy colour-science control filterpy librosa networkx numba pandas pint pvlib scikit-fem
    scikit-image scikit-learn statsmodels sympy xarray
"""
CALLS = [x.__name__ for x in functions_of(vars(package_calls)) if x is not package_calls.outcome]
REFUSED = {"numba_generalised_ufunc", "pandas_rolling", "skimage_warp"}  # compiled kernels


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    kept = [f"{each}=={importlib.metadata.version(each)}" for each in ("numpy", "scipy")]
    install = [sys.executable, "-m", "pip", "install", "-q", "--target", folder]
    subprocess.run([*install, *kept, *PACKAGES.split()], check=True)
    path = os.pathsep.join([str(folder), os.environ.get("PYTHONPATH", "")])
    script = [sys.executable, Path(package_calls.__file__)]
    done = subprocess.run(
        script, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    return dict(line.split() for line in done.stdout.splitlines()), done.stderr


@pytest.mark.parametrize("name", CALLS)
def test_call(outcomes, name):
    verdicts, errors = outcomes
    assert verdicts[name] == ("refused" if name in REFUSED else "right"), errors
