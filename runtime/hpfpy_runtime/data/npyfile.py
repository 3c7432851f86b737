"""One `.npy` file as a single rank sees it: its header, and stretches of its elements."""

from __future__ import annotations

import errno
import io
import math
import os
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.job.replacement import is_special, named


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


def encode_header(shape: tuple[int, ...], dtype: np.dtype[Any], fortran_order: bool) -> bytes:
    """The bytes with which `np.save` begins the file of an array."""
    # Where both orders are the same, NumPy says C.
    fortran_order = fortran_order and 0 not in shape and sum(extent > 1 for extent in shape) > 1
    text = io.BytesIO()
    fields = {"descr": npy_format.dtype_to_descr(dtype), "fortran_order": fortran_order, "shape": shape}
    npy_format.write_array_header_1_0(text, fields)
    return text.getvalue()


def read_header(path: str) -> Header:
    """The header of a complete `.npy` file of numbers. ValueError for any other file."""
    if is_special(path) and not os.path.isdir(path):
        raise ValueError(f"{path} is a pipe or a device, which ranks cannot read in parts")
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
    """An existing file, opened by this rank alone. Failures are OSErrors that mention the user's `name`.

    These are plain reads and writes of disjoint stretches. MPI-IO would add nothing but its need for locks,
    which many cluster file systems lack.
    """

    def __init__(self, path: str, name: str, header: Header, writing: bool) -> None:
        self._name, self._header = name, header
        self._order: Any = "F" if header.fortran_order else "C"
        try:
            with named(name):
                self._descriptor = os.open(path, os.O_WRONLY if writing else os.O_RDONLY)
        except FileNotFoundError:
            raise FileNotFoundError(
                errno.ENOENT, "not visible to every rank: use a shared file system", name
            ) from None

    def read(self, box: Box) -> NDArray[Any]:
        """The elements of a box that is contiguous in the file."""
        raw = np.empty(boxes.volume(box) * self._header.dtype.itemsize, np.uint8)
        position, rest = self._header.position(box), raw.data
        while rest:
            with named(self._name):
                count = os.preadv(self._descriptor, [rest], position)
            if not count:
                raise OSError(errno.EIO, "the file shrank while it was read", self._name)
            position, rest = position + count, rest[count:]
        return raw.view(self._header.dtype).reshape(boxes.shape_of(box), order=self._order)

    def write(self, box: Box, values: NDArray[Any]) -> None:
        """Store the elements of a box that is contiguous in the file."""
        self.write_bytes(self._header.position(box), values.ravel(self._order).view(np.uint8).data)

    def write_bytes(self, position: int, rest: memoryview) -> None:
        while rest:
            with named(self._name):
                count = os.pwrite(self._descriptor, rest, position)
            position, rest = position + count, rest[count:]

    def sync(self) -> None:
        """Return once what was written would survive a crash."""
        with named(self._name):
            os.fsync(self._descriptor)

    def close(self) -> None:
        # `sync` has told of any failure. One raised here would be on one rank alone.
        with suppress(OSError):
            os.close(self._descriptor)
