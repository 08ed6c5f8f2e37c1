"""One adapter per array library. To add a library, subclass `Adapter` and `register` it."""

from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import register

__all__ = ["Adapter", "register"]
