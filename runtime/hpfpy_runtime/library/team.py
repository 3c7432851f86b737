"""Running a library's calls side by side on the kernels' own threads. Libraries release the GIL."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeVar

import numpy as np

from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.execute import executor, queue

T = TypeVar("T")

_Work = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.c_int)
_Share = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)
_perform = _Work(lambda work, thread: work())


class _Offer(ctypes.Structure):
    """`hp_offer` of executor.h."""

    _fields_ = (("work", _Work), ("subject", ctypes.py_object), ("threads", ctypes.c_int))


class Team:
    """The threads of this rank, reached through any `library` of kernels."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self.library = library

    def size_for(self, elements: float, each: float) -> int:
        """How many threads to use, if one is worth waking for `each` elements."""
        pending = queue.current()
        return (
            pending.threads
            if pending.world.force_parallel
            else int(min(pending.threads, elements // each)) or 1
        )

    def map(self, function: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
        """`function` of each item. Of several exceptions, the first item's is raised."""
        results: dict[int, T] = {}
        errors: dict[int, BaseException] = {}
        waiting = list(reversed(range(len(items))))

        def work() -> None:
            with np.errstate(all="ignore"), contextlib.suppress(IndexError):
                while not errors:
                    number = waiting.pop()
                    try:
                        results[number] = function(items[number])
                    except BaseException as error:
                        errors[number] = error

        if min(threads, len(items)) > 1:
            offer = _Offer(_perform, work, min(threads, len(items)))
            _share(self.library)(executor.pool(self.library), ctypes.addressof(offer))
        else:
            work()
        if errors:
            raise errors[min(errors)]
        if len(results) < len(items):  # ctypes swallows what is raised between two items.
            raise KeyboardInterrupt
        return [results[number] for number in range(len(items))]


@cache
def _share(library: ctypes.CDLL) -> Any:
    return _Share(address_of(library.hp_share))


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextlib.contextmanager
def serial_blas() -> Iterator[None]:
    """Keep BLAS from starting threads of its own inside ours."""
    with _blas().limit(limits=1):
        yield
