"""Finding the mpiexec that belongs to the MPI library which mpi4py loads."""

import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence
from pathlib import Path

import click

from hpfpy_runtime.job import launch, startup


def default_ranks() -> int:
    """The tasks of the Slurm allocation if there is one, else this machine's cores."""
    allocated = os.environ.get("SLURM_NTASKS", "")
    return int(allocated) if allocated.isdecimal() else launch.cores()


def library_name() -> str:
    """The MPI library's vendor and version. Loads it without starting MPI."""
    try:
        return startup.library_name()
    except (ImportError, RuntimeError) as error:
        raise click.ClickException(
            f"mpi4py found no MPI library: {error}\n"
            "Run `pip install mpich`, or set MPI4PY_LIBMPI to the path of the site's libmpi."
        ) from None


def library_path() -> Path | None:
    """The file that the MPI library was loaded from, where the system tells."""
    library_name()
    try:
        maps = Path("/proc/self/maps").read_text(errors="replace")
    except OSError:
        return None
    found = re.search(r" (/.*/libmpi(?:ch|_abi)?\.so[.\d]*)$", maps, re.MULTILINE)
    return Path(found[1]) if found else None


def is_open_mpi(launcher: str) -> bool:
    """Whether the program `launcher` is Open MPI's mpiexec."""
    try:
        answer = subprocess.run(
            [launcher, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return re.search("Open MPI|OpenRTE", answer.stdout) is not None


def find() -> list[str]:
    """The launcher and its options: `HPFPY_MPIEXEC`, else the library's own mpiexec."""
    if chosen := shlex.split(os.environ.get("HPFPY_MPIEXEC", "")):
        if not (program := shutil.which(chosen[0])):
            raise click.ClickException(f"HPFPY_MPIEXEC names {chosen[0]!r}, which is not a program")
        return [program, *chosen[1:]]

    open_mpi = "Open MPI" in library_name()
    library = library_path()
    # The environment's own scripts are not on PATH unless it is activated.
    folders = [library.parents[1] / "bin"] if library and len(library.parents) > 1 else []
    folders += [Path(sysconfig.get_path("scripts")), *map(Path, os.get_exec_path())]
    for folder in folders:
        for name in ("mpiexec", "mpiexec.openmpi" if open_mpi else "mpiexec.mpich"):
            if (program := shutil.which(name, path=folder)) and is_open_mpi(program) == open_mpi:
                return [program, *_open_mpi_options()] if open_mpi else [program]
    raise click.ClickException(
        f"found no mpiexec that belongs to {library_name()}: "
        "put it on PATH, or set HPFPY_MPIEXEC to the launcher to use (such as `srun`)"
    )


def _open_mpi_options() -> list[str]:
    """Have Open MPI accept what MPICH accepts, and pass our settings on to other nodes as MPICH does."""
    options = ["--oversubscribe", "--bind-to", "none"]  # A rank bound to one core could use no threads.
    if os.geteuid() == 0:
        options.append("--allow-run-as-root")
    for name in sorted(os.environ):
        if name.startswith(("HPFPY_", "MPI4PY_", "OPENBLAS_")):
            options += ["-x", name]
    return options


def command(ranks: int, program: Sequence[str]) -> list[str]:
    """The command line that runs `program` on `ranks` ranks."""
    return [*find(), "-n", str(ranks), *program]
