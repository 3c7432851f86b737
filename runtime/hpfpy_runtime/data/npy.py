"""Plain `.npy` files, read and written by all ranks together. Every function here is collective.

Ranks only ever touch long contiguous stretches of a file. Where each rank's part is such a stretch, it
goes straight to or from the file. In any other layout the ranks take turns with stretches, and exchange
the elements with their owners (two-phase I/O). An error on one rank is raised on all.
"""

from __future__ import annotations

import contextlib
import errno
import glob
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterator
from typing import TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hpfpy_runtime.data import boxes, npyfile, parts
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.npyfile import File, Header
from hpfpy_runtime.data.storage import Storage
from hpfpy_runtime.job import agreement, world
from hpfpy_runtime.job.world import World

PathLike: TypeAlias = str | os.PathLike[str]
T = TypeVar("T")

# A stretch is a sixteenth of a rank's share, within these bounds.
LEAST_BYTES = 1 << 20
MOST_BYTES = 16 << 20

ABANDONED_SECONDS = 3600


def save(path: PathLike, array: DistArray | ArrayLike) -> None:
    """Write a DistArray, or rank 0's copy of a NumPy array. Like `np.save`, adds `.npy` if it is missing.

    The file is replaced only once it is complete, so a save that fails or is killed leaves the old one.
    """
    if isinstance(array, DistArray):
        save_buffer(path, array.commit())
        return
    ranks, name, values = world.current(), _with_suffix(path), np.asanyarray(array)
    agreement.require_same(ranks, f"rt.save({name!r}, {values.dtype}{list(values.shape)})")
    with _replacing(ranks, name, b"") as partial, agreement.shared_errors(ranks):
        if ranks.rank == 0:
            with _named(name), open(partial, "wb") as file:
                np.save(file, values, allow_pickle=False)
                file.flush()
                os.fsync(file.fileno())


def load(path: PathLike, dist: str | None = None) -> DistArray:
    """Read a `.npy` file into a DistArray, whatever wrote it. `dist` is BLOCK on the first axis if None."""
    return DistArray(load_buffer(path, dist, guess_suffix=True))


def save_buffer(path: PathLike, buffer: Buffer) -> None:
    """`save` for a buffer with no work queued on it. Does nothing in a dry run."""
    ranks, name = world.current(), _with_suffix(path)
    if ranks.comm is None:
        return
    where = buffer.state.facts.home or parts.layout_for(None, buffer.shape, ranks.size)
    agreement.require_same(ranks, f"rt.save({name!r}, {buffer.dtype}{list(buffer.shape)} ({where}))")
    prefix = npyfile.encode_header(buffer.shape, buffer.dtype)
    header = Header(buffer.shape, buffer.dtype, False, len(prefix))
    owned = where.owned(ranks.rank)
    parts.reserve(buffer, owned)
    with _replacing(ranks, name, prefix) as partial, _opened(ranks, partial, name, header, True) as file:
        if _parts_are_stretches(where, header):
            with agreement.shared_errors(ranks):
                for stretch in header.stretches(owned, _limit(header, ranks)):
                    if where.is_primary(ranks.rank):
                        file.write(stretch, buffer.view(stretch))
        else:
            for turn in _turns(header, ranks):
                staged = _staging(buffer, turn.get(ranks.rank))
                _shuffle(ranks, where, turn, buffer, staged, to_file=True)
                with agreement.shared_errors(ranks):
                    if ranks.rank in turn:
                        file.write(turn[ranks.rank], staged.view(turn[ranks.rank]))
        with agreement.shared_errors(ranks):
            file.sync()
            file.close()


def load_buffer(path: PathLike, dist: str | None = None, guess_suffix: bool = False) -> Buffer:
    """`load` as a buffer, in native byte order. A dry run reads only the header."""
    ranks, name = world.current(), os.fsdecode(path)
    agreement.require_same(ranks, f"rt.load({name!r}, {dist!r})")

    def inspect() -> tuple[str, Header]:
        guess = guess_suffix and not os.path.exists(name) and os.path.exists(_with_suffix(name))
        found = _with_suffix(name) if guess else name
        return os.path.realpath(found), npyfile.read_header(found)

    source, header = _on_first_rank(ranks, inspect)
    where = parts.layout_for(dist, header.shape, ranks.size)
    with agreement.shared_errors(ranks):
        buffer = parts.owned_buffer(where, header.dtype, ranks.rank)
    if ranks.comm is None:
        return buffer
    with _opened(ranks, source, name, header, False) as file:
        if _parts_are_stretches(where, header):
            with agreement.shared_errors(ranks):
                for stretch in header.stretches(where.owned(ranks.rank), _limit(header, ranks)):
                    parts.store(buffer, stretch, file.read(stretch))
        else:
            for turn in _turns(header, ranks):
                staged = _staging(buffer, turn.get(ranks.rank))
                with agreement.shared_errors(ranks):
                    if ranks.rank in turn:
                        parts.store(staged, turn[ranks.rank], file.read(turn[ranks.rank]))
                _shuffle(ranks, where, turn, staged, buffer, to_file=False)
    return buffer


def _with_suffix(path: PathLike) -> str:
    name = os.fsdecode(path)
    return name if name.endswith(".npy") else name + ".npy"


