"""Datasets of HDF5 files, through an h5py that need not have been built with MPI.

To save, rank 0 copies the file and makes room in the copy for a contiguous dataset. All ranks then write its
bytes as they do those of a `.npy` file, and the copy takes the file's place. HDF5 has no journal, so a
change in place that is killed could lose every dataset.
"""

from __future__ import annotations

import contextlib
import errno
import os
import posixpath
from collections.abc import Iterator
from typing import Any

import h5py

from hpfpy_runtime.data import npy, staging
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.npyfile import Header
from hpfpy_runtime.job import agreement, replacement
from hpfpy_runtime.job.world import World

# What file systems without locks answer. 524 is Linux's internal ENOTSUPP, which Cray's DVS lets out.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)

# Attributes that are not kept: references to dimension scales must be mutual, and may not fit a new shape.
_SCALES = ("DIMENSION_LIST", "REFERENCE_LIST")


@contextlib.contextmanager
def opened(name: str, key: str) -> Iterator[Any]:
    with _reading(name) as file:
        if (key or "/") not in file:
            raise KeyError(
                f"{name} has no dataset {key!r}; it holds {', '.join(list(file)[:20]) or 'nothing'}"
            )
        yield file[key or "/"]


def save(ranks: World, name: str, key: str, buffer: Buffer) -> None:
    """Collective."""
    if not key:
        raise ValueError("a dataset of an HDF5 file needs a name")
    with replacement.replacing(ranks, name, may_empty=False) as partial:
        offset = agreement.on_first_rank(ranks, lambda: _prepare(name, partial, key, buffer))
        if offset is not None:
            npy.write_elements(
                ranks, partial, name, Header(buffer.shape, buffer.dtype, False, offset), buffer
            )


def _reading(name: str) -> Any:
    if not os.path.isfile(name):
        raise FileNotFoundError(errno.ENOENT, "no such file", name)
    try:
        return h5py.File(name, "r")
    except OSError as error:
        if error.errno in _NO_LOCKS:
            return h5py.File(name, "r", locking=False)
        error.add_note(f"while opening {name} as an HDF5 file")
        raise


def _prepare(name: str, partial: str, key: str, buffer: Buffer) -> int | None:
    """Make `partial` the file `name` with a blank dataset at `key`, and return where its bytes lie."""
    exists = os.path.exists(name) and (replacement.is_special(name) or os.path.getsize(name) > 0)
    attributes, doomed = _inspect(name, key) if exists else ({}, range(0))
    if exists:
        with replacement.named(name):
            _copy(name, partial, doomed)
    with h5py.File(partial, "r+" if exists else "w", locking=False) as file:
        if file.get(key, getlink=True) is not None:
            del file[key]
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        dataset = file.create_dataset(key, buffer.shape, buffer.dtype, dcpl=properties, fill_time="never")
        dataset.attrs.update(attributes)
        if not buffer.shape:
            dataset[()] = buffer.dtype.type()  # h5py drops the properties of a scalar.
        return int(dataset.id.get_offset()) if dataset.size else None


def _inspect(name: str, key: str) -> tuple[dict[str, Any], range]:
    """The attributes of the dataset that is to be replaced, and the bytes that only it uses."""
    with _reading(name) as file:
        if file.mode != "r":
            raise OSError(errno.EBUSY, "this program has the file open for writing: close it first", name)
        parent = posixpath.dirname(key)
        while parent and parent not in file:
            parent = posixpath.dirname(parent)
        if parent and not (isinstance(file[parent], h5py.Group) and file[parent].file == file):
            raise ValueError(f"{parent} is not a group of {name} itself, so it cannot hold {key}")
        old = file.get(key)
        if old is None:
            return {}, range(0)
        if not isinstance(old, h5py.Dataset):
            raise ValueError(f"{key} in {name} is a group, which a dataset will not replace")
        attributes = {label: old.attrs[label] for label in old.attrs if label not in _SCALES}
        is_last_link = (
            isinstance(file.get(key, getlink=True), h5py.HardLink) and h5py.h5o.get_info(old.id).rc == 1
        )
        start = old.id.get_offset() if is_last_link and old.id.get_storage_size() else None
        return attributes, range(0) if start is None else range(start, start + old.id.get_storage_size())


def _copy(name: str, partial: str, skipped: range) -> None:
    with open(name, "rb") as source, open(partial, "r+b") as target:
        size = target.truncate(source.seek(0, os.SEEK_END))
        for start, stop in ((0, skipped.start), (skipped.stop, size)):
            target.seek(source.seek(start))
            for position in range(start, stop, staging.LEAST_BYTES):
                target.write(source.read(min(staging.LEAST_BYTES, stop - position)))
