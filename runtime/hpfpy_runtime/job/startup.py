"""Starting MPI."""

from __future__ import annotations

from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mpi4py import MPI


@cache
def start() -> MPI.Intracomm:
    """Start MPI unless the program already has, and return `MPI.COMM_WORLD`."""
    from mpi4py import MPI

    return MPI.COMM_WORLD
