"""Arrays of Zarr stores, which are folders.

To save, all ranks write whole chunks of a new array beside the store, which then takes the old one's place.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
import warnings
from collections.abc import Iterator
from typing import Any

import zarr
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, parts, staging
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import agreement, replacement
from hpfpy_runtime.job.world import World


@contextlib.contextmanager
def opened(name: str, key: str) -> Iterator[Any]:
    replacement.recover_folder(folder := _folder(name, key))
    if not os.path.isdir(name):
        raise FileNotFoundError(errno.ENOENT, "no such Zarr store", name)
    if (found := _node(folder)) is None:
        held = sorted(entry.name for entry in os.scandir(name) if entry.is_dir())
        raise KeyError(f"{name} has no array {key!r}; it holds {', '.join(held[:20]) or 'nothing'}")
    yield found


def save(ranks: World, name: str, key: str, buffer: Buffer) -> None:
    """Collective."""
    limit = staging.box_bytes(buffer.state.facts.nbytes, ranks) // buffer.dtype.itemsize
    tiles = list(parts.pieces(boxes.whole(buffer.shape), limit))
    chunks = boxes.shape_of(tiles[0]) if tiles else (1,) * buffer.ndim
    partial = agreement.on_first_rank(ranks, lambda: _partial_name(name))

    def write(tile: Box, values: NDArray[Any]) -> None:
        with replacement.named(name):
            array[parts.index(tile)[:-1]] = values
            place = tuple(int(axis[0]) // length for axis, length in zip(tile, chunks, strict=True))
            _sync(os.path.join(partial, array.metadata.encode_chunk_key(place)))
            os.utime(partial)  # Or it would in time look abandoned.

    try:
        agreement.on_first_rank(ranks, lambda: _prepare(name, key, partial, buffer, chunks))
        with agreement.shared_errors(ranks):
            if not os.path.isdir(partial):
                raise FileNotFoundError(
                    errno.ENOENT, "not visible to every rank: use a shared file system", name
                )
            array = zarr.open_array(partial, mode="r+")
        staging.drain(ranks, buffer, staging.turns(tiles, ranks.size), write)
        agreement.on_first_rank(ranks, lambda: _publish(name, key, partial, array.metadata.zarr_format))
    finally:
        if ranks.rank == 0:
            replacement.discard(partial)


def _folder(name: str, key: str) -> str:
    return os.path.realpath(os.path.join(name, key))


def _node(folder: str) -> Any:
    """The array or group in a folder, or None."""
    markers = ("zarr.json", ".zarray", ".zgroup")
    is_node = any(os.path.isfile(os.path.join(folder, marker)) for marker in markers)
    return zarr.open(folder, mode="r") if is_node else None


def _ancestors(key: str) -> list[str]:
    """The keys of the groups around `key`, from the root down."""
    return [*_ancestors(parent := posixpath.dirname(key)), parent] if key else []


def _partial_name(name: str) -> str:
    """Readers would take it for a member of the store, so it lies outside, if it can be moved in."""
    store = _folder(name, "")
    is_shut_in = os.path.isdir(store) and (os.path.ismount(store) or not os.access(f"{store}/..", os.W_OK))
    return replacement.partial_name(os.path.join(store, "array") if is_shut_in else store)


def _prepare(name: str, key: str, partial: str, buffer: Buffer, chunks: tuple[int, ...]) -> None:
    """Make an empty array in `partial`, with the store's format and the old array's attributes."""
    replacement.recover_folder(target := _folder(name, key))
    for ancestor in _ancestors(key):
        folder = _folder(name, ancestor)
        if os.path.isfile(folder) or isinstance(_node(folder), zarr.Array):
            raise ValueError(f"{os.path.join(name, ancestor)} is not a Zarr group, so it cannot hold {key}")
    old, root = _node(target), _node(_folder(name, ""))
    if (
        not isinstance(old, zarr.Array)
        and os.path.exists(target)
        and (os.path.isfile(target) or os.listdir(target))
    ):
        raise ValueError(f"{os.path.join(name, key)} is not a Zarr array, and will not be replaced by one")
    options: dict[str, Any] = {} if root is None else {"zarr_format": root.metadata.zarr_format}
    if old is not None:
        options["attributes"] = dict(old.attrs)
        if old.ndim == buffer.ndim:
            options["dimension_names"] = getattr(old.metadata, "dimension_names", None)
    with replacement.named(name):
        os.mkdir(partial)
        zarr.create_array(partial, shape=buffer.shape, dtype=buffer.dtype, chunks=chunks, **options)
        for entry in os.scandir(partial):
            _sync(entry.path)


def _publish(name: str, key: str, partial: str, zarr_format: Any) -> None:
    with replacement.named(name):
        folders = [_folder(name, ancestor) for ancestor in _ancestors(key)]
        groups = [_node(folder) for folder in folders]
        for folder, group in zip(folders, groups, strict=True):
            if group is None:
                zarr.create_group(folder, zarr_format=zarr_format)
        replacement.swap_folder(partial, _folder(name, key))
        # Readers trust a group's summary of its members, as xarray writes one, above the members themselves.
        for folder, group in reversed(list(zip(folders, groups, strict=True))):
            if group is not None and group.metadata.consolidated_metadata is not None:
                with warnings.catch_warnings(action="ignore"):
                    zarr.consolidate_metadata(folder)


def _sync(path: str) -> None:
    # A chunk of nothing but the fill value has no file.
    with contextlib.suppress(FileNotFoundError), open(path, "rb") as file:
        os.fsync(file.fileno())
