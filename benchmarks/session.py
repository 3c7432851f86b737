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
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from hpfpy.cli import launcher
from hpfpy_runtime.job import startup

Row = dict[str, Any]

_THREADS = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "HPFPY_THREADS",
)

_POLL = 0.1


class Session:
    """`directory` holds the session's files, and all ranks must be able to reach it.

    `command` starts MPI jobs, given `-n P`; without one, they start as in `hpfpy run`. Results that
    later sessions may use again go to `keep`.
    """

    def __init__(
        self, directory: Path, timeout: float, command: Sequence[str] = (), keep: Path | None = None
    ) -> None:
        self.directory, self.timeout, self.command = directory, timeout, command
        self.keep = keep or directory

    def run(self, function: str, *arguments: object, **options: Any) -> list[Row]:
        return list(self.stream(function, *arguments, **options))

    def stream(
        self,
        function: str,
        *arguments: object,
        ranks: int | None = None,
        threads: int = 1,
        env: Mapping[str, str] | None = None,
    ) -> Iterator[Row]:
        """The rows of "module.function" as they come, from `ranks` ranks or from a process without MPI.

        If it fails, or a row takes longer than `timeout`, the last is {"error": reason, "log": output}.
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
        yield from self._follow(command, job.with_suffix(".rows"), job.with_suffix(".log"))

    def _follow(self, command: list[str], results: Path, log: Path) -> Iterator[Row]:
        results.touch()
        with log.open("w") as output:
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            seen, latest, status = 0, time.monotonic(), None
            while status is None and time.monotonic() < latest + self.timeout:
                time.sleep(_POLL)
                status = process.poll()
                for line in results.read_text().split("\n")[seen:-1]:
                    yield json.loads(line)
                    seen, latest = seen + 1, time.monotonic()
        finally:
            process.terminate()  # Unlike a kill, this lets a launcher end its ranks.
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
        if status != 0:
            problem = f"no end after {self.timeout:g} s" if status is None else f"exit status {status}"
            text = log.read_text(errors="replace")[-6000:]
            causes = [line for line in text.splitlines() if "Error" in line or "error:" in line]
            yield {"error": f"{problem}: {causes[-1].strip()}" if causes else problem, "log": text}


def _serve(job: Path) -> None:
    function, arguments = pickle.loads(job.read_bytes())
    module, name = function.split(".")
    for row in getattr(importlib.import_module(f"hpfpy.benchmarks.{module}"), name)(*arguments):
        if (everyone := startup.running()) is None or everyone.rank == 0:
            with job.with_suffix(".rows").open("a") as results:
                results.write(json.dumps(row) + "\n")


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
