"""Numbers of bytes, as users write and read them."""

import math
import numbers
import re

from gradbridge.adapters._contract.errors import BridgeTypeError, BridgeValueError

_PREFIXES = "KMGT"
_UNITS = {"b": 1} | {
    f"{prefix}{infix}b".lower(): base**power
    for power, prefix in enumerate(_PREFIXES, 1)
    for infix, base in (("", 1000), ("i", 1024))
}
_HOW = 'Pass a number of bytes, or a string with a unit, such as "12GiB" or "500 MB".'


def parse_size(size: object) -> int:
    """The bytes of a budget, which is a number or a string with a unit."""
    if isinstance(size, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", size.lower())
        if match is None or match[2] not in _UNITS:
            raise BridgeValueError(f"The budget {size!r} is not a size. {_HOW}")
        nbytes = float(match[1]) * _UNITS[match[2]]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        nbytes = float(size)
    else:
        raise BridgeTypeError(f"A budget cannot be a {type(size).__name__}. {_HOW}")
    if not 1 < nbytes < math.inf:
        raise BridgeValueError(f"A budget of {size!r} is not a usable number of bytes. {_HOW}")
    return int(nbytes)


def format_size(nbytes: int, *, decimals: int = 2, up: bool = False) -> str:
    """A size such as "1.50 MiB". With `up` it is rounded up, so that it can serve as a budget."""
    power = min(max(nbytes.bit_length() - 1, 0) // 10, len(_PREFIXES))
    if not power:
        return f"{nbytes} B"
    steps = (math.ceil if up else round)(nbytes * 10**decimals / 1024**power)
    return f"{steps / 10**decimals:.{decimals}f} {_PREFIXES[power - 1]}iB"
