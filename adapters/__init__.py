"""One adapter per array library. To add a library, subclass `Adapter` and `register` it."""

from gradbridge.adapters._adapter import Adapter
from gradbridge.adapters._registry import register

__all__ = ["Adapter", "register"]
