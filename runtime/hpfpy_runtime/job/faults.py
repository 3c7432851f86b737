"""How a job ends: promptly, with one message and a failing status, whichever rank fails.

Left alone, a rank that raises or exits would wait in MPI_Finalize while the others wait for its messages.
Here every rank that leaves answers a last roll call (see `agreement`). If all are leaving, one speaks for
them and they finish in order. Otherwise one speaks and aborts the job.
"""

from __future__ import annotations

import atexit
import contextlib
import dis
import io
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

from hpfpy_runtime.job import launch, startup, stopping, world
from hpfpy_runtime.job.agreement import PATIENCE, RollCall

if TYPE_CHECKING:
    from mpi4py import MPI

# How long a failed rank waits to learn whether the others fail too.
GRACE = 2.0

on_success: list[Callable[[], None]] = []
"""Called on every rank, while MPI still runs, if all ranks end without a fault."""


@dataclass(frozen=True, slots=True)
class Ending:
    """Why a rank leaves: its exit status, what to print once, and what to call it if not all ranks do."""

    status: int = 0
    report: str = ""
    headline: str = "ended while other ranks still needed it in a collective call"

    def message(self, rank: int, size: int) -> str:
        return f"hpfpy: rank {rank} of {size} {self.headline}{':' if self.report else ''}\n{self.report}"


def ending_of(error: BaseException) -> Ending:
    """What it means for a program to end with `error`."""
    if isinstance(error, SystemExit):
        if error.code is None or error.code == 0:
            return Ending()
        if isinstance(error.code, int):
            return Ending(error.code % 256 or 1, "", f"exited with status {error.code}")
        return Ending(1, f"{error.code}\n", "exited with status 1")
    if isinstance(error, KeyboardInterrupt):
        return Ending(128 + signal.SIGINT, "hpfpy: interrupted\n", "was interrupted")
    render = getattr(error, "render", None)
    if render is not None and type(error).__module__.startswith("hpfpy"):
        # These errors are about the user's program or profile, which a traceback would not show.
        return Ending(1, render().rstrip("\n") + "\n", "failed")
    with contextlib.redirect_stderr(io.StringIO()) as text:
        _guard.python_excepthook(type(error), error, error.__traceback__)
    return Ending(1, text.getvalue(), "failed")


def show(error: BaseException) -> None:
    """Print an error that ends the program, as Python would."""
    if sys.excepthook == _guard.excepthook:
        traceback.print_exception(error)
    else:
        sys.excepthook(type(error), error, error.__traceback__)


def leave(ending: Ending) -> None:
    """Report `ending` once for all ranks, and return unless the job has to be aborted."""
    first_time = not _guard.left and os.getpid() == _guard.process
    _guard.left = True
    if first_time and "mpi4py.MPI" not in sys.modules and (job := launch.waiting_job()):
        _join_late(job, ending)
    everyone = startup.running()
    if first_time and everyone is not None and everyone.Get_size() > 1:
        _leave_job(everyone, ending)
    else:
        _write(ending.report)
        for hook in on_success if first_time and not ending.status else ():
            hook()


def _leave_job(everyone: MPI.Intracomm, ending: Ending) -> None:
    rank, size = everyone.Get_rank(), everyone.Get_size()
    if not ending.status and not world.live and _guard.cut_short():
        _meet_first_call(everyone)
    answered = _last_roll_calls(ending)
    my_turn = all(roll.speaker == roll.world.rank for roll in answered)
    message = ending.message(rank, size)
    if not any(roll.anyone_staying for roll in answered):
        if not ending.status:
            for hook in on_success if all(roll.first_raised is None for roll in answered) else ():
                hook()
            return
        if whole := next((roll for roll in answered if roll.world.size == size), None):
            if whole.speaker == whole.world.rank:
                _write(ending.report if whole.unanimous else message)
            return
        time.sleep(_stagger(rank))
    if not my_turn:
        time.sleep(PATIENCE / 2)
    _write(message)
    time.sleep(0.1)  # the launcher drops output that it has not yet forwarded
    everyone.Abort(ending.status or 1)


def _meet_first_call(everyone: MPI.Intracomm) -> None:
    """Join ranks that are making their first collective call, so that they get to hear the goodbye.

    The wait is bounded, because they may never make one, nor even import the runtime.
    """
    comm, request = everyone.Idup()
    deadline = time.monotonic() + PATIENCE / 2
    while not request.Test():
        if time.monotonic() > deadline:
            return
        time.sleep(0.001)
    world.adopt(comm)


