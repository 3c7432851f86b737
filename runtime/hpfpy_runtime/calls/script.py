"""Running a program's main module: once, with rank 0 in control, unless it asks for ranks."""

from __future__ import annotations

import builtins
import contextlib
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from hpfpy_runtime import engine
from hpfpy_runtime.calls import (
    controller,
    function,
    handover,
    interrupts,
    mirrors,
    modules,
    profiling,
    records,
    reports,
    tracebacks,
    verify,
)
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Options
from hpfpy_runtime.data import memory
from hpfpy_runtime.job import faults, startup, threads
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting.sources import Unit

_launched: list[None] = []


def is_spmd(unit: Unit) -> bool:
    return worlds.flag("HPFPY_SPMD") or modules.asks_for_ranks(unit, Path(unit.file).resolve().parent)


def launch(file: str, *args: str) -> NoReturn:
    """What each rank of `hpfpy run` does: what `python FILE ARGS...` would, except that only rank 0
    prints."""
    faulthandler.enable()  # A crash in C then names the Python line.
    if worlds.current().rank != 0:
        _silence()
    _launched.append(None)
    path, module = Path(file), ModuleType("__main__")
    module.__file__, sys.modules["__main__"], sys.argv = os.path.abspath(file), module, [file, *args]
    vars(module)["__builtins__"] = builtins
    sys.path.insert(0, str(root := path.resolve().parent))
    modules.install(root)
    with _ending():
        if source := modules.hpy_beside(path.with_suffix("")):
            built = path.with_suffix(".py")
            if modules.is_hpy(path) or records.is_generated(built) or not built.stat().st_size:
                path = built if records.prevails(built, source) else source
        if records.is_generated(path):
            exec(compile(path.read_bytes(), os.path.abspath(path), "exec", dont_inherit=True), vars(module))
        else:
            unit = modules.read(path)
            main(unit, vars(module), records.options_for(path), modules.types_of(unit))
    sys.exit(0)  # The last call counts, not one that the program made and caught.


def _silence() -> None:
    """Discard this rank's output. Faults still speak, through the original standard error."""
    nowhere = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    os.dup2(nowhere.fileno(), sys.stdout.fileno())
    sys.stderr = nowhere


class _Ended(SystemExit):
    """The ranks have said all that there is to say."""


@contextlib.contextmanager
def _ending() -> Iterator[None]:
    try:
        yield
    except _Ended:
        raise
    except BaseException as error:
        tracebacks.tidy(error)
        _end(faults.ending_of(error))


def _end(ending: faults.Ending) -> None:
    if ending.status:
        faults.leave(ending)
        raise _Ended(ending.status) from None


def main(unit: Unit, namespace: dict[str, Any], options: Options, types: modules.Types) -> None:
    """Collective."""
    if is_spmd(unit):
        if _launched:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            threads.limit_blas()
        with _ending():
            modules.execute(unit, namespace, options, types)
        return
    world = worlds.current()
    if not _launched:
        modules.install(Path(unit.file).resolve().parent)
    is_profiled = "HPFPY_PROFILE" in function.observers()
    with profiling.profiled(None, unit.file) if is_profiled else contextlib.nullcontext():
        if world.rank != 0:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            controller.follow(world)
        else:
            with controller.leading(world) if world.size > 1 else contextlib.nullcontext():
                _lead(unit, namespace, options, types, world)
    _end(controller.shared.pop(_end))


def _lead(
    unit: Unit, namespace: dict[str, Any], options: Options, types: modules.Types, world: worlds.World
) -> None:
    session.is_script, session.stepwise = True, "KeyboardInterrupt" in unit.text
    if "__main__" in modules.imported(unit, Path(unit.file).resolve().parent):
        session.is_imported = True
        handover.keep([namespace])
    session.depth += 1
    session.observer = verify.checked if "HPFPY_VERIFY" in function.observers() else None
    if "HPFPY_EXPLAIN" in function.observers():
        session.observer = function.explaining(session.observer)
    interrupts.listen()
    memory.keep_heap()
    start, ending = time.perf_counter(), faults.Ending()
    try:
        with startup.forbidden(_MISUSE) if world.size > 1 else contextlib.nullcontext():
            modules.execute(unit, namespace, options, types)
    except BaseException as error:
        ending = _reported(error)
    if ending.status and not controller.is_leading() and world.size > 1:
        _end(ending)
    handover.publish()  # For what the program has left to run at its exit, and for mapped files.
    session.plain = True
    sys.stderr.write(reports.summary(time.perf_counter() - start))
    controller.everywhere(_finish, ending)
    for mirror in mirrors.everyone():
        mirror.drop()


def _reported(error: BaseException) -> faults.Ending:
    tracebacks.tidy(error)
    if isinstance(error, SystemExit) or hasattr(error, "render"):
        return faults.ending_of(error)
    handover.keep([sys.excepthook])
    handover.publish()
    faults.show(error)
    return faults.Ending(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)


def _finish(ending: faults.Ending) -> None:
    engine.end_call()
    controller.shared[_end] = ending


_MISUSE = (
    "hpfpy: error: this script runs once, on rank 0, but has come to use MPI. "
    "To run it on every rank, use `hpfpy run --spmd`, or import mpi4py in the script itself"
)
