"""Builds with_mpi.c and calls it on blocks of rows. Importing this module starts MPI."""

from __future__ import annotations

import ctypes
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

_WORLD = MPI.COMM_WORLD
_STRIP = 32  # As in with_mpi.c.


class Rows:
    """This rank's rows of an array, between two ghost rows."""

    def __init__(self, whole: NDArray[np.float64]) -> None:
        self.n = len(whole)
        if self.n < _WORLD.size:
            raise ValueError(f"the C programs need a row for each rank, and there are only {self.n}")
        first, last = (rank * self.n // _WORLD.size for rank in (_WORLD.rank, _WORLD.rank + 1))
        self.padded = np.zeros((last - first + 2, *whole.shape[1:]))
        self.owned = self.padded[1:-1]
        self.owned[:] = whole[first:last]

    def gather(self, root: int) -> NDArray[np.float64] | None:
        blocks = _WORLD.gather(self.owned, root)
        return np.concatenate(blocks) if blocks else None


def build(output: Path) -> None:
    """Compile with MPICC, else the `mpicc` beside this Python, else the one on the PATH."""
    compiler = os.environ.get("MPICC") or shutil.which("mpicc", path=sysconfig.get_path("scripts")) or "mpicc"
    source = Path(__file__).with_suffix(".c")
    command = [
        compiler,
        "-O3",
        "-march=native",
        "-fopenmp-simd",
        "-fPIC",
        "-shared",
        str(source),
        "-o",
        str(output),
        "-lm",
    ]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise RuntimeError(f"{compiler} failed: {result.stderr.strip()}")


def load(library: Path, name: str) -> Callable[..., Any]:
    """The peer of kernel `name`, which takes `Rows` for arrays."""
    function = getattr(ctypes.CDLL(str(library)), name)
    function.restype = ctypes.c_double if name == "jacobi_converging" else None
    buffers: dict[int, NDArray[np.float64]] = {}

    def call(*values: Any) -> Any:
        scalars = {int: ctypes.c_int64, float: ctypes.c_double}
        return function(*(v.ctypes if isinstance(v, np.ndarray) else scalars[type(v)](v) for v in values))

    def stencil(a: Rows, b: Rows, *scalars: float) -> Any:
        return call(a.padded, b.padded, len(a.owned), a.n, *scalars)

    def transpose(a: Rows, out: Rows) -> None:
        if a.n not in buffers:
            buffers[a.n] = np.empty((2, _STRIP * (a.n // _WORLD.size + 1)))
        call(a.owned, out.owned, *buffers[a.n], a.n)

    return transpose if name == "transpose" else stencil
