"""Starting MPI, and refusing a launcher that does not belong to it."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from functools import cache
from typing import TYPE_CHECKING, Any, NoReturn

from hpfpy_runtime.job import launch

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from mpi4py import MPI

on_start: list[Callable[[MPI.Intracomm], None]] = []
"""Called with `MPI.COMM_WORLD` once MPI runs."""


def yield_when_crowded() -> None:
    """Have MPICH sleep while it waits if ranks outnumber cores. Acts only before MPI starts."""
    job = launch.detect()
    if job and job.ranks_on_node and job.ranks_on_node > launch.node_cores():
        os.environ.setdefault("MPIR_CVAR_ENABLE_HEAVY_YIELD", "1")


def library_version() -> str:
    """What the MPI library says of itself. Loads it without starting it."""
    if "mpi4py.MPI" not in sys.modules:
        import mpi4py

        mpi4py.rc(initialize=False, finalize=mpi4py.rc.finalize is not False)
    from mpi4py import MPI

    return MPI.Get_library_version()


def library_name() -> str:
    """The MPI library's vendor and version, such as "MPICH 5.0.2"."""
    first_line = library_version().splitlines()[0]
    return " ".join(first_line.split(",")[0].replace("Version:", "").split())


def running() -> MPI.Intracomm | None:
    """`MPI.COMM_WORLD` if MPI has started and not yet ended."""
    module = sys.modules.get("mpi4py.MPI")
    if module is None or not module.Is_initialized() or module.Is_finalized():
        return None
    everyone: MPI.Intracomm = _hidden[0] if _hidden else module.COMM_WORLD
    return everyone


_hidden: list[MPI.Intracomm] = []


@contextlib.contextmanager
def forbidden(message: str) -> Iterator[None]:
    """Inside the block, any use of `MPI.COMM_WORLD` ends the program with the message."""
    from mpi4py import MPI

    class Forbidden(MPI.Intracomm):
        def __getattribute__(self, name: str) -> Any:
            if name == "__class__":
                return MPI.Intracomm
            raise SystemExit(message)

    _hidden.append(MPI.COMM_WORLD)
    vars(MPI)["COMM_WORLD"] = Forbidden()
    try:
        yield
    finally:
        vars(MPI)["COMM_WORLD"] = _hidden.pop()


@cache
def start() -> MPI.Intracomm:
    """Start MPI unless the program already has, and return `MPI.COMM_WORLD`."""
    job = launch.detect()
    version = library_version().lower()
    from mpi4py import MPI

    if not MPI.Is_initialized():
        # Open MPI's launcher speaks only PMIx. A library that does not would abort obscurely.
        if job and job.launcher == launch.OPEN_MPI and "open mpi" not in version and "pmix" not in version:
            _refuse(job)
        if "pypi.org/p/mpich" in version and launch.directly_under_slurm():
            # Its default, UCX, gets garbled addresses from Slurm's PMI once a node has two ranks.
            os.environ.setdefault("MPIR_CVAR_CH4_NETMOD", "ofi")
        MPI.Init_thread(_thread_level())
    # The other way round, every process believes that it is alone and computes everything.
    if job and job.size > 1 and MPI.COMM_WORLD.Get_size() == 1:
        _refuse(job)
    for hook in on_start:
        hook(MPI.COMM_WORLD)
    return MPI.COMM_WORLD


def _thread_level() -> int:
    """What mpi4py would ask for. Importing `MPI` has copied the `MPI4PY_RC_` variables into `rc`."""
    from mpi4py import MPI, rc

    level = getattr(MPI, f"THREAD_{str(rc.thread_level).upper()}", MPI.THREAD_MULTIPLE)
    return level if rc.threads else MPI.THREAD_SINGLE


def _refuse(job: launch.Launch) -> NoReturn:
    if job.rank == 0:
        advice = "set MPI4PY_LIBMPI to the launcher's libmpi"
        if job.launcher == launch.SLURM:
            advice = "give srun --mpi=pmi2 for MPICH or --mpi=pmix for Open MPI (see `srun --mpi=list`)"
        sys.stderr.write(
            f"hpfpy: error: the launcher does not belong to the MPI library: {job.launcher} started "
            f"{job.size} processes, but mpi4py loaded {library_name()}, which cannot join them.\n"
            f"Use `hpfpy run` or that library's own mpiexec, or {advice}. "
            "`hpfpy doctor` shows what is in use.\n"
        )
        sys.stderr.flush()
    else:
        # A launcher may end all processes at the first failure, before rank 0 has spoken.
        time.sleep(2)
    os._exit(1)
