"""One adapter per array library. To add a library, subclass `Adapter` and `register` it.

For a library with an autograd of its own, subclass `GuestAdapter` or `HostAdapter`.
"""

from gradbridge.adapters._arrays.cuda import Stream, Streams
from gradbridge.adapters._calls.guest_adapter import GuestAdapter
from gradbridge.adapters._calls.host_adapter import HostAdapter
from gradbridge.adapters._contract.adapter import Adapter
from gradbridge.adapters._contract.registry import register

__all__ = ["Adapter", "GuestAdapter", "HostAdapter", "Stream", "Streams", "register"]
