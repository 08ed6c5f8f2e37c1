"""Which kind of transit a pass takes."""

from collections.abc import Iterable

import numpy as np

from gradbridge.adapters._arrays import views
from gradbridge.adapters._calls.calls import Call
from gradbridge.adapters._calls.cpu_transit import BufferTransit, CpuTransit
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


def transit_for_buffers(guest: Guest, call: Call, dtypes: Iterable[np.dtype], home: str) -> Transit:
    """The transit for each run of a program, which passes its own buffers, of these dtypes."""
    is_lent = call.traits.only_reads_inputs and not call.changes_dtypes
    stays = home == "cpu" and call.function.device is None
    if is_lent and stays and views.always_holds(guest.adapter, dtypes):
        return BufferTransit(guest, call, may_queue=False)
    return transit_for(guest, call, home, on_stream=True)
