"""What each rank of `hpfpy run` executes: `python -P -m hpfpy_runtime.job.program CODE NAME [ARGS...]`.

It runs the Python file CODE as `python NAME ARGS...` would, except that only rank 0 prints.
"""

import faulthandler
import os
import signal
import sys
from pathlib import Path
from types import ModuleType

from hpfpy_runtime.job import faults, threads, world


def main(code: str, *argv: str) -> int:
    faulthandler.enable()  # a crash in C then names the Python line
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if world.current().rank != 0:
        _silence()
    threads.limit_blas()

    module = ModuleType("__main__")
    module.__file__ = os.path.abspath(code)
    sys.modules["__main__"] = module
    sys.argv = list(argv)
    sys.path.insert(0, str(Path(argv[0]).resolve().parent))
    ending = faults.Ending()
    try:
        exec(compile(Path(code).read_bytes(), module.__file__, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        assert error.__traceback__ is not None
        ending = faults.ending_of(error.with_traceback(error.__traceback__.tb_next))
    if ending.status:
        faults.leave(ending)
    return ending.status


def _silence() -> None:
    """Discard this rank's output. Faults still speak, through the original standard error."""
    nowhere = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    os.dup2(nowhere.fileno(), sys.stdout.fileno())
    sys.stderr = nowhere


if __name__ == "__main__":
    status = main(*sys.argv[1:])
    sys.exit(status)  # the last call counts, not one that the program made and caught
