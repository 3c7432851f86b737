"""Draws whose parameters change as a loop runs. C makes them one by one, with routines that NumPy exports.

Those check nothing, so they get only parameters in the ranges below. NumPy itself deals with the others.
"""

from __future__ import annotations

import ctypes
import struct
import sys
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.footprint import ANY, Footprint, Read, Write
from hpfpy_runtime.execute import queue
from hpfpy_runtime.library import blocks, draws, streams


class Parameter(NamedTuple):
    name: str
    low: float = -sys.float_info.max
    high: float = sys.float_info.max
    default: float | None = None
    is_whole: bool = False


def _positive(*names: str) -> tuple[Parameter, ...]:
    return tuple(Parameter(name, sys.float_info.min) for name in names)


_SCALE, _EXACT = Parameter("scale", 0, default=1.0), 2.0**52
_BOUNDS = tuple(Parameter(name, -_EXACT, _EXACT, is_whole=True) for name in ("low", "high"))
_POISSON = (Parameter("lam", 0, _EXACT, 1.0),)

DISTRIBUTIONS: dict[tuple[bool, str], tuple[Parameter, ...]] = {
    **{(False, name): (Parameter("loc", default=0.0), _SCALE) for name in ("laplace", "logistic", "gumbel")},
    **{(False, name): _positive("a") for name in ("weibull", "pareto", "power")},
    **{(False, name): _positive("df") for name in ("chisquare", "standard_t")},
    (False, "lognormal"): (Parameter("mean", default=0.0), Parameter("sigma", 0, default=1.0)),
    (False, "rayleigh"): (_SCALE,),
    (False, "gamma"): (Parameter("shape", 0), _SCALE),
    (False, "standard_gamma"): (Parameter("shape", 0),),
    (False, "beta"): _positive("a", "b"),
    (False, "wald"): _positive("mean", "scale"),
    (False, "vonmises"): (Parameter("mu"), Parameter("kappa", 0)),
    (False, "geometric"): (Parameter("p", sys.float_info.min, 1),),
    (False, "binomial"): (Parameter("n", 0, _EXACT, is_whole=True), Parameter("p", 0, 1)),
    (False, "negative_binomial"): (Parameter("n", sys.float_info.min, 1e9), Parameter("p", 1e-6, 1)),
    (False, "poisson"): _POISSON,
    (True, "poisson"): _POISSON,
    (False, "integers"): _BOUNDS,
    (True, "randint"): _BOUNDS,
}
"""The parameters, by whether the generator is a RandomState, and the method."""

_FORMS = {"float64": 0, "int64": 1, "binomial": 2, "integers": 3, "randint": 4}
"""The numbers in draws.c."""


class _Record(ctypes.Structure):
    """`hp_distribution` of draws.c."""

    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("shape", "routine", "bits", "form", "arity", "count")
    )


class _Request:
    def __init__(self, library: ctypes.CDLL, method: streams.Method) -> None:
        memory = np.zeros(ctypes.sizeof(_Record), np.uint8)
        self.library, self.buffer, self.address = library, Buffer.wrap(memory), memory.ctypes.data
        self.record = _Record.from_buffer(memory.data)
        name = "bounded_uint64_fill" if method.name in streams.BOUNDED else method.name
        self.record.routine = streams.numpys_routine(name)
        self.record.form = _FORMS.get(method.name, _FORMS[method.dtype])
        self.record.arity = len(DISTRIBUTIONS[method[:2]])

    def take(self, source: Any, count: int) -> None:
        self.bits = streams.owner_of(source)._bit_generator
        self.record.bits, self.record.count = streams.interface_of(self.bits), count
        self.record.shape = self.address + _Record.count.offset

    def make(self, result: Any, parameters: Any) -> None:
        words = struct.pack("3Q", self.address, result.ctypes.data, parameters.ctypes.data)
        streams.function(self.library, "hp_draw_each", 3)(None, words, None)


def _named(method: streams.Method, table: Any) -> dict[str, Any]:
    """NumPy's arguments, from a vector that has all values of each in turn."""
    own = DISTRIBUTIONS[method[:2]]
    rows = zip(own, np.split(table, len(own)), strict=True)
    return {parameter.name: row.astype(int) if parameter.is_whole else row for parameter, row in rows}


@cache
def _is_numpys(library: ctypes.CDLL, method: streams.Method) -> bool:
    """Whether some draws, and the state that they leave, are NumPy's."""
    request, out, steps = _Request(library, method), np.empty(200, method.dtype), np.arange(1, 201)
    rows = [steps / 200 if p.high == 1 else steps**k / 4 for k, p in enumerate(DISTRIBUTIONS[method[:2]], 1)]
    table = np.concatenate([np.floor(rows[0]), rows[1] * 4] if method.name in streams.BOUNDED else rows)
    make = np.random.RandomState if method.is_legacy else np.random.default_rng
    ours, theirs = make(0), make(0)
    if not request.record.routine:
        return False
    request.take(ours, len(out))
    request.make(out, table)
    expected = draws.drawn(theirs, method.name, out.shape, _named(method, table))
    return np.array_equal(out, expected) and ours.random() == theirs.random()


class Distribution(streams.Draw):
    """Its result is a vector, and the vector of its `parameters` has all values of each in turn."""

    kernel, operands = "hp_draw_each", ("request", "result", "parameters")

    def _footprint(self, *sizes: int) -> Footprint:
        return Footprint((), None, [Read(0, ANY), Write(1, range(self.local.count)), Read(2, ANY)])

    def draw(self, result: Buffer, sizes: tuple[int, ...], source: Any, /, **options: Any) -> None:
        pending, local, parameters = queue.current(), self.local, options["parameters"]
        local.repeatable, is_alone = 0, pending.world.size == 1 and pending.world.comm is not None
        if source is None or not is_alone or not _is_numpys(self.library, self.key):
            queue.interrupt()
            table = blocks.collect(parameters)
            draws.draw(result, source, self.key.name, **({} if table is None else _named(self.key, table)))
            return
        request = local.__dict__.get("request") or _Request(self.library, self.key)
        recurs = result.shape[0] == getattr(local, "count", None) != 0
        local.request, local.count = request, result.shape[0]
        request.take(source, local.count)
        if recurs and pending.recycler is not None:
            self(request.buffer, result, parameters, *sizes)
            return
        queue.interrupt()
        if local.count:
            request.make(blocks.new_whole(result).array, blocks.whole(parameters))
        local.repeatable = request.address
