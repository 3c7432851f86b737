"""Running measurements in processes of their own, so that a crash or a hang loses only one of them.

A measurement is a generator of rows. `Session.run` starts this module as a script to call it.
"""

from __future__ import annotations

import importlib
import json
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hpfpy.cli import launcher

Row = dict[str, Any]

_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")


class Session:
    """`directory` holds the session's files, and all ranks must be able to reach it.

    `command` starts MPI jobs, given `-n P`; without one, they start as in `hpfpy run`.
    """

    def __init__(self, directory: Path, timeout: float, command: Sequence[str] = ()) -> None:
        self.directory, self.timeout, self.command = directory, timeout, command

    def run(
        self,
        function: str,
        *arguments: object,
        ranks: int | None = None,
        threads: int = 1,
        env: Mapping[str, str] | None = None,
    ) -> list[Row]:
        """Collect the rows of "module.function", on `ranks` ranks or without MPI.

        If it fails or runs out of time, the last row is {"error": reason, "log": its output}.
        """
        job = Path(tempfile.mkdtemp(prefix="job-", dir=self.directory)) / "call.pickle"
        job.write_bytes(pickle.dumps((function, arguments)))
        # A cache of our own keeps compile times honest.
        settings = {
            "HPFPY_CACHE": str(self.directory / "cache"),
            **dict.fromkeys(_THREADS, str(threads)),
            **(env or {}),
        }
        # Launchers differ in which variables they pass to other nodes.
        command = ["env", *map("=".join, settings.items()), sys.executable, "-P", "-m", __name__, str(job)]
        if ranks:
            command = (
                [*self.command, "-n", str(ranks), *command]
                if self.command
                else launcher.command(ranks, command)
            )
        problem = self._wait(command, job.with_suffix(".log"))

        results = job.with_suffix(".rows")
        rows = [json.loads(line) for line in results.read_text().splitlines()] if results.exists() else []
        if problem:
            log = job.with_suffix(".log").read_text(errors="replace")[-6000:]
            causes = [line for line in log.splitlines() if "Error" in line or "error:" in line]
            rows.append({"error": f"{problem}: {causes[-1].strip()}" if causes else problem, "log": log})
        return rows

    def _wait(self, command: list[str], log: Path) -> str | None:
        with log.open("w") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            return f"exit status {process.returncode}" if process.wait(self.timeout) else None
        except subprocess.TimeoutExpired:
            return f"no end after {self.timeout:g} s"
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()


def _serve(job: Path) -> None:
    function, arguments = pickle.loads(job.read_bytes())
    module, name = function.split(".")
    for row in getattr(importlib.import_module(f"hpfpy.benchmarks.{module}"), name)(*arguments):
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or mpi.COMM_WORLD.rank == 0:
            with job.with_suffix(".rows").open("a") as results:
                results.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
