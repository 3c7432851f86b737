"""Plain `.npy` files, read and written by all ranks together. An error on one rank is raised on all.

Ranks only ever touch long contiguous stretches of a file. Where each rank's part is such a stretch, it
goes straight to or from the file. In any other layout the ranks take turns with stretches (see `staging`).
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpfpy_runtime.data import boxes, npyfile, parts, staging
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.npyfile import File, Header
from hpfpy_runtime.job import agreement, replacement, world
from hpfpy_runtime.job.world import World

PathLike: TypeAlias = str | os.PathLike[str]


def save_array(path: PathLike, array: ArrayLike) -> None:
    """`np.save` of rank 0's copy of a NumPy array. Collective."""
    ranks, name, values = world.current(), _with_suffix(path), np.asanyarray(array)
    agreement.require_same(ranks, f"rt.save({name!r}, {values.dtype}{list(values.shape)})")
    if agreement.on_first_rank(ranks, lambda: replacement.is_special(name)):
        agreement.on_first_rank(ranks, lambda: np.save(name, values))
        return
    with replacement.replacing(ranks, name) as partial, agreement.shared_errors(ranks):
        if ranks.rank == 0:
            with replacement.named(name), open(partial, "wb") as file:
                np.save(file, values)
                file.flush()
                os.fsync(file.fileno())


def loadable(path: PathLike) -> Header | None:
    """The header, if `load_buffer` can give exactly what `np.load` does. Not collective; opens no pipe.

    NumPy's result has the header's shape and dtype. If `fortran_order`, it is Fortran-ordered: the transpose
    of `load_buffer(path, transposed=True)`.
    """
    try:
        header = npyfile.read_header(os.fsdecode(path))
    except (OSError, ValueError):
        return None
    return header if header.dtype.isnative else None


def save_buffer(
    path: PathLike, buffer: Buffer, transposed: bool = False, fortran_order: bool = False
) -> None:
    """`np.save` of a buffer with no work queued on it, or of its transpose. Collective.

    `fortran_order` is the memory order that NumPy's array would have. Does nothing in a dry run.
    """
    ranks, name = world.current(), _with_suffix(path)
    if ranks.comm is None:
        return
    where = staging.owners_of(buffer, ranks)
    agreement.require_same(ranks, f"rt.save({name!r}, {buffer.dtype}{list(buffer.shape)} ({where}))")
    if agreement.on_first_rank(ranks, lambda: replacement.is_special(name)):
        _save_gathered(ranks, name, buffer, transposed, fortran_order)
        return
    shape = buffer.shape[::-1] if transposed else buffer.shape
    prefix = npyfile.encode_header(shape, buffer.dtype, fortran_order)
    header = Header(buffer.shape, buffer.dtype, fortran_order != transposed, len(prefix))
    with replacement.replacing(ranks, name) as partial:
        write_elements(ranks, partial, name, header, buffer, prefix)


def write_elements(
    ranks: World, path: str, name: str, header: Header, buffer: Buffer, prefix: bytes = b""
) -> None:
    """Write the buffer into the file `path`, where `header` says, and `prefix` at its start. Collective."""
    where = staging.owners_of(buffer, ranks)
    with _opened(ranks, path, name, header, True) as file:
        agreement.on_first_rank(ranks, lambda: file.write_bytes(0, memoryview(prefix)))
        if _parts_are_stretches(where, header):
            with agreement.shared_errors(ranks):
                if where.is_primary(ranks.rank):
                    for stretch in header.stretches(where.owned(ranks.rank), _limit(header, ranks)):
                        file.write(stretch, buffer.view(stretch))
        else:
            staging.drain(ranks, buffer, _turns(header, ranks), file.write)
        with agreement.shared_errors(ranks):
            file.sync()


def _save_gathered(ranks: World, name: str, buffer: Buffer, transposed: bool, fortran_order: bool) -> None:
    """Leave to NumPy, on rank 0, what is no regular file."""

    def write(_: object, values: NDArray[Any]) -> None:
        np.save(name, np.asarray(values.T if transposed else values, order="F" if fortran_order else "C"))

    if 0 in buffer.shape:
        agreement.on_first_rank(ranks, lambda: write(None, np.empty(buffer.shape, buffer.dtype)))
    else:
        staging.drain(ranks, buffer, [{0: boxes.whole(buffer.shape)}], write)


def load_buffer(
    path: PathLike, dist: str | None = None, guess_suffix: bool = False, transposed: bool = False
) -> Buffer:
    """The file's array, or its transpose, in native byte order. Collective. A dry run reads the header."""
    ranks, name = world.current(), os.fsdecode(path)
    agreement.require_same(ranks, f"rt.load({name!r}, {dist!r})")

    def inspect() -> tuple[str, Header]:
        guess = guess_suffix and not os.path.exists(name) and os.path.exists(_with_suffix(name))
        found = _with_suffix(name) if guess else name
        return os.path.realpath(found), npyfile.read_header(found)

    source, header = agreement.on_first_rank(ranks, inspect)
    if transposed:
        header = replace(header, shape=header.shape[::-1], fortran_order=not header.fortran_order)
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
            staging.fill(ranks, buffer, _turns(header, ranks), file.read)
    return buffer


def _with_suffix(path: PathLike) -> str:
    name = os.fsdecode(path)
    return name if name.endswith(".npy") else name + ".npy"


def _parts_are_stretches(where: Layout, header: Header) -> bool:
    slowest = len(where.shape) - 1 if header.fortran_order else 0
    return all(k == slowest and not axis.deal.cyclic for k, axis in where.mapping.split)


def _limit(header: Header, ranks: World) -> int:
    return staging.box_bytes(header.file_size, ranks)


def _turns(header: Header, ranks: World) -> Iterator[staging.Turn]:
    return staging.turns(header.stretches(boxes.whole(header.shape), _limit(header, ranks)), ranks.size)


@contextlib.contextmanager
def _opened(ranks: World, path: str, name: str, header: Header, writing: bool) -> Iterator[File]:
    with contextlib.ExitStack() as opened:
        with agreement.shared_errors(ranks):
            file = opened.enter_context(contextlib.closing(File(path, name, header, writing)))
        yield file
