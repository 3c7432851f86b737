"""How many threads a rank runs, and keeping libraries' threads from fighting the ranks for cores."""

import atexit
import contextlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from hpfpy_runtime.job import launch, node

_SETTINGS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "OMP_NUM_THREADS")
MAX_THREADS = 1024


_borrowing: list[None] = []


def count() -> int:
    """HPFPY_THREADS, or else this rank's share of the cores that it may use. Not collective."""
    return _nodes_share() if _borrowing else _count()


def has_all_cores(ranks: int) -> bool:
    """Whether this rank could run on every core that a job of so many ranks has."""
    here = node.current()
    return here.ranks == ranks and launch.cores() >= min(here.cores * ranks, launch.node_cores())


@contextlib.contextmanager
def borrowed() -> Iterator[None]:
    """Inside the block, kernels and BLAS have the threads of all the node's ranks."""
    _borrowing.append(None)
    try:
        yield
    finally:
        _borrowing.pop()


def _count() -> int:
    if text := os.environ.get("HPFPY_THREADS", "").strip():
        if not text.isdecimal() or not 1 <= int(text) <= MAX_THREADS:
            raise ValueError(f"HPFPY_THREADS must be a whole number from 1 to {MAX_THREADS}, not {text!r}")
        return int(text)
    here = node.current()
    return max(math.floor(min(here.cores, quota() / here.ranks + 0.5, MAX_THREADS)), 1)


@cache
def quota(root: Path = Path("/")) -> float:
    """How many cores' worth of time the process's control groups allow it, as in a container."""
    limits = [math.inf]
    for folder in _control_groups(root):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            try:
                allowed, period = (
                    int(word) for name in names for word in (folder / name).read_text().split()
                )
            except (OSError, ValueError):  # Absent, or "max".
                continue
            if allowed > 0 and period > 0:
                limits.append(allowed / period)
    return min(limits)


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of the groups that the process is in, in either version of Linux's interface."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / group for group in (own, *own.parents))


class _Blas:
    """`threads` is the number last asked for. If the user chose one, that is `theirs`, and stands."""

    theirs = any(os.environ.get(name) for name in _SETTINGS)
    threads: int | None = None
    libraries: Any = None
    modules = 0


def _set_blas(threads: int) -> None:
    if _Blas.theirs or threads == (_Blas.threads or launch.cores()):
        _Blas.threads = _Blas.threads or threads
        return
    if _Blas.modules != len(sys.modules):  # Looking for libraries is slow, and only an import brings more.
        import numpy  # noqa: F401  (threadpoolctl sees only libraries that are loaded)
        from threadpoolctl import ThreadpoolController

        _Blas.libraries, _Blas.modules = ThreadpoolController().select(user_api="blas"), len(sys.modules)
    _Blas.libraries.limit(limits=threads)
    _Blas.threads = threads
    # For a BLAS that is loaded later, such as SciPy's own.
    os.environ["OMP_NUM_THREADS"] = str(threads)


@cache
def _own_share() -> int:
    return min(_count(), launch.cores())


def limit_blas() -> None:
    """Give BLAS as many threads as kernels have. Not collective."""
    if _Blas.threads != (share := _nodes_share() if _borrowing else _own_share()):
        _set_blas(share)


def widen_blas() -> None:
    """Give BLAS the threads of all the node's ranks, while the others wait, until `limit_blas`."""
    _set_blas(_nodes_share())


@cache
def _nodes_share() -> int:
    return min(_own_share() * node.current().ranks, launch.cores())


class _Workers(threading.local):
    """SciPy keeps the default of each Python thread apart."""

    def __init__(self) -> None:
        self.count, self.setting = 1, contextlib.ExitStack()


_workers = _Workers()
atexit.register(_workers.setting.close)  # While SciPy is still there to undo it.


def set_fft_workers(is_large: bool, others_wait: bool) -> None:
    """Set the threads of the transforms that SciPy makes from now on, unless the user has."""
    fft, count = sys.modules.get("scipy.fft"), 1
    if is_large:
        count = _nodes_share() if others_wait else _own_share()
    if fft and count != _workers.count and fft.get_workers() == _workers.count:
        _workers.setting.close()
        _workers.setting.enter_context(fft.set_workers(count))
        _workers.count = count
