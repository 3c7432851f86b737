"""Making a call from the table of libraries: each rank, and each of its threads, does a share of the batch.

The batch is a region like any other, so the engine picks the axis to split, and moves what must move.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.footprint import Access, Footprint, Read, Write, span
from hpfpy_runtime.engine import Region, flush
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import agreement, threads
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks, table
from hpfpy_runtime.library.table import Axes
from hpfpy_runtime.library.team import Team, serial_blas

PIECE_BYTES = 1 << 20
"""Threads take about this much of an array at a time, so that a library's temporaries stay in cache."""

SMALL = 512
"""With fewer elements in each array, every rank makes the whole call."""

MAX_REPEATED = 1 << 16
"""Every rank makes a call with no batch, up to so many elements. Rank 0 makes a larger one for all."""

THREAD_SECONDS = 200e-6
"""The least work that is worth a thread, which has to take turns at Python's lock."""

FIRST_GUESS = 10e-9
"""The seconds for each element, until a call has been timed."""

WORK = 40
"""Roughly the operations that a library spends on an element."""

LOCKED_MATRIX = 12
"""Below this order, threads would spend longer on a library's lock than they save."""

LARGE_MATRIX = 256
"""From this order on, BLAS makes good use of several threads for one matrix."""

_running = threading.local()
_pace: dict[Usage, float] = {}


class Axis(NamedTuple):
    """An axis as a library sees it: that of the buffer, and the dim of the batch that it follows."""

    stored: int
    dim: int | None = None


class Usage(NamedTuple):
    """One call in a program. `arrays` describes its results, and then the arrays among its arguments."""

    function: str
    source: str
    line: int
    arrays: tuple[Axes, ...]


class Reach(NamedTuple):
    """How far a filter reads along an axis, and whether it goes round the ends."""

    width: int
    wraps: bool


@cache
def _look_up(name: str) -> tuple[Callable[..., Any], table.Entry]:
    home, _, last = name.rpartition(".")
    function = getattr(import_module(home), last)
    return function, table.ENTRIES.get(name) or table.ufunc_entry(function)


def call_library(
    library: ctypes.CDLL, usage: Usage, results: tuple[Any, ...], /, *operands: Any, **options: Any
) -> Any:
    """Fill the `results`, and return them. Collective, but for the small NumPy arrays of direct code."""
    if type(results[0]) is np.ndarray:
        _call_at_once(library, usage, results, operands, options)
    else:
        queue.interrupt()
        _Invocation(Team(library), usage, results, operands, options).run()
    return results if len(results) > 1 else results[0]


@cache
def _is_as_stored(arrays: tuple[Axes, ...]) -> bool:
    return all([axis for axis, _ in axes] == list(range(len(axes))) for axes in arrays)


def _call_at_once(
    library: ctypes.CDLL,
    usage: Usage,
    results: tuple[NDArray[Any], ...],
    operands: tuple[Any, ...],
    options: dict[str, Any],
) -> None:
    function, entry = _look_up(usage.function)
    if entry.blas:
        threads.limit_blas()
    if _is_as_stored(usage.arrays) and isinstance(function, np.ufunc):
        function(*operands, out=results)
        return
    described = iter(usage.arrays[len(results) :])
    seen = [_seen(item, next(described)) if type(item) is np.ndarray else item for item in operands]
    values = entry.call(library, function, seen, options)
    for result, axes, value in zip(results, usage.arrays, values, strict=False):
        _seen(result, axes)[...] = value


