"""The commonest random draws, which execute/draws.c makes from a generator's own state, where NumPy keeps it.

How NumPy draws and where it keeps things may change. So each kind of draw is first tried against NumPy, and
is left to NumPy if they differ.
"""

from __future__ import annotations

import ctypes
import math
import struct
import threading
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.footprint import ANY, Footprint, Read, Write
from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.engine import Region
from hpfpy_runtime.execute import executor, queue
from hpfpy_runtime.library import blocks, draws

BOUNDED = ("integers", "randint")
"""The methods that draw integers between `low` and `high`."""

KINDS = {
    (False, "random", "float64"): 0,
    (False, "standard_normal", "float64"): 1,
    (False, "standard_exponential", "float64"): 2,
    (False, "random", "float32"): 3,
    **{(False, "integers", dtype): 4 for dtype in ("int64", "int32", "uint32")},
    **{(True, method, "float64"): 5 for method in ("random", "random_sample")},
    (True, "standard_normal", "float64"): 6,
    (True, "standard_exponential", "float64"): 7,
    **{(True, "randint", dtype): 8 for dtype in ("int64", "int32", "uint32")},
    (False, "permutation", "int64"): 9,
    (True, "permutation", "int64"): 10,
}
"""The numbers in draws.c, by whether the generator is a RandomState, the method, and the dtype."""

THREAD_DRAWS = 1 << 12
STREAM_BYTES, PART_BYTES = 2592, 2688

_ZIGGURATS = ("standard_normal", "standard_exponential")
_INTEGERS = ("kind", "bytes", "low", "range", "first", "count", "threads", "grain", "ndim")
_POINTERS = ("state", "legacy", "ziggurat", "pool", "out")


class _Record(ctypes.Structure):
    """`hp_draws` of draws.c. Its stream and its parts follow."""

    _fields_ = (
        ("shape", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in _INTEGERS),
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int64) for name in ("parts", "padding", "failed")),
    )


@cache
def function(library: ctypes.CDLL, name: str, count: int = 1) -> Any:
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * count)(address_of(library[name]))


@cache
def _legacy_offset() -> int | None:
    """Where a RandomState has the record in which it keeps a spare normal draw."""
    trial, spare = np.random.RandomState(0), 0.7182818284
    trial.set_state(trial.get_state(legacy=False) | {"has_gauss": 1, "gauss": spare})
    content = ctypes.string_at(id(trial), type(trial).__basicsize__)
    at = content.find(struct.pack("d", spare)) - 16
    return at if at >= 0 and struct.unpack_from("i", content, at + 8) == (1,) else None


