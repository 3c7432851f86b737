"""Raw memory for arrays: lazily touched mappings, and a small pool that keeps them between uses."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import itertools
import mmap
import os
import resource
import sys
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

SMALL = 256 << 10
"""Up to this many bytes, `malloc` serves well and a rank may as well hold a whole array."""

HUGE_PAGE = 2 << 20
POOL_BLOCKS = 16
POOL_BYTES = 1 << 30
POOL_IDLE_BYTES = 64 << 20

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
# Arrays start at different offsets into a page, so that equal subscripts fall in different cache sets.
_offsets = itertools.cycle([64 * (17 * k % 64) for k in range(64)])
_pool: list[Pages] = []
_word_at = ctypes.c_ssize_t.from_address
_DATA = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """`array.ctypes.data` in a tenth of the time. By NumPy's ABI, it is the first field of the object."""
    return _word_at(id(array) + _DATA).value


class Pages:
    """An anonymous mapping, of which about `resident` bytes have been touched."""

    def __init__(self, length: int) -> None:
        self.length = length
        self.resident = 0
        self.offset = next(_offsets)
        try:
            self.map = mmap.mmap(
                -1, self.offset + length, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
            )
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {length:,} bytes for an array") from error
        self._advise("MADV_NOHUGEPAGE", 0, self.offset + length)

    def expect(self, start: int, stop: int, touched: int) -> None:
        """Note that `touched` of the bytes from `start` to `stop` will be used. Most earns huge pages."""
        self.resident = max(self.resident, touched)
        if 4 * touched >= 3 * (stop - start) and touched >= 2 * HUGE_PAGE:
            self._advise("MADV_HUGEPAGE", start - start % mmap.PAGESIZE, stop - start)

    def _advise(self, advice: str, start: int, length: int) -> None:
        with contextlib.suppress(AttributeError, OSError):
            self.map.madvise(getattr(mmap, advice), start, length)


def keep_heap() -> None:
    """Have glibc keep the memory of NumPy's temporaries, whose pages it would give up and fault in again."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)) and not is_tuned and not is_rationed():
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # The most that it takes.
        mallopt(_M_TRIM_THRESHOLD, 4 * POOL_IDLE_BYTES)


def is_rationed() -> bool:
    """Whether addresses count against a limit even if they are never touched, as under `ulimit -v`."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return any(limit != resource.RLIM_INFINITY for limit in limits) or _never_overcommits()


@cache
def _never_overcommits() -> bool:
    try:
        return Path("/proc/sys/vm/overcommit_memory").read_bytes().strip() == b"2"
    except OSError:
        return False


def lease(length: int) -> tuple[NDArray[np.uint8], Pages]:
    """`length` bytes aligned to a cache line, which go to the pool when the last view of them dies."""
    # Untouched pages are free, so lengths are rounded up until arrays of about one size can take turns.
    room = length + -length % (1 << max(length.bit_length() - 3, 0))
    pages = next((block for block in _pool[::-1] if block.length == room and _take(block)), None)
    if pages is None:
        # Idle blocks that fit no request must not add to the peak.
        trim(-1 if is_rationed() else POOL_IDLE_BYTES)
        pages = Pages(room)
    raw = np.frombuffer(pages.map, np.uint8, length, pages.offset)
    weakref.finalize(raw, _give_back, pages).atexit = False
    return raw, pages


def staging(length: int) -> NDArray[np.uint8]:
    """`length` bytes that are all about to be written."""
    if length <= SMALL:
        return np.empty(length, np.uint8)
    raw, pages = lease(length)
    if not pages.resident:
        pages.expect(0, length, length)
    return raw


def trim(limit: int = POOL_IDLE_BYTES) -> None:
    """Return the oldest pooled blocks to the system until at most `limit` bytes are kept."""
    while _pool and (len(_pool) > POOL_BLOCKS or sum(block.resident for block in _pool) > limit):
        del _pool[:1]


def _take(pages: Pages) -> bool:
    """False if another Python thread was quicker."""
    try:
        _pool.remove(pages)
    except ValueError:
        return False
    return True


def _give_back(pages: Pages) -> None:
    _pool.append(pages)
    trim(POOL_BYTES)


@contextlib.contextmanager
def without_collection() -> Iterator[None]:
    """For code that makes many objects and few cycles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.freeze()  # With the next line, this makes all objects old without a look at them.
            gc.unfreeze()
            gc.enable()
