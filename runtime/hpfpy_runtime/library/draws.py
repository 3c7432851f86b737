"""Random draws with NumPy's own bits, which leave the generator in NumPy's state.

PCG64 can skip ahead, so each thread of each rank makes its own *part* of the uniform and normal draws.
A normal draw takes a varying number of words. So a part starts a little before where it is expected, and
soon falls into step with the true stream. A running sum of counts then tells it how many draws to drop.
Any other draw is made by NumPy on rank 0, and scattered.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, layout, parts
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.engine import flush
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks
from hpfpy_runtime.library.team import Team

THREAD_DRAWS = 1 << 14

WORDS_PER_DRAW, SPREAD = 1.022, 0.2
"""A little under the mean number of words in a normal draw, 1.02204, and their standard deviation."""

_NEVER = 2**63 - 1
_POINTER, _INTEGER = ctypes.c_void_p, ctypes.c_int64


class Stream(ctypes.Structure):
    """`hp_stream` of execute/draws.c."""

    _fields_ = (("state", ctypes.c_uint64 * 2), ("increment", ctypes.c_uint64 * 2), ("words", _INTEGER))


class _Native:
    """The functions of execute/draws.c."""

    def __init__(self, library: ctypes.CDLL) -> None:
        def bound(name: str, *types: Any) -> Any:
            return ctypes.CFUNCTYPE(_INTEGER, *types)(address_of(library[name]))

        stream = ctypes.POINTER(Stream)
        self._skip = bound("hp_skip_words", stream, _INTEGER)
        self._uniform = bound("hp_draw_uniform", stream, _POINTER, _INTEGER)
        self._normal = bound("hp_draw_normal", stream, _POINTER, _INTEGER, _INTEGER, _POINTER)
        self.ziggurat = (ctypes.c_uint64 * (1 + 256 + 512))()
        theirs = ctypes.CDLL(import_module("numpy.random._generator").__file__)
        self.has_normal = hasattr(theirs, "random_standard_normal")
        if self.has_normal:
            self.ziggurat[0] = address_of(theirs.random_standard_normal)
            bound("hp_survey_ziggurat", _POINTER)(self.ziggurat)
            # Another release of NumPy may draw in another way.
            generator, trial = np.random.Generator(np.random.PCG64(0)), np.empty(4096)
            self.normal(self.at(generator.bit_generator.state["state"], 0), trial)
            self.has_normal = np.array_equal(trial, generator.standard_normal(len(trial)))

    def at(self, origin: Any, words: int) -> Stream:
        stream = Stream(*(divmod(origin[name], 2**64)[::-1] for name in ("state", "inc")))
        self._skip(stream, words)
        return stream

    def uniform(self, stream: Stream, out: NDArray[np.float64]) -> None:
        self._uniform(stream, out.ctypes.data, len(out))

    def normal(self, stream: Stream, out: NDArray[np.float64], end: int = _NEVER) -> int:
        return int(self._normal(stream, out.ctypes.data, len(out), end, self.ziggurat))

    def count(self, stream: Stream, most: int = _NEVER, end: int = _NEVER) -> int:
        """Like `normal`, but the draws are not kept."""
        return int(self._normal(stream, None, most, end, self.ziggurat))


_native = cache(_Native)


def draw(
    library: ctypes.CDLL, result: Buffer, source: Any, method: str, /, *args: Any, **options: Any
) -> Buffer:
    """Fill an undefined buffer by a method of `source`, which only rank 0 need have. Collective."""
    flush()
    world = worlds.current()
    if world.comm is None:
        blocks.new_rows(result) if result.ndim else result.replicate()
        return result
    is_plain = method in ("random", "standard_normal") and not args and result.dtype == np.float64
    if is_plain and result.ndim and 0 not in result.shape:
        native = _native(library)
        origin = _origin(source) if world.rank == 0 and (method == "random" or native.has_normal) else None
        origin = world.comm.bcast(origin) if world.size > 1 else origin
        if origin is not None and _draw_in_parts(Team(library), native, result, source, origin, method):
            return result
    _draw_on_first_rank(result, source, lambda: getattr(source, method)(*args, size=result.shape, **options))
    return result


def _origin(source: Any) -> Any:
    skips = type(source) is np.random.Generator and type(source.bit_generator) is np.random.PCG64
    return source.bit_generator.state["state"] if skips else None


def _draw_in_parts(
    team: Team, native: _Native, result: Buffer, source: Any, origin: Any, method: str
) -> bool:
    """False, with nothing drawn, if a part started too late."""
    world = worlds.current()
    out = blocks.new_rows(result).reshape(-1)
    first = blocks.rows_of(result, world.rank)[0].start * math.prod(result.shape[1:])
    threads = min(team.size_for(len(out), THREAD_DRAWS), len(out))
    cuts = list(itertools.pairwise(len(out) * k // max(threads, 1) for k in range(threads + 1)))
    words: int | None = math.prod(result.shape)
    if method == "random":
        team.map(
            lambda cut: native.uniform(native.at(origin, first + cut[0]), out[slice(*cut)]), cuts, threads
        )
    else:
        words = _draw_normal(team, [_Part(native, origin, first + a, out[a:b]) for a, b in cuts])
    if words is not None and source is not None:
        state, (low, high) = source.bit_generator.state, native.at(origin, words).state
        source.bit_generator.state = state | {"state": origin | {"state": high << 64 | low}}
    return words is not None


def _early_word(index: int) -> int:
    """A word that comes before draw number `index`, but for a chance of 1 in 10**15."""
    return max(int(WORDS_PER_DRAW * index - 8 * SPREAD * math.sqrt(index)) - 64, 0)


class _Part:
    """The normal draws from number `first` on that fill `out`. It numbers them from its own start."""

    def __init__(self, native: _Native, origin: Any, first: int, out: NDArray[np.float64]) -> None:
        self.native, self.origin, self.first, self.out = native, origin, first, out
        self.stream = native.at(origin, _early_word(first))
        self.stored = 0

    def begin(self) -> tuple[int, int]:
        """Draw until the next part starts. Returns how many draws each makes before they are in step."""
        native, end = self.native, _early_word(self.first + len(self.out))
        self.stored = native.normal(self.stream, self.out, end)
        own, following = Stream.from_buffer_copy(self.stream), native.at(self.origin, end)
        mine, theirs = self.stored, 0
        while own.words != following.words:
            mine += native.count(own, end=following.words)
            theirs += native.count(following, end=own.words)
        return mine, theirs

    def finish(self, dropped: int) -> None:
        kept = max(self.stored - dropped, 0)
        if dropped:
            ctypes.memmove(self.out.ctypes.data, self.out[dropped:].ctypes.data, kept * self.out.itemsize)
            self.native.count(self.stream, dropped - self.stored)
        self.native.normal(self.stream, self.out[kept:])


def _draw_normal(team: Team, own: list[_Part]) -> int | None:
    """The words that all the ranks' parts took, or None if they must be drawn in another way. Collective."""
    world = worlds.current()

    def of_all(values: list[Any]) -> list[Any]:
        return list(itertools.chain(*world.comm.allgather(values))) if world.size > 1 else values

    meetings = of_all(
        [(p.first, *met) for p, met in zip(own, team.map(_Part.begin, own, len(own)), strict=True)]
    )
    dropped, start, astray = {}, 0, 0
    for first, mine, theirs in meetings:
        dropped[first] = first - start
        if dropped[first] < astray:
            return None
        start, astray = start + mine - theirs, theirs
    team.map(lambda part: part.finish(dropped[part.first]), own, len(own))
    return int(max(of_all([part.stream.words for part in own])))


