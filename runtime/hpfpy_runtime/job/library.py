"""Loading compiled kernels, and telling beforehand whether this CPU can run them."""

import ctypes
import functools
import os
from collections.abc import Iterable
from pathlib import Path

from hpfpy_runtime.job import cache


def checksum(path: str | os.PathLike[str]) -> str:
    """Of a file's contents; empty if it cannot be read."""
    try:
        return cache.checksum(Path(path).read_bytes())
    except OSError:
        return ""


def load(path: str | os.PathLike[str], expected: str = "") -> ctypes.CDLL:
    """Load a shared library, or raise ImportError with advice.

    Loading a truncated library kills the process, so pass the `checksum` that it had when it was made.
    A process loads each path once, so a library's name should change with its contents.
    """
    if expected and checksum(path) not in (expected, ""):
        raise ImportError(f"{path} is damaged: run `hpfpy build` again", path=os.fspath(path))
    try:
        return ctypes.CDLL(os.path.abspath(path))
    except OSError as error:
        raise ImportError(
            f"cannot load compiled kernels: {error}. Keep the library beside its module, "
            "or run `hpfpy build` again on a machine like this one",
            path=os.fspath(path),
        ) from None


@functools.cache
def host_features() -> frozenset[str] | None:
    """This CPU's instruction-set extensions as Linux names them, or None where it does not tell."""
    try:
        with open("/proc/cpuinfo", encoding="ascii", errors="replace") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in ("flags", "Features"):
                    return frozenset(value.split())
    except OSError:
        pass
    return None


def missing_features(features: Iterable[str]) -> tuple[str, ...]:
    """Those of `features` that this CPU is known to lack."""
    present = host_features()
    return () if present is None else tuple(name for name in features if name not in present)
