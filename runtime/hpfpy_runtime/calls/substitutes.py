"""Calls that rewritten code makes in another way than written."""

from __future__ import annotations

import builtins
import functools
import os
import signal
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, handover, mirrors, streams
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import DTYPES
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.data import files, npy
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting.control import is_hidden


def instead_of(hooks: Any, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """What to call, with no arguments, in place of a library's function. None if that will do."""
    if hasattr(callee, "is_collective"):
        return partial(callee, *args, **keywords)
    if hooks.routine.is_module and (made := _in_module(hooks.function.__globals__, callee, args)):
        handover.everything()
        return made
    if getattr(callee, "__name__", "") == "resize" and isinstance(
        array := getattr(callee, "__self__", None), np.ndarray
    ):
        handover.keep([array])  # NumPy counts the references to it, so ours must go.
        handover.lend(handover.reach([array]))
        return partial(_resize, callee, args, keywords)
    if callee is signal.signal and len(args) == 2 and callable(args[1]):
        session.stepwise = True
        handover.keep(args[1:])
        return partial(callee, args[0], postponing(args[1]))
    is_named = bool(args) and issubclass(type(args[0]), str | os.PathLike) and not keywords
    is_shared = is_named and worlds.current().size > 1
    if callee is np.save and len(args) == 2 and type(args[1]) is np.ndarray and not args[1].dtype.hasobject:
        if is_shared and (save := saver(*args)):
            return save
        handover.show(args[1])
        return partial(callee, *args, **keywords)
    if callee is np.load and len(args) == 1 and is_shared:
        return _loader(args[0])
    if (callee is np.array or callee is np.asarray) and len(args) == 1 and not keywords:
        return streams.reader(args[0], ...)
    return streams.creator(callee, args, keywords) if "data" in keywords else None


def _resize(method: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """NumPy would take a temporary of the twin for a second holder of the array, and from Python 3.14 on the
    bound method too. It also refuses an array with a weak reference."""
    model = np.empty(0)
    bound: Any = model.resize
    handover.forget(method.__self__)
    others = sys.getrefcount(method.__self__) - sys.getrefcount(bound.__self__)
    variables = sys._getframe(1).f_locals
    is_held_once = others <= sum(is_hidden(name) and v is method.__self__ for name, v in variables.items())
    if sys.version_info < (3, 13):
        variables.clear()
    try:
        return method(*args, **{"refcheck": not is_held_once} | keywords)
    finally:
        handover.keep([method.__self__])


def _in_module(names: dict[str, Any], callee: Any, args: tuple[Any, ...]) -> Callable[[], Any] | None:
    """The twin of a module is a function, whose own variables are not the module's."""
    if (callee is builtins.locals or callee is builtins.vars) and not args:
        return lambda: names
    if callee is builtins.dir and not args:
        return partial(sorted, names)
    if (callee is builtins.eval or callee is builtins.exec) and len(args) == 1:
        return partial(callee, args[0], names)
    return None


def postponing(handler: Callable[..., Any]) -> Callable[..., Any]:
    """A signal handler that runs between stretches, when all that it can reach is current."""

    @functools.wraps(handler)
    def serve(*args: Any) -> Any:
        if session.busy or (controller.is_in_charge() and not controller.is_leading()):
            return session.postponed.append(partial(serve, *args))
        handover.publish()
        return handler(*args)

    return serve


def saver(path: Any, array: Any, key: str | None = None) -> Callable[[], None] | None:
    """`np.save`, with each rank writing its part, if the array is spread over them."""
    if type(array) is not np.ndarray:
        return None
    if key is not None:
        source = streams.spread(array)
        return source and partial(controller.everywhere, _save_dataset, os.fspath(path), source, key)
    where, reverse = Geometry.of(array), tuple(reversed(range(array.ndim)))
    for mirror in session.mirrors.get(id(owner_of(array)), ()):
        if mirror.stale and mirror.where in (where, where.transposed(reverse)):
            options = (mirror.where != where, array.flags.f_contiguous and not array.flags.c_contiguous)
            return partial(controller.everywhere, _save, os.fspath(path), mirror.number, *options)
    return None


def _save(path: str, number: Hashable, transposed: bool, fortran_order: bool) -> None:
    engine.flush()
    npy.save_buffer(path, controller.shared[number], transposed, fortran_order)


def _save_dataset(path: str, source: streams.Spread, key: str) -> None:
    files.save_dataset(path, source.buffer(), key)


def _loader(path: Any) -> Callable[[], Any] | None:
    header = npy.loadable(path)
    if header is None or header.dtype not in DTYPES or not header.shape:
        return None

    def load() -> Any:
        number, order = next(controller.numbers), tuple(range(len(header.shape)))
        controller.everywhere(_load, os.fspath(path), number, header.fortran_order)
        array = mirrors.adopt(
            controller.shared[number], number, order[::-1] if header.fortran_order else order
        )
        handover.own(array)
        return array

    return load


def _load(path: str, number: Hashable, transposed: bool) -> None:
    controller.shared[number] = npy.load_buffer(path, transposed=transposed)
