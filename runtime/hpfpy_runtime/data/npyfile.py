"""One `.npy` file as a single rank sees it: its header, and stretches of its elements through MPI-IO."""

from __future__ import annotations

import errno
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box


@dataclass(frozen=True, slots=True)
class Header:
    """What a file holds, from byte `offset` on. `dtype` has the file's byte order."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int

    @property
    def file_size(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize

    def stretches(self, box: Box, limit: int) -> list[Box]:
        """Cut a box that is contiguous in the file, in order, into such boxes of at most `limit` bytes."""
        if not boxes.volume(box):
            return []
        order = -1 if self.fortran_order else 1
        return [slab[::order] for slab in boxes.slabs(box[::order], max(limit // self.dtype.itemsize, 1))]

    def position(self, box: Box) -> int:
        """The byte at which a non-empty box begins."""
        elements = 0
        for axis, extent in list(zip(box, self.shape, strict=True))[:: -1 if self.fortran_order else 1]:
            elements = elements * extent + int(axis[0])
        return self.offset + elements * self.dtype.itemsize


def encode_header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """The bytes with which `np.save` begins the file of a C-ordered array."""
    text = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(text, fields)
    return text.getvalue()


def read_header(path: str) -> Header:
    """The header of a complete `.npy` file of numbers. ValueError for any other file."""
    with open(path, "rb") as file:
        try:
            version = npy_format.read_magic(file)
            if version not in ((1, 0), (2, 0), (3, 0)):
                raise ValueError(f"format version {version[0]}.{version[1]} is unknown")
            # Version 3 differs from 2 only in how it encodes field names, and numbers have none.
            read = npy_format.read_array_header_1_0 if version == (1, 0) else npy_format.read_array_header_2_0
            shape, fortran_order, dtype = read(file)
            if min(shape, default=0) < 0:
                raise ValueError(f"its shape is {shape}")
        except OSError:
            raise
        except Exception as error:  # NumPy lets the errors of Python's own parser through
            raise ValueError(f"{path} is not a .npy file, or its header is damaged: {error}") from None
        header = Header(shape, dtype, fortran_order, file.tell())
        length = os.fstat(file.fileno()).st_size
    if dtype.kind not in "biufc":
        raise ValueError(f"{path} holds {dtype}, and only booleans and numbers can be distributed")
    if length < header.file_size:
        raise ValueError(
            f"{path} is truncated: a {dtype} array of shape {shape} needs {header.file_size:,} bytes, "
            f"but the file has {length:,}"
        )
    return header


class File:
    """An existing file, opened by this rank alone, so that a failure cannot strand the others in MPI-IO.

    Failures are OSErrors that mention `name`, the path which the user knows.
    """

    def __init__(self, path: str, name: str, header: Header, writing: bool) -> None:
        from mpi4py import MPI

        self._name, self._header, self._status = name, header, MPI.Status()
        try:
            descriptor = os.open(path, os.O_RDWR if writing else os.O_RDONLY)
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, "not visible to every rank: use a shared file system", name
            ) from None
        try:
            # MPI-IO takes what stands before a colon for the name of a file system.
            plain = path.isascii() and ":" not in path
            mode = MPI.MODE_RDWR if writing else MPI.MODE_RDONLY
            with self._translating():
                self._handle = MPI.File.Open(MPI.COMM_SELF, path if plain else f"/dev/fd/{descriptor}", mode)
        finally:
            os.close(descriptor)

    def read(self, box: Box) -> NDArray[Any]:
        """The elements of a box that is contiguous in the file."""
        raw = np.empty(boxes.volume(box) * self._header.dtype.itemsize, np.uint8)
        with self._translating():
            self._handle.Read_at(self._header.position(box), raw, self._status)
        if self._status.Get_count() != raw.size:
            raise OSError(errno.EIO, "the file shrank or could not be read", self._name)
        order: Any = "F" if self._header.fortran_order else "C"
        return raw.view(self._header.dtype).reshape(boxes.shape_of(box), order=order)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        """Store the elements of a box that is contiguous in a C-ordered file."""
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        with self._translating():
            self._handle.Write_at(self._header.position(box), raw, self._status)
        if self._status.Get_count() != raw.size:
            raise OSError(errno.ENOSPC, "could not write everything: is the disk full?", self._name)

    def sync(self) -> None:
        """Return once what was written would survive a crash."""
        with self._translating():
            self._handle.Sync()

    def close(self) -> None:
        if self._handle:
            with self._translating():
                self._handle.Close()

    @contextmanager
    def _translating(self) -> Iterator[None]:
        from mpi4py import MPI

        try:
            yield
        except MPI.Exception as error:
            classes = {
                MPI.ERR_NO_SPACE: errno.ENOSPC,
                MPI.ERR_QUOTA: errno.EDQUOT,
                MPI.ERR_ACCESS: errno.EACCES,
            }
            named = (
                code for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) if os.strerror(code) in str(error)
            )
            if code := classes.get(error.Get_error_class()) or next(named, None):
                raise OSError(code, os.strerror(code), self._name) from None
            raise OSError(errno.EIO, f"MPI-IO failed, perhaps on a full disk ({error})", self._name) from None