class _Invocation:
    def __init__(
        self,
        team: Team,
        usage: Usage,
        results: tuple[Buffer, ...],
        operands: tuple[Any, ...],
        options: dict[str, Any],
    ) -> None:
        self.team, self.usage, self.results, self.operands = team, usage, results, operands
        self.function, self.entry = _look_up(usage.function)
        self.options = {
            name: blocks.whole(value) if isinstance(value, Buffer) else value
            for name, value in options.items()
        }
        self.buffers = [*results, *[operand for operand in operands if isinstance(operand, Buffer)]]
        extents = {dim: results[0].shape[axis] for axis, dim in usage.arrays[0] if dim is not None}
        self.space = tuple([extents[dim] for dim in range(len(extents))])
        self.failure: Exception | None = None

    @cached_property
    def halo(self) -> tuple[Reach, ...]:
        """For each dim. The arguments go by the axes that the library sees."""
        if not self.entry.halo:
            return ()
        widths = np.broadcast_to(np.maximum(self.entry.halo(self.options), 0), len(self.space))
        modes = np.broadcast_to(self.options.get("mode", ""), len(self.space))
        found = {
            dim: Reach(
                0 if self.entry.along and k != self.options["axis"] else int(widths[k]), "wrap" in modes[k]
            )
            for k, (_, dim) in enumerate(self.usage.arrays[0])
        }
        return tuple(found[dim] for dim in range(len(self.space)))

    def run(self) -> None:
        world, shapes = worlds.current(), tuple([buffer.shape for buffer in self.buffers])
        if self.entry.blas:
            threads.limit_blas()
        sizes = list(map(math.prod, shapes))
        if not (self.space or self.entry.line or world.size == 1) and max(sizes) > MAX_REPEATED:
            self._on_first_rank()
            return
        is_small = max(sizes) < SMALL and not world.force_parallel
        if is_small or not self.space or not all(sizes):
            self._unshared(can_cooperate=not self.space and all(sizes))
            return
        is_alone = world.size == 1 and world.comm is not None and not trace.recordings  # Nothing to plan.
        if is_alone and self._threads_for(max(sizes)) == 1:
            started = time.thread_time()
            self._unshared(can_cooperate=False)
            _pace[self.usage] = (time.thread_time() - started) / max(sizes)
            return
        if is_alone:
            for result in self.results:
                blocks.new_whole(result)
            self.run_box(boxes.whole(self.space), self.buffers)
        else:
            self._launch(shapes)
        with agreement.shared_errors(world):
            if self.failure:
                raise self.failure

    def _threads_for(self, elements: int) -> int:
        """Only BLAS gives other bits on other threads, so its calls are not shared by their timing."""
        if self.entry.locks and self.order < LOCKED_MATRIX and not worlds.current().force_parallel:
            return 1
        pace = FIRST_GUESS * self.order if self.entry.blas else _pace.get(self.usage, FIRST_GUESS)
        return self.team.size_for(elements * pace, THREAD_SECONDS)

    @property
    def order(self) -> int:
        first = len(self.results)
        return max(_core_shape(self.buffers[first], self.usage.arrays[first])) if self.entry.blas else 1

    def _launch(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        _running.invocation = self
        try:
            _region(self.usage, len(self.results), shapes, self.space, self.halo)(*self.buffers)
            flush()
        finally:
            _running.invocation = None

    def _on_first_rank(self) -> None:
        """BLAS gets the cores of the node's other ranks, which sleep."""
        world, count = worlds.current(), len(self.results)
        arrays = list(map(blocks.collect, self.buffers[count:]))
        values: Sequence[Any] = [None] * count
        with agreement.shared_errors(world), np.errstate(all="ignore"):
            try:
                if world.rank == 0 and world.comm is not None:
                    threads.widen_blas()
                    made = self._call(list(map(_seen, arrays, self.usage.arrays[count:])))
                    values = list(map(_stored, made, self.usage.arrays))
            finally:
                threads.limit_blas()
                if world.comm is not None:
                    agreement.wait_idly(world.comm.Ibarrier())
        for result, value in zip(self.results, values, strict=True):
            blocks.deal(result, value)

    def _unshared(self, can_cooperate: bool) -> None:
        """There is no batch to speak of. Unless the entry knows better, every rank makes the whole call."""
        if self.entry.line and can_cooperate and worlds.current().comm is None:
            blocks.new_rows(self.results[0])
        elif self.entry.line and can_cooperate:
            self.entry.line(self.team, *self.results, *self.operands, **self.options)
        else:
            described = zip(self.buffers, self.usage.arrays, strict=True)
            arrays = [_seen(blocks.whole(b), axes) for b, axes in list(described)[len(self.results) :]]
            if worlds.current().comm is None:
                for result in self.results:
                    result.replicate()
                return
            out = []
            for result, axes in zip(
                self.results if self.entry.local else (), self.usage.arrays, strict=False
            ):
                out.append(_seen(blocks.new_whole(result).array, axes))
            with np.errstate(all="ignore"):
                values = self._call(arrays, tuple(out))
            for result, axes, value in zip(self.results, self.usage.arrays, values, strict=False):
                blocks.fill(result, _stored(value, axes))

    def _call(self, arrays: Sequence[NDArray[Any]], out: tuple[NDArray[Any], ...] = ()) -> tuple[Any, ...]:
        given = iter(arrays)
        operands = [next(given) if isinstance(operand, Buffer) else operand for operand in self.operands]
        if out and self.entry.local:
            self.entry.local(self.function, *operands, out=out, **self.options)
            return ()
        return self.entry.call(self.team.library, self.function, operands, self.options)

    def run_box(self, box: Block, buffers: Sequence[Buffer]) -> None:
        """This rank's share. An exception waits until the ranks can agree on it."""
        described, results = self.usage.arrays, len(self.results)
        elements = boxes.volume(box) * max(map(math.prod, map(_core_shape, buffers, described)))
        count = self._threads_for(elements)
        if self.order >= LARGE_MATRIX and boxes.volume(box) < 2 * count:
            count = 1
        # Halos are computed twice, so filters get as few pieces as may be.
        piece_bytes = math.inf if self.halo else PIECE_BYTES * (8 if self.entry.in_place else 1)
        rounds = max(math.ceil(elements * buffers[0].dtype.itemsize / piece_bytes / count), 1)
        pieces = _pieces(boxes.shape_of(box), count * rounds)
        arrays = [
            _seen(b.view(_part(b.shape, axes, box)), axes) for b, axes in zip(buffers, described, strict=True)
        ]
        # Buffers are not for threads to touch, so all views are taken now.
        halos = [
            _with_halo(
                buffers[1],
                described[1],
                tuple([own[part] for own, part in zip(box, piece, strict=True)]),
                self.halo,
            )
            for piece in pieces
            if self.halo
        ]

        def timed(number: int) -> float:
            started = time.thread_time()
            work(number)
            return time.thread_time() - started

        def work(number: int) -> None:
            own = [_cut(array, axes, pieces[number]) for array, axes in zip(arrays, described, strict=True)]
            if halos:
                widened, inside = halos[number]
                own[0][...] = self._call([widened()])[0][inside]
                return
            for target, value in zip(own, self._call(own[results:], tuple(own[:results])), strict=False):
                target[...] = value

        try:
            with serial_blas() if self.entry.blas and count > 1 else contextlib.nullcontext():
                _pace[self.usage] = sum(self.team.map(timed, range(len(pieces)), count)) / max(elements, 1)
        except Exception as error:
            self.failure = self.failure or error


def _stored(seen: Any, axes: Axes) -> Any:
    """An array that is in the buffer's order already stays itself, so that the buffer can take it over."""
    return seen if list(axes) == sorted(axes) else seen.transpose(np.argsort([axis for axis, _ in axes]))


def _core_shape(buffer: Buffer, axes: Axes) -> list[int]:
    return [buffer.shape[axis] for axis, dim in axes if dim is None]


def _cut(array: NDArray[Any], axes: Axes, piece: tuple[slice, ...]) -> NDArray[Any]:
    """Core axes stay whole, and so do those that broadcast."""
    key: Any = [
        slice(None) if dim is None or n == 1 else piece[dim]
        for n, (_, dim) in zip(array.shape, axes, strict=True)
    ]
    cut: NDArray[Any] = array[(*key, ...)]
    return cut


def _seen(stored: Any, axes: Axes) -> NDArray[Any]:
    seen: NDArray[Any] = stored.transpose([axis for axis, _ in axes]) if axes[1:] else stored
    return seen


def _part(shape: tuple[int, ...], axes: Axes, box: Sequence[Any]) -> tuple[Any, ...]:
    """The subscripts, in the buffer's order, of some positions of the batch."""
    return tuple([range(shape[k]) if dim is None or shape[k] == 1 else box[dim] for k, dim in sorted(axes)])


@lru_cache(maxsize=256)
def _pieces(shape: tuple[int, ...], count: int) -> list[tuple[slice, ...]]:
    """At least `count` pieces of about one size, if there are enough positions. Outer dims are cut first."""
    cuts = []
    for length in shape:
        parts = min(count, length)
        count = -(-count // parts)
        unit = 8 if length >= 32 * parts else 1  # Whole vectors and cache lines.
        ends = [length * k // parts // unit * unit for k in range(parts)] + [length]
        cuts.append([slice(*pair) for pair in itertools.pairwise(ends)])
    return list(itertools.product(*cuts))


def _with_halo(
    buffer: Buffer, axes: Axes, box: Block, halo: tuple[Reach, ...]
) -> tuple[Callable[[], NDArray[Any]], tuple[slice, ...]]:
    """What makes the elements around a box into one array, and where the box is in that."""
    runs, inside = [], {}
    for axis, dim in sorted(axes):
        assert dim is not None
        own, n, (reach, wraps) = box[dim], buffer.shape[axis], halo[dim]
        start, stop = own[0] - reach, own[-1] + 1 + reach
        if not wraps:
            start, stop = max(start, 0), min(stop, n)
        elif stop - start >= n:
            start, stop = 0, n
        pieces = (range(n + start, n), range(max(start, 0), min(stop, n)), range(stop - n))
        runs.append([piece for piece in pieces if piece])
        inside[axis] = slice(own[0] - start, own[-1] + 1 - start, own.step)

    def nested(chosen: Block) -> Any:
        rest = runs[len(chosen) :]
        return [nested((*chosen, run)) for run in rest[0]] if rest else buffer.view(chosen)

    views = nested(()) if any(len(pieces) > 1 for pieces in runs) else buffer.view(tuple(r[0] for r in runs))
    return lambda: _seen(np.block(views) if isinstance(views, list) else views, axes), tuple(
        inside[axis] for axis, _ in axes
    )


def accesses(
    usage: Usage, results: int, shapes: Sequence[tuple[int, ...]], at: Sequence[Any], around: Sequence[Any]
) -> list[Access]:
    """The position `at` writes its part of the results, and reads the operands' parts `around` it."""
    return [
        Write(k, *_part(shape, axes, at)) if k < results else Read(k, *_part(shape, axes, around))
        for k, (shape, axes) in enumerate(zip(shapes, usage.arrays, strict=True))
    ]


@lru_cache(maxsize=256)
def _region(
    usage: Usage,
    results: int,
    shapes: tuple[tuple[int, ...], ...],
    space: tuple[int, ...],
    halo: tuple[Reach, ...],
) -> Region:
    def footprint(*at: Any) -> Footprint:
        around = [
            span(i - h, i + h, n * wraps) if h else i
            for i, (h, wraps), n in zip(at, halo, space, strict=False)
        ]
        work = WORK * max(map(math.prod, shapes)) / math.prod(space)
        return Footprint(tuple(map(range, space)), work, accesses(usage, results, shapes, at, around or at))

    return Region(
        lambda box, buffers, sizes: _running.invocation.run_box(box, buffers),
        footprint=footprint,
        source=usage.source,
        line=usage.line,
        buffers=tuple(f"{'result' if k < results else 'operand'} {k}" for k in range(len(shapes))),
        dims=len(space),
        site=(usage.line, tuple(tuple(dim for _, dim in sorted(axes)) for axes in usage.arrays)),
    )
