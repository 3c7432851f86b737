"""What generated code says of a kernel: its arguments, its results, and the positions that it runs."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpfpy_runtime.describe import blas
from hpfpy_runtime.describe.footprint import Access, Footprint, Index
from hpfpy_runtime.describe.irregular import Inspector


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def codes_of(dtype: DTypeLike) -> str:
    """How a scalar is passed, in the codes of `struct`. A complex one takes two arguments."""
    return {"f": "d", "c": "dd"}.get(np.dtype(dtype).kind, "Q" if np.dtype(dtype) == np.uint64 else "q")


class Result(NamedTuple):
    """A scalar that a kernel gives, and how its parts combine."""

    op: str
    dtype: Any


@dataclass(eq=False, repr=False)
class Kernel:
    """`function` follows `driver.h`, and its `library` has the executor too.

    Or it is a Python function of a box (a range per dim), the Buffers, and the sizes followed by the
    scalars, which works on views. A single rank may then run the C kernel `native` in its place.

    It is launched on `buffers`, then `sizes`, then `scalars`, which are given
    with their dtypes. A status of k raises `errors[k - 1]` on every rank.
    The buffers in `unringed` cannot be shrunk to a ring of rows.
    """

    function: Any
    _: KW_ONLY
    native: Any = None
    library: Any = None
    source: str = ""
    line: int = 0
    buffers: Sequence[str] = ()
    sizes: Sequence[str] = ()
    scalars: Mapping[str, str] = field(default_factory=dict)
    results: Sequence[Result] = ()
    errors: Sequence[BaseException] = ()
    unringed: Sequence[str] = ()

    def __post_init__(self) -> None:
        self.reports = bool(self.results or self.errors)
        self.interpreted = not isinstance(self.function, ctypes._CFuncPtr)  # type: ignore[attr-defined]
        self.values = struct.Struct("q" * len(self.sizes) + "".join(map(codes_of, self.scalars.values())))
        self.first_size = len(self.buffers)
        self.first_scalar = len(self.buffers) + len(self.sizes)

    @cached_property
    def address(self) -> int:
        return address_of(self.native if self.interpreted else self.function)

    @cached_property
    def is_native(self) -> bool:
        return self.native is not None and blas.link(self.library)

    def pack(self, values: Sequence[Any]) -> bytes:
        """The sizes and scalars of a launch, as the kernel takes them."""
        try:
            return self.values.pack(*values)
        except struct.error as error:
            if any(isinstance(value, int) and value.bit_length() > 63 for value in values):
                raise OverflowError("Python int too large for the 64 bits of compiled code") from error
            raise

    def numbered(self, accesses: Sequence[Access]) -> Sequence[Access]:
        """The accesses, with the buffers that they name replaced by their numbers."""
        for access in accesses:
            if access.name:
                access.buffer = self.buffers.index(access.name)
        return accesses

    def failure(self, status: int) -> BaseException:
        if status < 0:
            return MemoryError(f"no memory for the work of {self.source}:{self.line}")
        error = self.errors[status - 1]
        return type(error)(*error.args)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} at {self.source}:{self.line}>"


@dataclass(eq=False, repr=False, kw_only=True)
class RegionKernel(Kernel):
    """A kernel whose positions along `dims` loops are independent, and the footprint that they have.

    `footprint` takes an Index per dim, then the sizes. `shared` has, for each dim, the buffers in which
    positions along it meet after all: they accumulate or scatter there. Ranks may split the dims in `order`,
    best first, and `cyclic` asks for a cyclic split. `inspector` serves the footprint's `Found` subscripts.
    Positions along the `permutable` dims serve only as subscripts.
    If the sizes may change from round to round of a loop, `measure` is an `hp_measure` of the space.
    A scatter may have a kernel `by_owner`, whose box has one more dim: the rows that it stores into.
    A kernel that is `batched` needs many positions at a time, and so is slow on tiles.
    `repeated` is for each dim the share of the work that every part would do again. The decomposition
    knows the region by its `site`. `notes` tell users how irregular subscripts are handled.
    """

    footprint: Callable[..., Footprint]
    dims: int = 0
    order: tuple[int, ...] = None  # type: ignore[assignment]
    cyclic: bool = False
    permutable: tuple[int, ...] = ()
    shared: Sequence[Sequence[str]] = ()
    repeated: tuple[float, ...] = ()
    site: Hashable = None
    inspector: Inspector | None = None
    measure: Any = None
    by_owner: Any = None
    batched: bool = False
    notes: Sequence[str] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        self.order = tuple(range(self.dims) if self.order is None else self.order)
        self.site = self.site or self
        #: So many of its packed values decide the messages: the sizes, and the scalars in subscripts.
        self.planned_bytes = 8 * max(
            [len(self.sizes), *(k + 1 for k in getattr(self.inspector, "values", ()))]
        )
        self.is_product = bool(self.interpreted and self.dims == 3 and self.shared and self.shared[2])

    def runs_unplanned(self, *sizes: int) -> bool:
        """Whether direct code may call the kernel itself."""
        return not self.interpreted or self.is_native

    def request(self) -> int:
        """After Python has launched it: the first argument with which direct code can repeat that, or 0."""
        return 0

    def footprint_at(self, sizes: Sequence[int]) -> Footprint:
        footprint = self.footprint(*map(Index, range(self.dims)), *sizes)
        return footprint._replace(accesses=self.numbered(footprint.accesses))

    def slots_of(self, names: Sequence[str], slots: Sequence[int]) -> set[int]:
        """Where some of the buffers are, in a launch that has all of them in `slots`."""
        return {slots[self.buffers.index(name)] for name in names}
