"""An adapter that lives outside gradbridge, for array-api-strict. Run it to check it.

`name`, `xp` and `owns` would do for a library with one device. The rest adds the other two.
"""

import array_api_strict as strict

from gradbridge.adapters import Adapter, register

DEVICES = {
    "cpu": strict.Device("CPU_DEVICE"),
    "cpu:1": strict.Device("device1"),
    "cpu:2": strict.Device("device2"),
}
NAMES = {device: name for name, device in DEVICES.items()}


class StrictAdapter(Adapter):
    name = "array_api_strict"
    xp = strict

    def owns(self, array):
        return isinstance(array, type(strict.asarray(0)))

    def devices(self):
        return tuple(DEVICES)

    def device_name(self, device):
        return NAMES.get(device) if isinstance(device, strict.Device) else None

    def to_device(self, array, device):
        return array.to_device(DEVICES[device])

    def from_host(self, host, device):
        return strict.from_dlpack(host, device=DEVICES[device])


register(StrictAdapter())


def main():
    from gradbridge.testing import check_adapter

    check_adapter(StrictAdapter.name)
    print(f"{StrictAdapter.name} conforms, on {', '.join(DEVICES)}.")


if __name__ == "__main__":
    main()
