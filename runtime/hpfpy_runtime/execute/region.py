"""A compiled loop nest, ready to be launched on distributed buffers."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.footprint import Footprint, Index
from hpfpy_runtime.describe.irregular import Inspector, even_cuts
from hpfpy_runtime.execute import queue
from hpfpy_runtime.execute.results import UFUNCS, Results
from hpfpy_runtime.place.choice import Outlook

_DRIVER = ctypes.CFUNCTYPE(
    ctypes.c_int64, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_char_p, ctypes.c_void_p
)


class Region:
    """A kernel whose positions along `dims` loops are independent, and the footprint that they have.

    `kernel` follows `driver.h`, and `driver` is its library's `hp_run`. Or it is a Python function of
    a box (a range per dim), the Buffers, and the sizes followed by the scalars, which works on views.
    `footprint` takes an Index per dim, then the `sizes`. `scalars` are struct codes (q, Q, d) of
    further arguments. Ranks may split the dims in `order`, best first, and `cyclic` asks for a cyclic
    split. `results` are (op, dtype) pairs. A kernel status of k raises `errors[k - 1]` on every rank.
    `inspector` serves the footprint's `Found` subscripts. `notes` tell users how irregular ones are handled.
    """

    def __init__(
        self,
        kernel: Any,
        *,
        footprint: Callable[..., Footprint],
        driver: Any = None,
        line: int = 0,
        source: str = "",
        buffers: Sequence[str] = (),
        sizes: Sequence[str] = (),
        scalars: str = "",
        dims: int = 0,
        order: Sequence[int] | None = None,
        cyclic: bool = False,
        outlook: Outlook | None = None,
        reasons: Sequence[str] = (),
        results: Sequence[tuple[str, Any]] = (),
        errors: Sequence[tuple[type[BaseException], str]] = (),
        inspector: Inspector | None = None,
        notes: Sequence[str] = (),
    ) -> None:
        self.kernel, self.driver, self.footprint = kernel, driver, footprint
        self.line, self.source = line, source
        self.buffers, self.sizes, self.scalars = tuple(buffers), tuple(sizes), scalars
        self.dims, self.cyclic = dims, cyclic
        self.outlook, self.reasons = outlook or Outlook(), tuple(reasons)
        self.order = tuple(range(dims) if order is None else order)
        self.results, self.errors = tuple(results), tuple(errors)
        self.inspector, self.notes = inspector, tuple(notes)
        assert all(op in UFUNCS or op in ("last", "same") for op, _ in self.results)
        self.reports = bool(results or errors)
        self.interpreted = callable(kernel) and not isinstance(kernel, ctypes._CFuncPtr)  # type: ignore[attr-defined]
        self.indices = tuple(map(Index, range(dims)))
        self.values = struct.Struct("q" * len(self.sizes) + scalars)
        self.first_size = len(self.buffers)
        self.first_scalar = len(self.buffers) + len(self.sizes)
        self._results: dict[int, Results] = {}

    def __call__(self, *arguments: Any) -> tuple[Any, ...] | None:
        """Launch on buffers, then sizes, then scalars. Collective. Returns the results, if there are any."""
        return queue.current().launch(self, arguments)

    def needs_weights(self, buffers: Sequence[Buffer], values: tuple[Any, ...]) -> bool:
        """Whether ranks share the region, and what its inner trip counts come from may have changed."""
        pending = queue.current()
        if pending.world.size == 1 or pending.world.comm is None:
            return False
        if self in pending.cuts and pending.cuts[self][0] == (pending.stamp(buffers), values):
            return False
        pending.flush()
        pending.cuts[self] = (pending.stamp(buffers), values), None
        return True

    def balance(self, weights: Buffer, width: int) -> None:
        """Split by work, given the inner iterations in each chunk of `width` positions. Collective."""
        pending = queue.current()
        pending.flush()
        pending.cuts[self] = pending.cuts[self][0], even_cuts(weights.replicate(), width, pending.world.size)

    @cached_property
    def address(self) -> int:
        return 0 if self.interpreted else ctypes.cast(self.kernel, ctypes.c_void_p).value or 0

    @cached_property
    def run_table(self) -> Callable[[bytes, int, int, bytes, int], int]:
        return _DRIVER(ctypes.cast(self.driver, ctypes.c_void_p).value or 0)

    def results_among(self, size: int) -> Results:
        if size not in self._results:
            self._results[size] = Results(self.results, size)
        return self._results[size]

    def __repr__(self) -> str:
        return f"<Region at {self.source}:{self.line}>"
