"""Fixtures for launching MPI jobs, and a cache directory that lasts one test run."""

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest

MPIEXEC = str(Path(sysconfig.get_path("scripts")) / "mpiexec")

# Ranks that sleep while they wait leave the cores to those of other tests.
SETTINGS = {"HPFPY_FORCE_PARALLEL": "1", "HPFPY_CHECK_PLANS": "1", "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}

# The threads of each rank, by the number of ranks, so that no test depends on the number of cores.
THREADS = {1: 3, 2: 2}


@pytest.fixture(scope="session", autouse=True)
def session_cache(tmp_path_factory):
    """Keep tests out of the user's cache. Each xdist worker gets its own."""
    with pytest.MonkeyPatch.context() as patch:
        directory = tmp_path_factory.mktemp("cache")
        patch.setenv("HPFPY_CACHE", str(directory))
        yield directory


class Job(subprocess.Popen):
    """A command in a process group of its own, with its output captured. None in `env` unsets a variable."""

    def __init__(self, command, env=None, cwd=None):
        environment = os.environ | SETTINGS | (env or {})
        super().__init__(
            [str(word) for word in command],
            # Tests that run in the background of a shell ignore Ctrl-C, and so would their children.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            env={name: str(value) for name, value in environment.items() if value is not None},
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def finish(self, timeout=120, check=True):
        """Wait for the end. Fails the test on a time-out and, if `check`, on a failing status."""
        try:
            stdout, stderr = self.communicate(timeout=timeout)
            problem = f"exit status {self.returncode}" if check and self.returncode else None
        except subprocess.TimeoutExpired:
            stdout, stderr = self.stop()
            problem = f"no end after {timeout} s"
        if problem:
            report = f"{problem}: {' '.join(self.args)}\n--- stdout\n{stdout}\n--- stderr\n{stderr}"
            pytest.fail(report, pytrace=False)
        return subprocess.CompletedProcess(self.args, self.returncode, stdout, stderr)

    def stop(self):
        # Ranks have process groups of their own, so the launcher first gets the chance to end them.
        for ending in (signal.SIGTERM, signal.SIGKILL):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, ending)
            with contextlib.suppress(subprocess.TimeoutExpired):
                return self.communicate(timeout=5)
        return "", ""


@pytest.fixture(scope="session")
def start():
    """`start(command, env=None, cwd=None)` returns a running Job, which cannot outlive the tests."""
    jobs = []

    def start_job(command, env=None, cwd=None):
        jobs.append(Job(command, env, cwd))
        return jobs[-1]

    yield start_job
    for job in jobs:
        if job.poll() is None:
            job.stop()


@pytest.fixture(scope="session")
def mpi_command(tmp_path_factory):
    """`mpi_command(ranks, script, *args)` is the command line that the `mpi` fixture runs."""
    directory = tmp_path_factory.mktemp("scripts")
    numbers = itertools.count()

    def command(ranks, script, *args):
        if isinstance(script, str) and ("\n" in script or not script.endswith((".py", ".hpy"))):
            path = directory / f"script{next(numbers)}.py"
            path.write_text(textwrap.dedent(script), encoding="utf-8")
            script = path
        return [MPIEXEC, "-n", ranks, sys.executable, script, *args]

    return command


@pytest.fixture(scope="session")
def mpi(start, mpi_command):
    """`mpi(ranks, script, *args)` runs a Python file, or source text, and returns the CompletedProcess.

    An uncaught exception on any rank ends the job, provided that the script imports `hpfpy_runtime`.
    """

    def run(ranks, script, *args, env=None, timeout=120, check=True, cwd=None):
        env = {"HPFPY_THREADS": THREADS.get(ranks, 1)} | (env or {})
        return start(mpi_command(ranks, script, *args), env, cwd).finish(timeout, check)

    return run


@pytest.fixture(scope="session")
def cli(start):
    """`cli(*args)` runs the `hpfpy` command in a new process and returns the CompletedProcess."""

    def run(*args, env=None, timeout=120, check=True, cwd=None):
        return start([sys.executable, "-m", "hpfpy", *args], env, cwd).finish(timeout, check)

    return run
