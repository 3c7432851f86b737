"""Builds native.c on first use. The runtime needs no C compiler, so every caller has a fallback."""

from __future__ import annotations

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from hpfpy_runtime.job import agreement, cache
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import hardware

_SOURCE = Path(__file__).with_name("native.c")
_FLAGS = ("-std=gnu11", "-O3", "-ffp-contract=off", "-fPIC", "-shared")


@functools.cache
def library() -> ctypes.CDLL | None:
    """The functions of native.c, or None if they cannot be built here."""
    name = f"machine/{cache.checksum(_SOURCE.read_bytes() + hardware.cpu_identity().encode())}"
    try:
        if not (path := cache.find_library(name)):
            with cache.lock(name):
                path = cache.find_library(name) or _build(name)
        if path is None:
            return None
        loaded = ctypes.CDLL(str(path))
    except OSError:
        return None
    address, count = ctypes.c_void_p, ctypes.c_int64
    loaded.hp_wait_until.argtypes = [ctypes.c_double]
    loaded.hp_arithmetic.argtypes = loaded.hp_division.argtypes = [address, count, count]
    loaded.hp_triad.argtypes = [address, address, address, count, count]
    loaded.hp_recurrence.argtypes = [address, count]
    return loaded


def prepare(world: World) -> None:
    """Have rank 0 build the library first, so that the others find it even without locks. Collective."""
    agreement.on_first_rank(world, lambda: library() is not None)


def _build(name: str) -> Path | None:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as directory:
        built = Path(directory) / "native.so"
        # Kernels use the widest vectors, so calibration must too.
        for tuning in (["-march=native", "-mprefer-vector-width=512"], ["-march=native"], []):
            command = [*compiler, *_FLAGS, *tuning, str(_SOURCE), "-o", str(built)]
            if subprocess.run(command, capture_output=True).returncode == 0:
                break
        else:
            return None
        return cache.store_library(name, built.read_bytes())
