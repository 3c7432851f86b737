"""What the operating system says about this node. Ranks may get different answers."""

from __future__ import annotations

import os
import platform
from pathlib import Path

_UNITS = {"K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def _cpuinfo(*keys: str) -> str:
    try:
        with open("/proc/cpuinfo") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in keys:
                    return value.strip()
    except OSError:
        pass
    return ""


def cpu_name() -> str:
    return _cpuinfo("model name") or platform.processor() or platform.machine()


def cpu_identity() -> str:
    """Equal on two nodes only if code tuned for one runs on the other."""
    return f"{platform.system()} {cpu_name()} {_cpuinfo('flags', 'Features')}"


def memory() -> int:
    """Bytes of physical memory."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def caches(ranks: int) -> tuple[int, ...]:
    """A rank's share of each level of data cache, innermost first, with `ranks` spread over the node.

    Empty if the system does not say.
    """
    cpu = min(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    shares = {}
    try:
        for index in Path(f"/sys/devices/system/cpu/cpu{cpu}/cache").glob("index*"):
            level, kind, size, mask = (
                (index / name).read_text().strip() for name in ("level", "type", "size", "shared_cpu_map")
            )
            if kind != "Instruction":
                cpus = int(mask.replace(",", ""), 16).bit_count()
                users = min(cpus, -(-ranks * cpus // (os.cpu_count() or 1)))
                shares[int(level)] = int(size[:-1]) * _UNITS[size[-1]] // max(users, 1)
    except (OSError, ValueError, KeyError):
        return ()
    return tuple(shares[level] for level in sorted(shares))
