"""What the launcher says about this process, read from the environment before MPI starts."""

import os
import re
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Launch:
    launcher: str
    rank: int
    size: int
    ranks_on_node: int | None
    """Only for use before MPI starts; see `node`."""


OPEN_MPI = "Open MPI's mpiexec"
MPICH = "an MPICH-style launcher"
SLURM = "Slurm's srun"

# The variables for rank, size and ranks on this node. Slurm is last: an mpiexec may run inside its step.
_LAUNCHERS: tuple[tuple[str, str, str, list[str]], ...] = (
    (OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ["OMPI_COMM_WORLD_LOCAL_SIZE"]),
    (MPICH, "PMI_RANK", "PMI_SIZE", ["MPI_LOCALNRANKS", "PALS_LOCAL_SIZE", "PMI_LOCAL_SIZE"]),
    (SLURM, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", []),
)


def detect() -> Launch | None:
    """How this process was started, or None if not by a launcher."""
    for launcher, rank_name, size_name, local_names in _LAUNCHERS:
        rank, size = _number(rank_name), _number(size_name)
        # The shell of `srun --pty` has a step's variables, but what is typed into it runs alone.
        interactive = launcher == SLURM and "SLURM_PTY_PORT" in os.environ
        if rank is not None and size is not None and not interactive:
            local = next(filter(None, map(_number, local_names)), None)
            return Launch(launcher, rank, size, local or _slurm_tasks_here())
    return None


def directly_under_slurm() -> bool:
    """Whether srun started this process, rather than MPICH's mpiexec inside a step."""
    return "SLURM_STEP_NUM_TASKS" in os.environ and "MPI_LOCALNRANKS" not in os.environ


def is_alone() -> bool:
    """Whether there is no trace of any launcher, even of one that `detect` does not know."""
    traces = re.compile("PMI|OMPI_COMM|SLURM_PROCID|PALS_|ALPS_|JSM_|FLUX_|MV2_COMM|MPIRUN_|MPI_LOCAL")
    return not any(map(traces.match, os.environ))


def waiting_job() -> Launch | None:
    """The job whose other ranks would wait for this very process in MPI_Init, unknown to their launcher.

    The subprocesses of a rank inherit its variables, so they are told apart by their ancestors.
    """
    job = detect()
    if job is None or job.size == 1 or not ("PMI_FD" in os.environ or "PMI_PORT" in os.environ):
        return None
    try:
        ancestor = Path(f"/proc/{os.getppid()}")
        while b"\0PMI_RANK=" in b"\0" + (ancestor / "environ").read_bytes():
            if "python" in (ancestor / "exe").readlink().name:
                return None
            ancestor = ancestor.with_name((ancestor / "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None
    return job


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def _slurm_tasks_here() -> int | None:
    """Slurm lists the tasks of each node in order, as in "1,32(x3)"."""
    node = _number("SLURM_NODEID") or 0
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        node -= int(repeats or 1)
        if node < 0:
            return int(tasks)
    return None


def cpus(process: int = 0) -> frozenset[int]:
    """The CPUs that a process (0: this one) may run on."""
    try:
        return frozenset(os.sched_getaffinity(process))
    except (AttributeError, OSError):
        return frozenset(range(os.cpu_count() or 1))


def cores(process: int = 0) -> int:
    return len(cpus(process))


def node_cores() -> int:
    """How many CPUs the ranks of this node share. A rank may be bound to one; its launcher is not."""
    return max(cores(), cores(os.getppid()))
