"""`rt.save` and `rt.load`: `.npy` files, and with a key the datasets of HDF5 files and Zarr stores."""

from __future__ import annotations

import contextlib
import importlib
import os
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike

from hpfpy_runtime.data import datasets, layout, npy, parts, staging
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.data.mapping import GridAxis, Mapping
from hpfpy_runtime.data.npy import PathLike
from hpfpy_runtime.job import agreement, world
from hpfpy_runtime.job.world import World

_SUFFIXES = {".h5": "hdf5", ".hdf5": "hdf5", ".zarr": "zarr"}


def save(path: PathLike, array: DistArray | ArrayLike, key: str | None = None) -> None:
    """Write a DistArray, or rank 0's copy of a NumPy array, as `np.save` would. Collective.

    With a `key`, it becomes that dataset of an HDF5 file or a Zarr store, whose other contents stay.
    Nothing is replaced before its successor is complete, so a save that fails or is killed loses no data.
    """
    if key is not None:
        save_dataset(path, array.commit() if isinstance(array, DistArray) else _on_first_rank(array), key)
    elif isinstance(array, DistArray):
        npy.save_buffer(path, array.commit())
    else:
        npy.save_array(path, array)


def load(path: PathLike, dist: str | None = None, key: str | None = None) -> DistArray:
    """Read a `.npy` file, or the dataset `key` of an HDF5 file or a Zarr store. Collective.

    `dist` is BLOCK on the first axis if None.
    """
    if key is not None:
        return DistArray(_load_dataset(path, dist, key))
    try:
        return DistArray(npy.load_buffer(path, dist, guess_suffix=True))
    except (ValueError, IsADirectoryError) as error:
        if _suffix(os.fsdecode(path)) in _SUFFIXES:
            error.add_note('name a dataset, as in rt.load(path, key="u")')
        raise


def save_dataset(path: PathLike, buffer: Buffer, key: str) -> None:
    """`save` with a key, of a buffer with no work queued on it. Collective. Does nothing in a dry run."""
    ranks, name = world.current(), os.fsdecode(path)
    if ranks.comm is not None:
        held = f"{buffer.dtype}{list(buffer.shape)} ({staging.owners_of(buffer, ranks)})"
        agreement.require_same(ranks, f"rt.save({name!r}, {held}, key={key!r})")
        _format(ranks, name).save(ranks, name, _normal(key), buffer)


def _load_dataset(path: PathLike, dist: str | None, key: str) -> Buffer:
    ranks, name = world.current(), os.fsdecode(path)
    agreement.require_same(ranks, f"rt.load({name!r}, {dist!r}, key={key!r})")
    kind, key = _format(ranks, name), _normal(key)
    with contextlib.ExitStack() as opened:
        # Rank 0 goes first, so that it alone meets what is wrong, or mends it.
        with agreement.shared_errors(ranks):
            dataset = opened.enter_context(kind.opened(name, key)) if ranks.rank == 0 else None
        with agreement.shared_errors(ranks):
            dataset = opened.enter_context(kind.opened(name, key)) if ranks.rank else dataset
            if (whole := datasets.window(dataset, ...)) is None:
                raise ValueError(f"{key} in {name} is no array of booleans or numbers")
        return whole.read(dist, readers=ranks.size)


def _format(ranks: World, name: str) -> ModuleType:
    """The module for this kind of file: by its suffix, or else by what is there, as for NetCDF-4."""

    def recognize() -> str:
        if _suffix(name) not in _SUFFIXES and not os.path.exists(name):
            raise ValueError(f"a key names a dataset of a {', '.join(_SUFFIXES)} file, which {name} is not")
        return _SUFFIXES.get(_suffix(name), "zarr" if os.path.isdir(name) else "hdf5")

    kind = agreement.on_first_rank(ranks, recognize)
    with agreement.shared_errors(ranks):
        try:
            return importlib.import_module(f"hpfpy_runtime.data.{kind}file")
        except ModuleNotFoundError as error:
            raise ImportError(f"{name} needs the package {error.name}: pip install {error.name}") from None


def _suffix(name: str) -> str:
    return os.path.splitext(name.rstrip("/"))[1].lower()


def _normal(key: str) -> str:
    if not isinstance(key, str):
        raise TypeError(f"a key is a string such as 'fields/u', not {type(key).__name__}")
    names = [name for name in key.split("/") if name]
    if "." in names or ".." in names:
        raise ValueError(f"a key cannot go through '.' or '..', as {key!r} does")
    return "/".join(names)


def _on_first_rank(array: ArrayLike) -> Buffer:
    """A buffer that rank 0 owns all of."""
    values, size = np.asarray(array), world.current().size
    values = np.require(values, parts.numeric(values.dtype), ["C", "A"])
    mapping = Mapping((None,) * values.ndim, ((GridAxis(1, size), 0),) if size > 1 else ())
    buffer = Buffer.wrap(values)
    buffer.place(layout.from_mapping(mapping, values.shape, size))
    buffer.replicated = False
    return buffer
