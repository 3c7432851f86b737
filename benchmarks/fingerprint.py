"""Comparing results across processes without storing them: every element counts towards a short summary."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CHUNKS = 1 << 16
_ROUNDING = {"float32": 1e-5, "float64": 1e-12}


class WrongResult(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Fingerprint:
    """A checksum of an array's bits, and a weighted sum of each of its consecutive chunks."""

    dtype: str
    shape: tuple[int, ...]
    checksum: int
    sums: NDArray[Any]


def take(value: Any) -> Fingerprint:
    array = np.asarray(value)
    flat = array.ravel()
    checksum = zlib.crc32(flat.data)
    if flat.dtype.kind == "f" and 0 < np.count_nonzero(np.isnan(flat)) < flat.size / 100:
        flat = np.where(np.isnan(flat), -1, flat)  # So few are gaps in the data, and no blow-up.
    width = flat.size // _CHUNKS + 1
    whole = flat.size // width * width
    weights = np.linspace(1, 2, width)  # Unequal, so that elements out of order show.
    sums = np.einsum("ij,j->i", flat[:whole].reshape(-1, width), weights)
    return Fingerprint(array.dtype.name, array.shape, checksum, np.append(sums, flat[whole:]))


def compare(found: Sequence[Fingerprint], expected: Sequence[Fingerprint], tolerance: float | None) -> None:
    """Raise WrongResult unless they agree.

    `tolerance` is relative to an array's largest sum. 0 asks for the same bits, and None allows the
    rounding errors of another order of the same operations, in the same precision.
    """
    if len(found) != len(expected):
        raise WrongResult(f"there are {len(found)} outputs instead of {len(expected)}")
    for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            kinds = f"{ours.dtype}{list(ours.shape)} instead of {theirs.dtype}{list(theirs.shape)}"
            raise WrongResult(f"output {number} is {kinds}")
        if not np.isfinite(theirs.sums).all():
            raise WrongResult(f"output {number} of the reference is not finite")
        allowed = _ROUNDING.get(ours.dtype, 0) if tolerance is None else tolerance
        error = np.abs(ours.sums - theirs.sums).max(initial=0) / (np.abs(theirs.sums).max(initial=0) or 1)
        if not (error <= allowed if allowed else ours.checksum == theirs.checksum):
            raise WrongResult(f"output {number} is off by {error:.1e} of its size; {allowed:g} is allowed")
