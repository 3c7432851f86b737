"""The runtime's executor, which is C, as an object file to link into every library of kernels."""

import contextlib
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path

from hpfpy.codegen import probing
from hpfpy_runtime.job import cache as store

_HEADERS = ("driver.h", "executor.h")
_SOURCES = ("executor.c", "elements.c", "team.c", "pool.c")


@cache
def text(name: str) -> str:
    """One of the executor's files."""
    return (files("hpfpy_runtime.execute") / name).read_text(encoding="utf-8")


@cache
def digest() -> str:
    return hashlib.sha256("".join(map(text, _HEADERS + _SOURCES)).encode()).hexdigest()[:16]


def executor_object(command: Sequence[str], identity: str, scratch: Path) -> Path:
    """The object that `command` makes, which `identity` stands for in the cache. It may lie in `scratch`."""
    key = hashlib.sha256(repr((identity, digest())).encode()).hexdigest()[:16]
    kept, built = store.directory() / "toolchain" / f"executor-{key}.o", scratch / "executor.o"
    with contextlib.suppress(OSError):
        content = kept.read_bytes()
        if store.checksum(content) == kept.with_suffix(".sum").read_text(encoding="ascii"):
            return kept
    for name in _HEADERS + _SOURCES:
        (scratch / name).write_text(text(name), encoding="utf-8")
    whole = scratch / "whole.c"
    whole.write_text("".join(f'#include "{name}"\n' for name in _SOURCES), encoding="utf-8")
    result = probing.run([*command, "-pthread", "-c", str(whole), "-o", str(built)])
    if result.returncode:
        raise probing.ToolchainError(f"{command[0]} cannot compile the executor:\n{probing.excerpt(result)}")
    # A read-only cache only costs the next library another compilation.
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        store.write(kept, content := built.read_bytes())
        store.write(kept.with_suffix(".sum"), store.checksum(content).encode())
    return built