def _draw_on_first_rank(result: Buffer, source: Any, make: Any) -> None:
    world = worlds.current()
    with agreement.shared_errors(world):
        values = make() if world.rank == 0 else None
    if world.size == 1:
        blocks.fill(result, values)
        return
    if result.ndim and 0 not in result.shape:
        lengths = ", ".join(map(str, [result.shape[0]] + [0] * (world.size - 1)))
        result.place(
            layout.parse(f"GEN_BLOCK({lengths})" + ", *" * (result.ndim - 1), result.shape, world.size)
        )
        result.replicated = False
        result.touch()
        if world.rank == 0:
            parts.store(result, boxes.whole(result.shape), values)
        result.place(parts.layout_for(None, result.shape, world.size))
    else:
        blocks.fill(result, world.comm.bcast(values))
    _follow_first_rank(source)


def _follow_first_rank(source: Any) -> None:
    """In a program that runs on every rank, each has a generator of its own to keep in step."""
    world = worlds.current()
    is_legacy = not isinstance(source, np.random.Generator)
    own = None if world.rank else source.get_state(legacy=False) if is_legacy else source.bit_generator.state
    state = world.comm.bcast(own)
    if world.rank and source is not None:
        source.set_state(state) if is_legacy else setattr(source.bit_generator, "state", state)
