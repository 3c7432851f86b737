"""Direct code that is all of a function, and is called on NumPy's own arrays in a few microseconds."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.execute import queue
from hpfpy_runtime.execute.direct import ARRAY_WORDS, GIVEN, MAX_SEEN, Direct, Ending, Run
from hpfpy_runtime.job import floating

_CODES = {"b": "?", "c8": "ff", "c16": "dd"}


class Whole(Direct):
    """Its inputs come first among its arrays and among its scalars, and each way out is an `Ending`."""

    def __call__(self, call: object, arrays: tuple[NDArray[Any], ...], *scalars: Any) -> Any:
        """The arrays are in C order. A complex number is two `scalars`. Only for a single rank."""
        pending, run = queue.current(), getattr(self._local, "run", None)
        if run is None or run.pending is not pending or run.state.threads != pending.threads:
            run = self._local.run = _WholeRun(self, pending)
        return run.call(call, arrays, scalars)


class _WholeRun(Run):
    """It keeps its blocks of memory for the next call, so its results are copies."""

    def __init__(self, code: Whole, pending: queue.Queue) -> None:
        super().__init__(code, pending)
        dtypes = [np.dtype(code.scalars[name]) for name in self._scalar_inputs]
        codes = (_CODES.get(d.kind) or _CODES.get(d.str[1:], d.char) for d in dtypes)
        self._pack_scalars, self._place = struct.Struct("".join(codes)).pack_into, self._record.data.cast("B")
        head = [address_of(code.function), self._arguments[1], object.__basicsize__, len(self.taken)]
        self._entry = (ctypes.c_int64 * (len(head) + len(self.taken)))(*head)  # `hp_whole` of direct.c
        self._entry_address = ctypes.addressof(self._entry)
        self._pack_arrays = struct.Struct(f"{len(self.taken)}q").pack_into
        self._begin = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(
            address_of(code.library.hp_begin_whole)
        )
        self._copies: dict[bytes, NDArray[Any]] = {}
        self._endings = {k: self._ending(s) for k, s in enumerate(code.steps) if isinstance(s, Ending)}

    def _ending(self, step: Ending) -> tuple[Callable[..., Any], list[Callable[[], Any]]]:
        code = step.function.__code__
        return step.function, list(map(self._getter, code.co_varnames[1 : code.co_argcount]))

    def _getter(self, name: str) -> Callable[[], Any]:
        if name in self.code.scalars:
            return partial(self._scalar, name)
        start, seen, copies = ARRAY_WORDS * self._numbers[name], dict[bytes, NDArray[Any]](), self._copies
        words = self._words[start : start + ARRAY_WORDS].tobytes

        def get() -> Any:
            if (array := seen.get(key := words())) is None:
                if not self._block_of(name):
                    return None if self._words[start + GIVEN] < 0 else self._value(name)
                if len(seen) >= MAX_SEEN:
                    seen.clear()
                array = seen[key] = self._in_block(name)
            # Two variables may hold one array.
            return copies[key] if key in copies else copies.setdefault(key, array.copy())

        return get

    def __del__(self) -> None:
        self._end(self._address)  # That frees its blocks.

    def call(self, call: object, arrays: tuple[NDArray[Any], ...], scalars: tuple[Any, ...]) -> Any:
        self._pack_scalars(self._place, 0, *scalars)
        self._pack_arrays(self._entry, 32, *map(id, arrays))
        state, self._given = self.state, arrays
        try:
            if (status := self._begin(self._entry_address)) or state.noted or state.site not in self._endings:
                self._with_python(status, call)
            function, getters = self._endings[state.site]
            return function(call, *map(operator.call, getters))
        finally:
            self._given = ()
            self._copies.clear()

    def _with_python(self, status: int, call: object) -> None:
        handling = floating.HANDLING.set(floating.IGNORING)
        try:
            self._go_on(status, call)
        finally:
            floating.HANDLING.reset(handling)
            self._forget_requests()
