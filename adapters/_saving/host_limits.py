"""How much host memory this process may use, and how much of that other processes have left."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
_ASSUMED = 32 << 30  # bytes, on Windows, which has no `sysconf`


class HostMemory(NamedTuple):
    total: int
    available: int  # includes the file cache that the kernel can drop


class _Controller(NamedTuple):
    """The names under which one version of Linux's control groups reports memory."""

    mount: str
    limits: tuple[str, ...]
    usage: str
    droppable: str  # the row of memory.stat that counts idle file cache


_VERSION_2 = _Controller("", ("memory.max", "memory.high"), "memory.current", "inactive_file")
_VERSION_1 = _Controller(
    "memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_inactive_file"
)


def host_limits() -> list[HostMemory]:
    """The machine's memory, and that of each container or job with a limit that we run in."""
    return [_machine(), *_control_groups()]


def _machine() -> HostMemory:
    rows = _table(ROOT / "proc/meminfo")
    if "MemAvailable:" in rows:
        return HostMemory(rows["MemTotal:"] << 10, rows["MemAvailable:"] << 10)
    total = _ASSUMED
    if hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return HostMemory(total, total)


def _control_groups() -> Iterator[HostMemory]:
    for line in _text(ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names = _VERSION_1 if controllers else _VERSION_2
        # A limit on any ancestor binds too. A container often sees only its own group, as the root.
        own = Path(path.lstrip("/"))
        for group in own, *own.parents:
            folder = ROOT / "sys/fs/cgroup" / names.mount / group
            limits = [int(x) for name in names.limits if (x := _text(folder / name)).isdigit()]
            if limits:
                cache = _table(folder / "memory.stat").get(names.droppable, 0)
                used = int(_text(folder / names.usage) or 0) - cache
                yield HostMemory(min(limits), min(limits) - used)


def _table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _text(path).splitlines())}


def _text(path: Path) -> str:
    """The file's content, or nothing on a system that lacks the file."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
