"""Launching the transforms of execute/fourier.c, which join the queue and steady loops like any kernel."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from hpfpy_runtime.describe.footprint import Footprint
from hpfpy_runtime.engine import Region
from hpfpy_runtime.library import shares, table

MAX_RADIX, MAX_LENGTH = 128, 1 << 30
"""A larger prime factor takes another algorithm, which the libraries have."""

SHORT = 1 << 11
"""A line by itself fills the vectors only if its length is a multiple of 4. Up to this one, it need not."""

WORK_PER_LEVEL = 5
"""The operations for an element in each halving of a line, by the usual count."""


class Transform(Region):
    """From the `sizes`, `extents` gives those of the batch, and then the operand's length and its own."""

    def __init__(
        self,
        function: Any,
        library: ctypes.CDLL,
        usage: shares.Usage,
        norm: str | None,
        sizes: tuple[str, ...],
        extents: Callable[..., tuple[int, ...]],
    ) -> None:
        self.usage, self.norm, self.extents = usage, norm, extents
        self.suited: tuple[int, ...] | None = None
        super().__init__(
            function,
            library=library,
            source=usage.source,
            line=usage.line,
            buffers=("result", "operand"),
            sizes=sizes,
            footprint=self._footprint,
            dims=len(usage.arrays[0]) - 1,
            batched=True,
        )

    def __call__(self, *arguments: Any) -> None:
        sizes = arguments[2:]
        if sizes == self.suited or _suits(self.extents(*sizes)):
            self.suited = sizes
            super().__call__(*arguments)
            return
        result, operand, n = arguments[0], arguments[1], self.extents(*sizes)[-1]
        axis = [dim for _, dim in self.usage.arrays[0]].index(None)
        shares.call_library(self.library, self.usage, (result,), operand, n=n, axis=axis, norm=self.norm)

    def runs_unplanned(self, *sizes: int) -> bool:
        return _suits(self.extents(*sizes))

    def _footprint(self, *arguments: Any) -> Footprint:
        at, (*space, given, n) = arguments[: self.dims], self.extents(*arguments[self.dims :])
        form = table.ENTRIES[self.usage.function].fourier
        assert form is not None
        lengths = (n // 2 + 1 if form.result == "half" else n, given)
        shapes = [
            tuple([length if dim is None else space[dim] for _, dim in sorted(axes)])
            for axes, length in zip(self.usage.arrays, lengths, strict=True)
        ]
        work = WORK_PER_LEVEL * n * math.log2(2 * n) / (1 if form.result == "complex" else 2)
        return Footprint(tuple(map(range, space)), work, shares.accesses(self.usage, 1, shapes, at, at))


@lru_cache(maxsize=256)
def _suits(sizes: tuple[int, ...]) -> bool:
    """Whatever is empty or invalid is the library's too."""
    *space, _, left = sizes
    wastes_lanes = math.prod(space) < 3 and left % 4 and left > SHORT
    if min(sizes) < 1 or left > MAX_LENGTH or wastes_lanes:
        return False
    for factor in range(2, MAX_RADIX):
        while left % factor == 0:
            left //= factor
    return left == 1
