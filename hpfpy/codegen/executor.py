"""The runtime's executor, which is C, as object files to link into libraries of kernels."""

from __future__ import annotations

import contextlib
import hashlib
import tempfile
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from hpfpy.codegen import probing
from hpfpy_runtime.job import cache as store

if TYPE_CHECKING:
    from concurrent.futures import Future

_HEADERS = ("driver.h", "executor.h", "products.h", "fourier.h", "streams.h", "vectors.h")
_PARTS = {
    "executor": (
        "executor.c",
        "elements.c",
        "team.c",
        "moving.c",
        "pool.c",
        "replay.c",
        "direct.c",
        "systems.c",
    ),
    "products": ("products.c", "few_rows.c", "register_tiles.c"),
    "draws": ("draws.c",),
    "fourier": ("fourier.c",),
}
"""Every library has the first. The others are compiled when a program first needs them."""


@cache
def text(name: str) -> str:
    """One of the executor's files."""
    return (files("hpfpy_runtime.execute") / name).read_text(encoding="utf-8")


@cache
def digest() -> str:
    names = sum(_PARTS.values(), _HEADERS)
    return hashlib.sha256("".join(map(text, names)).encode()).hexdigest()[:16]


@cache
def object_code(command: tuple[str, ...], identity: str, part: str) -> Future[bytes]:
    """The object that `command` makes, in the background. The cache knows `command` by `identity`."""
    from concurrent.futures import ThreadPoolExecutor

    key = hashlib.sha256(repr((identity, digest())).encode()).hexdigest()[:16]
    pool = ThreadPoolExecutor(1)
    kept = store.directory() / "toolchain" / f"{part}-{key}.o"
    future = pool.submit(_find_or_compile, command, _PARTS[part], kept)
    pool.shutdown(wait=False)
    return future


def _find_or_compile(command: Sequence[str], sources: tuple[str, ...], kept: Path) -> bytes:
    with contextlib.suppress(OSError):
        content = kept.read_bytes()
        if store.checksum(content) == kept.with_suffix(".sum").read_text(encoding="ascii"):
            return content
    with tempfile.TemporaryDirectory(prefix="hpfpy-") as folder:
        whole, built = Path(folder) / "whole.c", Path(folder) / "whole.o"
        for name in _HEADERS + sources:
            whole.with_name(name).write_text(text(name), encoding="utf-8")
        whole.write_text("".join(f'#include "{name}"\n' for name in sources), encoding="utf-8")
        result = probing.run([*command, "-c", str(whole), "-o", str(built)])
        if result.returncode:
            raise probing.ToolchainError(
                f"{command[0]} cannot compile the executor:\n{probing.excerpt(result)}"
            )
        content = built.read_bytes()
    # A read-only cache only costs the next process another compilation.
    with contextlib.suppress(OSError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        store.write(kept, content)
        store.write(kept.with_suffix(".sum"), store.checksum(content).encode())
    return content
