"""Which kind of transit a pass takes."""

from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.cpu_transit import CpuTransit
from gradbridge.adapters._calls.device_transit import DeviceTransit
from gradbridge.adapters._calls.guests import Guest
from gradbridge.adapters._calls.transit import Transit


def transit_for(guest: Guest, call: Call, home: str, *, on_stream: bool = False) -> Transit:
    """The transit for arguments on the device `home`.

    With `on_stream`, the caller has put the guest on the host's stream, and enters no `block`.
    """
    if home == "cpu" and call.function.device is None:
        return CpuTransit(guest, call, not on_stream)
    return Transit(guest, call, home) if on_stream else DeviceTransit(guest, call, home)