def _parts_are_stretches(where: Layout, header: Header) -> bool:
    slowest = len(where.shape) - 1 if header.fortran_order else 0
    return all(k == slowest and not axis.deal.cyclic for k, axis in where.mapping.split)


def _limit(header: Header, ranks: World) -> int:
    return min(max(header.file_size // ranks.size // 16, LEAST_BYTES), MOST_BYTES)


def _turns(header: Header, ranks: World) -> Iterator[dict[int, Box]]:
    """For each round, the stretch of each rank that has one. They lie far apart, to keep all owners busy."""
    stretches = header.stretches(boxes.whole(header.shape), _limit(header, ranks))
    rounds = -(-len(stretches) // ranks.size)
    for first in range(rounds):
        yield dict(enumerate(stretches[first::rounds]))


def _staging(like: Buffer, stretch: Box | None) -> Buffer:
    """A buffer with room for exactly one stretch. Ordinary storage would keep every page it ever used."""
    staged = Buffer(like.shape, like.dtype)
    if stretch is not None:
        staged.storage = Storage(np.empty(boxes.shape_of(stretch), like.dtype), boxes.hull([stretch]))
    return staged


def _shuffle(
    ranks: World, where: Layout, turn: dict[int, Box], source: Buffer, target: Buffer, to_file: bool
) -> None:
    """Move one round's elements between their owners and the ranks that write or read them."""
    mapping, me = where.mapping, ranks.rank
    as_owner: Parcels = {}
    as_clerk: Parcels = {}
    # Of several replicas all are filled, but only the first is written.
    if where.is_primary(me) or not to_file:
        shares = {clerk: mapping.share(me, stretch) for clerk, stretch in turn.items()}
        as_owner = {clerk: [(0, box)] for clerk, box in shares.items() if box is not None}
    if me in turn:
        shares = {
            owner: mapping.share(owner, turn[me])
            for owner in mapping.holders(turn[me], 0 if to_file else None)
        }
        as_clerk = {owner: [(0, box)] for owner, box in shares.items() if box is not None}
    as_clerk.pop(me, None)
    for _, box in as_owner.pop(me, []):
        parts.store(target, box, source.view(box))
    sends, receives = (as_owner, as_clerk) if to_file else (as_clerk, as_owner)
    Exchange(me, ranks.size, [source.dtype], sends, receives).run(ranks, [source], into=[target])


def _on_first_rank(ranks: World, action: Callable[[], T]) -> T:
    """Run `action` once, and give every rank its result or its exception."""
    if ranks.comm is None:
        return action()
    with agreement.shared_errors(ranks):
        result = action() if ranks.rank == 0 else None
    shared: T = ranks.comm.bcast(result, root=0)
    return shared


@contextlib.contextmanager
def _opened(ranks: World, path: str, name: str, header: Header, writing: bool) -> Iterator[File]:
    file = None
    try:
        with agreement.shared_errors(ranks):
            file = File(path, name, header, writing)
        yield file
    finally:
        if file is not None:
            # On one rank alone, an error here would hide the one that all ranks share.
            with contextlib.suppress(OSError):
                file.close()


@contextlib.contextmanager
def _replacing(ranks: World, name: str, prefix: bytes) -> Iterator[str]:
    """A new file that begins with `prefix`, and takes the place of `name` if the block succeeds."""

    def create() -> tuple[str, str]:
        target = os.path.realpath(name)
        folder, base = os.path.split(target)
        _discard_abandoned(folder, base[:40])
        partial = os.path.join(folder, f".{base[:40]}.{_host()}-{os.getpid()}-{os.urandom(2).hex()}.partial")
        if os.path.exists(target) and not os.path.isfile(target):
            raise OSError(errno.EISDIR if os.path.isdir(target) else errno.EINVAL, "not a regular file", name)
        try:
            with _named(name), open(partial, "xb") as file:
                file.write(prefix)
        except OSError:
            _discard(partial)
            raise
        return target, partial

    def publish() -> None:
        with _named(name):
            with contextlib.suppress(FileNotFoundError):
                os.chmod(partial, stat.S_IMODE(os.stat(target).st_mode))
            os.replace(partial, target)

    target, partial = _on_first_rank(ranks, create)
    try:
        yield partial
        _on_first_rank(ranks, publish)
    except BaseException:
        _discard(partial)
        raise


def _host() -> str:
    return f"{zlib.crc32(os.uname().nodename.encode()):08x}"


def _discard_abandoned(folder: str, base: str) -> None:
    """Remove what killed saves left of a file: their process is gone, or has long stopped writing."""
    for path in glob.glob(glob.escape(os.path.join(folder, f".{base}.")) + "*.partial"):
        if writer := re.search(r"\.([0-9a-f]{8})-(\d{1,9})-[0-9a-f]{4}\.partial$", path):
            try:
                if time.time() - os.path.getmtime(path) > ABANDONED_SECONDS:
                    _discard(path)
                elif writer[1] == _host():
                    os.kill(int(writer[2]), 0)  # Signal 0 only asks whether the process exists.
            except ProcessLookupError:
                _discard(path)
            except OSError:
                continue


def _discard(path: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(path)


@contextlib.contextmanager
def _named(name: str) -> Iterator[None]:
    """Have an OSError name the user's file rather than the temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno or errno.EIO, error.strerror or f"{error}: is the disk full?", name
        ) from None
