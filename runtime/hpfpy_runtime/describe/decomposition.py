"""How generated code describes a stretch to the choice of layouts: phases, and the values between them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from hpfpy_runtime.describe.footprint import Footprint, Index, Read, Write
from hpfpy_runtime.describe.kernel import RegionKernel

LIBRARY_WORK = 40
"""Roughly the operations that a library spends on an element."""


class Batch(NamedTuple):
    """A library's call, whose first `results` buffers are written.

    `dims` has for each buffer the dim of the batch that each axis follows, or None if that must be whole.
    """

    line: int
    dims: tuple[tuple[int | None, ...], ...]
    results: int

    @property
    def site(self) -> Hashable:
        return self.line, self.dims

    def footprint(self, shapes: Sequence[tuple[int, ...]]) -> Footprint:
        space = {dim: range(n) for dim, n in zip(self.dims[0], shapes[0], strict=True) if dim is not None}
        accesses = [
            (Write if number < self.results else Read)(
                number, *(range(n) if d is None or n == 1 else Index(d) for d, n in zip(*axes, strict=True))
            )
            for number, axes in enumerate(zip(self.dims, shapes, strict=True))
        ]
        work = LIBRARY_WORK
        for dim, n in zip(self.dims[0], shapes[0], strict=True):
            work *= n if dim is None else 1
        return Footprint([space[dim] for dim in sorted(space)], work, accesses)


class Directive(NamedTuple):
    """A directive that distributes some axes of a buffer."""

    line: int
    buffer: str
    axes: tuple[int, ...]


class Phase(NamedTuple):
    """What runs so many `times`, at about these `sizes`.

    Phases that the linear decomposition has `merged` have one number, and are split alike: each dim lies
    along one of their `directions`, against it if it is among the `reversed`. A `pipelined` phase can also
    run as a graph of tiles on arrays that are split across its sequential loop. `buffers` names the
    operands of a library.
    """

    kernel: RegionKernel | Batch | Directive
    sizes: tuple[int, ...] = ()
    times: int = 1
    merged: int = -1
    directions: tuple[int, ...] = ()
    reversed: tuple[int, ...] = ()
    pipelined: bool = False
    buffers: Sequence[str] = ()


class Flow(NamedTuple):
    """What the phase `source` leaves in `written`, `reader` needs in `read`, so many `times`.

    A source of None stands for the values that the buffer has beforehand.
    """

    source: int | None
    written: str
    reader: int
    read: str
    times: int = 1


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any


class Graph(NamedTuple):
    """`arrays` has the shape and dtype of each buffer that is yet to be made, or the name of one like it."""

    phases: Sequence[Phase]
    flows: Sequence[Flow] = ()
    arrays: Mapping[str, Array | str] = {}
