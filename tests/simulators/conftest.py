"""These tests import Warp and Dr.Jit, so they are collected only for `-m simulators`."""

import sys

import pytest


def pytest_ignore_collect(config):
    return config.option.markexpr != "simulators" or None


@pytest.fixture(scope="module", autouse=True)
def without_other_ecosystems():
    """`check_adapter` tries every library that is installed, and these take long to load."""
    with pytest.MonkeyPatch.context() as patch:
        for name in {"tensorflow", "cupy"} - sys.modules.keys():
            patch.setitem(sys.modules, name, None)
        yield