def _last_roll_calls(ending: Ending) -> list[RollCall]:
    """Say goodbye on every communicator, and return the roll calls that were answered in time.

    A rank that has not failed waits as long as it takes, as it would in MPI_Finalize, but asleep.
    """
    topic = f"{ending.status} {ending.report}".encode(errors="replace")
    groups = [group for group in world.live if group.size > 1]
    _guard.roll_calls = [RollCall(group, topic, leaving=True, raised=ending.status != 0) for group in groups]
    begin = time.monotonic()
    while True:
        answered = [roll for roll in _guard.roll_calls if roll.request.Test()]
        waited = time.monotonic() - begin
        if len(answered) == len(groups) or any(roll.anyone_staying for roll in answered):
            return answered
        if ending.status and waited > GRACE:
            return answered
        time.sleep(min(0.02, waited / 20))


def _stagger(rank: int) -> float:
    """A delay that lets the lowest of several failed ranks end the job before the others speak too."""
    return 0.5 * math.log2(1 + rank)


def _join_late(job: launch.Launch, ending: Ending) -> None:
    """Start MPI only to say goodbye: MPICH's launcher lets the others wait in MPI_Init for ever."""
    if not ending.status:
        world.whole_job()
        return
    # The others may be far from MPI_Init, and no thread of ours runs during it. A process keeps the time.
    timer = os.fork()
    if timer == 0:
        time.sleep(2 * GRACE + _stagger(job.rank))
        if os.getppid() == _guard.process:
            os.write(2, ending.message(job.rank, job.size).encode(errors="replace"))
            time.sleep(0.1)
            os.kill(_guard.process, signal.SIGKILL)
        os._exit(0)
    try:
        world.whole_job()
    finally:
        os.kill(timer, signal.SIGKILL)
        os.waitpid(timer, 0)


def _write(text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stdout.flush()
    if text and sys.__stderr__ is not None:
        sys.__stderr__.write(text)
        sys.__stderr__.flush()


class _Guard:
    """The hooks through which this process's end is noticed."""

    def __init__(self) -> None:
        self.process = os.getpid()
        self.left = False
        self.roll_calls: list[RollCall] = []  # MPI writes to them until the process is gone
        self.python_excepthook = sys.excepthook
        self._python_exit = sys.exit
        self._exit_status: Any = None
        self._finalizing_by_hand = False
        self._outermost = sys._current_frames().get(threading.main_thread().ident or 0)
        while self._outermost is not None and self._outermost.f_back is not None:
            self._outermost = self._outermost.f_back

    def cut_short(self) -> bool:
        """Whether the program, now over, was ended by an exception such as SystemExit."""
        frame = self._outermost
        if frame is None or self._finalizing_by_hand:
            return False
        return not dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")

    def watch_job(self) -> None:
        """The hooks that only a job of several ranks needs."""
        sys.exit = self.exit
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(line_buffering=True)  # an abort does not flush
        # Python's own handler would not run while the rank is inside MPI or a kernel.
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)

    def on_start(self, everyone: MPI.Intracomm) -> None:
        from mpi4py import MPI

        stopping.listen()  # MPI_Init may have taken the signal
        if everyone.Get_size() > 1:
            self.watch_job()
        # MPI_Finalize deletes this attribute first, which reveals a program that calls it by hand.
        MPI.COMM_SELF.Set_attr(MPI.Comm.Create_keyval(delete_fn=self.at_finalize), None)

    def excepthook(
        self, kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        if sys.flags.inspect or hasattr(sys, "ps1"):
            self.python_excepthook(kind, error, trace)
        else:
            leave(ending_of(error))

    def exit(self, status: Any = None, /) -> NoReturn:
        """`sys.exit`, remembered: Python shows SystemExit to no hook."""
        if threading.current_thread() is threading.main_thread():
            self._exit_status = status
        self._python_exit(status)

    def at_finalize(self, *attribute: object) -> None:
        self._finalizing_by_hand = True
        self.at_exit()

    def at_exit(self) -> None:
        leave(self._silent_ending())
        if os.getpid() == self.process and startup.running():
            while world.live:
                world.live[-1].close()

    def _silent_ending(self) -> Ending:
        """How the program ended, going by the traces left. Python has printed whatever there was to print."""
        if not self.cut_short():
            return Ending()
        if self._exit_status:
            ending = ending_of(SystemExit(self._exit_status))
            return Ending(ending.status, "", ending.headline)
        # An exception that went to a hook which the program put in place of ours.
        trace = getattr(sys, "last_traceback", None)
        if trace is not None and trace.tb_frame is self._outermost:
            return Ending(1, "", "failed")
        return Ending()


_guard = _Guard()


def install() -> None:
    """Prepare this process for faults. Runs when the runtime is imported, and does not start MPI."""
    sys.excepthook = _guard.excepthook
    atexit.register(_guard.at_exit)
    startup.on_start.append(_guard.on_start)
    startup.yield_when_crowded()
    stopping.listen()
    job = launch.detect()
    if job and job.size > 1:
        _guard.watch_job()
