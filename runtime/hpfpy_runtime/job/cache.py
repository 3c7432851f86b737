"""Where compiled code is kept between runs.

Nothing here relies on a lock. Files appear whole or not at all, and readers check what they read, so the
worst that a crash, a full disk or a rival process can cause is that work is done again.
"""

import atexit
import contextlib
import fcntl
import hashlib
import json
import marshal
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any, TypeVar

T = TypeVar("T")

# How long to wait for a process that is making the same entry. It may have been suspended.
LOCK_SECONDS = 60.0


def directory() -> Path:
    """`HPFPY_CACHE`, else the user's cache for hpfpy. It need not exist, nor be writable."""
    if chosen := os.environ.get("HPFPY_CACHE"):
        return Path(chosen).expanduser().absolute()
    from platformdirs import user_cache_path

    return user_cache_path("hpfpy")


def folders(name: str | Path) -> list[Path]:
    """The folders in which `store` may have put the entry `name`."""
    roots = [directory(), Path(_private().name)] if _private.cache_info().currsize else [directory()]
    return [root / name for root in roots]


def store(name: str | Path, fill: Callable[[Path], T]) -> T:
    """Have `fill` write the entry `name` into the folder that it is given, and return what it returns.

    If that raises OSError, `fill` is called once more, on a folder that lasts as long as this process.
    """
    try:
        return fill(_made(directory() / name))
    except OSError as error:
        _complain(directory(), error.strerror)
        return fill(_made(Path(_private().name) / name))


def _made(folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@cache
def _private() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory(prefix="hpfpy-", ignore_cleanup_errors=True)
    atexit.register(folder.cleanup)
    return folder


@cache
def _complain(root: Path, reason: str) -> None:
    print(
        f"hpfpy: warning: cannot write to the cache {root} ({reason}), so the next run compiles again; "
        "set HPFPY_CACHE to a writable folder",
        file=sys.stderr,
    )


@contextlib.contextmanager
def lock(name: str | Path) -> Iterator[None]:
    """Wait for another process that is making the entry `name`, where the file system can tell."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            file = held.enter_context(open(_made(directory() / name) / "lock", "ab"))
            deadline = time.monotonic() + LOCK_SECONDS
            while not _acquire(file.fileno()) and time.monotonic() < deadline:
                time.sleep(0.05)
        yield


def _acquire(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Make a file that other processes, on other hosts too, see whole or not at all."""
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def write_record(path: Path, fields: dict[str, Any]) -> None:
    """`write` for JSON, with a checksum."""
    write(path, json.dumps({**fields, "record": checksum(json.dumps(fields).encode())}).encode())


def read_record(path: Path) -> dict[str, Any] | None:
    """What `write_record` was given, or None if the file is missing or damaged."""
    try:
        fields = json.loads(path.read_bytes())
        expected = fields.pop("record")
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None
    return dict(fields) if checksum(json.dumps(fields).encode()) == expected else None


def byte_code(key: str, make: Callable[[], CodeType]) -> CodeType:
    """What `make` gives, which is the same for the same `key`."""
    path = directory() / "code" / checksum(ascii((key, sys.version, sys.flags.optimize)).encode())
    with contextlib.suppress(OSError):
        expected, _, content = path.read_bytes().partition(b"\n")
        if checksum(content).encode() == expected:
            kept: CodeType = marshal.loads(content)
            return kept
    content = marshal.dumps(code := make())
    with contextlib.suppress(OSError):
        write(_made(path.parent) / path.name, checksum(content).encode() + b"\n" + content)
    return code


def store_library(name: str | Path, code: bytes) -> Path:
    """Keep a shared library as the entry `name`. Its file is named by its checksum."""

    def fill(folder: Path) -> Path:
        write(path := folder / f"{checksum(code)}.so", code, 0o777)
        return path

    return store(name, fill)


def find_library(name: str | Path) -> Path | None:
    """An undamaged library that `store_library` kept as the entry `name`."""
    for folder in folders(name):
        with contextlib.suppress(OSError):
            for path in folder.glob("*.so"):
                if checksum(path.read_bytes()) == path.stem:
                    return path
    return None
