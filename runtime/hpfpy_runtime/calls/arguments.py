"""Checking a call's arguments: against the annotations, and against those of the other ranks."""

from __future__ import annotations

import marshal
import numbers
from collections.abc import Container, Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.calls import columns
from hpfpy_runtime.calls.inputs import DTYPES, Inputs
from hpfpy_runtime.calls.survey import Survey, summary
from hpfpy_runtime.calls.versions import Version
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job.world import World


class Declared(NamedTuple):
    """The name of a type, and for an array its extents: names, numbers or None."""

    kind: str
    extents: tuple[Any, ...] | None = None


_NUMBERS: dict[str, Any] = {
    "b": (numbers.Integral, np.bool_),
    "i": (numbers.Integral, np.bool_),
    "u": numbers.Integral,
    "f": (numbers.Real, np.bool_),
    "c": (numbers.Complex, np.bool_),
}


_MARSHALLED = frozenset({int, float, complex, bool, str, type(None), *(dtype.type for dtype in DTYPES)})
_SIMPLE = _MARSHALLED | {DistArray}
_ARRAYS = frozenset({np.ndarray, np.memmap})


def compare(world: World, call: str, version: Version | None, found: Inputs) -> None:
    """`require_same` for the arguments, and for all else that a version has found. Collective."""
    given = found.variables.values()
    if version and _SIMPLE.issuperset(map(type, given)) and _ARRAYS.isdisjoint(map(type, found.values)):
        # Numbers and DistArrays need no survey, unless they turn out to differ.
        topic: list[Any] = [call, version.name]
        for value in (*given, *found.values):
            if type(value) in _MARSHALLED:
                topic.append(value)
            elif type(value) is DistArray:
                topic += value.buffer.shape, value.buffer.dtype.char
        if not agreement.same(world, marshal.dumps(topic, 2)):
            _tell_apart(world, call, _facts(version, found), found.variables)
    else:
        require_same(world, call, _facts(version, found), found.variables)


def _facts(version: Version | None, found: Inputs) -> list[tuple[str, str]]:
    facts = Survey(None, found.variables, compares=True, attributes=False, checksums=found.checksums).facts
    if version is None:
        return [*facts, ("", "")]
    facts.append(("the program", version.name))
    for read, value in zip(version.inputs, found.values, strict=False):
        if value is not None and read.how in ("attribute", "global", "item", "last", "size", "default"):
            facts.append((str(read.key), summary(value)))
        elif type(value) is np.ndarray and read.how in columns.STEPS:
            facts.append((str(version.inputs[columns.origin(version.inputs, read.of)].key), summary(value)))
    return [*facts, ("the program", str(len(found.values)))]


def require_same(
    world: World, call: str, facts: Sequence[tuple[str, str]], parameters: Container[str]
) -> None:
    """Raise ValueError on every rank unless all make one `call`, on values with the same `facts`.

    Collective.
    """
    if not agreement.same(world, ascii((call, facts)).encode()):
        _tell_apart(world, call, facts, parameters)


def _tell_apart(
    world: World, call: str, facts: Sequence[tuple[str, str]], parameters: Container[str]
) -> None:
    everyone = world.comm.allgather([("", call), *facts])
    rank = next((rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]), None)
    if rank is None:  # Equal values may have other bits, as NaNs do.
        return
    pairs = zip_longest(everyone[0], everyone[rank], fillvalue=("", ""))
    (name, ours), (_, theirs) = next(pair for pair in pairs if pair[0] != pair[1])
    a, b = (text.partition(" (")[0] if "[" in text else text for text in (ours, theirs))
    what = f"{'argument ' if name in parameters else ''}`{name}` differs" if name else "the call differs"
    detail = "in its values" if a == b or max(len(a), len(b)) > 80 else f"{a} against {b}"
    raise ValueError(
        f"{call}: {what} between ranks 0 and {rank} ({detail}). Every rank must make the same call: "
        "seed random draws alike, or pass a DistArray"
    )


def check_types(function: str, types: Mapping[str, Declared], values: Mapping[str, Any]) -> None:
    """Raise TypeError for a value of another type than declared, and ValueError for another extent."""
    sizes: dict[str, tuple[str, int]] = {}
    for name, (declared, extents) in types.items():
        if (value := values[name]) is None:
            continue
        _check_type(f"{function}(): `{name}` must be", value, declared, extents)
        for extent, size in zip(extents or (), getattr(value, "shape", ()), strict=False):
            other, expected = (
                ("the annotation", extent)
                if isinstance(extent, int)
                else sizes.setdefault(extent, (f"`{name}`", size))
            )
            if extent is not None and size != expected:
                raise ValueError(
                    f"{function}(): `{name}` has shape {value.shape}, "
                    f"but {other} makes extent {extent} equal to {expected}"
                )


def _check_type(demand: str, value: Any, declared: str, extents: tuple[Any, ...] | None) -> None:
    dtype, is_array = np.dtype(declared), isinstance(value, np.ndarray | DistArray)
    got = f"{value.dtype}{list(value.shape)}" if is_array else type(value).__name__
    if extents is None:
        if not isinstance(value, _NUMBERS[dtype.kind]) and not (is_array and value.ndim == 0):
            raise TypeError(f"{demand} {declared}, not {got}: convert it, or change the annotation")
    elif not is_array or value.dtype != dtype or value.ndim != len(extents):
        wanted = f"{declared}[{', '.join(':' if e is None else str(e) for e in extents)}]"
        advice = f"convert it with np.asarray(..., dtype={declared!r})"
        if is_array and value.ndim != len(extents):
            advice = "reshape it"
        elif isinstance(value, DistArray):
            advice = "make it with that dtype"
        raise TypeError(f"{demand} an array {wanted}, not {got}: {advice}, or change the annotation")
