"""Checking a call's arguments: against the annotations, and against those of the other ranks."""

from __future__ import annotations

import numbers
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job.world import World

SAMPLE = 61
"""How many elements of each NumPy argument are compared between ranks."""

Declared = tuple[str, tuple[Any, ...] | None]
"""The name of a type, and for an array its extents: names, numbers or None."""

_NUMBERS: dict[str, Any] = {
    "b": (numbers.Integral, np.bool_),
    "i": (numbers.Integral, np.bool_),
    "u": numbers.Integral,
    "f": (numbers.Real, np.bool_),
    "c": (numbers.Complex, np.bool_),
}
_PLAIN = frozenset({bool, int, float, complex, str, type(None)})
_CONTAINERS = (tuple, list, dict)


def digest(parts: Sequence[Any]) -> bytes:
    """What must be equal on all ranks, of the parts that a call's arguments were taken apart into."""
    return ascii([part if type(part) in _PLAIN else _summary(part) for part in parts]).encode()


def _summary(value: Any, depth: int = 0) -> Any:
    kind = type(value)
    if kind is Buffer:
        if not value.wrapped or value.storage is None or value.layout is not None:
            return None
        value = value.storage.array
    if isinstance(value, np.ndarray):
        sample = b""
        if value.size and not value.dtype.hasobject:
            sample = value.flat[:: value.size // SAMPLE | 1].tobytes() + value.flat[-1:].tobytes()
        return value.dtype.str, value.shape, zlib.crc32(sample)
    if kind is DistArray:
        return f"DistArray {value.dtype}{list(value.shape)}"
    if kind in _CONTAINERS and depth < 3:
        items = list(value.items()) if kind is dict else value
        return [len(items), *(_summary(item, depth + 1) for item in items[:: len(items) // SAMPLE | 1])]
    return repr(value) if isinstance(value, np.generic | str | numbers.Number) else kind.__name__


def raise_difference(world: World, call: str, names: Sequence[str], values: Sequence[Any]) -> NoReturn:
    """Say which argument differs between the ranks, all of which know that one does. Collective."""
    everyone = world.comm.allgather([call, *map(_summary, values)])
    rank = next((rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]), 1)
    pairs = zip(("", *names), everyone[0], everyone[rank], strict=False)
    name, *sides = next((pair for pair in pairs if pair[1] != pair[2]), ("", "", ""))
    a, b = (f"{np.dtype(s[0])}{list(s[1])}" if type(s) is tuple else str(s)[:80] for s in sides)
    what = f"argument `{name}` differs" if name else "the call differs"
    detail = "in its values" if a == b or type(sides[0]) is list else f"{a} against {b}"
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
