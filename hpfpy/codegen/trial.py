"""`python trial.py LIBRARY` runs the kernel of trial.c, and exits with the first thing that it gets wrong.

It has a process of its own because a bad library can crash one, or make it flush subnormal numbers to zero.
"""

import ctypes
import math
import sys
from collections.abc import Callable

LARGEST = 2**63 - 1

# What each row of the kernel's result is, how Python computes it, and how many ulps it may be off.
ROWS: list[tuple[str, Callable[[float, float], float], int]] = [
    ("x * x + y", lambda x, y: x * x + y, 0),
    ("x + y - x", lambda x, y: x + y - x, 0),
    ("x / 3", lambda x, y: x / 3, 0),
    ("maximum(x, y)", lambda x, y: x if math.isnan(x) else max(x, y), 0),
    ("exp(x)", lambda x, y: math.inf if x > 710 else math.exp(x), 2),
    ("log(x)", lambda x, y: math.log(x) if x > 0 else -math.inf if x == 0 else math.nan, 2),
    ("sin(y)", lambda x, y: math.sin(y), 4),
    ("(x + y) * 0 + 0", lambda x, y: (x + y) * 0 + 0, 0),
    ("a 64-bit sum that wraps", lambda x, y: 0, 0),
]


def first_mistake(library: str) -> str | None:
    xs = [math.nan, math.inf, -math.inf, 0.0, 1e-310, -740.0, 1e17, *(k / 7 - 3 for k in range(60))]
    ys = [0.1 * k + 0.01 for k in range(len(xs))]
    # Before loading, which may change how this process computes.
    expected = [
        (text, x, y, exact, ulps * math.ulp(exact) if ulps and math.isfinite(exact) else 0)
        for text, compute, ulps in ROWS
        for x, y in zip(xs, ys, strict=True)
        for exact in [compute(x, y)]
    ]
    tiny = sys.float_info.min
    operands = [(ctypes.c_double * len(xs))(*values) for values in (xs, ys)]
    out = (ctypes.c_double * len(expected))()
    args = (ctypes.c_int64 * 4)(*map(ctypes.addressof, (*operands, out)), LARGEST)
    try:
        ctypes.CDLL(library).hp_trial((ctypes.c_int64 * 2)(0, len(xs)), args, None)
    except OSError as error:
        return f"its libraries do not load: {error}"
    if tiny / 2 == 0:
        return "loading its libraries makes Python flush subnormal numbers to zero"
    for actual, (text, x, y, exact, slack) in zip(out, expected, strict=True):
        if not (actual == exact or abs(actual - exact) <= slack or math.isnan(actual) and math.isnan(exact)):
            return f"{text} gave {actual!r} for {exact!r}, at x = {x!r} and y = {y!r}"
    return None


if __name__ == "__main__":
    sys.exit(first_mistake(sys.argv[1]))
