"""Replacing a user's file only once its successor is complete, with the outcome of `open(name, "wb")`.

Symbolic links are followed, a read-only file is refused, and hard links, owner, mode and extended
attributes survive.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import glob
import os
import re
import shutil
import time
import zlib
from collections.abc import Iterator

from hpfpy_runtime.job import agreement
from hpfpy_runtime.job.world import World

ABANDONED_SECONDS = 3600


def is_special(name: str) -> bool:
    """Whether `name` is a pipe, a device, a folder or the like, which only opening it can do justice to."""
    return os.path.exists(name) and not os.path.isfile(name)


@contextlib.contextmanager
def replacing(ranks: World, name: str, may_empty: bool = True) -> Iterator[str]:
    """The path of an empty file that takes the place of `name` if the block succeeds. Collective.

    Where the folder admits no new file, it is `name` itself that is emptied, provided `may_empty`.
    """

    def begin() -> tuple[str, str]:
        with named(name):
            target = os.path.realpath(name)
            return target, _successor(name, target, may_empty)

    def publish() -> None:
        with named(name):
            _publish(partial, target)

    target, partial = agreement.on_first_rank(ranks, begin)
    if partial == target:
        yield target
        return
    try:
        yield partial
        agreement.on_first_rank(ranks, publish)
    finally:
        if ranks.rank == 0:
            discard(partial)


def _successor(name: str, target: str, may_empty: bool) -> str:
    try:
        os.close(os.open(name, os.O_WRONLY))
    except FileNotFoundError:
        mode = 0o666
    else:
        mode = 0o600  # The old file may be private.
    partial = partial_name(target)
    try:
        os.close(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode))
    except OSError as error:
        if not may_empty or error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
            raise
        open(name, "wb").close()
        return target
    return partial


def _publish(partial: str, target: str) -> None:
    try:
        old = os.stat(target)
    except FileNotFoundError:
        os.replace(partial, target)
        return
    if old.st_nlink == 1:
        # Another user's file cannot be imitated, nor a mount point replaced.
        with contextlib.suppress(OSError):
            new = os.stat(partial)
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                os.chown(partial, old.st_uid, old.st_gid)
            shutil.copystat(target, partial)
            os.utime(partial)
            os.replace(partial, target)
            return
    _overwrite(partial, target)


def _overwrite(partial: str, target: str) -> None:
    """Copy into the old file. What lies past its end goes first, so that a full disk finds it untouched."""
    with open(partial, "rb") as source, open(os.open(target, os.O_WRONLY), "wb") as file:
        old_size = source.seek(file.seek(0, os.SEEK_END))
        try:
            shutil.copyfileobj(source, file)
            file.flush()
        except OSError:
            os.ftruncate(file.fileno(), old_size)
            raise
        source.seek(file.seek(0))
        shutil.copyfileobj(source, file)
        file.truncate()
        os.fsync(file.fileno())


def swap_folder(partial: str, target: str) -> None:
    """Put the folder `partial` in the place of `target`, and the old one, if any, in that of `partial`."""
    if not os.path.exists(target):
        os.rename(partial, target)
        return
    shutil.copymode(target, partial)
    here, exchange = -100, 2  # Linux's AT_FDCWD and RENAME_EXCHANGE
    swap = getattr(ctypes.CDLL(None), "renameat2", None)
    if swap is None or swap(here, os.fsencode(partial), here, os.fsencode(target), exchange):
        # NFS and Lustre cannot exchange, so for a moment only `recover_folder` would find the old one.
        discard(_aside(target))
        os.rename(target, _aside(target))
        try:
            os.rename(partial, target)
        finally:
            recover_folder(target)
        os.rename(_aside(target), partial)


def recover_folder(target: str) -> None:
    """Undo a `swap_folder` that was killed half way."""
    if not os.path.exists(target) and os.path.isdir(_aside(target)):
        os.rename(_aside(target), target)


def _aside(target: str) -> str:
    folder, base = os.path.split(target)
    return os.path.join(folder, f".{base}.previous")


def partial_name(target: str) -> str:
    """A hidden name beside `target` that tells which process uses it. Clears away those of dead ones."""
    folder, base = os.path.split(target)
    stem = os.path.join(folder, f".{base[:40]}.")
    for path in glob.glob(glob.escape(stem) + "*.partial"):
        if _is_abandoned(path):
            discard(path)
    return f"{stem}{_host()}-{os.getpid()}-{os.urandom(2).hex()}.partial"


def _host() -> str:
    return f"{zlib.crc32(os.fsencode(os.uname().nodename)):08x}"


def _is_abandoned(path: str) -> bool:
    """Whether the process that wrote `path` is gone, or has long stopped writing."""
    writer = re.search(r"\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{4}\.partial$", path)
    if writer is None:
        return False
    try:
        if time.time() - os.path.getmtime(path) > ABANDONED_SECONDS:
            return True
        if writer[1] == _host():
            os.kill(int(writer[2]), 0)  # Signal 0 only asks whether the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def discard(path: str) -> None:
    """Remove a file or a folder that `partial_name` named, if possible."""
    shutil.rmtree(path, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.unlink(path)


@contextlib.contextmanager
def named(name: str) -> Iterator[None]:
    """Have an OSError name the user's file rather than the temporary one."""
    try:
        yield
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else f"{error}: is the disk full?"
        raise OSError(error.errno or errno.EIO, reason, name) from None
