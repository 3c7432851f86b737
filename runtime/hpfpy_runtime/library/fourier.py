"""The forms of Fourier transform, and which library makes those that execute/fourier.c does not."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import cache, lru_cache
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

LONG = 1 << 10
"""From this length on, a single line is worth a plan of FFTW's. Many lines at once are no faster by FFTW."""


@cache
def _installed(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        return None


@lru_cache(maxsize=8)
def _planned(name: str, length: int, dtype: np.dtype[Any], n: int, norm: str | None, thread: int) -> Any:
    """Plans are only estimated: those that FFTW times differ from run to run, and so do their results."""
    build = getattr(_installed("pyfftw.builders"), name)
    return build(np.empty(length, dtype), n, planner_effort="FFTW_ESTIMATE", threads=1, norm=norm)


def transform(
    function: Callable[..., Any], a: NDArray[Any], out: tuple[NDArray[Any]], **options: Any
) -> None:
    """By the fastest library that is installed. NumPy alone plans every call anew."""
    name, n = function.__name__, options.get("n") or 0
    is_long = a.ndim == 1 and min(len(a), n) >= LONG and a.dtype.char in "dD"
    if is_long and name in ("fft", "ifft", "rfft", "irfft") and _installed("pyfftw.builders"):
        out[0][...] = _planned(name, len(a), a.dtype, n, options.get("norm"), threading.get_ident())(a)
    elif n >= LONG and name in FORMS and _installed("scipy.fft"):
        out[0][...] = getattr(_installed("scipy.fft"), name)(a, **options)
    else:
        out[0][...] = function(a, **options)