class _Request:
    """One kind of draw, for one Python thread. `buffer` has the record, of which ranks exchange `shared`."""

    def __init__(self, library: ctypes.CDLL, key: tuple[bool, str, str], threads: int) -> None:
        self.library, self.is_legacy, self.threads = library, key[0], threads
        head, raw = ctypes.sizeof(_Record), np.zeros(256 + STREAM_BYTES + threads * PART_BYTES, np.uint8)
        memory = raw[-raw.ctypes.data % 16 :]
        self.buffer, self.address = Buffer.wrap(memory), memory.ctypes.data
        self.shared = memory[head - 8 : head + STREAM_BYTES]
        self.record = _Record.from_buffer(memory.data)
        self.record.kind, self.record.bytes, self.record.threads = (
            KINDS[key],
            np.dtype(key[2]).itemsize,
            threads,
        )
        self.record.pool, self.record.ziggurat = executor.pool(library), _ziggurat(library, key)
        self.limits = np.iinfo(key[2]) if key[1] in BOUNDED else None
        self.shape: tuple[int, ...] = ()
        self.bits: Any = None

    def take(self, source: Any) -> bool:
        """Use a generator's state, if it is of the usual kind."""
        bits = (owner := owner_of(source))._bit_generator
        if bits is not self.bits:
            if type(bits) is not (np.random.MT19937 if self.is_legacy else np.random.PCG64):
                return False
            self.bits, self.record.state = bits, ctypes.c_void_p.from_address(interface_of(bits)).value
        if self.is_legacy:
            self.record.legacy = id(owner) + (_legacy_offset() or 0)
        return True

    def bound(self, low: Any = 0, high: Any = None, endpoint: Any = False, dtype: Any = None) -> bool:
        """Set the range of integers, unless it is invalid, has one number, or needs more than 32 bits."""
        if self.limits is None:
            return True
        first, last = (0, int(low)) if high is None else (int(low), int(high))
        last -= not endpoint
        if not (self.limits.min <= first < last <= self.limits.max and last - first < 1 << 32):
            return False
        self.record.low, self.record.range = first, last - first
        return True

    def size(self, shape: tuple[int, ...], grain: int) -> None:
        if shape != self.shape:
            self.shape, self.extents = shape, (ctypes.c_int64 * len(shape))(*shape)
        self.record.shape, self.record.ndim = ctypes.addressof(self.extents), len(shape)
        self.record.first, self.record.count, self.record.grain = 0, math.prod(shape), grain

    def make_alone(self, words: bytes) -> None:
        """Fill the array that `words` describe to kernels."""
        function(self.library, "hp_draw", 3)(None, struct.pack("Q", self.address) + words, None)

    def make_on_ranks(self, comm: Any, result: Buffer, has_generator: bool) -> bool:
        """False, with nothing drawn, if rank 0 has no generator or a part began too late. Collective."""
        from mpi4py import MPI

        record, library = self.record, self.library
        if has_generator:
            function(library, "hp_read_generator")(self.address)
        record.failed = not has_generator
        comm.Bcast(self.shared)
        if record.failed:
            return False
        total, out = record.count, blocks.new_rows(result)
        first = blocks.rows_of(result, comm.rank)[0].start * math.prod(result.shape[1:])
        record.first, record.count, record.out = first, out.size, out.ctypes.data
        made, start = np.array(function(library, "hp_begin_draws")(self.address)), np.zeros((), np.int64)
        comm.Exscan(made, start)
        function(library, "hp_finish_draws", 2)(self.address, int(start) if comm.rank else 0)
        if not out.size or first + out.size < total:
            self.shared[8:] = 0
        comm.Allreduce(MPI.IN_PLACE, self.shared.view(np.uint64), MPI.BOR)
        if has_generator and not record.failed:
            function(library, "hp_write_generator")(self.address)
        return not record.failed


def owner_of(source: Any) -> Any:
    return np.random.mtrand._rand if source is np.random else source


def interface_of(bits: Any) -> int:
    """The address of its `bitgen_t`, which starts with that of its state. Its `ctypes` is slow to make."""
    return int(_capsule_pointer(bits.capsule, b"BitGenerator"))


_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_ziggurats: dict[str, Any] = {}


@cache
def numpys_routine(name: str) -> int:
    """The address of the C function that draws from a distribution, or zero if NumPy does not export it."""
    routine = getattr(ctypes.CDLL(import_module("numpy.random._generator").__file__), f"random_{name}", None)
    return address_of(routine) if routine else 0


def _ziggurat(library: ctypes.CDLL, key: tuple[bool, str, str]) -> int | None:
    """The address of its tables, if the draw has any and NumPy's routine can be found."""
    is_legacy, method, _ = key
    if is_legacy or method not in _ZIGGURATS:
        return None
    if method not in _ziggurats:
        if not (routine := numpys_routine(method)):
            return None
        tables = (ctypes.c_uint64 * (1 + 256 + 512))(routine)
        function(library, "hp_survey_ziggurat", 2)(tables, KINDS[key])
        _ziggurats.setdefault(method, tables)
    return ctypes.addressof(_ziggurats[method])


_verdicts: dict[tuple[bool, str, str], bool] = {}


