"""Repeating a call's draws from `np.random` and `random`, whose state no snapshot reaches."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np


def state() -> bytes:
    """The state of both global generators. It equals a later one if nobody has drawn."""
    return pickle.dumps((np.random.get_state(legacy=False), random.getstate()))


def _set_state(saved: bytes) -> None:
    of_numpy, of_python = pickle.loads(saved)
    np.random.set_state(of_numpy)
    random.setstate(of_python)


@contextlib.contextmanager
def rewound_to(saved: bytes | None) -> Iterator[None]:
    """A block that draws from an earlier `state()`, and leaves the program's own sequence alone."""
    if saved is None:
        yield
        return
    present = state()
    try:
        _set_state(saved)
        yield
    finally:
        _set_state(present)
