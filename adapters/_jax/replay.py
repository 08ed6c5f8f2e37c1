"""Casts of native JAX arrays that backward redoes instead of keeping."""

import contextlib
from typing import Any

balanced = none = contextlib.nullcontext


def cast(array: Any, dtype: Any) -> Any:
    return array.astype(dtype)