def _typed(key: tuple[bool, str, str]) -> dict[str, Any]:
    """The option that asks NumPy for the dtype."""
    return {"dtype": key[2]} if key[2] != "float64" and key[1] != "permutation" else {}


def _is_numpys(library: ctypes.CDLL, key: tuple[bool, str, str]) -> bool:
    """Whether some draws, and the state that they leave, are NumPy's."""
    if key not in _verdicts:
        is_legacy, method, dtype = key
        request, out = _Request(library, key, 1), np.empty(999, dtype)
        make = np.random.RandomState if is_legacy else np.random.default_rng
        ours, theirs = make(0), make(0)
        options: dict[str, Any] = {"low": 3, "high": 3 << 29} if request.limits else {}
        options |= _typed(key)
        has_tables = bool(request.record.ziggurat) or method not in _ZIGGURATS
        is_found = _legacy_offset() is not None if is_legacy else has_tables
        if verdict := is_found and request.take(ours) and request.bound(**options):
            request.size(out.shape, THREAD_DRAWS)
            request.make_alone(struct.pack("Q", out.ctypes.data))
            drawn = [out, draws.drawn(ours, method, (9,), options)]
            verdict = all(np.array_equal(x, draws.drawn(theirs, method, x.shape, options)) for x in drawn)
        _verdicts[key] = verdict
    return _verdicts[key]


class Method(NamedTuple):
    """A key of `KINDS`, or with its dtype one of `distributions.DISTRIBUTIONS`."""

    is_legacy: bool
    name: str
    dtype: str


class Draw(Region):
    """One draw in a program. In a watched loop on a single rank it is a launch, so that a tape can repeat it.

    The `sizes` are the variables that its bounds come from.
    """

    kernel = "hp_draw"
    operands: tuple[str, ...] = ("request", "result")

    def __init__(
        self, library: ctypes.CDLL, key: Method, source: str, line: int, sizes: tuple[str, ...]
    ) -> None:
        self.key, self.local = key, threading.local()
        super().__init__(
            getattr(library, self.kernel),
            library=library,
            source=source,
            line=line,
            buffers=self.operands,
            sizes=sizes,
            footprint=self._footprint,
        )
        self.reports = True  # It must not wait in the queue, since Python may use the generator next.

    def _footprint(self, *sizes: int) -> Footprint:
        return Footprint((), None, [Read(0, ANY), Write(1, *map(range, self.local.request.shape))])

    def runs_unplanned(self, *sizes: int) -> bool:
        return False

    def request(self) -> int:
        return int(self.local.__dict__.pop("repeatable", 0))

    def draw(self, result: Buffer, sizes: tuple[int, ...], source: Any, /, **options: Any) -> None:
        """Fill an undefined buffer from `source`, which only rank 0 need have. Collective."""
        pending, self.local.repeatable = queue.current(), 0
        world, request = pending.world, getattr(self.local, "request", None)
        if request is None or request.threads != pending.threads:
            request = self.local.request = _Request(self.library, self.key, pending.threads)
        is_ours = self.key[1] != "permutation" or (world.size == 1 and result.shape[0] < 1 << 32)
        if (
            is_ours
            and world.comm is not None
            and result.ndim
            and all(result.shape)
            and request.bound(**options)
        ):
            usable = source is not None and _is_numpys(self.library, self.key) and request.take(source)
            recurs = (result.shape, sizes) == getattr(self.local, "last", None)
            self.local.last = result.shape, sizes
            request.size(result.shape, 1 if world.force_parallel else THREAD_DRAWS)
            if world.size == 1 and usable and recurs and pending.recycler is not None:
                self(request.buffer, result, *sizes)
                return
            queue.interrupt()
            if world.size == 1 and usable:
                request.make_alone(blocks.new_whole(result).words)
                self.local.repeatable = request.address
                return
            if world.size > 1 and request.make_on_ranks(world.comm, result, usable):
                return
        draws.draw(result, source, self.key[1], **options, **_typed(self.key))
