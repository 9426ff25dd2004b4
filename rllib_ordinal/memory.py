"""Refuses what would not fit in memory, before it is allocated."""

import gc
from collections.abc import Iterator
from pathlib import Path

import psutil

from rllib_ordinal.errors import OrdinalError

MEMBERSHIP, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# For each version of Linux's control groups: its folder, the files of the limit and of the use,
# and what the keys of `memory.stat` that include subgroups begin with.
_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")
_V2 = ("", "memory.max", "memory.current", "")


def require_memory(size: float, what: str, advice: str) -> None:
    """Refuses to allocate `size` bytes where they would not fit."""
    if size <= free_memory():
        return
    gc.collect()  # an earlier run's buffer may be held by nothing but a reference cycle
    if size > (free := free_memory()):
        raise OrdinalError(
            f"{what} needs {size / 2**30:,.1f} GiB of memory, and {free / 2**30:,.1f} GiB are "
            f"free. {advice}"
        )


def free_memory() -> int:
    """The bytes that this process may still take, from the machine and from its container."""
    return max(0, min([psutil.virtual_memory().available, *_room_in_cgroups()]))


def _room_in_cgroups() -> Iterator[int]:
    """What is left under each limit, from the process's own group up to the root."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, used, prefix = _V1 if controllers else _V2
        own = Path(path.lstrip("/"))
        for group in (CGROUPS / mount / each for each in (own, *own.parents)):
            try:
                room = int((group / limit).read_text()) - int((group / used).read_text())
                stat = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
            except (OSError, ValueError):  # a group that a container hides, or a limit of "max"
                continue
            # Cached files count as used, but give way.
            yield room + sum(int(stat.get(f"{prefix}{k}_file", 0)) for k in ("active", "inactive"))
