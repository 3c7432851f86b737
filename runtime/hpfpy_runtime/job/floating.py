"""NumPy's handling of floating-point errors, read and set more quickly than by `np.errstate`."""

from __future__ import annotations

import contextvars
from functools import lru_cache

import numpy as np

_context = contextvars.Context()
_context.run(np.seterr, all="ignore")

((HANDLING, IGNORING),) = _context.items()
"""The context variable that `np.seterr` sets, and its value when all errors are ignored."""


def raises() -> bool:
    """Whether NumPy is set to do more about an error than warn."""
    return _raises(HANDLING.get())


@lru_cache(maxsize=8)
def _raises(_: object) -> bool:
    return not all(way in ("ignore", "warn") for way in np.geterr().values())
