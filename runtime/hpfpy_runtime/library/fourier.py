"""Which library makes the transforms of `np.fft`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray


class Form(NamedTuple):
    """What a transform gives, the sign in its exponent, and whether it is the inverse of its pair."""

    result: Literal["complex", "half", "real"]
    sign: int
    is_inverse: bool

    def power(self, norm: str | None) -> float:
        """The power of the length by which the result is divided."""
        return 0.5 if norm == "ortho" else float(self.is_inverse != (norm == "forward"))


FORMS = {
    "fft": Form("complex", -1, False),
    "ifft": Form("complex", 1, True),
    "rfft": Form("half", -1, False),
    "irfft": Form("real", 1, True),
    "hfft": Form("real", -1, False),
    "ihfft": Form("half", 1, True),
}

LONG = 1 << 15
"""NumPy plans every call anew, which takes long for lines of this length. SciPy keeps its plans."""


@cache
def _scipy() -> Any:
    try:
        return import_module("scipy.fft")
    except ImportError:
        return None


def transform(
    function: Callable[..., Any], a: NDArray[Any], out: tuple[NDArray[Any]], **options: Any
) -> None:
    """NumPy writes in place, and is as fast as SciPy except on long lines and in single precision."""
    slower = a.dtype in (np.float32, np.complex64) or a.shape[options["axis"]] >= LONG
    if slower and _scipy():
        out[0][...] = getattr(_scipy(), function.__name__)(a, **options)
    elif function not in (
        np.fft.fft,
        np.fft.ifft,
        np.fft.rfft,
        np.fft.irfft,
    ):  # Some releases ignore their `out`.
        out[0][...] = function(a, **options)
    else:
        function(a, out=out[0], **options)
