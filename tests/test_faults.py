"""Every fault ends the job by itself, with one message and a failing status."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

TIMEOUT = 60

# `python faulty.py WHO FAULT OTHERS`: the ranks in WHO commit the fault, and the rest carry on with OTHERS.
FAULTY = """
import os, sys, time
who, fault, others = sys.argv[1:]
import hpfpy_runtime as rt
if str(int(os.environ["PMI_RANK"])) in who:
    exec(fault)
else:
    exec(others)
"""
START = "rt.rank();"
OWN = "from mpi4py import MPI;"
OWN_HOOK = "sys.excepthook = sys.__excepthook__;"
BOOM = "raise ValueError('bo' + 'om')"
CALL = "rt.should_stop()"
BARRIER = "from mpi4py import MPI; MPI.COMM_WORLD.Barrier()"
SLEEP = "time.sleep(600)"
SPLIT = "from mpi4py import MPI; c = MPI.COMM_WORLD.Split(rt.rank() > 0); u = rt.use(c); u.__enter__();"
LEFT = "rank 1 of 3 ended while other ranks still needed it"

FAULTS = {
    # name: ranks at fault, their fault, what the others do, status, text that appears once
    "exception, others in a call": ("1", START + BOOM, CALL, 1, "ValueError: boom"),
    "exception, others in their own MPI": ("1", START + BOOM, START + BARRIER, 1, "ValueError: boom"),
    "exception, others done": ("2", START + BOOM, START, 1, "rank 2 of 3 failed"),
    "exception on all": ("012", START + BOOM, "", 1, "ValueError: boom"),
    "exception on two": ("12", START + BOOM, CALL, 1, "ValueError: boom"),
    "exception on a sub-communicator": ("2", SPLIT + BOOM, SPLIT + CALL, 1, "rank 2 of 3 failed"),
    "exception before MPI starts": ("1", BOOM, CALL, 1, "ValueError: boom"),
    "exception before MPI starts, on all": ("012", BOOM, "", 1, "ValueError: boom"),
    "exception before MPI starts, others busy": ("0", BOOM, SLEEP, None, "ValueError: boom"),
    "exit, others busy": ("1", START + "sys.exit(3)", START + SLEEP, 3, "rank 1 of 3 exited with status 3"),
    "clean exit, others in a call": ("1", START + "sys.exit()", CALL, 1, LEFT),
    "clean exit before MPI starts": ("1", "sys.exit()", CALL, 1, LEFT),
    "raised SystemExit": ("1", START + "raise SystemExit(1)", CALL, 1, LEFT),
    "raised SystemExit before the first call": ("1", OWN + "raise SystemExit(1)", OWN + CALL, 1, LEFT),
    "exception, the program's own hook": ("1", START + OWN_HOOK + BOOM, START + SLEEP, 1, "ValueError: boom"),
    "killed": ("1", START + "os.kill(os.getpid(), 9)", CALL, None, "Killed"),
    "different calls": (
        "1",
        "rt.zeros(4)",
        "rt.zeros(5)",
        1,
        "ValueError: a collective call must be the same",
    ),
}

HARMLESS = {
    "an idle rank exits": ("1", START + "sys.exit()", START + "time.sleep(3)"),
    "others finalize by hand": ("1", START + "sys.exit()", START + "from mpi4py import MPI; MPI.Finalize()"),
    "all exit before the first call": ("012", OWN + "sys.exit()", ""),
    "a caught exit": ("1", START + "\ntry: sys.exit(3)\nexcept SystemExit: pass", START + "time.sleep(3)"),
    "a rank's subprocess fails": (
        "1",
        "import subprocess; child = [sys.executable, '-c', 'import hpfpy_runtime; 1 / 0'];"
        "assert subprocess.run(child, capture_output=True, close_fds=False).returncode == 1;" + CALL,
        CALL,
    ),
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "faulty.py"
    path.write_text(FAULTY)
    return path


@pytest.fixture(scope="module")
def outcomes(mpi, faulty):
    """All scenarios as futures. They spend their time waiting, so a few run at once."""
    with ThreadPoolExecutor(4) as pool:
        yield {
            name: pool.submit(mpi, 3, faulty, *scenario[:3], timeout=TIMEOUT, check=False)
            for name, scenario in (FAULTS | HARMLESS).items()
        }


@pytest.mark.parametrize("name", FAULTS)
def test_fault_ends_the_job_with_one_message(outcomes, name):
    *_, status, text = FAULTS[name]
    result = outcomes[name].result()
    output = result.stdout + result.stderr
    assert result.returncode == status if status else result.returncode != 0, output
    assert output.count(text) == 1, output
    assert output.count("Traceback") <= 1, output


@pytest.mark.parametrize("name", HARMLESS)
def test_harmless_ending_is_left_alone(outcomes, name):
    result = outcomes[name].result()
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(
    ("who", "fault", "status", "text"),
    [
        ("1", BOOM, 1, "ValueError: boom"),
        ("01", "sys.exit('no input')", 1, "no input"),
        ("1", "raise SystemExit(4)", 4, "rank 1 of 2 exited with status 4"),
    ],
)
def test_fault_under_hpfpy_run(cli, faulty, who, fault, status, text):
    result = cli("run", "-n", 2, faulty, who, fault, CALL, timeout=TIMEOUT, check=False)
    assert result.returncode == status
    assert result.stderr.count(text) == 1
    assert "program.py" not in result.stderr


def test_caught_exit_under_hpfpy_run(cli, faulty):
    assert cli("run", "-n", 2, faulty, *HARMLESS["a caught exit"][:2], "", timeout=TIMEOUT).stderr == ""


@pytest.mark.parametrize("launcher", ["mpiexec", "hpfpy run"])
def test_ctrl_c_reaches_ranks_that_are_inside_mpi(start, mpi_command, faulty, launcher):
    wait = "rt.should_stop(); print('ready'); from mpi4py import MPI; MPI.COMM_WORLD.Recv(bytearray(1))"
    command = mpi_command(2, faulty, "01", wait, "")
    if launcher == "hpfpy run":
        command = [sys.executable, "-m", "hpfpy", "run", "-n", 2, faulty, "01", wait, ""]
    job = start(command)
    assert job.stdout.readline().startswith("ready")
    job.send_signal(signal.SIGINT)
    result = job.finish(TIMEOUT, check=False)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr


def test_sigusr1_to_the_launcher_stops_all_ranks_at_the_same_step(start, mpi_command):
    script = """
        import itertools, hpfpy_runtime as rt
        from mpi4py import MPI
        for step in itertools.count():
            if rt.should_stop():
                break
            if step == 0 and rt.rank() == 0:
                print("ready")
        assert step > 0 and len(set(MPI.COMM_WORLD.allgather(step))) == 1 and rt.should_stop()
    """
    job = start(mpi_command(2, script))
    assert job.stdout.readline() == "ready\n"
    job.send_signal(signal.SIGUSR1)
    job.finish(TIMEOUT)


def test_sigusr1_to_one_rank_reaches_all_and_the_programs_own_handler(mpi):
    script = """
        import signal, hpfpy_runtime as rt
        heard = []
        signal.signal(signal.SIGUSR1, lambda *_: heard.append(1))
        assert not rt.should_stop()
        if rt.rank() == 1:
            signal.raise_signal(signal.SIGUSR1)
        assert rt.should_stop() and len(heard) == rt.rank()
    """
    mpi(2, script, timeout=TIMEOUT)


@pytest.mark.parametrize(
    "variables",
    [
        {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 4},
        {"SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 4},
    ],
    ids=["Open MPI", "srun without PMI"],
)
def test_foreign_launcher_is_refused(start, variables):
    program = "import hpfpy_runtime as rt; print(rt.size())"
    result = start([sys.executable, "-c", program], variables).finish(TIMEOUT, check=False)
    assert (result.returncode, result.stdout) == (1, "")
    assert "the launcher does not belong to the MPI library" in result.stderr
